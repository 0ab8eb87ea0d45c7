"""A sandbox's history as text, for a person or an agent who wonders what went wrong."""

from __future__ import annotations

from collections.abc import Collection
from datetime import UTC, datetime

from pinfold.service.records.model import IDLE, SandboxRecord
from pinfold.service.records.states import Status
from pinfold.service.resources.sandboxes import Sandboxes
from pinfold.service.tenants.fairness import pace
from pinfold.spec.errors import PinfoldError, printable
from pinfold.spec.network import format_endpoint


def _time(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


async def events(sandboxes: Sandboxes, tenant: str, id: str, scopes: Collection[str]) -> list[str]:
    """Lines, oldest first. The scopes are lifecycle, process and network."""
    record = await sandboxes.get(tenant, id)
    found = [(e.time, f"{e.scope} {e.text}") for e in record.events if e.scope in scopes]
    managed = sandboxes.managed(id)
    if "network" in scopes and managed and managed.started:
        for e in await managed.started.network_log():
            await pace()
            verdict, target = "allowed" if e.allowed else "denied", format_endpoint(e.host, e.port)
            found.append((e.time, f"network {verdict} {target} ({e.reason})"))
    lines = []
    for at, text in sorted(found, key=lambda e: e[0]):
        await pace()
        lines.append(f"{_time(at)} {text}\n")
    return lines


async def inspect(sandboxes: Sandboxes, tenant: str, id: str) -> str:
    record = await sandboxes.get(tenant, id)
    facts = _facts(record)
    if (managed := sandboxes.managed(id)) and record.state is Status.RUNNING:
        try:
            facts |= {
                f"usage.{name}": value for name, value in vars(await managed.box.usage()).items()
            }
        except PinfoldError as error:
            facts["usage"] = f"unknown: {error}"
    return "".join(printable(f"{k}: {v}") + "\n" for k, v in facts.items() if v not in (None, ""))


def _facts(record: SandboxRecord) -> dict[str, object]:
    request = record.request
    return {
        "id": record.id,
        "state": record.state,
        "node": record.node,
        "reason": record.reason,
        "message": record.message,
        "created": _time(record.created),
        "expires": _time(record.expires) if record.expires else "never",
        **{
            name: getattr(request, name)
            for name in ("image", "snapshot", "template", "pool", "gpus")
        },
        "entrypoint": list(request.entrypoint or IDLE),
        **{f"limits.{name}": value for name, value in request.limits._asdict().items()},
        **{f"volume {m.path}": "read-only" if m.read_only else "writable" for m in request.mounts},
        **{f"metadata.{key}": value for key, value in record.metadata.items()},
    }
