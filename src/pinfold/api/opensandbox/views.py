"""From the service's records to the dialect's answers."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from fastapi import Response
from pydantic import BaseModel

from pinfold.api.opensandbox import schema
from pinfold.service.records.model import IDLE, SandboxRecord
from pinfold.service.records.store import Query


def answer(model: BaseModel, status: int = 200, location: str | None = None) -> Response:
    """What is None is left out, as the specification has no nulls in answers."""
    body = model.model_dump_json(by_alias=True, exclude_none=True)
    return Response(body, status, {"Location": location} if location else None, "application/json")


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def pagination(query: Query, total: int) -> schema.PaginationInfo:
    pages = -(-total // query.size)
    return schema.PaginationInfo(
        page=query.page,
        page_size=query.size,
        total_items=total,
        total_pages=pages,
        has_next_page=query.page < pages,
    )


def created(record: SandboxRecord) -> schema.CreateSandboxResponse:
    asked, platform = record.request, None
    if asked.platform:
        os, arch = asked.platform
        platform = schema.PlatformSpec.model_validate({"os": os, "arch": arch})
    return schema.CreateSandboxResponse(
        id=record.id,
        status=schema.SandboxStatus(
            state=record.state,
            reason=record.reason or None,
            message=record.message or None,
            last_transition_at=moment(record.changed),
        ),
        metadata=record.metadata,
        extensions=asked.extensions or None,
        platform=platform,
        expires_at=None if record.expires is None else moment(record.expires),
        created_at=moment(record.created),
        entrypoint=list(asked.entrypoint or IDLE),
    )


def whole(record: SandboxRecord) -> schema.Sandbox:
    asked = record.request
    return schema.Sandbox(
        **dict(created(record)),
        image=schema.ImageSpec(uri=asked.image) if asked.image else None,
        snapshot_id=asked.snapshot,
        allocation=schema.AllocationSummary(pool_ref=asked.pool) if asked.pool else None,
    )


def sandbox(record: SandboxRecord) -> dict[str, Any]:
    return whole(record).model_dump(mode="json", by_alias=True, exclude_none=True)


def rfc3339(moment: float) -> str:
    """A sandbox can give a file any date, so those that the format lacks become its nearest."""
    bounded = min(max(moment, -62135510400), 253402214400)
    return datetime.fromtimestamp(bounded, UTC).isoformat().replace("+00:00", "Z")


def text_of(name: str) -> str:
    """Bytes that are not UTF-8 cannot be put in JSON."""
    return (
        name if name.isascii() else name.encode("utf-8", "surrogateescape").decode(errors="replace")
    )
