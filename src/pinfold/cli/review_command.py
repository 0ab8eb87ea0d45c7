"""`pinfold review`: changes that were held back, and neither applied nor discarded."""

from __future__ import annotations

import os

import click

from pinfold.cli.flags import json_flag
from pinfold.cli.listing import show_json, show_table, when
from pinfold.spec.errors import InvalidError, printable


@click.command()
@click.argument("id", required=False)
@click.option("--apply", is_flag=True, help="Apply the changes without asking.")
@click.option("--discard", is_flag=True, help="Delete the changes.")
@click.option("--list", "listing", is_flag=True, help="List the reviews that are kept.")
@json_flag
def review(id: str | None, apply: bool, discard: bool, listing: bool, as_json: bool) -> None:
    """Decide on changes that a sandbox left for later.

    Without an ID, it takes the latest for the current directory.

    \b
    Examples:
      pinfold review
      pinfold review --apply 3fa85f64
    """
    from pinfold.backends.local.pending import KeptPending
    from pinfold.cli.review import resume
    from pinfold.host.state import state_dir
    from pinfold.rootfs import reviews
    from pinfold.rootfs.mount import within

    listing, state = listing or as_json, state_dir()
    if apply + discard + listing > 1 or (listing and id):
        raise click.UsageError("give one of --apply, --discard and --list, and no ID with --list")
    found = [reviews.load(state, each) for each in ([id] if id else reviews.ids(state))]
    found.sort(key=lambda kept: kept.created)
    if listing:
        rows = [(kept.id, when(kept.created), len(kept.changes), kept.source) for kept in found]
        if as_json:
            keys = "id", "created", "changes", "workspace"
            show_json([dict(zip(keys, row, strict=True)) for row in rows])
        else:
            table = [[printable(str(cell)) for cell in row] for row in rows]
            show_table(("ID", "CREATED", "CHANGES", "WORKSPACE"), table)
        return
    if not (found := [kept for kept in found if id or within(os.getcwd(), kept.source)]):
        message = "no review is kept for this directory; `pinfold review --list` has them all"
        raise InvalidError(message, "review_not_found")
    kept = found[-1]
    if discard:
        KeptPending(kept).forget()
        click.echo(kept.id)
    elif os.path.isdir(kept.source) and os.path.realpath(kept.source) == kept.source:
        resume(KeptPending(kept), apply)
    else:
        gone = f"{printable(kept.source)} is no longer a directory"
        raise InvalidError(f"{gone}; the review's files are in {printable(kept.files)}")
