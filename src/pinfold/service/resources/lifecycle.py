"""Starting, ending and recovering sandboxes, for callers who have already been checked.

A sandbox is in `managed` from the moment it is admitted until all that it took has been given back,
so quotas count it throughout. It ends through `end` alone, and only once.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from pinfold.backends.local import hosting
from pinfold.client.sandbox import AsyncSandbox
from pinfold.concurrency.waiting import offload
from pinfold.network.verdict_log import VerdictLog
from pinfold.service.managed import entrypoint, pausing
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.node.local import LocalNode
from pinfold.service.node.network_logs import NetworkLogs
from pinfold.service.records.model import SandboxRecord
from pinfold.service.records.states import Status
from pinfold.service.records.store import Guard
from pinfold.service.tasks import Tasks, explained, log
from pinfold.service.tenants import capacity
from pinfold.service.tenants.capacity import Use
from pinfold.service.tenants.fairness import TenantShares
from pinfold.spec.errors import PinfoldError, StateError
from pinfold.spec.states import State
from pinfold.spec.values import Result

Start = Callable[[ManagedSandbox], Awaitable[AsyncSandbox]]

KILLED = "killed"
_KEPT_OUTPUT = 16 * 1024
_LOST = "its processes are gone: the machine restarted, or they were killed from outside"


class Lifecycle:
    def __init__(self, node: LocalNode, token: Callable[[str], str], shares: TenantShares) -> None:
        self.node = node
        self.managed: dict[str, ManagedSandbox] = {}
        self.draining = False
        self.unsettled = False  # The records may not say what is so.
        self.claiming = asyncio.Lock()  # For the table of volumes.
        self._rows = node.store.sandboxes
        self._here = node.store.node
        self._token = token
        self._shares = shares
        self._endings = Tasks()
        self.network_logs = NetworkLogs(f"{node.state}/server/network-logs")
        self.saved_verdict: object = None  # The latest at the last save, or None to look again.
        self._saving_logs = asyncio.Lock()
        self._released: set[str] = set()
        self._entering: set[str] = set()
        self._unsaved: dict[str, ManagedSandbox] = {}  # Ended, but the store may not know.

    def enter(self, record: SandboxRecord) -> ManagedSandbox:
        self.managed[record.id] = self._manage(record)
        self.managed[record.id].minds_idleness |= bool(self.node.settings.hibernate_after)
        return self.managed[record.id]

    async def forget(self, managed: ManagedSandbox) -> None:
        """A hibernated one is another node's now."""
        if self.managed.pop(managed.id, None) and managed.record.hibernated:
            await managed.tasks.cancel()
            await self.node.discard(managed.record.hibernated, everywhere=False)

    def _manage(self, record: SandboxRecord) -> ManagedSandbox:
        return ManagedSandbox(
            record, self._token(record.id), self._rows, self._shares.of(record.tenant)
        )

    def admit(self, wanted: Use, warm: Iterable[Use]) -> None:
        if self.draining:
            raise StateError("the node is shutting down. Try again.", "server_full")
        awake = (m.record for m in self.managed.values() if m.waking or not m.record.hibernated)
        running = (Use(record.tenant, record.request) for record in awake)
        capacity.admit(self.node.settings, self.node.state, wanted, [*running, *warm])

    async def begin(
        self, record: SandboxRecord, start: Start, guard: Guard | None
    ) -> ManagedSandbox:
        """It counts from before this first waits, and takes nothing until it has a record."""
        managed = self.enter(record)
        managed.tell("lifecycle", Status.PENDING)
        self._entering.add(managed.id)
        try:
            await self._rows.add(managed.record, guard)
        except BaseException:
            if not managed.ending:
                del self.managed[managed.id]
            raise
        finally:
            self._entering.discard(managed.id)
        if not managed.ending:
            self.provision(managed, start)
        return managed

    def provision(self, managed: ManagedSandbox, start: Start) -> None:
        """Take it from Pending to Running, or else to Failed."""
        managed.tasks.spawn(self._provision(managed, start))

    async def _provision(self, managed: ManagedSandbox, start: Start) -> None:
        try:
            managed.started = await start(managed)
            await entrypoint.begin(managed)
            await managed.save()
            # The time that a pull or a hook took is not taken out of its life.
            timeout, expires = managed.record.request.timeout, managed.record.expires
            if timeout and expires and managed.record.reason != "rolling_back":
                expires = max(expires, time.time() + timeout)
            await managed.move(Status.RUNNING, expires=expires)
        except Exception as error:
            managed.failure = explained(error)
            self.end(managed, Status.FAILED, managed.failure.code, str(managed.failure))
        else:
            self.watch(managed)

    def watch(self, managed: ManagedSandbox) -> None:
        self.saved_verdict = None  # Its log was out of reach while it started.
        entrypoint.watch(managed, partial(self._exited, managed))

    def _exited(self, managed: ManagedSandbox, result: Result) -> None:
        if managed.record.request.ready:
            managed.tell("process", f"the start command {entrypoint.outcome(result)}")
            return
        state = Status.TERMINATED if result.ok else Status.FAILED
        reason = "out_of_memory" if result.cause == "out_of_memory" else "entrypoint_exited"
        self.end(managed, state, reason, f"the entrypoint {entrypoint.outcome(result)}")

    def end(
        self, managed: ManagedSandbox, state: Status, reason: str, message: str
    ) -> Awaitable[None]:
        """It ends whether or not the result is awaited. The first reason given stands."""
        if managed.ending is None:
            managed.ending = self._endings.spawn(self._end(managed, state, reason, message))
        return asyncio.shield(managed.ending)

    async def _end(self, managed: ManagedSandbox, state: Status, reason: str, message: str) -> None:
        await managed.tasks.cancel()
        async with managed.lock:
            await managed.tasks.cancel()  # It may have been waking.
            try:
                try:
                    if state is Status.TERMINATED and managed.record.state is not Status.STOPPING:
                        await managed.move(Status.STOPPING, reason, message)
                finally:
                    await self._release(managed)
            except Exception:
                log.exception("clearing up after a sandbox failed", extra={"sandbox": managed.id})
            output = managed.output[-_KEPT_OUTPUT:].decode("utf-8", "replace")
            del self.managed[managed.id]
            self._released.discard(managed.id)
            hidden, remembered = reason in ("user_delete", KILLED), reason == KILLED
            output = output if remembered or not hidden else ""
            self._unsaved[managed.id] = managed
            await managed.move(
                state, reason, message, output=output, hidden=hidden, remembered=remembered
            )
            if not managed.unsaved:
                self._unsaved.pop(managed.id, None)

    async def _release(self, managed: ManagedSandbox) -> None:
        await managed.detach_all()
        if managed.started:
            await managed.started.close()
        async with self._saving_logs:
            self.network_logs.remove(managed.id)
        if saved := managed.record.hibernated:
            await managed.write_behind()
            await self.node.discard(saved, everywhere=not (managed.disowned or managed.unsaved))
            managed.record = managed.record.but(hibernated=None)
        if managed.record.request.mounts:
            self._released.add(managed.id)
            family = {
                o.id for o in self.managed.values() if o.record.family == managed.record.family
            }
            await self.node.release(managed.record, last_of_family=family <= self._released)

    def inspect(self, managed: ManagedSandbox) -> None:
        """End it if it is due to, or has died."""
        if managed.lost:
            self.end(managed, Status.FAILED, "sandbox_lost", _LOST)
        elif (managed.record.expires or math.inf) <= time.time() and not pausing.pause_on_expiry(
            managed
        ):
            self.end(managed, Status.TERMINATED, "ttl_expiry", "it reached its time of expiry")
        elif managed.record.request.auto_pause.after_idle:
            pausing.pause_if_idle(managed)

    async def save_changed_logs(self) -> None:
        """Looking at each of 1,000 idle sandboxes would take over 1% of a core."""
        if self.saved_verdict is not (latest := VerdictLog.latest):
            self.saved_verdict = latest
            await self.save_logs()

    async def save_logs(self, *only: ManagedSandbox) -> None:
        for managed in only or list(self.managed.values()):
            gateway = managed.started and not managed.waking and managed.handle.gateway
            if gateway and self.network_logs.is_behind(managed.id, log := gateway.verdict_log):
                async with self._saving_logs:
                    if not managed.ending:
                        await offload(partial(self.network_logs.save, managed.id, log))

    async def restore_log(self, managed: ManagedSandbox) -> None:
        if gateway := managed.handle.gateway:
            await offload(partial(self.network_logs.restore, managed.id, gateway.verdict_log))

    async def recover(self) -> None:
        """Bring the records and what the keeper holds into agreement."""
        kept = await offload(hosting.recover)
        for record in await self._rows.unended(node=self._here):
            managed = self.enter(record)
            if record.id in kept and not record.hibernated and managed.take_over(kept[record.id]):
                del kept[record.id]
                await self.restore_log(managed)
        self.network_logs.keep_only(self.managed.keys())
        for handle in kept.values():
            await offload(handle.close)
        await asyncio.gather(*map(self._resume_care, list(self.managed.values())))
        await self.node.keep_only([managed.record for managed in self.managed.values()])

    async def _resume_care(self, managed: ManagedSandbox) -> None:
        record = managed.record
        if record.state is Status.STOPPING:
            return await self.end(managed, Status.TERMINATED, record.reason, record.message)
        if record.hibernated:
            return self.inspect(managed)
        if record.state is Status.PENDING and (record.reason or not managed.started):
            message = "the server stopped while it was starting"
            return await self.end(managed, Status.FAILED, "server_restarted", message)
        if not (managed.started and managed.handle.alive):
            return await self.end(managed, Status.FAILED, "sandbox_lost", _LOST)
        try:
            if record.state in (Status.PAUSING, Status.RESUMING):
                # Either may have been cut off halfway, and after both steps it is known to be so.
                await managed.box.pause()
                if record.state is Status.RESUMING:
                    await managed.box.resume()
        except PinfoldError as error:
            return await self.end(managed, Status.FAILED, error.code, str(error))
        managed.tell("lifecycle", "taken over by a restarted server")
        if record.state not in (Status.RUNNING, Status.PAUSED):
            await managed.move(
                Status.PAUSED if managed.handle.state is State.PAUSED else Status.RUNNING
            )
        self.watch(managed)
        return self.inspect(managed)

    async def stored(self, tenant: str | None, id: str, recall: bool = False) -> SandboxRecord:
        """The record of one that is not managed, even if the store failed as it ended."""
        await self._save_end(id)
        found = await self._rows.find(id) if recall else None
        if found and found.remembered and found.tenant == tenant:
            return found
        return await self._rows.get(tenant, id)

    async def _save_end(self, id: str) -> None:
        if (gone := self._unsaved.get(id)) and gone.record.ended:
            await self._rows.update_own(gone.record)
            self._unsaved.pop(id, None)

    async def settle(self) -> None:
        """After the store has failed, or has been out of reach: make it and the truth agree."""
        for id in list(self._unsaved):
            await self._save_end(id)
        known, stored = set(self.managed), self.managed.keys() - self._entering
        rows = {record.id: record for record in await self._rows.unended(node=self._here)}
        for id in stored:
            if (managed := self.managed.get(id)) is None:
                continue
            if id not in rows and managed.record.can_move:
                await self.forget(managed)
            elif id not in rows:
                self.end(managed, Status.FAILED, "node_lost", "its node had been given up for lost")
            elif rows[id].model_dump_json() != managed.record.model_dump_json():
                await managed.update()
        # A create was told that it had failed, but its record had been added.
        for id in rows.keys() - known - self.managed.keys() - self._unsaved.keys():
            if rows[id].hibernated:  # Or an adoption was.
                self.enter(rows[id])
                continue
            message = "the database failed while it was starting"
            await self._manage(rows[id]).move(Status.FAILED, "server_restarted", message)

    async def write_off(self, reason: str, message: str) -> None:
        """End the records of sandboxes whose processes are known to be gone."""
        for managed in list(map(self.enter, await self._rows.unended(node=self._here))):
            await self.end(managed, Status.TERMINATED, reason, message)
        await self.node.keep_only([])

    async def close(self) -> None:
        """Stop looking after the sandboxes, which run on."""
        await self.save_logs()
        for managed in list(self.managed.values()):
            await (asyncio.wait([managed.ending]) if managed.ending else managed.tasks.cancel())
