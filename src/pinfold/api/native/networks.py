"""Networks between a tenant's sandboxes.

Each route needs an API key. A sandbox's token would otherwise lead to the tenant's other sandboxes.
"""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter
from pydantic import Field

from pinfold.api.auth import ServiceOf, TenantOf
from pinfold.api.opensandbox import views
from pinfold.api.opensandbox.convert import Page, PageSize
from pinfold.api.parsing import Items, Short, Strict
from pinfold.service.records.model import NetworkRecord
from pinfold.service.records.store import Query

router = APIRouter(tags=["pinfold"])

_MEMBERSHIP = "/sandboxes/{sandbox_id}/pinfold/networks/{network_id}"


class NetworkRequest(Strict):
    subnet: Short | None = None
    beside: Short | None = Field(default=None, description="A network whose node its members share")


class JoinRequest(Strict):
    names: Items[Short] = Field([], description="An IPv4 address among them is its address")


def _view(record: NetworkRecord) -> dict[str, Any]:
    return {"id": record.id, "subnet": record.subnet, "createdAt": views.moment(record.created)}


@router.post("/pinfold/networks", status_code=201)
async def create_network(
    service: ServiceOf, tenant: TenantOf, body: NetworkRequest | None = None
) -> dict[str, Any]:
    return _view(await service.networks.create(tenant, **dict(body or NetworkRequest())))


@router.get("/pinfold/networks")
async def list_networks(
    service: ServiceOf, tenant: TenantOf, page: Page = 1, size: PageSize = 20
) -> dict[str, Any]:
    records, total = await service.store.networks.page(tenant, query := Query(page=page, size=size))
    return {"items": [*map(_view, records)], "pagination": views.pagination(query, total)}


@router.get("/pinfold/networks/{network_id}")
async def get_network(service: ServiceOf, tenant: TenantOf, network_id: str) -> dict[str, Any]:
    record, members = await service.networks.get(tenant, network_id)
    rows = [{"sandboxId": id, "address": at, "names": names} for id, at, names in members]
    return _view(record) | {"members": rows}


@router.delete("/pinfold/networks/{network_id}", status_code=204)
async def delete_network(service: ServiceOf, tenant: TenantOf, network_id: str) -> None:
    await service.networks.delete(tenant, network_id)


@router.put(_MEMBERSHIP)
async def join_network(
    service: ServiceOf,
    tenant: TenantOf,
    sandbox_id: str,
    network_id: str,
    body: JoinRequest | None = None,
) -> dict[str, Any]:
    names = body.names if body else []
    return {"address": await service.sandboxes.join(tenant, sandbox_id, network_id, names)}


@router.delete(_MEMBERSHIP, status_code=204)
async def leave_network(
    service: ServiceOf, tenant: TenantOf, sandbox_id: str, network_id: str
) -> None:
    await service.sandboxes.leave(tenant, sandbox_id, network_id)
