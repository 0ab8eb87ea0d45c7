"""How a request gets from a replica to a node.

A replica runs the same routes as any server. When one of them needs a node, the service raises
`Elsewhere`, and the whole request is sent there and begun again. So a dialect needs no code for
clusters, provided that it asks the service before it answers or changes anything.

Neither signal is an Exception, so no edge takes it for a failure.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from pinfold.service.records.model import BaseRecord, CreateRequest, PoolRecord
from pinfold.spec.errors import StateError


class Declined(BaseException):
    """The node has changed nothing, and the replica should think again."""


@dataclass
class Journey:
    """What has become of one request so far."""

    placed: bool = False  # On a node: it may be declined.
    declined: dict[str, str] = field(default_factory=dict)  # On a replica: by whom, and why.
    unreachable: set[str] = field(default_factory=set)


journey: ContextVar[Journey] = ContextVar("journey")


def decline(why: str) -> None:
    """Hand the request back, if a replica chose this node for it."""
    if journey.get(Journey()).placed:
        raise Declined(why)


@contextmanager
def declinable() -> Iterator[None]:
    """If this node is full and another might not be, say so to the replica and not the caller."""
    try:
        yield
    except StateError as error:
        if error.code == "server_full":
            decline(str(error))
        raise


class Router:
    """Decides where a request is served. On any server but a replica, that is here or nowhere."""

    def __init__(self, node: str) -> None:
        self._here = node

    async def place(self, tenant: str, request: CreateRequest, pool: PoolRecord | None) -> None:
        """Returns if the sandbox is to start here."""

    async def defer(self, record: BaseRecord) -> None:
        """Returns unless it is going on at another node."""
        if record.ended is None and record.node != self._here:
            decline(why := f"it is on another node, {record.node}")
            raise StateError(why, "invalid_state")
