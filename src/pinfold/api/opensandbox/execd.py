"""What OpenSandbox serves on a sandbox's port 44772, besides commands."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import APIRouter, Depends, Response

from pinfold.api.access import Reached, admitted
from pinfold.api.errors import HttpError
from pinfold.api.opensandbox import code, files, terminals
from pinfold.api.opensandbox.events import EventStream, now
from pinfold.service.managed.gauges import Gauges

router = APIRouter(tags=["execd"], dependencies=[Depends(admitted)])

_NOT_NESTED = "Pinfold has no isolated sessions inside a sandbox; create or fork another sandbox"


@router.get("/ping")
async def ping() -> Response:
    return Response()


router.include_router(files.router)
router.include_router(code.router)
router.include_router(terminals.router)
router.include_router(files.router, prefix="/v1/filesystem/{uid}/{gid}", include_in_schema=False)


async def _metrics(gauges: Gauges) -> dict[str, float]:
    reading = await gauges.read()
    return {
        "cpu_count": reading.cpus,
        "cpu_used_pct": reading.cpu_percent,
        "mem_total_mib": reading.memory_limit / 2**20,
        "mem_used_mib": reading.memory_bytes / 2**20,
        "timestamp": now(),
    }


@router.get("/metrics")
async def read_metrics(managed: Reached) -> dict[str, Any]:
    return await _metrics(managed.part(Gauges))


@router.get("/metrics/watch", response_class=EventStream, status_code=200)
async def watch_metrics(managed: Reached) -> Response:
    async def readings() -> AsyncGenerator[bytes, None]:
        while True:
            yield json.dumps(await _metrics(managed.part(Gauges))).encode() + b"\n\n"
            await asyncio.sleep(1)

    return EventStream(readings())


@router.get("/v1/isolated/capabilities")
async def isolated_capabilities() -> dict[str, Any]:
    lacking = ("setpriv_available", "userns_available", "commit_supported", "diff_supported")
    return {"available": False, "message": _NOT_NESTED, **dict.fromkeys(lacking, False)}


@router.api_route(
    "/v1/isolated/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False
)
async def isolated_session() -> None:
    raise HttpError(501, "NOT_SUPPORTED", _NOT_NESTED)
