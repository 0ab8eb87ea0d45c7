"""openat2's rules where there is no openat2, as under gVisor.

The kernel is only ever asked for one name in a folder that is already held, and never follows a
link. ".." goes back to the folder that the walk came from, so no rename can lead it upwards.
"""

from __future__ import annotations

import errno
import os
import stat

from pinfold.kernel.paths import RESOLVE_BENEATH, RESOLVE_IN_ROOT, RESOLVE_NO_SYMLINKS, c_path

_MAX_LINKS = 40
_MAX_PATH = 4095
_MAX_HELD = 16  # Folders further up are walked to again, if a path climbs that far.
_PLAIN_IN_PROC = (b"self", b"thread-self", b"mounts", b"net")


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class _Walk:
    def __init__(self, top: int, resolve: int) -> None:
        self._top, self._resolve = top, resolve
        self._names: list[bytes] = []  # From the top to here.
        self._held: list[int] = []  # The last few of those.
        self._todo: list[bytes] = []  # In reverse.
        self._links = 0

    def restart(self) -> None:
        self._names.clear()
        while self._held:
            os.close(self._held.pop())

    def open(self, path: bytes, flags: int, mode: int) -> int:
        self._push(path)
        while True:
            here = self._held[-1] if self._held else self._top
            if not any(self._todo):
                return os.open(".", flags, mode, dir_fd=here)
            name = self._todo.pop()
            if name == b"..":
                self._climb(here)
            elif name in (b"", b"."):
                continue
            elif any(self._todo):
                if (fd := self._step(here, name, os.O_PATH | os.O_DIRECTORY, 0)) is not None:
                    self._descend(name, fd)
            else:
                if self._todo:  # A final slash.
                    flags = flags & ~os.O_NOFOLLOW | os.O_DIRECTORY
                if (fd := self._step(here, name, flags, mode)) is not None:
                    return fd

    def _push(self, path: bytes) -> None:
        if path.startswith(b"/"):
            if self._resolve & RESOLVE_BENEATH:
                raise _error(errno.EXDEV)
            self.restart()
        self._todo += path.split(b"/")[::-1]

    def _descend(self, name: bytes, fd: int) -> None:
        self._names.append(name)
        self._held.append(fd)
        if len(self._held) > _MAX_HELD:
            os.close(self._held.pop(0))

    def _climb(self, here: int) -> None:
        os.stat(".", dir_fd=here)  # As for any name, it takes the right to search this folder.
        if self._names:
            self._names.pop()
            os.close(self._held.pop())
            if not self._held:
                self._todo += [b".", *reversed(self._names)]
                self._names.clear()
        elif self._resolve & RESOLVE_BENEATH:
            raise _error(errno.EXDEV)

    def _step(self, here: int, name: bytes, flags: int, mode: int) -> int | None:
        """Open one name. None if it is a link, whose target is then next."""
        follow, folder = not flags & os.O_NOFOLLOW, flags & os.O_DIRECTORY
        # Given O_DIRECTORY, gVisor may follow a link in spite of O_NOFOLLOW. So we look first.
        look = os.O_PATH if folder else flags
        try:
            fd = os.open(name, look | os.O_NOFOLLOW, mode, dir_fd=here)
        except OSError as error:
            if not follow or error.errno != errno.ELOOP:
                raise
            try:
                target = os.readlink(name, dir_fd=here)
            except OSError:
                raise error from None
        else:
            kept = False
            try:
                kind = stat.S_IFMT(os.fstat(fd).st_mode)
                if follow and kind == stat.S_IFLNK:
                    target = os.readlink(b"", dir_fd=fd)
                elif folder and kind != stat.S_IFDIR:
                    raise _error(errno.ENOTDIR)
                elif folder and not flags & os.O_PATH:
                    return os.open(".", flags, mode, dir_fd=fd)
                else:
                    kept = True
                    return fd
            finally:
                if not kept:
                    os.close(fd)
        self._links += 1
        if self._resolve & RESOLVE_NO_SYMLINKS or self._links > _MAX_LINKS or _is_magic(here, name):
            raise _error(errno.ELOOP)
        self._push(target)
        return None


def _is_magic(folder: int, name: bytes) -> bool:
    return name not in _PLAIN_IN_PROC and os.fstat(folder).st_dev == os.stat("/proc").st_dev


def open_walking(dir_fd: int, path: str | bytes, flags: int, resolve: int, mode: int = 0) -> int:
    """As `paths.openat2`, under RESOLVE_BENEATH or RESOLVE_IN_ROOT."""
    if resolve & ~RESOLVE_NO_SYMLINKS not in (RESOLVE_BENEATH, RESOLVE_IN_ROOT):
        raise _error(errno.EINVAL)
    if not 0 < len(path := c_path(path)) <= _MAX_PATH:
        raise _error(errno.ENAMETOOLONG if path else errno.ENOENT)
    walk = _Walk(dir_fd, resolve)
    try:
        return walk.open(path, flags, mode)
    finally:
        walk.restart()
