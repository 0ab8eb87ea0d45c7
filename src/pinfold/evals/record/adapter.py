"""What every adapter is, and how a reply becomes an answer."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pinfold.evals.formats.attempts import Attempt
from pinfold.evals.formats.items import MAX_ITEMS, Item
from pinfold.evals.formats.table import Table
from pinfold.evals.formats.text import quoted
from pinfold.evals.record.templates import AdapterTemplates
from pinfold.spec.errors import PinfoldError, printable

KINDS = ("subprocess", "http_json", "sandbox")
COMMON_KEYS = (
    "kind",
    "questions",
    "sources",
    "response_pointer",
    "min_interval_seconds",
    "max_items",
    "on_error",
)
DEFAULT_BYTES = 262_144
MAX_BYTES = 8 << 20


class TargetError(PinfoldError):
    """The target gave no answer. `code` is the cause that the evidence holds."""


class Pace(NamedTuple):
    min_interval_seconds: float
    max_items: int
    on_error: str


class Adapter:
    """Building one checks its settings, and runs nothing. `ask` is called from many threads."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.templates = AdapterTemplates(table)
        self.pace = Pace(
            table.number("min_interval_seconds", 0, 0, 60),
            table.integer("max_items", 250, 1, MAX_ITEMS),
            table.choice("on_error", ("abort", "record_empty"), "abort"),
        )

    def accept(self, items: Sequence[Item], private: Sequence[str]) -> None:
        """Refuse what this adapter cannot do. `private` has paths that the target must not see."""
        for item in items:
            if item.files or item.check:
                why = f'the item {quoted(item.id)} has files or a check, which need kind "sandbox"'
                raise self.table.fault(why)

    def start(self, jobs: int, attempts: int) -> None:
        """Get ready for that many attempts, `jobs` at a time."""

    def describe(self) -> dict[str, Any]:
        """The provenance, once started. It holds no secret."""
        raise NotImplementedError

    def ask(self, item: Item) -> Attempt:
        """Raises TargetError, unless there is evidence to give back with the cause."""
        raise NotImplementedError

    def interrupt(self) -> None:
        """Make every `ask` end soon, those still to come included."""
        raise NotImplementedError

    def close(self) -> None:
        """Called once no `ask` is running, even if `start` failed."""

    def excerpt(self, data: bytes, limit: int = 500) -> str:
        """The end of some output. It is scrubbed first, or the cut could leave half a secret."""
        text = self.templates.scrub(data.decode("utf-8", "replace")).strip()
        return "…" + text[-limit:] if len(text) > limit else text

    def answer(self, data: bytes, pointer: str | None) -> str:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise TargetError(
                f"its reply is not UTF-8 at byte {error.start}", "bad_reply"
            ) from None
        if pointer is None:
            return self.templates.scrub(text.strip(), secrets_only=True)
        try:
            found = json.loads(text)
        except (ValueError, RecursionError):
            why = f"its reply is not JSON: {printable(self.excerpt(data, 200))}"
            raise TargetError(why, "bad_reply") from None
        return self.templates.scrub(_follow(found, pointer), secrets_only=True)


def _follow(value: Any, pointer: str) -> str:
    for step in pointer.split("."):
        if isinstance(value, dict) and step in value:
            value = value[step]
        elif (
            isinstance(value, list)
            and re.fullmatch(r"-?[0-9]{1,9}", step)
            and -len(value) <= int(step) < len(value)
        ):
            value = value[int(step)]
        else:
            has = f"; the keys there are {quoted(list(value))}" if isinstance(value, dict) else ""
            why = f"response_pointer finds no {quoted(step)} in its reply{has}"
            raise TargetError(why, "bad_reply")
    if not isinstance(value, str):
        kind = "null" if value is None else type(value).__name__
        raise TargetError(f"response_pointer leads to {kind}, and not to text", "bad_reply")
    if re.search("[\ud800-\udfff]", value):
        raise TargetError("its answer has half of a surrogate pair", "bad_reply")
    return value
