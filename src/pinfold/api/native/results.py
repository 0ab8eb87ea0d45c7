"""A command's whole result: gathered within its tenant's room, and sent as JSON piece by piece."""

from __future__ import annotations

import base64
import codecs
import json
from collections.abc import AsyncGenerator, Iterator
from json.encoder import encode_basestring_ascii

from fastapi import Response

from pinfold.api.streaming import Streamed
from pinfold.client.processes import MAX_OUTPUT, SharedLimit
from pinfold.service.tenants.fairness import STEP, meter, pace_output
from pinfold.spec.values import Result

_Decoder = codecs.getincrementaldecoder("utf-8")
_TRIPLES = 3 * STEP  # Base64 can be joined only at multiples of three bytes.


class _TenantsRoom(SharedLimit):
    async def take(self, size: int) -> bool:
        await pace_output(size)
        return meter.get().hold(size)


def output_limit() -> int:
    """The `max_output` for a command of the present request."""
    meter.get().share.require_room()
    return _TenantsRoom(MAX_OUTPUT)


def _field(name: str, data: bytes) -> Iterator[bytes]:
    """The text, and if that is not UTF-8 the bytes too."""
    lenient, strict, exact = _Decoder("replace"), _Decoder(), True
    yield f', "{name}": "'.encode()
    for at in range(0, len(data), STEP):
        piece, last = data[at : at + STEP], at + STEP >= len(data)
        try:
            if exact:
                strict.decode(piece, last)
        except UnicodeError:
            exact = False
        yield encode_basestring_ascii(lenient.decode(piece, last))[1:-1].encode()
    if not exact:
        yield f'", "{name}Base64": "'.encode()
        for at in range(0, len(data), _TRIPLES):
            yield base64.b64encode(data[at : at + _TRIPLES])
    yield b'"'


def _pieces(result: Result) -> Iterator[bytes]:
    head = {"exitCode": result.exit_code, "cause": result.cause, "signal": result.signal}
    more = {"truncated": result.truncated, "duration": result.duration}
    yield json.dumps(head | more).encode().removesuffix(b"}")
    yield from _field("stdout", result.stdout_bytes)
    yield from _field("stderr", result.stderr_bytes)
    yield b"}"


def reply(result: Result) -> Response:
    if len(result.stdout_bytes) + len(result.stderr_bytes) <= STEP:
        return Response(b"".join(_pieces(result)), media_type="application/json")

    async def pieces() -> AsyncGenerator[bytes, None]:
        for piece in _pieces(result):
            yield piece

    return Streamed(pieces(), media_type="application/json")
