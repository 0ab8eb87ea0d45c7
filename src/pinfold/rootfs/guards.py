"""What the caller looks after, around each request, in a sandbox that shares the host's files."""

from __future__ import annotations

import os
import time

from pinfold.kernel.atfork import close_private, open_private
from pinfold.spec.errors import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PATIENCE = 2.0
_RESTART_PAUSES = (0, 0.05, 0.5)  # The keeper replaces a watcher that is killed.
_TICK_NS = 20_000_000  # File times are coarse.
_MOST_HELD = 64


class Guards:
    """`guarded` is a layout's: its read-only mounts in writable folders, and its git mirrors."""

    def __init__(self, guarded: dict[str, Any]) -> None:
        self._held: list[int] = []
        self._notices: list[str] = []
        self._folder: str = guarded["folder"]
        self._mirrors: list[list[str]] = guarded["mirrors"]
        self._standing: dict[str, int] = dict(guarded["mounted"])
        self._synced: int = guarded["since"]
        # Filling these was no change, and the sandbox cannot start within the same tick.
        self._filled = {private: _changed(private) for private, _ in self._mirrors}
        # While it is open, no new file can get its number.
        for path in list(self._standing)[:_MOST_HELD]:
            try:
                self._held.append(open_private(path, os.O_PATH | os.O_NOFOLLOW))
            except OSError:
                pass

    def __del__(self) -> None:
        self._let_go()

    def close(self) -> list[str]:
        """Gives the last notices."""
        notices = self.notices()
        self._standing, self._mirrors = {}, []
        self._let_go()
        return notices

    def _let_go(self) -> None:
        while self._held:
            close_private(self._held.pop())

    def notices(self) -> list[str]:
        """What the user has not been told. The host removes a mount by replacing what it is on."""
        notices, self._notices = self._notices, []
        gone = [path for path, inode in list(self._standing.items()) if _inode(path) != inode]
        return notices + [
            f"{printable(path)} was replaced on the host, so it has not been read-only in the "
            "sandbox since then. Check it before you use it."
            for path in gone
            if self._standing.pop(path, None)
        ]

    def is_behind(self) -> bool:
        """Whether git may have changed something that the other side has not been given yet."""
        return any(
            self._filled.get(path) != _changed(path) > self._synced - _TICK_NS
            for pair in self._mirrors
            for path in pair
        )

    def abandon(self, workspace: str) -> None:
        """Before a rollback: what the host has not been given yet must not reach it afterwards."""
        if self._folder and os.path.isdir(self._folder):
            from pinfold.rootfs.git.rules import ROLLED_BACK

            if not os.path.lexists(mark := f"{self._folder}/{ROLLED_BACK}"):
                os.symlink(workspace, mark)
            self.catch_up(surely=True)

    def catch_up(self, surely: bool = False) -> None:
        """Wait until git's files are in step. `is_behind` misses some, such as a rebase's."""
        if not (self._mirrors if surely else self.is_behind()):
            return
        from pinfold.rootfs.git import watcher

        started = time.time_ns()
        try:
            for pause in _RESTART_PAUSES:
                time.sleep(pause)
                if (notices := watcher.ask(self._folder, watcher.SYNC, _PATIENCE)) is not None:
                    break
        except (TimeoutError, BlockingIOError) as error:
            if error.args != ("timed out",) and not error.errno:
                raise  # A signal handler's.
            return
        if notices is None and self._mirrors:
            self._mirrors = []
            notices = ["git's index and HEAD will reach the host only when the sandbox ends"]
        self._synced = started
        self._notices += notices or []


def _changed(path: str) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return time.time_ns()


def _inode(path: str) -> int:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return 0
