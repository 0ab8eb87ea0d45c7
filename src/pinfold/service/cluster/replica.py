"""An API replica's view of the nodes, which is all that it holds, and can be rebuilt at any time.

A node is lost only when two witnesses agree: discovery says that it does not answer, and the
database has no recent report from it. So neither a database outage nor a replica that is cut off
from the nodes fails any sandbox.
"""

from __future__ import annotations

import asyncio
import math
import re
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from ssl import SSLContext
from typing import TYPE_CHECKING, NoReturn

import sqlalchemy as sa

from pinfold.images import reference
from pinfold.service.cluster import placement, reports
from pinfold.service.cluster.peers import Peer
from pinfold.service.cluster.placement import Candidate, Wish
from pinfold.service.node.own_images import find_own
from pinfold.service.records.model import (
    HOST_IMAGE,
    BaseRecord,
    CreateRequest,
    Event,
    PoolRecord,
    SnapshotBacked,
)
from pinfold.service.records.states import Status
from pinfold.service.records.store import SANDBOXES, Store
from pinfold.service.resources import admission, networks
from pinfold.service.routing import Journey, Router, journey
from pinfold.service.settings import ServerSettings
from pinfold.service.tasks import log
from pinfold.service.tenants.fairness import TenantShares, meter
from pinfold.spec.checks import FILES_ONLY
from pinfold.spec.errors import HostError, InvalidError, PinfoldError, StateError

if TYPE_CHECKING:
    from pinfold.service.cluster.discovery import NodeEndpoint

MAX_OFFERS = 8
_REMEMBERED = 200_000
_STRIKES = 3  # Looks in a row, which give a node time to report after the database returns.
_SWEEP_TICKS = 30


def unreachable(message: str) -> HostError:
    return HostError(f"{message}. Try again later.", "node_unreachable")


class Elsewhere(BaseException):
    """With `placed`, the replica chose this node, and would choose another if it declined."""

    def __init__(self, peer: Peer, placed: bool = False) -> None:
        self.peer, self.placed = peer, placed


class Replica(Router):
    def __init__(
        self, settings: ServerSettings, store: Store, tls: SSLContext, shares: TenantShares
    ) -> None:
        from pinfold.service.cluster.discovery import Kubernetes, StaticNodes

        self._settings, self._store, self._tls, self._shares = settings, store, tls, shares
        self._discovery = (
            Kubernetes(settings.node_service)
            if settings.node_service
            else StaticNodes(settings.nodes, settings.peer_port, self._tls)
        )
        self.looked = False
        self.heard: dict[str, reports.Heard] = {}
        self._sighted: dict[str, NodeEndpoint] = {}
        self._peers: dict[str, Peer] = {}
        self._candidates: dict[str, Candidate] = {}
        self._homes: dict[str, tuple[str, str, float]] = {}  # Node, tenant, and when that was read.
        self._arrivals: dict[str, float] = {}  # When each peer was first seen.
        self._looking = asyncio.Lock()
        self._began = 0.0
        self._informed = False  # Both witnesses answered at the last look.
        self._complaint = ""

    async def close(self) -> None:
        for peer in self._peers.values():
            peer.hang_up()
        await self._discovery.close()

    async def refresh(self) -> None:
        """Those who ask during one look share the next. A failure leaves the view as it was."""
        asked = time.monotonic()
        async with self._looking:
            if self._began < asked:
                self._began = time.monotonic()
                self._informed = all(await asyncio.gather(self._look(), self._listen()))

    async def _look(self) -> bool:
        try:
            self._sighted = await self._discovery.look()
        except PinfoldError as error:
            if self._complaint != str(error):
                log.warning("the nodes were not found", extra={"why": str(error)})
            self._complaint = str(error)
            return False
        self.looked, self._complaint = True, ""
        self._arrange()
        return True

    async def _listen(self) -> bool:
        try:
            heard = await self._store.run(reports.everyone)
        except PinfoldError:
            return False
        for name, now in heard.items():
            if name not in self.heard or self.heard[name].seen != now.seen:
                self._candidates[name] = Candidate(name, now.report)
            self._candidates[name].fresh = now.age < reports.FRESH
        self._candidates = {name: self._candidates[name] for name in heard}
        self.heard = heard
        self._arrange()
        return True

    def _arrange(self) -> None:
        for name, peer in list(self._peers.items()):
            sighted = self._sighted.get(name)
            moved = not sighted or sighted[:2] != (peer.host, peer.port)
            if moved or self._silent(name, self._settings.lost_after):
                self._peers.pop(name).hang_up()
                del self._arrivals[name]
        for name, sighted in self._sighted.items():
            if name not in self._peers and not self._silent(name, self._settings.lost_after):
                self._peers[name] = Peer(name, sighted.host, sighted.port, self._tls)
                self._arrivals[name] = time.monotonic()

    def _silent(self, name: str, seconds: float) -> bool:
        sighted, heard = self._sighted.get(name), self.heard.get(name)
        return not (sighted and sighted.serving) and (not heard or heard.age > seconds)

    def _peer(self, name: str) -> Peer | None:
        tried = name in journey.get(Journey()).unreachable
        return None if tried or self._silent(name, reports.FRESH) else self._peers.get(name)

    def takers(self) -> list[str]:
        return [
            name
            for name, heard in self.heard.items()
            if self._peer(name) and self._sighted[name].ready and not heard.draining
        ]

    async def find(self, sandbox: str) -> Peer | None:
        """A shortcut to the node that has a sandbox. With None, the routes work it out."""
        node, _, read = self._homes.get(sandbox, ("", "", 0))
        # A hibernated sandbox moves if its node goes. That name may come back without it.
        since = self._arrivals.get(node, math.inf)
        if since > read and re.fullmatch(r"[0-9a-f]{20}", sandbox):
            with suppress(PinfoldError):
                record = await self._store.sandboxes.find(sandbox)
                if record and record.ended is None:
                    if len(self._homes) >= _REMEMBERED:
                        self._homes = dict(list(self._homes.items())[_REMEMBERED // 2 :])
                    self._homes[sandbox] = record.node, record.tenant, time.monotonic()
        node, tenant, _ = self._homes.get(sandbox, ("", "", 0))
        if tenant and not meter.get().share.tenant:  # The node will judge its token, if it has one.
            meter.get().charge_to(self._shares.of(tenant, ports=True))
        if tenant:
            self._shares.note_call(tenant)
        return self._peer(node)

    async def defer(self, record: BaseRecord) -> None:
        """Leave the request to the node that this is on, unless it has ended."""
        if record.ended is not None:
            return
        if not record.node:
            raise unreachable("it is hibernated, and no node has adopted it yet")
        if record.node not in self._peers:
            await self.refresh()  # Another replica may have seen it first.
        if peer := self._peer(record.node):
            raise Elsewhere(peer)
        raise unreachable(f"its node, {record.node}, does not answer")

    def any_node(self) -> NoReturn:
        """Leave the request to a node, and always to the same one while that lasts."""
        for peer in filter(None, map(self._peer, sorted(self._peers))):
            raise Elsewhere(peer)
        raise unreachable("no node answers")

    async def place(self, tenant: str, request: CreateRequest, pool: PoolRecord | None) -> None:
        """Leave the request to a node that is likely to admit it."""
        wish, ties = await self._wish(tenant, request, pool)
        if len(set(ties.values())) > 1:
            places = ", ".join(f"{what} is on {node}" for what, node in sorted(ties.items()))
            message = f"a sandbox runs on one node, but {places}"
            if any(what.startswith("the network") for what in ties):
                raise StateError(message, "network_elsewhere")
            raise InvalidError(message, "volume_invalid")
        declined = journey.get(Journey()).declined

        def eligible() -> list[Candidate]:
            names = set(self.takers()) - declined.keys()
            return [self._candidates[n] for n in names if not ties or n in ties.values()]

        if not eligible() and not declined:
            await self.refresh()
        if (nodes := eligible()) and len(declined) < MAX_OFFERS:
            chosen = placement.choose(nodes, wish)
            chosen.sent[wish.pool] += 1
            raise Elsewhere(self._peers[chosen.name], placed=True)
        if declined:
            raise StateError(list(declined.values())[-1], "server_full")
        if not self._informed:
            await self._store.run(reports.everyone)  # If the fault is the database's, say so.
        for what, node in ties.items():
            raise unreachable(f"{what} is on the node {node}, which takes no sandboxes now")
        raise unreachable("no node takes sandboxes now")

    async def _wish(
        self, tenant: str, request: CreateRequest, pool: PoolRecord | None
    ) -> tuple[Wish, dict[str, str]]:
        """What would suit it, and what ties it to which node."""
        wish = Wish(memory=request.reserved.memory or 0, cpus=request.reserved.cpus or 0)
        ties: dict[str, str] = {}
        if pool:
            request, wish = request.but(**dict(pool.template)), wish._replace(pool=pool.id)
        backing: SnapshotBacked | None = None
        if request.template:
            backing = built = await self._store.templates.get(tenant, request.template)
            request = request.but(gpus=built.template.gpus)
        elif request.snapshot:
            backing = await self._store.snapshots.get(
                tenant, request.snapshot.removesuffix(FILES_ONLY)
            )
        elif request.image and request.image != HOST_IMAGE:
            if own := await find_own(self._store, tenant, request.image):
                wish = wish._replace(near=own.node)
                if not own.in_registry:
                    ties["its image"] = own.node
            elif not reference.id_prefix(request.image):
                wish = wish._replace(image=placement.mark(reference.parse(request.image).full))
        if backing:
            wish = wish._replace(near=backing.node)
            if backing.stored and not backing.in_registry:
                ties["its snapshot"] = backing.node
        if claims := admission.own_claims(self._settings, tenant, request):
            places = await self._store.run(lambda db: admission.volume_places(db, tenant, claims))
            ties |= {f"the volume {name}": node for name, node in places.items()}
        if joined := request.join:
            store = self._store
            places = await store.run(lambda db: networks.places(db, store, tenant, joined))
            ties |= {f"the network {id}": node for id, node in places.items()}
        return wish._replace(gpus=1 if request.gpus == "all" else request.gpu_count or 0), ties

    async def tend(self) -> None:
        strikes: Counter[str] = Counter()
        orphaned: set[str] = set()
        while True:
            for _ in range(_SWEEP_TICKS):
                await asyncio.sleep(reports.TICK)
                await self.refresh()
                suspects = self.heard.keys() | orphaned if self._informed else ()
                silent = [n for n in suspects if self._silent(n, self._settings.lost_after)]
                strikes = Counter({name: strikes[name] + 1 for name in silent})
                for name in [name for name in silent if strikes[name] >= _STRIKES]:
                    with suppress(PinfoldError):
                        await self._store.run(partial(self._give_up, name))
                        orphaned.discard(name)
            with suppress(PinfoldError):
                orphaned = await self._store.run(_hosts) - self.heard.keys() - {""}

    def _give_up(self, name: str, db: sa.Connection) -> None:
        store, now = self._store, time.time()
        if not reports.forget(db, name, self._settings.lost_after):
            return
        message = f"its node, {name}, stopped answering"
        event = Event(time=now, scope="lifecycle", text=f"Failed: node_lost: {message}")
        failed = {"state": Status.FAILED, "message": message, "changed": now}
        records = store.sandboxes.where_in(db, ended=None, node=name)
        for record in records:
            if record.can_move:  # Another node adopts it.
                store.sandboxes.update_in(db, record.but(node=""))
                continue
            more = {"reason": "node_lost", "ended": now, "events": (*record.events, event)}
            store.sandboxes.update_in(db, record.but(**failed, **more))
        failed["state"] = "Failed"
        for snapshot in store.snapshots.where_in(db, ended=None, node=name, state="Creating"):
            store.snapshots.update_in(db, snapshot.but(**failed))
        for template in store.templates.where_in(db, ended=None, node=name, state="Building"):
            store.templates.update_in(db, template.but(**failed))
        for build in store.builds.where_in(db, ended=None, node=name, state="Building"):
            store.builds.update_in(db, build.but(**failed, ended=now))
        log.warning("a node is lost", extra={"node": name, "sandboxes": len(records)})


def _hosts(db: sa.Connection) -> set[str]:
    """The nodes that have sandboxes. One may have gone without leaving a report."""
    return set(
        db.scalars(sa.select(SANDBOXES.c.node).where(SANDBOXES.c.ended.is_(None)).distinct())
    )
