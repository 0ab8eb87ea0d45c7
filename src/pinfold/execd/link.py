"""execd's end of the socket, and the streams on it."""

from __future__ import annotations

import _socket
import os
import select

from pinfold.execd.loop import READ, WRITE, Loop
from pinfold.protocol import Refusal, frames
from pinfold.protocol.generics import Generic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping
    from typing import Any, TypeVar

    R = TypeVar("R")
    Item = bytes | Mapping[str, object]

MAX_STREAMS = 4096
_HOLDING = ("exec", "read", "write", "list", "watch")  # These keep descriptors while they last.
_SPARE_DESCRIPTORS = 32
_HUNG_UP = select.EPOLLHUP | select.EPOLLRDHUP | select.EPOLLERR
# Made before the zygote forks, so that a sandbox pays only for the pages that its frames reach.
_frame = memoryview(bytearray(frames.MAX_FRAME))


def _nothing(*_: object) -> None:
    pass


class Responder(Generic["R"]):
    """One request, with a result of type R. Its handler sets the `on_` callbacks that it needs."""

    def __init__(self, link: HostLink, number: int, fds: list[int]) -> None:
        self._link = link
        self._number = number
        self._consumed = 0
        self.fds = fds
        self.action = 0
        self.credit = frames.WINDOW
        self.open = True
        self.on_data: Callable[[bytes], None] = self.consumed
        self.on_end: Callable[[], None] = _nothing
        self.on_credit: Callable[[], None] = _nothing
        self.on_close: Callable[[], None] = _nothing  # However it ends.
        self.on_outcome: Callable[[R | Refusal], None] = _nothing

    def _send(self, kind: int, body: bytes) -> None:
        if self.open:
            self._link.send(frames.header(kind, self._number), body)

    def send(self, item: Item) -> None:
        """Send data, whose first byte is its channel, or an event."""
        kind, body = (
            (frames.DATA, item) if isinstance(item, bytes) else (frames.EVENT, frames.encode(item))
        )
        self.credit -= len(body) + frames.OVERHEAD
        self._send(kind, body)

    def consumed(self, data: bytes) -> None:
        """Let the host send more, now that `data` is dealt with."""
        self._consumed += len(data) + frames.OVERHEAD
        if self._consumed >= frames.WINDOW // 4:
            self._send(frames.CREDIT, self._consumed.to_bytes(8))
            self._consumed = 0

    def produce(self, items: Iterator[Item], result: R) -> None:
        """Send `items` as credit allows, and then `result`."""

        def pump() -> None:
            while self.open and self.credit > 0:
                if (item := next(items, None)) is None:
                    return self.finish(result)
                self.send(item)
            return None

        self.on_credit = pump
        pump()

    def finish(self, outcome: R | Refusal) -> None:
        if not self.open:
            return
        if isinstance(outcome, Refusal):
            fields = {"code": outcome.code, "message": outcome.message[:8000]}
            self._send(frames.ERROR, frames.encode(fields))
        else:
            for frame in frames.in_parts(frames.RESULT, self._number, frames.encode(outcome)):
                self._link.send(frame, b"")
        self.open = False
        del self._link.streams[self._number]
        self.on_close()
        self.on_outcome(outcome)
        # Each of these closes over the stream, and would keep it until the next collection.
        self.on_data = self.on_end = self.on_credit = self.on_close = self.on_outcome = _nothing

    def reset_others(self) -> None:
        """The host is a new process, which knows nothing of the requests of the one before."""
        self._link.parts.clear()
        for other in list(self._link.streams.values()):
            if other is not self:
                other.finish(Refusal("cancelled", "the host was restarted"))

    def attempt(self, step: Callable[..., None], *args: object) -> None:
        """Run a step of this request. Whatever goes wrong ends the request, and never execd."""
        try:
            step(*args)
        except Refusal as refusal:
            self.finish(Refusal(refusal.code, refusal.message))
        except MemoryError:
            self.finish(Refusal("out_of_memory", "the sandbox is out of memory"))
        except OSError as error:
            self.finish(Refusal("io_error", str(error)))
        except Exception as error:
            self.finish(Refusal("internal", f"execd failed: {error!r}"))


class HostLink:
    def __init__(
        self, loop: Loop, fd: int, serve: Callable[[Responder[Any], str, bytes], None]
    ) -> None:
        self._loop = loop
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, fd)
        self._socket.setblocking(False)
        self._serve = serve
        self._outbox: list[tuple[bytes, bytes]] = []
        self.parts: dict[int, bytes] = {}
        self.streams: dict[int, Responder[Any]] = {}
        loop.watch(fd, READ | select.EPOLLRDHUP, self._ready)

    def send(self, head: bytes, body: bytes) -> None:
        self._outbox.append((head, body))
        if len(self._outbox) == 1 and not self._flush():
            self._loop.watch(self._socket.fileno(), READ | WRITE | select.EPOLLRDHUP, self._ready)

    def _flush(self) -> bool:
        try:
            while self._outbox:
                self._socket.sendmsg(self._outbox[0])
                del self._outbox[0]
        except BlockingIOError:
            return False
        except ConnectionError:
            os._exit(0)
        return True

    def _ready(self, events: int) -> None:
        # Only this says that the host has gone. A packet may well be empty.
        if events & _HUNG_UP:
            os._exit(0)
        if events & WRITE and self._flush():
            self._loop.watch(self._socket.fileno(), READ | select.EPOLLRDHUP, self._ready)
        try:
            size, rights, flags, _ = self._socket.recvmsg_into(
                [_frame], 64, _socket.MSG_CMSG_CLOEXEC
            )
        except BlockingIOError:
            return
        fds = [fd for _, _, data in rights for fd in memoryview(data).cast("i")]
        try:
            if size >= frames.HEADER:
                self._take(*frames.split(_frame[:size]), fds, bool(flags & _socket.MSG_TRUNC))
        finally:
            for fd in fds:
                os.close(fd)

    def _take(self, kind: int, number: int, body: bytes, fds: list[int], cut: bool) -> None:
        stream = self.streams.get(number)
        if stream is None:
            if kind == frames.PART:
                self.parts[number] = (self.parts.get(number, b"") + body)[: frames.MAX_MESSAGE + 1]
            elif kind == frames.REQUEST:
                self.streams[number] = stream = Responder(self, number, fds)
                stream.attempt(self._begin, stream, self.parts.pop(number, b"") + body, cut)
            elif kind == frames.CANCEL:
                self.parts.pop(number, None)
        elif cut:
            stream.finish(
                Refusal("too_large", f"a frame is over the {frames.MAX_FRAME} byte limit")
            )
        elif kind == frames.DATA:
            stream.attempt(stream.on_data, body)
        elif kind == frames.END:
            stream.attempt(stream.on_end)
        elif kind == frames.CREDIT:
            stream.credit += int.from_bytes(body)
            stream.attempt(stream.on_credit)
        elif kind == frames.CANCEL:
            stream.finish(Refusal("cancelled", "the request was called off"))

    def _begin(self, stream: Responder[Any], body: bytes, cut: bool) -> None:
        op, stream.action, fields = frames.split_request(body)
        if cut or len(body) > frames.MAX_MESSAGE:
            limit = frames.MAX_FRAME if cut else frames.MAX_MESSAGE
            raise Refusal("too_large", f"{op} {stream.action} is over the {limit} byte limit")
        if len(self.streams) > MAX_STREAMS:
            raise Refusal(
                "too_many_requests", f"the sandbox already has {MAX_STREAMS} requests open"
            )
        if op in _HOLDING:
            self._require_descriptors()
        self._serve(stream, op, fields)

    def _require_descriptors(self) -> None:
        """Keep some back, or a full sandbox could not find the processes that it must kill."""
        usable = os.sysconf("SC_OPEN_MAX") - _SPARE_DESCRIPTORS
        at_most = 16 + 4 * (len(self.streams) + self._loop.watched)  # Counting is slower.
        if at_most > usable and len(os.listdir("/proc/self/fd")) > usable:
            reason = "the sandbox has as many commands and files open as `ulimit -n` allows"
            raise Refusal("too_many_requests", reason)
