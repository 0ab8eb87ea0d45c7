"""The flags that several commands share, so that each is spelt and completed in one way."""

from __future__ import annotations

import os
from functools import partial
from glob import escape, iglob
from typing import TYPE_CHECKING, Any

import click

from pinfold.spec.settings import FLAGS

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# It checks nothing, as each command has its own words for that. It makes a shell offer files.
PATH = click.Path(readable=False)

file_option = partial(click.option, metavar="FILE", type=PATH)
dir_option = partial(click.option, metavar="DIR", type=PATH)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def stored_names(start: str) -> list[str]:
    """Those of named sandboxes that begin so."""
    from pinfold.host.state import state_path

    try:
        with os.scandir(f"{state_path()}/sandboxes/names") as entries:
            found = [each.name for each in entries if each.name.startswith(start) and each.is_dir()]
    except OSError:
        return []
    return sorted(found)


def _names(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    return stored_names(start)


def _names_or_files(_: click.Context, __: click.Parameter, start: str) -> list[CompletionItem]:
    from click.shell_completion import CompletionItem

    if start and not any(iglob(f"{escape(start)}*")) and (names := stored_names(start)):
        return [CompletionItem(f"{name}:") for name in names]
    return [CompletionItem(start, type="file")]


sandbox_argument = click.argument("sandbox", shell_complete=_names)
sandboxes_argument = click.argument(
    "sandboxes", metavar="SANDBOX...", nargs=-1, required=True, shell_complete=_names
)
place_argument = partial(click.argument, type=PATH, shell_complete=_names_or_files)


def run_option(name: str, help: str | None = None) -> click.Option:
    """One of the flags of `pinfold run`."""
    row = FLAGS[name]
    names, metavar, text = [f"--{name}", *row.short.split()], row.metavar, help or row.help
    if row.arity == "switch":
        return click.Option(names, is_flag=True, help=text)

    def choices(_: click.Context, __: click.Parameter, start: str) -> list[str]:
        return [word for word in metavar.split("|") if word.islower() and word.startswith(start)]

    how: dict[str, Any] = {"shell_complete": _names if row.kind == "name" else choices}
    if metavar in ("DIR", "PATH", "FILE"):
        how = {"type": PATH}
    return click.Option(names, multiple=row.arity == "many", metavar=metavar, help=text, **how)


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """Click's values, as `parse_plain` gives them."""
    return {
        name.replace("_", "-"): list(value) if isinstance(value, tuple) else value
        for name, value in flags.items()
        if value not in (None, False, ())
    }


live_flag = click.option(
    "--live", is_flag=True, help="Include the running processes and their memory. It needs gVisor."
)
