"""The flags that several commands share, so that each is spelt and completed in one way."""

from __future__ import annotations

from functools import partial
from typing import Any

import click

from pinfold.spec.settings import FLAGS

# It checks nothing, as each command has its own words for that. It makes a shell offer files.
PATH = click.Path(readable=False)

file_option = partial(click.option, metavar="FILE", type=PATH)
dir_option = partial(click.option, metavar="DIR", type=PATH)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def run_option(name: str, help: str | None = None) -> click.Option:
    """One of the flags of `pinfold run`."""
    row = FLAGS[name]
    names, metavar, text = [f"--{name}", *row.short.split()], row.metavar, help or row.help
    if row.arity == "switch":
        return click.Option(names, is_flag=True, help=text)

    def choices(_: click.Context, __: click.Parameter, start: str) -> list[str]:
        return [word for word in metavar.split("|") if word.islower() and word.startswith(start)]

    how: dict[str, Any] = {"shell_complete": choices}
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
