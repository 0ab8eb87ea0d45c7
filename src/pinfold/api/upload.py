"""A multipart body, read part by part as it arrives."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator
from typing import Literal

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect, Request

from pinfold.service.tenants.fairness import STEP, pace
from pinfold.spec.errors import InvalidError

_MAX_HEAD = 64 * 1024
_SLOW_STEP = 2048


class Parts:
    def __init__(self, request: Request) -> None:
        kind, options = parse_options_header(request.headers.get("content-type"))
        boundary = options.get(b"boundary", b"")
        if kind.lower() != b"multipart/form-data" or not 0 < len(boundary) <= 200:
            raise InvalidError("the body must be multipart/form-data, with a boundary")
        self._body = request.stream()
        self._boundary, self._unparsed, self._in_content = boundary, b"", False
        self._found: deque[tuple[Literal["name", "data", "end", "last"], bytes]] = deque()
        self._head = bytearray()
        self._filenames: deque[bytes] = deque()
        self.filename = b""  # That of the present part.
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._add_to_head,
                "on_header_value": self._add_to_head,
                "on_header_end": lambda: self._head.extend(b"\n"),
                "on_headers_finished": self._name_part,
                "on_part_data": lambda data, at, end: self._found.append(("data", data[at:end])),
                "on_part_end": self._end_part,
                "on_end": lambda: self._found.append(("last", b"")),
            },
        )

    def _add_to_head(self, data: bytes, at: int, end: int) -> None:
        self._head += data[at:end]
        if len(self._head) > _MAX_HEAD:
            raise InvalidError("a part's headers are over 64 KiB")

    def _end_part(self) -> None:
        self._in_content = False
        self._found.append(("end", b""))

    def _name_part(self) -> None:
        self._in_content = True
        options: dict[bytes, bytes] = {}
        for line in bytes(self._head).split(b"\n"):
            if line.lower().startswith(b"content-disposition"):  # Its value follows at once.
                options = parse_options_header(line[19:])[1]
        self._head.clear()
        self._found.append(("name", options.get(b"name", b"")))
        self._filenames.append(options.get(b"filename", b""))

    async def _parse_more(self) -> None:
        """Content passes quickly, but boundaries and headers are parsed a byte at a time."""
        piece, self._unparsed = self._unparsed or await anext(self._body), b""
        clear = piece.find(self._boundary) if self._in_content else 0
        if clear >= 0:
            piece, self._unparsed = piece[: clear + _SLOW_STEP], piece[clear + _SLOW_STEP :]
            await pace(STEP)
        self._parser.write(piece)

    async def _next(self) -> tuple[str, bytes]:
        try:
            while not self._found:
                await self._parse_more()
        except (StopAsyncIteration, ClientDisconnect):
            raise InvalidError("the multipart body ends before its last boundary") from None
        except FormParserError:
            raise InvalidError("the multipart body is malformed") from None
        return self._found.popleft()

    async def next_name(self) -> bytes | None:
        """Move to the next part. None after the last."""
        while (found := await self._next())[0] not in ("name", "last"):
            pass
        if found[0] == "last":
            return None
        self.filename = self._filenames.popleft()
        return found[1]

    async def content(self) -> AsyncIterator[bytes]:
        """It raises if the part is cut short, so half a file is never taken for a whole one."""
        while (found := await self._next())[0] == "data":
            yield found[1]

    async def read(self, limit: int) -> bytes:
        whole = bytearray()
        async for piece in self.content():
            whole += piece
            if len(whole) > limit:
                raise InvalidError(f"a part is over its limit of {limit} bytes")
        return bytes(whole)
