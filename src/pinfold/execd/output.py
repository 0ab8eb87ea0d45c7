"""A command's output, on its way to any number of readers."""

from __future__ import annotations

import os

from pinfold.execd.loop import READ, Loop
from pinfold.kernel.libc import syscall
from pinfold.protocol import frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.execd.link import Responder
    from pinfold.protocol import ops

KEPT_BYTES = 1 << 20
_CHUNK_COST = 64
_USUAL_PIPE, _LARGEST_PIPE = 1 << 16, 1 << 20
_F_SETPIPE_SZ = 1031


def _widen(pipe: int) -> None:
    """A command that fills its pipe then waits less, and its output goes in whole frames."""
    try:
        syscall("fcntl", pipe, _F_SETPIPE_SZ, _LARGEST_PIPE // 2)
    except OSError:
        pass  # The user has too much memory in pipes already.


class OutputBuffer:
    """Chunks are numbered from 0. The latest are kept, for readers who come later.

    While a reader is attached nothing is lost: when it runs out of credit, the pipes are not read,
    and the command waits. With no reader the command runs on, and old chunks are dropped.
    """

    def __init__(self, loop: Loop, keep: bool) -> None:
        self._loop = loop
        self._keep = KEPT_BYTES if keep else 0
        self._sources: dict[int, bytes] = {}
        self._chunks: list[bytes] = []
        self._first = 0
        self._readers: dict[Responder[ops.Exit], int] = {}
        self._flowing = True
        self._result: ops.Exit | None = None
        self.size = 0

    def add_source(self, fd: int, channel: int) -> None:
        os.set_blocking(fd, False)
        self._sources[fd] = bytes([channel])
        self._watch(fd)

    def _watch(self, fd: int) -> None:
        def ready(_: int) -> None:
            if self._read(fd):
                self._pump()

        self._loop.watch(fd, READ, ready)

    def _read(self, fd: int) -> int:
        try:
            data = os.read(fd, frames.MAX_DATA)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""
        if not data:
            self._close(fd)
        elif self._result is None:
            if len(data) == _USUAL_PIPE:
                _widen(fd)
            self.add(self._sources[fd] + data)
        return len(data)

    def _close(self, fd: int) -> None:
        self._loop.unwatch(fd)
        del self._sources[fd]
        os.close(fd)

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self.size += len(chunk) + _CHUNK_COST

    def attach(self, stream: Responder[ops.Exit], start: int = 0) -> None:
        def detach() -> None:
            del self._readers[stream]
            if self._result is None:
                self._pump()

        if start < 0:  # Only what is written from now on.
            start = self._first + len(self._chunks)
        if start < self._first:
            stream.send({"resumes_at": self._first})
        self._readers[stream] = max(start, self._first)
        stream.on_credit = self._pump
        stream.on_close = detach
        self._pump()

    def tell(self, event: dict[str, int]) -> None:
        for stream in self._readers:
            stream.send(event)

    def finish(self, result: ops.Exit, terminal: int | None) -> None:
        """Take what was written before the exit, and no more.

        A background child may hold the pipes. What it writes is read and dropped, so it lives on.
        """
        for fd in list(self._sources):
            left = _LARGEST_PIPE
            while left > 0 and (count := self._read(fd)):
                left -= count
                # A pipe gives all that it has, so a short read was the last. A terminal does not.
                if count < frames.MAX_DATA and fd != terminal:
                    break
        if terminal is not None and terminal in self._sources:
            self._close(terminal)
        self._result = result
        self._pump()

    def _pump(self) -> None:
        end = self._first + len(self._chunks)
        for stream, at in list(self._readers.items()):
            while at < end and stream.credit > 0:
                stream.send(self._chunks[at - self._first])
                at += 1
            self._readers[stream] = at
            if at >= end and self._result is not None:
                stream.finish(self._result)
        unread = min(self._readers.values(), default=end)
        while self.size > self._keep and self._first < min(unread, end):
            self.size -= len(self._chunks.pop(0)) + _CHUNK_COST
            self._first += 1
        flowing = unread >= end or self._result is not None
        if flowing != self._flowing:
            self._flowing = flowing
            for fd in self._sources:
                self._watch(fd) if flowing else self._loop.unwatch(fd)
