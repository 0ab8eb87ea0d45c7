"""pinfold.toml, and the trust that it needs before it may widen a sandbox's access."""

from __future__ import annotations

import difflib
import hashlib
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pinfold.host.state import state_dir, write_whole
from pinfold.spec.checks import check_path, shown
from pinfold.spec.errors import InvalidError, printable
from pinfold.spec.settings import FLAGS, HARMLESS
from pinfold.spec.text import decode
from pinfold.spec.toml import parse_toml
from pinfold.spec.volumes import Volume, parse_volume

MAX_BYTES = 1 << 20
MAX_ENTRIES = 10_000
# In case it is a FIFO or a terminal.
_GENTLY = 0 if sys.platform == "win32" else os.O_NONBLOCK | os.O_NOCTTY
_KEYS = [name for name in FLAGS if name not in ("config", "no-config") and name != "detach"]
_PASTED = {
    "\u201c": "curly quotes, and TOML needs straight ones",
    "\xa0": "a no-break space, and TOML needs plain ones",
    "```": "a Markdown fence",
}


def locate(path: str) -> str:
    """The name that trust goes by. A link to a trusted file is another file."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _marker(path: str) -> str:
    return f"{state_dir()}/trust/{hashlib.sha256(os.fsencode(path)).hexdigest()}"


def _markers(path: str) -> list[str]:
    """Those of this file in each worktree of its repository."""
    twins = [path]
    if sys.platform == "linux":
        from pinfold.rootfs.git.worktrees import same_file

        twins += same_file(path)
    return [marker for twin in dict.fromkeys(twins) if os.path.exists(marker := _marker(twin))]


def distrust(path: str) -> bool:
    """Whatever the file holds now, and even if it is gone. False if it had no trust."""
    markers = _markers(locate(path))
    for marker in markers:
        os.unlink(marker)
    return bool(markers)


class ConfigFile:
    """One file, read once, so that what is trusted is what is used.

    The user's own serves every `workspace`, so it hides its paths in whichever has them. The keys
    in `more` are no flags, and are kept apart as they are.
    """

    def __init__(self, path: str, workspace: str | None = None, more: Sequence[str] = ()) -> None:
        self.path, self._workspace = locate(path), workspace
        self._content = self._read()
        self.settings: dict[str, Any] = {}
        self.more: dict[str, Any] = {}
        for key, value in self._parse().items():
            name = key.lower().replace("_", "-")
            if name in more:
                self.more[name] = value
                continue
            if name not in _KEYS:
                nearest = difflib.get_close_matches(name[:100], [*_KEYS, *more], 1, 0)[0]
                raise self._error(f"unknown key {shown(key)}; the nearest valid one is '{nearest}'")
            if name in self.settings:
                raise self._error(f"{name} is given twice")
            self.settings[name] = self._value(name, value)
        if workspace and "hide" in self.settings:
            self.settings["hide"] = [*filter(os.path.lexists, self.settings["hide"])]

    def _error(self, problem: str) -> InvalidError:
        return InvalidError(f"{printable(self.path)}: {problem}", "config_invalid")

    @contextmanager
    def naming(self) -> Iterator[None]:
        """An error from within is reported as this file's."""
        try:
            yield
        except InvalidError as error:
            raise self._error(str(error)) from None

    def _read(self) -> bytes:
        try:
            with open(
                self.path, "rb", opener=lambda path, how: os.open(path, how | _GENTLY)
            ) as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise self._error("is not a regular file")
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise self._error(str(error.strerror)) from None
        if len(content) > MAX_BYTES:
            raise self._error("is over the limit of 1 MiB")
        return content

    def _parse(self) -> dict[str, Any]:
        try:
            text = decode(self._content)
            # As text, since a variable set to 3.10 must not become 3.1.
            return parse_toml(text, parse_float=str)
        except UnicodeError:
            raise self._error("is not UTF-8 text; save it as UTF-8") from None
        except ValueError as error:
            hint = "".join(f"; it has {what}" for mark, what in _PASTED.items() if mark in text)
            raise self._error(f"is not valid TOML: {printable(str(error))}{hint}") from None

    def _value(self, name: str, value: object) -> Any:
        """The value as the flag would have given it."""
        row = FLAGS[name]
        if row.arity == "switch":
            if not isinstance(value, bool):
                raise self._error(f"{name} must be true or false")
            return value
        if row.arity == "one":
            return self._text(name, value)
        if isinstance(value, list | dict) and len(value) > MAX_ENTRIES:
            raise self._error(f"{name} has more than the limit of {MAX_ENTRIES:,} entries")
        if isinstance(value, dict) and row.kind in ("env", "aliases"):
            if any("=" in key for key in value):
                raise self._error(f"a name in {name} has an =")
            return [f"{key}={self._text(name, item)}" for key, item in value.items()]
        return [self._text(name, item) for item in (value if isinstance(value, list) else [value])]

    def _text(self, name: str, value: object) -> str | Volume:
        if isinstance(value, bool) or not isinstance(value, str | int) or "\0" in str(value):
            raise self._error(f"{name} takes {FLAGS[name].metavar}, as a string or a number")
        if FLAGS[name].kind in ("path", "paths", "hidden"):
            if value == "":
                raise self._error(f"{name} has an empty path")
            with self.naming():
                path = os.path.expanduser(check_path(name, str(value)))
            top = self._workspace if FLAGS[name].kind == "hidden" else None
            path = os.path.join(top or os.path.dirname(self.path), path)
            # As it will be used. Judged with its dots, one through a link would seem elsewhere.
            return os.path.normpath(path)
        if FLAGS[name].kind == "volumes":
            with self.naming():
                return parse_volume(str(value), os.path.dirname(self.path))
        return str(value)

    def widening(self, workspace: str | None) -> list[str]:
        """The keys that give a command more than it would have without this file."""

        def narrows(name: str, value: Any) -> bool:
            row = FLAGS[name]
            if row.traits & HARMLESS or value in (False, []):
                return True
            return row.safe is not None and row.safe(value, workspace)

        with self.naming():
            return [name for name, value in self.settings.items() if not narrows(name, value)]

    def _digest(self) -> bytes:
        return b"sha256:" + hashlib.sha256(self._content).hexdigest().encode() + b"\n"

    def is_trusted(self) -> bool:
        return any(Path(marker).read_bytes() == self._digest() for marker in _markers(self.path))

    def trust(self) -> None:
        os.makedirs(os.path.dirname(_marker(self.path)), 0o700, exist_ok=True)
        write_whole(_marker(self.path), self._digest())
