"""A sandbox's history as text, for a person or an agent who wonders what went wrong."""

from __future__ import annotations

from collections.abc import Collection
from datetime import UTC, datetime

from pinfold.service.core import Service
from pinfold.service.fairness import pace
from pinfold.service.model import IDLE, Record
from pinfold.service.states import State
from pinfold.spec.errors import PinfoldError, printable
from pinfold.spec.network import format_endpoint


def _time(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


async def events(service: Service, tenant: str, id: str, scopes: Collection[str]) -> list[str]:
    """Lines, oldest first. The scopes are lifecycle, process and network."""
    record = await service.sandboxes.get(tenant, id)
    found = [(e.time, f"{e.scope} {e.text}") for e in record.events if e.scope in scopes]
    live = service.lifecycle.live.get(id)
    if "network" in scopes and live and live.started:
        for e in await live.started.network_log():
            await pace()
            verdict, target = "allowed" if e.allowed else "denied", format_endpoint(e.host, e.port)
            found.append((e.time, f"network {verdict} {target} ({e.reason})"))
    lines = []
    for at, text in sorted(found, key=lambda e: e[0]):
        await pace()
        lines.append(f"{_time(at)} {text}\n")
    return lines


async def inspect(service: Service, tenant: str, id: str) -> str:
    record = await service.sandboxes.get(tenant, id)
    facts = _facts(record)
    if (live := service.lifecycle.live.get(id)) and record.state is State.RUNNING:
        try:
            facts |= {
                f"usage.{name}": value for name, value in vars(await live.box.usage()).items()
            }
        except PinfoldError as error:
            facts["usage"] = f"unknown: {error}"
    return "".join(printable(f"{k}: {v}") + "\n" for k, v in facts.items() if v not in (None, ""))


def _facts(record: Record) -> dict[str, object]:
    order = record.order
    return {
        "id": record.id,
        "state": record.state,
        "node": record.node,
        "reason": record.reason,
        "message": record.message,
        "created": _time(record.created),
        "expires": _time(record.expires) if record.expires else "never",
        **{
            name: getattr(order, name) for name in ("image", "snapshot", "template", "pool", "gpus")
        },
        "entrypoint": list(order.entrypoint or IDLE),
        **{f"limits.{name}": value for name, value in order.limits._asdict().items()},
        **{f"volume {m.path}": "read-only" if m.read_only else "writable" for m in order.mounts},
        **{f"metadata.{key}": value for key, value in record.metadata.items()},
    }
