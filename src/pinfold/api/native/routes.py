"""Exact results, git, patches, changes, forks, rollbacks and the network log."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response
from pydantic import Field

from pinfold.api.access import Reached, ReachedEvenPaused, SandboxId
from pinfold.api.auth import TenantOf, service_of
from pinfold.api.flow import allow_body
from pinfold.api.native import results
from pinfold.api.opensandbox import snapshots, views
from pinfold.api.opensandbox.egress import checked_rules, status_of
from pinfold.api.opensandbox.schema import CreateSnapshotRequest, NetworkRule
from pinfold.api.parsing import Items, Key, Map, Strict
from pinfold.api.streaming import INERT, json_array
from pinfold.concurrency.waiting import offload
from pinfold.service.managed.gauges import Gauges
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.processes.table import id_for_key
from pinfold.service.records.states import Status
from pinfold.spec.errors import PinfoldError, StateError
from pinfold.spec.limits import MAX_FORKS
from pinfold.spec.network import NetworkLog
from pinfold.spec.values import Change

router = APIRouter(tags=["pinfold"])

MAX_DIFF = 64 << 20


class _Invocation(Strict):
    cwd: str | None = None
    env: Map[str, str] | None = None
    stdin: str | None = None
    timeout: float | None = Field(None, description="Seconds")


class RunRequest(_Invocation):
    command: str | Items[str]
    user: str | int | None = None


class GitRequest(_Invocation):
    args: Items[str]


class PolicyChange(Strict):
    rules: Items[NetworkRule] = Field([])
    remove: Items[str] = Field([])


class ForkRequest(Strict):
    timeout: Annotated[int | None, Field(ge=60, le=2**31, description="Seconds")] = None
    metadata: Map[str, str] | None = None
    live: Annotated[bool, Field(description="Copy its processes and memory too")] = False


class ForksRequest(ForkRequest):
    count: Annotated[int, Field(ge=1, le=MAX_FORKS)]


class RollbackRequest(Strict):
    snapshot_id: str = Field(alias="snapshotId")


def _row(value: object) -> bytes:
    # In ASCII, where the bytes of a name that is not UTF-8 survive as lone surrogates.
    return json.dumps(value).encode()


async def changes_reply(changes: list[Change]) -> Response:
    return await json_array((_row(each._asdict()) for each in changes), b'{"changes": ', b"}")


@router.get("")
async def describe(managed: ReachedEvenPaused) -> dict[str, Any]:
    about = managed.handle.about
    command = [*about.entrypoint, *about.cmd]
    return {"id": managed.id, "workspace": about.workspace, "command": command}


@router.post("/run")
async def run(managed: Reached, body: RunRequest, key: Key = None) -> Response:
    most = results.output_limit()
    return results.reply(await managed.box.run(**dict(body), id=id_for_key(key), max_output=most))


@router.post("/git")
async def git(managed: Reached, body: GitRequest, key: Key = None) -> Response:
    settings = body.model_dump(exclude={"args"})
    settings["max_output"] = results.output_limit()
    return results.reply(await managed.box.git(*body.args, **settings, id=id_for_key(key)))


@router.post("/patch")
async def patch(request: Request, managed: Reached, key: Key = None) -> Response:
    """The body is the diff itself."""
    allow_body(request.scope, MAX_DIFF)
    return await changes_reply(await managed.box.patch(await request.body(), id=id_for_key(key)))


async def _stored(request: Request, managed: ManagedSandbox, snapshot: str | None) -> str | None:
    node, tenant = service_of(request).node, managed.record.tenant
    return None if snapshot is None else await node.stored_snapshot(tenant, snapshot)


@router.get("/changes")
async def changes(
    request: Request, managed: ReachedEvenPaused, since: str | None = None
) -> Response:
    since = await _stored(request, managed, since)
    return await changes_reply(await managed.box.changes(since))


@router.get("/diff", response_class=Response)
async def diff(
    request: Request, managed: ReachedEvenPaused, path: str, since: str | None = None
) -> Response:
    """One path of `/changes`, in git's format."""
    since = await _stored(request, managed, since)
    # Parsed again, so that a name that is not UTF-8 can be asked for by its bytes.
    query = request.scope["query_string"].decode(errors="surrogateescape")
    path = dict(parse_qsl(query, errors="surrogateescape")).get("path", path)
    text = await offload(lambda: managed.handle.diff(path, since))
    return Response(text, headers=INERT, media_type="text/plain")


@router.get("/gauges")
async def gauges(request: Request, tenant: TenantOf, sandbox_id: SandboxId) -> dict[str, Any]:
    """For dashboards: reading it is no use of the sandbox, and so puts off no expiry."""
    sandboxes, found = service_of(request).sandboxes, None
    if (await sandboxes.get(tenant, sandbox_id)).state is Status.RUNNING:
        with suppress(StateError):  # It was paused or ended meanwhile.
            found = await (await sandboxes.reach_public(sandbox_id)).part(Gauges).read()
    if found is None:
        return {"running": False}
    return {
        "running": True,
        "cpus": found.cpus,
        "cpuPercent": found.cpu_percent,
        "memoryBytes": found.memory_bytes,
        "memoryLimitBytes": found.memory_limit,
    }


@router.get("/usage")
async def usage(managed: ReachedEvenPaused) -> dict[str, Any]:
    used = await managed.box.usage()
    return {
        "cpuSeconds": used.cpu_seconds,
        "memoryBytes": used.memory_bytes,
        "memoryPeakBytes": used.memory_peak_bytes,
        "pids": used.pids,
        "diskBytes": used.disk_bytes,
    }


@router.get("/network-log")
async def network_log(managed: ReachedEvenPaused) -> Response:
    return await log_reply(await managed.box.network_log())


async def log_reply(log: NetworkLog) -> Response:
    rows = (_row(vars(event)) for event in log)
    return await json_array(rows, b'{"events": ', b', "dropped": %d}' % log.dropped)


@router.patch("/network-policy")
async def change_policy(
    request: Request, managed: ReachedEvenPaused, body: PolicyChange
) -> dict[str, Any]:
    """Removes and adds in one step, so that no connection meets half of the change."""
    rules = await checked_rules(request, body.rules)
    return status_of(await managed.box.patch_network_policy(rules, remove=body.remove))


@router.get("/logs")
async def logs(request: Request, tenant: TenantOf, sandbox_id: SandboxId) -> Response:
    """The entrypoint's latest output, byte for byte."""
    output = await service_of(request).sandboxes.logs(tenant, sandbox_id)
    return Response(output, headers=INERT, media_type="text/plain")


@router.post("/fork", status_code=201)
async def fork(
    request: Request, tenant: TenantOf, sandbox_id: SandboxId, body: ForkRequest | None = None
) -> dict[str, Any]:
    forks = service_of(request).forks
    return views.sandbox(await forks.fork(tenant, sandbox_id, **dict(body or ForkRequest())))


@router.post("/forks", status_code=201)
async def forks(
    request: Request, tenant: TenantOf, sandbox_id: SandboxId, body: ForksRequest
) -> dict[str, Any]:
    """Several forks of one instant. If one cannot start, none is left."""
    sandboxes = service_of(request).sandboxes
    outcomes = await service_of(request).forks.fork_many(tenant, sandbox_id, **dict(body))
    made = [each for each in outcomes if not isinstance(each, PinfoldError)]
    for failure in (each for each in outcomes if isinstance(each, PinfoldError)):
        for record in made:
            with suppress(PinfoldError):  # It has ended by itself.
                await sandboxes.delete(tenant, record.id)
        raise failure
    return {"items": [*map(views.sandbox, made)]}


@router.post("/live-snapshots", status_code=202)
async def take_live_snapshot(
    request: Request,
    tenant: TenantOf,
    sandbox_id: SandboxId,
    body: CreateSnapshotRequest | None = None,
) -> Response:
    """A snapshot that also has the sandbox's processes and memory."""
    take, name = service_of(request).snapshots.take, body.name if body else None
    return views.answer(snapshots.view(await take(tenant, sandbox_id, name, True, live=True)), 202)


@router.post("/hibernate", status_code=204)
async def hibernate(request: Request, tenant: TenantOf, sandbox_id: SandboxId) -> None:
    """Pause it by writing it to disk. It is resumed like any other."""
    await service_of(request).sandboxes.hibernate(tenant, sandbox_id)


@router.post("/rollback")
async def rollback(
    request: Request, tenant: TenantOf, sandbox_id: SandboxId, body: RollbackRequest
) -> dict[str, Any]:
    sandboxes = service_of(request).sandboxes
    return views.sandbox(await sandboxes.rollback(tenant, sandbox_id, body.snapshot_id))
