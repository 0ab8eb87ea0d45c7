"""The two ends of a request that a replica passes to a node. See `service.routing`."""

from __future__ import annotations

import re
from collections import deque
from types import SimpleNamespace
from urllib.parse import quote

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pinfold.api.errors import HttpError
from pinfold.api.flow import MAX_BODY, allow_body
from pinfold.api.middleware import request_id
from pinfold.service.cluster import proxy
from pinfold.service.cluster.replica import Elsewhere, Replica
from pinfold.service.routing import Declined, Journey, journey

_IN_PATH = re.compile(r"(?:/v[12])?/sandboxes/([0-9a-f]{20})(?:/|\Z)")
_PORT_HOST = re.compile(r"[^.]*[0-9a-fA-F]{20}")
_MOST_KEPT = 2 * MAX_BODY
_FORWARDED = SimpleNamespace(path="forwarded")  # The node's log and metrics have the real route.


class _Recording:
    """What the routes read of a request, so that it can be read again from the start."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._messages: list[Message] = []
        self._size = 0

    async def _record(self) -> Message:
        message = await self._receive()
        self._size += len(message.get("body", b""))
        if self._size <= _MOST_KEPT:
            self._messages.append(message)
        return message

    def replay(self, record: bool) -> Receive:
        if self._size > _MOST_KEPT:
            raise HttpError(413, "too_large", f"the body is over {_MOST_KEPT} bytes")
        queue, rest = deque(self._messages), self._record if record else self._receive

        async def receive() -> Message:
            return queue.popleft() if queue else await rest()

        return receive


def _sandbox_named(scope: Scope) -> str:
    """Only a shortcut: a request that names one in any other way finds it through the routes."""
    connection = HTTPConnection(scope)
    if "e2b-sandbox-id" in connection.headers:
        return connection.headers["e2b-sandbox-id"]
    if _PORT_HOST.match(connection.headers.get("host", "")):
        return ""  # Then the path is that of a program in some sandbox.
    found = _IN_PATH.match(scope["path"])
    return found[1] if found else ""


class Forwarding:
    """On a replica."""

    def __init__(self, app: ASGIApp, replica: Replica) -> None:
        self._app = app
        self._replica = replica

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        journey.set(so_far := Journey())
        recording = _Recording(receive)
        peer = await self._replica.find(_sandbox_named(scope))
        way = Elsewhere(peer) if peer else None
        while True:
            if way:
                try:
                    return await self._forward(way, scope, recording, send)
                except Declined as why:
                    so_far.declined[way.peer.name] = str(why)
                except proxy.NotSent:
                    so_far.unreachable.add(way.peer.name)
            here = dict(scope)  # Routing changes it.
            allow_body(scope, MAX_BODY, json=True)
            try:
                return await self._app(here, recording.replay(record=True), send)
            except Elsewhere as elsewhere:
                way = elsewhere
            finally:
                scope.update({k: here[k] for k in ("route", "tenant") if k in here})

    async def _forward(
        self, way: Elsewhere, scope: Scope, recording: _Recording, send: Send
    ) -> None:
        scope["route"] = _FORWARDED
        allow_body(scope, None)  # The node knows the route's own bound.
        more = [(b"x-request-id", (request_id.get() or "").encode())]
        if way.placed:
            more.append((proxy.PLACED, b"1"))
        carry = proxy.pass_http if scope["type"] == "http" else proxy.pass_websocket
        await carry(way.peer, scope, recording.replay(record=way.placed), send, more)


class Declining:
    """On a node."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        journey.set(Journey(placed=(proxy.PLACED, b"1") in scope["headers"]))
        try:
            await self._app(scope, receive, send)
        except Declined as why:
            await Response(None, 421, {proxy.DECLINED.decode(): quote(str(why))})(
                scope, receive, send
            )
