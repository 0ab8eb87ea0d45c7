"""`pinfold diff` and `pinfold apply`."""

from __future__ import annotations

import os
from contextlib import closing

import click

from pinfold.cli.flags import json_flag, sandbox_argument
from pinfold.cli.listing import show_json
from pinfold.cli.messages import say, write_all
from pinfold.cli.targets import Targets, with_targets
from pinfold.spec.errors import printable


@click.command()
@click.option("--since", metavar="SNAPSHOT", help="Compare with this snapshot, and not the start.")
@click.option("--patch", is_flag=True, help="Print the changes themselves, in git's format.")
@json_flag
@sandbox_argument
@with_targets
def diff(targets: Targets, sandbox: str, since: str | None, patch: bool, as_json: bool) -> None:
    """List the files that a sandbox has changed.

    A path in the workspace is relative, and any other is absolute.

    \b
    Example:
      pinfold diff dev
      pinfold diff --since ready --patch dev
    """
    if patch and as_json:
        raise click.UsageError("--patch and --json contradict each other")
    if patch:
        with targets.only_local(sandbox, "--patch").patch(since) as file:
            for line in file:
                write_all(1, _harmless(line) if os.isatty(1) else line)
        return
    with targets.handle(sandbox) as handle:
        changes = handle.changes(since)
    if as_json:
        show_json([change._asdict() for change in changes])
    elif changes:
        click.echo("\n".join(f"{kind:8} {printable(path, 4096)}" for path, kind in changes))


def _harmless(line: bytes) -> bytes:
    pieces = os.fsdecode(line).removesuffix("\n").split("\t")
    return ("\t".join(printable(piece, len(piece)) for piece in pieces) + "\n").encode()


@click.command()
@click.option("-y", "--yes", is_flag=True, help="Apply everything without asking.")
@sandbox_argument
@with_targets
def apply(targets: Targets, sandbox: str, yes: bool) -> None:
    """Bring a sandbox's held-back changes to the host.

    It is for a named sandbox that was made with --review, and stops it. On a terminal it shows the
    changes and asks. What is not applied stays in the sandbox.

    \b
    Example:
      pinfold apply dev
    """
    with closing(targets.only_local(sandbox, "apply")) as handle:
        from pinfold.cli.review import has_terminal, review

        running = handle.info().state in ("running", "paused")
        held = handle.review()
        if running:
            say(f"the sandbox was stopped; `pinfold start {handle.info().name}` starts it again")
        review(held, {"apply": yes or not has_terminal()})
