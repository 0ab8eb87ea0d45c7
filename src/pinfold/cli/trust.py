"""`pinfold trust`."""

from __future__ import annotations

import os

import click

from pinfold.cli.config import ConfigFile, distrust, locate
from pinfold.cli.flags import PATH
from pinfold.cli.settings import CONFIG_NAME, check_values
from pinfold.spec.errors import printable


@click.command()
@click.argument("file", default=CONFIG_NAME, type=PATH)
@click.option("--revoke", is_flag=True, help="Take the trust back.")
def trust(file: str, revoke: bool) -> None:
    """Let a pinfold.toml widen a sandbox's access.

    Read the file first. The trust is for this content at this path, in each of the
    repository's worktrees. Any change ends it.

    \b
    Example:
      pinfold trust
    """
    path = os.path.join(file, CONFIG_NAME) if os.path.isdir(file) else file
    if revoke:
        state = "is no longer" if distrust(path) else "was not"
        click.echo(f"{printable(locate(path))} {state} trusted.")
        return
    config = ConfigFile(path)
    check_values(config)
    config.trust()
    click.echo(f"{printable(config.path)} is trusted as it is now.")
    for name in config.widening(os.path.dirname(config.path)):
        value = config.settings[name]
        if name == "env":  # A value that is written out may be a secret, and widens nothing.
            value = [entry for entry in value if "=" not in entry]
        click.echo(f"  {name} = {printable(repr(value), 100_000)}")
