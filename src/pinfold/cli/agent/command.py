"""`pinfold agent` as Click sees it."""

from __future__ import annotations

import sys
from typing import Any

import click

from pinfold.cli.flags import PATH, given, run_option
from pinfold.cli.run_command import Run
from pinfold.spec.settings import FLAGS

_OF_NO_USE = ("no-workspace", "entrypoint", "learn", "filesystem")
_HELP = {
    "name": "Use this sandbox. Default: one for this agent and this checkout.",
    "workspace": "The directory that the agent may change. Default: the checkout that you are in.",
}


def _names(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    from pinfold.cli.agent.preset import names

    return [name for name in names() if name.startswith(start)]


@click.command(
    cls=Run,
    params=[run_option(name, _HELP.get(name)) for name in FLAGS if name not in _OF_NO_USE],
)
@click.argument("preset", metavar="AGENT", shell_complete=_names)
@click.argument("arguments", metavar="[-- ARGS]...", nargs=-1, type=PATH)
@click.option("--worktree", metavar="NAME", help="Work on this branch, in a directory of its own.")
@click.option("--show-env", is_flag=True, help="Do not hide the checkout's .env files.")
def agent(
    preset: str, arguments: tuple[str, ...], worktree: str | None, show_env: bool, **flags: Any
) -> None:
    """Run a coding agent in a persistent sandbox.

    AGENT is claude, codex, gemini, opencode, aider, or a preset of your own. It runs with its
    prompts off, and can change this checkout and reach its own provider. Your API key stays
    outside, and `pinfold approve` lets it reach other hosts. ARGS go to the agent.

    \b
    Examples:
      pinfold agent claude
      pinfold agent codex --allow-packages --worktree fix-login -- exec 'fix the login test'
    """
    from pinfold.cli.agent.launch import launch
    from pinfold.host.keeper_client import dismiss

    try:
        status = launch(preset, given(flags), list(arguments), worktree, show_env)
    finally:
        dismiss()
    sys.exit(status)
