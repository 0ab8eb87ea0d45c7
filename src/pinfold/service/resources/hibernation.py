"""Paused sandboxes that are on disk, and have no process.

The record has the id of a live snapshot, and sealed with the tenant's keys, the settings that
records otherwise leave out. While it has them, they are the truth, and the sandbox is Paused.
"""

from __future__ import annotations

import asyncio
import json
import os
import time
from contextlib import suppress
from functools import partial

import sqlalchemy as sa

from pinfold.backends.local import hosting
from pinfold.backends.local.snapshots import Snapshot
from pinfold.client.sandbox import sandbox_over
from pinfold.concurrency.waiting import offload
from pinfold.kernel.paths import Fd, syncfs
from pinfold.service.managed import pausing
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.records.database import take_turn
from pinfold.service.records.model import Bucket, Hibernated, SandboxRecord
from pinfold.service.records.states import Status
from pinfold.service.resources.lifecycle import Lifecycle
from pinfold.service.resources.pools import Pools
from pinfold.service.tasks import Tasks
from pinfold.service.tenants import capacity
from pinfold.service.tenants.capacity import Use
from pinfold.service.tenants.keys import Keys
from pinfold.spec.errors import InvalidError, PinfoldError, StateError

_NAME = "hibernated-"  # With the sandbox's id, that of its snapshot.
_SETTLING, _RETRY = 10, 300  # Seconds: until one that was loaded goes back, and after a failure.
_SAMPLE, _BUSY = 1, 0.1  # One that uses this share of a CPU for that many seconds is not idle.
_ADOPTED_AT_ONCE = 50


class Hibernation:
    """For `save` and `load`, the caller holds the sandbox's lock, and it is Paused."""

    def __init__(self, lifecycle: Lifecycle, pools: Pools, keys: Keys, tasks: Tasks) -> None:
        self._life, self._pools = lifecycle, pools
        self._node, self._keys, self._tasks = lifecycle.node, keys, tasks
        self._rows = self._node.store.sandboxes
        self._turns = asyncio.Semaphore(2)  # For those that go by themselves.

    def require_possible(self, managed: ManagedSandbox) -> None:
        managed.handle.instance.machine.require_checkpoints()
        if any(isinstance(mount.source, Bucket) for mount in managed.record.request.mounts):
            raise InvalidError("a sandbox with a bucket cannot hibernate", "live_unsupported")
        if managed.handle.is_member:  # Nothing that the others send could wake it.
            raise InvalidError("a member of a network cannot hibernate", "live_unsupported")

    def _is_possible(self, managed: ManagedSandbox) -> bool:
        try:
            self.require_possible(managed)
        except PinfoldError:
            return False
        return True

    async def save(self, managed: ManagedSandbox) -> None:
        await _to_the_end(self._tasks.spawn(self._save(managed)))

    async def try_to_save(self, managed: ManagedSandbox) -> None:
        """If that cannot be done, it stays paused, with its processes."""
        try:
            if self._is_possible(managed):
                await self.save(managed)
        except PinfoldError as error:
            managed.tell("lifecycle", f"it stays in memory: {error}")
            managed.stays_until = time.time() + _RETRY

    async def _save(self, managed: ManagedSandbox) -> PinfoldError | None:
        box, handle, record = managed.box, managed.handle, managed.record
        await self._life.save_logs(managed)
        saved = Hibernated(
            id=record.id, tenant=record.tenant, node=record.node, state="Ready", sealed=()
        )
        managed.started = None  # So that no change is accepted that the sealed settings lack.
        try:
            capacity.require_disk(self._node.settings, self._node.state)
            taken = await box.snapshot(_NAME + record.id, live=True)
            saved = saved.but(**await self._node.pack(taken))
            text = json.dumps([await offload(partial(hosting.settings_now, handle)), managed.notes])
            await managed.update(hibernated=saved.but(sealed=self._keys.seal(record.tenant, text)))
        except BaseException as error:
            managed.started, self._life.saved_verdict = box, None
            if saved.stored:
                await self._node.discard(saved)
            if isinstance(error, PinfoldError):
                return error
            raise
        managed.tell("lifecycle", "hibernated")
        await offload(self._sync)
        await managed.tasks.cancel()
        await managed.detach_all()
        await box.close()
        return None

    def _sync(self) -> None:
        """SQLite's last commit could otherwise be lost in a power cut."""
        with suppress(OSError), Fd(os.open(self._node.state, os.O_RDONLY)) as fd:
            syncfs(fd)

    async def load(self, managed: ManagedSandbox) -> None:
        """Give it its processes back, frozen. On an error it is still hibernated."""
        if saved := managed.record.hibernated:
            await _to_the_end(self._tasks.spawn(self._load(managed, saved)))

    async def _load(self, managed: ManagedSandbox, saved: Hibernated) -> PinfoldError | None:
        try:
            await self._start(managed, saved)
            await managed.box.pause()
            await managed.save()
            await self._life.restore_log(managed)
            await managed.update(hibernated=None, baseline="it woke")
        except PinfoldError as error:
            box, managed.started, managed.waking = managed.started, None, False
            if box:
                await box.close()
            if error.code == "checkpoint_unusable":
                way = "A snapshot of the sandbox still gives its files."
                return StateError(f"{str(error).rpartition('. ')[0]}. {way}", error.code)
            return error
        managed.waking, managed.stays_until = False, time.time() + _SETTLING
        managed.output.clear()  # The entrypoint's is read again.
        self._life.watch(managed)
        await self._node.discard(saved)
        return None

    async def _start(self, managed: ManagedSandbox, saved: Hibernated) -> None:
        record, request = managed.record, managed.record.request
        if (text := self._keys.unseal(record.tenant, saved.sealed)) is None:
            message = "every API key has changed since the sandbox hibernated. Bring one back"
            raise StateError(message, "checkpoint_unusable")
        await managed.update()
        if managed.disowned:
            raise StateError("the sandbox has moved to another node", "invalid_state")
        settings, managed.notes = json.loads(text)
        self._life.admit(Use(record.tenant, request), self._pools.uses())
        managed.waking = True
        snapshot, binds = await self._node.at_hand(saved), await self._node.mount(record)
        handle = hosting.revive(settings, snapshot, binds, request.intercept, request.home)
        handle.id = record.id
        managed.started = await sandbox_over(handle)
        if handle.gateway:
            handle.gateway.vault_revision = settings["vault_revision"]

    def inspect(self, managed: ManagedSandbox) -> None:
        if self._is_due(managed) and not managed.lock.locked():
            managed.stays_until = time.time() + _SETTLING
            self._tasks.spawn(self._rest(managed))

    def _is_due(self, managed: ManagedSandbox, now: bool = False) -> bool:
        record, after = managed.record, self._node.settings.hibernate_after
        if record.hibernated or record.helper or managed.ending:
            return False
        idle = after and managed.idle_seconds >= after
        return (
            record.state in (Status.RUNNING, Status.PAUSED)
            and (now or time.time() >= managed.stays_until)
            and bool(idle or pausing.is_suspended(managed) or record.reason == pausing.HIBERNATED)
            and self._is_possible(managed)
        )

    async def _rest(self, managed: ManagedSandbox) -> None:
        with suppress(PinfoldError):
            if managed.record.state is Status.RUNNING and await _is_busy(managed):
                managed.used = time.time()
            async with self._turns, managed.lock:
                if not self._is_due(managed, now=True):
                    return
                if managed.record.state is Status.RUNNING:
                    await pausing.pause(managed, pausing.IDLE)
                await self.try_to_save(managed)
                if managed.record.reason == pausing.IDLE and not managed.record.hibernated:
                    await pausing.resume(managed)

    async def recover(self) -> None:
        """Remove the snapshots that a crash, or a move to another node, has left behind."""
        wanted = {h.stored for m in self._life.managed.values() if (h := m.record.hibernated)}
        for snapshot in await offload(Snapshot.all):
            if (snapshot.name or "").startswith(_NAME) and snapshot.id not in wanted:
                await offload(snapshot.delete)

    async def hand_over(self) -> None:
        """On a node that is draining: leave those that can move to any other."""
        for managed in [m for m in self._life.managed.values() if m.record.can_move]:
            async with managed.lock:
                if managed.record.can_move and not managed.ending:
                    await managed.update(node="")
                    await self._life.forget(managed)

    async def adopt(self) -> None:
        """On a node: take some of those that have none."""

        def work(db: sa.Connection) -> list[SandboxRecord]:
            take_turn(db, "adoption")
            found = self._rows.where_in(db, ended=None, node="")[:_ADOPTED_AT_ONCE]
            ours = [record.but(node=self._node.store.node) for record in found if record.can_move]
            return [record for record in ours if self._rows.update_in(db, record)]

        if not self._life.draining and await self._rows.unended(node=""):
            for record in await self._node.store.run(work):
                self._life.enter(record)


async def _to_the_end(work: asyncio.Task[PinfoldError | None]) -> None:
    """A caller who is cancelled keeps the lock until the work is done."""
    try:
        error = await asyncio.shield(work)
    except asyncio.CancelledError:
        await asyncio.wait([work])
        raise
    if error:
        raise error


async def _is_busy(managed: ManagedSandbox) -> bool:
    if (gateway := managed.handle.gateway) and gateway.has_connections:
        return True
    before = (await managed.handle.counters())["cpu_seconds"]
    await asyncio.sleep(_SAMPLE)
    return bool((await managed.handle.counters())["cpu_seconds"] - before > _BUSY * _SAMPLE)
