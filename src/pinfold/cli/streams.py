"""The caller's standard streams, as a sandbox may have them.

An anonymous pipe is passed in as it is. Anything else is relayed through one: given a descriptor
of a file, a command could open it again through /proc, and write what it was meant only to read.
"""

from __future__ import annotations

import os
import select
import stat
import threading

from pinfold.cli.messages import say, write_all

_CHUNK = 1 << 20


def _shareable(fd: int) -> int:
    try:
        os.fchmod(fd, 0o666)  # So that /dev/stdout opens for the sandbox's ids. It has no path.
    except OSError:
        pass
    return fd


class Streams:
    """`stdio` names each of the three for execd: "terminal", "null", or an index into `fds`.

    With `reopen`, a pipe is opened anew. gVisor makes what it is given non-blocking, for all.
    If the command is `outlived` by its sandbox, a child of it may keep its pipes open for ever.
    """

    def __init__(self, reopen: bool = False, outlived: bool = False) -> None:
        self._reopen = reopen
        self._ended = os.pipe() if outlived else ()
        self.fds: list[int] = []
        self.pipes: set[int] = set()
        self.lost_output = False
        self._ours: list[int] = []
        self._copiers: list[threading.Thread] = []
        self._input: _Input | None = None
        self.stdio: list[str | int] = []
        for fd in range(3):
            self.stdio.append(self._choose(fd))

    def _choose(self, fd: int) -> str | int:
        info = os.fstat(fd)
        if os.isatty(fd):
            return "terminal"
        if stat.S_ISCHR(info.st_mode) and info.st_rdev == os.makedev(1, 3):
            return "null"
        if fd == 2 and os.path.samestat(info, os.fstat(1)):
            return self.stdio[1]  # One pipe keeps the order of what is written to the two.
        if os.readlink(f"/proc/self/fd/{fd}").startswith("pipe:"):
            self.pipes.add(fd)
            if (passed := self._pass(fd)) is not None:
                self.fds.append(_shareable(passed))
                return len(self.fds) - 1
        reader, writer = os.pipe()
        if fd == 0:
            self._input = _Input(reader, writer, stat.S_ISREG(info.st_mode))
        else:
            self._ours.append(writer)
            self._copiers.append(
                threading.Thread(target=self._copy, args=(reader, fd), daemon=True)
            )
            self._copiers[-1].start()
        self.fds.append(_shareable(writer if fd else reader))
        return len(self.fds) - 1

    def _pass(self, fd: int) -> int | None:
        if not self._reopen:
            return fd
        try:
            self._ours.append(os.open(f"/proc/self/fd/{fd}", os.O_WRONLY if fd else os.O_RDONLY))
        except PermissionError:  # Another user made it.
            return None
        return self._ours[-1]

    def _copy(self, reader: int, fd: int) -> None:
        try:
            last = False
            while not last:
                ready = select.select([reader, *self._ended[:1]], [], [])[0]
                last = ready != [reader]  # One read takes all that a pipe holds.
                if reader not in ready or not (data := os.read(reader, _CHUNK)):
                    break
                write_all(fd, data)
        except ConnectionError:
            pass
        except OSError as error:
            self.lost_output = True
            say(f"cannot write the command's output: {error.strerror}")
        finally:
            os.close(reader)

    def finish(self) -> None:
        """Call it once the sandbox's processes are gone, and so have closed their ends."""
        if self._ended:
            os.write(self._ended[1], b"\0")
        while self._ours:
            os.close(self._ours.pop())
        while self._copiers:
            self._copiers.pop().join()
        if self._input:
            self._input.give_back()
            self._input = None


class _Input:
    def __init__(self, reader: int, writer: int, seekable: bool) -> None:
        self._reader, self._writer, self._seekable = reader, writer, seekable
        self._stopping = False
        self._start = os.lseek(0, 0, os.SEEK_CUR) if seekable else 0
        threading.Thread(target=self._copy, daemon=True).start()

    def _copy(self) -> None:
        try:
            while not self._stopping and (data := os.read(0, _CHUNK)):
                write_all(self._writer, data)
        except OSError:
            pass
        finally:
            os.close(self._writer)

    def give_back(self) -> None:
        """Leave a file where the command stopped reading it, for whoever reads it next."""
        if self._seekable:
            self._stopping = True
            os.set_blocking(self._reader, True)
            unread = sum(map(len, iter(lambda: os.read(self._reader, _CHUNK), b"")))
            # The command can write to that pipe too, so the count is not believed past the start.
            os.lseek(0, max(self._start, os.lseek(0, 0, os.SEEK_CUR) - unread), os.SEEK_SET)
