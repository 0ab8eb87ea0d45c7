"""A request's bytes in both directions: bounded, and paced within its tenant's share."""

from __future__ import annotations

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from pinfold.api.errors import HttpError
from pinfold.api.parsing import MAX_VALUES, ValueCounter
from pinfold.protocol.frames import WINDOW
from pinfold.service.tenants.fairness import MAX_UNCOUNTED, Meter

MAX_BODY = 4 << 20
MAX_STALL = 1  # Seconds for which a reply may go unread, if its tenant has no room for it.

_FLOW = "pinfold.flow"
_PIECE = 256 * 1024
_READ_SECONDS = 0.001  # About what a piece costs to receive, outside any step.


def allow_body(scope: Scope, size: int | None, *, json: bool = False) -> None:
    """Change the bound for one request, before its body is read. None is no bound.

    Unless it is `json`, its values are not counted, so read any JSON in it with `parsing.parse`.
    """
    flow: Flow = scope[_FLOW]
    flow.most, flow.json = size, json


class Flow:
    def __init__(self, scope: Scope, receive: Receive, send: Send, meter: Meter) -> None:
        scope[_FLOW] = self
        self.most: int | None = MAX_BODY
        self.json = True
        self._receive, self._send, self._meter = receive, send, meter
        self._values = ValueCounter()
        self._received = self._sent = 0

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "websocket.receive":
            await self._meter.pace(len(message.get("bytes") or message.get("text") or ""))
        elif message["type"] == "http.request":
            try:
                await self._take(message)
            except HttpError:
                await self._discard(message)
                raise
        return message

    async def _take(self, message: Message) -> None:
        body = message.get("body", b"")
        self._received += len(body)
        if self.most is not None and self._received > self.most:
            raise HttpError(413, "too_large", f"the body is over {self.most} bytes")
        if self.json and (message.get("more_body") or self._received > MAX_VALUES):
            await self._values.feed_in_steps(body)
        # After the last piece comes the parsing of them all.
        await self._meter.pace(len(body) if message.get("more_body") else self._received)

    async def _discard(self, message: Message) -> None:
        """Read on in a refused body. Once it has been answered, uvicorn does, at full speed."""
        while message.get("more_body") and self._received <= 2 * (self.most or 0):
            await self._meter.share.turn(_READ_SECONDS)
            message = await self._receive()
            self._received += len(message.get("body", b""))

    async def send(self, message: Message) -> None:
        size = len(message.get("body") or message.get("bytes") or message.get("text") or "")
        self._sent += size
        if self._sent <= MAX_UNCOUNTED:
            return await self._send(message)
        share = self._meter.share
        with share.holding(WINDOW + max(0, size - self._meter.held)):
            if message["type"] != "http.response.body":
                await self._send(message)
                return await self._meter.pace(size)
            # In pieces, or the transport would take all of it at once, out of our sight.
            body = message.get("body", b"")
            for at in range(0, size or 1, _PIECE):
                more = at + _PIECE < size or message.get("more_body", False)
                piece = bytes(body[at : at + _PIECE])
                await self._deliver({**message, "body": piece, "more_body": more})
                if more:
                    await self._meter.pace(len(piece))
        return None

    async def _deliver(self, message: Message) -> None:
        if self._meter.share.has_room():
            return await self._send(message)
        try:
            async with asyncio.timeout(MAX_STALL):
                return await self._send(message)
        except TimeoutError:
            raise ClientDisconnect from None
