"""What must hold across nodes: quotas, pools' bounds, idempotency keys, and volumes' places.

Each check runs in the transaction that adds the row, during the tenant's turn, so of two nodes
that want the last of something one gets it. A create that needs no check takes no turn, and
nor does a server on its own.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from pinfold.service.records.database import take_turn
from pinfold.service.records.model import Claim, CreateRequest, PoolRecord, SandboxRecord
from pinfold.service.records.store import SANDBOXES, SNAPSHOTS, TEMPLATES, VOLUMES, Guard, Store
from pinfold.service.resources.pools import MAX_POOLS, configured, exhausted, exists, too_many
from pinfold.service.settings import ServerSettings
from pinfold.service.tenants import capacity
from pinfold.service.tenants.capacity import Use
from pinfold.spec.errors import StateError


def _turn(db: sa.Connection, tenant: str) -> None:
    take_turn(db, f"tenant {tenant}")


def _unended(tenant: str, *columns: sa.ColumnElement[Any]) -> sa.Select[*tuple[Any, ...]]:
    c = SANDBOXES.c
    return sa.select(*columns).where(c.tenant == tenant, c.hidden == sa.false(), c.ended.is_(None))


def in_use(db: sa.Connection, tenant: str, pool: str) -> int:
    return int(db.scalar(_unended(tenant, sa.func.count()).where(SANDBOXES.c.pool == pool)) or 0)


def own_claims(settings: ServerSettings, tenant: str, request: CreateRequest) -> list[Claim]:
    """Those that tie a sandbox to a node."""
    claims = [mount.source for mount in request.mounts if isinstance(mount.source, Claim)]
    return [claim for claim in claims if not settings.shared_volume(tenant, claim.name)]


def volume_places(db: sa.Connection, tenant: str, claims: list[Claim]) -> dict[str, str]:
    """The node of each of these volumes that exists."""
    named = VOLUMES.c.name.in_([claim.name for claim in claims])
    rows = db.execute(sa.select(VOLUMES).where(VOLUMES.c.tenant == tenant, named))
    return {row.name: row.node for row in rows}


def list_volumes(db: sa.Connection, node: str, present: Collection[tuple[str, str]]) -> None:
    """Make the table agree with a node's disk. Of two volumes of one name, the first counts."""
    listed = {(r.tenant, r.name) for r in db.execute(sa.select(VOLUMES).filter_by(node=node))}
    for tenant, name in sorted(listed ^ set(present)):
        _turn(db, tenant)
        if (tenant, name) in listed:
            db.execute(sa.delete(VOLUMES).filter_by(tenant=tenant, name=name, node=node))
        elif not volume_places(db, tenant, [Claim(name=name)]):
            db.execute(sa.insert(VOLUMES).values(tenant=tenant, name=name, node=node))


def _lost_race(what: str) -> StateError:
    """The code makes the node decline, and the replica then finds where the request belongs."""
    return StateError(f"another node has just taken {what}. Try again.", "server_full")


class Admission:
    def __init__(self, settings: ServerSettings, store: Store) -> None:
        self._settings = settings
        self._store = store

    def sandbox(self, record: SandboxRecord, pool_most: int | None) -> Guard | None:
        tenant, pool = record.tenant, record.request.pool
        claims = own_claims(self._settings, tenant, record.request)
        counted = capacity.has_quota(self._settings, tenant)

        def guard(db: sa.Connection) -> None:
            _turn(db, tenant)
            if record.retry_key:
                twins = self._store.sandboxes.where_in(db, tenant=tenant, handle=record.retry_key)
                if any(twin.reason != "server_restarted" for twin in twins):
                    raise _lost_race("that idempotency key")
            if pool and pool_most is not None and in_use(db, tenant, pool) >= pool_most:
                raise exhausted(pool, pool_most)
            if counted:
                self._check_quota(db, Use(tenant, record.request))
            if claims:
                self._take_volumes(db, record, claims)

        needed = counted or claims or record.retry_key or pool_most is not None
        return guard if needed and self._settings.role else None

    def _check_quota(self, db: sa.Connection, wanted: Use) -> None:
        tenant = wanted.tenant
        sums = [sa.func.sum(SANDBOXES.c[name]) for name in capacity.COUNTED[1:]]
        totals = db.execute(_unended(tenant, sa.func.count(), *sums)).one()
        running = {name: n or 0 for name, n in zip(capacity.COUNTED, totals, strict=True)}
        pools = {pool.id: pool for pool in self._store.pools.where_in(db, tenant=tenant)}
        pools |= {pool.id: pool for pool in configured(self._settings) if pool.tenant == tenant}
        warm = [Use(tenant, pool.template.request(), pool.size.warm) for pool in pools.values()]
        capacity.check_quota(self._settings, wanted, warm, running)

    def _take_volumes(self, db: sa.Connection, record: SandboxRecord, claims: list[Claim]) -> None:
        tenant = record.tenant
        places = volume_places(db, tenant, claims)
        if set(places.values()) - {record.node}:
            raise _lost_race("one of its volumes")
        if not (new := {claim.name for claim in claims if claim.create} - places.keys()):
            return
        if (most := self._settings.tenant(tenant).max_volumes) is not None:
            had = db.scalar(sa.select(sa.func.count()).where(VOLUMES.c.tenant == tenant)) or 0
            if had + len(new) > most:
                raise capacity.over_quota("max_volumes", most)
        rows = [{"tenant": tenant, "name": name, "node": record.node} for name in new]
        db.execute(sa.insert(VOLUMES), rows)

    def snapshot(self, tenant: str) -> Guard | None:
        """For a template too."""

        def guard(db: sa.Connection) -> None:
            _turn(db, tenant)
            self.check_snapshots(db, tenant)

        limited = self._settings.tenant(tenant).max_snapshots is not None
        return guard if limited and self._settings.role else None

    def check_snapshots(self, db: sa.Connection, tenant: str) -> None:
        quota, used = self._settings.tenant(tenant).max_snapshots, 0
        for c in (SNAPSHOTS.c, TEMPLATES.c):
            kept = c.state.not_in(("Failed", "Deleting")), c.hidden == sa.false()
            used += db.scalar(sa.select(sa.func.count()).where(c.tenant == tenant, *kept)) or 0
        if quota is not None and used >= quota:
            raise capacity.over_quota("max_snapshots", quota)

    def check_new_pool(self, db: sa.Connection, record: PoolRecord) -> None:
        _turn(db, record.tenant)
        ours = [pool for pool in configured(self._settings) if pool.tenant == record.tenant]
        ours += self._store.pools.where_in(db, tenant=record.tenant)
        if any(pool.id == record.id for pool in ours):
            raise exists(record.name)
        if len(ours) >= MAX_POOLS:
            raise too_many()
        self._check_quota(db, Use(record.tenant, record.template.request(), record.size.warm))

    def resize_pool(self, db: sa.Connection, record: PoolRecord) -> None:
        _turn(db, record.tenant)
        if not (before := self._store.pools.where_in(db, id=record.id)):
            raise self._store.pools.missing(record.name)
        if (more := record.size.warm - before[0].size.warm) > 0:
            self._check_quota(db, Use(record.tenant, record.template.request(), more))
        self._store.pools.update_in(db, record)
