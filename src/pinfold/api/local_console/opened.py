"""The named sandboxes that the page is looking at. Looking keeps none of them running."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import Annotated, Any, TypeVar

from fastapi import Depends
from starlette.requests import HTTPConnection

from pinfold.api.access import SandboxId
from pinfold.backends.named.backend import NamedBackend
from pinfold.backends.named.handle import NamedHandle
from pinfold.client.sandbox import sandbox_over
from pinfold.concurrency.waiting import offload
from pinfold.service.processes.table import ProcessTable
from pinfold.spec.errors import StateError
from pinfold.spec.states import State

T = TypeVar("T")


class Opened:
    """One run of a sandbox, with what the routes for files and terminals ask of a server's."""

    def __init__(self, handle: NamedHandle, started: object) -> None:
        self.started = started
        with closing(NamedHandle(handle.state, handle.folder)) as visitor:
            visitor.start(files_only=True)
            handle.about = visitor.about
        self.box = sandbox_over(handle)
        self.table = ProcessTable(self.box)
        self._views: dict[object, Any] = {}

    def view(self, kind: Callable[[ProcessTable], T]) -> T:
        found: T = self._views.get(kind) or self._views.setdefault(kind, kind(self.table))
        return found

    def touch(self) -> None:
        pass


def _handle(sandbox_id: SandboxId) -> NamedHandle:
    return NamedBackend().open(sandbox_id)


Named = Annotated[NamedHandle, Depends(_handle)]


async def running(connection: HTTPConnection, handle: Named) -> Opened:
    known: dict[str, Opened] = connection.app.state.opened
    if (info := handle.info()).state is not State.RUNNING:
        raise StateError(f"the sandbox is {info.state}", f"sandbox_{info.state}")
    started = info.status.get("started")
    if (found := known.get(info.id)) is None or found.started != started:
        found = await offload(lambda: Opened(handle, started))
        if (other := known.get(info.id)) and other.started == started:
            return other
        known[info.id] = found
    return found


Running = Annotated[Opened, Depends(running)]
