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
from typing import Any

from pinfold.backends.channel import MAX_ID, Carrier, R, Stream, violation
from pinfold.concurrency.waiting import drive
from pinfold.protocol import frames, ops
from pinfold.protocol.clock import Clock
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, afresh

FORKED = "this sandbox belongs to the process that this one was forked from"
_MAX_STALE_FRAMES = 1_000_000
_MAX_IN_PARTS = 2 * frames.MAX_MESSAGE
_MAX_STREAMS = 65_536
_FRAMES_AT_A_TIME = 8
_CLOCK_PATIENCE = 5  # For execd to stop its clock. One that is stuck must not prevent a snapshot.
# Of what execd has not yet read: past the first, data waits; past the second, requests are refused.
_CONGESTED, _MAX_BACKLOG = 4 << 20, 128 << 20
_UNREAD_OPS = (ops.RESET, ops.END, ops.SIGNAL, ops.RESIZE, ops.DISK, ops.STOP_ALL, ops.CONTINUE_ALL)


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
        self._silent = False
        self._reader = _Reader.shared()
        # Re-entrant, because a finalizer or a signal handler may send at any point.
        self.lock = threading.RLock()
        self.streams: dict[int, Stream[Any]] = {}
        self.failure: PinfoldError | None = None
        self.clock = Clock()
        self._on_close: list[Callable[[], object]] = []
        with self.lock:
            self._reader.add(sock.fileno(), self)
            if taken_over:
                self.open(ops.RESET({}))

    def fileno(self) -> int:
        return self._socket.fileno()

    def new_action(self) -> int:
        return next(self._actions)

    def open(
        self,
        request: ops.Request[R],
        action: int = 0,
        fds: Sequence[int] = (),
        new_stream: Callable[[Carrier, int, type[R]], Stream[R]] = Stream,
    ) -> Stream[R]:
        if self._reader is not _Reader.current:
            raise StateError(FORKED)
        op = request.op
        action = action or (self.new_action() if op.action else 0)
        body = frames.request_body(op.name, action, request.fields)
        if len(body) > frames.MAX_MESSAGE:
            message = f"the request is over the {frames.MAX_MESSAGE} byte limit"
            raise InvalidError(message, "too_large")
        stream, sent = None, list[int]()
        try:
            with self.lock:
                if self.failure:
                    raise afresh(self.failure)
                if self._backlog > _MAX_BACKLOG or len(self.streams) >= _MAX_STREAMS:
                    message = "the sandbox has too many requests that it has not answered"
                    raise StateError(message, "too_many_requests")
                number = next(self._numbers)
                stream = self.streams[number] = new_stream(self, number, op.reply)
                stream.unread = op in _UNREAD_OPS
                *parts, last = frames.in_parts(frames.REQUEST, number, body)
                for part in parts:
                    self.send([part])
                self.send([last], fds, sent)
        except BaseException:  # A signal handler's can come even as the lock is released.
            if stream:
                stream.cancel()
                if not sent:  # No answer will come to free its slot.
                    with self.lock:
                        self.streams.pop(number, None)
            raise
        return stream

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """No timeout runs meanwhile, here or in the sandbox. Freeze it only within this."""
        try:
            self.clock.stop()
            with self.open(ops.STOP_CLOCK({})) as told:
                drive(told.bell.until(lambda: told.has_item() or told.ended, _CLOCK_PATIENCE))
                yield
        finally:
            self.clock.start()

    @contextmanager
    def silent(self) -> Iterator[None]:
        """What is sent meanwhile waits here. A kernel that is being saved must hear nothing."""
        try:
            with self.lock:
                self._silent = True
                if not self.failure:
                    self._flush()
            yield
        finally:
            with self.lock:
                self._silent = False
                if not self.failure:
                    self._flush()

    def send(
        self,
        pieces: list[bytes | memoryview],
        fds: Sequence[int] = (),
        sent: list[int] | None = None,
    ) -> None:
        """Never blocks. Even if this raises, `sent` has grown exactly if the frame will arrive."""
        sent = [] if sent is None else sent
        with self.lock:
            if self.failure or self._reader is not _Reader.current:
                return
            if self._outbox or not self._try_send(pieces, fds, sent):
                size, copies = len(frame := b"".join(pieces)), [*map(os.dup, fds)]
                sent += [size]  # Python runs no signal handler until the next call has returned.
                self._backlog += size + frames.OVERHEAD
                self._outbox.append((frame, copies))
                self._reader.want_room(self._socket.fileno(), not self._silent)
                if self._backlog > 2 * _MAX_BACKLOG:  # Of credit, for output that never ends.
                    self.close(violation("it does not read what it is sent"))

    def congested(self) -> bool:
        return self._backlog > _CONGESTED

    def _flush(self) -> None:
        was_congested = self.congested()
        while self._outbox and self._try_send([self._outbox[0][0]], self._outbox[0][1], []):
            self._drop_first()
        self._reader.want_room(self._socket.fileno(), bool(self._outbox) and not self._silent)
        if was_congested and not self.congested():
            for stream in list(self.streams.values()):
                stream.bell.ring()

    def _drop_first(self) -> None:
        frame, fds = self._outbox.popleft()
        self._backlog -= len(frame) + frames.OVERHEAD
        for fd in fds:
            os.close(fd)

    def _try_send(
        self, pieces: Sequence[bytes | memoryview], fds: Sequence[int], sent: list[int]
    ) -> bool:
        if self._silent:
            return False
        packed = b"".join([fd.to_bytes(4, "little") for fd in fds])
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)] if fds else []
        try:  # In one built-in call, so that no signal handler can come between the two steps.
            sent.extend(map(self._socket.sendmsg, [pieces], [rights], [_socket.MSG_NOSIGNAL]))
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
            while self._outbox:
                self._drop_first()
            while self.streams:
                self.streams.popitem()[1].fail(reason)
            while self._on_close:
                self._on_close.pop()()

    def on_close(self, call: Callable[[], object]) -> None:
        """`call` must not block. It is called at once if this is closed already."""
        with self.lock:
            if self.failure:
                call()
            else:
                self._on_close.append(call)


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
