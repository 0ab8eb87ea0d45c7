"""Questions about blocked hosts, between a gateway and `pinfold approve`.

They are files in the state directory, which no sandbox can see, so none can forge or answer one.
Who is there is told by locks on bytes of one file, which end with their process.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import struct
from contextlib import suppress
from typing import Literal, NamedTuple

from pinfold.kernel.atfork import close_private, open_private

Answer = Literal["once", "sandbox", "always", "no"]
ANSWERS: tuple[Answer, ...] = ("once", "sandbox", "always", "no")
ANYONE = ""
_FORMAT = 1
_FLOCK = struct.Struct("hhqqi4x")


class Question(NamedTuple):
    id: str
    sandbox: str  # Its id.
    label: str  # What the user knows it by.
    target: str  # HOST:PORT
    time: float


def _region(kind: int, name: str) -> bytes:
    at = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
    return _FLOCK.pack(kind, os.SEEK_SET, at, 1, 0)


class Questions:
    """Its locks are its own, and it does not see them."""

    def __init__(self, state: str) -> None:
        self._folder = f"{state}/approvals"
        for folder in (self._folder, f"{self._folder}/always", f"{self._folder}/open"):
            os.makedirs(folder, 0o700, exist_ok=True)
        self._locks = open_private(f"{self._folder}/present", os.O_RDWR | os.O_CREAT)

    def close(self) -> None:
        if (locks := self._locks) >= 0:
            self._locks = -1
            close_private(locks)

    def _lock(self, name: str, kind: int = fcntl.F_RDLCK) -> None:
        fcntl.fcntl(self._locks, fcntl.F_OFD_SETLK, _region(kind, name))

    def _is_locked(self, name: str) -> bool:
        found = fcntl.fcntl(self._locks, fcntl.F_OFD_GETLK, _region(fcntl.F_WRLCK, name))
        return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)

    def attend(self, sandbox: str) -> None:
        """Until `close`, a person is there to be told of this sandbox's questions, or ANYONE's."""
        self._lock(sandbox)

    def is_attended(self, sandbox: str) -> bool:
        return self._is_locked(sandbox) or self._is_locked(ANYONE)

    def _write(self, name: str, text: str) -> None:
        with open(draft := f"{self._folder}/open/{name}.{os.getpid()}.new", "w") as file:
            file.write(text)
        os.rename(draft, f"{self._folder}/open/{name}")

    def ask(self, question: Question) -> None:
        self._lock(f"?{question.id}")
        self._write(f"{question.id}.json", json.dumps({"format": _FORMAT, **question._asdict()}))

    def withdraw(self, id: str) -> None:
        for name in (f"{id}.json", f"{id}.answer"):
            with suppress(FileNotFoundError):
                os.unlink(f"{self._folder}/open/{name}")
        self._lock(f"?{id}", fcntl.F_UNLCK)

    def waiting(self) -> list[Question]:
        """Oldest first. Those of a gateway that was killed are cleared away."""
        found, names = [], os.listdir(f"{self._folder}/open")
        for id, kind in (name.split(".", 1) for name in names if "." in name):
            with suppress(FileNotFoundError, ValueError, TypeError):
                if not self._is_locked(f"?{id}"):
                    os.unlink(f"{self._folder}/open/{id}.{kind}")
                elif kind == "json" and f"{id}.answer" not in names:
                    with open(f"{self._folder}/open/{id}.json", "rb") as file:
                        record = json.load(file)
                    if record.pop("format", None) == _FORMAT:
                        found.append(Question(**record))
        return sorted(found, key=lambda question: question.time)

    def is_open(self, question: Question) -> bool:
        """Until its gateway has acted on the answer, or has ended."""
        return self._is_locked(f"?{question.id}")

    def answer(self, question: Question, answer: Answer) -> None:
        if answer == "always":
            open(f"{self._folder}/always/{question.target}", "w").close()
        self._write(f"{question.id}.answer", answer)

    def answer_to(self, id: str) -> str:
        try:
            with open(f"{self._folder}/open/{id}.answer") as file:
                return file.read()
        except FileNotFoundError:
            return ""

    def always(self) -> list[str]:
        return sorted(os.listdir(f"{self._folder}/always"))

    def forget(self, target: str) -> None:
        os.unlink(f"{self._folder}/always/{target}")
