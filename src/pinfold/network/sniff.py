"""What a connection's first bytes are, and which server a TLS client asks for. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal

from pinfold.network.refusal import malformed, oversized

MAX_HEAD = 128 * 1024
MAX_HELLO = 32 * 1024
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

_WORD = re.compile(rb"\s*+(?:[!-~]++(?:(?P<rest>[ \t][^\n]*)(\n)?|\Z)|\Z)")

Protocol = Literal["tls", "http", "http2", "other", "undecided"]


def protocol(start: bytes, port: int | None = None) -> Protocol:
    """Whatever a lenient server would take for HTTP is "http", and so gets parsed strictly."""
    # Some servers overlook an odd version, or an alert before the greeting.
    if port == 443 and start[:1] in (b"\x14", b"\x15", b"\x16", b"\x17"):
        return "tls"
    if start[:1] == b"\x16":
        return "undecided" if len(start) == 1 else "tls" if start[1] == 3 else "other"
    if start.startswith(PREFACE[:16]):
        return "http2"
    if not (match := _WORD.match(start)):
        return "other"
    rest = (match["rest"] or b"").lower()
    if match[2]:
        return "http" if re.search(rb"\shttp/\d+(\.\d+)?\s*\Z", rest) else "other"
    if len(start) <= MAX_HEAD:
        return "undecided"
    padded = start[:1].isspace() or (rest and not rest.strip())
    return "http" if padded or rest.lstrip().startswith((b"/", b"http")) else "other"


def _field(data: bytes, width: int) -> tuple[bytes, bytes]:
    """Split off a field that is led by its length."""
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise malformed("its TLS greeting is damaged")
    return data[width:end], data[end:]


def client_hello(start: bytes) -> bytes | None:
    """The ClientHello, joined from as many records as it spans. None until all of it is there."""
    message, at = b"", 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        end = at + 5 + int.from_bytes(start[at + 3 : at + 5])
        if end > MAX_HELLO:
            raise oversized("The TLS greeting", MAX_HELLO)
        if end > len(start):
            return None
        if start[at] != 0x16 or end == at + 5:
            raise malformed("its TLS greeting is damaged")
        message, at = message + start[at + 5 : end], end
    if message[0] != 1:
        raise malformed("its TLS greeting is damaged")
    return _field(message[1:], 3)[0]


def _extensions(hello: bytes, wanted: int) -> Iterator[bytes]:
    """The list in each extension of this kind."""
    rest = hello[34:]  # After the version and the random bytes.
    for width in (1, 2, 1):  # Session id, cipher suites, compression methods.
        _, rest = _field(rest, width)
    extensions = _field(rest, 2)[0] if rest else b""
    while extensions:
        kind = int.from_bytes(extensions[:2])
        body, extensions = _field(extensions[2:], 2)
        if kind == wanted:
            yield _field(body, 2)[0]


def server_name(hello: bytes) -> str | None:
    names = []
    for entries in _extensions(hello, 0):
        while entries:
            name, entries = _field(entries[1:], 2)
            names.append(name.decode("latin-1"))
    if len(names) > 1:
        raise malformed("its TLS greeting names two servers")
    return names[0] if names else None


def offered_protocols(hello: bytes) -> list[bytes]:
    """What the client lists by ALPN."""
    names = []
    for entries in _extensions(hello, 16):
        while entries:
            name, entries = _field(entries, 1)
            names.append(name)
    return names
