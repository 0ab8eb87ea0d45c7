"""A port on the host whose connections are relayed into a sandbox."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Callable

from pinfold.network import loop
from pinfold.network.settings import GatewayLimits
from pinfold.network.streams import IdleTimer, Tcp, relay
from pinfold.spec.errors import HostError, PinfoldError, printable


class PortForward:
    def __init__(self, connect: Callable[[], socket.socket], host: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            sock = socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            raise HostError(
                f"cannot publish on port {port} of {printable(host)}: "
                f"{os.strerror(error.errno or 0)}; choose another host port",
                "port_unavailable",
            ) from None
        self.port: int = sock.getsockname()[1]
        self.host, self._connect = host, connect
        self._limits = GatewayLimits()
        self._tasks: set[asyncio.Task[None]] = set()
        self._listener = loop.run(self._listen(sock))

    async def _listen(self, sock: socket.socket) -> loop.Listener:
        return loop.Listener(sock, self._accept)

    def _accept(self, sock: socket.socket) -> None:
        client = Tcp(sock)
        if len(self._tasks) >= self._limits.usable_connections():
            client.close(reset=True)
            return
        task = asyncio.create_task(self._serve(client))
        timer = IdleTimer(lambda: client.active, self._limits.idle_seconds, task.cancel)
        self._tasks.add(task)

        def ended(_: object) -> None:
            timer.cancel()
            self._tasks.discard(task)
            client.close(reset=True)

        task.add_done_callback(ended)

    async def _serve(self, client: Tcp) -> None:
        inner = None
        try:
            inner = Tcp(await loop.in_thread(self._connect))
            await relay(client, inner)
            client.close()
            inner.close()
        except (OSError, PinfoldError):
            pass  # The client sees a reset, as it would from the server itself.
        finally:
            if inner is not None:
                inner.close(reset=True)

    async def _close(self) -> None:
        self._listener.close()
        await loop.stop(*self._tasks)

    def close(self) -> None:
        loop.run_to_close(self._close())
