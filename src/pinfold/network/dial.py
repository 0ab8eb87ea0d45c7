"""Connections from the host to the outside, made directly or through the host's own proxy."""

from __future__ import annotations

import asyncio
import re
import socket
import ssl

from pinfold.network.enforcer import Enforcer
from pinfold.network.loop import in_thread
from pinfold.network.refusal import unreachable
from pinfold.network.settings import Proxy, verifying_context
from pinfold.network.sniff import MAX_HEAD
from pinfold.network.streams import ByteStream, Tcp, Tls
from pinfold.spec.network import Address, format_endpoint

# RFC 8305: how long one address gets before the next is tried beside it.
HEAD_START_SECONDS = 0.25


async def _connect(address: Address, port: int) -> tuple[Tcp, Address]:
    stream = Tcp(socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6))
    try:
        stream.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        await stream.connect(str(address), port)
    except BaseException:
        stream.close()
        raise
    return stream, address


async def direct(addresses: list[Address], port: int) -> tuple[Tcp, Address]:
    """Connect to whichever of these addresses answers first. No name is looked up again."""
    if len(addresses) == 1:
        return await _connect(addresses[0], port)
    same = [address for address in addresses if address.version == addresses[0].version]
    waiting = [same[0], *(address for address in addresses if address not in same), *same[1:]]
    attempts: list[asyncio.Task[tuple[Tcp, Address]]] = []
    winner = None
    try:
        while waiting or not all(attempt.done() for attempt in attempts):
            if waiting:
                attempts.append(asyncio.create_task(_connect(waiting.pop(0), port)))
            await asyncio.wait(
                [attempt for attempt in attempts if not attempt.done()],
                timeout=HEAD_START_SECONDS if waiting else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
            if winner := next((a for a in attempts if a.done() and not a.exception()), None):
                return winner.result()
        return attempts[0].result()
    finally:
        for attempt in attempts:
            lost = attempt is not winner and not attempt.cancel()
            if lost and not attempt.exception():
                attempt.result()[0].close()


async def secure(enforcer: Enforcer, stream: ByteStream, host: str, http2: bool = False) -> Tls:
    """Speak TLS to the real `host`, verified against what this machine trusts."""
    context = await in_thread(lambda: verifying_context(enforcer.certificates, http2))
    try:
        return await Tls(stream, context, host).handshake()
    except ssl.SSLCertVerificationError as error:
        why = f"its certificate failed verification ({error.verify_message})"
        raise unreachable(why, "network_certificate_invalid") from None


async def to_proxy(enforcer: Enforcer, proxy: Proxy) -> ByteStream:
    # The operator chose this proxy, so the sandbox's policy has no say in its address.
    if not (addresses := await enforcer.resolve(proxy.host)):
        raise unreachable("the name of the host's proxy has no address")
    stream, _ = await direct(addresses, proxy.port)
    try:
        return await secure(enforcer, stream, proxy.host) if proxy.tls else stream
    except BaseException:
        stream.close()
        raise


async def tunnel(stream: ByteStream, proxy: Proxy, host: str, port: int) -> None:
    """Ask the host's proxy to turn `stream` into a connection to the target."""
    where = format_endpoint(host, port).encode()
    lines = [b"CONNECT %s HTTP/1.1" % where, b"Host: " + where, *map(b": ".join, proxy.headers)]
    await stream.send(b"\r\n".join(lines) + b"\r\n\r\n")
    reply = b""
    while b"\r\n\r\n" not in reply:
        if len(reply) > MAX_HEAD or not (data := await stream.recv()):
            raise unreachable("the host's proxy gave no usable answer")
        reply += data
    status = re.match(rb"HTTP/1\.[01] (\d{3})", reply)
    if not status or not status[1].startswith(b"2"):
        raise unreachable(f"the host's proxy answered {status[1].decode() if status else 'oddly'}")
    stream.unread(reply.partition(b"\r\n\r\n")[2])
