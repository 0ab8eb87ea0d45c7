"""The service as a whole: its parts, and the order in which they start and stop."""

from __future__ import annotations

import asyncio
import hmac
import os
import socket
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

import sqlalchemy as sa

from pinfold.host.state import state_dir, state_path
from pinfold.network.enforcer import Enforcer
from pinfold.network.verdict import OperatorRanges
from pinfold.service.cluster import peers
from pinfold.service.cluster.member import Membership
from pinfold.service.cluster.pools import SharedPools
from pinfold.service.cluster.replica import Replica
from pinfold.service.node import checks
from pinfold.service.node.local import LocalNode
from pinfold.service.node.snapshot_transfer import SnapshotTransfer
from pinfold.service.records.database import parse_url
from pinfold.service.records.model import BaseRecord
from pinfold.service.records.store import Store
from pinfold.service.resources.admission import Admission
from pinfold.service.resources.lifecycle import Lifecycle
from pinfold.service.resources.pools import Pools
from pinfold.service.resources.sandboxes import Sandboxes
from pinfold.service.resources.snapshots import Snapshots
from pinfold.service.resources.templates import TenantTemplates
from pinfold.service.routing import decline
from pinfold.service.settings import ServerSettings
from pinfold.service.tasks import Tasks, log
from pinfold.service.tenants import capacity
from pinfold.service.tenants.fairness import Meter, TenantShares, meter
from pinfold.service.tenants.keys import Keys
from pinfold.spec.errors import HostError, PinfoldError, StateError
from pinfold.spec.network import Policy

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
    with closing(open_store(ServerSettings())) as store:
        node = LocalNode(ServerSettings(), state_dir(), store, False)
        await Lifecycle(store, node, str, TenantShares(ServerSettings())).write_off(*_STOPPED)


class Service:
    """Use it within `running`. Unless it is a replica, make it after `hosting.begin()`."""

    signing_key: bytes

    def __init__(self, settings: ServerSettings, keys: Keys, store: Store) -> None:
        self.settings = settings
        self.keys = keys
        self.state = state_path()
        self.store = store
        self.tasks = Tasks()
        self.shares = TenantShares(settings)
        self.draining = False
        self.unsettled = False  # The records may not say what is so.
        self.claiming = asyncio.Lock()
        self.admission = Admission(settings, store) if settings.role else None
        self.replica: Replica | None = None
        self.member: Membership | None = None
        self._node = LocalNode(settings, self.state, store, shared=bool(settings.tenants))
        self.lifecycle = Lifecycle(store, self._node, self.token, self.shares)
        self.sandboxes = Sandboxes(self)
        self.snapshots = Snapshots(self)
        self.templates = TenantTemplates(self)
        self.pools = SharedPools(self) if settings.role else Pools(self)

    @property
    def node(self) -> LocalNode:
        """A replica has none, so a request that wants one goes to one."""
        if self.replica:
            self.replica.any_node()
        return self._node

    async def defer(self, record: BaseRecord) -> None:
        """If it is going on at some node, leave the request to that node."""
        if record.ended is None and self.replica:
            await self.replica.defer(record)
        elif record.ended is None and record.node != self.store.node:
            decline(why := f"it is on another node, {record.node}")
            raise StateError(why, "invalid_state")

    def digest(self, purpose: str, text: str) -> str:
        message = f"{purpose}\0{text}".encode("utf-8", "backslashreplace")
        return hmac.digest(self._secret, message, "sha256").hex()

    def token(self, id: str) -> str:
        """Derived, so it is never stored, and can be checked without finding the sandbox."""
        return self.digest("token", id)[:48]

    def peer_tls(self, server: bool) -> ssl.SSLContext:
        return peers.tls_context(bytes.fromhex(self.digest("peers", "")), server)

    def check_policy(self, policy: Policy) -> None:
        """Refuse rules that the operator does not let tenants make."""
        checks.check_policy(self.settings, policy)

    def admit(self, wanted: capacity.Use) -> None:
        if self.draining:
            raise StateError("the node is shutting down. Try again.", "server_full")
        records = (managed.record for managed in self.lifecycle.managed.values())
        present = [*(capacity.Use(r.tenant, r.request) for r in records), *self.pools.uses()]
        capacity.admit(self.settings, self.state, wanted, present)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Sandboxes run on afterwards, for the next server to take over."""
        async with AsyncExitStack() as later:
            meter.set(Meter(self.shares.of("")))  # For the work that no request has asked for.
            self._secret = await self.store.secret()
            self.signing_key = bytes.fromhex(self.digest("signing", ""))
            if self.settings.role == "api":
                self.replica = Replica(self)
                later.push_async_callback(self.replica.close)
            elif self.store.shared:
                self.member = Membership(self)
                await self.member.enter()
                later.push_async_callback(self.member.leave)
            later.push_async_callback(self.lifecycle.close)
            later.push_async_callback(self.pools.close)
            later.push_async_callback(self.tasks.cancel)
            if self.replica:
                await self.replica.refresh()
                self.tasks.keep(self.replica.tend)
            else:
                await self._take_charge()
            self.tasks.keep(self._do_chores)
            yield

    async def _take_charge(self) -> None:
        settings = self.settings
        Enforcer.operator_ranges = OperatorRanges(
            tuple(settings.allow_networks), tuple(settings.cluster_networks)
        )
        if settings.snapshot_repository:
            self._node.transfer = SnapshotTransfer(
                settings.snapshot_repository, self.state, self.digest
            )
        self.draining = True  # As far as reports go, until all is taken over.
        if self.member:
            self.tasks.keep(self.member.keep_reporting)
        if os.path.exists(stopped := f"{server_folder()}/stopped"):
            await self.lifecycle.write_off(*_STOPPED)
            os.unlink(stopped)
        await self._node.images.load()
        await self.lifecycle.recover()
        await self.snapshots.recover()
        await self.templates.recover()
        await self.pools.recover()
        self.draining = False
        if self.member and settings.role:
            await self.member.report()
            self.tasks.keep(self.member.keep_in_step)
        self.tasks.keep(self._tend)
        self.tasks.keep(self._keep_settled)

    async def _tend(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            for managed in list(self.lifecycle.managed.values()):
                self.lifecycle.inspect(managed)

    async def _keep_settled(self) -> None:
        failures = 0
        while not (self.member and self.member.replaced.is_set()):
            await asyncio.sleep(_TICK)
            if self.unsettled or failures != self.store.failures:
                self.unsettled, failures = False, self.store.failures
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
            except PinfoldError as error:
                log.warning("old records were not removed", extra={"why": str(error)})
            await asyncio.sleep(_CHORE_SECONDS)
