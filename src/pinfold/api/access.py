"""Which sandbox a request is for, once it has shown that sandbox's token or an API key."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends, Path
from starlette.requests import HTTPConnection

from pinfold.api.auth import admit, admit_by_key, api_key, service_of
from pinfold.service.managed.sandbox import ManagedSandbox

EXECD_PORT, EGRESS_PORT = 44772, 18080
TOKEN_HEADERS = {EXECD_PORT: "X-EXECD-ACCESS-TOKEN", EGRESS_PORT: "OPENSANDBOX-EGRESS-AUTH"}

SandboxId = Annotated[str, Path()]


async def _reach(connection: HTTPConnection, id: str, paused_ok: bool) -> ManagedSandbox:
    token = next(filter(None, map(connection.headers.get, TOKEN_HEADERS.values())), None)
    sandboxes = service_of(connection).sandboxes
    admit_by_key(connection)
    managed = await sandboxes.reach(id, key=api_key(connection), token=token, paused_ok=paused_ok)
    admit(connection, managed.record.tenant)
    await managed.share.stagger()
    await sandboxes.require_loaded(managed)
    return managed


async def admitted(connection: HTTPConnection, sandbox_id: SandboxId) -> ManagedSandbox:
    return await _reach(connection, sandbox_id, False)


async def _running_or_paused(connection: HTTPConnection, sandbox_id: SandboxId) -> ManagedSandbox:
    return await _reach(connection, sandbox_id, True)


Reached = Annotated[ManagedSandbox, Depends(admitted)]
ReachedEvenPaused = Annotated[ManagedSandbox, Depends(_running_or_paused)]
