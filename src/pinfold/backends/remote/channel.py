"""execd's frames over a WebSocket, so that the library's commands and files work unchanged."""

from __future__ import annotations

import itertools
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection

from pinfold.backends.channel import R, Stream, expect, violation
from pinfold.backends.remote.transport import Transport
from pinfold.protocol import frames, ops
from pinfold.spec import errors
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, afresh, printable

_ERRORS = {kind.__name__: kind for kind in PinfoldError.__subclasses__()}


def _error(body: bytes) -> PinfoldError:
    fields = frames.decode(body)
    kind = _ERRORS.get(str(fields.get("class")), errors.PinfoldError)
    lines = expect(ops.Failure, fields)["message"].split("\n")
    return kind("\n".join(map(printable, lines)), printable(fields["code"]))


class _Link:
    """It connects on a thread of its own, so that no call here ever blocks."""

    def __init__(self, transport: Transport, path: str) -> None:
        self._transport, self._path = transport, path
        # Far from the server's own ids, and from those of any other client.
        self.actions = itertools.count(3 << 62 | int.from_bytes(os.urandom(8)) >> 3)
        self._numbers = itertools.count(1)
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.lock = threading.RLock()
        self.streams: dict[int, Stream[Any]] = {}
        self.failure: PinfoldError | None = None
        self.process = os.getpid()
        threading.Thread(target=self._write, name="pinfold-link", daemon=True).start()

    def open(self, request: ops.Request[R], action: int) -> Stream[R]:
        op = request.op
        action = action or (next(self.actions) if op.action else 0)
        body = frames.request_body(op.name, action, request.fields)
        if len(body) > (limit := frames.MAX_MESSAGE - frames.HEADER):
            raise InvalidError(f"the request is over the {limit} byte limit", "too_large")
        stream = None
        try:
            with self.lock:
                if self.failure:
                    raise afresh(self.failure)
                number = next(self._numbers)
                frame = frames.header(frames.REQUEST, number) + body
                stream = self.streams[number] = Stream(self, number, op.reply)
                self._outbox.put(frame)  # No signal handler runs between these two.
        except BaseException:  # From a signal handler.
            if stream:
                stream.cancel()
            raise
        return stream

    def send(self, pieces: Sequence[bytes | memoryview]) -> None:
        if not self.failure:
            self._outbox.put(b"".join(pieces))

    def congested(self) -> bool:
        return False  # The server gives credit only for what execd has taken.

    def count_parts(self, size: int) -> None:
        if size:
            raise violation("a result came in parts")

    def _write(self) -> None:
        try:
            with self._transport.websocket(self._path, frames.SUBPROTOCOL) as socket:
                reader = threading.Thread(target=self._read, args=(socket,), daemon=True)
                reader.start()
                while (frame := self._outbox.get()) is not None:
                    socket.send(frame)
        except PinfoldError as error:
            self.close(error)
        except (OSError, WebSocketException) as error:
            self.close(self._transport.unreachable(error))

    def _read(self, socket: ClientConnection) -> None:
        try:
            while True:
                kind, number, body = frames.split(socket.recv(decode=False))
                with self.lock:
                    if number not in self.streams:
                        raise violation("a frame that nobody asked for")
                    if kind == frames.ERROR:
                        self.streams[number].fail(_error(body))
                        del self.streams[number]
                    else:
                        self.streams[number].receive(kind, body)
        except PinfoldError as error:
            self.close(error)
        except (OSError, WebSocketException, frames.MalformedError) as error:
            self.close(self._transport.unreachable(error))

    def close(self, reason: PinfoldError) -> None:
        with self.lock:
            self.failure = self.failure or reason
            self._outbox.put(None)
            while self.streams:
                self.streams.popitem()[1].fail(self.failure)


class RemoteChannel:
    """A link that fails takes its open requests with it. The next request makes a new one."""

    def __init__(self, transport: Transport, path: str) -> None:
        self._transport, self._path = transport, path
        self._link: _Link | None = None
        self._lock = threading.RLock()
        self.failure: PinfoldError | None = None

    def __del__(self) -> None:
        self.close(StateError("the sandbox is closed"))

    def _linked(self) -> _Link:
        with self._lock:
            if self.failure:
                raise afresh(self.failure)
            if not self._link or self._link.failure or self._link.process != os.getpid():
                self._link = _Link(self._transport, self._path)
            return self._link

    def new_action(self) -> int:
        return next(self._linked().actions)

    def open(self, request: ops.Request[R], action: int = 0) -> Stream[R]:
        return self._linked().open(request, action)

    tell = open

    def time_frozen(self) -> Callable[[], Awaitable[float]]:
        stream = self.open(ops.TIME_FROZEN({}))

        async def read() -> float:
            with suppress(PinfoldError):  # An older server does not say.
                if await stream.bell.until(lambda: stream.ended, 1):
                    return (await stream.result())["nanoseconds"] / 1e9
            return float("nan")

        return read

    def was_paused_since(self, moment: float) -> bool:
        """Another client may have paused it, so silence never shows that it is stuck."""
        return True

    def close(self, reason: PinfoldError) -> None:
        with self._lock:
            self.failure = reason
            if self._link and self._link.process == os.getpid():
                self._link.close(reason)
