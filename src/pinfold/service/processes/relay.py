"""A remote library's requests, passed on to execd. One message is one frame of execd's protocol.

Neither end is trusted, so each has its own stream and credit, and nothing is held here beyond one
window. Unlike execd's own, a request or a result always comes in one frame.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from pinfold.backends.channel import Stream
from pinfold.client.sandbox import AsyncSandbox, handle_of
from pinfold.protocol import frames, ops
from pinfold.service.tenants.fairness import meter
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, printable

MAX_STREAMS = 256
MAX_VALUES = 65_536
_STREAMING = (ops.EXEC, ops.ATTACH, ops.READ, ops.LIST, ops.WATCH)

Send = Callable[[bytes], Awaitable[None]]


class _Request:
    def __init__(self, number: int, send: Send, stream: Stream[Any]) -> None:
        self._number, self._send, self.stream = number, send, stream
        self._input: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._waiting = 0
        self._credit = frames.WINDOW
        self._credited = asyncio.Event()
        self._feeder: asyncio.Task[None] | None = None

    def receive(self, kind: int, body: bytes) -> None:
        if kind == frames.CREDIT:
            self._credit += int.from_bytes(body[:8])
            self._credited.set()
        elif kind == frames.CANCEL:
            self.stream.cancel()
            self.receive(frames.CREDIT, (1 << 30).to_bytes(8))  # What is left is one window.
        elif kind in (frames.DATA, frames.END) and self._waiting <= frames.WINDOW:
            self._waiting += len(body) + frames.OVERHEAD
            self._input.put_nowait(body if kind == frames.DATA else None)
            self._feeder = self._feeder or asyncio.create_task(self._feed())
        elif kind == frames.END:
            self._input.put_nowait(None)
        else:
            raise frames.MalformedError("a frame is of an unknown kind, or has no credit")

    async def _feed(self) -> None:
        while (data := await self._input.get()) is not None:
            await self.stream.write(data)
            self._waiting -= (cost := len(data) + frames.OVERHEAD)
            await self._reply(frames.CREDIT, cost.to_bytes(8))
        self.stream.end_input()

    async def _reply(self, kind: int, body: bytes) -> None:
        await self._send(frames.header(kind, self._number) + body)

    async def answer(self) -> object:
        try:
            while (item := await self.stream.next()) is not None:
                while self._credit <= 0:
                    self._credited.clear()
                    with meter.get().share.holding(frames.WINDOW):
                        await self._credited.wait()
                body = item if isinstance(item, bytes) else frames.encode(item)
                self._credit -= len(body) + frames.OVERHEAD
                await self._reply(frames.DATA if body is item else frames.EVENT, body)
            return await self.stream.result()
        finally:
            self.stream.cancel()
            if self._feeder:
                self._feeder.cancel()


class Relay:
    """One client's connection. `send` must not raise."""

    def __init__(self, box: Callable[[], AsyncSandbox], send: Send) -> None:
        self._box, self._send = box, send
        self._requests: dict[int, _Request] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def receive(self, frame: bytes) -> None:
        """Raises MalformedError for a frame that breaks the protocol."""
        kind, number, body = frames.split(frame)
        if kind == frames.REQUEST and number not in self._requests:
            try:
                if frames.split_request(body)[0] == ops.TIME_FROZEN.name:
                    await self._say_time_frozen(number)
                else:
                    self._open(number, body)
            except PinfoldError as error:
                await self._refuse(number, error)
        elif request := self._requests.get(number):  # Else it has just ended.
            request.receive(kind, body)

    async def _say_time_frozen(self, number: int) -> None:
        meter.get().share.count_request()
        seconds = await handle_of(self._box()).channel().time_frozen()()
        frozen: ops.Duration = {"nanoseconds": int(seconds * 1e9)}
        await self._send(frames.header(frames.RESULT, number) + frames.encode(frozen))

    def _open(self, number: int, body: bytes) -> None:
        name, action, encoded = frames.split_request(body)
        if (op := ops.BY_NAME.get(name)) is None or op.private:
            raise InvalidError(f"this server has no request '{printable(name)}'", "unknown_op")
        if len(self._requests) >= MAX_STREAMS:
            message = f"a connection has at most {MAX_STREAMS} requests open"
            raise StateError(message, "too_many_requests")
        share = meter.get().share
        share.count_request()
        if op in _STREAMING:
            share.require_room()
        try:
            channel, fields = handle_of(self._box()).channel(), frames.decode(encoded, MAX_VALUES)
        except frames.MalformedError as error:
            if "too many values" not in str(error):
                raise
            raise InvalidError(f"the request has over {MAX_VALUES} values", "too_large") from None
        if isinstance(size := fields.get("terminal"), dict):  # The rest is for a local terminal.
            fields["terminal"] = {side: size.get(side) for side in ("cols", "rows")}
        stream = channel.open(op(fields), action)
        self._requests[number] = _Request(number, self._send, stream)
        task = asyncio.create_task(self._answer(number))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, number: int) -> None:
        try:
            result = await self._requests[number].answer()
            await self._send(frames.header(frames.RESULT, number) + frames.encode(result))
        except PinfoldError as error:
            await self._refuse(number, error)
        finally:
            del self._requests[number]

    async def _refuse(self, number: int, error: PinfoldError) -> None:
        fields = {"class": type(error).__name__, "code": error.code, "message": str(error)}
        await self._send(frames.header(frames.ERROR, number) + frames.encode(fields))

    def close(self) -> None:
        """Commands run on, and can be attached to again."""
        for request in self._requests.values():
            request.stream.cancel()
        for task in self._tasks:
            task.cancel()
