"""The flags of `pinfold run`, read without Click."""

from __future__ import annotations

from pinfold.spec.settings import FLAGS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SHORT = {row.short: f"--{flag}" for flag, row in FLAGS.items() if row.short}


def parse_plain(arguments: list[str]) -> tuple[dict[str, Any], list[str]] | None:
    """The flags that were given, and the command. None for anything that Click should explain."""
    given: dict[str, Any] = {}
    rest = list(arguments)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        word = _SHORT.get(word, word)
        name, equals, value = word.removeprefix("--").partition("=")
        if name not in FLAGS or not word.startswith("--"):
            return None
        kind = FLAGS[name].arity
        if (kind == "switch" and equals) or (kind != "switch" and not equals and not rest):
            return None
        if kind == "switch":
            given[name] = True
        elif kind == "one":
            given[name] = value if equals else rest.pop(0)
        else:
            given.setdefault(name, []).append(value if equals else rest.pop(0))
    return given, rest
