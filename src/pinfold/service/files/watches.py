"""Watches of a folder that outlast a request, for clients that ask now and then what is new."""

from __future__ import annotations

import os

from pinfold.client.files import AsyncWatch
from pinfold.client.sandbox import AsyncSandbox
from pinfold.service.files.filesystem import Filesystem
from pinfold.spec.errors import FileError, StateError, printable
from pinfold.spec.values import Change, FileInfo

MAX_WATCHES = 128
_BATCH = 10_000

Seen = tuple[Change, FileInfo | None]


class DirectoryWatch:
    """Each change comes with what is at its path by the time that it is read."""

    def __init__(self, tree: Filesystem, folder: str, changes: AsyncWatch, detail: bool) -> None:
        self.tree, self.folder, self.detail = tree, folder, detail
        self._changes = changes
        self._overflowed = False

    @classmethod
    async def open(
        cls, tree: Filesystem, path: str, recursive: bool, detail: bool
    ) -> DirectoryWatch:
        folder = tree.absolute(path)
        if not (await tree.files.stat(folder)).is_dir:
            raise FileError(f"{printable(folder)}: Not a directory", "not_a_directory")
        return cls(tree, folder, await tree.files.watch(folder, recursive=recursive), detail)

    async def next(self, timeout: float | None = None) -> Seen | None:
        """None after `timeout`, or when the folder is gone."""
        if (change := await self._changes.get(timeout)) is None:
            return None
        if change.kind == "overflow":
            raise _missed()
        if change.kind == "removed" or not (self.detail or change.kind == "added"):
            return change, None
        try:
            path = f"{self.folder}/{change.path}"
            return change, await self.tree.files.stat(path, follow_symlinks=False)
        except FileError:
            return change, None

    async def news(self) -> list[Seen]:
        """What has happened since the last call. A gap is an error, after what came before it."""
        if self._overflowed:
            self._overflowed = False
            raise _missed()
        found: list[Seen] = []
        try:
            while len(found) < _BATCH and (seen := await self.next(0)):
                found.append(seen)
        except StateError as error:
            if error.code != "events_missed" or not found:
                raise
            self._overflowed = True
        return found

    def close(self) -> None:
        self._changes.close()


def _missed() -> StateError:
    message = "changes came faster than they were read, and some were missed; list the directory"
    return StateError(message, "events_missed")


class Watches:
    """Those of one sandbox."""

    def __init__(self, _: AsyncSandbox) -> None:
        self._watches: dict[str, DirectoryWatch] = {}

    def add(self, watch: DirectoryWatch) -> str:
        if len(self._watches) >= MAX_WATCHES:
            watch.close()
            message = f"a sandbox has at most {MAX_WATCHES} watchers; stop some"
            raise StateError(message, "too_many_requests")
        id = os.urandom(8).hex()
        self._watches[id] = watch
        return id

    def find(self, id: str) -> DirectoryWatch:
        if id not in self._watches:
            raise StateError(f"there is no watcher '{printable(id, 80)}'", "watcher_not_found")
        return self._watches[id]

    def remove(self, id: str) -> None:
        self.find(id).close()
        del self._watches[id]

    async def aclose(self) -> None:
        while self._watches:
            self._watches.popitem()[1].close()
