"""What a server answers on which port, and how it winds down: alone, as a replica, or as a node.

SIGINT always stops it at once, and leaves any sandboxes running.
"""

from __future__ import annotations

import asyncio
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pinfold.api import errors
from pinfold.api.app import create_app
from pinfold.api.header_limit import HeaderLimitProtocol
from pinfold.service.cluster.peers import notice_silence, peer_tls
from pinfold.service.core import Service
from pinfold.service.tasks import race
from pinfold.spec.errors import StateError

_LAST_SECONDS = 3
_LINGER_SECONDS = 5  # For every proxy to learn that a replica is going.
_REPLICA_DRAIN, _NODE_DRAIN = 30, 600
_OF_A_NODE = ("/health", "/ready", "/metrics", "/version")


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own would raise the signal again, before the service has closed."""
        yield


class Alone:
    def __init__(self, service: Service, listeners: list[socket.socket]) -> None:
        self._service = service
        self._servers: list[tuple[_Server, socket.socket]] = []
        self._signals = {number: asyncio.Event() for number in (signal.SIGINT, signal.SIGTERM)}
        for number in self._signals:
            asyncio.get_running_loop().add_signal_handler(number, self._signalled, number)
        self._open(create_app(service), listeners)

    def _signalled(self, number: signal.Signals) -> None:
        self._signals[number].set()
        for server, _ in self._servers:
            server.force_exit |= server.should_exit and number == signal.SIGINT

    def _open(self, app: FastAPI, listeners: list[socket.socket]) -> None:
        self._add(app, listeners[0])

    def _add(self, app: ASGIApp, listener: socket.socket, **own: Any) -> uvicorn.Config:
        settings = self._service.settings
        options: dict[str, Any] = {
            "http": HeaderLimitProtocol,
            "lifespan": "off",  # So every middleware sees only requests.
            "log_config": None,
            "access_log": False,
            "server_header": False,
            "ssl_certfile": settings.tls_cert,
            "ssl_keyfile": settings.tls_key,
            # Longer than clients keep theirs, or a reuse would race our close.
            "timeout_keep_alive": 75,
            "ws_per_message_deflate": False,  # It would compress on the event loop.
            "ws_ping_timeout": None,  # A tunnel whose reader is behind cannot answer pings.
            "timeout_graceful_shutdown": _LAST_SECONDS,
        }
        config = uvicorn.Config(app, **options | own)
        config.load()
        self._servers.append((_Server(config), listener))
        return config

    async def _wind_down(self) -> None:
        """After SIGTERM, while requests are still taken."""

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as group:
            for server, listener in self._servers:
                group.create_task(server.serve([listener]))
            await self._until_stopped()
            for server, _ in self._servers:
                server.should_exit = True
        if self._service.member and self._service.member.replaced.is_set():
            raise StateError("another server has taken this one's place", "server_running")

    async def _until_stopped(self) -> None:
        async def terminated() -> None:
            await self._signals[signal.SIGTERM].wait()
            await self._wind_down()

        interrupted, member = self._signals[signal.SIGINT].wait(), self._service.member
        await race(interrupted, terminated(), *([member.until_replaced()] if member else []))


class AsReplica(Alone):
    def _open(self, app: FastAPI, listeners: list[socket.socket]) -> None:
        replica = self._service.replica
        assert replica
        self._leaving = False

        @app.get("/ready", include_in_schema=False)
        async def ready() -> JSONResponse:
            """Not the database: a Service with no replica could not even answer 503."""
            fit = replica.looked and not self._leaving
            return JSONResponse({"nodes": len(replica.takers())}, 200 if fit else 503)

        async def outermost(scope: Scope, receive: Receive, send: Send) -> None:
            async def closing(message: Message) -> None:
                if self._leaving and message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], (b"connection", b"close")]
                await send(message)

            await app(scope, receive, closing)

        self._config = self._add(outermost, listeners[0])

    async def _wind_down(self) -> None:
        self._leaving = True
        await asyncio.sleep(_LINGER_SECONDS)
        seconds = self._service.settings.drain_seconds
        self._config.timeout_graceful_shutdown = _REPLICA_DRAIN if seconds is None else seconds


class AsNode(Alone):
    def _open(self, app: FastAPI, listeners: list[socket.socket]) -> None:
        @app.get("/ready", include_in_schema=False)
        async def ready() -> dict[str, str]:
            """Also while it drains, as its sandboxes are still to be reached."""
            return {"node": self._service.store.node}

        async def probes(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http" and scope["path"] in _OF_A_NODE:
                # Any other header could lead into a sandbox.
                scope["headers"] = [h for h in scope["headers"] if h[0] == b"authorization"]
                return await app(scope, receive, send)
            refusal = errors.HttpError(404, "not_found", "this is a node; ask an API replica")
            return await errors.response(refusal)(scope, receive, send)

        self._add(probes, listeners[0])
        notice_silence(listeners[1])  # Connections inherit it.
        peers = {"forwarded_allow_ips": "*", "date_header": False, "ws_ping_interval": None}
        config = self._add(app, listeners[1], ssl_certfile=None, ssl_keyfile=None, **peers)
        config.ssl = peer_tls(self._service.signer, server=True)

    async def _wind_down(self) -> None:
        assert self._service.member
        seconds = self._service.settings.drain_seconds
        await self._service.member.drain(_NODE_DRAIN if seconds is None else seconds)


ROLES: dict[str | None, type[Alone]] = {None: Alone, "api": AsReplica, "node": AsNode}
