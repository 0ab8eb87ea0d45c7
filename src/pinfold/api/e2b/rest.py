"""The REST API as an application, with snapshots, and what we answer by refusing."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Request, Response

from pinfold.api import errors
from pinfold.api.access import SandboxId
from pinfold.api.auth import ServiceOf, TenantOf
from pinfold.api.e2b import sandboxes, secrets, templates, views, volumes, wire
from pinfold.api.e2b.wire import Model
from pinfold.api.errors import HttpError
from pinfold.api.framework import build_routes, new_app
from pinfold.api.parsing import MAX_PAGE, Filled
from pinfold.service.core import Service
from pinfold.service.records import store

router = APIRouter()


class NewSnapshot(Model):
    name: Filled | None = None
    memory: bool | None = None


@router.post("/sandboxes/{sandbox_id}/snapshots")
async def take_snapshot(
    request: Request, service: ServiceOf, tenant: TenantOf, sandbox_id: SandboxId, body: NewSnapshot
) -> Response:
    managed = await sandboxes.settled(request, sandbox_id)
    if body.memory and managed.started and not managed.handle.can_be_live:
        instead = 'Use mode="filesystem", or a pause, or a server whose runtime can save memory.'
        raise wire.lacking("a snapshot of memory here", instead)
    record = await service.snapshots.take(tenant, sandbox_id, body.name, live=bool(body.memory))
    if record.state == "Failed":
        raise HttpError(500, "snapshot_failed", record.message)
    return wire.reply(views.snapshot(record), 201)


@router.get("/snapshots")
async def list_snapshots(
    service: ServiceOf,
    tenant: TenantOf,
    sandbox: Annotated[str | None, Query(alias="sandboxID")] = None,
    name: str | None = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
    next_token: Annotated[str | None, Query(alias="nextToken")] = None,
) -> Response:
    query = store.Query(("Creating", "Ready"), handle=sandbox, size=views.MAX_LISTED)
    records = (await service.store.snapshots.page(tenant, query))[0]
    wanted = [record for record in records if name in (None, record.name, record.id)]
    return await views.page(wanted, views.snapshot, limit, next_token)


@router.api_route("/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
async def refuse(path: str) -> None:
    if path.endswith("/logs"):
        raise wire.lacking("E2B's logs", "They are at /v1/sandboxes/ID/diagnostics/logs.", 501)
    raise wire.lacking("this route of E2B's", "docs/reference/e2b.md lists what it has.", 501)


def _answer(error: Exception) -> Response:
    status, code, message = errors.describe(error)
    if code.startswith("IMAGE_"):
        message += " (A template is a pool, a snapshot, a build or an image: "
        message += "see `pinfold image build`.)"
    status = 409 if code == "VOLUME_EXISTS" else status
    return wire.failure(404 if code in ("SANDBOX_ENDED", "IMAGE_NOT_FOUND") else status, message)


def create_app(service: Service) -> FastAPI:
    app = new_app(service, _answer, openapi_url=None)
    for part in (sandboxes, templates, volumes, secrets):
        app.include_router(part.router)
    app.include_router(router)
    build_routes(app)
    return app
