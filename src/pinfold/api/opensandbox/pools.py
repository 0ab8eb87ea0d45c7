"""The routes for pools."""

from __future__ import annotations

from fastapi import APIRouter, Response

from pinfold.api.auth import ServiceOf, TenantOf
from pinfold.api.opensandbox import convert, schema, views
from pinfold.service.core import Service
from pinfold.service.records.model import PoolRecord, PoolSize, SandboxTemplate
from pinfold.service.resources.pools import pool_record

router = APIRouter(tags=["Pools"])


def _size(spec: schema.PoolCapacitySpec) -> PoolSize:
    return PoolSize(
        warm=max(spec.buffer_min, min(spec.pool_min, spec.buffer_max)), most=spec.pool_max
    )


async def _view(service: Service, record: PoolRecord) -> schema.PoolResponse:
    warm, in_use = await service.pools.counts(record)
    size = record.size
    most = max(size.warm, service.settings.max_sandboxes if size.most is None else size.most)
    configured = {"buffer_min": size.warm, "buffer_max": size.warm, "pool_max": min(most, 10**6)}
    return schema.PoolResponse(
        name=record.name,
        capacity_spec=schema.PoolCapacitySpec(**record.remarks or configured),
        status=schema.PoolStatus(
            total=warm + in_use, allocated=in_use, available=warm, message=record.message or None
        ),
        created_at=views.moment(record.created),
    )


@router.post("/pools", status_code=201, response_model=schema.PoolResponse)
async def create_pool(
    service: ServiceOf, tenant: TenantOf, body: schema.CreatePoolRequest
) -> Response:
    template, spec = body.template, body.capacity_spec
    limits, gpus = convert.resources(template.resource_limits)
    fixed = SandboxTemplate(
        image=template.image,
        snapshot=template.snapshot_id,
        entrypoint=tuple(template.entrypoint or ()) or None,
        env=template.env or {},
        limits=limits,
        gpus=gpus,
        egress=convert.egress(template.network_policy),
    )
    record = pool_record(tenant, body.name, fixed, _size(spec)).but(remarks=dict(spec))
    await service.pools.create(record)
    return views.answer(await _view(service, record), 201)


@router.get("/pools", response_model=schema.ListPoolsResponse)
async def list_pools(service: ServiceOf, tenant: TenantOf) -> Response:
    items = [await _view(service, record) for record in await service.pools.all(tenant)]
    return views.answer(schema.ListPoolsResponse(items=items))


@router.get("/pools/{name}", response_model=schema.PoolResponse)
async def get_pool(service: ServiceOf, tenant: TenantOf, name: str) -> Response:
    return views.answer(await _view(service, await service.pools.get(tenant, name)))


@router.put("/pools/{name}", response_model=schema.PoolResponse)
async def resize_pool(
    service: ServiceOf, tenant: TenantOf, name: str, body: schema.UpdatePoolRequest
) -> Response:
    spec = body.capacity_spec
    record = await service.pools.resize(tenant, name, _size(spec), dict(spec))
    return views.answer(await _view(service, record))


@router.delete("/pools/{name}", status_code=204)
async def delete_pool(service: ServiceOf, tenant: TenantOf, name: str) -> None:
    await service.pools.delete(tenant, name)
