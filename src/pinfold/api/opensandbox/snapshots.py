"""The routes for snapshots."""

from __future__ import annotations

from typing import Annotated

import fastapi
from fastapi import APIRouter, Request, Response

from pinfold.api.auth import ServiceOf, TenantOf
from pinfold.api.opensandbox import schema, views
from pinfold.api.opensandbox.convert import Page, PageSize, States
from pinfold.service.records.model import SnapshotRecord
from pinfold.service.records.store import Query

router = APIRouter(tags=["Snapshots"])

_REASONS = {
    "Creating": "snapshot_accepted",
    "Ready": "snapshot_ready",
    "Failed": "snapshot_capture_failed",
}


def view(record: SnapshotRecord) -> schema.Snapshot:
    return schema.Snapshot(
        id=record.id,
        sandbox_id=record.sandbox,
        name=record.name,
        status=schema.SnapshotStatus(
            state=record.state,
            reason=_REASONS.get(record.state),
            message=record.message or None,
            last_transition_at=views.moment(record.changed),
        ),
        created_at=views.moment(record.created),
    )


@router.post("/sandboxes/{sandbox_id}/snapshots", status_code=202, response_model=schema.Snapshot)
async def create_snapshot(
    request: Request,
    service: ServiceOf,
    tenant: TenantOf,
    sandbox_id: str,
    body: schema.CreateSnapshotRequest | None = None,
    paused_ok: Annotated[bool, fastapi.Query(alias="pausedOk", include_in_schema=False)] = False,
) -> Response:
    """The specification refuses a paused sandbox. With `pausedOk`, the library asks for it."""
    name = body.name if body else None
    record = await service.snapshots.take(tenant, sandbox_id, name, paused_ok)
    return views.answer(view(record), 202, f"{request.base_url}v1/snapshots/{record.id}")


@router.get("/snapshots", response_model=schema.ListSnapshotsResponse)
async def list_snapshots(
    service: ServiceOf,
    tenant: TenantOf,
    sandbox: Annotated[str | None, fastapi.Query(alias="sandboxId")] = None,
    name: str | None = None,
    state: States = None,
    page: Page = 1,
    size: PageSize = 20,
) -> Response:
    query = Query(state or (), [] if name is None else [("name", name)], sandbox, page, size)
    records, total = await service.store.snapshots.page(tenant, query)
    items, pages = list(map(view, records)), views.pagination(query, total)
    return views.answer(schema.ListSnapshotsResponse(items=items, pagination=pages))


@router.get("/snapshots/{snapshot_id}", response_model=schema.Snapshot)
async def get_snapshot(service: ServiceOf, tenant: TenantOf, snapshot_id: str) -> Response:
    return views.answer(view(await service.store.snapshots.get(tenant, snapshot_id)))


@router.delete("/snapshots/{snapshot_id}", status_code=204)
async def delete_snapshot(service: ServiceOf, tenant: TenantOf, snapshot_id: str) -> None:
    await service.snapshots.delete(tenant, snapshot_id)
