"""Hides a secret that a bound server sends back. No I/O.

This stops accidents, such as an error page that quotes the token. A server that will transform
a value on request can always be made to reveal it.
"""

from __future__ import annotations

import base64
import binascii
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import quote

# A shorter value turns up by chance, and masking it would damage ordinary replies.
MIN_LENGTH = 8
_PIECE = 64 * 1024


def spellings(values: Iterable[str]) -> tuple[bytes, ...]:
    """Each value as it is, and as it would stand in JSON, a URL or base64. Longest first."""
    found: set[bytes] = set()
    for value in values:
        raw = value.encode()
        if len(raw) < MIN_LENGTH:
            continue
        in_json = json.dumps(value)[1:-1]
        texts = (value, in_json, in_json.replace("/", "\\/"), quote(value), quote(value, safe=""))
        found.update(text.encode() for text in texts)
        for shift in range(3):
            # Only the characters that do not depend on the neighbouring bytes.
            encoded = base64.b64encode(bytes(shift) + raw)
            core = encoded[(shift * 4 + 2) // 3 : (shift + len(raw)) * 4 // 3]
            found.update((core, core.replace(b"+", b"-").replace(b"/", b"_")))
    return tuple(sorted(found, key=len, reverse=True))


class Mask:
    """Overwrites spellings with as many asterisks, so that every length stays true."""

    repacks = False  # If so, the body's length changes after all.

    def __init__(self, needles: tuple[bytes, ...]) -> None:
        self._needles = needles
        self._tail = b""

    def whole(self, data: bytes) -> bytes:
        for needle in self._needles:
            data = data.replace(needle, b"*" * len(needle))
        return data

    def headers(self, headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
        return [(self.whole(name), self._value(name, value)) for name, value in headers]

    def _value(self, name: bytes, value: bytes) -> bytes:
        masked = self.whole(value)
        if masked == value or not name.endswith(b"-bin"):
            return masked
        try:  # gRPC fails a call whose binary metadata is not base64.
            plain = base64.b64decode(value.rstrip(b"=") + b"=" * (-len(value.rstrip(b"=")) % 4))
        except binascii.Error:
            return masked
        return self.whole(base64.b64encode(self.whole(plain)).rstrip(b"="))

    def _undecided(self, data: bytes) -> int:
        """Where the end of `data` starts to look like a secret."""
        first = len(data)
        for needle in self._needles:
            at = data.find(needle[:1], max(0, len(data) - len(needle) + 1), first)
            while at >= 0 and not needle.startswith(data[at:]):
                at = data.find(needle[:1], at + 1, first)
            first = first if at < 0 else at
        return first

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Holds back only what may be the start of a secret, so events stream as they come."""
        data = self.whole(self._tail + data)
        at = self._undecided(data)
        self._tail = data[at:]
        yield data[:at]

    def end(self) -> bytes:
        return self._tail

    def at_once(self, data: bytes) -> bytes:
        """For a dialogue, which holding back would stall. A split secret loses its second part."""
        sent = len(self._tail)
        data = self.whole(self._tail + data)
        self._tail = data[self._undecided(data) :]
        return data[sent:]


class CompressedMask(Mask):
    """The same for a gzip or deflate body, which it unpacks, masks and packs again."""

    repacks = True

    def __init__(self, needles: tuple[bytes, ...], *, gzip: bool) -> None:
        super().__init__(needles)
        self._bits = 31 if gzip else 15
        self._unpacker = zlib.decompressobj(self._bits)
        self._packer = zlib.compressobj(1, wbits=self._bits)
        self._started = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        if data and not self._started:
            self._started = True
            if self._bits == 15 and data[0] & 0x0F != 8:  # Some servers leave zlib's header out.
                self._unpacker = zlib.decompressobj(-15)
        more = bool(data)
        while more:
            if self._unpacker.eof:
                self._unpacker = zlib.decompressobj(self._bits)
            plain = self._unpacker.decompress(data, _PIECE)
            ended = self._unpacker.eof
            data = self._unpacker.unused_data if ended else self._unpacker.unconsumed_tail
            more = bool(data) or (len(plain) == _PIECE and not ended)
            packed = self._packer.compress(b"".join(super().feed(plain)))
            yield packed + self._packer.flush(zlib.Z_SYNC_FLUSH)

    def end(self) -> bytes:
        if not self._started:
            return b""
        if not self._unpacker.eof:
            raise zlib.error("the compressed body was cut short")
        return self._packer.compress(super().end()) + self._packer.flush()


class GrpcMask(Mask):
    """The same for each of gRPC's messages: a flag for compression, a length, and the bytes.

    Nothing is held back past a message's end, as its reader may have to answer it. One that is
    packed again has a new length, so it is gathered first, and `hold` is told of the memory.
    """

    def __init__(
        self, needles: tuple[bytes, ...], coding: bytes, hold: Callable[[int], None]
    ) -> None:
        super().__init__(needles)
        self.repacks, self._gzip = coding in (b"gzip", b"deflate"), coding == b"gzip"
        self._hold = hold
        self._prefix, self._left = b"", 0
        self._inner = Mask(needles)
        self._gathered = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        at, ready = 0, bytearray()
        while at < len(data):
            if len(self._prefix) < 5:
                more = data[at : at + 5 - len(self._prefix)]
                self._prefix, at = self._prefix + more, at + len(more)
                if len(self._prefix) < 5:
                    break
                self._left, self._inner = int.from_bytes(self._prefix[1:]), Mask(self._needles)
                if self.repacks and self._prefix[0] == 1:
                    self._inner = CompressedMask(self._needles, gzip=self._gzip)
                else:
                    ready += self._prefix
            piece = data[at : at + self._left]
            at, self._left = at + len(piece), self._left - len(piece)
            for masked in self._inner.feed(piece):
                if self._inner.repacks:
                    self._hold(len(masked))
                    self._gathered += masked
                    yield b""  # Unpacking can take long, and the caller has others to serve.
                else:
                    ready += masked
            if not self._left:
                ready += self._end_message()
            if len(ready) >= 4096:
                yield self.whole(bytes(ready))
                ready.clear()
        yield self.whole(bytes(ready))  # Again, for a body that is not made of messages at all.

    def _end_message(self) -> bytes:
        rest, self._prefix = self._inner.end(), b""
        if not self._inner.repacks:
            return rest
        self._hold(-len(self._gathered))
        message, self._gathered = bytes(self._gathered) + rest, bytearray()
        return b"\1" + len(message).to_bytes(4) + message

    def end(self) -> bytes:
        if self._prefix:
            raise zlib.error("a message was cut short")
        return b""
