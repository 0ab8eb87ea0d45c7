"""This machine: it turns an order into a running sandbox, and gives back what that took."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Collection
from functools import partial
from typing import Any

from pinfold.sandbox.hosted import HostedSandbox
from pinfold.sandbox.snapshots import Snapshot
from pinfold.sandbox.waiting import offload
from pinfold.service import buckets, checks, volumes
from pinfold.service.cluster.courier import Courier
from pinfold.service.fairness import compute
from pinfold.service.images import Images
from pinfold.service.model import (
    HOST_IMAGE,
    Bucket,
    Claim,
    Egress,
    Mount,
    Order,
    Packed,
    Record,
    SnapshotRecord,
)
from pinfold.service.settings import Settings
from pinfold.service.store import Store
from pinfold.spec.errors import HostError, PinfoldError, StateError

Bind = tuple[str, str, bool]


async def ready_snapshot(store: Store, tenant: str, id: str) -> SnapshotRecord:
    record = await store.snapshots.get(tenant, id)
    if record.state != "Ready" or record.stored is None:
        raise StateError(f"the snapshot is {record.state}, not Ready", "snapshot_not_ready")
    return record


class Node:
    def __init__(self, settings: Settings, state: str, store: Store, shared: bool) -> None:
        self._settings = settings
        self._state = state
        self._store = store
        self._buckets = f"{state}/server/buckets"
        self._volumes = volumes.Volumes(state)
        self.images = Images(state, store, shared)
        self.courier: Courier | None = None
        # More launches at once only make each slower, and starve the sandboxes that are running.
        self._launches = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)) + 2)

    async def stored_snapshot(self, tenant: str, id: str) -> str:
        return await self._at_hand(await ready_snapshot(self._store, tenant, id))

    async def _at_hand(self, record: Packed) -> str:
        """The id by which the library knows its files, which are fetched if need be."""
        if self.courier and record.parcel:
            await self.courier.fetch(record)
        elif record.node != self._store.node:
            message = (
                f"the snapshot is on the node {record.node}. To use snapshots on any node, the "
                "operator sets snapshot_repository."
            )
            raise StateError(message, "snapshot_elsewhere")
        assert record.stored
        return record.stored

    async def pack(self, taken: Snapshot) -> dict[str, object]:
        """The fields of `Packed` for a new snapshot, once any node can have it."""
        try:
            return {"stored": taken.id, "parcel": self.courier and await self.courier.send(taken)}
        except PinfoldError:
            await offload(taken.delete)
            raise

    async def _root(self, tenant: str, order: Order) -> dict[str, Any]:
        """The image is pulled if it is missing."""
        if order.template:
            template = await self._store.templates.get(tenant, order.template)
            return {"snapshot": await self._at_hand(template)}
        if order.snapshot:
            return {"snapshot": await self.stored_snapshot(tenant, order.snapshot)}
        if not order.image or order.image == HOST_IMAGE:
            return {}
        if self.courier:
            self.courier.check_image(order.image)
        return {"image": await self.images.resolve(tenant, order.image, order.login)}

    async def box_settings(
        self, tenant: str, order: Order, root: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Those of HostedSandbox, but for volumes. `root` stands for the order's image."""
        egress = order.egress or Egress()
        limits = order.limits._asdict() if self._settings.enforce_limits else {}
        return {
            **(root or await self._root(tenant, order)),
            **limits,
            "gpus": order.gpus,
            "env": order.env,
            "network": await compute(len(egress.rules), egress.policy),
            "intercept": order.intercept,
            "tools": False,
            "runtime": self._settings.runtime,
            **({"own_home": order.home} if order.home else {}),
        }

    async def launch(self, record: Record, root: dict[str, Any] | None = None) -> HostedSandbox:
        settings = await self.box_settings(record.tenant, record.order, root)
        box = HostedSandbox(binds=await self.mount(record), **settings)
        try:
            async with self._launches:
                await box
        except HostError as error:
            if not str(error).startswith("cannot limit"):
                raise
            hint = "Or start the server with --no-limits."
            raise HostError(f"{error} {hint}", error.code) from None
        return box

    async def mount(self, record: Record, fork: bool = False) -> list[Bind]:
        """A fork has its parent's mounts already, and only needs a claim on them."""
        mounts = list(enumerate(record.order.mounts))
        if fork:
            mounts = [(n, mount) for n, mount in mounts if isinstance(mount.source, Claim)]
        if not mounts:
            return []
        work = asyncio.ensure_future(offload(lambda: [self._bind(record, *m) for m in mounts]))
        try:
            return sorted(await asyncio.shield(work), key=lambda bind: bind[1].count("/"))
        except asyncio.CancelledError:
            await asyncio.gather(work, return_exceptions=True)  # Or `release` would come too soon.
            raise

    def _bind(self, record: Record, number: int, mount: Mount) -> Bind:
        source, tenant = mount.source, self._settings.tenant(record.tenant)
        if isinstance(source, Bucket):
            folder = f"{self._buckets}/{record.family}-{number}"
            may_reach = partial(checks.may_reach, self._settings)
            path = buckets.mount(source, mount.sub_path, mount.read_only, folder, may_reach)
        elif isinstance(source, Claim) and (
            shared := self._settings.shared_volume(record.tenant, source.name)
        ):
            path = volumes.beneath(shared, mount.sub_path, not mount.read_only, 0o777)
        elif isinstance(source, Claim):
            terms = source.create, source.temporary, tenant.max_volumes
            top = self._volumes.claim(record.tenant, source.name, record.id, *terms)
            path = volumes.beneath(top, mount.sub_path, True, 0o777)
        else:
            allowed = self._settings.allow_host_paths + tenant.allow_host_paths
            top = volumes.host_folder(source.path, allowed, self._state, not mount.read_only)
            path = volumes.beneath(top, mount.sub_path, not mount.read_only, None)
        return path, "/" + os.path.normpath(mount.path).lstrip("/"), not mount.read_only

    async def release(self, record: Record, last_of_family: bool) -> None:
        for number, mount in enumerate(record.order.mounts):
            if isinstance(source := mount.source, Claim):
                await offload(partial(self._volumes.release, record.tenant, source.name, record.id))
            elif isinstance(source, Bucket) and last_of_family:
                await offload(partial(buckets.unmount, f"{self._buckets}/{record.family}-{number}"))

    async def keep_only(self, records: Collection[Record]) -> None:
        """Give back whatever is held for any other sandbox."""

        def work() -> None:
            self._volumes.keep_only({record.id for record in records})
            families = {record.family for record in records}
            for name in os.listdir(self._buckets) if os.path.isdir(self._buckets) else ():
                if name.partition("-")[0] not in families:
                    buckets.unmount(f"{self._buckets}/{name}")

        await offload(work)
