"""What a console needs beyond OpenSandbox's routes. Only asking for terminals counts as use."""

from __future__ import annotations

from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Request
from pydantic import Field

from pinfold.api.access import Reached, ReachedEvenPaused, SandboxId
from pinfold.api.auth import ServiceOf, TenantOf, service_of
from pinfold.api.opensandbox import views
from pinfold.api.opensandbox.convert import Page, PageSize, States
from pinfold.api.parsing import Strict
from pinfold.concurrency.waiting import offload
from pinfold.service.files.listening import listening_ports
from pinfold.service.processes.table import Kind, ProcessTable
from pinfold.service.records.model import SandboxRecord
from pinfold.service.records.states import Status
from pinfold.service.records.store import Query
from pinfold.spec.errors import StateError

listing, router = APIRouter(tags=["pinfold"]), APIRouter(tags=["pinfold"])

MAX_JUDGED = 200


class Destination(Strict):
    host: Annotated[str, Field(max_length=300)]
    port: Annotated[int | None, Field(ge=0, le=65535)] = None
    address: Annotated[str | None, Field(max_length=64)] = None


class Destinations(Strict):
    targets: Annotated[list[Destination], Field(max_length=MAX_JUDGED)]

    def rows(self) -> list[tuple[str, int | None, str | None]]:
        return [(each.host, each.port, each.address) for each in self.targets]


def _view(record: SandboxRecord) -> dict[str, Any]:
    return views.sandbox(record) | {"hibernated": bool(record.hibernated)}


@listing.get("/sandboxes")
async def list_with_killed(
    service: ServiceOf, tenant: TenantOf, state: States = None, page: Page = 1, size: PageSize = 20
) -> dict[str, Any]:
    """As OpenSandbox's list, with those that `/kill` has ended."""
    query = Query(state or (), page=page, size=size, remembered=True)
    records, total = await service.store.sandboxes.page(tenant, query)
    return {"items": [*map(_view, records)], "pagination": views.pagination(query, total)}


@router.get("/record")
async def describe_record(
    service: ServiceOf, tenant: TenantOf, sandbox_id: SandboxId
) -> dict[str, Any]:
    """The sandbox, with its events and what `/changes` counts from."""
    record = await service.sandboxes.recall(tenant, sandbox_id)
    events = [{"time": views.moment(each.time), "text": each.text} for each in record.events]
    return _view(record) | {"events": events, "changesSince": record.baseline or "the start"}


@router.post("/kill", status_code=204)
async def kill(service: ServiceOf, tenant: TenantOf, sandbox_id: SandboxId) -> None:
    """Delete it, but keep its `/record` and `/logs` for as long as those of any that has ended."""
    await service.sandboxes.kill(tenant, sandbox_id)


@router.delete("/record", status_code=204)
async def forget(service: ServiceOf, tenant: TenantOf, sandbox_id: SandboxId) -> None:
    await service.sandboxes.forget(tenant, sandbox_id)


@router.get("/ports")
async def ports(request: Request, tenant: TenantOf, sandbox_id: SandboxId) -> dict[str, Any]:
    """The TCP ports on which its programs listen."""
    sandboxes, found = service_of(request).sandboxes, []
    if (await sandboxes.get(tenant, sandbox_id)).state is Status.RUNNING:
        with suppress(StateError):  # It was paused or ended meanwhile.
            found = await listening_ports(
                (await sandboxes.reach_public(sandbox_id, paused_ok=True)).box
            )
    return {"items": [{"port": port} for port in found]}


async def terminals_of(table: ProcessTable) -> dict[str, Any]:
    found = sorted((await table.running(Kind.TERMINAL)).items(), key=lambda each: each[1].started)
    return {"items": [{"id": id, "startedAt": views.rfc3339(each.started)} for id, each in found]}


@router.get("/terminals")
async def terminals(managed: Reached) -> dict[str, Any]:
    """Those that run, oldest first."""
    return await terminals_of(managed.part(ProcessTable))


@router.post("/verdicts")
async def verdicts(managed: ReachedEvenPaused, body: Destinations) -> dict[str, Any]:
    """Whether the policy would allow each now. Nothing is looked up, dialled or logged."""
    gateway, rows = managed.handle.gateway, body.rows()
    assert gateway, "a server gives every sandbox a policy"
    return {"allowed": await offload(lambda: [gateway.would_allow(*row) for row in rows])}
