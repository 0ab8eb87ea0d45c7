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
from typing import TYPE_CHECKING

from pinfold.spec.errors import StateError

if TYPE_CHECKING:
    from pinfold.service.cluster.peers import Peer


class Elsewhere(BaseException):
    """With `placed`, the replica chose this node, and would choose another if it declined."""

    def __init__(self, peer: Peer, placed: bool = False) -> None:
        self.peer = peer
        self.placed = placed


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
