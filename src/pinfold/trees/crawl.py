"""A walk with no depth limit that stays on one mount and holds two descriptors.

It climbs back through "..", and checks that it arrives where it came from: a folder that is moved
during the walk must not lead it out of the tree.
"""

from __future__ import annotations

import os
import stat

from pinfold.kernel.paths import RESOLVE_NO_SYMLINKS, RESOLVE_NO_XDEV, Fd, openat2

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_FOLDER = os.O_PATH | os.O_DIRECTORY


def open_here(folder: int, name: str, flags: int = 0) -> Fd:
    """A handle on the entry itself. A mount point raises EXDEV."""
    resolve = RESOLVE_NO_XDEV | RESOLVE_NO_SYMLINKS
    return Fd(openat2(folder, name, os.O_PATH | os.O_NOFOLLOW | flags, resolve))


def borrow(handle: int, info: os.stat_result, bits: int) -> int | None:
    """Give ourselves permission `bits` on an entry of our own. Returns the mode to give back."""
    if info.st_mode & bits == bits or info.st_uid == 0 or info.st_uid != os.geteuid():
        return None
    mode = stat.S_IMODE(info.st_mode)
    # fchmod refuses an O_PATH handle, and chmod by name would follow a link put in its place.
    os.chmod(f"/proc/self/fd/{handle}", mode | bits)
    return mode


def give_back(handle: int, mode: int, bits: int) -> None:
    """Undo `borrow`, unless someone has set another mode since."""
    if stat.S_IMODE(os.fstat(handle).st_mode) == mode | bits:
        os.chmod(f"/proc/self/fd/{handle}", mode)


class _Level:
    __slots__ = ("borrowed", "info", "name", "pending")

    def __init__(self, name: str, info: os.stat_result, pending: list[str]) -> None:
        self.name = name
        self.info = info
        self.pending = pending
        self.borrowed: int | None = None


class Crawl:
    """Calls `visit(folder, name)` on each entry, and goes into those for which it is true.

    `leave(folder, name)` follows a folder's content. An OSError ends the work on its entry only,
    and is given to `failed`. `bits` are the permissions that the callbacks need on a folder.
    """

    def __init__(
        self,
        visit: Callable[[int, str], bool],
        failed: Callable[[OSError, str], None],
        leave: Callable[[int, str], None] | None = None,
        bits: int = 0o500,
    ) -> None:
        self._visit = visit
        self._failed = failed
        self._leave = leave
        self._bits = bits
        self._levels: list[_Level] = []
        self._fd = -1

    def run(self, top: int, name: str) -> None:
        """Walk `name` in the folder `top`."""
        self._fd = os.dup(top)
        levels = self._levels = [_Level("", os.fstat(top), [name])]
        try:
            while levels[-1].pending or len(levels) > 1:
                try:
                    if levels[-1].pending:
                        name = levels[-1].pending.pop()
                        if self._visit(self._fd, name):
                            self._down(name)
                    else:
                        name = levels[-1].name
                        if self._up(top) and self._leave:
                            self._leave(self._fd, name)
                except OSError as error:
                    self._failed(error, name)
        finally:
            os.close(self._fd)

    def _move(self, fd: int) -> None:
        os.close(self._fd)
        self._fd = fd

    def _down(self, name: str) -> None:
        with open_here(self._fd, name, os.O_DIRECTORY) as handle:
            level = _Level(name, os.fstat(handle), [])
            level.borrowed = borrow(handle, level.info, self._bits)
            self._move(os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=handle))
        self._levels.append(level)
        level.pending = os.listdir(self._fd)

    def _up(self, top: int) -> bool:
        """Go to the parent. False if it had to be found again from the top."""
        level = self._levels.pop()
        with Fd(os.dup(self._fd)) as child:
            try:
                if self._step("..", self._levels[-1]):
                    return True
                self._move(os.dup(top))
                for depth, above in enumerate(self._levels[1:], 1):
                    if not self._step(above.name, above):
                        del self._levels[depth:]
                        break
                return False
            finally:
                if level.borrowed is not None:
                    give_back(child, level.borrowed, self._bits)

    def _step(self, name: str, expected: _Level) -> bool:
        try:
            fd = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=self._fd)
        except OSError:
            return False
        if not os.path.samestat(os.fstat(fd), expected.info):
            os.close(fd)
            return False
        self._move(fd)
        return True
