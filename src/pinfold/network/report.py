"""A network log, turned into advice. No I/O."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from pinfold.spec.network import NetworkEvent, format_endpoint

_WHY = {
    "default": "not on the allowlist",
    "local_address": "an address of this machine or its link",
    "private_address": "a private address",
    "unusable_address": "not an address that can be dialled",
    "name_mismatch": "not the host that the connection was allowed for",
    "network_request_invalid": "a malformed or ambiguous request",
    "network_request_too_large": "an oversized request",
    "network_certificate_invalid": "its certificate is not trusted by this machine",
    "secret_binding_ambiguous": "more than one binding matches",
    "too_many_connections": "too many connections at once",
    "audit_unwritable": "the audit file is full or cannot be written",
    "revoked": "closed when the policy changed",
}


@dataclass(frozen=True)
class Blocked:
    """`flag` would allow the target. It is None where no flag would."""

    target: str
    why: str
    flag: str | None

    def __str__(self) -> str:
        return f"{self.target}: {self.why}" + (f"; allow it with {self.flag}" if self.flag else "")


def _flag(event: NetworkEvent) -> str | None:
    if event.reason not in ("default", "private_address", "local_address"):
        return None
    host = event.address if event.reason == "local_address" and event.address else event.host
    return "--allow " + shlex.quote(format_endpoint(host, event.port))


def blocked(log: Iterable[NetworkEvent]) -> list[Blocked]:
    """Each thing that was denied, once, in the order that it was first tried."""
    found = []
    for event in log:
        if not event.allowed:
            why = _WHY.get(event.reason, event.reason)
            if event.reason == "rule":
                why = f"the rule '{event.rule}' matches"
            target = format_endpoint(event.host, event.port) or "a connection"
            found.append(Blocked(target, why, _flag(event)))
    return list(dict.fromkeys(found))


def learned(log: Iterable[NetworkEvent]) -> list[str]:
    """The `allow` entries under which everything that was allowed would be allowed again."""
    dialled: set[tuple[str, int | None]] = set()
    looked_up = set()
    for event in log:
        if event.allowed and event.port is None:
            looked_up.add(event.host)
        elif event.allowed:
            dialled.add((event.host, event.port))
            # A name that leads to this machine works only with the rule for its address.
            at = event.address
            if at and event.rule in (f"allow {at}", f"allow {format_endpoint(at, event.port)}"):
                dialled.add((at, event.port))
    only_looked_up = looked_up - {host for host, _ in dialled}
    return sorted({format_endpoint(host, port) for host, port in dialled} | only_looked_up)
