"""A recording in progress. It lies beside the bundle that it will become, and cannot be graded."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
from collections.abc import Mapping
from typing import Any

from pinfold.evals.formats import seal
from pinfold.evals.formats.attempts import Attempt, parse_attempt
from pinfold.evals.formats.bundle import MANIFEST
from pinfold.evals.formats.text import fault, to_json, write_file
from pinfold.spec.errors import InvalidError

Key = tuple[str, int]  # An item's id, and the attempt's number.
_HEAD = {"format": "pinfold-journal", "format_version": 1}


def _is_recording(folder: str) -> bool:
    try:
        with open(os.path.join(folder, MANIFEST), "rb") as file:
            manifest = json.load(file)
        # A folder with anything else in it is somebody's own work.
        own = {MANIFEST, seal.CHECKSUMS, *manifest["files"].values()}
        return isinstance(manifest["recording"], dict) and set(os.listdir(folder)) <= own
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return False


class Journal:
    def __init__(self, destination: str) -> None:
        self._destination = os.path.realpath(destination)
        self._previous = f"{self._destination}.previous"
        self._folder = f"{self._destination}.partial"
        for path in (self._destination, self._previous):
            empty = os.path.isdir(path) and not os.listdir(path)
            if os.path.lexists(path) and not empty and not _is_recording(path):
                raise fault(path, "it is not just a recording, so it will not be replaced")
        os.makedirs(self._folder, exist_ok=True)
        self._path = os.path.join(self._folder, "journal.jsonl")
        self._file = open(self._path, "a+b")  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise fault(destination, "another `pinfold eval record` is writing it") from None
        self._file.seek(0)
        # After the last newline there is nothing, or a line that was cut short.
        self._lines = self._file.read().split(b"\n")[:-1]
        self.kept = max(0, len(self._lines) - 1)

    def set_aside(self) -> None:
        """Move the last recording, so that a run which fails cannot be graded by stale evidence."""
        if os.path.isdir(self._destination) and os.listdir(self._destination):
            if os.path.isdir(self._previous):
                shutil.rmtree(self._previous)
            os.rename(self._destination, self._previous)

    def begin(self, identity: Mapping[str, Any], resume: bool) -> dict[Key, Attempt]:
        """Give the attempts that need not be made again."""
        done = self._read(identity) if resume and self.kept else {}
        self.kept = len(done)
        self._file.truncate(sum(len(line) + 1 for line in self._lines) if done else 0)
        if not done:
            self._write({**_HEAD, **identity})
        self._lines = []
        return done

    def _read(self, identity: Mapping[str, Any]) -> dict[Key, Attempt]:
        try:
            head, *rows = map(json.loads, self._lines)
            if (version := head["format_version"]) > _HEAD["format_version"]:
                rows = []  # They may have fields that we would take for damage.
            changed = [key for key, value in {**_HEAD, **identity}.items() if head[key] != value]
            done = {(r.pop("id"), r.pop("attempt")): parse_attempt(r, self._path) for r in rows}
        except (ValueError, KeyError, TypeError, AttributeError, InvalidError):
            raise fault(self._path, "it is damaged; record again without --resume") from None
        if version != _HEAD["format_version"]:
            why = f"it is of version {version}; upgrade Pinfold, or record again without --resume"
            raise fault(self._path, why)
        if changed:
            why = f"the {' and '.join(changed)} changed since; record again without --resume"
            raise fault(self._folder, why)
        return done

    def add(self, key: Key, attempt: Attempt) -> None:
        self._write({"id": key[0], "attempt": key[1], **attempt.fields()})
        self.kept += 1

    def _write(self, fields: Mapping[str, Any]) -> None:
        self._file.write(to_json(fields))
        self._file.flush()

    def publish(self, files: Mapping[str, bytes]) -> str:
        """The bundle appears whole and sealed, or not at all. Gives its hash."""
        draft = os.path.join(self._folder, "bundle")
        shutil.rmtree(draft, ignore_errors=True)
        for name, data in files.items():
            write_file(os.path.join(draft, name), data)
        sha256 = seal.seal(draft, files)
        os.rename(draft, self._destination)
        self.kept = 0
        return sha256

    def close(self) -> None:
        if not self.kept:
            os.unlink(self._path)
            if not os.listdir(self._folder):
                os.rmdir(self._folder)
        self._file.close()
