"""A sandbox on this machine, through all its runs. A rollback replaces the run, an `Instance`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pinfold.backends.base import CLOSED, NOT_STARTED, About
from pinfold.backends.local.channel import LocalChannel
from pinfold.backends.local.connection import FORKED
from pinfold.backends.local.instance import Instance
from pinfold.backends.local.origin import Record, is_live, pin
from pinfold.concurrency.waiting import drive
from pinfold.keeper import scratch
from pinfold.protocol import ops
from pinfold.rootfs.plan import Extras
from pinfold.spec.errors import InvalidError, PinfoldError, StateError
from pinfold.spec.sandbox import Spec
from pinfold.spec.states import TRANSITIONS, State, Transition

if TYPE_CHECKING:
    from socket import socket

    from pinfold.backends.local.checkpoints import Live
    from pinfold.backends.local.forks import ForkSource
    from pinfold.backends.local.history import History
    from pinfold.backends.local.manifest import Hosting
    from pinfold.backends.local.network import Networking
    from pinfold.backends.local.review import AsyncReview
    from pinfold.backends.local.snapshots import Snapshot, Unstored
    from pinfold.images.model import Progress
    from pinfold.network.gateway import Gateway
    from pinfold.spec.joins import Join
    from pinfold.spec.network import NetworkLog, Policy, Rule
    from pinfold.spec.values import Change, Usage

T = TypeVar("T")


class LocalHandle:
    """With `intercept`, it trusts a CA of its own from the start, for secrets that come later."""

    in_process = True

    def __init__(self, spec: Spec, snapshot: object, extras: Extras, intercept: bool) -> None:
        self.id = os.urandom(10).hex()
        self.spec = spec
        self.progress: Progress | None = None  # Told how its image's pull goes.
        self.name: str | None = None  # What the user calls it.
        self.keeps_rule: Callable[[Rule], None] | None = None  # Set if its policy is stored.
        self.note: bytes | None = None  # Set once it is kept.
        self.awaits_deletion = True  # Or `close` leaves Pinfold's own files to the keeper.
        self.origin, self._extras, self._intercept = snapshot, extras, intercept
        self._lock = threading.RLock()  # For each change of state.
        self._closed = False
        self._instance: Instance | None = None
        self._networking: Networking | None = None
        self._parts: dict[Instance, dict[object, Any]] = {}

    @property
    def state(self) -> State:
        if self._closed or self._instance is None:
            return State.GONE if self._closed else State.CREATED
        if self._instance.connection.failure:
            return State.STOPPED
        return State.PAUSED if self._instance.paused else State.RUNNING

    @property
    def alive(self) -> bool:
        return self.state in (State.RUNNING, State.PAUSED)

    @property
    def instance(self) -> Instance:
        """Read this before taking a lock, which a thread that a forked child lacks may hold."""
        if self._instance is None:
            raise StateError(NOT_STARTED, "sandbox_not_started")
        if self._instance.process != os.getpid():
            raise StateError(FORKED)
        return self._instance

    @property
    def about(self) -> About:
        instance = self._instance or self.instance
        config = instance.rootfs.lease.image.config if instance.rootfs.lease else None
        layout = instance.layout
        return About(
            layout.workspace,
            entrypoint=config.entrypoint if config else (),
            cmd=config.cmd if config else (),
            host_root=config is None,
            tools=self.spec.tools,
            cwd=layout.cwd,
            env=layout.env,
            uid=layout.account[0],
        )

    def _part(self, kind: Callable[[Instance], T]) -> T:
        """The present run's one `kind(instance)`."""
        instance = self.instance
        parts = self._parts.setdefault(instance, {})
        found: T = parts.get(kind) or parts.setdefault(kind, kind(instance))
        return found

    def channel(self) -> LocalChannel:
        return self._part(LocalChannel)

    def _allow(self, transition: Transition) -> Instance:
        instance = self.instance
        if self.state not in TRANSITIONS[transition]:
            instance.require_running()  # It says why.
            raise StateError(CLOSED)
        return instance

    def _guarded(self) -> threading.RLock:
        if self._instance and self._instance.process != os.getpid():
            raise StateError(FORKED)
        return self._lock

    def start(self) -> None:
        with self._guarded():
            if self.state is State.GONE:
                raise StateError(CLOSED)
            if self.state is State.CREATED:
                self._launch(record_or_none(self.origin), scratch.new())

    def _launch(self, record: Record | None, folder: str) -> None:
        restarting = self._instance is not None
        try:
            authority = self._resuming(record, folder)
            spec = self.spec
            if self._networking is None and (spec.network or spec.vault or spec.join):
                self._networking = self._new_networking()
                for join in spec.join:
                    self._networking.member(self.id, self.leave).reserve(join)
            if self._networking:
                self._networking.adopt_authority(authority)
            extras = self._networking.add_to(self._extras) if self._networking else self._extras
            self._instance = Instance(self.spec, record, extras, folder, self.progress)
            self._parts.clear()
            if self._networking:
                self._networking.attach(self._instance)
        except BaseException:
            if restarting and self._instance:  # The rollback can be tried again.
                self._instance.close()
            else:
                self.close()
            scratch.discard(folder)
            raise
        if source := self._instance.layout.source:
            # The program may change its folder before a rollback or a fork.
            self.spec = self.spec._replace(workspace=source)

    def _resuming(self, record: Record | None, holder: str) -> bytes:
        """If it has memory, see that it can be resumed, and give the CA that it trusts."""
        if not (record and is_live(record)):
            return b""
        from pinfold.backends.local.checkpoints import resuming
        from pinfold.host.state import state_dir

        pin(record, state := state_dir(), holder)
        self.spec, authority = resuming(self.spec, record, state)
        return authority

    def close(self) -> None:
        if self._instance and self._instance.process != os.getpid():
            return
        with self._lock:
            self._closed = True
            if self._networking:
                self._networking.close()
            if self._instance:
                self._instance.close(self.awaits_deletion)

    def terminate(self, seconds: float) -> None:
        """Ask every process to end, and wait for that. A paused one is not woken for it."""
        if seconds and self.state is State.RUNNING:
            with suppress(PinfoldError), self.channel().tell(ops.TERMINATE({})) as asked:
                drive(asked.bell.until(lambda: asked.ended, seconds))

    def pause(self) -> None:
        with self._guarded():
            if self.state is not State.PAUSED:
                self._allow(Transition.PAUSE).pause()
                self._keep_again()

    def resume(self) -> None:
        with self._guarded():
            if self.state is not State.RUNNING:
                self._allow(Transition.RESUME).resume()
                self._keep_again()

    def usage(self) -> Usage:
        from pinfold.backends.local.usage import measure

        return measure(self.instance)

    async def counters(self) -> dict[str, Any]:
        """As `usage` but for the disk, and so quick enough for an event loop."""
        from pinfold.backends.local.usage import counters

        return await counters(self.instance)

    def history(self) -> History:
        from pinfold.backends.local.history import History

        return self._part(History)

    def changes(self, since: object) -> list[Change]:
        return self.history().changes(record_or_none(since))

    def diff(self, path: str, since: object) -> bytes:
        """In git's format, for one path as `changes` names it."""
        return self.history().diff(path, record_or_none(since))

    def review(self) -> AsyncReview:
        from pinfold.backends.local.review import AsyncReview

        return AsyncReview(self.instance, self.history())

    def live(self, wanted: bool) -> Live | None:
        """For a capture, if it is to have the memory. Refuses if it cannot."""
        if not wanted:
            return None
        from pinfold.backends.local.checkpoints import Live

        return Live(self.instance, self._networking.authority if self._networking else b"")

    @property
    def can_be_live(self) -> bool:
        try:
            self.instance.machine.require_checkpoints()
        except InvalidError:
            return False
        return True

    def snapshot(self, name: str | None, live: bool = False) -> Snapshot:
        from pinfold.backends.local.snapshots import take

        return take(self.history(), self.instance.state, name, self.live(live))

    def temporary_snapshot(self, live: bool = False) -> Unstored:
        from pinfold.backends.local.snapshots import Unstored

        return Unstored(*self.history().capture_apart(self.live(live)))

    def sibling(self, spec: Spec, snapshot: object) -> Self:
        """Another of the same kind, not yet started."""
        return type(self)(spec, snapshot, self._extras, self._intercept)

    def _spec_of_fork(self, share_workspace: bool) -> Spec:
        if share_workspace and self.spec.workspace is None:
            raise InvalidError("only a workspace that is a directory of the host can be shared")
        workspace = self.spec.workspace if share_workspace else None
        spec = self.spec_now()._replace(image=None, workspace=workspace)
        # With its parent's names, it would get a share of the connections that are meant for that.
        return spec._replace(join=tuple(j._replace(names=(), address=None) for j in spec.join))

    def fork(self, share_workspace: bool, live: bool = False) -> Self:
        child = self.sibling(self._spec_of_fork(share_workspace), None)
        child._launch(*self.history().capture_apart(self.live(live)))
        return child

    def fork_source(self, share_workspace: bool, live: bool) -> ForkSource[LocalHandle]:
        from pinfold.backends.local.forks import ForkSource

        spec, saved = self._spec_of_fork(share_workspace), self.temporary_snapshot(live)
        return ForkSource(saved, lambda: self.sibling(spec, saved))

    def fork_many(self, count: int, share_workspace: bool, live: bool) -> list[LocalHandle]:
        return self.fork_source(share_workspace, live).start(count)

    def check_rollback(self, snapshot: object) -> None:
        with self._guarded(), scratch.temporary() as holder:
            self._pin_for_rollback(snapshot, holder)

    def _pin_for_rollback(self, snapshot: object, holder: str) -> Record:
        from pinfold.backends.local.snapshots import record_of

        record, old = record_of(snapshot), self._allow(Transition.ROLL_BACK)
        self.history().check_rollback(record)
        pin(record, old.state, holder)
        if is_live(record):
            self.spec = self.spec._replace(any_runtime=False)
            self._resuming(record, holder)
            old.machine.require_checkpoints()
        return record

    def rollback(self, snapshot: object) -> None:
        with self._guarded(), scratch.temporary() as holder:
            record = self._pin_for_rollback(snapshot, holder)
            old, history = self.instance, self.history()
            if old.is_open:
                old.stop("the sandbox was rolled back; if that failed, call rollback() again")
            if self._networking and self._networking.memberships:
                self._networking.memberships.unplug()
            if old.guards and old.layout.source:
                old.guards.abandon(old.layout.source)
            history.restore_workspace(record)
            old.close()
            self.spec = self.spec._replace(image=None)
            self._launch(record, scratch.new())
            self._keep_again()

    def _new_networking(self, authority: bytes | None = None) -> Networking:
        from pinfold.backends.local.network import Networking

        networking = Networking(self.spec, self._intercept, authority, self._extras.environ)
        if self.spec.ask:
            networking.ask_about(self.id, self.name, self.spec.workspace, self._approved)
        return networking

    def _approved(self, rule: Rule) -> None:
        from pinfold.spec.network import appended

        if self.keeps_rule:
            self.keeps_rule(rule)
            return
        with self._guarded():
            self.replace_network_policy(appended(self.network_policy(), rule))

    def _network(self) -> Networking:
        with self._guarded():
            if self._networking is None:
                instance, self._networking = self.instance, self._new_networking()
                self._networking.attach(instance)
                if instance.connection.failure:
                    self._networking.close()
            return self._networking

    def spec_now(self) -> Spec:
        return self._networking.as_now(self.spec) if self._networking else self.spec

    @property
    def gateway(self) -> Gateway | None:
        """Call `keep` after changing it."""
        network = self.spec.network
        return self._networking.gateway if self._networking and network and network.policy else None

    def connect(self, port: int) -> socket:
        return self._network().inbound.connect(port)

    def publish(self, port: int, host_port: int, host: str = "127.0.0.1") -> int:
        return self._network().inbound.publish(port, host_port, host)

    def unpublish(self, host_port: int, host: str = "127.0.0.1") -> None:
        self._network().inbound.unpublish(host_port, host)

    def network_policy(self) -> Policy:
        return self._network().policy

    def patch_network_policy(self, rules: Sequence[Rule], remove: Iterable[str]) -> Policy:
        with self._guarded():
            policy = self._network().opened(self.instance).patch_policy(rules, remove=remove)
            self._keep_again()
        return policy

    def replace_network_policy(self, policy: Policy) -> Policy:
        with self._guarded():
            policy = self._network().opened(self.instance).replace_policy(policy)
            self._keep_again()
        return policy

    def network_gateway(self) -> Gateway:
        return self._network().gateway

    def network_log(self) -> NetworkLog:
        return self._network().log()

    @property
    def is_member(self) -> bool:
        return bool(self.spec_now().join)

    def join(self, join: Join) -> str:
        with self._guarded():
            self.instance.require_running()
            networking = self._network()
            address = networking.join(self.instance, networking.member(self.id, self.leave), join)
            self._keep_again()
        return address

    def leave(self, network: str) -> None:
        with self._guarded():
            if self._networking and not self._closed:
                self._networking.leave(network, self.alive)
                if self.alive:
                    self._keep_again()

    def keep(self, id: str, note: bytes = b"") -> None:
        """Let it outlive this process, for `LocalBackend.open` to find by that id.

        Its settings, secrets and `note` are held in the keeper's memory, and never reach a disk.
        """
        with self._lock:
            self.id, self.note = id, note
            self._keep_again()

    def _keep_again(self) -> None:
        if self.note is not None:
            from pinfold.backends.local.manifest import Hosting

            gateway, extras = self.gateway, self._extras
            authority = (gateway and gateway.saved_authority) or b""
            revision = gateway.vault_revision if gateway else 0
            more = extras.binds, extras.home, self._intercept, authority, revision, self.note
            memberships = self._networking.memberships if self._networking else None
            networks, fds = memberships.save(self.id) if memberships else ({}, [])
            self.instance.keep(self.id, self.spec_now(), Hosting(*more, networks), fds)

    @classmethod
    def taken_over(
        cls, id: str, instance: Instance, hosting: Hosting, bridges: Sequence[int] = ()
    ) -> Self:
        """`bridges` are the descriptors that were kept for `hosting.networks`."""
        extras = Extras(binds=hosting.binds, hosted=True, home=hosting.home)
        self = cls(spec := instance.spec, None, extras, hosting.intercept)
        self.id, self.note, self._instance = id, hosting.note, instance
        if spec.join or (spec.network and spec.network.policy and self.alive):
            try:
                self._networking = self._new_networking(hosting.authority or None)
                if spec.join:
                    memberships = self._networking.member(id, self.leave)
                    memberships.restore(spec.join, hosting.networks, bridges)
                self._networking.gateway.vault_revision = hosting.vault_revision
                self._networking.attach(instance)
            except (PinfoldError, OSError, ValueError) as error:
                reason = f"its network could not be restored: {error}"
                instance.connection.close(StateError(reason, "sandbox_lost"))
        return self


def record_or_none(snapshot: object) -> Record | None:
    if snapshot is None:
        return None
    from pinfold.backends.local.snapshots import record_of

    return record_of(snapshot)
