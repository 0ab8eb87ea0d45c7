"""The routes that make, find, change and end sandboxes."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from pinfold.api.auth import ServiceOf, TenantOf
from pinfold.api.opensandbox import convert, schema, views
from pinfold.api.opensandbox.convert import Page, PageSize, States
from pinfold.api.parsing import Key, Map, Short, wanted_metadata
from pinfold.service.records.store import Query

router = APIRouter(tags=["Sandboxes"])


@router.post("/sandboxes", status_code=202, response_model=schema.CreateSandboxResponse)
async def create_sandbox(
    request: Request,
    service: ServiceOf,
    tenant: TenantOf,
    body: schema.CreateSandboxRequest,
    key: Key = None,
) -> Response:
    record = await service.sandboxes.create(tenant, convert.create_request(body), key)
    return views.answer(views.created(record), 202, f"{request.base_url}v1/sandboxes/{record.id}")


@router.get("/sandboxes", response_model=schema.ListSandboxesResponse)
async def list_sandboxes(
    service: ServiceOf,
    tenant: TenantOf,
    state: States = None,
    metadata: str | None = None,
    page: Page = 1,
    size: PageSize = 20,
) -> Response:
    query = Query(state or (), wanted_metadata(metadata), None, page, size)
    records, total = await service.store.sandboxes.page(tenant, query)
    items, pages = list(map(views.whole, records)), views.pagination(query, total)
    return views.answer(schema.ListSandboxesResponse(items=items, pagination=pages))


@router.get("/sandboxes/{sandbox_id}", response_model=schema.Sandbox)
async def get_sandbox(service: ServiceOf, tenant: TenantOf, sandbox_id: str) -> Response:
    return views.answer(views.whole(await service.sandboxes.get(tenant, sandbox_id)))


@router.delete("/sandboxes/{sandbox_id}", status_code=204)
async def delete_sandbox(service: ServiceOf, tenant: TenantOf, sandbox_id: str) -> None:
    await service.sandboxes.delete(tenant, sandbox_id)


@router.patch("/sandboxes/{sandbox_id}/metadata", response_model=schema.Sandbox)
async def patch_metadata(
    service: ServiceOf, tenant: TenantOf, sandbox_id: str, body: Map[Short, Short | None]
) -> Response:
    convert.check_labels(body)
    return views.answer(views.whole(await service.sandboxes.relabel(tenant, sandbox_id, body)))


@router.post("/sandboxes/{sandbox_id}/pause", status_code=202, response_class=Response)
async def pause_sandbox(service: ServiceOf, tenant: TenantOf, sandbox_id: str) -> None:
    await service.sandboxes.pause(tenant, sandbox_id)


@router.post("/sandboxes/{sandbox_id}/resume", status_code=202, response_class=Response)
async def resume_sandbox(service: ServiceOf, tenant: TenantOf, sandbox_id: str) -> None:
    await service.sandboxes.resume(tenant, sandbox_id)


@router.post("/sandboxes/{sandbox_id}/renew-expiration")
async def renew_sandbox(
    service: ServiceOf,
    tenant: TenantOf,
    sandbox_id: str,
    body: schema.RenewSandboxExpirationRequest,
) -> schema.RenewSandboxExpirationResponse:
    expires = body.expires_at.timestamp()
    await service.sandboxes.renew(tenant, sandbox_id, expires)
    return schema.RenewSandboxExpirationResponse(expires_at=views.moment(expires))


@router.post("/metrics/events", status_code=204)
async def report_metric(request: Request, _: TenantOf, body: schema.MetricsEvent) -> None:
    histogram = request.app.state.metrics.client_creates.labels(str(body.success).lower())
    histogram.observe(body.create_duration_ms / 1000)
