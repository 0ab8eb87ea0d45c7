"""Attributes of a process."""

from __future__ import annotations

import errno
import os

from pinfold.kernel.libc import address, buffer, syscall, words

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
PR_CAP_AMBIENT = 47
PR_CAP_AMBIENT_CLEAR_ALL = 4

RLIMIT_FSIZE = 1
RLIMIT_NOFILE = 7
RLIMIT_LOCKS = 10


def prctl(option: int, argument: int | bytes) -> None:
    syscall("prctl", option, argument)


def getrlimit(resource: int) -> tuple[int, int]:
    found = buffer(16)
    syscall("prlimit64", 0, resource, None, found)
    return found[0] % 2**64, found[1] % 2**64


def setrlimit(resource: int, soft: int, hard: int) -> None:
    syscall("prlimit64", 0, resource, words(8, soft, hard), None)


def close_all_but(keep: list[int]) -> None:
    """Close every descriptor above standard error that is not in `keep`."""
    low = 3
    for fd in [*sorted(keep), 2**31 - 1]:
        if fd > low:
            _close_range(low, fd)
        low = max(low, fd + 1)


def _close_range(low: int, high: int) -> None:
    # Not os.closerange: where Python or the kernel lacks this call, that tries every number.
    try:
        syscall("close_range", low, high - 1, 0)
    except OSError:
        for fd in map(int, os.listdir("/proc/self/fd")):
            if low <= fd < high:
                os.closerange(fd, fd + 1)  # One was the listing's own, and is closed already.


def failure_in_a_child(work: Callable[[], object]) -> int:
    """The error number with which `work` fails, or 0. It is for steps that cannot be undone."""
    if (pid := os.fork()) == 0:
        number = errno.EIO
        try:
            work()
            number = 0
        except OSError as error:
            number = error.errno or number
        finally:
            os._exit(number)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return code if code >= 0 else errno.EINTR


def read_string(pid: int, pointer: int) -> bytes:
    """A path, or as much as a path can hold, from another process's memory."""
    found = buffer(4096)
    here, there = words(8, address(found), 4096), words(8, pointer % 2**64, 4096)
    syscall("process_vm_readv", pid, here, 1, there, 1, 0)
    return bytes(found).partition(b"\0")[0]


def pidfd_open(pid: int) -> int:
    """Python builds made on old systems, such as conda's and uv's, lack both pidfd calls."""
    return syscall("pidfd_open", pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    syscall("pidfd_send_signal", pidfd, number, None, 0)


def memfd_create() -> int:
    """An anonymous file that stays open across exec."""
    return syscall("memfd_create", b"pinfold", 0)
