"""OpenSandbox's event stream: a line of JSON and a blank line for each, with no `data:`."""

from __future__ import annotations

import codecs
import json
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing
from json.encoder import encode_basestring_ascii

from pinfold.api.streaming import Streamed
from pinfold.service.tenants.fairness import ITEM, STEP, meter
from pinfold.spec.errors import PinfoldError

MAX_LINE = 16 << 20


def now() -> int:
    return time.time_ns() // 1_000_000


def event(type: str, **fields: object) -> bytes:
    # ASCII, as some clients also break lines at U+2028.
    return json.dumps({"type": type, **fields, "timestamp": now()}).encode() + b"\n\n"


def error_event(name: str, value: str, *traceback: str) -> bytes:
    return event("error", error={"ename": name, "evalue": value, "traceback": traceback})


class EventStream(Streamed):
    """A failure after the reply has begun becomes its last event."""

    media_type = "text/event-stream"
    heartbeat = 3

    def __init__(
        self,
        events: AsyncGenerator[bytes, None],
        on_leave: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._reporting(events), headers=headers, on_leave=on_leave)
        self._between_events = True

    async def _reporting(self, events: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(events):
                async for piece in events:
                    # A piece may wait to be sent, and a ping must not overtake it.
                    self._between_events = False
                    yield piece
                    self._between_events = piece.endswith(b"\n\n")
        except PinfoldError as error:
            yield error_event(error.code.upper(), str(error))

    def beat(self) -> bytes:
        return event("ping", text="pong") if self._between_events else b""


def _steps(data: bytes) -> Iterator[bytes]:
    """Slices that are quick to encode. A line break becomes an event of fifty times its size."""
    weight = len(data) + 32 * (data.count(b"\n") + data.count(b"\r"))
    if weight <= 2 * STEP:
        yield data
    else:
        yield from _steps(data[: len(data) // 2])
        yield from _steps(data[len(data) // 2 :])


class ExactText:
    """Turns one of a command's streams into events whose texts, joined, are what it wrote."""

    def __init__(self, stream: str) -> None:
        self._before = f'{{"type":"{stream}","text":'
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def events(self, data: bytes) -> Iterator[bytes]:
        """In pieces, none of them empty. Empty `data` is the stream's end."""
        for step in _steps(data):
            yield from self._pieces(self._decoder.decode(step, not data), not data)

    def _pieces(self, text: str, last: bool) -> Iterator[bytes]:
        if text:
            yield self._encode([text])

    def _encode(self, texts: list[str]) -> bytes:
        before, after = self._before, _after()
        between = after + before
        return (before + between.join(map(encode_basestring_ascii, texts)) + after).encode()


def _after() -> str:
    return f',"timestamp":{now()}}}\n\n'


class LineText(ExactText):
    """An event for each line, without its LF, CRLF or CR. A blank line is "\\n"."""

    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self._begun: list[str] = []
        self._length = 0
        self._after_cr = False

    def _pieces(self, text: str, last: bool) -> Iterator[bytes]:
        if text:
            fresh = text.removeprefix("\n") if self._after_cr else text
            text, self._after_cr = fresh, text.endswith("\r")
        *lines, rest = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        if lines and self._begun:
            yield from self._end_line(lines.pop(0))
        if lines:
            yield self._encode([line or "\n" for line in lines])
        if last or self._length + len(rest) > MAX_LINE or not meter.get().hold(len(rest)):
            yield from self._end_line(rest)
        elif rest:
            if self._begun and len(self._begun[-1]) < ITEM:  # It may come a byte at a time.
                self._begun[-1] += rest
            else:
                self._begun.append(rest)
            self._length += len(rest)

    def _end_line(self, end: str) -> Iterator[bytes]:
        parts, length, self._begun, self._length = [*self._begun, end], self._length, [], 0
        if length > STEP:
            yield f'{self._before}"'.encode()
            yield from (encode_basestring_ascii(part)[1:-1].encode() for part in parts if part)
            yield f'"{_after()}'.encode()
        elif length or end:
            yield self._encode(["".join(parts)])
        meter.get().release(length)
