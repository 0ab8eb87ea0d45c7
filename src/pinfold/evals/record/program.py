"""The `subprocess` adapter: a program on the host, with no confinement and no socket of ours."""

from __future__ import annotations

import hashlib
import os
import shutil
import threading
from typing import Any

from pinfold.evals.formats.attempts import Attempt
from pinfold.evals.formats.items import Item
from pinfold.evals.formats.table import Table
from pinfold.evals.formats.text import quoted
from pinfold.evals.record import processes
from pinfold.evals.record.adapter import Adapter, TargetError
from pinfold.evals.record.call import KEYS, Call
from pinfold.evals.record.templates import Fixed, fill


def _sha256(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


class ProgramAdapter(Adapter):
    def __init__(self, table: Table) -> None:
        super().__init__(table.only(*KEYS))
        self._call = Call(self, longest=900)
        self._workdir = os.path.abspath(table.path("workdir") or os.path.dirname(table.file))
        if not os.path.isdir(self._workdir):
            raise table.fault(f"workdir {quoted(self._workdir)} is not a directory")
        self._env = {"PATH": Fixed(os.environ.get("PATH", os.defpath), ""), **self._call.env}
        self._program = self._find(self._call.command[0])
        self._stop = threading.Event()

    def _find(self, name: str) -> str:
        """Links are left as they are: a virtual environment's Python goes by its own path."""
        if "/" not in name:
            given = self._env["PATH"]
            folders = (given.value if isinstance(given, Fixed) else given).split(os.pathsep)
            search = os.pathsep.join(os.path.join(self._workdir, each) for each in folders)
            if found := shutil.which(name, path=search):
                return found
            beside = os.path.exists(os.path.join(self._workdir, name))
            hint = f"; write {quoted('./' + name)} for the one in workdir" * beside
            raise self.table.fault(f"the program {quoted(name)} is not on PATH{hint}")
        path = os.path.join(self._workdir, name)
        if not os.path.isfile(path):
            raise self.table.fault(f"the program {quoted(name)} is not there")
        if not os.access(path, os.X_OK):
            raise self.table.fault(f"the program {quoted(name)} is not executable")
        return path

    def describe(self) -> dict[str, Any]:
        paths = {word: os.path.join(self._workdir, word) for word in self._call.command[1:]}
        return self._call.describe("subprocess", list(self._env)) | {
            "program_sha256": _sha256(self._program),
            "arguments_sha256": {w: _sha256(p) for w, p in paths.items() if os.path.isfile(p)},
            "program_hash_note": "Files that the program loads by itself are not hashed.",
        }

    def ask(self, item: Item) -> Attempt:
        call = self._call
        try:
            ending = processes.run(
                [self._program, *call.argv(item)[1:]],
                call.data(item),
                cwd=self._workdir,
                env=fill(self._env, item),
                timeout=call.timeout,
                max_output=call.max_output,
                stop=self._stop,
            )
        except (OSError, ValueError) as error:
            why = error.strerror if isinstance(error, OSError) else "a variable has a NUL character"
            hint = "; check its #! line" * isinstance(error, FileNotFoundError)
            raise TargetError(f"the program could not start: {why}{hint}", "not_started") from None
        return Attempt(call.answer(ending))

    def interrupt(self) -> None:
        self._stop.set()
