"""Tenants' snapshots.

The files are the library's snapshot, named after the record. A record is written before its files
are, and removed after them, so a start can finish whatever a crash cut off.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import TypeVar

from pinfold.backends.local.snapshots import Snapshot, copy_of
from pinfold.concurrency.waiting import offload
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.node import snapshot_transfer
from pinfold.service.node.local import LocalNode
from pinfold.service.records.database import persist
from pinfold.service.records.model import SnapshotBacked, SnapshotRecord, new_id
from pinfold.service.records.states import Status
from pinfold.service.records.store import Rows
from pinfold.service.resources.admission import Admission
from pinfold.service.resources.pools import Pools
from pinfold.service.resources.sandboxes import Sandboxes
from pinfold.service.tasks import PATIENCE, Tasks, explained, log
from pinfold.service.tenants import capacity
from pinfold.spec.checks import FILES_ONLY
from pinfold.spec.errors import ImageError, PinfoldError, StateError

P = TypeVar("P", bound=SnapshotBacked)

INTERRUPTED = "the server stopped while it was being made"


def stored_name(id: str) -> str:
    return f"server-{id}"


async def find_stored(ref: str) -> Snapshot | None:
    with suppress(ImageError):
        return await offload(lambda: Snapshot(ref))
    return None


async def discard(id: str, stored: str | None) -> None:
    if found := await find_stored(stored or stored_name(id)):
        await offload(found.delete)


class Snapshots:
    def __init__(self, node: LocalNode, sandboxes: Sandboxes, pools: Pools, tasks: Tasks) -> None:
        self._node, self._sandboxes, self._pools, self._tasks = node, sandboxes, pools, tasks
        self._rows = node.store.snapshots
        self._admission = Admission(node.settings, node.store)
        # For adding a record. `require_room` alone cannot see what other nodes are adding.
        self.guard = self._admission.snapshot
        self.counting = asyncio.Lock()  # Held from `require_room` until the new record is stored.
        self.busy = 0

    async def require_room(self, tenant: str) -> None:
        """A template is a snapshot too."""
        capacity.require_disk(self._node.settings, self._node.state)
        if self._node.settings.tenant(tenant).max_snapshots is not None:
            await self._node.store.run(lambda db: self._admission.check_snapshots(db, tenant))

    async def take(
        self,
        tenant: str,
        sandbox: str,
        name: str | None = None,
        paused_ok: bool = False,
        live: bool = False,
    ) -> SnapshotRecord:
        """Returns when it is Ready or Failed, or as Creating if that takes long."""
        states = (Status.RUNNING, Status.PAUSED) if paused_ok else (Status.RUNNING,)
        async with (
            self._sandboxes.holding(
                tenant, sandbox, *states, loads=live or not paused_ok
            ) as managed,
            self.counting,
        ):
            if live:
                managed.handle.instance.machine.require_checkpoints()
            await self.require_room(tenant)
            record = SnapshotRecord(
                id=new_id(),
                tenant=tenant,
                node=self._node.store.node,
                state="Creating",
                sandbox=sandbox,
                name=name,
                metadata={} if name is None else {"name": name},
            )
            await self._rows.add(record, self.guard(tenant))
            work = self._tasks.spawn(self._capture(managed, record, live))
        await asyncio.wait([work], timeout=PATIENCE)
        return work.result() if work.done() else record

    async def _capture(
        self, managed: ManagedSandbox, record: SnapshotRecord, live: bool
    ) -> SnapshotRecord:
        self.busy += 1
        try:
            try:
                async with managed.lock:
                    name = stored_name(record.id)
                    if saved := managed.record.hibernated:  # Its files can be had without a wake.
                        stored = await self._node.at_hand(saved) + FILES_ONLY * (not live)
                        taken = await offload(lambda: copy_of(stored, name))
                    else:
                        taken = await managed.box.snapshot(name, live=live)
                outcome = {"state": "Ready", **await self._node.pack(taken)}
            except Exception as error:
                outcome = {"state": "Failed", "message": str(explained(error))}
            return await persist(lambda: self._mark(record, **outcome))
        finally:
            self.busy -= 1

    async def _mark(self, record: SnapshotRecord, **changes: object) -> SnapshotRecord:
        record = record.but(**changes, changed=time.time())
        await self._rows.update(record)
        return record

    async def delete(self, tenant: str, id: str) -> None:
        record = await self._rows.get(tenant, id)
        if record.state == "Creating":
            raise StateError("the snapshot is still being made", "snapshot_not_ready")
        for pool in await self._pools.all(tenant):
            if (pool.template.snapshot or "").partition(":")[0] == id:
                message = f"the pool {pool.name} starts from that snapshot"
                raise StateError(message, "snapshot_in_use")
        await self.remove(self._rows, record.but(state="Deleting"))

    async def remove(self, rows: Rows[P], record: P) -> None:
        """A snapshot or a template. If a registry is in the way, it is finished later."""
        await rows.update(record.but(hidden=True))
        if record.in_registry:
            try:
                await snapshot_transfer.withdraw(record.in_registry)
            except PinfoldError as error:
                log.warning("a snapshot is still in the registry", extra={"why": str(error)})
                if error.code != "registry_refused":
                    return
        if self._node.settings.role != "api":
            await discard(record.id, record.stored)
        await rows.remove(record.id)

    async def finish_removals(self) -> None:
        store = self._node.store
        for snapshot in await store.snapshots.unended(hidden=True):
            await self.remove(store.snapshots, snapshot)
        for template in await store.templates.unended(hidden=True):
            await self.remove(store.templates, template)

    async def drop_copies(self) -> None:
        """On a node: remove the files of those that have been deleted through a replica."""
        store, prefix = self._node.store, stored_name("")
        named = ((s.name or "", s) for s in await offload(Snapshot.all))
        copies = {name.removeprefix(prefix): s for name, s in named if name.startswith(prefix)}
        kept = await store.snapshots.visible(copies) | await store.templates.visible(copies)
        for id in copies.keys() - kept:
            await offload(copies[id].delete)

    async def recover(self) -> None:
        for record in await self._rows.unended(node=self._node.store.node, hidden=False):
            if record.state == "Failed" or record.in_registry:
                continue
            found = await find_stored(record.stored or stored_name(record.id))
            if found is None:
                message = "its files have been removed" if record.stored else INTERRUPTED
                await self._mark(record, state="Failed", message=message)
            elif record.state == "Creating" and self._node.transfer:
                await offload(found.delete)
                await self._mark(record, state="Failed", message=INTERRUPTED)
            elif record.state == "Creating":
                await self._mark(record, state="Ready", stored=found.id)
