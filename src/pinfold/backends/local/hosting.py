"""Sandboxes under a server: they run strangers' code, and outlive the process that started them."""

from __future__ import annotations

import fcntl
import os
import select
import signal
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, Self

from pinfold.backends.channel import Channel
from pinfold.backends.local.instance import Instance, warn
from pinfold.backends.local.manifest import Hosting
from pinfold.backends.local.network import Networking
from pinfold.backends.local.snapshots import Snapshot, record_of
from pinfold.client.pool import AsyncPool
from pinfold.client.processes import AsyncProcess
from pinfold.client.sandbox import AsyncSandbox
from pinfold.concurrency.waiting import offload
from pinfold.host import keeper_client, lasting, wire
from pinfold.host.state import state_dir
from pinfold.kernel import process
from pinfold.rootfs.plan import Extras
from pinfold.spec.errors import PinfoldError, StateError, printable
from pinfold.spec.sandbox import Spec

if TYPE_CHECKING:
    from pinfold.client.notebook.interpreter import Interpreter
    from pinfold.images.model import ImageConfig
    from pinfold.network.gateway import Gateway
    from pinfold.spec.network import Policy, Rule

_FROM_NOW = -1


def _lock(state: str) -> int:
    fd = os.open(f"{state}/keeper.lock", os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        raise StateError(
            f"a server is already using {state}. Stop it, or set another PINFOLD_HOME.",
            "server_running",
        ) from None
    return fd


def begin() -> None:
    """Make this process the state directory's one server, for as long as it lives."""
    state = state_dir()
    _lock(state)
    keeper_client.use(state, lasting.find_or_start)


def stop() -> bool:
    """End the lasting keepers and their sandboxes, once no server runs. False if there is none."""
    state = state_dir()
    lock = _lock(state)
    try:
        found = None
        for found in lasting.every(state):
            # Any version of it ends this way. While we are connected, the id is still its own.
            with open(process.pidfd_open(found.pid), "rb") as keeper:
                process.pidfd_send_signal(keeper.fileno(), signal.SIGTERM)
                select.select([keeper], [], [])
        lasting.forget_ended(state)
        return found is not None
    finally:
        os.close(lock)


class HostedSandbox(AsyncSandbox):
    """`binds` are volumes: a real host path, its place inside, and whether it is writable.

    With `intercept`, it trusts a CA of its own from the start, so that secrets can be added later.
    """

    def __init__(
        self,
        *,
        binds: Sequence[tuple[str, str, bool]] = (),
        intercept: bool = False,
        own_home: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self._extras = Extras(binds=tuple(binds), hosted=True, home=own_home)
        self._intercept = intercept

    def _adopt(self, spec: Spec) -> None:
        super()._adopt(spec)
        self._kept: tuple[str, bytes] | None = None

    def _sibling(self, spec: Spec) -> Self:
        other = super()._sibling(spec)
        other._extras, other._intercept = self._extras, self._intercept
        return other

    def _new_networking(self) -> Networking:
        return Networking(self._spec, self._intercept)

    @property
    def instance(self) -> Instance:
        """Its present run, which a rollback replaces."""
        return self._current.get()

    @property
    def channel(self) -> Channel:
        return self._current.channel()

    @property
    def interpreter(self) -> Interpreter:
        return self._interpreter()

    @property
    def setup(self) -> dict[str, Any]:
        """What a command gets unless it asks otherwise: `cwd`, `env` and `account`."""
        return self.instance.layout._asdict()

    @property
    def gateway(self) -> Gateway | None:
        network = self._spec.network
        return self._network().gateway if network and network.policy else None

    @property
    def image_config(self) -> ImageConfig | None:
        lease = self.instance.start.lease
        return lease.image.config if lease else None

    @property
    def alive(self) -> bool:
        return self.instance.connection.failure is None

    @property
    def paused(self) -> bool:
        return self.instance.paused

    async def follow(self, id: int) -> AsyncProcess:
        """As `attach`, but with only what it writes from now on."""
        return await self._attach(id, _FROM_NOW)

    async def diff(self, path: str, since: str | None) -> bytes:
        """In git's format, for one path as `changes` names it."""
        history = self._current.history()
        return await offload(
            lambda: history.diff(path, None if since is None else record_of(since))
        )

    async def keep(self, key: str, note: bytes = b"") -> None:
        """Let it outlive this process. Call this again after changing the gateway directly.

        Its settings, secrets and `note` are held in the keeper's memory, and never reach a disk.
        """
        self._kept = (key, note)
        await self._keep_again()

    async def _keep_again(self) -> None:
        await offload(self._keep)

    def _keep(self) -> None:
        with self._lock:
            if self._kept:
                key, note = self._kept
                spec = self._networking.as_now(self._spec) if self._networking else self._spec
                gateway, extras = self.gateway, self._extras or Extras()
                authority = (gateway and gateway.saved_authority) or b""
                revision = gateway.vault_revision if gateway else 0
                more = extras.binds, extras.home, self._intercept, authority, revision, note
                self.instance.keep(key, spec, Hosting(*more))

    async def pause(self) -> None:
        await super().pause()
        await self._keep_again()

    async def resume(self) -> None:
        await super().resume()
        await self._keep_again()

    async def rollback(self, snapshot: Snapshot | str) -> None:
        await super().rollback(snapshot)
        await self._keep_again()

    async def patch_network_policy(
        self, rules: Iterable[Rule] = (), *, remove: Iterable[str] = ()
    ) -> Policy:
        policy = await super().patch_network_policy(rules, remove=remove)
        await self._keep_again()
        return policy

    async def replace_network_policy(self, policy: Policy) -> Policy:
        await super().replace_network_policy(policy)
        await self._keep_again()
        return policy

    @classmethod
    def _take_over(cls, holder: keeper_client.KeeperClient, key: str) -> tuple[Self, bytes]:
        instance, hosting = Instance.take_over(holder, key)
        box, spec, note = object.__new__(cls), instance.spec, hosting.note
        box._adopt(spec)
        box._extras = Extras(binds=hosting.binds, hosted=True, home=hosting.home)
        box._intercept, box._kept = hosting.intercept, (key, note)
        box._current.set(instance)
        if spec.network and spec.network.policy and box.alive:
            try:
                authority = hosting.authority or None
                box._networking = Networking(spec, bool(authority), authority)
                box._networking.gateway._revision = hosting.vault_revision
                box._networking.attach(instance)
            except (PinfoldError, OSError, ValueError) as error:
                reason = f"its network could not be restored: {error}"
                instance.connection.close(StateError(reason, "sandbox_lost"))
        return box, note


class HostedPool(AsyncPool):
    _kind = HostedSandbox

    @property
    def root(self) -> dict[str, Any]:
        """`image` and `snapshot`, for one more sandbox of the same files. It must have filled."""
        return self._stock.root.settings()


async def recover() -> dict[str, tuple[HostedSandbox, bytes]]:
    """What earlier servers kept, with each one's note. Close those that are no longer `alive`."""

    found = {}

    def take_from(holder: keeper_client.KeeperClient) -> None:
        with closing(holder.ask(("kept",))) as sock:
            keys = wire.result(sock)[0]
        for key in keys:
            try:
                found[key] = HostedSandbox._take_over(holder, key)
            except Exception as error:  # Whatever is wrong with one must not cost the others.
                warn([f"the sandbox {printable(key)} cannot be taken over: {error}"])

    def take_all() -> None:
        take_from(keeper_client.keeper())
        for holder in lasting.retired(state_dir()):
            with suppress(StateError):  # It has just been killed, and its sandboxes with it.
                take_from(holder)

    await offload(take_all)
    return found
