"""Checks on the plain values that a caller gives. Each raises InvalidError, naming the argument."""

from __future__ import annotations

import os
from collections.abc import Mapping

from pinfold.spec.errors import InvalidError, printable

StrPath = str | os.PathLike[str]

MAX_NAME = 255
MAX_PATHS = 500
MAX_TIMEOUT = 10 * 365 * 86400
_MAX_VARIABLE = 128 * 1024 - 1  # The kernel's limit for one NAME=value.


def shown(value: object) -> str:
    return printable(repr(value), 80)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidError(f"{name} must be true or false, not {shown(value)}")
    return value


def check_text(name: str, value: object, empty: bool = False) -> str:
    if not isinstance(value, str):
        raise InvalidError(f"{name} must be a string, not {type(value).__name__}")
    if not value and not empty:
        raise InvalidError(f"{name} is empty")
    if "\0" in value:
        raise InvalidError(f"{name} contains a NUL byte")
    if not value.isascii():
        try:
            value.encode("utf-8", "surrogateescape")
        except UnicodeError:
            raise InvalidError(f"{name} contains half of a UTF-16 surrogate pair") from None
    return value


def _size(text: str) -> int:
    return len(text.encode("utf-8", "surrogateescape"))


def check_path(name: str, value: object) -> str:
    path = check_text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
    if _size(path) > 4095:
        raise InvalidError(f"{name} is longer than the 4095 bytes that a path may have")
    return path


FILES_ONLY = ":files"  # After a live snapshot's id or name, it leaves the memory out.


def check_snapshot_ref(value: object) -> str:
    return check_text("a snapshot's id or name", value)


def is_name(text: str) -> bool:
    word = text.replace("_", "").replace(".", "").replace("-", "")
    return text.isascii() and text[:1].isalnum() and word.isalnum() and len(text) <= MAX_NAME


def check_name(value: object) -> str:
    if not isinstance(value, str) or not is_name(value):
        raise InvalidError(
            f"a sandbox's name has up to {MAX_NAME} letters, digits, _ . and -, and starts with a "
            f"letter or a digit. {shown(value)} does not.",
            "name_invalid",
        )
    return value


def check_port(value: object, least: int = 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value < 65536:
        raise InvalidError(f"a port is a number from {least} to 65535", "port_invalid")
    return int(value)


def check_int(name: str, value: object, least: int, most: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        raise InvalidError(f"{name} must be an integer from {least} to {most}, not {shown(value)}")
    return int(value)


def check_timeout(value: object) -> float | None:
    if value is None:
        return None
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not 0 < value <= MAX_TIMEOUT
    ):
        raise InvalidError(f"timeout must be a positive number of seconds, not {shown(value)}")
    return float(value)


def check_user(value: object) -> str | None:
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    return None if value is None else check_text("user", value)


def check_env(env: object) -> dict[str, str]:
    """A copy of `env`. No message quotes a value, which may be a secret."""
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise InvalidError(f"env must map names to strings, not be a {type(env).__name__}")
    for name, value in env.items():
        if "=" in check_text("a name in env", name):
            raise InvalidError(f"the name {shown(name.partition('=')[0] + '=…')} in env has an =")
        check_text(f"env[{shown(name)}]", value, empty=True)
        if _size(name) + 1 + _size(value) > _MAX_VARIABLE:
            raise InvalidError(f"env[{shown(name)}] is over the 128 KiB that a variable may have")
    return dict(env)
