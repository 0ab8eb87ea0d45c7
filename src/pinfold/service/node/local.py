"""This machine: it turns a request into a running sandbox, and gives back what that took."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from pinfold.backends.local import hosting
from pinfold.backends.local.snapshots import Snapshot
from pinfold.client.sandbox import AsyncSandbox, sandbox_over
from pinfold.concurrency.waiting import offload
from pinfold.rootfs import volumes
from pinfold.service.node import buckets, checks
from pinfold.service.node.images import Images
from pinfold.service.node.snapshot_transfer import SnapshotTransfer, withdraw
from pinfold.service.records.model import (
    HOST_IMAGE,
    Bucket,
    Claim,
    CreateRequest,
    Egress,
    SandboxRecord,
    SnapshotBacked,
    SnapshotRecord,
    VolumeMount,
)
from pinfold.service.records.store import Store
from pinfold.service.settings import ServerSettings
from pinfold.service.tenants.fairness import compute
from pinfold.spec.checks import FILES_ONLY
from pinfold.spec.errors import HostError, PinfoldError, StateError

Bind = tuple[str, str, bool]


async def ready_snapshot(store: Store, tenant: str, id: str) -> SnapshotRecord:
    record = await store.snapshots.get(tenant, id.removesuffix(FILES_ONLY))
    if record.state != "Ready" or record.stored is None:
        raise StateError(f"the snapshot is {record.state}, not Ready", "snapshot_not_ready")
    return record


class LocalNode:
    def __init__(self, settings: ServerSettings, state: str, store: Store) -> None:
        self.settings = settings
        self.state = state
        self.store = store
        self._buckets = f"{state}/server/buckets"
        self._volumes = volumes.Volumes(state)
        self.images = Images(settings, state, store)
        # More launches at once only make each slower, and starve the sandboxes that are running.
        self._launches = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)) + 2)

    @property
    def transfer(self) -> SnapshotTransfer | None:
        return self.images.own.transfer

    async def stored_snapshot(self, tenant: str, id: str) -> str:
        suffix = FILES_ONLY * id.endswith(FILES_ONLY)
        return await self.at_hand(await ready_snapshot(self.store, tenant, id)) + suffix

    async def at_hand(self, record: SnapshotBacked) -> str:
        """The id by which the library knows its files, which are fetched if need be."""
        if self.transfer and record.in_registry:
            await self.transfer.fetch(record)
        elif record.node != self.store.node:
            message = (
                f"the snapshot is on the node {record.node}. To use snapshots on any node, the "
                "operator sets snapshot_repository."
            )
            raise StateError(message, "snapshot_elsewhere")
        assert record.stored
        return record.stored

    async def pack(self, taken: Snapshot) -> dict[str, object]:
        """The fields of `SnapshotBacked` for a new snapshot, once any node can have it."""
        try:
            return {
                "stored": taken.id,
                "in_registry": self.transfer and await self.transfer.send(taken),
            }
        except PinfoldError:
            await offload(taken.delete)
            raise

    async def discard(self, saved: SnapshotBacked, everywhere: bool = True) -> None:
        """As far as it can be done."""
        with suppress(PinfoldError):
            await offload(lambda: Snapshot(str(saved.stored)).delete())
        if everywhere and saved.in_registry:
            with suppress(PinfoldError):
                await withdraw(saved.in_registry)

    async def _root(self, tenant: str, request: CreateRequest) -> dict[str, Any]:
        """The image is pulled if it is missing."""
        if request.template:
            template = await self.store.templates.get(tenant, request.template)
            return {"snapshot": await self.at_hand(template)}
        if request.snapshot:
            return {"snapshot": await self.stored_snapshot(tenant, request.snapshot)}
        if not request.image or request.image == HOST_IMAGE:
            return {}
        return {"image": await self.images.resolve(tenant, request.image, request.login)}

    async def box_settings(
        self, tenant: str, request: CreateRequest, root: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Those of `hosting.create`, but for volumes. `root` stands for the request's image."""
        egress = request.egress or Egress()
        limits = request.limits._asdict() if self.settings.enforce_limits else {}
        return {
            **(root or await self._root(tenant, request)),
            **limits,
            "gpus": request.gpus,
            "env": request.env,
            "network": await compute(len(egress.rules), egress.policy),
            "intercept": request.intercept,
            "tools": False,
            "runtime": self.settings.runtime,
            **({"own_home": request.home} if request.home else {}),
        }

    async def launch(
        self, record: SandboxRecord, root: dict[str, Any] | None = None
    ) -> AsyncSandbox:
        settings = await self.box_settings(record.tenant, record.request, root)
        binds, join = await self.mount(record), record.request.join
        handle = hosting.create(binds=binds, join=join, **settings)
        handle.id = record.id
        box = sandbox_over(handle)
        try:
            async with self._launches:
                await box
        except HostError as error:
            if not str(error).startswith("cannot limit"):
                raise
            hint = "Or start the server with --no-limits."
            raise HostError(f"{error} {hint}", error.code) from None
        return box

    async def mount(self, record: SandboxRecord, fork: bool = False) -> list[Bind]:
        """A fork has its parent's mounts already, and only needs a claim on them."""
        mounts = list(enumerate(record.request.mounts))
        if fork:
            mounts = [(n, mount) for n, mount in mounts if isinstance(mount.source, Claim)]
        if not mounts:
            return []
        # If it is cancelled it must finish first, or `release` would come too soon.
        made = await offload(lambda: [self._bind(record, *m) for m in mounts], interrupted="finish")
        return sorted(made, key=lambda bind: bind[1].count("/"))

    def _bind(self, record: SandboxRecord, number: int, mount: VolumeMount) -> Bind:
        source, tenant = mount.source, self.settings.tenant(record.tenant)
        if isinstance(source, Bucket):
            folder = f"{self._buckets}/{record.family}-{number}"
            may_reach = partial(checks.may_reach, self.settings)
            path = buckets.mount(source, mount.sub_path, mount.read_only, folder, may_reach)
        elif isinstance(source, Claim) and (
            shared := self.settings.shared_volume(record.tenant, source.name)
        ):
            path = volumes.beneath(shared, mount.sub_path, not mount.read_only, 0o777)
        elif isinstance(source, Claim):
            terms = source.create, source.temporary, tenant.max_volumes
            top = self._volumes.claim(record.tenant, source.name, record.id, *terms)
            path = volumes.beneath(top, mount.sub_path, True, 0o777)
        else:
            allowed = self.settings.allow_host_paths + tenant.allow_host_paths
            top = volumes.host_folder(source.path, allowed, self.state, not mount.read_only)
            path = volumes.beneath(top, mount.sub_path, not mount.read_only, None)
        return path, "/" + os.path.normpath(mount.path).lstrip("/"), not mount.read_only

    async def release(self, record: SandboxRecord, last_of_family: bool) -> None:
        for number, mount in enumerate(record.request.mounts):
            if isinstance(source := mount.source, Claim):
                await offload(partial(self._volumes.release, record.tenant, source.name, record.id))
            elif isinstance(source, Bucket) and last_of_family:
                await offload(partial(buckets.unmount, f"{self._buckets}/{record.family}-{number}"))

    async def keep_only(self, records: Collection[SandboxRecord]) -> None:
        """Give back whatever is held for any other sandbox."""

        def work() -> None:
            self._volumes.keep_only({record.id for record in records})
            families = {record.family for record in records}
            for name in os.listdir(self._buckets) if os.path.isdir(self._buckets) else ():
                if name.partition("-")[0] not in families:
                    buckets.unmount(f"{self._buckets}/{name}")

        await offload(work)
