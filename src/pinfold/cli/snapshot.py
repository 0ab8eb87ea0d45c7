"""`pinfold snapshot`: the snapshots that are stored on this machine."""

from __future__ import annotations

import click

import pinfold
from pinfold.cli.flags import json_flag, live_flag, sandbox_argument
from pinfold.cli.listing import show_json, show_table, when
from pinfold.cli.messages import say
from pinfold.cli.progress import working
from pinfold.cli.targets import Targets, with_targets
from pinfold.spec.checks import check_snapshot_ref
from pinfold.spec.errors import printable


@click.group()
def snapshot() -> None:
    """Take, list and remove snapshots; make images of them.

    \b
    Example:
      pinfold snapshot ls
      pinfold run --snapshot ready -- pytest -q
    """


@snapshot.command()
@live_flag
@sandbox_argument
@click.argument("name", required=False)
@with_targets
def create(targets: Targets, sandbox: str, name: str | None, live: bool) -> None:
    """Store a sandbox's files as they are now.

    \b
    Example:
      pinfold snapshot create dev ready
    """
    with targets.handle(sandbox) as handle, working("Storing"):
        id = handle.snapshot(None if name is None else check_snapshot_ref(name), live).id
    click.echo(id)


@snapshot.command()
@json_flag
def ls(as_json: bool) -> None:
    """List snapshots, newest first.

    \b
    Example:
      pinfold snapshot ls --json
    """
    found = pinfold.Snapshot.all()
    if as_json:
        show_json(
            [
                {"id": s.id, "name": s.name, "created": when(s.created), "image": s.image}
                | ({"live": True} if s.live else {})
                for s in found
            ]
        )
        return
    table = [
        (
            s.id + " (live)" * s.live,
            when(s.created),
            s.image[7:19] if s.image else "host",
            printable(s.name or ""),
        )
        for s in found
    ]
    show_table(("ID", "CREATED", "IMAGE", "NAME"), table)


@snapshot.command()
@click.argument("refs", metavar="ID|NAME...", nargs=-1, required=True)
def rm(refs: tuple[str, ...]) -> None:
    """Remove snapshots. Sandboxes that were made from them run on.

    A name stands for the newest snapshot that has it.

    \b
    Example:
      pinfold snapshot rm ready
    """
    for each in [pinfold.Snapshot(ref) for ref in refs]:
        each.delete()
        click.echo(each.id)
    for name in {each.name for each in pinfold.Snapshot.all()}.intersection(refs):
        say(f"an older snapshot is still named {printable(name or '')}")


@snapshot.command()
@click.argument("ref", metavar="ID|NAME")
@click.argument("name", metavar="IMAGE")
def commit(ref: str, name: str) -> None:
    """Store a snapshot as an OCI image.

    `pinfold image export` can then write it out.

    \b
    Example:
      pinfold snapshot commit ready my-task:1
    """
    with working("Storing"):
        id = pinfold.Snapshot(ref).to_image(name)
    click.echo(id)
