"""Records as E2B shows them, and pages of them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from pinfold.api.auth import service_of
from pinfold.api.e2b import wire
from pinfold.api.e2b.wire import TEMPLATE
from pinfold.api.streaming import json_array
from pinfold.service.managed.gauges import allowance
from pinfold.service.records.model import BaseRecord, Claim, SandboxRecord, SnapshotRecord
from pinfold.service.records.states import Status
from pinfold.spec.errors import InvalidError

R = TypeVar("R", bound=BaseRecord)

MAX_LISTED = 100_000
_NEVER = 253370764800  # The year 9999.


def domain(request: Request) -> str:
    """Always one of ours: given none, the SDKs would turn to E2B's own."""
    settings = service_of(request).settings
    name = settings.wildcard_domain or "localhost"
    port = re.search(r":[0-9]{1,5}\Z", settings.public_host or request.headers.get("host", ""))
    return name + (port[0] if port and ":" not in name else "")


def template_of(record: SandboxRecord) -> str:
    asked = record.request
    given = asked.extensions.get(TEMPLATE)
    return given or asked.pool or asked.template or asked.snapshot or asked.image or ""


def _identity(record: SandboxRecord) -> dict[str, Any]:
    cpus, memory = allowance(record.request.limits)
    return {
        "sandboxID": record.id,
        "templateID": template_of(record),
        "alias": template_of(record),
        "clientID": "pinfold",
        "envdVersion": wire.DAEMON_VERSION,
        "cpuCount": math.ceil(cpus),
        "memoryMB": memory >> 20,
    }


def connection(request: Request, record: SandboxRecord) -> dict[str, Any]:
    service = service_of(request)
    return _identity(record) | {
        "envdAccessToken": service.signer.token(record.id),
        "trafficAccessToken": service.signer.traffic_token(record.id),
        "domain": domain(request),
    }


def listed(record: SandboxRecord) -> dict[str, Any]:
    asked, paused = record.request, record.state in (Status.PAUSED, Status.RESUMING)
    return _identity(record) | {
        "state": "paused" if paused else "running",
        "startedAt": wire.moment(record.created),
        "endAt": wire.moment(record.changed if paused else record.expires or _NEVER),
        "expiresAt": wire.moment(record.expires) if paused and record.expires else None,
        "pausedRetentionSeconds": asked.auto_pause.keep,
        "diskSizeMB": (asked.limits.disk or 0) >> 20,
        "metadata": record.metadata,
        "volumeMounts": [
            {"name": mount.source.name, "path": mount.path}
            for mount in asked.mounts
            if isinstance(mount.source, Claim)
        ],
    }


def detail(request: Request, record: SandboxRecord) -> dict[str, Any]:
    auto_pause = record.request.auto_pause
    lifecycle = {
        "onTimeout": "pause" if auto_pause.on_expiry else "kill",
        "autoResume": auto_pause.resumes_on_use,
    }
    token = service_of(request).signer.token(record.id)
    more = {"domain": domain(request), "envdAccessToken": token, "lifecycle": lifecycle}
    return listed(record) | more


def snapshot(record: SnapshotRecord) -> dict[str, Any]:
    return {"snapshotID": record.id, "names": [record.name] if record.name else []}


async def page(
    records: Iterable[R],
    view: Callable[[R], dict[str, Any]],
    limit: int,
    after: str | None,
    oldest_first: bool = False,
) -> Response:
    """The token names the last item, so that ending what was listed makes nothing be skipped."""
    sign = 1 if oldest_first else -1

    def place(record: R) -> tuple[int, str]:
        return sign * round(record.created * 1e6), record.id

    rest = sorted(records, key=place)
    if after:
        if not (token := re.fullmatch(r"([0-9]{1,20})\.([\w-]{1,64})", after)):
            raise InvalidError("nextToken is not one that this server gave")
        rest = [record for record in rest if place(record) > (sign * int(token[1]), token[2])]
    headers = {}
    if len(rest) > limit:
        time, id = place(rest[limit - 1])
        headers["X-Next-Token"] = f"{abs(time)}.{id}"
    rows = (wire.encode(view(record)) for record in rest[:limit])
    return await json_array(rows, headers=headers)
