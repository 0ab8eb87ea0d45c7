"""The images that are one tenant's own: built, loaded, tagged or pulled by it.

Each name is a record, so no tenant moves or sees another's. A hold keeps the image in a node's
store. In a cluster with a snapshot repository, the image is also there, for any node to fetch.
"""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from weakref import WeakValueDictionary

import sqlalchemy as sa

from pinfold.backends.local.origin import image_store
from pinfold.concurrency.waiting import offload
from pinfold.images import manifest, reference
from pinfold.service.node.snapshot_transfer import SnapshotTransfer
from pinfold.service.records.database import take_turn
from pinfold.service.records.model import ImageRecord, new_id
from pinfold.service.records.store import IMAGES, Store
from pinfold.service.settings import ServerSettings
from pinfold.service.tenants.capacity import over_quota
from pinfold.spec.errors import ImageError, StateError, suppress_code

MAX_TENANT_CONFIG = 1 << 20
_HOLD = "tenant-image:"


def _id(tenant: str, name: str) -> str:
    return hashlib.sha256(f"{tenant}\0{name}".encode()).hexdigest()[:40]


async def find_own(store: Store, tenant: str, ref: str) -> ImageRecord | None:
    if not (digits := reference.id_prefix(ref)):
        return await store.images.find(_id(tenant, reference.parse(ref).full))
    c = IMAGES.c
    query = sa.select(c.id).where(c.tenant == tenant, c.handle.startswith(digits)).limit(1)
    found = await store.run(lambda db: db.scalar(query))
    return found and await store.images.find(found)


class OwnImages:
    def __init__(self, settings: ServerSettings, state: str, store: Store) -> None:
        self._settings, self._store, self._rows = settings, store, store.images
        self._images = image_store(state)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.transfer: SnapshotTransfer | None = None

    def _turn(self, id: str) -> asyncio.Lock:
        """For a record and its hold."""
        return self._turns.setdefault(id, asyncio.Lock())

    async def at_hand(self, record: ImageRecord) -> str:
        """Its id, once this node has it."""
        hold = _HOLD + record.id
        async with self._turn(record.id):
            with suppress_code("image_not_found"):
                await offload(partial(self._images.hold, hold, record.image))
                return record.image
            if record.in_registry:
                pull = partial(self._images.pull, record.in_registry, hold=hold)
                return (await offload(pull, interrupted="finish")).id
        if record.node == self._store.node:
            raise ImageError("the image's files have been removed", "image_not_found")
        message = (
            f"the image is on the node {record.node}. To use images on any node, the operator "
            "sets snapshot_repository."
        )
        raise StateError(message, "image_elsewhere")

    def _check_quota(self, db: sa.Connection, tenant: str) -> None:
        most = self._settings.tenant(tenant).max_images
        if (db.scalar(sa.select(sa.func.count()).where(IMAGES.c.tenant == tenant)) or 0) >= most:
            raise over_quota("max_images", most)

    async def require_room(self, tenant: str, name: str | None) -> None:
        if not (name and await find_own(self._store, tenant, name)):
            await self._store.run(lambda db: self._check_quota(db, tenant))

    def _describe(self, image: str) -> dict[str, object]:
        config = self._images.get(image).config.raw
        if len(manifest.encode(config)) > MAX_TENANT_CONFIG:
            raise ImageError(
                f"on a server, an image's config has at most {MAX_TENANT_CONFIG} bytes"
            )
        row = next(row for row in self._images.list() if row.id == image)
        return {"config": config, "platform": row.platform, "layers": row.layers, "size": row.size}

    async def add(self, tenant: str, image: str, name: str | None) -> ImageRecord:
        """Give the tenant an image that is stored here. With no name, it is known by its id."""
        name = reference.parse(name).full if name else image
        id = _id(tenant, name)

        def write(db: sa.Connection) -> None:
            take_turn(db, f"tenant {tenant}")
            if not self._rows.update_in(db, record):
                self._check_quota(db, tenant)
                self._rows.add_in(db, record)

        try:
            async with self._turn(id):
                if (same := await self._rows.find(id)) and same.image == image:
                    return same
                before = (await offload(self._images.holds)).get(_HOLD + id)
                await offload(partial(self._images.hold, _HOLD + id, image))
                if before:  # No record has this hold, so the image goes unless another keeps it.
                    await offload(partial(self._images.hold, f"{_HOLD}former-{id}", before))
                record = ImageRecord(
                    id=id,
                    tenant=tenant,
                    node=self._store.node,
                    name=name,
                    image=image,
                    in_registry=await self.transfer.send_image(image) if self.transfer else None,
                ).but(**await offload(partial(self._describe, image)))
                await self._store.run(write, id)
        finally:
            await self._let_go([id, f"former-{id}"])
        return record

    @asynccontextmanager
    async def arriving(self) -> AsyncIterator[str]:
        """A hold for an image that is on its way in."""
        id = f"new-{new_id()}"
        try:
            async with self._turn(id):
                yield _HOLD + id
        finally:
            await self._let_go([id])

    async def remove(self, records: list[ImageRecord]) -> None:
        for record in records:
            await self._rows.remove(record.id)
        if self._settings.role != "api":
            await self._let_go([record.id for record in records])

    async def tidy(self) -> None:
        """Let go of those that were removed elsewhere, or that a crash left."""
        holds = await offload(self._images.holds)
        ids = {name.removeprefix(_HOLD) for name in holds if name.startswith(_HOLD)}
        gone = ids - await self._rows.visible(ids)
        await self._let_go([id for id in gone if not self._turn(id).locked()])

    async def _let_go(self, ids: list[str]) -> None:
        """Of those that have no record."""
        for id in ids:
            async with self._turn(id):
                if not await self._rows.find(id):
                    await offload(partial(self._images.let_go, [_HOLD + id]))
