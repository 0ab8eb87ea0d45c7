"""Addresses for a sandbox's ports, and the middleware that leads from them to the port."""

from __future__ import annotations

import re
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Path, Query, Request
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pinfold.api.access import TOKEN_HEADERS, SandboxId
from pinfold.api.auth import TenantOf, api_key, service_of
from pinfold.api.errors import HttpError
from pinfold.api.flow import allow_body
from pinfold.service import ports
from pinfold.service.core import Service
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.tenants import tokens
from pinfold.service.tenants.fairness import meter
from pinfold.spec.errors import InvalidError, PinfoldError

router = APIRouter(tags=["endpoints"])

SECURE_HEADER = "OpenSandbox-Secure-Access"

_PASS = r"[0-9a-z]{1,7}-[a-z2-7]{13}"
_BY_PATH = re.compile(
    rb"(?:/v1)?/sandboxes/([\w-]+)/(?:proxy|signed/([\w-]+))/([0-9]{1,5})(?=/|\Z)"
)
_BY_HOST = re.compile(rf"([0-9a-z-]+?)-([0-9]{{1,5}})(?:-({_PASS}))?")
_HOST = re.compile(r"([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?")


@router.get("/sandboxes/{sandbox_id}/endpoints/{port}")
async def get_endpoint(
    request: Request,
    tenant: TenantOf,
    sandbox_id: SandboxId,
    port: Annotated[int, Path(ge=1, le=65535)],
    use_server_proxy: bool = False,
    expires: Annotated[str | None, Query(pattern=r"^(0|[1-9][0-9]{0,19})$")] = None,
) -> dict[str, Any]:
    service = service_of(request)
    record = await service.sandboxes.get(tenant, sandbox_id)
    host = service.settings.public_host or request.headers.get("host", "")
    if not (parsed := _HOST.fullmatch(host)):
        raise InvalidError("the request's Host header is not a host and a port")
    headers, signed = {}, None
    if expires is not None:
        if use_server_proxy or port in TOKEN_HEADERS:
            raise InvalidError("expires is not for use_server_proxy, or for ports 44772 and 18080")
        signed = service.signer.sign(record.id, port, int(expires))
    elif port in TOKEN_HEADERS:
        headers = {TOKEN_HEADERS[port]: service.signer.token(record.id)}
    elif record.request.secure_access:
        headers = {SECURE_HEADER: service.signer.port_token(record.id)}
    domain = service.settings.wildcard_domain
    if domain and not use_server_proxy and port not in TOKEN_HEADERS:
        label = "-".join(filter(None, (record.id, str(port), signed)))
        endpoint = f"{label}.{domain}{'' if ':' in domain else parsed[2] or ''}"
    else:
        way = f"signed/{signed}" if signed else "proxy"
        endpoint = f"{host}/v1/sandboxes/{record.id}/{way}/{port}"
    return {"endpoint": endpoint, "headers": headers}


class _Address(NamedTuple):
    sandbox: str
    port: int
    signed: str | None
    prefix: bytes


def address_of(connection: HTTPConnection) -> _Address | None:
    """Where a request leads, or None if it is for the API itself."""
    if domain := service_of(connection).settings.wildcard_domain:
        host = connection.headers.get("host", "").lower().partition(":")[0].removesuffix(".")
        label = host.removesuffix("." + domain.lower().partition(":")[0])
        # The API never answers to such a name, where a sandbox's page has the same origin.
        if label != host and (found := _BY_HOST.fullmatch(label)):
            return _Address(found[1], int(found[2]), found[3], b"")
    if path := _BY_PATH.match(connection.scope["raw_path"]):
        signed, port = path[2].decode() if path[2] else None, int(path[3])
        if signed or port not in TOKEN_HEADERS:
            return _Address(path[1].decode(), port, signed, path[0])
    return None


async def _admit(connection: HTTPConnection, service: Service, address: _Address) -> ManagedSandbox:
    if not 0 < address.port < 65536 or address.port in TOKEN_HEADERS:
        raise HttpError(404, "NOT_FOUND", f"this address cannot lead to port {address.port}")
    if address.signed:
        service.signer.verify(address.sandbox, address.port, address.signed)
    managed = await service.sandboxes.reach_public(address.sandbox, paused_ok=True)
    if managed.record.request.secure_access and not address.signed:
        token = service.signer.port_token(managed.id)
        if not tokens.same(connection.headers.get(SECURE_HEADER), token):
            if (key := api_key(connection)) is None:
                message = f"this sandbox's ports need its {SECURE_HEADER} header or a signed link"
                raise PinfoldError(message, "unauthorized")
            await service.sandboxes.reach(managed.id, key=key, paused_ok=True)
    await service.sandboxes.require_awake(managed)
    managed.touch()
    return managed


def _without_scripts(send: Send) -> Send:
    """Even in an opaque origin, a script can make the address bar read `/console`."""

    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"].append((b"content-security-policy", b"script-src 'none'"))
        await send(message)

    return sending


async def proxy(
    managed: ManagedSandbox, port: int, prefix: bytes, scope: Scope, receive: Receive, send: Send
) -> None:
    """Pass a request that has been admitted to the program on a port. See `ports.ProxyRequest`."""
    service = service_of(HTTPConnection(scope))
    meter.get().charge_to(service.shares.of(managed.record.tenant, ports=True))
    service.shares.note_call(managed.record.tenant)

    def is_secret(value: str) -> bool:
        return tokens.same(value, managed.token) or service.keys.find(value) is not None

    forward = ports.forward_http if scope["type"] == "http" else ports.forward_websocket
    allow_body(scope, None)
    proxied = ports.ProxyRequest(managed.box, port, prefix, is_secret)
    with managed.attached(ports.ConnectionLimit, ports.ConnectionLimit):
        await forward(proxied, scope, receive, send)


class PortProxyMiddleware:
    """Takes every request for a port of a sandbox, before the API's routes can see it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        if (address := address_of(connection)) is None:
            if scope["path"].startswith("/sandboxes/") and _BY_PATH.match(scope["raw_path"]):
                scope["path"], scope["raw_path"] = "/v1" + scope["path"], b"/v1" + scope["raw_path"]
            return await self._app(scope, receive, send)
        service = service_of(connection)
        managed = await _admit(connection, service, address)
        bare = scope["raw_path"] == address.prefix and scope.get("method") == "GET"
        if bare and "text/html" in connection.headers.get("accept", ""):
            # Or the page's relative links would lose the port.
            moved = (address.prefix + ports.target_of(scope, address.prefix)).decode("latin-1")
            return await RedirectResponse(moved)(scope, receive, send)
        if address.prefix and service.settings.wildcard_domain:  # Pages have a better place.
            send = _without_scripts(send)
        return await proxy(managed, address.port, address.prefix, scope, receive, send)
