"""Placeholders, and values that come from the environment."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from pinfold.evals.formats.items import Item
from pinfold.evals.formats.table import Table
from pinfold.evals.formats.text import quoted

_PLACEHOLDER = re.compile(r"\{\{([A-Za-z_]\w*)\}\}|\{([A-Za-z_]\w*)\}")
_FIELDS = {"prompt": "prompt", "lang": "lang", "item_id": "id"}
_SECRET_NAME = re.compile(
    r"(?i)secret|passw|credential|authorization|cookie|token(?!s|iz)|key(?![a-z])|(?<![a-z])auth$"
)
_SHORTEST_SECRET = 4  # Anything shorter turns up in ordinary text.


def looks_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def placeholders(text: str) -> set[str]:
    return {match[2] for match in _PLACEHOLDER.finditer(text) if match[2] in _FIELDS}


class Fixed(NamedTuple):
    """A value that is sent as it is, and is described by its label alone."""

    value: str
    label: str


def fill(template: Any, item: Item, escape: Callable[[str], str] = str) -> Any:
    """One pass, so that a prompt which itself holds `{lang}` arrives unchanged."""

    def replace(match: re.Match[str]) -> str:
        if match[1]:
            return f"{{{match[1]}}}"
        return escape(getattr(item, _FIELDS[match[2]])) if match[2] in _FIELDS else match[0]

    if isinstance(template, str):
        return _PLACEHOLDER.sub(replace, template)
    if isinstance(template, dict):
        return {key: fill(value, item) for key, value in template.items()}
    if isinstance(template, list):
        return [fill(value, item) for value in template]
    return template.value if isinstance(template, Fixed) else template


def shape(template: Any) -> Any:
    """The template with no secret in it."""
    if isinstance(template, dict):
        return {key: shape(value) for key, value in template.items()}
    if isinstance(template, list):
        return [shape(value) for value in template]
    return template.label if isinstance(template, Fixed) else template


class AdapterTemplates:
    """Reads one adapter's templates, and remembers what they use and what must stay hidden."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._hidden: dict[str, tuple[str, bool]] = {}  # By value: its name, and if it is a secret.
        self.used: set[str] = set()
        self.warnings: list[str] = []

    def text(self, text: str, place: str) -> str:
        for match in _PLACEHOLDER.finditer(text):
            name = match[2]
            if name and name not in _FIELDS and not text.endswith("$", 0, match.start()):
                raise self._table.fault(
                    f"{place} has the unknown placeholder {match[0]}; there are {{prompt}}, "
                    f"{{lang}} and {{item_id}}, and {{{match[0]}}} gives the braces themselves"
                )
        self.used |= placeholders(text)
        return text

    def value(self, value: Any, key: str, place: str) -> Any:
        if isinstance(value, dict) and set(value) == {"env"} and isinstance(value["env"], str):
            return self._variable(value["env"], key, place)
        if isinstance(value, dict):
            return {k: self.value(v, k, f"{place}.{quoted(k)[1:-1]}") for k, v in value.items()}
        if isinstance(value, list):
            return [self.value(each, key, place) for each in value]
        if isinstance(value, str) and value and looks_secret(key) and not placeholders(value):
            self.warnings.append(f'{place} looks like a secret; write it as {{env = "NAME"}}')
            self.hide(value, key, True)
            return Fixed(value, "(withheld)")
        if isinstance(value, str):
            return self.text(value, place)
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise self._table.fault(f"{place} has a value that JSON cannot hold; quote it")
        return value

    def strings(self, key: str) -> dict[str, str | Fixed]:
        """A table of names and text, such as headers or variables."""
        found = {}
        for name, given in self._table.table(key).values.items():
            place = f"{key}.{quoted(name)[1:-1]}"
            found[name] = self.value(given, name, place)
            if not isinstance(found[name], str | Fixed):
                raise self._table.fault(f'{place} must be a string, or {{env = "NAME"}}')
        return found

    def _variable(self, name: str, key: str, place: str) -> Fixed:
        if not (value := os.environ.get(name)):
            raise self._table.fault(f"{place} needs the variable {quoted(name)}, which is not set")
        self.hide(value, name, looks_secret(name) or looks_secret(key))
        return Fixed(value, f"(from ${name})")

    def hide(self, value: str, name: str, secret: bool) -> None:
        bare = re.sub(r"(?i)^(bearer|basic|token) +", "", value.strip())
        for spelling in (value, bare, json.dumps(bare)[1:-1]):
            if len(spelling) >= _SHORTEST_SECRET and (secret or spelling not in self._hidden):
                self._hidden[spelling] = (name, secret)

    def scrub(self, text: str, secrets_only: bool = False) -> str:
        """An answer loses only secrets. It may well mention a model's name from the environment."""
        for value in sorted(self._hidden, key=len, reverse=True):
            name, secret = self._hidden[value]
            if secret or not secrets_only:
                text = text.replace(value, f"(value of {name})")
        return text

    def require_prompt(self, sent_anyway: bool = False) -> None:
        if "prompt" not in self.used and not sent_anyway:
            raise self._table.fault("never sends {prompt}, so the target would not see a question")
