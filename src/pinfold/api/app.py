"""The application: every dialect's routes over one service."""

from __future__ import annotations

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.middleware import Middleware

from pinfold import __version__
from pinfold.api import endpoints, errors
from pinfold.api.access import EGRESS_PORT, EXECD_PORT
from pinfold.api.auth import ServiceOf, admit, api_key
from pinfold.api.console import routes as console
from pinfold.api.console.sockets import BrowserTokens
from pinfold.api.e2b.dispatch import Dispatcher
from pinfold.api.forwarding import Declining, Forwarding
from pinfold.api.framework import build_routes, new_app
from pinfold.api.metrics import Metrics
from pinfold.api.middleware import RequestMiddleware
from pinfold.api.native import images, networks, sockets, watching
from pinfold.api.native import routes as native
from pinfold.api.opensandbox import (
    commands,
    diagnostics,
    egress,
    execd,
    pools,
    sandboxes,
    snapshots,
    templates,
    vault,
)
from pinfold.api.opensandbox.schema import ErrorResponse
from pinfold.service.core import Service

_own = APIRouter(tags=["Server"])


@_own.get("/health")
async def health() -> dict[str, str]:
    return {"status": "healthy"}


@_own.get("/version")
async def version() -> dict[str, str]:
    return {"name": "pinfold", "version": __version__}


@_own.get("/metrics", response_class=Response)
async def metrics(request: Request, service: ServiceOf) -> Response:
    """Needs an API key, which may be given as a bearer token."""
    bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
    admit(request, service.keys.tenant(api_key(request) or bearer))
    return Response(request.app.state.metrics.text(), media_type=CONTENT_TYPE_LATEST)


def create_app(service: Service) -> FastAPI:
    metrics = Metrics(service)
    app = new_app(
        service,
        errors.response,
        title="Pinfold",
        version=__version__,
        responses={"4XX": {"model": ErrorResponse}},
        middleware=_middleware(service, metrics),
    )
    app.state.metrics = metrics
    _route(app)
    build_routes(app)
    return app


def _middleware(service: Service, metrics: Metrics) -> list[Middleware]:
    """Outermost first."""
    layers = [Middleware(RequestMiddleware, service, metrics)]
    if service.replica:
        layers.append(Middleware(Forwarding, service.replica))
    elif service.settings.role == "node":
        layers.append(Middleware(Declining))
    doors = (
        Middleware(Dispatcher, service),
        Middleware(BrowserTokens),
        Middleware(endpoints.PortProxyMiddleware),
    )
    return [*layers, *doors]


def _route(app: FastAPI) -> None:
    """Routes are tried in order, and each miss costs, so the most used come first."""
    lifecycle = [each.router for each in (sandboxes, snapshots, templates, pools, diagnostics)]
    sandbox = "/sandboxes/{sandbox_id}"
    daemon, sidecar = (f"/v1{sandbox}/proxy/{port}" for port in (EXECD_PORT, EGRESS_PORT))
    app.include_router(commands.router, prefix=daemon, tags=["execd"])
    for router in (endpoints.router, *lifecycle):
        app.include_router(router, prefix="/v1")
    app.include_router(execd.router, prefix=daemon)
    app.include_router(egress.router, prefix=f"/v1{sandbox}/networkpolicy")
    app.include_router(egress.router, prefix=f"{sidecar}/policy")
    app.include_router(vault.router, prefix=f"{sidecar}/credential-vault")
    app.include_router(vault.router, prefix=f"/v1{sandbox}/credential-vault")
    for router in (native.router, sockets.router, watching.router):
        app.include_router(router, prefix=f"/v1{sandbox}/pinfold")
    for router in (images.router, watching.listing):
        app.include_router(router, prefix="/v1/pinfold")
    app.include_router(networks.router, prefix="/v1")
    app.include_router(console.router)
    app.include_router(_own)
    # Clients differ on whether they send /v1.
    app.include_router(_own, prefix="/v1", include_in_schema=False)
    app.include_router(egress.router, prefix=f"{sandbox}/networkpolicy", include_in_schema=False)
    for router in (endpoints.router, *lifecycle):
        app.include_router(router, include_in_schema=False)
