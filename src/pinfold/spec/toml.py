"""TOML from a user's file.

tomllib takes time and memory by the square of a dotted key's length, and about 1 KB for each table.
So the shape of a document is bounded before it is parsed.
"""

from __future__ import annotations

import re
import tomllib
from collections.abc import Callable
from typing import Any

MAX_KEY_PARTS = 32
MAX_CONTAINERS = 50_000
MAX_WORD = 1000

# One that is never closed runs to the end, so that no text is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\(?s:.)|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#.*"
)
_LONG_KEY = re.compile(rf"(?:\.[^.\n=,\]]*+){{{MAX_KEY_PARTS}}}")
_LONG_WORD = re.compile(rf"\b\w{{{MAX_WORD + 1}}}")


def parse_toml(text: str, parse_float: Callable[[str], Any] = float) -> dict[str, Any]:
    """ValueError says what is wrong, and quotes no value."""
    bare = _STRING_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), text)
    for pattern, problem in (
        (_LONG_KEY, f"a dotted key has more than {MAX_KEY_PARTS} parts"),
        (_LONG_WORD, f"a number or a key has more than {MAX_WORD:,} characters"),
    ):
        if found := pattern.search(bare):
            line = bare.count("\n", 0, found.start()) + 1
            raise ValueError(f"{problem} (at line {line})")
    if sum(map(bare.count, ".[{")) > MAX_CONTAINERS:
        raise ValueError(f"it has more than {MAX_CONTAINERS:,} tables, lists and dotted keys")
    try:
        return tomllib.loads(text, parse_float=parse_float)
    except RecursionError:
        raise ValueError("a value is too deeply nested") from None
