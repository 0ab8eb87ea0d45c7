"""The service as a whole: its parts, and the order in which they start and stop."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

import sqlalchemy as sa

from pinfold.host.state import state_dir, state_path
from pinfold.network.enforcer import Enforcer
from pinfold.network.verdict import OperatorRanges
from pinfold.service.cluster.member import Membership
from pinfold.service.cluster.peers import peer_tls
from pinfold.service.cluster.pools import SharedPools
from pinfold.service.cluster.replica import Replica
from pinfold.service.node.local import LocalNode
from pinfold.service.node.snapshot_transfer import SnapshotTransfer
from pinfold.service.records.database import parse_url
from pinfold.service.records.store import Store
from pinfold.service.resources.builds import TemplateBuilds
from pinfold.service.resources.forks import Forks
from pinfold.service.resources.helpers import Helpers
from pinfold.service.resources.hibernation import Hibernation
from pinfold.service.resources.images import TenantImages
from pinfold.service.resources.lifecycle import Lifecycle
from pinfold.service.resources.networks import Networks
from pinfold.service.resources.pools import Pools
from pinfold.service.resources.sandboxes import Sandboxes
from pinfold.service.resources.secrets import Secrets
from pinfold.service.resources.snapshots import Snapshots
from pinfold.service.resources.templates import TenantTemplates
from pinfold.service.resources.volumes import TenantVolumes
from pinfold.service.routing import Router
from pinfold.service.settings import ServerSettings
from pinfold.service.tasks import Tasks, log
from pinfold.service.tenants.fairness import Meter, TenantShares, meter
from pinfold.service.tenants.keys import Keys
from pinfold.service.tenants.tokens import Signer
from pinfold.spec.errors import HostError, PinfoldError

_TICK = 0.5
_CHORE_SECONDS = 10
_DATABASE_SECONDS = 120  # A cluster's parts start in any order.
_STOPPED = "server_stopped", "the operator ran `pinfold serve --stop`"


def server_folder() -> str:
    folder = f"{state_dir()}/server"
    os.makedirs(folder, 0o700, exist_ok=True)
    return folder


def open_store(settings: ServerSettings) -> Store:
    if settings.database is None:
        database = f"{server_folder()}/records.db"
        os.close(os.open(database, os.O_RDONLY | os.O_CREAT, 0o600))
        return Store(sa.URL.create("sqlite", database=database))
    name = (settings.node_name or socket.gethostname()) if settings.role == "node" else ""
    deadline = time.monotonic() + (_DATABASE_SECONDS if settings.role else 0)
    while True:
        try:
            return Store(parse_url(settings.database), name)
        except HostError as error:
            if error.code != "store_unavailable" or time.monotonic() >= deadline:
                raise
            log.warning("waiting for the database", extra={"why": str(error)})
            time.sleep(1)


async def record_stop() -> None:
    """After `hosting.stop()`: give back the volumes, and say why the sandboxes ended.

    Records in PostgreSQL, whose address this does not have, learn of it at the next start.
    """
    os.close(os.open(f"{server_folder()}/stopped", os.O_CREAT, 0o600))
    with closing(open_store(settings := ServerSettings())) as store:
        node = LocalNode(settings, state_dir(), store)
        await Lifecycle(node, str, TenantShares(settings)).write_off(*_STOPPED)


class Service:
    """Use it within `running`. Unless it is a replica, make it after `hosting.begin()`."""

    def __init__(self, settings: ServerSettings, keys: Keys, signer: Signer, store: Store) -> None:
        self.settings, self.keys, self.signer, self.store = settings, keys, signer, store
        self.state = state_path()
        self.shares = TenantShares(settings)
        self.replica: Replica | None = None
        self.member: Membership | None = None
        if settings.role == "api":
            self.replica = Replica(settings, store, peer_tls(signer, server=False), self.shares)
        router = self.replica or Router(store.node)
        self._tasks = tasks = Tasks()
        self._node = LocalNode(settings, self.state, store)
        self.lifecycle = life = Lifecycle(self._node, signer.token, self.shares)
        self.pools = SharedPools(life, tasks, self.replica) if settings.role else Pools(life, tasks)
        self.networks = Networks(life, router)
        self._hibernation = Hibernation(life, self.pools, keys, tasks)
        self.sandboxes = Sandboxes(
            life, self.pools, self.networks, self._hibernation, router, keys, signer
        )
        self.forks, self.helpers = Forks(self._node, self.sandboxes), Helpers(life, self.sandboxes)
        self.snapshots = Snapshots(self._node, self.sandboxes, self.pools, tasks)
        self.templates = TenantTemplates(life, self.sandboxes, self.snapshots, router, tasks)
        self._images = TenantImages(self._node, self.sandboxes, self.helpers)
        self.builds = TemplateBuilds(self._node, self.helpers, self._images, router, tasks)
        self.volumes = TenantVolumes(self._node, self.helpers, router)
        self.secrets = Secrets(store, keys)

    @property
    def images(self) -> TenantImages:
        """As `node`. In a cluster, all work on images goes to one node, which has the cache."""
        if self.replica:
            self.replica.any_node()
        return self._images

    @property
    def node(self) -> LocalNode:
        """A replica has none, so a request that wants one goes to one."""
        if self.replica:
            self.replica.any_node()
        return self._node

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Sandboxes run on afterwards, for the next server to take over."""
        async with AsyncExitStack() as later:
            meter.set(Meter(self.shares.of("")))  # For the work that no request has asked for.
            if self.replica:
                later.push_async_callback(self.replica.close)
            elif self.store.shared:
                self.member = Membership(
                    self.lifecycle, self.pools, self.snapshots, self._hibernation
                )
                await self.member.enter()
                later.push_async_callback(self.member.leave)
            later.push_async_callback(self.lifecycle.close)
            later.push_async_callback(self.pools.close)
            later.push_async_callback(self._tasks.cancel)
            if self.replica:
                await self.replica.refresh()
                self._tasks.keep(self.replica.tend)
            else:
                await self._take_charge()
            self._tasks.keep(self._do_chores)
            yield

    async def _take_charge(self) -> None:
        settings = self.settings
        Enforcer.operator_ranges = OperatorRanges(
            tuple(settings.allow_networks), tuple(settings.cluster_networks)
        )
        if settings.snapshot_repository:
            self._node.images.own.transfer = SnapshotTransfer(
                settings.snapshot_repository, self.state, self.signer.digest
            )
        self.lifecycle.draining = True  # As far as reports go, until all is taken over.
        if self.member:
            self._tasks.keep(self.member.keep_reporting)
        if os.path.exists(stopped := f"{server_folder()}/stopped"):
            await self.lifecycle.write_off(*_STOPPED)
            os.unlink(stopped)
        await self._node.images.load()
        await self.lifecycle.recover()
        await self.networks.recover()
        await self.snapshots.recover()
        await self._hibernation.recover()
        await self.templates.recover()
        await self.helpers.recover()
        await self.builds.recover()
        await self.pools.recover()
        self.lifecycle.draining = False
        if self.member and settings.role:
            await self.member.report()
            self._tasks.keep(self.member.keep_in_step)
        self._tasks.keep(self._tend)
        self._tasks.keep(self._keep_settled)
        self._tasks.keep(self._free_networks)

    async def _tend(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            for managed in list(self.lifecycle.managed.values()):
                self.lifecycle.inspect(managed)
                self._hibernation.inspect(managed)
            await self.lifecycle.save_changed_logs()

    async def _free_networks(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            with suppress(PinfoldError):  # The database is away, and it is tried again.
                await self.networks.let_go()

    async def _keep_settled(self) -> None:
        failures = 0
        while not (self.member and self.member.replaced.is_set()):
            await asyncio.sleep(_TICK)
            if self.lifecycle.unsettled or failures != self.store.failures:
                self.lifecycle.unsettled, failures = False, self.store.failures
                with suppress(PinfoldError):  # That is one more failure, so it is tried again.
                    # A successor's sandboxes would pass for records that we had left behind.
                    if not self.member or await self.member.report():
                        await self.lifecycle.settle()

    async def _do_chores(self) -> None:
        while True:
            try:
                if self.settings.role == "node":
                    await self.snapshots.drop_copies()
                else:
                    await self.snapshots.finish_removals()
                    await self.store.sandboxes.purge(time.time() - self.settings.keep_ended)
                    await self.store.builds.purge(time.time() - self.settings.keep_ended)
                if not self.replica:
                    await self._node.images.own.tidy()
                    await self.builds.drop_uploads()
            except PinfoldError as error:
                log.warning("old records were not removed", extra={"why": str(error)})
            await asyncio.sleep(_CHORE_SECONDS)
