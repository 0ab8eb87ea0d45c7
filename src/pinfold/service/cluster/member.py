"""A server that has sandboxes, and its standing in a database that others could be using."""

from __future__ import annotations

import asyncio
import glob
import os
import time
from contextlib import suppress
from functools import partial

from pinfold.concurrency.waiting import offload
from pinfold.host.state import write_whole
from pinfold.images.layout import StoreLayout
from pinfold.rootfs.volumes import Volumes
from pinfold.service.cluster import placement, reports
from pinfold.service.cluster.pools import SharedPools
from pinfold.service.records.states import Status
from pinfold.service.resources import admission
from pinfold.service.resources.hibernation import Hibernation
from pinfold.service.resources.lifecycle import Lifecycle
from pinfold.service.resources.pools import Pools
from pinfold.service.resources.snapshots import Snapshots
from pinfold.service.tasks import log
from pinfold.service.tenants import capacity
from pinfold.spec.errors import PinfoldError, StateError

_VOLUME_TICKS = 5


def _home(state: str) -> str:
    """What tells this state directory from any other."""
    path = f"{state}/server/id"
    if not os.path.exists(path):
        write_whole(path, os.urandom(16).hex().encode())
    with open(path) as file:
        return file.read(32)


class Membership:
    """A node, or a server on its own with PostgreSQL, which reports only to keep others out."""

    def __init__(
        self, lifecycle: Lifecycle, pools: Pools, snapshots: Snapshots, hibernation: Hibernation
    ) -> None:
        self._hibernation = hibernation
        self._life, self._pools, self._snapshots = lifecycle, pools, snapshots
        self._node, self._store = lifecycle.node, lifecycle.node.store
        self._name = self._store.node
        self._home = _home(self._node.state)
        self._images: tuple[int, frozenset[str]] = (0, frozenset())
        self._gpus = len(glob.glob("/dev/nvidia[0-9]*"))
        self.replaced = asyncio.Event()

    async def enter(self) -> None:
        """Waits for the last report of a predecessor to grow old."""
        for _ in range(reports.FRESH + 2):
            other = await self._store.run(lambda db: reports.enter(db, self._name, self._home))
            if other is None:
                return
            await asyncio.sleep(1)
        if self._name and other:
            raise StateError(f"a node called {other} is already running", "server_running")
        message = "another server is using this database. To share one, give each a --role."
        raise StateError(message, "server_running")

    async def leave(self) -> None:
        """With sandboxes, its report stays, and they are lost unless it comes back in time."""
        if not (self._name and self._life.managed):
            with suppress(PinfoldError):
                await self._store.run(lambda db: reports.leave(db, self._name, self._home), "node")

    async def report(self) -> bool:
        """False if another server has taken our place."""
        report = await self._describe() if self._name else reports.Report()
        standing = await self._store.run(
            lambda db: reports.publish(db, self._name, self._home, self._life.draining, report),
            "node",
        )
        if standing == "replaced":
            self.replaced.set()
        elif standing == "forgotten":
            log.warning("this node had been given up for lost")
            self._life.unsettled = True
        return standing != "replaced"

    async def _describe(self) -> reports.Report:
        assert isinstance(self._pools, SharedPools)
        folder = f"{self._node.state}/images/names"
        if os.path.isdir(folder) and (now := os.stat(folder).st_mtime_ns) != self._images[0]:
            names = await offload(
                lambda: StoreLayout(f"{self._node.state}/images").pointers("names")
            )
            self._images = now, frozenset(map(placement.mark, list(names)[: placement.MAX_IMAGES]))
        return reports.Report(
            used=len(self._life.managed) + sum(use.count_ for use in self._pools.uses()),
            most=capacity.most_sandboxes(self._node.settings),
            memory=capacity.memory()[0],
            cpus=len(os.sched_getaffinity(0)),
            gpus=self._gpus,
            images=self._images[1],
            pools=self._pools.stocks(),
        )

    async def keep_reporting(self) -> None:
        while not self.replaced.is_set():
            await asyncio.sleep(reports.TICK)
            with suppress(PinfoldError):
                await self.report()

    async def until_replaced(self) -> None:
        await self.replaced.wait()
        await self._end_all(Status.FAILED, "node_lost", "another server took its node's place")

    async def keep_in_step(self) -> None:
        """Apart from the reports, which slow work on pools must not hold up."""
        assert isinstance(self._pools, SharedPools)
        while True:
            for tick in range(_VOLUME_TICKS):
                with suppress(PinfoldError):
                    if await self._pools.follow():
                        await self.report()
                    if tick == 0 and not self.replaced.is_set():
                        await self.list_volumes()
                        await self._hibernation.adopt()
                await asyncio.sleep(reports.TICK)

    async def list_volumes(self) -> None:
        # A sandbox's volume is in the table before it is on the disk, so no admission may come
        # between our look at the two and our change to the table.
        async with self._life.claiming:
            settings = self._node.settings
            present = {
                (record.tenant, claim.name)
                for record in (managed.record for managed in self._life.managed.values())
                for claim in admission.own_claims(settings, record.tenant, record.request)
                if claim.create
            }
            present |= {volume[:2] for volume in await offload(Volumes(self._node.state).all)}
            await self._store.run(partial(admission.list_volumes, node=self._name, present=present))

    async def drain(self, seconds: float) -> None:
        """Take no more sandboxes, and return when there are none."""
        deadline = time.monotonic() + seconds
        self._life.draining = True
        log.info("draining", extra={"sandboxes": len(self._life.managed)})
        with suppress(PinfoldError):
            await self.report()
        while (self._life.managed or self._snapshots.busy) and time.monotonic() < deadline:
            with suppress(PinfoldError):
                await self._hibernation.hand_over()
            await asyncio.sleep(0.1)
        with suppress(PinfoldError):
            await self._hibernation.hand_over()
        await self._end_all(Status.TERMINATED, "node_drained", f"its node, {self._name}, shut down")
        with suppress(PinfoldError):
            await self.list_volumes()

    async def _end_all(self, state: Status, reason: str, message: str) -> None:
        self._life.draining = True
        for managed in [each for each in self._life.managed.values() if each.record.can_move]:
            await self._life.forget(managed)
        here = list(self._life.managed.values())
        await asyncio.gather(*(self._life.end(managed, state, reason, message) for managed in here))
