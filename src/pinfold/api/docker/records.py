"""Networks and volumes on disk: a directory for each, with its record.

See docs/internals/state.md.
"""

from __future__ import annotations

import json
import os
import re
import time
from contextlib import suppress

from pinfold.api.docker.http import ApiError, bad
from pinfold.api.docker.schema import Json
from pinfold.backends.named import locations, store
from pinfold.host.state import write_whole
from pinfold.spec.errors import FileError, StateError, printable

FORMAT = 1
MAX_DOCKER_NAME = 200
_NAME = re.compile(rf"[a-zA-Z0-9][a-zA-Z0-9_.-]{{0,{MAX_DOCKER_NAME - 1}}}")


def check_name(kind: str, name: str) -> str:
    if not _NAME.fullmatch(name):
        raise bad(
            f"invalid {kind} name {printable(name, 80)}: it has up to {MAX_DOCKER_NAME} letters, "
            "digits, _ . and -, and starts with a letter or a digit"
        )
    return name


def new_id() -> str:
    return os.urandom(32).hex()


def checked(record: Json) -> Json:
    if record["format"] > FORMAT:
        message = f"a later Pinfold made this, in format {record['format']}; upgrade Pinfold"
        raise StateError(message, "store_too_new")
    return record


class Records:
    """There are at most `most`, if that is not 0."""

    def __init__(self, folder: str, kind: str, most: int) -> None:
        self.folder, self._kind, self._most = f"{folder}/{kind}s", kind, most

    def get(self, name: str) -> Json | None:
        if _NAME.fullmatch(name):
            with suppress(FileNotFoundError), open(f"{self.folder}/{name}/record.json") as file:
                return checked(json.load(file))
        return None

    def all(self) -> list[Json]:
        return [*filter(None, map(self.get, sorted(locations.listdir(self.folder))))]

    def add(self, name: str, fields: Json, inner: str = "") -> Json:
        """`inner` is a directory to make beside the record."""
        record = {"format": FORMAT, "name": check_name(self._kind, name), "created": time.time()}
        if self._most and len(locations.listdir(self.folder)) >= self._most:
            raise ApiError(
                403, "quota_exceeded", f"a sandbox has at most {self._most} {self._kind}s"
            )
        with store.storing(f"the {self._kind}"):
            for folder in (os.path.dirname(self.folder), self.folder, f"{self.folder}/{name}"):
                os.makedirs(folder, 0o700, exist_ok=True)
            if inner and not os.path.isdir(f"{folder}/{inner}"):
                os.mkdir(f"{folder}/{inner}")
                os.chmod(f"{folder}/{inner}", 0o755)
            write_whole(f"{folder}/record.json", json.dumps(record | fields).encode(), 0o600)
        return record | fields

    def remove(self, name: str) -> None:
        store.discard_files(f"{self.folder}/{name}")
        if self.get(name):
            raise FileError(f"cannot remove the {self._kind} {name}")
