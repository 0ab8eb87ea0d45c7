"""Sandboxes that are kept warm for a tenant. They count against quotas like any other."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pinfold.backends.local import hosting
from pinfold.backends.local.template import Template
from pinfold.client.pool import Stock
from pinfold.client.sandbox import AsyncSandbox
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.node import checks
from pinfold.service.records.model import CreateRequest, PoolRecord, PoolSize, SandboxTemplate
from pinfold.service.resources.lifecycle import Lifecycle, Start
from pinfold.service.settings import ServerSettings
from pinfold.service.tasks import PATIENCE, Tasks, explained, log
from pinfold.service.tenants.capacity import Use
from pinfold.spec.errors import InvalidError, PinfoldError, StateError

MAX_POOLS = 256


@dataclass
class WarmPool:
    record: PoolRecord
    warm: int  # In a cluster, this node's share.
    configured: bool = False
    stock: Stock | None = None
    filling: asyncio.Task[None] | None = None
    failure: PinfoldError | None = None

    def use(self) -> Use:
        return Use(self.record.tenant, self.record.template.request(), self.warm)

    async def empty(self) -> None:
        if self.filling:
            self.filling.cancel()
            await asyncio.wait([self.filling])
        stock, self.stock = self.stock, None
        if stock:
            await stock.close()


def pool_record(tenant: str, name: str, template: SandboxTemplate, size: PoolSize) -> PoolRecord:
    id = f"{tenant}/{name}"
    return PoolRecord(id=id, tenant=tenant, name=name, state="Ready", template=template, size=size)


def configured(settings: ServerSettings) -> list[PoolRecord]:
    """The pools of the operator's file. They are not stored."""
    return [
        pool_record(
            pool.tenant, name, pool.template(), PoolSize(warm=pool.size, most=pool.max_in_use)
        ).but(changed=0.0)
        for name, pool in settings.pools.items()
    ]


def resized(record: PoolRecord, size: PoolSize, remarks: Mapping[str, int]) -> PoolRecord:
    return record.but(size=size, remarks=dict(remarks), changed=time.time())


def exists(name: str) -> StateError:
    return StateError(f"the pool {name} exists already", "pool_exists")


def too_many() -> StateError:
    return StateError(f"a tenant may have {MAX_POOLS} pools", "quota_exceeded")


def fixed(name: str) -> StateError:
    return StateError(f"the pool {name} is set in the server's config", "pool_configured")


def exhausted(name: str, most: int) -> StateError:
    return StateError(f"all {most} sandboxes of the pool {name} are in use", "pool_exhausted")


class Pools:
    def __init__(self, lifecycle: Lifecycle, tasks: Tasks) -> None:
        self._life, self._node, self._tasks = lifecycle, lifecycle.node, tasks
        self._rows = self._node.store.pools
        self._pools: dict[str, WarmPool] = {}
        self._changing = asyncio.Lock()

    async def recover(self) -> None:
        for record in await self._rows.unended():
            self._pools[record.id] = WarmPool(record, record.size.warm)
        for record in configured(self._node.settings):
            self._pools[record.id] = WarmPool(record, record.size.warm, configured=True)
        for each in self._pools.values():
            self._start_filling(each)

    async def close(self) -> None:
        await asyncio.gather(*(pool.empty() for pool in self._pools.values()))

    def _start_filling(self, pool: WarmPool) -> asyncio.Task[None]:
        pool.failure = None
        pool.filling = self._tasks.spawn(self._fill(pool))
        return pool.filling

    async def _fill(self, pool: WarmPool) -> None:
        record = pool.record
        try:
            if pool.stock:
                return await pool.stock.resize(pool.warm, PATIENCE)
            settings = await self._node.box_settings(record.tenant, record.template.request())
            kernels = self._node.settings.pools[record.name].kernels if pool.configured else None
            if pool.warm:
                stock = Stock(pool.warm, Template(hosting.create(**settings)), kernels)
                await stock.start()
                pool.stock = stock
        except Exception as error:
            # Whoever asks the pool for a sandbox gets one started, or else this error.
            pool.failure = explained(error)
            log.warning("a pool is empty", extra={"pool": record.id, "why": str(pool.failure)})

    async def _is_current(self, pool: WarmPool) -> bool:
        """Whether it has warm sandboxes, of the image that its template's name stands for now."""
        if pool.stock is None:
            return False
        record, id = pool.record, pool.stock.template.root()["image"]
        name = record.template.image
        return not (name and id) or await self._node.images.stands_for(record.tenant, name, id)

    def _find(self, tenant: str, name: str, to_change: bool = False) -> WarmPool:
        if (pool := self._pools.get(f"{tenant}/{name}")) is None:
            raise self._rows.missing(name)
        if to_change and pool.configured:
            raise fixed(name)
        return pool

    async def get(self, tenant: str, name: str) -> PoolRecord:
        pool = self._find(tenant, name)
        return pool.record.but(message=str(pool.failure or ""))

    async def all(self, tenant: str) -> list[PoolRecord]:
        records = (self._pools[id].record for id in sorted(self._pools))
        return [await self.get(tenant, r.name) for r in records if r.tenant == tenant]

    async def counts(self, record: PoolRecord) -> tuple[int, int]:
        """How many are warm, and how many are in use."""
        pool = self._pools.get(record.id)
        return pool.stock.ready if pool and pool.stock else 0, self._in_use(record)

    def _in_use(self, pool: PoolRecord) -> int:
        records = (managed.record for managed in self._life.managed.values())
        return sum(r.tenant == pool.tenant and r.request.pool == pool.name for r in records)

    def uses(self) -> Iterator[Use]:
        return (pool.use() for pool in self._pools.values() if not pool.failure)

    async def create(self, record: PoolRecord) -> None:
        """Returns when it is full, or sooner if that takes long."""
        settings, request = self._node.settings, record.template.request()
        await checks.check_request(settings, request.but(timeout=settings.max_timeout))
        if failure := await self._add(record):
            await self.delete(record.tenant, record.name)
            raise failure

    async def _add(self, record: PoolRecord) -> PinfoldError | None:
        """Gives the reason if it is added but cannot be filled."""
        pool = WarmPool(record, record.size.warm)
        async with self._changing:
            if record.id in self._pools:
                raise exists(record.name)
            if len(await self.all(record.tenant)) >= MAX_POOLS:
                raise too_many()
            self._life.admit(pool.use(), self.uses())
            self._pools[record.id] = pool
            try:
                await self._rows.add(record)
            except PinfoldError:
                del self._pools[record.id]
                raise
            filling = self._start_filling(pool)
        await asyncio.wait([filling], timeout=PATIENCE)
        return pool.failure

    async def resize(
        self, tenant: str, name: str, size: PoolSize, remarks: Mapping[str, int]
    ) -> PoolRecord:
        async with self._changing:
            pool = self._find(tenant, name, to_change=True)
            if (more := size.warm - pool.warm) > 0:
                self._life.admit(pool.use()._replace(count_=more), self.uses())
            record, pool.warm = resized(pool.record, size, remarks), size.warm
            try:
                await self._rows.update(record)
                pool.record = record
            finally:
                pool.warm = pool.record.size.warm
            if not (pool.warm and await self._is_current(pool)):
                await pool.empty()
            filling = self._start_filling(pool)
        await asyncio.wait([filling], timeout=PATIENCE)
        return pool.record

    async def delete(self, tenant: str, name: str) -> None:
        """Sandboxes that it handed out run on."""
        async with self._changing:
            pool = self._find(tenant, name, to_change=True)
            await self._rows.remove(pool.record.id)
            del self._pools[pool.record.id]
            await pool.empty()

    def fill(
        self, record: PoolRecord, request: CreateRequest
    ) -> tuple[CreateRequest, Start, int | None]:
        """The request with what the pool fixes, the way to start it, and how many may be in use."""
        if request.egress or request.mounts or request.intercept or request.snapshot:
            raise InvalidError("a pool fixes its sandboxes' root, network and volumes")
        template, most = record.template, record.size.most
        if most is not None and self._in_use(record) >= most:
            raise exhausted(record.name, most)

        async def start(managed: ManagedSandbox) -> AsyncSandbox:
            pool = self._pools.get(record.id)
            # It may be an earlier pool of that name. A warm sandbox has its variables already.
            stock = pool.stock if pool and pool.record.template == template else None
            if stock and stock.ready and not request.env:
                managed.started = box = await stock.take()  # So it is closed if a join fails.
                for network, names in request.join.items():
                    await box.join(network, names)
                return box
            return await self._node.launch(managed.record, stock.template.root() if stock else None)

        own = {
            "env": template.env | request.env,
            "entrypoint": request.entrypoint or template.entrypoint,
        }
        return request.but(**dict(template) | own, login=None), start, most
