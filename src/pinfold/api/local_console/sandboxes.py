"""A server's routes for sandboxes and snapshots, as far as named sandboxes have them."""

from __future__ import annotations

import time
from collections import deque
from contextlib import closing, suppress
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import APIRouter, Header, Request, Response

from pinfold.api.access import EXECD_PORT, TOKEN_HEADERS
from pinfold.api.local_console.opened import Named, Running
from pinfold.api.native.routes import PolicyChange, RollbackRequest, changes_reply, log_reply
from pinfold.api.native.watching import Destinations, terminals_of
from pinfold.api.opensandbox import views
from pinfold.api.opensandbox.convert import Page, PageSize, States, rules_of
from pinfold.api.opensandbox.egress import status_of
from pinfold.api.opensandbox.schema import CreateSnapshotRequest
from pinfold.api.parsing import Strict
from pinfold.api.streaming import INERT
from pinfold.backends.local.snapshots import Snapshot
from pinfold.backends.named.backend import NamedBackend
from pinfold.backends.named.store import Info
from pinfold.concurrency.waiting import offload
from pinfold.service.files.listening import listening_ports
from pinfold.service.managed.gauges import allowance
from pinfold.service.records import store
from pinfold.spec.checks import check_port, check_snapshot_ref
from pinfold.spec.errors import StateError
from pinfold.spec.limits import parse_limits
from pinfold.spec.network import Rule
from pinfold.spec.states import State

listing, router = APIRouter(), APIRouter()

_LOG_PIECES, _LOG_BYTES = 4096, 256 * 1024
_SAMPLE = 0.1  # Seconds over which the CPU's share is taken.
_READY = {"state": "Ready"}


class NewName(Strict):
    name: str


class Publish(Strict):
    port: int


def _paged(rows: list[dict[str, Any]], page: int, size: int) -> dict[str, Any]:
    pages = views.pagination(store.Query(page=page, size=size), len(rows))
    return {"items": rows[(page - 1) * size : page * size], "pagination": pages}


def view(info: Info) -> dict[str, Any]:
    settings, main, status = info.stored["settings"], info.stored["entrypoint"], info.status
    image = info.stored["base"]["image"] if info.name else None
    state = "Stopped" if info.state is State.CREATED else info.state.title()
    facts = {name: settings[name] for name in ("workspace", "runtime") if settings.get(name)}
    return {
        "id": info.id,
        "status": {"state": state, "message": status.get("error") or None},
        "metadata": info.stored["labels"] | ({"name": info.name} if info.name else {}),
        "extensions": facts,
        "entrypoint": main["command"] if main else [],
        "createdAt": views.moment(info.stored["created"]),
        "image": {"uri": settings["image"] or (image[7:19] if image else "host")},
        "hibernated": info.is_hibernated,
        "lasts": bool(info.name),
        "review": bool(info.name and settings["review"]),
    }


@listing.get("/pinfold/sandboxes")
def list_all(state: States = None, page: Page = 1, size: PageSize = 20) -> dict[str, Any]:
    rows = map(view, reversed(NamedBackend().list()))
    return _paged([row for row in rows if not state or row["status"]["state"] in state], page, size)


@listing.get("/snapshots")
def list_snapshots(page: Page = 1, size: PageSize = 20) -> dict[str, Any]:
    """None knows which sandbox it is of."""
    rows = [
        {"id": s.id, "name": s.name, "createdAt": views.moment(s.created), "status": _READY}
        for s in Snapshot.all()
    ]
    return _paged(rows, page, size)


@listing.delete("/snapshots/{snapshot_id}", status_code=204)
def delete_snapshot(snapshot_id: str) -> None:
    Snapshot(snapshot_id).delete()


@router.get("/pinfold/record")
def record(handle: Named) -> dict[str, Any]:
    stored, status = (info := handle.info()).stored, info.status
    times = {"Created": stored["created"], "Started": status.get("started")}
    times["Stopped"] = status.get("finished") if info.state is State.STOPPED else None
    events = [{"time": views.moment(at), "text": what} for what, at in times.items() if at]
    since = "the start" if stored.get("files", "files-1") == "files-1" else "the last rollback"
    return view(info) | {"events": events, "changesSince": since}


@router.get("/pinfold")
def describe(opened: Running) -> dict[str, Any]:
    return {"workspace": opened.box.workspace}


@router.get("/pinfold/logs")
def logs(handle: Named) -> Response:
    pieces = deque((piece.data for piece in handle.output()), _LOG_PIECES)
    return Response(b"".join(pieces)[-_LOG_BYTES:], headers=INERT, media_type="text/plain")


@router.get("/pinfold/gauges")
def gauges(handle: Named) -> dict[str, Any]:
    with suppress(StateError):
        if (info := handle.info()).state is State.RUNNING:
            settings, began = info.stored["settings"], time.monotonic()
            cpus, memory = allowance(parse_limits(settings.get("memory"), settings.get("cpus")))
            before = handle.counters()
            time.sleep(_SAMPLE)
            now = handle.counters()
            share = (now["cpu_seconds"] - before["cpu_seconds"]) / (time.monotonic() - began) / cpus
            used = {"cpuPercent": 100 * min(1, max(0, share)), "memoryBytes": now["memory_bytes"]}
            return {"running": True, "cpus": cpus, "memoryLimitBytes": memory} | used
    return {"running": False}


@router.post("/pause", status_code=204)
def pause(handle: Named) -> None:
    handle.pause()


@router.post("/resume", status_code=204)
def resume(handle: Named) -> None:
    handle.resume()


@router.post("/pinfold/start", status_code=204)
def start(handle: Named) -> None:
    with closing(handle):
        handle.start()
        handle.detach(entrypoint=True)


@router.post("/pinfold/stop", status_code=204)
def stop(handle: Named) -> None:
    handle.stop()


@router.delete("/pinfold/record", status_code=204)
def remove(handle: Named) -> None:
    handle.remove()


@router.post("/pinfold/fork", status_code=201)
def fork(handle: Named, body: NewName) -> dict[str, Any]:
    return view(NamedBackend().fork(handle, body.name).info())


@router.post("/snapshots", status_code=201)
def snapshot(handle: Named, body: CreateSnapshotRequest) -> dict[str, Any]:
    name = None if body.name is None else check_snapshot_ref(body.name)
    return {"id": handle.snapshot(name).id, "status": _READY}


@router.post("/pinfold/rollback", status_code=204)
def rollback(handle: Named, body: RollbackRequest) -> None:
    handle.rollback(body.snapshot_id)


@router.get("/pinfold/changes")
async def changes(handle: Named, since: str | None = None) -> Response:
    return await changes_reply(await offload(lambda: handle.changes(since)))


@router.get("/pinfold/diff")
def diff(request: Request, handle: Named, path: str, since: str | None = None) -> Response:
    query = request.scope["query_string"].decode(errors="surrogateescape")
    path = dict(parse_qsl(query, errors="surrogateescape")).get("path", path)
    return Response(handle.diff(path, since), headers=INERT, media_type="text/plain")


@router.get("/networkpolicy")
def policy(handle: Named) -> dict[str, Any]:
    return status_of(handle.network_policy())


@router.patch("/pinfold/network-policy")
def change_policy(handle: Named, body: PolicyChange) -> dict[str, Any]:
    rules = [Rule(*rule) for rule in rules_of(body.rules)]
    return status_of(handle.patch_network_policy(rules, body.remove))


@router.get("/pinfold/network-log")
async def network_log(handle: Named) -> Response:
    return await log_reply(await offload(handle.network_log))


@router.post("/pinfold/verdicts")
def verdicts(handle: Named, body: Destinations) -> dict[str, Any]:
    return {"allowed": handle.ask("would_allow", False, targets=body.rows())[0]}


@router.get("/pinfold/ports")
async def ports(handle: Named, opened: Running) -> dict[str, Any]:
    published = handle.info().status.get("ports", [])
    at = {port: own for port, own, host in published if host in ("127.0.0.1", "0.0.0.0")}
    found = await listening_ports(opened.box)
    return {"items": [{"port": port, "hostPort": at.get(port)} for port in found]}


@router.post("/pinfold/ports", status_code=204)
def publish(handle: Named, body: Publish) -> None:
    handle.publish(check_port(body.port), 0)


@router.get("/pinfold/terminals")
async def terminals(opened: Running) -> dict[str, Any]:
    return await terminals_of(opened.table)


@router.get(f"/endpoints/{EXECD_PORT}")
def endpoint(key: Annotated[str, Header(alias="OPEN-SANDBOX-API-KEY")]) -> dict[str, Any]:
    """A terminal's token is the key."""
    return {"headers": {TOKEN_HEADERS[EXECD_PORT]: key}}
