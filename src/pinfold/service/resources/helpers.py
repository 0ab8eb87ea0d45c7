"""The sandboxes in which the server does a tenant's work: builds, pushes and volumes' files."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.records.model import HOST_IMAGE, CreateRequest
from pinfold.service.records.states import Status
from pinfold.service.resources.lifecycle import Lifecycle
from pinfold.service.resources.sandboxes import Sandboxes

HELPER = "pinfold/helper"
MAX_HELPER_SECONDS = 6 * 3600
_HELPER_MEMORY = 2 << 30


class Helpers:
    def __init__(self, lifecycle: Lifecycle, sandboxes: Sandboxes) -> None:
        self._life, self._sandboxes, self._settings = lifecycle, sandboxes, lifecycle.node.settings

    @asynccontextmanager
    async def running(
        self, tenant: str, purpose: str, request: CreateRequest
    ) -> AsyncIterator[ManagedSandbox]:
        """A sandbox for the length of some work of the tenant's, which counts as any other."""
        quotas, limits = self._settings.tenant(tenant), request.limits
        if quotas.max_memory is not None and not limits.memory:
            limits = limits._replace(memory=min(_HELPER_MEMORY, quotas.max_memory))
        if quotas.max_cpus is not None and not limits.cpus:
            limits = limits._replace(cpus=min(1, quotas.max_cpus))
        request = request.but(
            image=request.image or HOST_IMAGE,
            limits=limits,
            timeout=min(self._settings.max_timeout or MAX_HELPER_SECONDS, MAX_HELPER_SECONDS),
            metadata={HELPER: purpose},
            secure_access=True,
        )
        managed = await self._sandboxes.begin(tenant, request, helper=True)
        try:
            await managed.outlast(Status.PENDING)
            await self._sandboxes.started(managed)
            yield await self._sandboxes.reach_public(managed.id)
        finally:
            await self._life.end(managed, Status.TERMINATED, "user_delete", "its work is done")

    def all(self, tenant: str | None = None) -> list[ManagedSandbox]:
        found = (each for each in self._life.managed.values() if each.record.helper)
        return [each for each in found if tenant in (None, each.record.tenant)]

    async def recover(self) -> None:
        """End those of an earlier server."""
        for managed in self.all():
            await self._life.end(managed, Status.TERMINATED, "user_delete", "interrupted")
