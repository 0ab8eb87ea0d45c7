"""runsc's commands for a sandbox that runs, which its supervisor carries out in confinement."""

from __future__ import annotations

import os
import re
import socket

from pinfold.execd.gvisor.supervisor import CONTROL
from pinfold.runtimes.base import Machine
from pinfold.spec.errors import FileError, PinfoldError, StateError, printable

_PATIENCE, _LONGEST_ANSWER = 600, 1 << 20
_AT_ONCE = 6  # Entering the namespace costs a fork.


class Control:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._spare: list[socket.socket] = []

    def reserve(self, count: int) -> None:
        """So many commands will then need no new descriptor."""
        if len(self._spare) < count:
            from pinfold.network import netns

            fds = self._machine.enter(netns.sockets, int(socket.AF_UNIX), _AT_ONCE)[1]
            self._spare += [socket.socket(fileno=fd) for fd in fds]

    def run(self, words: str) -> str | None:
        """What runsc said, if it failed."""
        self.reserve(1)
        said = b""
        try:
            with self._spare.pop() as sock:
                sock.settimeout(_PATIENCE)
                sock.connect(CONTROL)
                sock.sendall(f"{words} pinfold".encode())
                while len(said) < _LONGEST_ANSWER and (more := sock.recv(65536)):
                    said += more
        except OSError as error:
            raise StateError(f"gVisor does not answer: {error}", "sandbox_lost") from None
        text, ended, status = said.rpartition(b"\0")
        if not ended:
            raise StateError("the sandbox has ended", "sandbox_lost")
        return None if status == b"0" else os.fsdecode(text)

    def close(self) -> None:
        while self._spare:
            self._spare.pop().close()


def why_not_saved(said: str) -> PinfoldError:
    why = printable(said.partition("\n")[0].rpartition('"pinfold": ')[2], 300)
    if "no space left" in said or "quota exceeded" in said:
        return FileError("cannot store the sandbox's memory: the disk is full", "disk_full")
    if deleted := re.search(r'dentry\("(.*?)"\)\.beforeSave: deleted', said):
        why = (
            f"a process has the deleted file {printable(deleted[1], 300)} open, which this runsc "
            "cannot save. Close it, or keep such files in /dev/shm"
        )
    elif "not savable" in said:
        why = "a command has its caller's terminal or pipes open. End it, or start it detached"
    return StateError(f"cannot save the sandbox's memory: {why}", "checkpoint_failed")
