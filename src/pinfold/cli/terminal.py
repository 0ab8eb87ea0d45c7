"""The caller's terminal. The command gets one of its own, and never a descriptor of this one."""

from __future__ import annotations

import fcntl
import os
import select
import termios
import threading
import time
import tty
from collections.abc import Callable
from typing import Any

from pinfold.cli.messages import write_all
from pinfold.protocol import ops


class HostTerminal:
    """When `interactive`, this one is made raw and the command's does the echoing and the signals.

    In a pipeline another program, such as a pager, may want this terminal too. Then it is left as
    it is, and whole lines are passed on.
    """

    def __init__(self, fds: list[int], interactive: bool) -> None:
        self._fd = next((fd for fd in fds if fd), 0)
        self._reads = 0 in fds
        self._interactive = interactive and self._reads
        self._saved: list[Any] | None = None
        self._raw: list[Any] | None = None
        self._last_keys = b""
        self._special: list[Any] = []
        self._held = threading.Event()
        self._wake, self._waker = os.pipe()
        self._typist: threading.Thread | None = None

    def size(self) -> ops.TerminalSize:
        cols, rows = os.get_terminal_size(self._fd)
        return {"cols": cols, "rows": rows}

    def request(self) -> ops.TerminalSettings:
        settings = bytearray(fcntl.ioctl(self._fd, termios.TCGETS, bytes(64)))
        flags = memoryview(settings).cast("I")
        if not self._interactive:
            flags[tty.OFLAG] &= ~termios.OPOST
            flags[tty.LFLAG] &= ~termios.ECHO
        # From the background, what is read here is the line editor's, and not for a command.
        mirrored = self._in_front() or not self._interactive
        return {
            **self.size(),
            "job_control": True,
            "settings": bytes(settings) if mirrored else None,
        }

    def _in_front(self) -> bool:
        try:
            return os.tcgetpgrp(self._fd) == os.getpgrp()
        except OSError:
            return True  # It is not our controlling terminal, so there is no background.

    def take(self) -> bool:
        """Take the keyboard if we are in the foreground. True if we did not have it before."""
        if not self._reads or self._held.is_set() or not self._in_front():
            return False
        self._held.set()
        if self._interactive:
            try:
                self._saved = termios.tcgetattr(0)
                self._special = self._saved[tty.CC]
                tty.setraw(0, termios.TCSADRAIN)
                self._raw = termios.tcgetattr(0)
            except termios.error:
                pass  # It has hung up.
        return True

    def release(self) -> None:
        self._held.clear()
        saved, self._saved = self._saved, None
        try:
            # Otherwise the settings are someone else's by now: the shell's, after a SIGSTOP, or
            # those that a run beside ours, as under `make -j`, has put back.
            if saved and self._in_front() and termios.tcgetattr(0) == self._raw:
                termios.tcsetattr(0, termios.TCSADRAIN, saved)
        except termios.error:
            pass

    def show(self, data: bytes) -> None:
        try:
            write_all(self._fd, data)
        except OSError:
            pass

    def relay_keys(self, send: Callable[[bytes], bool]) -> None:
        if self._reads:
            self._typist = threading.Thread(target=self._relay, args=(send,), daemon=True)
            self._typist.start()

    def _relay(self, send: Callable[[bytes], bool]) -> None:
        try:
            while self._wake not in select.select([0, self._wake], [], [])[0]:
                if not self._is_ours():
                    time.sleep(0.05)
                    continue
                keys = self._last_keys = os.read(0, 65536)
                # Reading nothing is Ctrl-D between lines, and a hang-up on a raw terminal.
                if not send(keys or b"\x04") or (self._interactive and not keys):
                    return
        except (OSError, termios.error):
            pass

    def was_typed(self, special: int) -> bool:
        """Whether the last keys held the one with this index in c_cc. Only the command got it."""
        keys, self._last_keys = self._last_keys, b""
        return bool(self._special) and self._special[special] in keys

    def _is_ours(self) -> bool:
        if not (self._held.is_set() and self._in_front()):
            return False
        # A pager has taken it when it is no longer reading lines.
        return self._interactive or bool(termios.tcgetattr(0)[tty.LFLAG] & termios.ICANON)

    def close(self) -> None:
        os.write(self._waker, b"+")
        if self._typist:
            self._typist.join(1)
        self.release()
