"""Variables in a Dockerfile's words, at a bounded cost. `ENV A=$A$A` doubles with each line."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import e2b_dockerfile_utils as syntax

from pinfold.spec.errors import ImageError, StateError, printable

MAX_EXPANDED = 1 << 20
MAX_PATTERN_SECONDS = 1
_PATTERN_MEMORY = 256 << 20
_PATTERN = re.compile(r"\$\{.?\w*[#%/]")
_OPERATOR = re.compile(r"\$\{\w*[^\w}]")


class Expander:
    """One for each Dockerfile, since the limit is on all that its variables stand for."""

    def __init__(self, escape: str) -> None:
        self.escape = escape
        self._left = MAX_EXPANDED

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise _invalid(f"its variables and ranges expand to over {MAX_EXPANDED:,} characters")

    def check(self, word: str) -> None:
        """Its syntax alone. A word that is costly to read is only checked as it is expanded."""
        try:
            if not _may_nest_deeply(word):
                syntax.ShellLex(self.escape).process_word(word)
        except ValueError as error:
            raise _invalid(printable(str(error), 300)) from None

    def expand(self, word: str, variables: Mapping[str, str], document: bool = False) -> str:
        if document:
            # As in a shell, a backslash there is only special before one of these.
            word = re.sub(r"\\([\\$`\n])?", _escape_in_document, word)
        escape = "\\" if document else self.escape
        if not (_PATTERN.search(word) or _may_nest_deeply(word)):
            return _lex(word, _Charged(variables, self.spend), escape, document)
        from pinfold.host.keeper_client import enter

        try:
            expanded = enter(_lex_within_limits, word, dict(variables), escape, document)[0]
        except StateError:  # It was killed.
            expanded = None
        if expanded is None:
            raise _invalid(f"{printable(word, 80)} takes too much time or memory to expand")
        self.spend(max(0, len(expanded) - len(word)))
        return expanded


class _Charged(Mapping[str, str]):
    """Variables whose length is paid for at each use."""

    def __init__(self, values: Mapping[str, str], spend: Callable[[int], None]) -> None:
        self._values, self._spend = values, spend

    def __getitem__(self, name: str) -> str:
        self._spend(len(value := self._values[name]))
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def _may_nest_deeply(word: str) -> bool:
    """The lexer goes over the inside of `${A:-…}` once for each level."""
    return len(_OPERATOR.findall(word)) * len(word) > 100_000


def _invalid(why: str) -> ImageError:
    return ImageError(why, "dockerfile_invalid")


def _escape_in_document(match: re.Match[str]) -> str:
    return {None: "\\\\", "\n": ""}.get(match[1], match[0])


def _lex(word: str, variables: Mapping[str, str], escape: str, document: bool) -> str:
    lexer = syntax.ShellLex(
        escape, skip_process_quotes=document, env=variables, skip_unset_env=False
    )
    try:
        return lexer.process_word(word)
    except ValueError as error:
        raise _invalid(printable(str(error), 300)) from None


def _lex_within_limits(*arguments: Any) -> tuple[str | None, list[int]]:
    """In a process of its own. A pattern may backtrack, or square a value's length."""
    import resource

    with open("/proc/self/statm") as file:
        memory = int(file.read().split()[0]) * resource.getpagesize() + _PATTERN_MEMORY
    for kind, most in ((resource.RLIMIT_CPU, MAX_PATTERN_SECONDS), (resource.RLIMIT_AS, memory)):
        if not 0 <= resource.getrlimit(kind)[1] < most:
            resource.setrlimit(kind, (most, most))
    try:
        return _lex(*arguments), []
    except MemoryError:
        return None, []
