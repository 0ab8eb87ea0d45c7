"""Frames. One packet is one frame: a kind, a stream number, and a body.

A stream is one request and all that follows from it, and ends with exactly one RESULT or ERROR.
DATA and EVENT frames spend the stream's credit in their direction. A sender with any credit left
may send one more frame, and the receiver gives credit back as it consumes them.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Fields = dict[str, Any]

MAX_FRAME = 128 * 1024
MAX_DATA = 124 * 1024
MAX_MESSAGE = 16 * 1024 * 1024  # In PART frames. The kernel allows a command line of up to 6 MiB.
MAX_VALUES = 1_000_000  # Above the arguments that such a command line can have.
MAX_DIFF = 256 * 1024 * 1024
WINDOW = 1024 * 1024
OVERHEAD = 256  # Added to each frame's cost, so that a flood of tiny frames is bounded too.
HEADER = 9

REQUEST, PART, DATA, END, CREDIT, CANCEL, EVENT, RESULT, ERROR = range(1, 10)
STDOUT, STDERR = 1, 2
SUBPROTOCOL = "pinfold.v1"  # Of the WebSocket that carries them to and from a remote library.

_MAX_DEPTH = 8
_CONSTANTS = {ord("N"): None, ord("T"): True, ord("F"): False}


class MalformedError(ValueError):
    pass


def header(kind: int, stream: int) -> bytes:
    return (kind << 64 | stream).to_bytes(HEADER)


def split(frame: bytes | memoryview) -> tuple[int, int, bytes]:
    if len(frame) < HEADER:
        raise MalformedError(f"a frame of {len(frame)} bytes has no header")
    return frame[0], int.from_bytes(frame[1:HEADER]), bytes(frame[HEADER:])


def request_body(op: str, action: int, fields: object) -> bytes:
    """The action and the op come first, so that even a request that is cut short names them."""
    return action.to_bytes(8) + len(op).to_bytes(1) + op.encode() + encode(fields)


def split_request(body: bytes) -> tuple[str, int, bytes]:
    end = 9 + int.from_bytes(body[8:9])
    return body[9:end].decode("ascii", "replace"), int.from_bytes(body[:8]), body[end:]


def in_parts(kind: int, stream: int, body: bytes) -> list[bytes]:
    """A REQUEST or a RESULT, with PART frames before it if one frame cannot hold it."""
    pieces = [body[at : at + MAX_DATA] for at in range(0, len(body), MAX_DATA)]
    return [header(PART, stream) + p for p in pieces[:-1]] + [header(kind, stream) + pieces[-1]]


def encode(value: object) -> bytes:
    """None, booleans, 64-bit integers, strings, bytes, and lists and dicts of those."""
    if isinstance(value, str):
        raw = value.encode("utf-8", "surrogateescape")
        return b"s" + len(raw).to_bytes(4) + raw
    if value is None or isinstance(value, bool):
        return b"N" if value is None else b"T" if value else b"F"
    if isinstance(value, int):
        return b"i" + value.to_bytes(8, signed=True)
    if isinstance(value, bytes):
        return b"b" + len(value).to_bytes(4) + value
    if isinstance(value, dict):
        items = [encode(part) for pair in value.items() for part in pair]
        return b"d" + len(value).to_bytes(4) + b"".join(items)
    if isinstance(value, list | tuple):
        return b"l" + len(value).to_bytes(4) + b"".join([encode(item) for item in value])
    raise TypeError(f"a {type(value).__name__} cannot go in a frame")


def decode(data: bytes, most: int = MAX_VALUES) -> Fields:
    """The fields of a frame. It may hold `most` values, each of which costs far more than bytes."""
    value, end = _decode(data, 0, 0, [most])
    if end != len(data) or not isinstance(value, dict):
        raise MalformedError("a frame's body is not exactly one set of fields")
    return value


def _decode(data: bytes, at: int, depth: int, room: list[int]) -> tuple[Any, int]:
    if at >= len(data) or depth > _MAX_DEPTH:
        raise MalformedError("a frame's body is cut short or nested too deeply")
    tag = data[at]
    if tag in _CONSTANTS:
        return _CONSTANTS[tag], at + 1
    if tag == 105:  # i
        return int.from_bytes(data[at + 1 : at + 9], signed=True), at + 9
    size = int.from_bytes(data[at + 1 : at + 5])
    at += 5
    if tag == 115:  # s
        return data[at : at + size].decode("utf-8", "surrogateescape"), at + size
    if tag == 98:  # b
        return data[at : at + size], at + size
    if tag not in (108, 100):  # l, d
        raise MalformedError(f"unknown type {tag} in a frame")
    count = size if tag == 108 else 2 * size
    room[0] -= count
    if room[0] < 0:
        raise MalformedError("a frame's body holds too many values")
    items = []
    for _ in range(count):
        item, at = _decode(data, at, depth + 1, room)
        items.append(item)
    if tag == 108:
        return items, at
    if any(type(key) is not str for key in items[::2]):
        raise MalformedError("a field's name is not a string")
    return dict(zip(items[::2], items[1::2], strict=True)), at
