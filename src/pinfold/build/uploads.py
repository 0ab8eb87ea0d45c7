"""Tar archives that clients send, which may be compressed and may be hostile."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import BinaryIO, NamedTuple

from pinfold.images import tar
from pinfold.images.streams import Decompressed
from pinfold.kernel.paths import RESOLVE_BENEATH, RESOLVE_NO_SYMLINKS, Fd, openat2
from pinfold.spec.errors import InvalidError, printable

MAX_UPLOAD = 64 << 30  # Both as it is sent, and unpacked.
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Entry(NamedTuple):
    name: str  # It is relative and has no "..". The top's is empty.
    link: str
    header: tar.TarEntry
    content: Iterator[bytes]


def _beneath(name: bytes) -> str:
    path = posixpath.normpath(os.fsdecode(name).lstrip("/"))
    if path.split("/")[0] == ".." or "\0" in path:
        raise InvalidError(f"the archive's {printable(path)} is outside of it")
    return "" if path == "." else path


def entries(file: BinaryIO) -> Iterator[Entry]:
    """Devices are left out, as nobody can make one without root."""
    reader = tar.Reader(Decompressed(file, MAX_UPLOAD))
    for each in reader:
        if each.extents != [(0, each.size)]:
            name = tar.show(each.name)
            raise InvalidError(f"the archive's {name} is sparse, which is not supported")
        link = _beneath(each.link) if each.kind == "hardlink" else os.fsdecode(each.link)
        if each.kind != "device":
            yield Entry(_beneath(each.name), link, each, reader.content(each.size))


def _parent(top: int, path: str, held: ExitStack) -> tuple[int, str]:
    """No link on the way is followed."""
    folder, name = posixpath.split(path)
    try:
        found = openat2(top, folder or ".", _FOLDER, RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS)
    except FileNotFoundError:
        found = os.dup(top)
        for part in folder.split("/"):
            with Fd(found) as above:
                with suppress(FileExistsError):
                    os.mkdir(part, 0o755, dir_fd=above)
                found = os.open(part, _FOLDER, dir_fd=above)
    return held.enter_context(Fd(found)), name


def _make(top: int, entry: Entry) -> None:
    kind, times = entry.header.kind, (entry.header.mtime_ns,) * 2
    with ExitStack() as held:
        folder, name = _parent(top, entry.name, held)
        if kind == "folder":
            with suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=folder)
            fd = held.enter_context(Fd(os.open(name, _FOLDER, dir_fd=folder)))
            return os.fchmod(fd, entry.header.mode & 0o777 | 0o700)
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
        if kind == "symlink":
            os.symlink(entry.link, name, dir_fd=folder)
        elif kind == "hardlink":
            other, old = _parent(top, entry.link, held)
            os.link(old, name, src_dir_fd=other, dst_dir_fd=folder, follow_symlinks=False)
        elif kind == "file":
            made = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            with open(made, "wb", buffering=0) as file:
                file.writelines(entry.content)
                os.fchmod(made, entry.header.mode & 0o777 | 0o400)
                os.utime(made, ns=times)
    return None


def unpack_context(file: BinaryIO, folder: str) -> None:
    """Nothing is made outside `folder`, and nothing in it is setuid."""
    with Fd(os.open(folder, _FOLDER)) as top:
        for entry in entries(file):
            try:
                if entry.name:
                    _make(top, entry)
            except (OSError, ValueError, OverflowError) as error:
                why = error.strerror if isinstance(error, OSError) else "it is damaged"
                raise InvalidError(
                    f"cannot unpack the context's {printable(entry.name)}: {why}"
                ) from None
