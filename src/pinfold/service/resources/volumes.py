"""A tenant's named volumes. Their files are reached through a sandbox, as everyone's are."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import sqlalchemy as sa

from pinfold.concurrency.waiting import offload
from pinfold.rootfs.volumes import Volumes
from pinfold.service.files.filesystem import Filesystem
from pinfold.service.node.local import LocalNode
from pinfold.service.records.model import (
    EMPTY_IMAGE,
    BaseRecord,
    Claim,
    CreateRequest,
    Egress,
    VolumeMount,
)
from pinfold.service.records.states import Status
from pinfold.service.records.store import VOLUMES
from pinfold.service.resources.helpers import Helpers
from pinfold.service.routing import Router
from pinfold.spec.errors import InvalidError, StateError, printable

PLACE = "/volume"


class TenantVolumes:
    def __init__(self, node: LocalNode, helpers: Helpers, router: Router) -> None:
        self._node, self._helpers, self._router = node, helpers, router
        self._volumes = Volumes(node.state)

    async def all(self, tenant: str) -> dict[str, str]:
        """The node of each."""
        if not self._node.settings.role:
            return {each.name: "" for each in await offload(partial(self._volumes.all, tenant))}
        query = sa.select(VOLUMES).filter_by(tenant=tenant).order_by(VOLUMES.c.name)
        return await self._node.store.run(lambda db: {r.name: r.node for r in db.execute(query)})

    async def node_of(self, tenant: str, name: str) -> str:
        if (node := (await self.all(tenant)).get(name)) is None:
            raise InvalidError(f"there is no volume '{printable(name, 100)}'", "not_found")
        return node

    async def create(self, tenant: str, name: str) -> None:
        if name in await self.all(tenant) or self._node.settings.shared_volume(tenant, name):
            raise StateError(f"the volume {name} exists already", "volume_exists")
        async with self._mounted(tenant, Claim(name=name)):
            pass

    async def delete(self, tenant: str, name: str) -> None:
        node = await self.node_of(tenant, name)
        await self._router.defer(BaseRecord(id=name, tenant=tenant, node=node, state=""))
        for helper in self._helpers.all(tenant):  # That of a read may still be ending.
            if any(
                mount.source == Claim(name=name, create=False)
                for mount in helper.record.request.mounts
            ):
                await helper.outlast(Status.RUNNING, Status.STOPPING, seconds=2)
        await offload(partial(self._volumes.remove, tenant, name), interrupted="finish")
        query = sa.delete(VOLUMES).filter_by(tenant=tenant, name=name)
        await self._node.store.run(lambda db: db.execute(query))

    @asynccontextmanager
    async def files(self, tenant: str, name: str) -> AsyncIterator[Filesystem]:
        """They are at PLACE, in a sandbox that has nothing else."""
        await self.node_of(tenant, name)
        async with self._mounted(tenant, Claim(name=name, create=False)) as tree:
            yield tree

    @asynccontextmanager
    async def _mounted(self, tenant: str, claim: Claim) -> AsyncIterator[Filesystem]:
        mounts, egress = (VolumeMount(source=claim, path=PLACE),), Egress(default="deny")
        request = CreateRequest(image=EMPTY_IMAGE, mounts=mounts, egress=egress)
        async with self._helpers.running(tenant, "volume", request) as managed:
            yield Filesystem(managed.box)
