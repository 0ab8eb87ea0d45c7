"""SFTP, which scp and editors use, on a sandbox's file methods.

The base class would serve the host's files, so each of its methods that touches one is replaced.
"""

from __future__ import annotations

import functools
import os
import posixpath
import stat
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, NoReturn, TypeVar, cast

import asyncssh
from asyncssh import SFTPAttrs

from pinfold.client.sandbox import AsyncSandbox
from pinfold.spec.errors import FileError, InvalidError, PinfoldError
from pinfold.spec.values import FileInfo

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])
_KINDS = {"file": stat.S_IFREG, "directory": stat.S_IFDIR, "symlink": stat.S_IFLNK}
_ERRORS = {
    "not_found": asyncssh.SFTPNoSuchFile,
    "permission_denied": asyncssh.SFTPPermissionDenied,
    "read_only": asyncssh.SFTPPermissionDenied,
}


def _translated(error: PinfoldError) -> asyncssh.SFTPError:
    return _ERRORS.get(error.code, asyncssh.SFTPFailure)(str(error))


def _answering(method: F) -> F:
    @functools.wraps(method)
    async def wrapper(*arguments: Any) -> Any:
        try:
            return await method(*arguments)
        except PinfoldError as error:
            raise _translated(error) from None

    return cast(F, wrapper)


def _attributes(info: FileInfo) -> SFTPAttrs:
    mode, when = _KINDS.get(info.kind, stat.S_IFIFO) | info.mode, int(info.mtime)
    return SFTPAttrs(
        size=info.size, uid=info.uid, gid=info.gid, permissions=mode, atime=when, mtime=when
    )


@dataclass
class _Open:
    """One that may be written is edited in `copy`, and stored when it is closed."""

    path: bytes
    copy: IO[bytes] | None = None
    appends: bool = False
    attributes: SFTPAttrs | None = None


class Sftp(asyncssh.SFTPServer):
    def __init__(self, channel: Any, box: AsyncSandbox, user: str | None, cwd: str) -> None:
        super().__init__(channel)
        self._box, self._user, self._cwd = box, user, cwd
        self._files = box.rootfs.as_user(user) if user else box.rootfs

    def exit(self) -> None:
        self.channel.exit(0)  # scp fails when it is told no status.

    def _place(self, path: bytes) -> str:
        return posixpath.join(self._cwd, os.fsdecode(path))

    async def _run(self, *words: str) -> None:
        if not (done := await self._box.run(words, user=self._user)).ok:
            raise asyncssh.SFTPFailure(done.stderr)

    def format_user(self, uid: int | None) -> str:
        return str(uid)

    def format_group(self, gid: int | None) -> str:
        return str(gid)

    @_answering
    async def open(self, path: bytes, pflags: int, attrs: SFTPAttrs) -> _Open:
        place = self._place(path)
        if not pflags & asyncssh.FXF_WRITE:
            await self._files.read(place, length=0)
            return _Open(path)
        exists = await self._files.exists(place)
        if exists and pflags & asyncssh.FXF_EXCL:
            raise asyncssh.SFTPFailure("it exists")
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        if pflags & asyncssh.FXF_CREAT and not exists:
            await self._files.stat(posixpath.dirname(place))  # `write` would make it.
            mode = None if attrs.permissions is None else attrs.permissions & 0o755
            await self._files.write(place, b"", mode=mode)
        elif not pflags & asyncssh.FXF_TRUNC:
            async for piece in self._files.stream(place):
                copy.write(piece)
        return _Open(path, copy, bool(pflags & asyncssh.FXF_APPEND))

    @_answering
    async def close(self, file_obj: Any) -> None:
        if copy := file_obj.copy:
            with copy:
                copy.seek(0)
                await self._files.write(self._place(file_obj.path), copy)
        if file_obj.attributes:
            await self.setstat(file_obj.path, file_obj.attributes)

    @_answering
    async def read(self, file_obj: Any, offset: int, size: int) -> bytes:
        if copy := file_obj.copy:
            copy.seek(offset)
            return bytes(copy.read(size))
        try:
            return await self._files.read(self._place(file_obj.path), offset=offset, length=size)
        except InvalidError:  # Clients read ahead, past the end.
            return b""

    def write(self, file_obj: Any, offset: int, data: bytes) -> int:
        if not (copy := file_obj.copy):
            raise asyncssh.SFTPPermissionDenied("it is open for reading")
        copy.seek(*((0, os.SEEK_END) if file_obj.appends else (offset,)))
        return int(copy.write(data))

    @_answering
    async def stat(self, path: bytes) -> SFTPAttrs:
        return _attributes(await self._files.stat(self._place(path)))

    @_answering
    async def lstat(self, path: bytes) -> SFTPAttrs:
        return _attributes(await self._files.stat(self._place(path), follow_symlinks=False))

    async def fstat(self, file_obj: Any) -> SFTPAttrs:
        found = await self.stat(file_obj.path)
        found.size = file_obj.copy.seek(0, os.SEEK_END) if file_obj.copy else found.size
        return found

    @_answering
    async def setstat(self, path: bytes, attrs: SFTPAttrs) -> None:
        place = self._place(path)
        if attrs.size is not None:
            await self._run("truncate", "-s", str(attrs.size), place)
        if attrs.uid is not None:
            await self._files.chown(place, attrs.uid, attrs.gid)
        if attrs.permissions is not None:
            await self._files.chmod(place, stat.S_IMODE(attrs.permissions))
        if attrs.mtime is not None:
            await self._run("touch", "-cd", f"@{int(attrs.mtime)}", place)

    async def fsetstat(self, file_obj: Any, attrs: SFTPAttrs) -> None:
        if not file_obj.copy:
            return await self.setstat(file_obj.path, attrs)
        if attrs.size is not None:
            file_obj.copy.truncate(attrs.size)
        file_obj.attributes = kept = file_obj.attributes or SFTPAttrs()
        for name in ("uid", "gid", "permissions", "mtime"):
            if (value := getattr(attrs, name)) is not None:
                setattr(kept, name, value)
        return None

    async def scandir(self, path: bytes) -> AsyncIterator[Any]:
        try:
            entries = await self._files.list(self._place(path))
        except PinfoldError as error:
            raise _translated(error) from None
        for entry in entries:
            yield asyncssh.SFTPName(os.fsencode(entry.name), attrs=_attributes(entry))

    @_answering
    async def remove(self, path: bytes) -> None:
        await self._files.remove(self._place(path))

    async def rmdir(self, path: bytes) -> None:
        await self.remove(path)

    @_answering
    async def mkdir(self, path: bytes, attrs: SFTPAttrs) -> None:
        mode = None if attrs.permissions is None else attrs.permissions & 0o755
        await self._files.mkdir(self._place(path), mode=mode)

    def realpath(self, path: bytes) -> bytes:
        return os.fsencode(posixpath.normpath(self._place(path)))

    @_answering
    async def rename(self, oldpath: bytes, newpath: bytes) -> None:
        await self._files.move(self._place(oldpath), self._place(newpath), overwrite=False)

    @_answering
    async def posix_rename(self, oldpath: bytes, newpath: bytes) -> None:
        await self._files.move(self._place(oldpath), self._place(newpath))

    async def readlink(self, path: bytes) -> bytes:
        with suppress(FileError):
            if target := (await self._files.stat(self._place(path), follow_symlinks=False)).target:
                return os.fsencode(target)
        raise asyncssh.SFTPNoSuchFile("there is no such link")

    @_answering
    async def symlink(self, oldpath: bytes, newpath: bytes) -> None:
        await self._run("ln", "-s", "--", os.fsdecode(oldpath), self._place(newpath))

    @_answering
    async def link(self, oldpath: bytes, newpath: bytes) -> None:
        await self._run("ln", self._place(oldpath), self._place(newpath))

    def _unsupported(self, *_: object) -> NoReturn:
        raise asyncssh.SFTPOpUnsupported("Pinfold does not offer that")

    open56 = lsetstat = statvfs = fstatvfs = fsync = lock = unlock = _unsupported  # type: ignore[assignment]
