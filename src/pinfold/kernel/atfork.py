"""Descriptors that a process forked by another thread must not keep.

A program may fork workers at any moment, and they live on without calling exec. A worker's copy of
a lock would keep it locked, and its copy of a socket's far end would hide that the peer has gone.
"""

from __future__ import annotations

import _thread
import fcntl
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from subprocess import CompletedProcess

# While this is held, `os.fork` in any other thread waits. Hold it from making a pipe or a pair of
# sockets until the far end has been passed on and closed.
no_fork = _thread.RLock()
_private: set[int] = set()


def open_private(path: str, flags: int = os.O_RDONLY) -> int:
    """A descriptor that a forked child finds leading nowhere. `close_private` closes it."""
    with no_fork:
        _private.add(fd := os.open(path, flags, 0o600))
    return fd


def close_private(fd: int) -> None:
    # A finalizer may get here holding a lock that a forking thread waits for, such as logging's.
    held = no_fork.acquire(timeout=1)
    try:
        _private.discard(fd)
        os.close(fd)
    finally:
        if held:
            no_fork.release()


class FileLock:
    """An flock for the length of a block, which gets the descriptor."""

    def __init__(self, path: str, how: int, flags: int = os.O_RDONLY) -> None:
        self._path, self._how, self._flags = path, how, flags

    def __enter__(self) -> int:
        self._fd = open_private(self._path, self._flags)
        try:
            fcntl.flock(self._fd, self._how)
        except BaseException:
            close_private(self._fd)
            raise
        return self._fd

    def __exit__(self, *_: object) -> None:
        close_private(self._fd)


def run(argv: Sequence[str], input: bytes = b"", timeout: float = 60) -> CompletedProcess[bytes]:
    """As `subprocess.run` with captured output, whose pipes reach no forked child."""
    from subprocess import PIPE, CompletedProcess, Popen

    with no_fork:
        child = Popen(argv, stdin=PIPE, stdout=PIPE, stderr=PIPE)
        if child.stdin:  # Closed here too, or a program that reads it all would wait.
            with child.stdin:
                try:
                    os.write(child.stdin.fileno(), input)
                except BrokenPipeError:
                    pass
            child.stdin = None
    with child:
        try:
            output = child.communicate(timeout=timeout)
        except BaseException:
            child.kill()
            raise
    return CompletedProcess(argv, child.returncode, *output)


def _in_child() -> None:
    # The numbers stay taken, since the objects that own them may still close them.
    if _private:
        os.close(first := _private.pop())  # Which makes room, even at the limit.
        nowhere = os.open("/", os.O_PATH)
        for fd in {first, *_private} - {nowhere}:
            os.dup2(nowhere, fd, inheritable=False)
        if nowhere != first:
            os.close(nowhere)
        _private.clear()
    no_fork._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_in_child
)
