"""The REST API as an application, with snapshots, templates, and what we answer by refusing."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Request, Response

from pinfold.api import errors
from pinfold.api.access import SandboxId
from pinfold.api.auth import ServiceOf, TenantOf
from pinfold.api.e2b import convert, sandboxes, views, wire
from pinfold.api.errors import HttpError
from pinfold.api.framework import build_routes, new_app
from pinfold.api.parsing import MAX_PAGE, Filled, Model
from pinfold.service.core import Service
from pinfold.service.records import store
from pinfold.service.resources import origins

router = APIRouter()

_VOLUMES = "`pinfold volume` manages them, and volume_mounts takes their names."
_LACKING = {
    "templates": (
        "building or managing templates through E2B's API",
        "Build an image with `pinfold image build`, or take a snapshot, and give its name as the "
        "template.",
    ),
    "volume": ("E2B's volume API", _VOLUMES),
    "secrets": ("E2B's stored secrets", "network.rules adds a credential that no sandbox sees."),
    "logs": ("E2B's logs", "They are at /v1/sandboxes/ID/diagnostics/logs."),
}


class NewSnapshot(Model):
    name: Filled | None = None
    memory: bool | None = None


@router.post("/sandboxes/{sandbox_id}/snapshots")
async def take_snapshot(
    request: Request, service: ServiceOf, tenant: TenantOf, sandbox_id: SandboxId, body: NewSnapshot
) -> Response:
    if body.memory:
        instead = 'A snapshot holds files: use mode="filesystem". A pause keeps processes.'
        raise wire.lacking("a snapshot of memory", instead)
    await sandboxes.settled(request, sandbox_id)
    record = await service.snapshots.take(tenant, sandbox_id, body.name)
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


def _no_template() -> HttpError:
    return HttpError(404, "not_found", "there is no pool, template or snapshot of that name")


@router.get("/templates/aliases/{name:path}")
async def find_template(service: ServiceOf, tenant: TenantOf, name: str) -> Response:
    if name not in convert.BUILT_IN and not await origins.find(
        service.store, service.pools, tenant, name
    ):
        raise _no_template()
    return wire.reply({"templateID": name, "public": False})


@router.delete("/templates/{name:path}", status_code=204)
async def delete_snapshot(service: ServiceOf, tenant: TenantOf, name: str) -> None:
    if name == "tags":
        raise wire.lacking(*_LACKING["templates"], 501)
    if name.startswith("tpl_"):
        return await service.templates.delete(tenant, name)
    if not (found := await origins.snapshots_named(service.store, tenant, name)):
        raise _no_template()
    for record in found:
        await service.snapshots.delete(tenant, record.id)
    return None


@router.api_route("/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
async def refuse(path: str) -> None:
    for word, (what, instead) in _LACKING.items():
        if word in path:
            raise wire.lacking(what, instead, 501)
    raise wire.lacking("this route of E2B's", "docs/e2b.md lists what it has.", 501)


def _answer(error: Exception) -> Response:
    status, code, message = errors.describe(error)
    if code.startswith("IMAGE_"):
        message += " (A template is a pool, a snapshot or an image: see `pinfold image build`.)"
    return wire.failure(404 if code in ("SANDBOX_ENDED", "IMAGE_NOT_FOUND") else status, message)


def create_app(service: Service) -> FastAPI:
    app = new_app(service, _answer, openapi_url=None)
    app.include_router(sandboxes.router)
    app.include_router(router)
    build_routes(app)
    return app
