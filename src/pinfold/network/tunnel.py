"""A connection from its first byte: to the proxy, redirected, or to a mirrored host port."""

from __future__ import annotations

import asyncio

from pinfold.network import sniff
from pinfold.network.connection import GatewayConnection
from pinfold.network.forward import Forwarder
from pinfold.network.inject import bindings_for
from pinfold.network.loop import stop
from pinfold.network.refusal import GatewayError
from pinfold.network.streams import ByteStream, Tls, relay

# How long a refused client gets to show that it speaks HTTP, and so can be told why.
EXPLAIN_SECONDS = 0.2


async def serve_proxy(connection: GatewayConnection) -> None:
    if not await Forwarder(connection, connection.client, None).run():
        return
    try:
        far = await _open(connection)
    except GatewayError as refusal:
        await connection.refuse(connection.client, refusal)
        return
    await connection.client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
    await _carry(connection, far)


async def serve_direct(connection: GatewayConnection) -> None:
    """The client believes that it is talking to the connection's target."""
    try:
        far = await _open(connection)
    except GatewayError as refusal:
        async with asyncio.timeout(EXPLAIN_SECONDS):
            start = await connection.client.recv()
        if sniff.protocol(start) != "http":
            raise
        await connection.refuse(
            connection.client, refusal, with_body=not start.startswith(b"HEAD ")
        )
        return
    await _carry(connection, far)


async def _open(connection: GatewayConnection) -> ByteStream | None:
    """None where only HTTP can pass: proxies seldom accept a CONNECT to port 80."""
    host, port, _ = connection.target
    if port == 80 and connection.enforcer.proxies.choose(host, port, plain_http=True):
        await connection.enforcer.admit(connection.target, proxied=True)
        return None
    return await connection.connect()


async def _carry(connection: GatewayConnection, far: ByteStream | None) -> None:
    kind, start = ("http", b"") if far is None else await _identify(connection, far)
    if far is None or kind == "http":
        connection.client.unread(start.lstrip(b"\r\n"))
        await Forwarder(connection, connection.client, "http").run()
        return
    if kind == "tls":
        while (hello := sniff.client_hello(start)) is None:
            if not (more := await connection.client.recv()):
                return
            start += more
        if (name := sniff.server_name(hello)) is not None:
            connection.claim(name)
        host, port, _ = connection.target
        authority = connection.enforcer.authority
        if authority and bindings_for(connection.enforcer.vault, "https", host, port or 0):
            connection.client.unread(start)
            client = await Tls(connection.client, authority.context(host), None).handshake()
            await Forwarder(connection, client, "https").run()
            return
        connection.opaque_tls = True
    connection.client.unread(start)
    await relay(connection.client, far)


async def _identify(connection: GatewayConnection, far: ByteStream) -> tuple[sniff.Protocol, bytes]:
    """What the client speaks, and those of its bytes that have yet to be passed on.

    No timer decides this, or a slow client could pass for another protocol. Half a line of text
    is passed on, as its sender may be waiting for an answer. If the line then turns out to be
    HTTP, the server that saw that half is dropped before it gets a header.
    """
    start, sent = b"", 0
    while True:
        more = await _next_from_client(connection.client, far)
        start += more
        kind = sniff.protocol(start, connection.target.port) if more else "other"
        if kind == "http" and sent:
            connection.hang_up(reset=True)
        if kind != "undecided":
            return kind, start[sent:] if kind == "other" else start
        if start != b"\x16":
            await far.send(start[sent:])
            sent = len(start)


async def _next_from_client(client: ByteStream, far: ByteStream) -> bytes:
    """Meanwhile the server is heard, as it speaks first in SSH, SMTP and MySQL."""
    reading = asyncio.create_task(client.recv())
    if not client.quiet():
        return await reading
    greeting = asyncio.create_task(far.recv())
    try:
        while True:
            await asyncio.wait((reading, greeting), return_when=asyncio.FIRST_COMPLETED)
            if not greeting.done():
                return reading.result()
            if not (data := greeting.result()):
                await client.finish()
                return await reading
            await client.send(data)
            if reading.done():
                return reading.result()
            greeting = asyncio.create_task(far.recv())
    finally:
        await stop(reading, greeting)
