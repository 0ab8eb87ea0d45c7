"""The host's end of execd's socket.

Whatever comes from execd may be hostile. Every frame is bounded, belongs to a request that is
open, and is paid for by credit; one that is not ends that sandbox and costs nothing else.
"""

from __future__ import annotations

import _socket
import itertools
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from pinfold.protocol import frames
from pinfold.protocol.clock import Clock
from pinfold.sandbox.waiting import Bell, Expired, drive
from pinfold.spec import errors
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, afresh, printable

T = TypeVar("T")
Fields = dict[str, Any]

MAX_ID = 2**63 - 1  # The ids above it are the ones that Pinfold chooses.
FORKED = "this sandbox belongs to the process that this one was forked from"
_MAX_STALE_FRAMES = 1_000_000
_MAX_IN_PARTS = 2 * frames.MAX_MESSAGE
_MAX_EVENT_VALUES = 20_000  # A full page of a listing has fewer.
_MAX_RESULT_VALUES = 100_000  # As has the answer to the largest diff.
_MAX_STREAMS = 65_536
_FRAMES_AT_A_TIME = 8
_CLOCK_PATIENCE = 5  # For execd to stop its clock. One that is stuck must not prevent a snapshot.
# Of what execd has not yet read: past the first, data waits; past the second, requests are refused.
_CONGESTED, _MAX_BACKLOG = 4 << 20, 128 << 20
_UNREAD_OPS = ("reset", "end", "signal", "resize", "disk", "stop_all", "continue_all")

_ERRORS: dict[type[PinfoldError], str] = {
    errors.FileError: """not_found already_exists permission_denied read_only is_a_directory
        not_a_directory not_a_file not_empty disk_full io_error path_escapes cross_device
        too_large""",
    errors.InvalidError: """invalid_argument unknown_user id_conflict id_expired bad_mount
        unknown_op""",
    errors.PatchError: "patch_invalid patch_conflict",
    errors.StateError: """no_such_process process_ended stdin_closed too_many_requests cancelled
        freeze_timeout out_of_memory""",
}
_CLASSES = {code: kind for kind, codes in _ERRORS.items() for code in codes.split()}


def violation(what: object) -> StateError:
    return StateError(
        f"the sandbox broke the protocol: {printable(str(what), 200)}", "sandbox_lost"
    )


def field(fields: Fields, name: str, kind: type[T]) -> T:
    value = fields.get(name)
    if type(value) is not kind:
        raise violation(f"{name} is not a {kind.__name__}")
    return value


def _fields(body: bytes, most: int = _MAX_RESULT_VALUES) -> Fields:
    try:
        return frames.decode(body, most)
    except frames.MalformedError as error:
        raise violation(error) from None


def _refusal(body: bytes) -> PinfoldError:
    fields = _fields(body)
    code, text = field(fields, "code", str), field(fields, "message", str)
    # A patch's error quotes lines, one to a line.
    lines = text.split("\n") if _CLASSES.get(code) is errors.PatchError else [text]
    message = "\n".join(map(printable, lines[:100]))
    return _CLASSES[code](message, code) if code in _CLASSES else PinfoldError(message)


class Stream:
    """One request. As a context manager, it calls the request off if it has not ended."""

    def __init__(
        self, connection: Connection, number: int, congested: Callable[[], bool] = lambda: False
    ) -> None:
        self._connection = connection
        self._congested = congested
        self._number = number
        self._inbox: deque[tuple[int, bytes]] = deque()
        self._parts: list[bytes] = []
        self._outcome: tuple[int, bytes] | PinfoldError | None = None
        self._granted = frames.WINDOW  # The credit that execd was given, and what it has spent.
        self._spent = 0
        self._consumed = 0
        self._credit = frames.WINDOW  # The same, the other way.
        self._sent = 0
        self._cancelled = self._dropped = False
        self.unread = False  # Nobody will take its data or events, so they are not kept.
        self.position = 0  # The number of the next piece of data.
        self.bell = Bell()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    @property
    def ended(self) -> bool:
        return self._outcome is not None

    def has_item(self) -> bool:
        return bool(self._inbox)

    def take(self, keep: Callable[[bytes], object] | None = None) -> bytes | Fields | None:
        """The next data, whose first byte is its channel, or the next event, if one has come.

        Data goes to `keep` first, and does so again next time if a signal handler raises meanwhile.
        """
        with self._connection.lock:
            if not self._inbox:
                return None
            kind, body = self._inbox[0]
            if keep and kind == frames.DATA:
                keep(body)
            self._consumed += len(body) + frames.OVERHEAD
            self.position += kind == frames.DATA
            del self._inbox[0]
            if self._consumed >= frames.WINDOW // 4:
                self._granted += self._consumed
                self._send(frames.CREDIT, self._consumed.to_bytes(8))
                self._consumed = 0
        return body if kind == frames.DATA else _fields(body, _MAX_EVENT_VALUES)

    async def next(
        self, timeout: float | None = None, keep: Callable[[bytes], object] | None = None
    ) -> bytes | Fields | None:
        """As `take`, but waits. None at the end, and `Expired` after `timeout`."""
        while True:
            if not await self.bell.until(lambda: self._inbox or self._outcome, timeout):
                raise Expired
            ended = self.ended  # Read first: what came before the end is in the inbox by now.
            if (item := self.take(keep)) is not None or ended:
                return item

    def can_write(self) -> bool:
        # Credit alone would not do: execd can give it for data that it has never read.
        return self._sent < self._credit and not self._congested()

    def put(self, data: bytes | memoryview) -> None:
        """Send one frame of data. The caller has checked `can_write`."""
        self._sent += len(data) + frames.OVERHEAD
        self._send(frames.DATA, data)

    async def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data).cast("B")
        for at in range(0, len(view), frames.MAX_DATA):
            await self.bell.until(lambda: self.can_write() or self._outcome)
            if self.ended:
                return
            self.put(view[at : at + frames.MAX_DATA])

    def end_input(self) -> None:
        self._send(frames.END, b"")

    def cancel(self) -> None:
        """What has not been taken is dropped, unless the request has already ended."""
        if self._cancelled or self.ended:
            return
        with self._connection.lock:
            if not self.ended:
                self._cancelled = self.unread = True
                self._dropped = bool(self._inbox)
                self._inbox.clear()
                self._send(frames.CANCEL, b"")

    async def result(self) -> Fields:
        await self.bell.until(lambda: self._outcome)
        assert self._outcome is not None
        if isinstance(self._outcome, PinfoldError):
            raise afresh(self._outcome)
        kind, body = self._outcome
        if kind == frames.ERROR:
            raise _refusal(body)
        if self._dropped:
            raise StateError("the request was called off", "cancelled")
        return _fields(body)

    def _send(self, kind: int, body: bytes | memoryview) -> None:
        if self._outcome is None:
            self._connection.send([frames.header(kind, self._number), body])

    def receive(self, kind: int, body: bytes) -> None:
        """Called by the reader. Fields are decoded later, on the time of whoever asked."""
        if kind in (frames.DATA, frames.EVENT):
            # Beyond its credit, execd may send one frame of data and a few small events.
            if self._spent - self._granted > 2 * frames.MAX_FRAME:
                raise violation("it sent more than it had credit for")
            self._spent += len(body) + frames.OVERHEAD
            self._dropped |= self.unread
            if not self.unread:
                self._inbox.append((kind, body))
        elif kind == frames.CREDIT:
            self._credit += int.from_bytes(body[:8])
            if self._credit > self._sent + frames.WINDOW or not any(body):
                raise violation("it gave credit for data that was never sent")
        elif kind == frames.PART and len(body) == frames.MAX_DATA:
            self._parts.append(body)
            self._connection.count_parts(len(body))
        elif kind in (frames.RESULT, frames.ERROR):
            self._connection.count_parts(-frames.MAX_DATA * len(self._parts))
            self._outcome, self._parts = (kind, b"".join([*self._parts, body])), []
            del self._connection.streams[self._number]
        else:
            raise violation(f"a frame of kind {kind}")
        self.bell.ring()

    def fail(self, error: PinfoldError) -> None:
        self._outcome = self._outcome or error
        self.bell.ring()


class Connection:
    """`explain` says why execd went away, when it does so unasked.

    A socket that is `taken_over` from another process may still bring frames that were for it.
    """

    def __init__(
        self, sock: _socket.socket, explain: Callable[[], PinfoldError], taken_over: bool = False
    ) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._explain = explain
        first = time.monotonic_ns() if taken_over else 1  # Above all that the other one used.
        self._numbers = itertools.count(first)
        self._actions = itertools.count(MAX_ID + first)
        self._stale_frames = _MAX_STALE_FRAMES if taken_over else 0
        self._outbox: deque[tuple[bytes, Sequence[int]]] = deque()
        self._backlog = 0
        self._in_parts = 0
        self._reader = _Reader.shared()
        # Re-entrant, because a finalizer or a signal handler may send at any point.
        self.lock = threading.RLock()
        self.streams: dict[int, Stream] = {}
        self.failure: PinfoldError | None = None
        self.clock = Clock()
        with self.lock:
            self._reader.add(sock.fileno(), self)
            if taken_over:
                self.open("reset", {})

    def fileno(self) -> int:
        return self._socket.fileno()

    def new_action(self) -> int:
        return next(self._actions)

    def open(self, op: str, fields: Fields, action: int = 0, fds: Sequence[int] = ()) -> Stream:
        if self._reader is not _Reader.current:
            raise StateError(FORKED)
        body = frames.request_body(op, action, fields)
        if len(body) > frames.MAX_MESSAGE:
            message = f"the request is over the {frames.MAX_MESSAGE} byte limit"
            raise InvalidError(message, "too_large")
        with self.lock:
            if self.failure:
                raise afresh(self.failure)
            if self._backlog > _MAX_BACKLOG or len(self.streams) >= _MAX_STREAMS:
                message = "the sandbox has too many requests that it has not answered"
                raise StateError(message, "too_many_requests")
            number = next(self._numbers)
            stream = self.streams[number] = Stream(self, number, self._congested)
            stream.unread = op in _UNREAD_OPS
            *parts, last = frames.in_parts(frames.REQUEST, number, body)
            try:
                for part in parts:
                    self.send([part])
                self.send([last], fds)
            except BaseException:  # From a signal handler.
                stream.cancel()
                raise
        return stream

    async def call(self, op: str, fields: Fields, action: int = 0) -> Fields:
        with self.open(op, fields, action) as stream:
            return await stream.result()

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """No timeout runs meanwhile, here or in the sandbox. Freeze it only within this."""
        try:
            self.clock.stop()
            with self.open("stop_clock", {}) as told:
                drive(told.bell.until(lambda: told.has_item() or told.ended, _CLOCK_PATIENCE))
                yield
        finally:
            self.clock.start()

    def send(self, pieces: list[bytes | memoryview], fds: Sequence[int] = ()) -> None:
        """Never blocks. `fds` must stay open until the request is answered."""
        with self.lock:
            if self.failure or self._reader is not _Reader.current:
                return
            if self._outbox or not self._try_send(pieces, fds):
                self._outbox.append((frame := b"".join(pieces), fds))
                self._backlog += len(frame) + frames.OVERHEAD
                self._reader.want_room(self._socket.fileno(), True)
                if self._backlog > 2 * _MAX_BACKLOG:  # Of credit, for output that never ends.
                    self.close(violation("it does not read what it is sent"))

    def _congested(self) -> bool:
        return self._backlog > _CONGESTED

    def _flush(self) -> None:
        was_congested = self._congested()
        while self._outbox and self._try_send([self._outbox[0][0]], self._outbox[0][1]):
            self._backlog -= len(self._outbox.popleft()[0]) + frames.OVERHEAD
        self._reader.want_room(self._socket.fileno(), bool(self._outbox))
        if was_congested and not self._congested():
            for stream in list(self.streams.values()):
                stream.bell.ring()

    def _try_send(self, pieces: Sequence[bytes | memoryview], fds: Sequence[int]) -> bool:
        packed = b"".join([fd.to_bytes(4, "little") for fd in fds])
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)] if fds else []
        try:
            self._socket.sendmsg(pieces, rights, _socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return False
        except ConnectionError:
            pass  # The reader is about to see that execd has gone.
        return True

    def count_parts(self, size: int) -> None:
        self._in_parts += size
        if self._in_parts > _MAX_IN_PARTS:
            raise violation("a result is too large")

    def ready(self, events: int) -> None:
        """Called by the reader. A few frames at a time, so that every sandbox gets its turn."""
        with self.lock:
            if self.failure:
                return
            try:
                if events & select.EPOLLOUT:
                    self._flush()
                room = self._reader.frame
                for _ in range(_FRAMES_AT_A_TIME):
                    # With no room for them, descriptors that execd sends are dropped by the kernel.
                    self._receive(room[: (size := self._socket.recv_into(room))])
                    if size < frames.MAX_DATA or self.failure:  # More are unlikely to be waiting.
                        break
            except BlockingIOError:
                pass
            except OSError:
                self.close(self._explain())
            except PinfoldError as error:
                self.close(error)

    def _receive(self, frame: memoryview) -> None:
        if not frame:
            raise self._explain()
        if not frames.HEADER <= len(frame) <= frames.MAX_FRAME:
            raise violation("a frame is too short or too long")
        kind, number, body = frames.split(frame)
        if number in self.streams:
            self._stale_frames = 0
            self.streams[number].receive(kind, body)
        elif self._stale_frames:
            self._stale_frames -= 1
        else:
            raise violation("a frame that nobody asked for")

    def close(self, reason: PinfoldError) -> None:
        """End every request with `reason`. execd exits when it sees this."""
        with self.lock:
            if self.failure:
                return
            self.failure = reason
            if self._reader is _Reader.current:
                self._reader.remove(self._socket.fileno())
                self._socket.shutdown(_socket.SHUT_RDWR)  # A forked child may hold a copy.
            self._socket.close()
            self._outbox.clear()
            while self.streams:
                self.streams.popitem()[1].fail(reason)


class _Reader:
    """One thread that reads for every sandbox of this process."""

    current: _Reader | None = None
    _starting = threading.Lock()

    def __init__(self) -> None:
        self._poll = select.epoll()
        self._connections: dict[int, Connection] = {}
        self.frame = memoryview(bytearray(frames.MAX_FRAME + 1))
        threading.Thread(target=self._run, name="pinfold-reader", daemon=True).start()

    @classmethod
    def shared(cls) -> _Reader:
        with cls._starting:
            cls.current = cls.current or cls()
            return cls.current

    @classmethod
    def forget(cls) -> None:
        """A forked child has no reader, so whatever it waited for would never come."""
        parents, cls.current, cls._starting = cls.current, None, threading.Lock()
        for connection in list(parents._connections.values()) if parents else ():
            connection.lock = threading.RLock()  # A thread that is not here may hold the old one.
            connection.close(StateError(FORKED))

    def add(self, fd: int, connection: Connection) -> None:
        self._connections[fd] = connection
        self._poll.register(fd, select.EPOLLIN)

    def want_room(self, fd: int, wanted: bool) -> None:
        self._poll.modify(fd, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def remove(self, fd: int) -> None:
        self._poll.unregister(fd)
        del self._connections[fd]

    def _run(self) -> None:
        while True:
            for fd, events in self._poll.poll(-1, 64):
                if connection := self._connections.get(fd):
                    connection.ready(events)


if hasattr(os, "register_at_fork"):  # A remote client may run on Windows.
    os.register_at_fork(after_in_child=_Reader.forget)
