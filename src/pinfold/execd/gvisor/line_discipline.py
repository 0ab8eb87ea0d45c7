"""The parts of a terminal that gVisor lacks: signals from keys and resizes, and line editing."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os

from pinfold.execd.feeder import Feeder
from pinfold.execd.terminal import Pty
from pinfold.kernel import process
from pinfold.kernel.libc import buffer, syscall

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pinfold.execd.loop import Loop
    from pinfold.protocol import ops

_TCGETS = 0x5401
_ISIG, _ICANON, _ECHO = 0o1, 0o2, 0o10
_VERASE, _VKILL, _VEOF, _VWERASE = 2, 3, 4, 14
_SIGNALS = {0: _signal.SIGINT, 1: _signal.SIGQUIT, 10: _signal.SIGTSTP}  # By index in c_cc.
_LONGEST_LINE = 4095
_LOOK_EVERY = 0.05
_NO_END = b"pinfold: this runsc cannot pass on Ctrl-D. Use Ctrl-C, or install a newer runsc.\n"


class GvisorPty(Pty):
    def __init__(self, request: ops.TerminalSettings, edits_lines: bool) -> None:
        self.edits_lines = edits_lines  # For a gVisor that cannot.
        self._orders = -1
        super().__init__(request)

    def feeder(self, loop: Loop) -> Feeder:
        return _Keys(loop, self)

    def resize(self, cols: int, rows: int) -> None:
        super().resize(cols, rows)
        self.signal(_signal.SIGWINCH)

    def signal(self, number: int) -> None:
        """Signal the foreground job, which only a member of the terminal's session can name."""
        try:
            if self.group:
                os.killpg(os.tcgetpgrp(self.slave), number)
            elif self._orders >= 0:
                os.write(self._orders, bytes([number]))
        except OSError:
            pass  # The job has just ended.

    def close(self) -> None:
        super().close()
        if self._orders >= 0:
            os.close(self._orders)
            self._orders = -1

    def spawn(self, path: str, argv: list[str], env: dict[str, str], **options: Any) -> int:
        if self.job_control:
            return super().spawn(path, argv, env, **options)
        if self._orders >= 0:  # From a try that failed.
            os.close(self._orders)
        (orders, self._orders), (failure, report) = os.pipe(), os.pipe()
        os.set_blocking(self._orders, False)
        try:
            if (pid := os.fork()) == 0:
                self._become(path, argv, env, options, orders, report)
        except OSError:
            os.close(failure)
            raise
        finally:
            os.close(orders)
            os.close(report)
        said = os.read(failure, 1)
        os.close(failure)
        if said:
            raise OSError(said[0], os.strerror(said[0]))
        return pid

    def _become(
        self, path: str, argv: list[str], env: dict[str, str], how: Any, orders: int, report: int
    ) -> None:
        try:
            _signal.set_wakeup_fd(-1)
            for number in (*how["setsigdef"], _signal.SIGCHLD):
                _signal.signal(number, _signal.SIG_DFL)
            os.setsid()
            own = os.open(os.ttyname(self.slave), os.O_RDWR)
            if (between := os.fork()) == 0:  # Twice, so that the command has no child unasked.
                _relay_signals(orders, own)
            os.waitpid(between, 0)
            for kind, *fds in how["file_actions"]:
                if kind == os.POSIX_SPAWN_DUP2:
                    os.dup2(*fds)
            process.close_all_but([report])
            os.execve(path, argv, env)
        except OSError as error:
            os.write(report, bytes([error.errno or 1]))
        finally:
            os._exit(127)


def _relay_signals(orders: int, terminal: int) -> None:
    try:
        process.close_all_but([orders, terminal])
        os.setresgid(*[os.getegid()] * 3)
        os.setresuid(*[os.geteuid()] * 3)
        os.setpgid(0, 0)
        if os.fork() == 0:
            process.prctl(process.PR_SET_NAME, b"pinfold-tty")
            while order := os.read(orders, 1):
                try:
                    os.killpg(os.tcgetpgrp(terminal), order[0])
                except OSError:
                    pass
    finally:
        os._exit(0)


class _Keys(Feeder):
    """An unfinished line waits here, with an echo of its own, until it is whole."""

    def __init__(self, loop: Loop, terminal: GvisorPty) -> None:
        super().__init__(loop, os.dup(terminal.master))
        self._terminal = terminal
        self._line = self._shown = ""
        self._looks_at_end = 0  # How much longer a Ctrl-D waits for a program that takes raw keys.

    def _settings(self) -> tuple[int, bytes]:
        found = buffer(64)
        syscall("ioctl", self._terminal.slave, _TCGETS, found)
        return int.from_bytes(bytes(found)[12:16], "little"), bytes(found)[17:36]

    def put(self, data: bytes, then: Callable[[], None]) -> None:
        if self.open and data:
            flags, special = self._settings()
            for index, number in _SIGNALS.items():
                if flags & _ISIG and special[index] and special[index] in data:
                    data, self._line = data.rpartition(special[index : index + 1])[2], ""
                    self._shown = ""
                    self._echo(b"^%c" % (special[index] ^ 0x40) if flags & _ECHO else b"")
                    self._terminal.signal(number)
            if self._terminal.edits_lines:
                data = self._edit(data, flags, special)
        super().put(data, then)

    def _edit(self, data: bytes, flags: int, special: bytes) -> bytes:
        if not flags & _ICANON:
            data = os.fsencode(self._line) + special[_VEOF:][: bool(self._looks_at_end)] + data
            self._line, self._looks_at_end = "", 0
            self._show("")
            return data
        done, line = [], self._line
        for key in data.decode("utf-8", "surrogateescape"):
            self._looks_at_end = 0
            if ord(key) == special[_VERASE]:
                line = line[:-1]
            elif ord(key) == special[_VKILL]:
                line = ""
            elif ord(key) == special[_VWERASE]:
                line = "".join(line.rstrip().rpartition(" ")[:2])
            elif ord(key) == special[_VEOF] and not line:
                self._looks_at_end = 40  # That gVisor would never take another key after it.
            elif key in "\r\n" or ord(key) == special[_VEOF]:
                done.append(line + key)
                line = ""
            elif len(line) < _LONGEST_LINE:
                line += key
        self._line = line
        self._show(line if flags & _ECHO and not done else "")  # gVisor echoes what it is given.
        if line or self._looks_at_end:
            self._loop.later(_LOOK_EVERY, self._look)
        return os.fsencode("".join(done))

    def _look(self) -> None:
        """The program may have turned to raw keys since."""
        if self.open:
            if self._looks_at_end == 1:
                self._echo(_NO_END)
            self._looks_at_end = max(0, self._looks_at_end - 1)
            super().put(self._edit(b"", *self._settings()), lambda: None)

    def _show(self, line: str) -> None:
        same = len(os.path.commonprefix([self._shown, line]))  # noqa: RUF071
        self._echo(b"\b \b" * (len(self._shown) - same) + os.fsencode(line[same:]))
        self._shown = line

    def _echo(self, text: bytes) -> None:
        if text:
            flags = os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY
            try:
                with open(os.open(os.ttyname(self._terminal.slave), flags), "wb", 0) as screen:
                    screen.write(text)
            except OSError:
                pass
