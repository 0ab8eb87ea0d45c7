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
from pinfold.spec.checks import (
    StrPath,
    check_flag,
    check_int,
    check_path,
    check_timeout,
    check_user,
)
from pinfold.spec.errors import FileError, InvalidError, StateError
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
    """File changes as they happen, by their paths from the watched directory.

    Iterate over it, or call `get`. Close it when you are done.
    """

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
        """Wait for the next change.

        Args:
            timeout: The most seconds to wait. With 0 it only polls, and with None it has no limit.

        Returns:
            The change. None after the timeout, once the watch is closed, or when its directory is
            gone.

        Raises:
            InvalidError: An argument is wrong.
            StateError: The sandbox is closed or lost.
        """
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
        """Stop watching, and wake any caller that is waiting. Calling it again is fine."""
        self._closed = True
        self._stream.cancel()
        self._stream.bell.ring()


class AsyncFiles:
    """The files under one directory, which no path or symbolic link can leave.

    A sandbox's `files` has its workspace as the top directory, and its `rootfs` has `/`.
    """

    def __init__(self, channel: Callable[[], Channel], scope: ops.Scope) -> None:
        self._channel = channel
        self._scope = scope

    def as_user(self, user: str | int) -> AsyncFiles:
        """Act with the permissions of another of an image's users.

        Args:
            user: A name, a uid, or "name:group". It is looked up at each later call.

        Returns:
            The same files, as that user.

        Raises:
            InvalidError: An argument is wrong.
        """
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
        """Read a file, or a range of it, up to 1 GiB.

        Args:
            path: A path, either relative to the top directory or absolute.
            offset: The first byte to read.
            length: The most bytes to read. By default, all the rest.

        Returns:
            The bytes.

        Raises:
            FileError: It is missing or is not a regular file, or the range is "too_large".
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
        content = io.BytesIO()  # Joining pieces would need the memory twice over.
        async for piece in self._read(path, offset, length, MAX_READ):
            content.write(piece)
        return content.getvalue()

    def stream(
        self, path: StrPath, *, offset: int = 0, length: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Read a file of any size, in chunks.

        Args:
            path: A path, either relative to the top directory or absolute.
            offset: The first byte to read.
            length: The most bytes to read. By default, all the rest.

        Yields:
            Each chunk, in order.

        Raises:
            FileError: It is missing, or is not a regular file.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
        return self._read(path, offset, length, None)

    async def write(
        self,
        path: StrPath,
        data: Data | BinaryIO | Iterable[bytes] | AsyncIterable[bytes],
        *,
        mode: int | None = None,
        id: int | None = None,
    ) -> FileInfo:
        """Create or replace a file atomically, and create any missing parent directories.

        Args:
            path: A path, either relative to the top directory or absolute.
            data: Bytes, a string to write as UTF-8, an open file, or an iterable of bytes.
            mode: Its permission bits. By default, a file that is replaced keeps its own.
            id: An idempotency key, from 1 to 2**63 - 1. A repeat with the same key changes nothing
                again. It needs `data` to be bytes or a string.

        Returns:
            The file as it was written.

        Raises:
            FileError: The path cannot be written, or the disk limit would be exceeded.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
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
        """Describe a file, a directory or a symbolic link.

        Args:
            path: A path, either relative to the top directory or absolute.
            follow_symlinks: With False, describe a link itself and not its target.

        Returns:
            Its kind, size, mode, time and owner.

        Raises:
            FileError: The path does not exist, leads out of the top directory, or may not be used.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
        follow = check_flag("follow_symlinks", follow_symlinks)
        with self._channel().open(ops.STAT({**self._at(path), "follow": follow})) as stream:
            return _info((await stream.result())["entry"])

    async def exists(self, path: StrPath) -> bool:
        """Test whether a path exists, following symbolic links.

        Args:
            path: A path, either relative to the top directory or absolute.

        Returns:
            True if it does.

        Raises:
            FileError: The path leads out of the top directory, or may not be searched.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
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
        """List a directory, or one page of it. Symbolic links in it are not followed.

        Args:
            path: A path, either relative to the top directory or absolute.
            offset: How many entries to skip.
            limit: The most entries to return. By default, all the rest.

        Returns:
            The entries, sorted by name, with the `total` of all pages.

        Raises:
            FileError: It is missing or is not a directory, or it is too large for one page.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
        limit = None if limit is None else check_int("limit", limit, 0, MAX_ENTRIES)
        offset = check_int("offset", offset, 0, MAX_ID)
        fields: ops.List = {**self._at(path), "offset": offset, "limit": limit}
        listing, size = Listing(), 0
        with self._channel().open(ops.LIST(fields)) as stream:
            while (page := await stream.next()) is not None:
                for entry in map(_info, expect(ops.Page, page)["entries"]):
                    if "/" in entry.name or entry.name in ("", ".", ".."):
                        raise violation("a directory's entry has an impossible name")
                    size += len(entry.name) + len(entry.target or "")
                    listing.append(entry)
                if len(listing) > MAX_ENTRIES or size > MAX_READ:
                    message = f"the directory has over {MAX_ENTRIES} entries; list it in pages"
                    raise FileError(message, "too_large")
            listing.total = (await stream.result())["total"]
        return listing

    async def mkdir(self, path: StrPath, *, mode: int | None = None, id: int | None = None) -> None:
        """Create a directory and any missing parents. One that exists is left as it is.

        Args:
            path: A path, either relative to the top directory or absolute.
            mode: The new directory's permission bits.
            id: An idempotency key, from 1 to 2**63 - 1. A repeat with the same key changes nothing
                again.

        Raises:
            FileError: A file is in the way, or the path cannot be written.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
        checked = None if mode is None else check_int("mode", mode, 0, 0o1777)
        await self._change(ops.MKDIR({**self._at(path), "mode": checked}), id)

    async def chmod(self, path: StrPath, mode: int, *, id: int | None = None) -> None:
        """Set the mode of a file or a directory, following symbolic links.

        Args:
            path: A path, either relative to the top directory or absolute.
            mode: The permission bits, such as 0o755.
            id: An idempotency key, from 1 to 2**63 - 1. A repeat with the same key changes nothing
                again.

        Raises:
            FileError: The path does not exist, leads out of the top directory, or may not be used.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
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
        """Set the owner and the group of a file or a directory, following symbolic links.

        Args:
            path: A path, either relative to the top directory or absolute.
            owner: A uid, or a name in the sandbox's /etc/passwd. None leaves it as it is.
            group: A gid, or a name in the sandbox's /etc/group. None leaves it as it is.
            id: An idempotency key, from 1 to 2**63 - 1. A repeat with the same key changes nothing
                again.

        Raises:
            FileError: The path does not exist, leads out of the top directory, or may not be used.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
        owner, group = check_user(owner), check_user(group)
        if ":" in f"{owner}{group}":
            raise InvalidError("give the owner and the group separately, with no colon")
        await self._change(ops.CHOWN({**self._at(path), "owner": owner, "group": group}), id)

    async def move(
        self, source: StrPath, target: StrPath, *, overwrite: bool = True, id: int | None = None
    ) -> None:
        """Rename a file or a directory, and create the target's missing parents. It never copies.

        Args:
            source: A path, either relative to the top directory or absolute.
            target: Its new path.
            overwrite: With False, refuse to replace a target that exists.
            id: An idempotency key, from 1 to 2**63 - 1. A repeat with the same key changes nothing
                again.

        Raises:
            FileError: The source is missing, the target "already_exists", or the two are on
                different mounts.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
        to, overwrite = check_path("target", target), check_flag("overwrite", overwrite)
        await self._change(ops.MOVE({**self._at(source), "target": to, "overwrite": overwrite}), id)

    async def remove(
        self, path: StrPath, *, recursive: bool = False, id: int | None = None
    ) -> None:
        """Remove a file, a symbolic link or a directory. A link's target is never removed.

        Args:
            path: A path, either relative to the top directory or absolute.
            recursive: Also remove a directory that is not empty, with all that it holds.
            id: An idempotency key, from 1 to 2**63 - 1. A repeat with the same key changes nothing
                again.

        Raises:
            FileError: It is missing, or is a directory that is "not_empty".
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
        fields: ops.OfTree = {**self._at(path), "recursive": check_flag("recursive", recursive)}
        await self._change(ops.REMOVE(fields), id)

    async def watch(self, path: StrPath = ".", *, recursive: bool = False) -> AsyncWatch:
        """Watch a file, or the contents of a directory, for changes from now on.

        Args:
            path: A path, either relative to the top directory or absolute.
            recursive: Also watch every directory beneath it.

        Returns:
            The watch. Close it, or use it as a context manager.

        Raises:
            FileError: The path does not exist, leads out of the top directory, or may not be used.
            InvalidError: An argument is wrong.
            StateError: The sandbox is paused, closed or lost.
        """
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
