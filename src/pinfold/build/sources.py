"""What COPY and ADD read: the context less what it ignores, another image, or a tar in either."""

from __future__ import annotations

import fnmatch
import os
import posixpath
import re
import stat
import tarfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from pinfold.build.dockerfile import Ignored
from pinfold.images.merged import read_xattrs
from pinfold.images.streams import CHUNK, Decompressed
from pinfold.images.tar import Reader, TarEntry
from pinfold.spec.errors import ImageError, printable
from pinfold.trees.stack import StackEntry
from pinfold.trees.tree import join
from pinfold.trees.view import View

_TAR_KINDS = {
    "file": tarfile.REGTYPE,
    "folder": tarfile.DIRTYPE,
    "symlink": tarfile.SYMTYPE,
    "hardlink": tarfile.LNKTYPE,
    "fifo": tarfile.FIFOTYPE,
}


class CopyEntry(NamedTuple):
    """An entry to copy. `path`, and a hard link's `link`, are relative to the destination."""

    path: str
    kind: bytes
    mode: int
    owner: tuple[int, int]
    mtime: int
    size: int = 0
    content: Iterable[bytes] = ()  # Read it before asking for the next item.
    link: str = ""
    xattrs: dict[bytes, bytes] | None = None


def failed(why: str) -> ImageError:
    return ImageError(why, "build_copy")


class CopySource:
    """With `ignored` it is a context, whose files become root's. Without, it is an image."""

    def __init__(self, view: View, ignored: Ignored | None) -> None:
        self._view = view
        self._ignored = ignored

    def _hides(self, path: str) -> bool:
        return bool(path and self._ignored and self._ignored.hides(path))

    def _shows(self, real: str, node: StackEntry) -> bool:
        if not self._hides(real):
            return True
        if not (node.layers and self._ignored and self._ignored.may_show_within(real)):
            return False
        return any(self._shows(join(real, n), c) for n, c in self._view.children(real).items())

    def find(self, pattern: str, parents: bool = False) -> list[tuple[str, str, StackEntry]]:
        """The name, real path and entry of each match. Only a wildcard may match nothing.

        With `parents`, the name is the whole path, or the part of that after "/./".
        """
        before, pivot, _ = pattern.partition("/./")
        skipped = len([part for part in before.split("/") if part.strip(".")]) if pivot else 0
        shown = f"'{printable(pattern, 300)}'"
        if self._ignored and posixpath.normpath(pattern).split("/")[0] == "..":
            raise failed(f"{shown} is outside the context")
        clean = posixpath.normpath("/" + pattern.lstrip("/"))[1:]
        found = []
        for path in self._matches(clean, parents):
            real, node = self._view.locate(path)
            # A link that is ignored leads nowhere, and nor does a link to what is.
            if node and self._shows(real, node) and (path == real or not self._hides(path)):
                parts = path.split("/")
                found.append(("/".join(parts[skipped:]) if parents else parts[-1], real, node))
            elif not _is_wild(clean):
                where = "context" if self._ignored else "image"
                raise failed(
                    f".dockerignore excludes {shown}" if node else f"{shown} is not in the {where}"
                )
        return found

    def _matches(self, pattern: str, deep: bool) -> list[str]:
        if not _is_wild(pattern):
            return [pattern]
        paths = [""]
        for part in pattern.split("/"):
            if deep and part == "**":
                below = (join(p, e.path) for p in paths for e in self._folders_in(p))
                paths = [*dict.fromkeys([*paths, *below])]
                continue
            places = [(path, *self._view.locate(path)) for path in paths]
            paths = [
                join(path, name)
                for path, real, node in places
                if node and node.layers
                for name in self._view.children(real)
                if fnmatch.fnmatchcase(name, part.replace("[^", "[!"))
            ]
        return paths

    def _folders_in(self, path: str) -> Iterator[CopyEntry]:
        real, node = self._view.locate(path)
        entries = self.contents(real) if node and node.layers else ()
        return (entry for entry in entries if entry.kind == tarfile.DIRTYPE)

    def contents(self, folder: str, excluded: Ignored | None = None) -> Iterator[CopyEntry]:
        """Everything beneath a folder, parents first. Links are copied as links."""
        pending = [(folder, "")]
        first_names: dict[tuple[int, int], str] = {}
        while pending:
            real, path = pending.pop()
            for name, node in self._view.children(real).items():
                child, info = (join(real, name), join(path, name)), node.info
                if not self._shows(child[0], node) or (excluded and excluded.hides(child[1])):
                    continue
                for item in self.entry(*child, node):
                    if item.kind == tarfile.REGTYPE and info.st_nlink > 1:
                        first = first_names.setdefault((info.st_dev, info.st_ino), item.path)
                        if first != item.path:
                            item = CopyEntry(item.path, tarfile.LNKTYPE, *item[2:5], link=first)
                    yield item
                if node.layers:
                    pending.append(child)

    def entry(self, real: str, path: str, node: StackEntry) -> Iterator[CopyEntry]:
        """The entry itself, or nothing for a socket or a device."""
        info = node.info
        owner = (0, 0) if self._ignored else (info.st_uid, info.st_gid)
        about = (stat.S_IMODE(info.st_mode), owner, int(info.st_mtime))
        if node.layers:
            yield CopyEntry(path, tarfile.DIRTYPE, *about)
        elif stat.S_ISLNK(info.st_mode):
            yield CopyEntry(path, tarfile.SYMTYPE, *about, link=node.tree.readlink(real))
        elif stat.S_ISFIFO(info.st_mode):
            yield CopyEntry(path, tarfile.FIFOTYPE, *about)
        elif stat.S_ISREG(info.st_mode):
            with node.tree.open_entry(real) as fd, open(node.tree.content_of(fd), "rb") as file:
                # The host's ACLs and the like say nothing about an image.
                xattrs = None if self._ignored else read_xattrs(fd)
                content = _read(file, info.st_size, real)
                yield CopyEntry(path, tarfile.REGTYPE, *about, info.st_size, content, xattrs=xattrs)


def _is_wild(pattern: str) -> bool:
    return bool(re.search(r"[*?[]", pattern))


def _read(file: BinaryIO, size: int, path: str) -> Iterator[bytes]:
    while size:
        if not (chunk := file.read(min(size, CHUNK))):
            raise failed(f"'{printable(path, 300)}' shrank while it was being copied")
        size -= len(chunk)
        yield chunk


def is_archive(real: str, node: StackEntry, limit: int) -> bool:
    """Judged by content, as Docker does."""
    if not stat.S_ISREG(node.info.st_mode):
        return False
    with open(node.tree.open_file(real), "rb") as file:
        try:
            return next(iter(Reader(Decompressed(file, limit))), None) is not None
        except ImageError:
            return False


def members(real: str, node: StackEntry, limit: int) -> Iterator[CopyEntry]:
    with open(node.tree.open_file(real), "rb") as file:
        stream = Decompressed(file, limit)
        reader = Reader(stream)
        try:
            for entry in reader:
                if (kind := _TAR_KINDS.get(entry.kind)) and (path := _within(entry.name)):
                    hard = kind == tarfile.LNKTYPE
                    link = _within(entry.link) if hard else os.fsdecode(entry.link)
                    about = (entry.mode, (entry.uid, entry.gid), entry.mtime_ns // 10**9)
                    content = _filled(entry, reader)
                    yield CopyEntry(path, kind, *about, entry.size, content, link, entry.xattrs)
            stream.finish()
        except ImageError as error:
            raise failed(f"cannot unpack '{printable(real, 300)}': {error}") from None


def _within(name: bytes) -> str:
    path = posixpath.normpath(os.fsdecode(name).lstrip("/"))
    if path.split("/")[0] == "..":
        raise failed(f"the path '{printable(path, 300)}' leaves the archive")
    return "" if path == "." else path


def _filled(entry: TarEntry, reader: Reader) -> Iterator[bytes]:
    """A member's content, with zeros for the holes of a sparse file."""
    position = 0
    for offset, length in [*entry.extents, (entry.size, 0)]:
        if offset < position:
            raise failed("the parts of a sparse file overlap")
        for start in range(position, offset, CHUNK):
            yield bytes(min(CHUNK, offset - start))
        yield from reader.content(length)
        position = offset + length
