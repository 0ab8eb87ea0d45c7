"""The `filters` parameter."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from pinfold.api.docker import schema, times
from pinfold.api.docker.http import Exchange, bad, parse_json
from pinfold.spec.errors import printable

Test = Callable[[str], object]
_TRUTHS = {"1": True, "true": True, "0": False, "false": False}


class Filters:
    """Every filter must hold, for one of its values. A label filter must hold for all of them."""

    def __init__(self, exchange: Exchange, known: str) -> None:
        given = parse_json("filters", exchange.text("filters") or "null") or {}
        if isinstance(given, dict):
            given = {k: [*v] if isinstance(v, dict) else v for k, v in given.items()}
        self.values: dict[str, list[str]] = schema.read({str: [str]}, given, "filters")
        for name in self.values.keys() - known.split():
            raise bad(f"invalid filter '{printable(name, 40)}'; here there are: {known}")

    def truth(self, name: str) -> bool | None:
        for text in self.values.get(name, ()):
            if text.lower() not in _TRUTHS:
                raise bad(f"the filter {name} is true or false")
            return _TRUTHS[text.lower()]
        return None

    def match(self, labels: Mapping[str, str], created: float = 0, /, **tests: Test) -> bool:
        def has(text: str) -> bool:
            key, sign, value = text.partition("=")
            return labels.get(key) == value if sign else key in labels

        get = self.values.get
        tests["until"] = lambda text: created < times.moment(text)
        return (
            all(map(has, get("label", ())))
            and not (get("label!") and all(map(has, get("label!", ()))))
            and all(any(map(test, get(name, ()))) for name, test in tests.items() if get(name))
        )


def found_in(*names: str) -> Test:
    """Docker takes a regular expression. This takes the part of that which cannot run for long."""

    def test(pattern: str) -> bool:
        if re.search(r"[][(){}+]|(?<![./])[*?]|\\(?![-./_])", pattern):
            raise schema.refusal(f"the pattern {pattern}", "it may have ^ $ | . .* and /?")
        for choice in pattern.replace("/?", "").split("|"):
            if "?" in choice or "/*" in choice or "\\.*" in choice:
                raise schema.refusal(f"the pattern {pattern}", "it may have ^ $ | . .* and /?")
            parts = [re.compile(part) for part in choice.split(".*")]
            if any(_in_turn(parts, name) for name in names):
                return True
        return False

    return test


def _in_turn(parts: list[re.Pattern[str]], name: str) -> bool:
    at = 0
    for part in parts:
        if not (found := part.search(name, at)):
            return False
        at = found.end()
    return True
