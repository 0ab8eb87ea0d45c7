"""`pinfold gc`: remove what killed processes left."""

from __future__ import annotations

import dataclasses
import sys

import click

from pinfold.cli.flags import json_flag
from pinfold.cli.listing import show_json
from pinfold.cli.messages import OWN_FAILURE, say
from pinfold.cli.progress import working


@click.command()
@json_flag
def gc(as_json: bool) -> None:
    """Remove what a crash or a kill left behind.

    That is dead sandboxes with their processes and cgroups, layers that no snapshot has, and
    unfinished pulls. Running and named sandboxes, snapshots, images and volumes stay, so it is safe
    at any time.

    \b
    Example:
      pinfold gc --json
    """
    from pinfold.backends.local.leftovers import clear

    with working("Clearing"):
        cleared = clear()
    if as_json:
        show_json(dataclasses.asdict(cleared))
    else:
        for line in cleared.notices + cleared.problems:
            say(line)
        counts = {
            "abandoned directories": cleared.folders,
            "unused layers": cleared.layers,
            "holds of deleted snapshots": cleared.holds,
            "bytes of unfinished images": cleared.image_bytes,
        }
        for what, count in counts.items():
            if count:
                click.echo(f"Removed {what}: {count:,}")
        if not any(counts.values()) and not cleared.problems:
            click.echo("Nothing to remove")
    if cleared.problems:
        sys.exit(OWN_FAILURE)
