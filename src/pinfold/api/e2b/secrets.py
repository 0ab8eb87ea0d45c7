"""The REST API's stored secrets. No answer has a value."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import Field

from pinfold.api.auth import ServiceOf, TenantOf
from pinfold.api.e2b import views, wire
from pinfold.api.e2b.wire import Model
from pinfold.api.parsing import MAX_PAGE, Filled, Pairs
from pinfold.service.records.model import SecretRecord

router = APIRouter()

MAX_SECRET = 16 * 1024


class Update(Model):
    value: str = Field(min_length=1, max_length=MAX_SECRET, repr=False)
    metadata: Pairs | None = None


class NewSecret(Update):
    name: Filled
    randomized_placeholder: bool = False


def _view(record: SecretRecord, placeholder: bool = False) -> dict[str, Any]:
    return {
        "secretID": record.id,
        "name": record.name,
        "currentVersion": record.version,
        "metadata": record.metadata,
        "createdAt": wire.moment(record.created),
        "updatedAt": wire.moment(record.changed),
        "randomizedPlaceholder": record.reference != record.name,
    } | ({"placeholder": f"${{e2b.secrets.{record.reference}}}"} if placeholder else {})


@router.post("/secrets")
async def create(service: ServiceOf, tenant: TenantOf, body: NewSecret) -> Response:
    asked = body.name, body.value, body.metadata or {}, body.randomized_placeholder
    return wire.reply(_view(await service.secrets.create(tenant, *asked), True), 201)


@router.get("/secrets")
async def list_all(
    service: ServiceOf,
    tenant: TenantOf,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
    after: Annotated[str | None, Query(alias="nextToken")] = None,
) -> Response:
    return await views.page(await service.store.secrets.unended(tenant=tenant), _view, limit, after)


@router.get("/secrets/{ref}")
async def get(
    service: ServiceOf,
    tenant: TenantOf,
    ref: str,
    placeholder: Annotated[bool, Query(alias="includePlaceholder")] = True,
) -> Response:
    return wire.reply(_view(await service.secrets.get(tenant, ref), placeholder))


@router.post("/secrets/{ref}")
async def update(service: ServiceOf, tenant: TenantOf, ref: str, body: Update) -> Response:
    return wire.reply(
        _view(await service.secrets.update(tenant, ref, body.value, body.metadata), True)
    )


@router.delete("/secrets/{ref}", status_code=204)
async def delete(service: ServiceOf, tenant: TenantOf, ref: str) -> None:
    await service.store.secrets.remove((await service.secrets.get(tenant, ref)).id)
