"""The REST API's sandboxes. To E2B's clients, one that has ended does not exist."""

from __future__ import annotations

import asyncio
import time
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from pinfold.api import errors
from pinfold.api.access import SandboxId
from pinfold.api.auth import ServiceOf, TenantOf, api_key, service_of
from pinfold.api.e2b import convert, network, views, wire
from pinfold.api.e2b.convert import NewSandbox, Seconds
from pinfold.api.e2b.metrics import History
from pinfold.api.e2b.wire import Model
from pinfold.api.parsing import MAX_PAGE, Key, wanted_metadata
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.managed.vaults import SandboxVault
from pinfold.service.node.checks import check_policy
from pinfold.service.records import store
from pinfold.service.records.model import Egress, SandboxRecord
from pinfold.service.records.states import ENDED, Status
from pinfold.service.tenants.fairness import compute
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, suppress_code
from pinfold.spec.network import Policy
from pinfold.spec.secrets import Vault

router = APIRouter()

MAX_FORKS = 20
_STATES = {
    "running": (Status.PENDING, Status.RUNNING, Status.PAUSING),
    "paused": (Status.PAUSED, Status.RESUMING),
}


class Timeout(Model):
    timeout: int = Field(ge=0, le=2**32)


class Refresh(Model):
    duration: Seconds = 60


class Connect(Model):
    timeout: Seconds | None = None
    memory: bool | None = None
    memory_mb: int | None = Field(default=None, alias="memoryMB")
    cpu_count: int | None = None


class Pause(Model):
    memory: bool | None = None
    require_healthy_guest: bool | None = None  # One that has stopped answering is never paused.


class Retention(Model):
    paused_retention_seconds: Seconds | None


class Fork(Model):
    timeout: Seconds | None = None
    count: int = Field(default=1, ge=1, le=MAX_FORKS)


class NetworkUpdate(network.Outbound):
    allow_internet_access: bool | None = None


async def settled(request: Request, id: str, *, paused_ok: bool = True) -> ManagedSandbox:
    """The caller's sandbox, once it is running or paused."""
    return await service_of(request).sandboxes.reach(id, key=api_key(request), paused_ok=paused_ok)


async def _present(request: Request, tenant: str, id: str) -> SandboxRecord:
    record = await service_of(request).sandboxes.get(tenant, id)
    if record.state in (*ENDED, Status.STOPPING):
        raise StateError(f"the sandbox is {record.state}: {record.message}", "sandbox_ended")
    return record


@router.post("/v2/sandboxes")
@router.post("/sandboxes")
async def create(
    request: Request,
    service: ServiceOf,
    tenant: TenantOf,
    body: NewSandbox,
    key: Key = None,
) -> Response:
    asked = await convert.create_request(service, tenant, body)
    secrets = await service.secrets.values(
        tenant, await compute(body.network.size(), body.network.references)
    )
    vault = await compute(body.network.size(), lambda: body.network.vault(secrets))
    record = await service.sandboxes.create(tenant, asked, key)
    if managed := service.sandboxes.managed(record.id):
        History.of(service, managed)
    if vault.bindings:
        try:
            await SandboxVault(await settled(request, record.id)).replace(vault)
        except PinfoldError:
            await service.sandboxes.delete(tenant, record.id)
            raise
    return wire.reply(views.connection(request, record), 201)


@router.get("/v2/sandboxes")
@router.get("/sandboxes")
async def list_all(
    request: Request,
    service: ServiceOf,
    tenant: TenantOf,
    metadata: str | None = None,
    state: Annotated[list[str] | None, Query()] = None,
    template: str | None = None,
    started_after: Annotated[datetime | None, Query(alias="startedAfter")] = None,
    order: Literal["asc", "desc"] = "desc",
    limit: Annotated[int | None, Query(ge=1, le=MAX_PAGE)] = None,
    next_token: Annotated[str | None, Query(alias="nextToken")] = None,
) -> Response:
    paged = request.scope["path"].startswith("/v2")  # The first version lists all that run.
    names = ",".join(state or (_STATES if paged else ["running"])).split(",")
    if not set(names) <= _STATES.keys():
        raise InvalidError("state is running, paused, or both")
    states = [each for name in names for each in _STATES[name]]
    query = store.Query(states, wanted_metadata(metadata), size=views.MAX_LISTED)
    # A time that was shown is rounded, and should still find its own sandbox.
    since = started_after.timestamp() - 1e-6 if started_after else 0
    records = [
        record
        for record in (await service.store.sandboxes.page(tenant, query))[0]
        if record.created >= since and template in (None, views.template_of(record))
    ]
    size = limit or (100 if paged else views.MAX_LISTED)
    return await views.page(records, views.listed, size, next_token, order == "asc")


@router.get("/sandboxes/metrics")
async def latest_metrics(
    request: Request, service: ServiceOf, _: TenantOf, sandbox_ids: Annotated[list[str], Query()]
) -> Response:
    if len(ids := set(",".join(sandbox_ids).split(","))) > MAX_PAGE:
        raise InvalidError(f"ask for at most {MAX_PAGE} sandboxes")
    found = {}
    for id in sorted(ids):
        with suppress_code("sandbox_not_found", "sandbox_ended"):
            found[id] = History.of(service, await settled(request, id))
    readings = await asyncio.gather(*(each.all() for each in found.values()))
    return wire.reply(
        {"sandboxes": {id: r[-1] for id, r in zip(found, readings, strict=True) if r}}
    )


@router.get("/sandboxes/{sandbox_id}")
async def get(request: Request, tenant: TenantOf, sandbox_id: SandboxId) -> Response:
    record = await _present(request, tenant, sandbox_id)
    detail = views.detail(request, record)
    if not (record.state is Status.PENDING or record.hibernated) and (
        gateway := (await settled(request, sandbox_id)).handle.gateway
    ):
        shown = network.view(gateway.policy, gateway.vault)
        shown["allowPublicTraffic"] = not record.request.secure_access
        if mask := record.request.extensions.get(wire.HOST_MASK):
            shown["maskRequestHost"] = mask
        detail |= {"network": shown, "allowInternetAccess": gateway.policy.default == "allow"}
    return wire.reply(detail)


@router.delete("/sandboxes/{sandbox_id}", status_code=204)
async def kill(request: Request, tenant: TenantOf, sandbox_id: SandboxId) -> None:
    await _present(request, tenant, sandbox_id)
    await service_of(request).sandboxes.delete(tenant, sandbox_id)


@router.post("/v2/sandboxes/{sandbox_id}/connect")
@router.post("/sandboxes/{sandbox_id}/connect")
@router.post("/sandboxes/{sandbox_id}/resume")
async def connect(
    request: Request, tenant: TenantOf, sandbox_id: SandboxId, body: Connect | None = None
) -> Response:
    body = body or Connect()
    if body.memory is False:
        raise convert.without_memory()
    if body.memory_mb is not None or body.cpu_count is not None:
        raise wire.lacking("resizing a sandbox", "Create one of the new size from a snapshot.")
    paused = (await settled(request, sandbox_id)).record.state is Status.PAUSED
    service = service_of(request)
    seconds = body.timeout or convert.usual_timeout(service)
    record = await service.sandboxes.ensure_running(tenant, sandbox_id, seconds)
    return wire.reply(views.connection(request, record), 201 if paused else 200)


@router.post("/sandboxes/{sandbox_id}/pause", status_code=204)
async def pause(
    request: Request, tenant: TenantOf, sandbox_id: SandboxId, body: Pause | None = None
) -> None:
    if body and body.memory is False:
        raise convert.without_memory()
    await settled(request, sandbox_id)  # The SDKs take any 409 for "already paused".
    await service_of(request).sandboxes.suspend(tenant, sandbox_id)


@router.put("/sandboxes/{sandbox_id}/paused-retention", status_code=204)
async def set_retention(
    request: Request, tenant: TenantOf, sandbox_id: SandboxId, body: Retention
) -> None:
    await settled(request, sandbox_id)
    await service_of(request).sandboxes.set_retention(
        tenant, sandbox_id, body.paused_retention_seconds
    )


@router.post("/sandboxes/{sandbox_id}/timeout", status_code=204)
async def set_timeout(
    request: Request, tenant: TenantOf, sandbox_id: SandboxId, body: Timeout
) -> None:
    await settled(request, sandbox_id, paused_ok=False)
    expires = time.time() + (body.timeout or 0.1)
    await service_of(request).sandboxes.renew(tenant, sandbox_id, expires)


@router.post("/sandboxes/{sandbox_id}/refreshes", status_code=204)
async def refresh(
    request: Request, tenant: TenantOf, sandbox_id: SandboxId, body: Refresh | None = None
) -> None:
    await settled(request, sandbox_id, paused_ok=False)
    await service_of(request).sandboxes.ensure_running(
        tenant, sandbox_id, (body or Refresh()).duration
    )


@router.put("/sandboxes/{sandbox_id}/network", status_code=204)
async def update_network(
    request: Request, tenant: TenantOf, sandbox_id: SandboxId, body: NetworkUpdate
) -> None:
    secrets = await service_of(request).secrets.values(
        tenant, await compute(body.size(), body.references)
    )

    def parse() -> tuple[Policy, Vault]:
        policy = (body.egress(body.allow_internet_access) or Egress()).policy()
        check_policy(service_of(request).settings, policy)
        return policy, body.vault(secrets)

    policy, vault = await compute(body.size(), parse)
    managed = await settled(request, sandbox_id)
    if vault.bindings and not managed.record.request.intercept:
        message = 'this sandbox trusts no CA of ours; create it with network={"rules": {}}'
        raise InvalidError(message, "vault_not_prepared")
    await service_of(request).sandboxes.require_loaded(managed)
    await SandboxVault(managed).replace(vault)
    await managed.box.replace_network_policy(policy)


@router.post("/sandboxes/{sandbox_id}/fork")
async def fork(
    request: Request, tenant: TenantOf, sandbox_id: SandboxId, body: Fork | None = None
) -> Response:
    asked = body or Fork()
    await settled(request, sandbox_id)

    def view(outcome: SandboxRecord | PinfoldError) -> dict[str, Any]:
        if not isinstance(outcome, PinfoldError):
            return {"sandbox": views.connection(request, outcome)}
        status, _, message = errors.describe(outcome)
        return {"error": {"code": status, "message": message}}

    fork_many = service_of(request).forks.fork_many
    outcomes = await fork_many(tenant, sandbox_id, asked.count, timeout=asked.timeout, live=None)
    return wire.reply([*map(view, outcomes)], 201)


@router.get("/sandboxes/{sandbox_id}/metrics")
async def metrics(
    request: Request, _: TenantOf, sandbox_id: SandboxId, start: int = 0, end: int = 2**62
) -> Response:
    readings = await History.of(service_of(request), await settled(request, sandbox_id)).all()
    return wire.reply([each for each in readings if start <= each["timestampUnix"] <= end])
