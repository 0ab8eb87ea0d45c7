"""Reading JSON as Go does: keys in any case, and null for a zero value.

A shape is `str`, `int`, `bool`, `[shape]`, `{str: shape}`, a dict of fields, `WORDS`, or `Maybe`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from pinfold.api.docker.http import ApiError, bad
from pinfold.spec.errors import printable

Json = dict[str, Any]
WORDS = object()  # One string or a list of them. Null stays None.
_NAMES = {str: "a string", int: "a whole number", bool: "true or false"}


class Maybe(NamedTuple):
    """Null stays None."""

    shape: Any


def alike(names: str, shape: Any) -> Json:
    return dict.fromkeys(names.split(), shape)


def refusal(name: str, why: str = "") -> ApiError:
    return bad(f"Pinfold does not support {printable(name, 200)}" + (why and f": {why}"))


def is_zero(value: object, depth: int = 0) -> bool:
    if isinstance(value, dict | list) and depth < 3:
        items = value.values() if isinstance(value, dict) else value
        return all(is_zero(item, depth + 1) for item in items)
    return not value


def read(shape: Any, value: Any, name: str = "", reasons: Mapping[str, str] = {}) -> Any:
    """It gives every field of the shape. Another is refused, with its entry in `reasons`."""
    if shape is WORDS:
        return read(Maybe([str]), [value] if isinstance(value, str) else value, name)
    if isinstance(shape, Maybe):
        return None if value is None else read(shape.shape, value, name, reasons)
    if not isinstance(shape, dict | list):
        return _scalar(shape, shape() if value is None else value, name)
    value = type(shape)() if value is None else value
    if isinstance(shape, list) != isinstance(value, list) or not isinstance(value, dict | list):
        kind = "a list" if isinstance(shape, list) else "an object"
        raise bad(f"{name or 'the body'} must be {kind}")
    if isinstance(shape, list) or isinstance(value, list):
        return [read(shape[0], item, name, reasons) for item in value]
    if str in shape:
        return {read(str, k, name): read(shape[str], v, name, reasons) for k, v in value.items()}
    given, prefix = {key.lower(): (key, item) for key, item in value.items()}, name and f"{name}."
    found = {
        key: read(inner, given.pop(key.lower(), ("", None))[1], prefix + key, reasons)
        for key, inner in shape.items()
    }
    for key, item in given.values():
        if not is_zero(item):
            raise refusal(prefix + key, reasons.get(key.lower(), ""))
    return found


def _scalar(kind: type, value: Any, name: str) -> Any:
    if type(value) is not kind:
        raise bad(f"{name} must be {_NAMES[kind]}")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise bad(f"{name} is out of range")
    if isinstance(value, str) and (
        "\0" in value or value.encode(errors="replace").decode() != value
    ):
        raise bad(f"{name} has a NUL, or is not valid Unicode")
    return value


def require_one_of(name: str, value: object, *allowed: object, why: str = "") -> None:
    """The zero value is always allowed."""
    if value and value not in allowed:
        raise refusal(f"{name}={value}", why)
