"""The files of an image archive, whether it is a folder or a tar."""

from __future__ import annotations

import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from pinfold.images.streams import CHUNK, Decompressed
from pinfold.images.tar import Reader
from pinfold.kernel.paths import RESOLVE_BENEATH, Fd, openat2
from pinfold.spec.errors import ImageError, printable
from pinfold.trees import links

_MAX_MEMBERS = 100_000


class ArchiveMember(NamedTuple):
    offset: int
    size: int
    link: str | None


def index_tar(stream: Decompressed) -> dict[str, ArchiveMember]:
    """Where the shallow members are in the plain tar. An image archive has no others."""
    members: dict[str, ArchiveMember] = {}
    reader = Reader(stream)
    for entry in reader:
        name = posixpath.normpath("/" + os.fsdecode(entry.name)).lstrip("/")
        if name.count("/") > 2 or ("/" in name and len(members) >= _MAX_MEMBERS):
            continue
        if entry.kind == "file":
            members[name] = ArchiveMember(reader.offset, entry.size, None)
        elif entry.kind in ("symlink", "hardlink"):
            start = "" if entry.kind == "symlink" else "/"
            members[name] = ArchiveMember(0, 0, start + os.fsdecode(entry.link))
    if not reader.offset:
        raise ImageError("it is empty")
    return members


class Archive:
    """With `members`, `path` is a plain tar. Otherwise it is a folder that no link may leave."""

    def __init__(self, path: str, members: dict[str, ArchiveMember] | None = None) -> None:
        self.path = path
        self._members = members

    def has(self, name: str) -> bool:
        try:
            os.close(self._open(name)[0])
        except ImageError:
            return False
        return True

    def chunks(self, name: str) -> Iterator[bytes]:
        fd, offset, left = self._open(name)
        with Fd(fd):
            while left and (chunk := os.pread(fd, min(left, CHUNK), offset)):
                offset, left = offset + len(chunk), left - len(chunk)
                yield chunk

    def read(self, name: str, limit: int) -> bytes:
        data = bytearray()
        for chunk in self.chunks(name):
            data += chunk
            if len(data) > limit:
                raise ImageError(f"{printable(name)} is larger than the limit of {limit:,} bytes")
        return bytes(data)

    def _open(self, name: str) -> tuple[int, int, int]:
        if self._members is not None:
            members, member = self._members, None

            def step(folder: list[str], name: str, _: bool) -> list[str] | str:
                found = members.get("/".join(place := [*folder, name]))
                return place if found is None or found.link is None else found.link

            with suppress(OSError):
                member = members.get("/".join(links.follow(name.split("/"), [], step)))
            if member is None:
                raise ImageError(f"it has no file {printable(name)}")
            return os.open(self.path, os.O_RDONLY), member.offset, member.size
        with Fd(os.open(self.path, os.O_PATH | os.O_DIRECTORY)) as folder:
            try:
                fd = openat2(folder, name, os.O_RDONLY | os.O_NONBLOCK, RESOLVE_BENEATH)
            except PermissionError as error:
                raise PermissionError(error.errno, error.strerror, f"{self.path}/{name}") from None
            except (OSError, UnicodeError):
                raise ImageError(f"it has no file {printable(name)} within it") from None
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            os.close(fd)
            raise ImageError(f"its {printable(name)} is not a file")
        return fd, 0, status.st_size
