"""A connection from its first byte: to the proxy, redirected, or to a mirrored host port."""

from __future__ import annotations

import asyncio
import contextlib
from typing import TYPE_CHECKING

from pinfold.network import sniff
from pinfold.network.connection import GatewayConnection
from pinfold.network.forward import Forwarder
from pinfold.network.loop import stop
from pinfold.network.refusal import GatewayError
from pinfold.network.streams import ByteStream, Tls, relay

if TYPE_CHECKING:
    from pinfold.network.authority import Authority

# How long a refused client gets to show that it speaks HTTP, and so can be told why.
EXPLAIN_SECONDS = 0.2
_SETTINGS_FRAME = b"\0\4\0\0\0\0\0"  # How a server of HTTP/2 starts, less the frame's size.


async def serve_proxy(connection: GatewayConnection) -> None:
    if not await Forwarder(connection, connection.client, None).run():
        return
    if refusal := await open_target(connection):
        await connection.refuse(connection.client, refusal)
        return
    await connection.client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
    if connection.is_local and connection.far:
        await relay(connection.client, connection.far)
    else:
        await _carry(connection)


async def serve_direct(connection: GatewayConnection, refusal: GatewayError | None) -> None:
    """The client believes that it is talking to the target. `refusal` is from `open_target`."""
    if refusal is None:
        await _carry(connection)
    elif sniff.protocol(start := await _first_bytes(connection)) == "http":
        await connection.refuse(connection.client, refusal, with_body=start[:5] != b"HEAD ")
    else:
        raise refusal


async def _first_bytes(connection: GatewayConnection) -> bytes:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(EXPLAIN_SECONDS):
            return await connection.client.recv()
    return b""


async def open_target(connection: GatewayConnection) -> GatewayError | None:
    """Judge the target and dial it, unless the client has to speak first. Gives any refusal."""
    try:
        if connection.in_doubt:
            pass
        elif connection.target.port == 80 and connection.upstream_proxy(plain_http=True):
            # Only HTTP can pass: proxies seldom accept a CONNECT to port 80.
            await connection.enforcer.ask(connection.target)
            await connection.enforcer.admit(connection.target, proxied=True)
        else:
            await connection.connect()
    except GatewayError as refusal:
        return refusal
    return None


async def _carry(connection: GatewayConnection) -> None:
    kind: sniff.Protocol = "http"
    start, client = b"", connection.client
    if connection.far is not None:
        kind, start = await _identify(connection, connection.far)
    elif connection.in_doubt:
        kind = sniff.protocol(start := await _first_bytes(connection), connection.target.port)
        if kind not in ("http", "tls"):
            await connection.enforcer.admit(connection.target, proxied=False)
            raise ConnectionAbortedError  # The policy has changed just now.
    if kind == "http":
        client.unread(start.lstrip(b"\r\n"))
        await Forwarder(connection, client, "http").run()
        return
    hello = None
    if kind == "tls":
        while (hello := sniff.client_hello(start)) is None:
            if not (more := await client.recv()):
                return
            start += more
        if (name := sniff.server_name(hello)) is not None:
            connection.claim(name)
    client.unread(start)
    far = connection.far or await connection.connect()
    authority = connection.enforcer.authority
    if hello is not None and authority and connection.is_bound("https"):
        await _intercept(connection, authority, far, sniff.offered_protocols(hello))
    elif kind == "http2" and connection.is_bound("http"):
        await _forward_http2(connection, client, far, "http")
    else:
        connection.opaque_scheme = {"tls": "https", "http2": "http"}.get(kind)
        await relay(client, far)


async def _intercept(
    connection: GatewayConnection, authority: Authority, far: ByteStream, offered: list[bytes]
) -> None:
    """The client gets HTTP/2 exactly when it would have got it from the real server."""
    server = None
    if b"h2" in offered:
        try:
            server = await connection.secure(
                far if far.quiet() else await connection.connect(), http2=True
            )
        except GatewayError:
            if b"http/1.1" not in offered:
                raise
            connection.hang_up()  # Its first request tries again, and is told what is wrong.
    protocol = "h2" if server and server.protocol == "h2" else "http/1.1"
    context = authority.context(connection.target.host, protocol)
    client = await Tls(connection.client, context, None).handshake()
    if server and protocol == "h2":
        await _forward_http2(connection, client, server, "https")
    else:
        await Forwarder(connection, client, "https").run()


async def _forward_http2(
    connection: GatewayConnection, client: ByteStream, server: ByteStream, scheme: str
) -> None:
    from pinfold.network.http2 import Http2Forwarder  # h2 is slow to import.

    await Http2Forwarder(connection, client, server, scheme).run()


async def _identify(connection: GatewayConnection, far: ByteStream) -> tuple[sniff.Protocol, bytes]:
    """What the client speaks, and those of its bytes that have yet to be passed on.

    No timer decides this, or a slow client could pass for another protocol. Half a line of text
    is passed on, as its sender may be waiting for an answer. If the line then turns out to be
    HTTP, the server that saw that half is dropped before it gets a header.
    """
    start, sent, bound = b"", 0, connection.is_bound("http")
    while True:
        more = await _next_from_client(connection.client, far, bound)
        start += more
        kind = sniff.protocol(start, connection.target.port) if more else "other"
        read = kind == "http" or (kind == "http2" and bound)
        if read and sent:
            connection.hang_up(reset=True)
        if kind != "undecided":
            return kind, start if read else start[sent:]
        if start != b"\x16":
            await far.send(start[sent:])
            sent = len(start)


async def _next_from_client(client: ByteStream, far: ByteStream, bound: bool) -> bytes:
    """Meanwhile the server is heard, as it speaks first in SSH, SMTP and MySQL."""
    if not client.quiet():
        return await client.recv()
    reading, greeting = asyncio.create_task(client.recv()), asyncio.create_task(far.recv())
    try:
        while True:
            await asyncio.wait((reading, greeting), return_when=asyncio.FIRST_COMPLETED)
            if not greeting.done():
                return reading.result()
            if not (data := greeting.result()):
                await client.finish()
                return await reading
            if bound and data[:1] + data[3:9] == _SETTINGS_FRAME:  # That is for us to read.
                far.unread(data)
                return await reading
            await client.send(data)
            if reading.done():
                return reading.result()
            greeting = asyncio.create_task(far.recv())
    finally:
        await stop(reading, greeting)
