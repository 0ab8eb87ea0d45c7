"""The WebSockets that `pinfold.connect` uses: one for execd's frames, and one for each TCP port."""

from __future__ import annotations

import asyncio
import socket as sockets
from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from pinfold.api.access import ReachedEvenPaused
from pinfold.protocol import frames
from pinfold.protocol.frames import SUBPROTOCOL
from pinfold.service.ports import ConnectionLimit
from pinfold.service.processes.relay import Relay
from pinfold.service.tasks import race
from pinfold.spec.errors import InvalidError

router = APIRouter()

_CHUNK = 256 * 1024


@router.websocket("/link")
async def link(socket: WebSocket, managed: ReachedEvenPaused) -> None:
    if SUBPROTOCOL not in socket.scope.get("subprotocols", ()):
        problem = f"this server speaks {SUBPROTOCOL}; use the same version of Pinfold at both ends"
        raise InvalidError(problem, "version_mismatch")

    async def send(frame: bytes) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):  # The loop below is about to see it.
            await socket.send_bytes(frame)

    await socket.accept(SUBPROTOCOL)
    relay = Relay(lambda: managed.box, send)
    try:
        while (message := await socket.receive())["type"] == "websocket.receive":
            managed.touch()
            await relay.receive(message.get("bytes") or b"")
    except frames.MalformedError as error:
        await socket.close(1002, str(error))
    finally:
        relay.close()


@router.websocket("/ports/{port}")
async def tunnel(socket: WebSocket, managed: ReachedEvenPaused, port: int) -> None:
    """Binary messages are the connection's bytes. An empty one ends that direction."""
    with (
        managed.attached(ConnectionLimit, ConnectionLimit),
        await managed.box.connect(port) as inner,
    ):
        await _carry(socket, inner)


async def _carry(socket: WebSocket, inner: sockets.socket) -> None:
    loop = asyncio.get_running_loop()

    async def inward() -> None:
        while (message := await socket.receive())["type"] == "websocket.receive":
            with suppress(OSError):  # It may have stopped reading, and still have more to say.
                if data := message.get("bytes"):
                    await loop.sock_sendall(inner, data)
                else:
                    inner.shutdown(sockets.SHUT_WR)

    async def outward() -> None:
        while data := await loop.sock_recv(inner, _CHUNK):
            await socket.send_bytes(data)
        await socket.send_bytes(b"")
        await loop.create_future()  # The client closes, once it has ended its direction too.

    with suppress(OSError, WebSocketDisconnect):
        inner.setblocking(False)
        await socket.accept()
        await race(inward(), outward())
