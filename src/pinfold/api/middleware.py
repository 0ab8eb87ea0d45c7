"""What surrounds every request: its id, its tenant's share, its line in the log, its errors."""

from __future__ import annotations

import logging
import re
import time
import uuid
from contextvars import ContextVar

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pinfold.api import errors
from pinfold.api.auth import api_key
from pinfold.api.flow import Flow
from pinfold.api.metrics import Metrics
from pinfold.service.core import Service
from pinfold.service.tenants.fairness import Meter, meter

MAX_HEADERS = 1000

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
log = logging.getLogger("pinfold.requests")

_PROBES = ("/health", "/ready")


def _id_of(scope: Scope) -> bytes:
    for name, value in scope["headers"]:
        if name == b"x-request-id" and re.fullmatch(rb"[!-~]{1,128}", value):
            return bytes(value)
    return str(uuid.uuid4()).encode()


class RequestMiddleware:
    def __init__(self, app: ASGIApp, service: Service, metrics: Metrics) -> None:
        self._app = app
        self._keys, self._shares = service.keys, service.shares
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        id, began, status = _id_of(scope), time.perf_counter(), 0
        tenant = scope["tenant_by_key"] = self._keys.find(api_key(HTTPConnection(scope)))
        meter.set(used := Meter(self._shares.of(tenant or "")))
        flow = Flow(scope, receive, send, used)
        request_id.set(id.decode())

        async def stamped(message: Message) -> None:
            nonlocal status
            if message["type"].endswith("response.start"):
                status = message["status"]
                others = [h for h in message.get("headers", ()) if h[0].lower() != b"x-request-id"]
                message["headers"] = [*others, (b"x-request-id", id)]
            elif not status:
                status = 101 if message["type"] == "websocket.accept" else 403
            await flow.send(message)

        try:
            if len(scope["headers"]) > MAX_HEADERS:
                raise errors.HttpError(431, "too_large", f"there are over {MAX_HEADERS} headers")
            await self._app(scope, flow.receive, stamped)
        except Exception as error:
            answer = errors.response(error)
            # Once an answer has begun, leaving it unfinished closes the connection.
            if not status:
                await answer(scope, receive, stamped)
        finally:
            used.release(used.held)
            self._record(scope, status, time.perf_counter() - began)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # The route's pattern, as a path or a query may hold a signature or a sandbox's secret.
        route = getattr(scope.get("route"), "path", "other")
        method = scope.get("method", "GET")
        self._metrics.request(method, route, status, seconds)
        fields = {
            "method": method,
            "route": route,
            "status": status,
            "ms": round(seconds * 1000, 1),
            "tenant": scope.get("tenant"),
            "sandbox": scope.get("path_params", {}).get("sandbox_id", "")[:64] or None,
        }
        log.log(logging.DEBUG if route in _PROBES else logging.INFO, "request", extra=fields)
