"""Turning a folder into a gzipped OCI layer. The same tree always gives the same bytes."""

from __future__ import annotations

import errno
import gzip
import hashlib
import os
import stat
import tarfile
from typing import BinaryIO

from pinfold.images import limits
from pinfold.images.merged import FOLDER, beneath, read_link, read_xattrs
from pinfold.images.streams import CHUNK
from pinfold.images.tar import BLOCK, show
from pinfold.kernel.paths import Fd
from pinfold.spec.errors import ImageError
from pinfold.spec.ids import ID_COUNT
from pinfold.trees.tree import is_opaque

# They say that content lies elsewhere in the stack, so this folder alone is not the whole change.
_INDIRECT = {"user.overlay.redirect", "user.overlay.metacopy"}


def pack_overlays(jobs: list[list[str]], limit: int) -> list[str]:
    """Pack each [overlayfs upper folder, output file], as the trees' owner. Gives diff ids."""
    return [_Packer(True, limit).run(folder, output) for folder, output in jobs]


def pack_rootfs(folder: str, output: str, limit: int, store: str) -> str:
    """Pack one of the caller's own folders, in which the caller stands for root."""
    return _Packer(False, limit, os.stat(store)).run(folder, output)


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


class _Packer:
    def __init__(self, overlay: bool, limit: int, skipped: os.stat_result | None = None) -> None:
        self._overlay = overlay
        self._limit = limit
        self._skipped = skipped
        self._hash = hashlib.sha256()
        self._size = 0
        self._entries = 0
        self._linked: dict[tuple[int, int], bytes] = {}

    def run(self, folder: str, output: str) -> str:
        with (
            Fd(os.open(folder, FOLDER)) as self._root,
            open(output, "wb") as file,
            # Level 1 is several times faster than the default, for about a tenth more bytes.
            gzip.GzipFile("", "wb", 1, file, 0) as self._output,
        ):
            pending = [b""]
            while pending:
                path = pending.pop()
                try:
                    pending += reversed(self._add(path))
                except OSError as error:
                    where = os.path.join(folder, os.fsdecode(path))
                    raise OSError(error.errno, error.strerror, where) from None
            self._write(bytes(2 * BLOCK))
        return "sha256:" + self._hash.hexdigest()

    def _write(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > self._limit:
            raise limits.too_large(self._limit, "the new layer")
        self._hash.update(data)
        self._output.write(data)

    def _add(self, path: bytes) -> list[bytes]:
        """Write one entry, and give the paths of those inside it."""
        parent, slash, name = path.rpartition(b"/")
        if len(path) + len(b"/.wh..wh..opq") > limits.MAX_PATH or name.startswith(b".wh."):
            why = (
                "names that start with .wh. mean deletion" if b".wh." in name else "it is too long"
            )
            raise ImageError(f"a layer cannot hold {show(path)}: {why}", "layer_unrepresentable")
        try:
            with beneath(self._root, path, os.O_PATH) as fd:
                status = os.fstat(fd)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            self._mount_point(path)
            return []
        mode = status.st_mode
        if stat.S_ISDIR(mode):
            return self._folder(path, status)
        if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode) or stat.S_ISFIFO(mode)):
            # A whiteout is a device. Other devices and sockets are not carried, but what they
            # replaced stays gone.
            if self._overlay:
                self._header(parent + slash + b".wh." + name, tarfile.REGTYPE)
        elif (first := self._first_name(path, status)) != path:
            self._header(path, tarfile.LNKTYPE, status, link=first)
        elif stat.S_ISLNK(mode):
            self._header(path, tarfile.SYMTYPE, status, link=read_link(self._root, path))
        elif stat.S_ISFIFO(mode):
            self._header(path, tarfile.FIFOTYPE, status)
        else:
            # Non-blocking, in case it has just been swapped for a pipe.
            with open(beneath(self._root, path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                self._file(path, status, file)
        return []

    def _first_name(self, path: bytes, status: os.stat_result) -> bytes:
        if status.st_nlink == 1:
            return path
        return self._linked.setdefault((status.st_dev, status.st_ino), path)

    def _mount_point(self, path: bytes) -> None:
        """What is mounted in a root, such as its /proc, is not part of it."""
        status = os.stat(path, dir_fd=self._root, follow_symlinks=False)
        if stat.S_ISDIR(status.st_mode):
            self._header(path + b"/", tarfile.DIRTYPE, status)

    def _folder(self, path: bytes, status: os.stat_result) -> list[bytes]:
        if self._skipped and os.path.samestat(status, self._skipped):
            return []  # The store, which holds the very file that is being written.
        prefix = path + b"/" if path else b""
        with beneath(self._root, path, FOLDER) as fd:
            self._header(prefix or b"./", tarfile.DIRTYPE, status, self._xattrs(path, fd))
            if self._overlay and path and is_opaque(fd):
                self._header(prefix + b".wh..wh..opq", tarfile.REGTYPE)
            return sorted(prefix + os.fsencode(name) for name in os.listdir(fd))

    def _file(self, path: bytes, status: os.stat_result, file: BinaryIO) -> None:
        left = status.st_size
        if self._size + left > self._limit:  # Known now, rather than after compressing it all.
            raise limits.too_large(self._limit, "the new layer")
        self._header(path, tarfile.REGTYPE, status, self._xattrs(path, file.fileno()))
        while left:
            chunk = file.read(min(left, CHUNK))
            if not chunk:
                raise ImageError(f"{show(path)} shrank while it was being packed", "image_io")
            self._write(chunk)
            left -= len(chunk)
        self._write(bytes(-status.st_size % BLOCK))

    def _xattrs(self, path: bytes, fd: int) -> dict[bytes, bytes]:
        if self._overlay and _INDIRECT.intersection(os.listxattr(fd)):
            raise ImageError(
                f"{show(path)} was written by an overlay with redirect_dir or metacopy",
                "layer_unrepresentable",
            )
        return {name: value for name, value in read_xattrs(fd).items() if b"=" not in name}

    def _header(
        self,
        path: bytes,
        kind: bytes,
        status: os.stat_result | None = None,
        xattrs: dict[bytes, bytes] | None = None,
        link: bytes = b"",
    ) -> None:
        self._entries += 1
        if self._entries > limits.MAX_ENTRIES:
            message = f"the new layer has more than {limits.MAX_ENTRIES:,} entries"
            raise ImageError(message, "layer_too_large")
        info = tarfile.TarInfo(_text(path))
        info.type, info.linkname = kind, _text(link)
        if status:
            info.mode = stat.S_IMODE(status.st_mode)
            info.uid = self._id(status.st_uid, os.geteuid())
            info.gid = self._id(status.st_gid, os.getegid())
            info.mtime = status.st_mtime_ns // 10**9
            info.size = status.st_size if kind == tarfile.REGTYPE else 0
        info.pax_headers = {f"SCHILY.xattr.{_text(k)}": _text(v) for k, v in (xattrs or {}).items()}
        self._write(info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape"))

    def _id(self, number: int, own: int) -> int:
        # Under the owner, the caller's own files have an id beyond those that a sandbox has.
        return 0 if number == own or (self._overlay and number >= ID_COUNT) else number
