"""One table of the config. A key is either known and checked, or refused by name."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from pinfold.evals.formats.text import nearest, quoted
from pinfold.spec.errors import InvalidError, printable


class Table:
    def __init__(self, values: Mapping[str, Any], name: str, file: str) -> None:
        self.values, self.name, self.file = values, name, file

    def fault(self, message: str) -> InvalidError:
        place = f" [{printable(self.name)}]" if self.name else ""
        return InvalidError(f"{printable(self.file)}:{place} {message}", "eval_config_invalid")

    def only(self, *known: str) -> Table:
        for key in self.values:
            if key not in known:
                close = nearest(key, known)
                hint = f"did you mean {close}?" if close else f"it takes {', '.join(known)}"
                raise self.fault(f"has no key {quoted(key)}; {hint}")
        return self

    def _get(self, key: str, default: Any, kinds: tuple[type, ...], wanted: str) -> Any:
        value = self.values.get(key, default)
        if value is None:
            raise self.fault(f"needs {key}")
        if type(value) not in kinds:
            hint = "; remove the quotes" if isinstance(value, str) and str not in kinds else ""
            hint = "" if kinds in ((dict,), (list,)) else hint
            raise self.fault(f"{key} must be {wanted}, not {_kind(value)}{hint}")
        return value

    def table(self, key: str) -> Table:
        name = f"{self.name}.{key}" if self.name else key
        return Table(self._get(key, {}, (dict,), "a table"), name, self.file)

    def text(self, key: str, default: str | None = None) -> str:
        value: str = self._get(key, default, (str,), "a string")
        if "\0" in value or (key in self.values and not value.strip()):
            raise self.fault(f"{key} has a NUL character" if "\0" in value else f"{key} is empty")
        return value

    def path(self, key: str) -> str | None:
        """Relative to the config, wherever the command was started."""
        if key not in self.values:
            return None
        given = os.path.expanduser(self.text(key))
        if "\\" in given:
            raise self.fault(f"{key} has a backslash; separate directories with /")
        return os.path.normpath(os.path.join(os.path.dirname(self.file), given))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, (bool,), "true or false"))

    def choice(self, key: str, choices: Sequence[str], default: str | None = None) -> str:
        value = self.text(key, default).strip().lower()
        if value not in choices:
            raise self.fault(f"{key} is {quoted(value)}, and must be one of {', '.join(choices)}")
        return value

    def number(self, key: str, default: float, least: float, most: float) -> float:
        value = self._get(key, default, (int, float), "a number")
        if not least <= value <= most:
            raise self.fault(f"{key} is {quoted(value)}, and must be from {least:,} to {most:,}")
        return float(value)

    def integer(self, key: str, default: int, least: int, most: int) -> int:
        value = self.number(key, default, least, most)
        if not value.is_integer():
            raise self.fault(f"{key} must be a whole number, not {value}")
        return int(value)

    def strings(self, key: str) -> list[str]:
        values: list[str] = self._get(key, [], (list,), "a list of strings")
        if not all(isinstance(each, str) and each.strip() and "\0" not in each for each in values):
            raise self.fault(f"{key} must hold only strings, none of them empty")
        return values


def _kind(value: object) -> str:
    """No message quotes a value of the wrong kind, which may be a secret in the wrong place."""
    names = {str: "a string", bool: "true or false", list: "a list", dict: "a table"}
    return names.get(type(value), "a number" if isinstance(value, int | float) else "a date")
