"""`pinfold run` as Click sees it, for help, completion and mistakes."""

from __future__ import annotations

from typing import Any

import click

from pinfold.cli.flags import PATH, given, run_option
from pinfold.cli.messages import OWN_FAILURE
from pinfold.spec.settings import FLAGS


class Run(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            error.exit_code = OWN_FAILURE  # type: ignore[misc]  # 2 could be the command's own.
            raise


@click.command(
    cls=Run,
    params=[*map(run_option, FLAGS)],
    context_settings={"allow_interspersed_args": False},
)
@click.argument("command", nargs=-1, type=PATH)
def run(command: tuple[str, ...], **flags: Any) -> None:
    """Run a command in a sandbox.

    It can change the current directory, and read the system directories and your tools. It has no
    network, none of your other files, and none of your environment variables.

    The exit status is the command's: 124 for a timeout, 125 if Pinfold itself fails, 126 if the
    command cannot be run, and 127 if it is not found.

    \b
    Examples:
      pinfold run -- pytest -q
      pinfold run --review --timeout 600 -- ./fix-everything.sh
      pinfold run --image python:3.12 --memory 1g --allow example.com -- python fetch.py
    """
    from pinfold.cli.run import run_and_exit

    run_and_exit(given(flags), list(command))
