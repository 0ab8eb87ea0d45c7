"""A tenant's networks between sandboxes.

A network is a record. It has a bridge, and in a cluster a node, only while it has members: the
first one claims it for its node, which lets go after the last.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from ipaddress import IPv4Network
from weakref import WeakValueDictionary

import sqlalchemy as sa

from pinfold.backends.local import networks as bridges
from pinfold.concurrency.waiting import offload
from pinfold.service.records.database import take_turn
from pinfold.service.records.model import NetworkRecord, new_id
from pinfold.service.records.states import Status
from pinfold.service.records.store import NETWORKS, NODES, Store
from pinfold.service.resources.lifecycle import Lifecycle
from pinfold.service.routing import Declined, Router, decline
from pinfold.service.tenants import capacity
from pinfold.spec.errors import PinfoldError, StateError
from pinfold.spec.joins import Member, parse_subnet

MAX_TENANT_NETWORKS = 10_000


def _turn(db: sa.Connection, tenant: str) -> None:
    take_turn(db, f"networks {tenant}")


def _record(db: sa.Connection, store: Store, tenant: str, id: str) -> NetworkRecord:
    if not (found := store.networks.where_in(db, tenant=tenant, id=id)):
        raise store.networks.missing(id)
    return found[0]


def _node_of(db: sa.Connection, which: sa.ColumnElement[bool]) -> str | None:
    """A node that was lost, or has left, holds nothing."""
    alive = NETWORKS.c.node != "", NETWORKS.c.node.in_(sa.select(NODES.c.name))
    node: str | None = db.scalar(sa.select(NETWORKS.c.node).where(which, *alive).limit(1))
    return node


def places(db: sa.Connection, store: Store, tenant: str, ids: Iterable[str]) -> dict[str, str]:
    """The node that a new member must run on, for each of these networks that has one."""
    families = {id: _record(db, store, tenant, id).family for id in ids}
    found = {id: _node_of(db, NETWORKS.c.family == family) for id, family in families.items()}
    return {id: node for id, node in found.items() if node}


class Networks:
    def __init__(self, lifecycle: Lifecycle, router: Router) -> None:
        self._life, self._router = lifecycle, router
        self._settings, self._store = lifecycle.node.settings, lifecycle.node.store
        self._rows = self._store.networks
        self._held: dict[str, NetworkRecord] = {}
        self._wanted: Counter[str] = Counter()  # By requests that are under way.
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def _lock(self, id: str) -> asyncio.Lock:
        return self._locks.setdefault(id, asyncio.Lock())

    async def create(self, tenant: str, subnet: str | None, beside: str | None) -> NetworkRecord:
        """Its members share a node with those of the network `beside`."""
        subnet, id = parse_subnet(subnet), new_id()
        family = id if beside is None else (await self._rows.get(tenant, beside)).family
        quota = self._settings.tenant(tenant).max_networks
        most = MAX_TENANT_NETWORKS if quota is None else min(quota, MAX_TENANT_NETWORKS)

        def work(db: sa.Connection) -> NetworkRecord:
            _turn(db, tenant)
            c = NETWORKS.c
            rows = sa.select(c.handle, sa.func.count()).where(c.tenant == tenant).group_by(c.handle)
            taken = Counter({IPv4Network(text): count for text, count in db.execute(rows)})
            if taken.total() >= most:
                raise capacity.over_quota("max_networks", most)
            chosen = subnet or str(bridges.choose_subnet(taken))
            record = NetworkRecord(id=id, tenant=tenant, subnet=chosen, family=family)
            self._rows.add_in(db, record)
            return record

        return await self._store.run(work, id)

    async def _reach(self, tenant: str, id: str) -> NetworkRecord:
        """Returns unless its members are on another node."""
        record = await self._rows.get(tenant, id)
        if record.node:
            node = await self._store.run(partial(_node_of, which=NETWORKS.c.id == id))
            if node:
                await self._router.defer(record.but(node=node))
        return record

    async def get(self, tenant: str, id: str) -> tuple[NetworkRecord, list[Member]]:
        record = await self._reach(tenant, id)
        return record, bridges.find(id).members() if id in self._held else []

    async def delete(self, tenant: str, id: str) -> None:
        """Its members leave it, and run on."""

        def work(db: sa.Connection) -> bool:
            _turn(db, tenant)
            if _node_of(db, NETWORKS.c.id == id) not in (None, self._store.node):
                return False  # Its first member has come just now.
            db.execute(sa.delete(NETWORKS).where(NETWORKS.c.id == id))
            return True

        await self._reach(tenant, id)
        async with self._lock(id):
            while not await self._store.run(work, id):
                await self._reach(tenant, id)
            await self._close(id)

    async def _close(self, id: str) -> None:
        if self._held.pop(id, None):
            await offload(bridges.find(id).close, interrupted="finish")

    @asynccontextmanager
    async def at_hand(self, tenant: str, ids: Iterable[str]) -> AsyncIterator[None]:
        """Meanwhile, sandboxes of this node can join these networks of the tenant's."""
        try:
            async with self._claimed(tenant, Counter(ids)):
                yield
        except Declined:
            with suppress(PinfoldError):
                await self.let_go()  # Or the replica would find the request tied to this node.
            raise

    @asynccontextmanager
    async def _claimed(self, tenant: str, wanted: Counter[str]) -> AsyncIterator[None]:
        self._wanted += wanted
        try:
            for id in wanted:
                async with self._lock(id):
                    if id not in self._held or self._held[id].tenant != tenant or self._store.node:
                        self._hold(await self._store.run(partial(self._claim, tenant, id), id))
            yield
        except StateError as error:
            if error.code == "network_elsewhere":
                decline(str(error))  # Two first members were sent to two nodes.
            raise
        finally:
            self._wanted -= wanted

    def _hold(self, record: NetworkRecord) -> None:
        self._held[record.id] = record
        bridges.create(record.subnet, record.id)

    def _claim(self, tenant: str, id: str, db: sa.Connection) -> NetworkRecord:
        _turn(db, tenant)
        record, here = _record(db, self._store, tenant, id), self._store.node
        if (node := places(db, self._store, tenant, [id]).get(id, here)) != here:
            message = f"a network's members share a node, and {id} is on {node}, not on {here}"
            raise StateError(message, "network_elsewhere")
        if record.node != here:
            self._rows.update_in(db, record := record.but(node=here))
        return record

    def _unclaim(self, tenant: str, id: str, db: sa.Connection) -> None:
        _turn(db, tenant)
        for record in self._rows.where_in(db, id=id, node=self._store.node):
            self._rows.update_in(db, record.but(node=""))

    def _is_idle(self, id: str) -> bool:
        if self._wanted[id] or id not in self._held or bridges.find(id).members():
            return False
        records = (each.record for each in self._life.managed.values())
        return not any(r.state is Status.PENDING and id in r.request.join for r in records)

    async def let_go(self) -> None:
        """Give up each network that has no member, and is about to get none."""
        for id in [*filter(self._is_idle, self._held)]:
            async with self._lock(id):
                if self._is_idle(id):
                    if self._store.node:
                        await self._store.run(partial(self._unclaim, self._held[id].tenant, id), id)
                    await self._close(id)

    async def recover(self) -> None:
        """After the sandboxes have been taken over, which brings their bridges."""
        for record in await self._rows.unended(node=self._store.node):
            if record.node or record.id in bridges.ids():
                self._hold(record)
        for id in bridges.ids() - self._held.keys():  # It was being deleted.
            await offload(bridges.find(id).close)
