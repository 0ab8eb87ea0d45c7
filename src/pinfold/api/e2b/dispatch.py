"""Takes E2B's requests before the other dialects see them, and admits each to its sandbox.

| A request with | Is for |
|---|---|
| The host `{port}-{id}.DOMAIN`, or `E2b-Sandbox-Id` | That sandbox's daemon, interpreter or port |
| `/files` and a signature | The daemon of the sandbox whose token signed it |
| `/v2/…`, `/v3/…`, `/volumecontent/…` | The REST API |
| A path of both dialects, and E2B's header for the key but not OpenSandbox's | The REST API |
"""

from __future__ import annotations

import base64
import hashlib
import re
import time
from functools import partial
from typing import NamedTuple

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pinfold.api import endpoints
from pinfold.api.auth import admit, admit_by_key, api_key, service_of
from pinfold.api.e2b import code, files, processes, rest, wire
from pinfold.api.e2b.metrics import History
from pinfold.api.e2b.wire import DAEMON_PORT, INTERPRETER_PORT
from pinfold.service.core import Service
from pinfold.service.managed import pausing
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.records.states import Status
from pinfold.service.tenants import tokens
from pinfold.spec.errors import InvalidError, PinfoldError, StateError

_LABEL = re.compile(r"([0-9]{1,5})-([0-9a-z]{16,57})")
_ONLY_OURS = ("/v2/", "/v3/", "/volumecontent/")
_MAYBE_OURS = re.compile(
    r"/(snapshots|(default-)?templates|volumes|secrets|unstable)(/.*)?|/sandboxes(/[^/]+(/("
    r"connect|fork|logs|metrics|network|pause|paused-retention|refreshes|resume|snapshots|timeout"
    r"))?)?",
    re.DOTALL,
)
_TRAFFIC = "e2b-traffic-access-token"
_PRIVATE_HEADERS = (_TRAFFIC.encode(), b"e2b-sandbox-id", b"e2b-sandbox-port")
# Under the API's own host name, no cache may take a sandbox's answer for a page of the API's.
_NOT_THE_API = ((b"cache-control", b"no-store"), (b"content-security-policy", b"sandbox"))


class _Target(NamedTuple):
    sandbox: str | None
    port: str
    own_host: bool = False


def _by_host(connection: HTTPConnection) -> _Target | None:
    host = connection.headers.get("host", "").lower().partition(":")[0].removesuffix(".")
    label, _, domain = host.partition(".")
    if found := _LABEL.fullmatch(label):
        wildcard = service_of(connection).settings.wildcard_domain or "localhost"
        if domain in ("localhost", wildcard.lower().partition(":")[0]):
            return _Target(found[2], found[1], True)
    return None


def _by_request(connection: HTTPConnection) -> _Target | None:
    headers = connection.headers
    if id := headers.get("e2b-sandbox-id"):
        return _Target(id, headers.get("e2b-sandbox-port", str(DAEMON_PORT)))
    if connection.scope["path"] == "/files" and "signature" in connection.query_params:
        return _Target(None, str(DAEMON_PORT))
    return None


def _is_rest(connection: HTTPConnection) -> bool:
    path, headers = connection.scope["path"], connection.headers
    if path.startswith(_ONLY_OURS):
        return True
    ours = "x-api-key" in headers or headers.get("publisher") == "e2b"
    return ours and "open-sandbox-api-key" not in headers and bool(_MAYBE_OURS.fullmatch(path))


def _unauthorized(message: str) -> PinfoldError:
    return PinfoldError(message, "unauthorized")


def _signer(connection: HTTPConnection, id: str | None) -> str:
    """The sandbox whose token signed a file's URL. With E2B_SANDBOX_URL set, the URL names none."""
    service, query = service_of(connection), connection.query_params
    action = "write" if connection.scope.get("method") == "POST" else "read"
    head = f"{query.get('path', '')}:{action}:{query.get('username', '')}:"
    tail = ""
    if (expires := query.get("signature_expiration")) is not None:
        if not re.fullmatch(r"-?[0-9]{1,12}", expires) or int(expires) < time.time():
            raise _unauthorized("this URL's signature has expired")
        tail = f":{expires}"
    if id is None and service.replica:  # Anyone could make it try every sandbox of the cluster.
        raise _unauthorized(
            "on a cluster, a signed URL must name its sandbox: set the server's wildcard_domain, "
            "and use the host name that get_host(49983) gives"
        )
    start = hashlib.sha256(head.encode("utf-8", "replace"))
    here = ((managed.id, managed.token) for managed in service.lifecycle.managed.values())
    for candidate, token in [(id, service.signer.token(id))] if id else here:
        digest = start.copy()
        digest.update(f"{token}{tail}".encode())
        expected = "v1_" + base64.b64encode(digest.digest()).decode().rstrip("=")
        if tokens.same(query["signature"], expected):
            return candidate
    raise _unauthorized("this URL's signature is not that of a sandbox on this server")


def _has_traffic_token(connection: HTTPConnection, id: str) -> bool:
    token = service_of(connection).signer.traffic_token(id)
    return tokens.same(connection.headers.get(_TRAFFIC), token)


async def _admit(connection: HTTPConnection, id: str | None, port: int) -> ManagedSandbox:
    sandboxes, path = service_of(connection).sandboxes, connection.scope["path"]
    if id is None or (
        port == DAEMON_PORT and path == "/files" and "signature" in connection.query_params
    ):
        if "authorization" in connection.headers:
            raise _unauthorized("a signed URL names its user, so it takes no Authorization")
        return await sandboxes.reach_public(_signer(connection, id), paused_ok=True)
    # The SDKs send no other token with their calls about contexts, none of which runs code.
    contexts = port == INTERPRETER_PORT and path.startswith("/contexts")
    if contexts or port not in (DAEMON_PORT, INTERPRETER_PORT):
        if _has_traffic_token(connection, id):
            return await sandboxes.reach_public(id, paused_ok=True)
        if not contexts:
            managed = await sandboxes.reach_public(id, paused_ok=True)
            if not managed.record.request.secure_access:
                return managed
            if api_key(connection) is None:
                message = "this sandbox's ports need its token, in E2B-Traffic-Access-Token"
                raise PinfoldError(message, "forbidden")
    token = connection.headers.get("x-access-token")
    return await sandboxes.reach(id, key=api_key(connection), token=token, paused_ok=True)


async def _health(_: Request) -> Response:
    return Response(status_code=204)


async def _envs(request: Request) -> Response:
    managed = wire.managed_of(request)
    return wire.reply({**managed.handle.about.env, **wire.variables(managed)})


async def _metrics(request: Request) -> Response:
    now = (await History.of(service_of(request), wire.managed_of(request)).all())[-1]
    named = {re.sub("[A-Z]", r"_\g<0>", key).lower(): value for key, value in now.items()}
    return wire.reply(named | {"ts": now["timestampUnix"]})


async def _proxy(
    managed: ManagedSandbox, port: int, scope: Scope, receive: Receive, send: Send
) -> None:
    headers = [header for header in scope["headers"] if header[0] not in _PRIVATE_HEADERS]
    if mask := managed.record.request.extensions.get(wire.HOST_MASK):
        host = mask.replace("${PORT}", str(port)).encode("ascii", "replace")
        headers = [(name, host if name == b"host" else value) for name, value in headers]
    await endpoints.proxy(managed, port, b"", {**scope, "headers": headers}, receive, send)


class Dispatcher:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._rest = rest.create_app(service)
        health = Route("/health", _health)
        daemon = [
            *processes.routes,
            *files.routes,
            Route("/envs", _envs),
            Route("/metrics", _metrics),
        ]
        self._own = {
            DAEMON_PORT: Router([*daemon, health], redirect_slashes=False),
            INTERPRETER_PORT: Router([*code.routes, health], redirect_slashes=False),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        if (address := _by_host(connection)) is None:
            address = _by_request(connection)
            # What is addressed to a port in OpenSandbox's way belongs to the program there.
            if not (address or _is_rest(connection)) or endpoints.address_of(connection):
                return await self._app(scope, receive, send)
            if address is None:
                return await self._rest(scope, receive, send)
        enter = partial(self._answer, connection, address)
        if address.port == str(DAEMON_PORT) and "origin" in connection.headers:
            # No cookie opens it, so any page may try a token or a signed URL that it was given.
            anyone = dict.fromkeys(
                ("allow_origins", "allow_methods", "allow_headers", "expose_headers"), ("*",)
            )
            return await CORSMiddleware(enter, **anyone)(scope, receive, send)  # type: ignore[arg-type]
        return await enter(scope, receive, send)

    async def _answer(
        self,
        connection: HTTPConnection,
        address: _Target,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        begun = False

        async def noting(message: Message) -> None:
            nonlocal begun
            begun = True
            if not address.own_host and message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_NOT_THE_API]
            await send(message)

        try:
            await self._enter(connection, address, receive, noting)
        except Exception as error:
            if begun:
                raise
            status, _, message = wire.inside(error, scope.get(wire.MANAGED))
            await wire.failure(status, message)(scope, receive, send)

    async def _enter(
        self, connection: HTTPConnection, address: _Target, receive: Receive, send: Send
    ) -> None:
        if not re.fullmatch(r"[0-9]{1,5}", address.port) or not 0 < int(address.port) < 65536:
            raise InvalidError("a sandbox's port is a number from 1 to 65535")
        scope, port = connection.scope, int(address.port)
        if port in self._own:
            admit_by_key(connection)
        managed = await _admit(connection, address.sandbox, port)
        if port in self._own:
            admit(connection, managed.record.tenant)
            await managed.share.stagger()
        managed.touch()
        seconds = pausing.lifetime_on_use(self._service.settings, managed.record)
        if seconds and not (port in self._own and scope["path"] == "/health"):
            await self._service.sandboxes.ensure_running(managed.record.tenant, managed.id, seconds)
        if managed.record.state is Status.PAUSED:
            raise StateError("the sandbox is paused", "sandbox_paused")
        scope["tenant"], scope["path_params"] = managed.record.tenant, {"sandbox_id": managed.id}
        if port not in self._own:
            return await _proxy(managed, port, scope, receive, send)
        scope[wire.MANAGED] = managed
        return await self._own[port](scope, receive, send)
