"""A directory that hostile code may be changing. No link is followed, and git's locks are kept."""

from __future__ import annotations

import errno
import os
import stat
import time
import zlib

from pinfold.kernel.paths import AT_FDCWD, RESOLVE_BENEATH, RESOLVE_NO_SYMLINKS, Fd, openat2
from pinfold.trees.content import copy_content

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container

MAX_ENTRIES = 100_000
MAX_READ_BYTES = 512 << 20
_TAIL = 1 << 16
_SETTLED_NS = 50_000_000  # File times are coarse: within a tick, a file can change unnoticed.
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

# What is at a name: its kind, then what tells two versions apart.
Stamp = tuple[object, ...]
FOLDER: Stamp = ("folder",)


class Busy(Exception):
    """git holds the file's lock, or has changed it since it was looked at."""


class Directory:
    def __init__(self, path: str) -> None:
        self.path = path
        self.fd = openat2(AT_FDCWD, path, os.O_PATH | os.O_DIRECTORY, RESOLVE_NO_SYMLINKS)
        self.on_folder: Callable[[int], None] = lambda _: None  # Called before one is listed.
        self._known: dict[str, tuple[tuple[int, int], Stamp]] = {}

    def __enter__(self) -> Directory:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def open(self, name: str, flags: int) -> int:
        flags |= 0 if flags & os.O_PATH else os.O_NONBLOCK | os.O_NOCTTY
        return openat2(self.fd, name or ".", flags, RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS)

    def allow_owner(self, name: str = "") -> None:
        """Undo a chmod that has shut the owner out."""
        with Fd(self.open(name, os.O_PATH) if name else os.dup(self.fd)) as fd:
            mode = os.fstat(fd).st_mode
            if mode & (needed := 0o700 if stat.S_ISDIR(mode) else 0o400) != needed:
                os.chmod(f"/proc/self/fd/{fd}", stat.S_IMODE(mode) | needed)

    def scan(self, skipped: Container[str] = (), force: bool = False) -> dict[str, Stamp]:
        """All that is here, but for git's temporary files. `force` overrides closed modes."""
        found: dict[str, Stamp] = {}
        folders = [""]
        for folder in folders:
            try:
                if force:
                    self.allow_owner(folder)
                fd = self.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            except OSError as error:
                if error.errno in _GONE:
                    continue
                raise
            with Fd(fd):
                self.on_folder(fd)
                for leaf in os.listdir(fd):
                    name = os.path.join(folder, leaf)
                    if name in skipped or leaf.endswith(".lock") or leaf == "packed-refs.new":
                        continue
                    if stamp := self._stamp(fd, name, force):
                        found[name] = stamp
                        folders += [name] * (stamp == FOLDER)
                    if len(found) > MAX_ENTRIES:
                        raise OSError(errno.E2BIG, f"it holds over {MAX_ENTRIES} files")
        self._known = {name: seen for name, seen in self._known.items() if name in found}
        return found

    def stamp(self, name: str) -> Stamp | None:
        try:
            folder = self.open(os.path.dirname(name), os.O_PATH | os.O_DIRECTORY)
        except OSError as error:
            if error.errno in _GONE:
                return None
            raise
        with Fd(folder):
            return self._stamp(folder, name)

    def _stamp(self, folder: int, name: str, force: bool = False) -> Stamp | None:
        leaf = os.path.basename(name)
        try:
            info = os.lstat(leaf, dir_fd=folder)
            if stat.S_ISDIR(info.st_mode):
                return FOLDER
            if stat.S_ISLNK(info.st_mode):
                return "link", os.readlink(leaf, dir_fd=folder)
            if not stat.S_ISREG(info.st_mode):
                return ("other",)
            version = info.st_ino, info.st_ctime_ns
            if (seen := self._known.get(name)) and seen[0] == version:
                return seen[1]
            if force and not info.st_mode & 0o400:
                self.allow_owner(name)
            settled = info.st_ctime_ns < time.time_ns() - _SETTLED_NS
            fd = self.open(name, os.O_RDONLY)
        except PermissionError:
            return ("other",)
        except OSError as error:
            if error.errno in _GONE:
                return None
            raise
        with Fd(fd):
            stamp = _stamp_of(fd)
        if settled:
            self._known[name] = version, stamp
        return stamp

    def read(self, name: str, expected: Stamp | None = None) -> bytes:
        """A file's content, or nothing if there is no file."""
        try:
            fd = self.open(name, os.O_RDONLY)
        except OSError as error:
            if error.errno not in _GONE:
                raise
            if expected:
                raise Busy from None
            return b""
        with Fd(fd):
            info = os.fstat(fd)
            if not stat.S_ISREG(info.st_mode):
                return b""
            if info.st_size > MAX_READ_BYTES:
                raise OSError(errno.EFBIG, f"it is over {MAX_READ_BYTES >> 20} MiB")
            content = os.pread(fd, info.st_size, 0)
            if expected and _stamp_of(fd) != expected:
                raise Busy
            return content

    def copy(
        self, name: str, source: Directory, wanted: Stamp, expected: Stamp | None, modes: int
    ) -> Stamp:
        """Make `name` what it is in `source`, keeping of its mode only the bits `modes`."""
        if wanted[0] != "file":
            if expected == wanted:
                return wanted
            if expected:
                self.remove(name, expected)
            os.close(self._make(name, None if wanted == FOLDER else str(wanted[1])))
            return wanted
        try:
            fd = source.open(name, os.O_RDONLY)
        except FileNotFoundError:
            raise Busy from None
        with Fd(fd):
            if _stamp_of(fd) != wanted:
                raise Busy
            info = os.fstat(fd)

            def fill(target: int) -> None:
                copy_content(fd, info, target)
                os.fchmod(target, info.st_mode & modes)

            return self._replace(name, expected, fill, info.st_mtime_ns, keep_mode=False)

    def write(self, name: str, content: bytes, expected: Stamp | None, mtime: int = 0) -> Stamp:
        def fill(target: int) -> None:
            with open(target, "wb", closefd=False) as file:
                file.write(content)

        return self._replace(name, expected, fill, mtime, keep_mode=True)

    def _replace(
        self,
        name: str,
        expected: Stamp | None,
        fill: Callable[[int], None],
        mtime: int,
        keep_mode: bool,
    ) -> Stamp:
        if expected == FOLDER:
            self.remove(name, expected)
            expected = None
        leaf = os.path.basename(name)
        with Fd(self._make(os.path.dirname(name))) as folder, Fd(_lock(folder, leaf)) as fd:
            try:
                fill(fd)
                if self._stamp(folder, name) != expected:
                    raise Busy
                if keep_mode and expected and expected[0] == "file":
                    os.fchmod(fd, os.lstat(leaf, dir_fd=folder).st_mode & 0o666)
                if mtime:  # git compares the index's with its entries', to know which to trust.
                    os.utime(fd, ns=(mtime, mtime))
                self._give(f"/proc/self/fd/{fd}")
                stamp = _stamp_of(fd)
                os.rename(f"{leaf}.lock", leaf, src_dir_fd=folder, dst_dir_fd=folder)
                return stamp
            except BaseException:
                os.unlink(f"{leaf}.lock", dir_fd=folder)
                raise

    def make_folder(self, name: str) -> None:
        os.close(self._make(name))

    def _make(self, name: str, link: str | None = None) -> int:
        """Open a folder, which is made if need be. Or make a link, and open the folder above."""
        if link is None:
            try:
                return self.open(name, os.O_PATH | os.O_DIRECTORY)
            except FileNotFoundError:
                if not name:
                    raise
        head, leaf = os.path.split(name)
        with Fd(self._make(head)) as above:
            if link is not None:
                os.symlink(link, leaf, dir_fd=above)
                return os.dup(above)
            try:
                os.mkdir(leaf, dir_fd=above)
            except FileExistsError:
                raise Busy from None
            fd = self.open(name, os.O_PATH | os.O_DIRECTORY)
            self._give(f"/proc/self/fd/{fd}")
            return fd

    def _give(self, path: str) -> None:
        """What root makes here belongs to whoever owns this directory."""
        if os.geteuid() == 0:
            info = os.fstat(self.fd)
            try:
                os.chown(path, info.st_uid, info.st_gid)
            except OSError:
                pass  # Only a user namespace's root is refused, and it is the user anyway.

    def remove(self, name: str, expected: Stamp) -> None:
        head, leaf = os.path.split(name)
        try:
            folder = self.open(head, os.O_PATH | os.O_DIRECTORY)
        except FileNotFoundError:
            raise Busy from None
        with Fd(folder):
            if self._stamp(folder, name) != expected:
                raise Busy
            (os.rmdir if expected == FOLDER else os.unlink)(leaf, dir_fd=folder)

    def rename(self, name: str, leaf: str) -> None:
        self.allow_owner(head := os.path.dirname(name))
        with Fd(self.open(head, os.O_PATH | os.O_DIRECTORY)) as folder:
            os.rename(os.path.basename(name), leaf, src_dir_fd=folder, dst_dir_fd=folder)


def _lock(folder: int, leaf: str) -> int:
    try:
        return os.open(f"{leaf}.lock", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
    except FileExistsError:
        raise Busy from None


def _stamp_of(fd: int) -> Stamp:
    """Small files are rewritten in place, and git ends its large ones with a checksum."""
    info = os.fstat(fd)
    if not stat.S_ISREG(info.st_mode):
        return ("other",)
    tail = os.pread(fd, _TAIL, max(0, info.st_size - _TAIL))
    return "file", info.st_size, info.st_mtime_ns, zlib.crc32(tail)
