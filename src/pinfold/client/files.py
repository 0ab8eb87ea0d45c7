"""The files of a sandbox, through execd."""

from __future__ import annotations

import io
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable
from functools import partial
from typing import Any, BinaryIO

from pinfold.backends.channel import MAX_ID, Channel, Stream, expect, violation, within
from pinfold.client.processes import Data, action_for, as_bytes
from pinfold.concurrency.waiting import Expired, blocking, offload
from pinfold.protocol import ops
from pinfold.spec.errors import FileError, InvalidError, StateError
from pinfold.spec.sandbox import (
    StrPath,
    check_flag,
    check_int,
    check_path,
    check_timeout,
    check_user,
)
from pinfold.spec.values import Change, FileInfo, Listing

MAX_READ = 1 << 30
MAX_ENTRIES = 2_000_000
_KINDS = ("file", "directory", "symlink", "other")
_CHANGES = ("added", "changed", "removed", "overflow")


def _info(entry: object) -> FileInfo:
    types = [str, str, int, int, int, int, int]
    if not isinstance(entry, list) or len(entry) != 8 or [*map(type, entry[:7])] != types:
        raise violation("a file's description is malformed")
    name, kind, size, mode, changed, uid, gid, target = entry
    if kind not in _KINDS or not isinstance(target, str | None):
        raise violation("a file's description is malformed")
    return FileInfo(
        name=name,
        kind=kind,
        size=size,
        mode=mode,
        mtime=changed / 1e9,
        uid=uid,
        gid=gid,
        target=target,
    )


def change(pair: object) -> Change:
    if not (isinstance(pair, list) and len(pair) == 2 and type(pair[0]) is str):
        raise violation("a change is malformed")
    if pair[1] not in _CHANGES:
        raise violation("a change is of an unknown kind")
    return Change(*pair)


class AsyncWatch:
    """Changes as they happen, by their paths from the watched folder. Close it when done."""

    def __init__(self, channel: Channel, stream: Stream[ops.Empty]) -> None:
        self._channel, self._stream = channel, stream
        self._closed = False

    def __del__(self) -> None:
        self.close()

    async def __aenter__(self) -> AsyncWatch:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def __aiter__(self) -> AsyncIterator[Change]:
        while found := await self.get():
            yield found

    async def get(self, timeout: float | None = None) -> Change | None:
        """The next change. None after `timeout`, once closed, or when the folder is gone."""
        seconds = 0 if timeout == 0 else check_timeout(timeout)
        stream = self._stream
        wait = partial(stream.bell.until, lambda: self._closed or stream.has_item() or stream.ended)
        await within(self._channel, seconds, wait)
        try:
            event = await stream.next(0)
        except Expired:
            return None
        if self._closed:
            return None
        if not isinstance(event, dict):
            await self._stream.result()
            return None
        return change([event.get("path"), event.get("kind")])

    def close(self) -> None:
        self._closed = True
        self._stream.cancel()
        self._stream.bell.ring()


class AsyncFiles:
    """Files under one folder, which no path or link can leave."""

    def __init__(self, channel: Callable[[], Channel], scope: ops.Scope) -> None:
        self._channel = channel
        self._scope = scope

    def as_user(self, user: str | int) -> AsyncFiles:
        """The same files, with the rights of another of an image's users."""
        return AsyncFiles(self._channel, self._scope | {"user": check_user(user)})

    def _at(self, path: object) -> ops.OfPath:
        return {**self._scope, "path": check_path("path", path)}

    async def _change(self, request: ops.Request[ops.Empty], id: int | None) -> None:
        channel = self._channel()
        with channel.open(request, action_for(channel, request.fields, id)) as stream:
            await stream.result()

    async def _read(
        self, path: object, offset: object, length: object, most: int | None
    ) -> AsyncGenerator[bytes, None]:
        start = check_int("offset", offset, 0, MAX_ID)
        length = None if length is None else check_int("length", length, 0, MAX_ID)
        fields: ops.Read = {**self._at(path), "offset": start, "length": length, "most": most}
        left = min(n for n in (most, length, MAX_ID) if n is not None)
        with self._channel().open(ops.READ(fields)) as stream:
            while (item := await stream.next()) is not None:
                if not isinstance(item, bytes) or (left := left - len(item) + 1) < 0:
                    raise violation("a read gave more than was asked for")
                yield item[1:]
            await stream.result()

    async def read(self, path: StrPath, *, offset: int = 0, length: int | None = None) -> bytes:
        """A file's bytes, or a range of them, up to 1 GiB."""
        content = io.BytesIO()  # Joining pieces would need the memory twice over.
        async for piece in self._read(path, offset, length, MAX_READ):
            content.write(piece)
        return content.getvalue()

    def stream(
        self, path: StrPath, *, offset: int = 0, length: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        """A file of any size, in pieces."""
        return self._read(path, offset, length, None)

    async def write(
        self,
        path: StrPath,
        data: Data | BinaryIO | Iterable[bytes] | AsyncIterable[bytes],
        *,
        mode: int | None = None,
        id: int | None = None,
    ) -> FileInfo:
        """Create a file, with any missing folders above it, or write over one as a shell may.

        An existing file keeps its owner, ACL and links, and its mode unless `mode` is given.
        """
        checked = None if mode is None else check_int("mode", mode, 0, 0o777)
        fields: ops.Create = {**self._at(path), "mode": checked}
        channel, pieces = self._channel(), _pieces(data)
        with channel.open(ops.WRITE(fields), action_for(channel, fields, id, data)) as stream:
            async for piece in pieces:
                await stream.write(piece)
                if stream.ended:
                    break
            stream.end_input()
            return _info((await stream.result())["entry"])

    async def stat(self, path: StrPath, *, follow_symlinks: bool = True) -> FileInfo:
        follow = check_flag("follow_symlinks", follow_symlinks)
        with self._channel().open(ops.STAT({**self._at(path), "follow": follow})) as stream:
            return _info((await stream.result())["entry"])

    async def exists(self, path: StrPath) -> bool:
        try:
            await self.stat(path)
        except FileError as error:
            if error.code in ("not_found", "not_a_directory"):
                return False
            raise
        return True

    async def list(
        self, path: StrPath = ".", *, offset: int = 0, limit: int | None = None
    ) -> Listing:
        """A folder's entries, sorted by name, or one page of them. Links are not followed."""
        limit = None if limit is None else check_int("limit", limit, 0, MAX_ENTRIES)
        offset = check_int("offset", offset, 0, MAX_ID)
        fields: ops.List = {**self._at(path), "offset": offset, "limit": limit}
        listing, size = Listing(), 0
        with self._channel().open(ops.LIST(fields)) as stream:
            while (page := await stream.next()) is not None:
                for entry in map(_info, expect(ops.Page, page)["entries"]):
                    if "/" in entry.name or entry.name in ("", ".", ".."):
                        raise violation("a folder's entry has an impossible name")
                    size += len(entry.name) + len(entry.target or "")
                    listing.append(entry)
                if len(listing) > MAX_ENTRIES or size > MAX_READ:
                    message = f"the folder has over {MAX_ENTRIES} entries; list it in pages"
                    raise FileError(message, "too_large")
            listing.total = (await stream.result())["total"]
        return listing

    async def mkdir(self, path: StrPath, *, mode: int | None = None, id: int | None = None) -> None:
        """Make a folder and any missing above it. One that exists is left as it is."""
        checked = None if mode is None else check_int("mode", mode, 0, 0o1777)
        await self._change(ops.MKDIR({**self._at(path), "mode": checked}), id)

    async def chmod(self, path: StrPath, mode: int, *, id: int | None = None) -> None:
        """Set the mode of a file or a folder, or of what a link points to."""
        checked = check_int("mode", mode, 0, 0o7777)
        await self._change(ops.CHMOD({**self._at(path), "mode": checked}), id)

    async def chown(
        self,
        path: StrPath,
        owner: str | int | None = None,
        group: str | int | None = None,
        *,
        id: int | None = None,
    ) -> None:
        """Names are those of the sandbox's passwd and group files. None leaves one as it is."""
        owner, group = check_user(owner), check_user(group)
        if ":" in f"{owner}{group}":
            raise InvalidError("give the owner and the group separately, with no colon")
        await self._change(ops.CHOWN({**self._at(path), "owner": owner, "group": group}), id)

    async def move(
        self, source: StrPath, target: StrPath, *, overwrite: bool = True, id: int | None = None
    ) -> None:
        to, overwrite = check_path("target", target), check_flag("overwrite", overwrite)
        await self._change(ops.MOVE({**self._at(source), "target": to, "overwrite": overwrite}), id)

    async def remove(
        self, path: StrPath, *, recursive: bool = False, id: int | None = None
    ) -> None:
        """Remove a file, a link or an empty folder; with `recursive`, any folder."""
        fields: ops.OfTree = {**self._at(path), "recursive": check_flag("recursive", recursive)}
        await self._change(ops.REMOVE(fields), id)

    async def watch(self, path: StrPath = ".", *, recursive: bool = False) -> AsyncWatch:
        """Every change from now on to a file, or to what is in a folder."""
        fields: ops.OfTree = {**self._at(path), "recursive": check_flag("recursive", recursive)}
        channel = self._channel()
        stream = channel.open(ops.WATCH(fields))
        watch = AsyncWatch(channel, stream)
        if await stream.next() is None:
            await stream.result()
            raise StateError("the watch ended as it began", "sandbox_lost")
        return watch


def _pieces(data: Any) -> AsyncIterator[bytes | memoryview]:
    async def generate() -> AsyncIterator[bytes | memoryview]:
        if isinstance(data, Data):
            yield as_bytes("data", data)
        elif isinstance(data, AsyncIterable):
            async for piece in data:
                yield as_bytes("data", piece)
        elif hasattr(data, "read"):
            read = partial(data.read, 1 << 20)  # A blocking caller's own code stays on its thread.
            while piece := read() if blocking() else await offload(read):
                yield as_bytes("data", piece)
        else:
            for piece in data:
                yield as_bytes("data", piece)

    if not (isinstance(data, Data | Iterable | AsyncIterable) or hasattr(data, "read")):
        raise InvalidError("data must be bytes, a string, an open file, or an iterable of bytes")
    return generate()
