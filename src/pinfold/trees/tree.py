"""One hostile tree, whose folders are opened from its root by a path that may hold no link."""

from __future__ import annotations

import errno
import os
import stat

from pinfold.kernel.paths import RESOLVE_BENEATH, RESOLVE_NO_SYMLINKS, Fd, openat2
from pinfold.trees import stubs
from pinfold.trees.crawl import borrow, give_back

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_OPAQUE = "user.overlay.opaque"
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def split(path: str) -> tuple[str, str]:
    folder, _, name = path.rpartition("/")
    return folder, name


def lineage(path: str) -> list[str]:
    """`path` and the folders above it."""
    found = []
    while path:
        found.append(path)
        path = split(path)[0]
    return found


def is_whiteout(info: os.stat_result) -> bool:
    return stat.S_ISCHR(info.st_mode) and info.st_rdev == 0


def is_opaque(folder: int) -> bool:
    """Whether it hides what lower layers have in it. overlayfs ignores this on a layer's root."""
    try:
        return os.getxattr(folder, _OPAQUE) == b"y"
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return False
        raise


def make_opaque(folder: int | str) -> None:
    os.setxattr(folder, _OPAQUE, b"y")


def open_file(folder: int, name: str) -> Fd:
    """Open a regular file to read. Anything else in its place raises one of `failures.GONE`."""
    try:
        fd = os.open(name, _READ, dir_fd=folder)
    except PermissionError:
        with Fd(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)) as handle:
            info = os.fstat(handle)
            mode = borrow(handle, info, 0o400) if stat.S_ISREG(info.st_mode) else None
            if mode is None:
                raise
            try:
                fd = os.open(f"/proc/self/fd/{handle}", _READ & ~os.O_NOFOLLOW)
            finally:
                give_back(handle, mode, 0o400)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.ESTALE, "it was replaced while it was being read")
    return Fd(fd)


class DiskTree:
    """Paths are relative, and "" is the root.

    A plain user cannot enter its own mode-000 folder, so such a folder is opened up until `repay`
    or `close`. Take an entry's status before going into it.
    """

    def __init__(self, path: str, overlay: bool = True) -> None:
        self.path = os.fspath(path)
        self.overlay = overlay
        self.objects = stubs.object_folders([self.path]) if overlay else []
        self.hidden: set[str] = set()  # Scaffolding, which is treated as absent.
        self.fd = os.open(path, os.O_PATH | os.O_DIRECTORY)
        self.info = os.fstat(self.fd)
        self.loans: dict[str, tuple[int, int]] = {}
        self._privileged = os.geteuid() == 0

    def __enter__(self) -> DiskTree:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.repay()
        os.close(self.fd)

    def _open(self, path: str, flags: int) -> Fd:
        if not path and flags == os.O_PATH:
            return Fd(os.dup(self.fd))
        resolve = RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS
        try:
            return Fd(openat2(self.fd, path or ".", flags | os.O_DIRECTORY, resolve))
        except OSError as error:
            if error.errno == errno.EXDEV:  # It was moved out of the tree during the lookup.
                raise OSError(errno.ESTALE, "it was moved while it was being opened") from None
            raise

    def folder(self, path: str, bits: int = 0o500) -> Fd:
        """Open a folder, with permission `bits` on it if we can have them."""
        try:
            fd = self._open(path, os.O_RDONLY)
            if self._privileged or os.fstat(fd).st_mode & bits == bits:
                return fd
            os.close(fd)
        except PermissionError:
            names = path.split("/") if path else []
            for depth in range(len(names)):
                self._borrow("/".join(names[:depth]), 0o100)
        self._borrow(path, bits)
        return self._open(path, os.O_RDONLY)

    def _borrow(self, path: str, bits: int) -> None:
        with self._open(path, os.O_PATH) as handle:
            mode = borrow(handle, os.fstat(handle), bits)
        if mode is not None:
            mode, earlier = self.loans.get(path, (mode, 0))
            self.loans[path] = (mode, earlier | bits)

    def repay(self) -> None:
        for path in sorted(self.loans, reverse=True):
            try:
                with self._open(path, os.O_PATH) as handle:
                    give_back(handle, *self.loans[path])
            except OSError:
                continue  # It was moved or removed meanwhile.
        self.loans.clear()

    def entries(
        self, fd: int, folder: str, names: Iterable[str] | None = None
    ) -> dict[str, os.stat_result]:
        """The status of what the open `folder` holds, or of those `names` in it.

        Sockets, scaffolding and a plain folder's forged whiteouts are left out.
        """
        found = {}
        for name in os.listdir(fd) if names is None else names:
            try:
                info = os.lstat(name, dir_fd=fd)
            except FileNotFoundError:
                continue
            if stat.S_ISSOCK(info.st_mode) or (not self.overlay and is_whiteout(info)):
                continue
            if not self.hidden or join(folder, name) not in self.hidden:
                found[name] = info
        return found

    def is_opaque(self, fd: int) -> bool:
        return self.overlay and is_opaque(fd)

    def open_entry(self, path: str) -> Fd:
        """Open a regular file for its mode, owner and attributes. It may be a stub."""
        folder, name = split(path)
        with self.folder(folder) as fd:
            return open_file(fd, name)

    def open_file(self, path: str) -> Fd:
        """Open a regular file for its content, and for nothing else: it may be an object."""
        with self.open_entry(path) as entry:
            return self.content_of(entry)

    def content_of(self, entry: int) -> Fd:
        name = stubs.object_name(entry) if self.objects else None
        return stubs.open_object(self.objects, name) if name else Fd(os.dup(entry))

    def readlink(self, path: str) -> str:
        folder, name = split(path)
        with self.folder(folder) as fd:
            return read_link(fd, name)


def read_link(folder: int, name: str) -> str:
    try:
        return os.readlink(name, dir_fd=folder)
    except OSError as error:
        if error.errno == errno.EINVAL:
            raise OSError(errno.ESTALE, "it was replaced while it was being read") from None
        raise
