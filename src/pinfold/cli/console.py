"""`pinfold console`: this machine's sandboxes in a browser."""

from __future__ import annotations

import threading
from pathlib import Path

import click

from pinfold.cli.messages import say
from pinfold.spec.extras import needing


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="PORT",
    help="On loopback. Default: any free one.",
)
@click.option("--no-open", is_flag=True, help="Only print the link, and start no browser.")
def console(port: int, no_open: bool) -> None:
    """Show your sandboxes and agents in a browser.

    It runs until Ctrl-C. Meanwhile, a connection that needs your approval waits for it there.

    \b
    Example:
      pinfold console
    """
    import webbrowser

    with needing("server", "the console"):
        from pinfold.api.local_console.app import serve

    def ready(link: str, page: str) -> None:
        say("the console is open until Ctrl-C. Whoever has this link controls your sandboxes:")
        click.echo(link)
        if not no_open:  # A browser in a terminal would not return.
            threading.Thread(
                target=webbrowser.open, args=(Path(page).as_uri(),), daemon=True
            ).start()

    serve(port, ready)
