"""Hides a secret that a bound server sends back. No I/O.

This stops accidents, such as an error page that quotes the token. A server that will transform
a value on request can always be made to reveal it.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterable, Iterator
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

    def __init__(self, needles: tuple[bytes, ...]) -> None:
        self._needles = needles
        self._tail = b""

    def whole(self, data: bytes) -> bytes:
        for needle in self._needles:
            data = data.replace(needle, b"*" * len(needle))
        return data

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
