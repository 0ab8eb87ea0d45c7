"""The Connect protocol, in JSON.

A plain call is one message each way. In a stream each message has a flag byte and four bytes of
length before it, and the last one from the server has the flag 2 and any error.
"""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pinfold.api.e2b import wire
from pinfold.api.errors import HttpError
from pinfold.api.flow import MAX_BODY, allow_body
from pinfold.api.parsing import parse
from pinfold.api.streaming import Last, Streamed
from pinfold.spec.errors import InvalidError

M = TypeVar("M", bound=BaseModel)
Message = dict[str, Any]
Messages = AsyncGenerator[Message, None]

MAX_MESSAGE = 32 << 20
_STREAM = "application/connect+json"
_END = 2
_BEAT = 30
_STATUS = {
    "invalid_argument": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "already_exists": 409,
    "failed_precondition": 400,
    "resource_exhausted": 429,
    "internal": 500,
    "unavailable": 503,
}
_BY_STATUS = {
    **{status: code for code, status in reversed(_STATUS.items())},
    409: "failed_precondition",
    413: "invalid_argument",
    502: "unavailable",
    507: "failed_precondition",
}
_BY_CODE = {"ALREADY_EXISTS": "already_exists", "PROCESS_ENDED": "not_found"}


class OverdueError(Exception):
    """A stream has outlasted its `deadline`."""


def _problem(error: Exception, request: Request) -> dict[str, str]:
    if isinstance(error, OverdueError):
        return {"code": "deadline_exceeded", "message": "the call's time is up"}
    status, code, message = wire.inside(error, wire.managed_of(request))
    return {"code": _BY_CODE.get(code) or _BY_STATUS.get(status, "internal"), "message": message}


def _require_json(request: Request, kind: str) -> None:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != kind:
        raise HttpError(415, "unsupported", f"this call takes {kind}, and no protobuf")
    for name in ("content-encoding", "connect-content-encoding"):
        if request.headers.get(name, "identity") != "identity":
            raise HttpError(415, "unsupported", "this call takes no compression")


def deadline(request: Request) -> float | None:
    """The seconds that the client gives the call."""
    text = request.headers.get("connect-timeout-ms", "0")
    if not re.fullmatch(r"[0-9]{1,10}", text):
        raise InvalidError("Connect-Timeout-Ms must be a number of up to ten digits")
    return int(text) / 1000 or None


def _frame(message: Message, flag: int = 0) -> bytes:
    data = wire.encode(message)
    return bytes([flag]) + len(data).to_bytes(4) + data


async def received(request: Request, model: type[M]) -> AsyncIterator[M]:
    held = bytearray()
    async for piece in request.stream():
        held += piece
        while len(held) >= 5:
            end = 5 + int.from_bytes(held[1:5])
            if held[0] or end - 5 > MAX_MESSAGE:
                raise InvalidError("a message must be uncompressed, and of at most 32 MiB")
            if len(held) < end:
                break
            yield await parse(model, held[5:end])
            del held[:end]
    if held:
        raise InvalidError("the stream ends in the middle of a message")


def plain(
    path: str, model: type[M], call: Callable[[Request, M], Awaitable[Message | Response]]
) -> Route:
    async def answer(request: Request) -> Response:
        _require_json(request, "application/json")
        allow_body(request.scope, MAX_MESSAGE, json=True)
        try:
            reply = await call(request, model.model_validate_json(await request.body()))
            return reply if isinstance(reply, Response) else wire.reply(reply)
        except Exception as error:
            problem = _problem(error, request)
            return wire.reply(problem, _STATUS[problem["code"]])

    return Route(path, answer, methods=["POST"])


def _whole(*frames: bytes) -> Response:
    return Response(b"".join(frames), media_type=_STREAM)


def inward(path: str, call: Callable[[Request], Awaitable[Message]]) -> Route:
    """The client streams, and `call` reads that with `received`."""

    async def answer(request: Request) -> Response:
        _require_json(request, _STREAM)
        allow_body(request.scope, None)
        try:
            return _whole(_frame(await call(request)), _frame({}, _END))
        except Exception as error:
            return _whole(_frame({"error": _problem(error, request)}, _END))

    return Route(path, answer, methods=["POST"])


class _Stream(Streamed):
    media_type = _STREAM
    heartbeat = _BEAT

    def __init__(self, request: Request, messages: Messages, keepalive: Message) -> None:
        self._keepalive, self._begun = _frame(keepalive), False
        super().__init__(self._frames(request, messages))

    def beat(self) -> bytes:
        return self._keepalive if self._begun else b""  # Clients insist on the first message.

    async def _frames(self, request: Request, messages: Messages) -> AsyncGenerator[bytes, None]:
        ending = {}
        try:
            async with aclosing(messages):
                async for message in messages:
                    yield _frame(message)
                    self._begun = True
        except Exception as error:
            ending = {"error": _problem(error, request)}
        self._begun = False
        yield Last(_frame(ending, _END))


def outward(
    path: str, model: type[M], call: Callable[[Request, M], Messages], keepalive: Message
) -> Route:
    """The server streams."""

    async def answer(request: Request) -> Response:
        _require_json(request, _STREAM)
        allow_body(request.scope, MAX_BODY)
        try:
            asked = [message async for message in received(request, model)]
            if len(asked) != 1:
                raise InvalidError("this call takes one message")
        except Exception as error:
            return _whole(_frame({"error": _problem(error, request)}, _END))
        return _Stream(request, call(request, asked[0]), keepalive)

    return Route(path, answer, methods=["POST"])
