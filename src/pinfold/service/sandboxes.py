"""What a tenant can do with sandboxes."""

from __future__ import annotations

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from pinfold.sandbox.hosted import HostedSandbox
from pinfold.service import checks, links, naps
from pinfold.service.capacity import Use
from pinfold.service.cluster.routing import declinable
from pinfold.service.lifecycle import Start
from pinfold.service.live import Live
from pinfold.service.model import Bucket, Order, Record, new_id
from pinfold.service.node import ready_snapshot
from pinfold.service.states import ENDED, State
from pinfold.service.store import Query
from pinfold.service.tasks import PATIENCE
from pinfold.spec.errors import InvalidError, StateError

if TYPE_CHECKING:
    from pinfold.service.core import Service

_HOLD = 600  # How long a call into a sandbox waits for it to start.


class Sandboxes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._life = service.lifecycle
        self._rows = service.store.sandboxes
        self._retries: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def create(self, tenant: str, order: Order, retry_key: str | None = None) -> Record:
        """Returns when it is Running, or as Pending if that takes long.

        A call with a `retry_key` that was used before gives that call's sandbox.
        """
        if retry_key is None:
            return await self._started(await self.begin(tenant, order))
        key, fingerprint = self._service.digest("retry", retry_key), self._fingerprint(order)
        async with self._retries.setdefault((tenant, key), asyncio.Lock()):
            earlier = await self._rows.by_handle(tenant, key)
            earlier += [o.record for o in self._life.live.values() if o.record.retry_key == key]
            for record in earlier:
                if record.tenant != tenant or record.reason == "server_restarted":
                    continue
                if record.fingerprint != fingerprint:
                    message = "that idempotency key was used for a different request"
                    raise StateError(message, "idempotency_conflict")
                live = self._life.live.get(record.id)
                if live is None:
                    await self._service.defer(record)
                    return record
                break
            else:
                live = await self.begin(tenant, order, retry_key=key, fingerprint=fingerprint)
        return await self._started(live)

    def _fingerprint(self, order: Order) -> str:
        unstored = [order.login, order.env, order.metadata, order.egress and dict(order.egress)]
        unstored += [(s.key_id, s.secret) for m in order.mounts if type(s := m.source) is Bucket]
        text = json.dumps([order.model_dump(mode="json"), unstored], sort_keys=True)
        return self._service.digest("order", hashlib.sha256(text.encode()).hexdigest())

    async def begin(self, tenant: str, order: Order, **more: object) -> Live:
        """Check the order and set the sandbox starting."""
        service = self._service
        await checks.check_order(service.settings, order)
        start: Start = lambda live: service.node.launch(live.record)  # noqa: E731
        pool_most = None
        if order.template:
            order = await service.templates.fill(tenant, order)
        elif order.snapshot and not order.pool:
            await ready_snapshot(service.store, tenant, order.snapshot)
        if service.replica:
            await service.replica.place(tenant, order)
        if order.pool and not order.template:
            order, start, pool_most = await service.pools.fill(tenant, order)
        with declinable():
            return await self._admit(tenant, order, start, pool_most, **more)

    async def _admit(
        self, tenant: str, order: Order, start: Start, pool_most: int | None, **more: object
    ) -> Live:
        service, id, now = self._service, new_id(), time.time()
        record = Record(
            id=id,
            family=id,
            tenant=tenant,
            node=service.store.node,
            created=now,
            changed=now,
            state=State.PENDING,
            order=order,
            metadata=order.metadata,
            expires=None if order.timeout is None else now + order.timeout,
        ).model_copy(update=more)
        guard = service.ledger.sandbox(record, pool_most) if service.ledger else None
        async with service.claiming if guard and order.mounts else nullcontext():
            service.admit(Use(tenant, order))
            return await self._life.begin(record, start, guard)

    async def _started(self, live: Live) -> Record:
        await live.outlast(State.PENDING, seconds=PATIENCE)
        if live.failure:
            await self._life.end(live, State.FAILED, "", "")
            await self._rows.remove(live.id)  # The caller gets the error in its place.
            raise live.failure
        return live.record

    async def get(self, tenant: str | None, id: str) -> Record:
        if (live := self._find(tenant, id)) is None:
            return await self._life.stored(tenant, id)
        return live.record

    def _find(self, tenant: str | None, id: str) -> Live | None:
        live = self._life.live.get(id)
        if live is None or tenant not in (None, live.record.tenant):
            return None
        self._life.inspect(live)
        return live

    async def _unended(self, tenant: str | None, id: str) -> Live:
        live = self._find(tenant, id)
        if live and not live.ending:
            return live
        if live and live.ending:
            await asyncio.shield(live.ending)
        record = await self._absent(tenant, id)
        raise StateError(f"the sandbox is {record.state}: {record.message}", "sandbox_ended")

    async def _absent(self, tenant: str | None, id: str) -> Record:
        """The record of one that is not here, and not on a node that could answer in our place."""
        record = await self._life.stored(tenant, id)
        await self._service.defer(record)
        return record

    async def page(self, tenant: str, query: Query) -> tuple[list[Record], int]:
        return await self._rows.page(tenant, query)

    async def reach(
        self, id: str, *, key: str | None = None, token: str | None = None, paused_ok: bool = False
    ) -> Live:
        """The sandbox, for a caller who has its token or a key of its tenant."""
        by_token = token and links.same(token, self._service.token(id))
        if not by_token and not key:
            raise InvalidError("this needs the sandbox's token or an API key", "unauthorized")
        live = await self._ready(
            None if by_token else self._service.keys.tenant(key), id, paused_ok
        )
        live.touch()
        return live

    async def reach_public(self, id: str, *, paused_ok: bool = False) -> Live:
        """The sandbox, for an edge that decides by itself who may use it."""
        return await self._ready(None, id, paused_ok)

    async def _ready(self, tenant: str | None, id: str, paused_ok: bool) -> Live:
        live = await self._unended(tenant, id)
        if live.record.state is State.RUNNING:
            return live
        await live.outlast(State.PENDING, State.PAUSING, State.RESUMING, seconds=_HOLD)
        state = (await self._unended(tenant, id)).record.state
        if state is State.PAUSED and not paused_ok:
            raise StateError("the sandbox is paused; resume it first", "sandbox_paused")
        if state is State.PENDING:
            raise StateError("the sandbox is still starting", "sandbox_pending")
        return live

    @asynccontextmanager
    async def holding(self, tenant: str, id: str, *states: State) -> AsyncIterator[Live]:
        """The sandbox, which is in one of `states` and meanwhile leaves it only by our doing."""
        live = await self._unended(tenant, id)
        async with live.lock:
            state = State.STOPPING if live.ending else live.record.state
            if state not in states:
                raise StateError(f"the sandbox is {state}, not {states[0]}", "invalid_state")
            yield live

    async def delete(self, tenant: str, id: str) -> None:
        """Returns when its processes and files are gone. Its record goes too."""
        if live := self._find(tenant, id):
            await self._life.end(live, State.TERMINATED, "user_delete", "it was deleted")
        record = live.record if live else await self._absent(tenant, id)
        if not record.hidden and record.state in ENDED:
            await self._rows.replace(record.model_copy(update={"hidden": True, "output": ""}))

    async def pause(self, tenant: str, id: str) -> None:
        async with self.holding(tenant, id, State.RUNNING) as live:
            await naps.pause(live)

    async def resume(self, tenant: str, id: str) -> None:
        async with self.holding(tenant, id, State.PAUSED) as live:
            await naps.resume(live)

    async def renew(self, tenant: str, id: str, expires: float) -> Record:
        """Set the time of expiry, which may be sooner than it was."""
        live = await self._unended(tenant, id)
        if live.record.expires is None:
            raise StateError("the sandbox never expires, so it cannot be renewed", "no_expiry")
        if expires <= time.time():
            raise InvalidError("the new time of expiry has already passed", "expiry_invalid")
        checks.check_lifetime(self._service.settings, expires - time.time())
        await live.update(expires=expires)
        return live.record

    async def relabel(self, tenant: str, id: str, changes: Mapping[str, str | None]) -> Record:
        """Set keys of its metadata. None removes one."""
        live = await self._unended(tenant, id)
        merged = {k: v for k, v in {**live.record.metadata, **changes}.items() if v is not None}
        checks.check_metadata(merged)
        await live.update(metadata=merged)
        return live.record

    async def logs(self, tenant: str, id: str) -> bytes:
        """The end of what its entrypoint and hooks wrote."""
        if live := self._find(tenant, id):
            return bytes(live.output)
        return (await self._absent(tenant, id)).output.encode()

    async def fork(
        self,
        tenant: str,
        id: str,
        timeout: int | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Record:
        """A new sandbox with this one's files, settings and volumes. Its entrypoint starts anew."""

        async def start(child: Live) -> HostedSandbox:
            async with self.holding(tenant, id, State.RUNNING, State.PAUSED):
                await self._service.node.mount(child.record, fork=True)
                return await parent.box.fork()

        async with self.holding(tenant, id, State.RUNNING, State.PAUSED) as parent:
            order = parent.record.order.but(
                timeout=timeout or parent.record.order.timeout,
                metadata=dict(parent.record.metadata if metadata is None else metadata),
                pool=None,
            )
            checks.check_lifetime(self._service.settings, order.timeout)
            checks.check_metadata(order.metadata)
            child = await self._admit(tenant, order, start, None, family=parent.record.family)
        return await self._started(child)

    async def rollback(self, tenant: str, id: str, snapshot: str) -> Record:
        """End its processes, put its files back, and start its entrypoint anew."""

        async def start(live: Live) -> HostedSandbox:
            await live.box.rollback(stored)
            return live.box

        await self._unended(tenant, id)
        stored = await self._service.node.stored_snapshot(tenant, snapshot)
        async with self.holding(tenant, id, State.RUNNING, State.PAUSED) as live:
            await live.box.changes(since=stored)  # Refuses a snapshot of another root, harmlessly.
            await live.tasks.cancel()
            why = "rolling_back", f"to the snapshot {snapshot}"
            await live.move(State.PENDING, *why, expires=naps.expiry_once_running(live))
            await live.detach_all()
            live.notes.clear()
            if not live.ending:
                self._life.provision(live, start)
        await live.outlast(State.PENDING)
        if live.failure:
            raise live.failure
        return live.record
