"""Replies that are sent as they are made, and that stop when the client leaves."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from pinfold.client.files import AsyncFiles
from pinfold.service.tenants.fairness import meter

# What a sandbox wrote is never a page of the API's origin.
INERT = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox"}


class Last(bytes):
    """A reply's last piece. It goes out with the reply's end, which spares a write."""


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Streamed(Response):
    """`on_leave` is awaited if the client goes before the end, and not if the server stops."""

    heartbeat: float | None = None
    pulse = b""

    def __init__(
        self,
        pieces: AsyncGenerator[bytes, None],
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
        media_type: str | None = None,
        on_leave: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._pieces, self._on_leave = pieces, on_leave
        self.status_code = status_code
        self.media_type = media_type or self.media_type
        self.background = None
        self.init_headers({**INERT, **(headers or {})})

    def beat(self) -> bytes:
        return self.pulse

    async def _pump(self, send: Send) -> None:
        last = b""
        async with aclosing(self._pieces):
            async for piece in self._pieces:
                if isinstance(piece, Last):
                    last = bytes(piece)
                    break
                if piece:
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body", "body": last})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **start})
        pump, gone = asyncio.create_task(self._pump(send)), asyncio.create_task(_departure(receive))
        try:
            while True:
                done, _ = await asyncio.wait(
                    (pump, gone), timeout=self.heartbeat, return_when=asyncio.FIRST_COMPLETED
                )
                if done or pump.done():
                    break
                await send({"type": "http.response.body", "body": self.beat(), "more_body": True})
            if pump.done():
                return pump.result()
        except ClientDisconnect:
            pass  # It was cut off for not reading.
        finally:
            gone.cancel()
            pump.cancel()
        await asyncio.wait([pump])
        return await self._on_leave() if self._on_leave else None


async def json_array(
    rows: AsyncIterable[bytes] | Iterable[bytes],
    before: bytes = b"",
    after: bytes = b"",
    headers: Mapping[str, str] | None = None,
) -> Response:
    """A long array, of rows that are encoded as they are asked for. A failure is still an error."""
    whole, used, comma = bytearray(before + b"["), meter.get(), b""

    async def add(row: bytes) -> None:
        nonlocal comma
        used.require(len(row) + 1)
        whole.extend(comma + row)
        comma = b","
        await used.pace(len(row))

    if isinstance(rows, Iterable):
        for row in rows:
            await add(row)
    else:
        async for row in rows:
            await add(row)
    whole += b"]" + after
    return Response(memoryview(whole), 200, {**INERT, **(headers or {})}, "application/json")


async def primed(pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    """Take the first piece now, while a failure can still be an error reply."""
    first = await anext(pieces, b"")

    async def whole() -> AsyncGenerator[bytes, None]:
        async with aclosing(pieces):
            yield first
            async for piece in pieces:
                yield piece

    return whole()


def _span(header: str, size: int) -> tuple[int, int] | None:
    """The start and the end of the first range. None if the file has no such bytes."""
    found = re.fullmatch(r"(?i)bytes=\s*([0-9]{0,19})-([0-9]{0,19})\s*(,.*)?", header.strip())
    if not found or not (found[1] or found[2]):
        return None
    start = int(found[1]) if found[1] else max(0, size - int(found[2]))
    end = min(size, int(found[2]) + 1) if found[1] and found[2] else size
    return (start, end) if start < end else None


async def download_range(
    files: AsyncFiles, path: str, wanted: str | None, headers: dict[str, str]
) -> Response:
    """`wanted` is the header Range. The kernel's own files misstate their sizes."""
    size, headers = (await files.stat(path)).size, headers | {"Accept-Ranges": "bytes"}
    if (span := _span(wanted, size) if wanted else (0, size)) is None:
        problem = {"code": "RANGE_NOT_SATISFIABLE", "message": f"the file has {size} bytes"}
        return JSONResponse(problem, 416, {"Content-Range": f"bytes */{size}"})
    start, end = span
    if wanted:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
    if end and not path.startswith("/sys/"):
        headers["Content-Length"] = str(end - start)
    pieces = await primed(files.stream(path, offset=start, length=end - start or None))
    return Streamed(pieces, 206 if wanted else 200, headers, "application/octet-stream")
