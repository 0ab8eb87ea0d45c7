"""A tenant's forks of its sandboxes."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

from pinfold.backends.local.forks import ForkSource
from pinfold.client.sandbox import AsyncSandbox, sandbox_over
from pinfold.concurrency.waiting import offload
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.node import checks
from pinfold.service.node.local import LocalNode
from pinfold.service.records.model import SandboxRecord
from pinfold.service.records.states import Status
from pinfold.service.resources.sandboxes import Sandboxes
from pinfold.spec.errors import PinfoldError

_FORKS_AT_ONCE = 8


class Forks:
    def __init__(self, node: LocalNode, sandboxes: Sandboxes) -> None:
        self._node, self._sandboxes = node, sandboxes

    async def fork(
        self,
        tenant: str,
        id: str,
        timeout: int | None = None,
        metadata: Mapping[str, str] | None = None,
        live: bool | None = False,
        source: list[ForkSource[Any]] | None = None,
    ) -> SandboxRecord:
        """A new sandbox with this one's files, settings and volumes.

        Its entrypoint starts anew, unless it is `live`. With None it is, if the runtime can.
        Calls that share a `source` are of one instant, which the first of them puts there.
        """

        async def start(child: ManagedSandbox) -> AsyncSandbox:
            async with self._sandboxes.holding(tenant, id, Status.RUNNING, Status.PAUSED):
                await self._node.mount(child.record, fork=True)
                child.went_on = parent.handle.can_be_live if live is None else live
                if source is None:
                    return await parent.box.fork(live=child.went_on)
                if not source:
                    capture = partial(parent.handle.fork_source, False, child.went_on)
                    source.append(await offload(capture, lambda taken: taken.saved.delete()))
            return await sandbox_over(source[0].new())

        async with self._sandboxes.holding(tenant, id, Status.RUNNING, Status.PAUSED) as parent:
            parent.handle.live(bool(live))  # It refuses if it cannot.
            request = parent.record.request.but(
                timeout=timeout or parent.record.request.timeout,
                metadata=dict(parent.record.metadata if metadata is None else metadata),
                pool=None,
                join={},  # It joins those that its parent is on by now.
            )
            checks.check_lifetime(self._node.settings, request.timeout)
            checks.check_metadata(request.metadata)
            family = parent.record.family
            child = await self._sandboxes.admit(tenant, request, start, None, family=family)
        return await self._sandboxes.started(child)

    async def fork_many(
        self, tenant: str, id: str, count: int, **options: Any
    ) -> list[SandboxRecord | PinfoldError]:
        """As `fork`, each with its own outcome."""
        source: list[ForkSource[Any]] = []
        turns = asyncio.Semaphore(_FORKS_AT_ONCE)

        async def one() -> SandboxRecord | PinfoldError:
            try:
                async with turns:
                    return await self.fork(tenant, id, **options, source=source)
            except PinfoldError as error:
                return error

        try:
            return await asyncio.gather(*(one() for _ in range(count)))
        finally:
            if source:
                await offload(source[0].saved.delete)
