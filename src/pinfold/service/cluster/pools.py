"""Pools in a cluster. The database has what each should be, and every node keeps its share warm."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from functools import partial

import sqlalchemy as sa

from pinfold.service.cluster import placement, reports
from pinfold.service.cluster.replica import Replica
from pinfold.service.records.model import PoolRecord, PoolSize
from pinfold.service.resources import admission
from pinfold.service.resources.lifecycle import Lifecycle
from pinfold.service.resources.pools import Pools, WarmPool, configured, fixed, resized
from pinfold.service.tasks import PATIENCE, Tasks
from pinfold.spec.errors import PinfoldError

_LOOK_SECONDS = 0.2
_RETRY_LOOKS = 60


class SharedPools(Pools):
    def __init__(self, lifecycle: Lifecycle, tasks: Tasks, replica: Replica | None) -> None:
        super().__init__(lifecycle, tasks)
        self._store, self._replica = self._node.store, replica
        self._looks = 0
        self._admission = admission.Admission(self._node.settings, self._store)
        self._configured = {record.id: record for record in configured(self._node.settings)}

    async def recover(self) -> None:
        """A node gets its share through `follow`."""

    async def follow(self) -> bool:
        """On a node: keep warm what falls to it now. True if that changed."""
        node = self._store.node

        def read(db: sa.Connection) -> tuple[list[PoolRecord], list[str]]:
            return self._rows.where_in(db), reports.takers(db, self._node.settings.lost_after)

        records, nodes = ([], []) if self._life.draining else await self._store.run(read)
        wanted = {record.id: record for record in records} | self._configured
        shares = {id: placement.share(r.size.warm, id, node, nodes) for id, r in wanted.items()}
        self._looks += 1
        stale = [
            id
            for id, pool in self._pools.items()
            if (pool.record, pool.warm) != (wanted.get(id), shares.get(id))
            or (pool.failure and self._looks % _RETRY_LOOKS == 1)
        ]
        for id in (changed := [*stale, *wanted.keys() - self._pools.keys()]):
            old, new = self._pools.get(id), wanted.get(id)
            stays = old and new and new.created == old.record.created and shares[id]
            if old and not (stays and await self._is_current(old)):
                await old.empty()
            self._pools.pop(id, None)
            if new:
                pool = WarmPool(new, shares[id], id in self._configured, old.stock if old else None)
                await self._take_on(pool, first=nodes[:1] == [node])
        return bool(changed)

    async def _take_on(self, pool: WarmPool, first: bool) -> None:
        try:
            if pool.warm and not pool.configured:
                self._life.admit(pool.use(), self.uses())
            if pool.warm or first:  # One node finds out if it could be filled.
                self._start_filling(pool)
        except PinfoldError as error:
            pool.failure = error
            await pool.empty()
        self._pools[pool.record.id] = pool

    def stocks(self) -> dict[str, reports.Stock]:
        return {
            id: reports.Stock(
                version=pool.record.changed,
                warm=pool.stock.ready if pool.stock else 0,
                settled=not pool.filling or pool.filling.done(),
                failure=(str(pool.failure), pool.failure.code) if pool.failure else None,
            )
            for id, pool in self._pools.items()
        }

    def _reported(self, record: PoolRecord) -> list[reports.Stock | None]:
        """Each node's, or None from one that has yet to hear of the last change."""
        if (replica := self._replica) is None:
            return []
        found = (replica.heard[name].report.pools.get(record.id) for name in replica.takers())
        return [stock if stock and stock.version == record.changed else None for stock in found]

    def _failure(self, record: PoolRecord) -> PinfoldError | None:
        failures = (stock.failure for stock in self._reported(record) if stock)
        return next((PinfoldError(*failure) for failure in failures if failure), None)

    def _told(self, record: PoolRecord) -> PoolRecord:
        return record.but(message=str(self._failure(record) or ""))

    async def get(self, tenant: str, name: str) -> PoolRecord:
        id = f"{tenant}/{name}"
        if record := self._configured.get(id) or await self._rows.find(id):
            return self._told(record)
        raise self._rows.missing(name)

    async def all(self, tenant: str) -> list[PoolRecord]:
        records = {r.id: r for r in await self._rows.unended(tenant=tenant)} | self._configured
        return [self._told(r) for _, r in sorted(records.items()) if r.tenant == tenant]

    async def counts(self, record: PoolRecord) -> tuple[int, int]:
        in_use = await self._store.run(lambda db: admission.in_use(db, record.tenant, record.name))
        return sum(stock.warm for stock in self._reported(record) if stock), in_use

    async def _settled(self, record: PoolRecord) -> PinfoldError | None:
        assert self._replica, "a node is never asked to change a pool"
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            await self._replica.refresh()
            stocks = self._reported(record)
            if self._failure(record) or all(stock and stock.settled for stock in stocks):
                break
            await asyncio.sleep(_LOOK_SECONDS)
        return self._failure(record)

    async def _add(self, record: PoolRecord) -> PinfoldError | None:
        await self._rows.add(record, partial(self._admission.check_new_pool, record=record))
        return await self._settled(record)

    async def _changeable(self, tenant: str, name: str) -> PoolRecord:
        record = await self.get(tenant, name)
        if record.id in self._configured:
            raise fixed(name)
        return record.but(message="")

    async def resize(
        self, tenant: str, name: str, size: PoolSize, remarks: Mapping[str, int]
    ) -> PoolRecord:
        record = resized(await self._changeable(tenant, name), size, remarks)
        await self._store.run(partial(self._admission.resize_pool, record=record), record.id)
        await self._settled(record)
        return self._told(record)

    async def delete(self, tenant: str, name: str) -> None:
        await self._rows.remove((await self._changeable(tenant, name)).id)
