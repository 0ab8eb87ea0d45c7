"""Connections from replicas to nodes: TLS in both directions, with one key that all of them have.

The key is derived from the secret in the database, so there is nothing to issue or renew. Whoever
can read that secret can already make any sandbox's token.
"""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import NamedTuple

import h11

from pinfold.service.ports import MAX_HEAD
from pinfold.service.tenants.tokens import Signer

_CONNECT_SECONDS = 3
_HANDSHAKE_SECONDS = 10  # This one waits for the node's event loop.
_IDLE_SECONDS = 30  # Well short of the node's own limit, or a reuse would race its close.
_MOST_IDLE = 64


def peer_tls(signer: Signer, server: bool) -> ssl.SSLContext:
    return tls_context(bytes.fromhex(signer.digest("peers", "")), server)


def tls_context(seed: bytes, server: bool) -> ssl.SSLContext:
    """It shows, and accepts only, the one certificate that follows from `seed`."""
    # A server on its own should not pay for importing these.
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name.from_rfc4514_string("CN=Pinfold cluster")
    since, until = datetime(2020, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    signed = x509.CertificateBuilder(name, name, key.public_key(), 1, since, until).sign(key, None)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=signed.public_bytes(pem).decode())
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    with _as_file(signed.public_bytes(pem)) as certificate, _as_file(secret) as key_file:
        context.load_cert_chain(certificate, key_file)
    return context


@contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """ssl takes keys only from files, and this one should reach no disk."""
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(data)
        yield f"/proc/self/fd/{reading}"


def notice_silence(sock: socket.socket) -> None:
    """Have the kernel close a quiet connection within a minute of losing the other machine."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
        sock.setsockopt(socket.IPPROTO_TCP, option, 7)


class PeerConnection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    http: h11.Connection


class Peer:
    """A node at one address."""

    def __init__(self, name: str, host: str, port: int, tls: ssl.SSLContext) -> None:
        self.name, self.host, self.port, self.tls = name, host, port, tls
        self.busy: set[asyncio.WriteTransport] = set()
        self._idle: list[tuple[float, PeerConnection]] = []

    async def dial(self) -> socket.socket:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(_CONNECT_SECONDS):
            found = await loop.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
            sock = socket.socket(found[0][0])
            try:
                sock.setblocking(False)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                notice_silence(sock)
                await loop.sock_connect(sock, found[0][4])
            except BaseException:
                sock.close()
                raise
        return sock

    async def take(self) -> PeerConnection:
        """Raises OSError, and then nothing has been sent."""
        while self._idle:
            since, connection = self._idle.pop()
            usable = not (connection.reader.at_eof() or connection.writer.is_closing())
            if usable and time.monotonic() - since < _IDLE_SECONDS:
                break
            connection.writer.transport.abort()
        else:
            sock = await self.dial()
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                reader, writer = await asyncio.open_connection(
                    sock=sock, ssl=self.tls, server_hostname="node"
                )
            connection = PeerConnection(reader, writer, h11.Connection(h11.CLIENT, 2 * MAX_HEAD))
        self.busy.add(connection.writer.transport)
        return connection

    def give_back(self, connection: PeerConnection) -> None:
        self.busy.discard(connection.writer.transport)
        if connection.http.our_state is connection.http.their_state is h11.DONE and (
            len(self._idle) < _MOST_IDLE
        ):
            connection.http.start_next_cycle()
            self._idle.append((time.monotonic(), connection))
        else:
            connection.writer.transport.abort()

    def hang_up(self) -> None:
        """Whoever is waiting for this node gets an error."""
        for transport in (
            *self.busy,
            *(connection.writer.transport for _, connection in self._idle),
        ):
            transport.abort()
        self._idle.clear()
