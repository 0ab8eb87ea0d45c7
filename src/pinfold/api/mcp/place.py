"""What the tools need of a sandbox, whether it runs here or on a server."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from pinfold.client.sandbox import AsyncSandbox


class Saved(NamedTuple):
    """`snapshot` is what the sandbox's `rollback` and `changes` take. `delete` blocks."""

    snapshot: Any
    delete: Callable[[], object]


@dataclass
class Terms:
    """What the user chose. `notes` tells the model the parts that it could not guess."""

    timeout: float | None
    online: bool
    gateway: bool
    snapshots: bool = True
    shares_folder: bool = False
    earlier_verdicts: int = 0  # The gateway's, from before this session.
    notes: list[str] = field(default_factory=list)


class Place(Protocol):
    terms: Terms

    async def ready(self) -> AsyncSandbox:
        """The sandbox, once it has started."""

    async def save(self) -> Saved:
        """A snapshot, which is deleted with the sandbox at the latest."""
