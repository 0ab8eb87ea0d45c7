"""Which sandbox a request is for, once it has shown that sandbox's token or an API key."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends, Path
from starlette.requests import HTTPConnection

from pinfold.api.auth import admit, admit_by_key, api_key, service_of
from pinfold.service.live import Live

EXECD_PORT, EGRESS_PORT = 44772, 18080
TOKEN_HEADERS = {EXECD_PORT: "X-EXECD-ACCESS-TOKEN", EGRESS_PORT: "OPENSANDBOX-EGRESS-AUTH"}

SandboxId = Annotated[str, Path()]


async def _reach(connection: HTTPConnection, id: str, paused_ok: bool) -> Live:
    token = next(filter(None, map(connection.headers.get, TOKEN_HEADERS.values())), None)
    sandboxes = service_of(connection).sandboxes
    admit_by_key(connection)
    live = await sandboxes.reach(id, key=api_key(connection), token=token, paused_ok=paused_ok)
    admit(connection, live.record.tenant)
    return live


async def admitted(connection: HTTPConnection, sandbox_id: SandboxId) -> Live:
    return await _reach(connection, sandbox_id, False)


async def _running_or_paused(connection: HTTPConnection, sandbox_id: SandboxId) -> Live:
    return await _reach(connection, sandbox_id, True)


Reached = Annotated[Live, Depends(admitted)]
ReachedEvenPaused = Annotated[Live, Depends(_running_or_paused)]
