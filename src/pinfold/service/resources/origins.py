"""What a bare name stands for, among the things of a tenant's that a sandbox can start from."""

from __future__ import annotations

from pinfold.service.records.model import CreateRequest, SnapshotRecord
from pinfold.service.records.store import Query, Store
from pinfold.service.resources.pools import Pools
from pinfold.spec.errors import suppress_code

_MAX_NAMESAKES = 10_000


async def snapshots_named(store: Store, tenant: str, name: str) -> list[SnapshotRecord]:
    """The one with that id, or else those with that name, newest first."""
    with suppress_code("snapshot_not_found"):
        return [await store.snapshots.get(tenant, name)]
    query = Query(("Creating", "Ready"), [("name", name)], size=_MAX_NAMESAKES)
    return (await store.snapshots.page(tenant, query))[0]


async def find(store: Store, pools: Pools, tenant: str, name: str) -> CreateRequest | None:
    """A request for the pool, the template or the snapshot of that name, tried in that order."""
    if any(pool.name == name for pool in await pools.all(tenant)):
        return CreateRequest(pool=name)
    if name.startswith("tpl_"):
        return CreateRequest(template=(await store.templates.get(tenant, name)).id)
    found = await snapshots_named(store, tenant, name)
    return CreateRequest(snapshot=found[0].id) if found else None
