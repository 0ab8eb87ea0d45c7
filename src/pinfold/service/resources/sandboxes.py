"""What a tenant can do with sandboxes."""

from __future__ import annotations

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from weakref import WeakValueDictionary

from pinfold.client.sandbox import AsyncSandbox
from pinfold.concurrency.waiting import offload
from pinfold.service.managed import pausing
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.node import checks
from pinfold.service.node.local import ready_snapshot
from pinfold.service.records.model import Bucket, CreateRequest, SandboxRecord, new_id
from pinfold.service.records.states import ENDED, Status
from pinfold.service.resources.admission import Admission
from pinfold.service.resources.hibernation import Hibernation
from pinfold.service.resources.lifecycle import KILLED, Lifecycle, Start
from pinfold.service.resources.networks import Networks
from pinfold.service.resources.pools import Pools
from pinfold.service.routing import Router, declinable
from pinfold.service.tasks import PATIENCE
from pinfold.service.tenants import tokens
from pinfold.service.tenants.capacity import Use
from pinfold.service.tenants.keys import Keys
from pinfold.service.tenants.tokens import Signer
from pinfold.spec.errors import InvalidError, PinfoldError, StateError
from pinfold.spec.joins import parse_join

_HOLD = 600  # How long a call into a sandbox waits for it to start.


class Sandboxes:
    def __init__(
        self,
        lifecycle: Lifecycle,
        pools: Pools,
        networks: Networks,
        hibernation: Hibernation,
        router: Router,
        keys: Keys,
        signer: Signer,
    ) -> None:
        self._life, self._pools, self._router = lifecycle, pools, router
        self._networks, self._hibernation = networks, hibernation
        self._node, self._keys, self._signer = lifecycle.node, keys, signer
        self._settings, self._rows = self._node.settings, self._node.store.sandboxes
        self._admission = Admission(self._settings, self._node.store)
        self._retries: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def create(
        self, tenant: str, request: CreateRequest, retry_key: str | None = None
    ) -> SandboxRecord:
        """Returns when it is Running, or as Pending if that takes long.

        A call with a `retry_key` that was used before gives that call's sandbox.
        """
        if retry_key is None:
            return await self.started(await self.begin(tenant, request))
        key, fingerprint = self._signer.digest("retry", retry_key), self._fingerprint(request)
        async with self._retries.setdefault((tenant, key), asyncio.Lock()):
            earlier = await self._rows.by_handle(tenant, key)
            earlier += [o.record for o in self._life.managed.values() if o.record.retry_key == key]
            for record in earlier:
                if record.tenant != tenant or record.reason == "server_restarted":
                    continue
                if record.fingerprint != fingerprint:
                    message = "that idempotency key was used for a different request"
                    raise StateError(message, "idempotency_conflict")
                managed = self._life.managed.get(record.id)
                if managed is None:
                    await self._router.defer(record)
                    return record
                break
            else:
                managed = await self.begin(tenant, request, retry_key=key, fingerprint=fingerprint)
        return await self.started(managed)

    def uses_image(self, tenant: str, image: str) -> bool:
        running = (m for m in self._life.managed.values() if m.started and m.handle.alive)
        return any(
            m.record.tenant == tenant and m.handle.instance.rootfs.base.image == image
            for m in running
        )

    def _fingerprint(self, request: CreateRequest) -> str:
        egress = request.egress and dict(request.egress)
        unstored = [request.login, request.env, request.metadata, egress]
        unstored += [(s.key_id, s.secret) for m in request.mounts if type(s := m.source) is Bucket]
        text = json.dumps([request.model_dump(mode="json"), unstored], sort_keys=True)
        return self._signer.digest("order", hashlib.sha256(text.encode()).hexdigest())

    async def begin(self, tenant: str, request: CreateRequest, **more: object) -> ManagedSandbox:
        """Check the request and set the sandbox starting."""
        await checks.check_request(self._settings, request)
        start: Start = lambda managed: self._node.launch(managed.record)  # noqa: E731
        pool_most = None
        if request.template:
            request = await self._from_template(tenant, request)
        elif request.snapshot and not request.pool:
            await ready_snapshot(self._node.store, tenant, request.snapshot)
        pool = await self._pools.get(tenant, request.pool) if request.pool else None
        await self._router.place(tenant, request, pool)
        if pool and not request.template:
            request, start, pool_most = self._pools.fill(pool, request)
        if request.join:  # A node without room must not claim a network, even for a moment.
            with declinable():
                self._life.admit(Use(tenant, request), self._pools.uses())
        async with self._networks.at_hand(tenant, request.join.keys()):
            with declinable():
                return await self.admit(tenant, request, start, pool_most, **more)

    async def _from_template(self, tenant: str, request: CreateRequest) -> CreateRequest:
        record = await self._node.store.templates.get(tenant, request.template or "")
        if record.state != "Succeeded":
            raise InvalidError(f"the template is {record.state}", "template_not_found")
        fixed = {n: getattr(record.template, n) for n in ("image", "entrypoint", "limits", "gpus")}
        return request.but(**fixed, env=record.template.env | request.env)

    async def admit(
        self,
        tenant: str,
        request: CreateRequest,
        start: Start,
        pool_most: int | None,
        **more: object,
    ) -> ManagedSandbox:
        id, now = new_id(), time.time()
        record = SandboxRecord(
            id=id,
            family=id,
            tenant=tenant,
            node=self._node.store.node,
            created=now,
            state=Status.PENDING,
            request=request,
            metadata=request.metadata,
            expires=None if request.timeout is None else now + request.timeout,
        ).but(**more)
        guard = self._admission.sandbox(record, pool_most)
        async with self._life.claiming if guard and request.mounts else nullcontext():
            self._life.admit(Use(tenant, request), self._pools.uses())
            return await self._life.begin(record, start, guard)

    async def started(self, managed: ManagedSandbox) -> SandboxRecord:
        await managed.outlast(Status.PENDING, seconds=PATIENCE)
        if managed.failure:
            await self._life.end(managed, Status.FAILED, "", "")
            await self._rows.remove(managed.id)  # The caller gets the error in its place.
            raise managed.failure
        return managed.record

    async def get(self, tenant: str | None, id: str) -> SandboxRecord:
        if (managed := self._find(tenant, id)) is None:
            return await self._life.stored(tenant, id)
        return managed.record

    def _find(self, tenant: str | None, id: str) -> ManagedSandbox | None:
        managed = self._life.managed.get(id)
        if managed is None or tenant not in (None, managed.record.tenant):
            return None
        self._life.inspect(managed)
        return managed

    async def _unended(self, tenant: str | None, id: str) -> ManagedSandbox:
        managed = self._find(tenant, id)
        if managed and not managed.ending:
            return managed
        if managed and managed.ending:
            await asyncio.shield(managed.ending)
        record = await self._absent(tenant, id)
        raise StateError(f"the sandbox is {record.state}: {record.message}", "sandbox_ended")

    async def _absent(self, tenant: str | None, id: str) -> SandboxRecord:
        """The record of one that is not here, and not on a node that could answer in our place."""
        record = await self._life.stored(tenant, id)
        await self._router.defer(record)
        return record

    def managed(self, id: str) -> ManagedSandbox | None:
        """Whoever's it is, if it is here."""
        return self._life.managed.get(id)

    async def reach(
        self, id: str, *, key: str | None = None, token: str | None = None, paused_ok: bool = False
    ) -> ManagedSandbox:
        """The sandbox, for a caller who has its token or a key of its tenant."""
        by_token = token and tokens.same(token, self._signer.token(id))
        if not by_token and not key:
            raise InvalidError("this needs the sandbox's token or an API key", "unauthorized")
        managed = await self._ready(None if by_token else self._keys.tenant(key), id, paused_ok)
        managed.touch()
        return managed

    async def reach_public(self, id: str, *, paused_ok: bool = False) -> ManagedSandbox:
        """The sandbox, for an edge that decides by itself who may use it."""
        return await self._ready(None, id, paused_ok)

    async def _ready(self, tenant: str | None, id: str, paused_ok: bool) -> ManagedSandbox:
        managed = await self._unended(tenant, id)
        if managed.record.state is Status.RUNNING:
            return managed
        await managed.outlast(Status.PENDING, Status.PAUSING, Status.RESUMING, seconds=_HOLD)
        state = (await self._unended(tenant, id)).record.state
        if state is Status.PENDING:
            raise StateError("the sandbox is still starting", "sandbox_pending")
        if not paused_ok:
            await self.require_awake(managed)
        return managed

    async def require_awake(self, managed: ManagedSandbox) -> None:
        """For a caller who has been admitted. If it is paused, its policy may resume it."""
        seconds = pausing.lifetime_on_use(self._settings, managed.record)
        if seconds or managed.record.reason == pausing.IDLE:
            async with self.holding(
                managed.record.tenant, managed.id, Status.RUNNING, Status.PAUSED
            ):
                if seconds and managed.record.state is Status.PAUSED:
                    await pausing.resume(managed, seconds)
        if managed.record.state is Status.PAUSED:
            raise StateError("the sandbox is paused; resume it first", "sandbox_paused")

    async def require_loaded(self, managed: ManagedSandbox) -> None:
        """For a caller who needs its files or its gateway, but not that it runs."""
        if managed.record.state is Status.PAUSED:  # It may be on its way to disk, too.
            async with self.holding(
                managed.record.tenant, managed.id, Status.RUNNING, Status.PAUSED
            ):
                pass

    @asynccontextmanager
    async def holding(
        self, tenant: str, id: str, *states: Status, loads: bool = True
    ) -> AsyncIterator[ManagedSandbox]:
        """The sandbox, which is in one of `states` and meanwhile leaves it only by our doing.

        With `loads`, it is not hibernated.
        """
        managed = await self._unended(tenant, id)
        async with managed.lock:
            state = Status.STOPPING if managed.ending else managed.record.state
            dozes = state is Status.PAUSED and managed.record.reason == pausing.IDLE
            wakes = dozes and loads and Status.RUNNING in states
            if state not in states and not wakes:
                raise StateError(f"the sandbox is {state}, not {states[0]}", "invalid_state")
            if loads:
                await self._hibernation.load(managed)
            if wakes:
                await pausing.resume(managed)
            yield managed

    async def delete(self, tenant: str, id: str) -> None:
        """Returns when its processes and files are gone. Its record goes too."""
        if managed := self._find(tenant, id):
            await self._life.end(managed, Status.TERMINATED, "user_delete", "it was deleted")
        record = managed.record if managed else await self._absent(tenant, id)
        if not record.hidden and record.state in ENDED:
            await self._rows.replace(record.but(hidden=True, output=""))

    async def kill(self, tenant: str, id: str) -> None:
        """As `delete`, but `recall` still finds it."""
        managed = await self._unended(tenant, id)
        await self._life.end(managed, Status.TERMINATED, KILLED, "it was killed")

    async def recall(self, tenant: str, id: str) -> SandboxRecord:
        if managed := self._find(tenant, id):
            return managed.record
        return await self._life.stored(tenant, id, recall=True)

    async def forget(self, tenant: str, id: str) -> None:
        if (record := await self.recall(tenant, id)).state not in ENDED:
            raise StateError(f"the sandbox is {record.state}; kill it first", "invalid_state")
        await self._rows.replace(record.but(hidden=True, remembered=False, output=""))

    async def pause(self, tenant: str, id: str) -> None:
        async with self.holding(tenant, id, Status.RUNNING) as managed:
            await pausing.pause(managed)

    async def hibernate(self, tenant: str, id: str) -> None:
        """On an error it is as it was."""
        async with self.holding(tenant, id, Status.RUNNING, Status.PAUSED, loads=False) as managed:
            if managed.record.hibernated:
                return
            self._hibernation.require_possible(managed)
            if ran := managed.record.state is Status.RUNNING:
                await pausing.pause(managed)
            try:
                await self._hibernation.save(managed)
            except PinfoldError:
                if ran:
                    await pausing.resume(managed)
                raise
            if not pausing.is_suspended(managed):
                await managed.update(reason=pausing.HIBERNATED)

    async def resume(self, tenant: str, id: str) -> None:
        async with self.holding(tenant, id, Status.PAUSED) as managed:
            await pausing.resume(managed)

    async def suspend(self, tenant: str, id: str) -> None:
        async with self.holding(tenant, id, Status.RUNNING) as managed:
            keep = managed.record.request.auto_pause.keep
            await pausing.suspend(managed, pausing.retention(self._settings, keep))
            await self._hibernation.try_to_save(managed)

    async def set_retention(self, tenant: str, id: str, seconds: int | None) -> None:
        seconds = pausing.retention(self._settings, seconds)
        async with self.holding(tenant, id, Status.RUNNING, Status.PAUSED, loads=False) as managed:
            await pausing.set_retention(managed, seconds)

    async def ensure_running(self, tenant: str, id: str, seconds: int) -> SandboxRecord:
        checks.check_lifetime(self._settings, seconds)
        async with self.holding(tenant, id, Status.RUNNING, Status.PAUSED) as managed:
            await pausing.ensure_running(managed, seconds)
        return managed.record

    async def renew(self, tenant: str, id: str, expires: float) -> SandboxRecord:
        """Set the time of expiry, which may be sooner than it was."""
        managed = await self._unended(tenant, id)
        if managed.record.expires is None:
            raise StateError("the sandbox never expires, so it cannot be renewed", "no_expiry")
        if expires <= time.time():
            raise InvalidError("the new time of expiry has already passed", "expiry_invalid")
        checks.check_lifetime(self._settings, expires - time.time())
        await managed.update(expires=expires)
        return managed.record

    async def relabel(
        self, tenant: str, id: str, changes: Mapping[str, str | None]
    ) -> SandboxRecord:
        """Set keys of its metadata. None removes one."""
        managed = await self._unended(tenant, id)
        merged = {k: v for k, v in {**managed.record.metadata, **changes}.items() if v is not None}
        checks.check_metadata(merged)
        await managed.update(metadata=merged)
        return managed.record

    async def join(self, tenant: str, id: str, network: str, names: list[str]) -> str:
        """Gives its address on that network."""
        async with self.holding(tenant, id, Status.RUNNING, Status.PAUSED) as managed:
            await self._node.store.networks.get(tenant, network)
            parse_join(network, names)
            async with self._networks.at_hand(tenant, [network]):
                return await managed.box.join(network, names)

    async def leave(self, tenant: str, id: str, network: str) -> None:
        async with self.holding(tenant, id, Status.RUNNING, Status.PAUSED) as managed:
            await managed.box.leave(network)

    async def logs(self, tenant: str, id: str) -> bytes:
        """The end of what its entrypoint and hooks wrote."""
        if managed := self._find(tenant, id):
            return bytes(managed.output)
        await self._router.defer(record := await self.recall(tenant, id))
        return record.output.encode()

    async def rollback(self, tenant: str, id: str, snapshot: str) -> SandboxRecord:
        """End its processes, put its files back, and start its entrypoint or its processes."""

        async def start(managed: ManagedSandbox) -> AsyncSandbox:
            await managed.box.rollback(stored)
            managed.went_on = managed.handle.instance.resumed
            managed.record = managed.record.but(baseline=f"the rollback to {name}")
            return managed.box

        await self._unended(tenant, id)
        stored = await self._node.stored_snapshot(tenant, snapshot)
        name = (await ready_snapshot(self._node.store, tenant, snapshot)).name or snapshot[:12]
        async with self.holding(tenant, id, Status.RUNNING, Status.PAUSED) as managed:
            await managed.box.changes(stored)  # Refuses a snapshot of another root, harmlessly.
            await offload(partial(managed.handle.check_rollback, stored))
            await managed.tasks.cancel()
            why = "rolling_back", f"to the snapshot {snapshot}"
            await managed.move(Status.PENDING, *why, expires=pausing.expiry_once_running(managed))
            await managed.detach_all()
            managed.notes.clear()
            if not managed.ending:
                self._life.provision(managed, start)
        await managed.outlast(Status.PENDING)
        if managed.failure:
            raise managed.failure
        return managed.record
