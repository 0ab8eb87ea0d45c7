"""A command's pseudo-terminal."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os

from pinfold.execd.feeder import Feeder
from pinfold.kernel.libc import buffer, syscall, words
from pinfold.kernel.spawn import posix_spawn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pinfold.execd.loop import Loop
    from pinfold.protocol import ops

_TCGETS, _TCSETS, _TIOCSCTTY, _TIOCSWINSZ = 0x5401, 0x5402, 0x540E, 0x5414
_IUTF8 = 0o40000


class Pty:
    """Usually the command leads a session of its own on the terminal.

    For `job_control`, execd leads the session, and the command is a job in it. The kernel drops
    Ctrl-Z for a session's leader, whose process group has no parent there to continue it.
    """

    def __init__(self, request: ops.TerminalSettings) -> None:
        self.group = 0
        self.job_control = bool(request.get("job_control"))
        # execd keeps the slave open too, so that the master outlasts a command that closes it.
        self.master, self.slave = os.openpty()
        try:
            self._set_up(request)
        except BaseException:
            os.close(self.master)
            os.close(self.slave)
            raise

    def _set_up(self, request: ops.TerminalSettings) -> None:
        os.set_blocking(self.master, False)
        self.resize(request["cols"], request["rows"])
        settings = buffer(64)
        syscall("ioctl", self.slave, _TCGETS, settings)
        settings[0] |= _IUTF8
        syscall("ioctl", self.slave, _TCSETS, request.get("settings") or settings)
        if self.job_control:
            self._lead()

    def _lead(self) -> None:
        if os.getsid(0) != os.getpid():
            os.setsid()
        try:
            syscall("ioctl", self.slave, _TIOCSCTTY, 0)
        except PermissionError:  # A session has one terminal, and an earlier command's is open.
            self.job_control = False
            return
        # A child that only lends its id to a process group, which can thus be in the foreground
        # before the command's first instruction.
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.setpgid(pid, pid)
        _signal.signal(_signal.SIGTTOU, _signal.SIG_IGN)
        os.tcsetpgrp(self.slave, pid)
        self.group = pid

    def feeder(self, loop: Loop) -> Feeder:
        return Feeder(loop, os.dup(self.master))

    def spawn(self, path: str, argv: list[str], env: dict[str, str], **options: Any) -> int:
        return posix_spawn(path, argv, env, **options)

    def close(self) -> None:
        os.close(self.slave)

    def file_actions(self) -> list[Any]:
        # A session's leader acquires the first terminal that it opens.
        opened = (os.POSIX_SPAWN_OPEN, 0, os.ttyname(self.slave), os.O_RDWR, 0)
        return [] if self.job_control else [opened]

    def resize(self, cols: int, rows: int) -> None:
        syscall("ioctl", self.master, _TIOCSWINSZ, words(2, rows, cols, 0, 0))
