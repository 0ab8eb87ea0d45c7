"""`pinfold df`: what takes the space in the state directory."""

from __future__ import annotations

import click

from pinfold.cli.flags import json_flag
from pinfold.cli.listing import show_json, show_table, size
from pinfold.cli.progress import working


@click.command()
@json_flag
def df(as_json: bool) -> None:
    """Show what takes disk space, and what sharing has saved.

    \b
    Example:
      pinfold df
    """
    from pinfold.backends.local.space import disk_use
    from pinfold.host.state import state_dir

    with working("Measuring"):
        parts, saved, sharing = disk_use(state_dir())
    if as_json:
        show_json(parts | {"saved": saved, "sharing": sharing})
        return
    show_table(("WHAT", "SIZE"), [(name.replace("_", " "), size(n)) for name, n in parts.items()])
    click.echo(f"Sharing ({sharing}) has saved {size(saved)}.")
    if parts["image_downloads"] > 1 << 20:
        click.echo("`pinfold image compact` drops the downloads.")
