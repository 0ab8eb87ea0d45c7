"""The diagnostics routes. With a `scope` they answer JSON, and without one plain text."""

from __future__ import annotations

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse

from pinfold.api.auth import ServiceOf, TenantOf
from pinfold.api.opensandbox import schema, views
from pinfold.service.core import Service
from pinfold.service.resources import diagnostics
from pinfold.spec.errors import InvalidError

router = APIRouter(prefix="/sandboxes/{sandbox_id}/diagnostics", tags=["Diagnostics"])

Lines = Annotated[int, Query(ge=1, le=100_000)]

_SCOPES = {
    "container": ("lifecycle", "process"),
    "lifecycle": ("lifecycle",),
    "runtime": ("lifecycle", "process"),
    "process": ("process",),
    "network": ("network",),
    "all": ("lifecycle", "process", "network"),
}
_TEXT = {"X-Content-Type-Options": "nosniff"}


async def _events(service: Service, tenant: str, id: str, scope: str) -> list[str]:
    if scope not in _SCOPES:
        raise InvalidError(f"the scope is one of {', '.join(_SCOPES)}", "scope_unsupported")
    return await diagnostics.events(service.sandboxes, tenant, id, _SCOPES[scope])


async def _output(service: Service, tenant: str, id: str) -> list[str]:
    return (await service.sandboxes.logs(tenant, id)).decode("utf-8", "replace").splitlines(True)


def _answer(
    id: str, kind: Literal["logs", "events"], scope: str | None, lines: list[str], most: int
) -> Response:
    text = "".join(lines[-most:])
    if scope is None:
        return PlainTextResponse(text, headers=_TEXT)
    return views.answer(
        schema.DiagnosticContentResponse(
            sandbox_id=id,
            kind=kind,
            scope=scope,
            content=text,
            content_length=len(text.encode()),
            truncated=len(lines) > most,
        )
    )


@router.get("/logs", response_model=schema.DiagnosticContentResponse)
async def get_logs(
    service: ServiceOf,
    tenant: TenantOf,
    sandbox_id: str,
    scope: str | None = None,
    tail: Lines = 1000,
) -> Response:
    lines = []
    if scope not in (None, "container"):
        lines += await _events(service, tenant, sandbox_id, scope or "")
    if scope in (None, "container", "process", "all"):
        lines += await _output(service, tenant, sandbox_id)
    return _answer(sandbox_id, "logs", scope, lines, tail)


@router.get("/events", response_model=schema.DiagnosticContentResponse)
async def get_events(
    service: ServiceOf,
    tenant: TenantOf,
    sandbox_id: str,
    scope: str | None = None,
    limit: Lines = 1000,
) -> Response:
    lines = await _events(service, tenant, sandbox_id, "all" if scope is None else scope)
    return _answer(sandbox_id, "events", scope, lines, limit)


@router.get("/context")
async def get_context(service: ServiceOf, tenant: TenantOf, sandbox_id: str) -> dict[str, object]:
    record = await service.sandboxes.get(tenant, sandbox_id)
    about = {
        "backendType": "pinfold",
        "backendIdentifiers": {"node": record.node} if record.node else {},
    }
    return {"sandboxId": record.id, "state": record.state, **about}


@router.get("/inspect", response_class=PlainTextResponse)
async def get_inspection(service: ServiceOf, tenant: TenantOf, sandbox_id: str) -> Response:
    return PlainTextResponse(
        await diagnostics.inspect(service.sandboxes, tenant, sandbox_id), headers=_TEXT
    )


@router.get("/summary", response_class=PlainTextResponse)
async def get_summary(
    service: ServiceOf, tenant: TenantOf, sandbox_id: str, tail: Lines = 50, event_limit: Lines = 20
) -> Response:
    parts = {
        "Sandbox": await diagnostics.inspect(service.sandboxes, tenant, sandbox_id),
        "Events": "".join((await _events(service, tenant, sandbox_id, "all"))[-event_limit:]),
        "Output": "".join((await _output(service, tenant, sandbox_id))[-tail:]),
    }
    text = "\n".join(f"== {title} ==\n{part}" for title, part in parts.items())
    return PlainTextResponse(text, headers=_TEXT)
