"""A process held by descriptor. Its id, once it has ended, may be given to a stranger."""

from __future__ import annotations

import os

from pinfold.kernel import process


def _number(path: str, name: bytes) -> int:
    with open(path, "rb") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(name))


class Pidfd:
    """Owns `fd` until the last reference goes, so no thread can see the number reused.

    Each method raises ProcessLookupError if the process has ended.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._close = os.close  # The module may be gone by then.

    def __del__(self) -> None:
        self._close(self.fd)

    def signal(self, number: int) -> None:
        process.pidfd_send_signal(self.fd, number)

    def _pid(self) -> int:
        if (pid := _number(f"/proc/self/fdinfo/{self.fd}", b"Pid:")) <= 0:
            raise ProcessLookupError
        return pid

    def open(self, name: str, flags: int = os.O_RDONLY) -> int:
        """Something in its folder of /proc."""
        try:
            fd = os.open(f"/proc/{self._pid()}/{name}", flags)
        except FileNotFoundError:
            raise ProcessLookupError from None
        try:
            self._pid()  # It still has the id, so it had it then.
        except BaseException:
            os.close(fd)
            raise
        return fd

    def children(self) -> list[Pidfd]:
        found, parent = [], self._pid()
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            try:
                if _number(f"/proc/{pid}/status", b"PPid:") == parent:
                    child = Pidfd(process.pidfd_open(pid))
                    if _number(f"/proc/{pid}/status", b"PPid:") == parent and child._pid():
                        found.append(child)
            except (FileNotFoundError, ProcessLookupError, PermissionError):
                pass  # It has just ended, or is another user's.
        self._pid()
        return found
