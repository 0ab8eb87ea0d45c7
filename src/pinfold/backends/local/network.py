"""A sandbox's ways out, in, and to other sandboxes. One that has none never imports this."""

from __future__ import annotations

import _thread
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from pinfold.backends.local.instance import Instance, warn
from pinfold.concurrency.waiting import drive
from pinfold.network import netns
from pinfold.network.inbound import Inbound
from pinfold.protocol import ops
from pinfold.rootfs.plan import Extras, Trust
from pinfold.spec.errors import PinfoldError, StateError
from pinfold.spec.network import Network, NetworkLog, Policy, Rule
from pinfold.spec.sandbox import Spec

if TYPE_CHECKING:
    from pinfold.backends.local.memberships import Memberships
    from pinfold.network.gateway import Gateway, Relay
    from pinfold.spec.joins import Join

T = TypeVar("T")

_PATIENCE = 5


def lacked_network(spec: Spec, instance: Instance) -> bool:
    """Whether a sandbox that has no network, and still runs, has tried to use one."""
    if spec.network and spec.network.mode != "deny":
        return False
    try:
        return bool(instance.machine.enter(netns.was_wanted)[0])
    except (PinfoldError, OSError):
        return False  # It has ended. This is only for a hint.


def _relay_of(instance: Instance) -> Relay:
    held = weakref.ref(instance)

    def relay(routes: list[tuple[str, int, int]]) -> None:
        if (instance := held()) and not instance.connection.failure:
            told = instance.connection.open(ops.ROUTE({"routes": routes}))
            # One that is paused or stuck gets it later, and what is forbidden is closed already.
            if not instance.paused and drive(told.bell.until(lambda: told.ended, _PATIENCE)):
                drive(told.result())

    return relay


def _weakly(method: Callable[[T], None], *ended: type[Exception]) -> Callable[[T], None]:
    """Neither a network nor a gateway keeps a sandbox from ending. `ended` says that it has."""
    held = weakref.WeakMethod(method)

    def call(argument: T) -> None:
        if found := held():
            with suppress(*ended):
                found(argument)

    return call


class Networking:
    """Outlives a rollback, so the policy, the log, published ports and memberships do too."""

    def __init__(
        self,
        spec: Spec,
        intercept: bool = False,
        authority: bytes | None = None,
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        self._environ = environ
        self._on_host = spec.network is not None and spec.network.mode == "host"
        self._gateway: Gateway | None = None
        self._names_only = (
            False  # The gateway is there for the names of members, and allows nothing.
        )
        self._process = os.getpid()
        self.memberships: Memberships | None = None
        self.inbound = Inbound(None)
        policy = spec.network.policy if spec.network else None
        if policy is not None or spec.vault:
            from pinfold.network import gateway

            if spec.vault and spec.vault.bindings and not intercept:  # A server changes them apart.
                gateway.require_allowed(policy, spec.vault)
            if policy is not None:
                self._gateway = gateway.Gateway(
                    policy,
                    spec.vault,
                    intercept=intercept,
                    saved_authority=authority,
                    allow_private=spec.allow_private,
                    audit=spec.audit,
                    environ=environ,
                )

    def __del__(self) -> None:
        if hasattr(self, "inbound"):
            memberships, self.memberships = self.memberships, None
            self.close()
            if memberships and memberships.seats and self._process == os.getpid():
                # This thread may be in the middle of a request to the same bridge.
                with suppress(RuntimeError):  # The program is ending, and its networks with it.
                    _thread.start_new_thread(memberships.close, ())

    @property
    def gateway(self) -> Gateway:
        if self._gateway is None:
            raise StateError(
                "a sandbox on the host's network has no gateway, and so no policy and no log",
                "no_gateway",
            )
        return self._gateway

    @property
    def policy(self) -> Policy:
        return self.gateway.policy if self._gateway or self._on_host else Policy()

    @property
    def authority(self) -> bytes:
        return (self._gateway and self._gateway.saved_authority) or b""

    def adopt_authority(self, saved: bytes) -> None:
        if self._gateway and saved:
            self._gateway.adopt_authority(saved)

    def log(self) -> NetworkLog:
        return self.gateway.log() if self._gateway or self._on_host else NetworkLog()

    def opened(self, instance: Instance) -> Gateway:
        """A sandbox with no network gets its gateway when its policy is first changed."""
        if self._gateway is None and not self._on_host:
            from pinfold.network.gateway import Gateway

            instance.require_running()
            self._gateway = Gateway(Policy(), environ=self._environ)
            self.attach(instance)
        elif self._names_only:
            self.gateway.read_host(self._environ)
            if not self.gateway.attached:  # Its one attempt to join failed.
                self.attach(instance)
            self._names_only = False
        return self.gateway

    def ask_about(
        self, sandbox: str, name: str | None, workspace: str | None, allow: Callable[[Rule], None]
    ) -> None:
        """Put to `pinfold approve` what no rule matches. `allow` is a method of the handle."""
        from pinfold.host.state import state_dir
        from pinfold.network.approvals import Approvals

        place = f" in {os.path.abspath(workspace)}" if workspace else ""
        label = f"sandbox {name or sandbox[:8]}{place}"
        self.gateway.ask_with(Approvals(state_dir(), sandbox, label, _weakly(allow)))

    def member(self, sandbox: str, leave: Callable[[str], None]) -> Memberships:
        """`leave` is a method of the handle. Call `attach` or `join` afterwards."""
        from pinfold.backends.local.memberships import Memberships
        from pinfold.network.gateway import Gateway

        if self._on_host:
            raise StateError("a sandbox on the host's network cannot join another", "no_gateway")
        if self._gateway is None:
            self._gateway, self._names_only = Gateway(Policy(), environ=None), True
        self.memberships = self.memberships or Memberships(sandbox, _weakly(leave, StateError))
        return self.memberships

    def join(self, instance: Instance, memberships: Memberships, join: Join) -> str:
        """Join a network while the sandbox runs. Gives its address there."""
        seat = memberships.reserve(join)
        try:
            if self.gateway.attached:
                self.gateway.share(memberships.places, True, memberships.plug)
            else:
                self.attach(instance)
        except BaseException:
            with suppress(PinfoldError, OSError):
                self.leave(join.network, running=True)
            raise
        return str(seat.address)

    def leave(self, network: str, running: bool) -> None:
        if self.memberships and network in self.memberships.seats:
            self.memberships.release(network, running)
            self.gateway.share(self.memberships.places, running)

    def add_to(self, extras: Extras) -> Extras:
        if self._gateway is None:
            return extras._replace(host_network=self._on_host)
        from pinfold.network.environment import CA_VARIABLES
        from pinfold.network.gateway import CA_BUNDLE, RESOLVER

        extras = extras._replace(joined=bool(self.memberships and self.memberships.seats))
        if self._names_only:
            return extras._replace(files=RESOLVER)
        files, ca, trust = self._gateway.files, self._gateway.authority, None
        if bundle := files.pop(CA_BUNDLE, None):
            own = (ca.certificate, ca.subject_hash) if ca else (b"", "")
            trust = Trust(CA_BUNDLE, bundle, CA_VARIABLES, *own)
        return extras._replace(env=self._gateway.env_beside, files=files, trust=trust)

    def attach(self, instance: Instance) -> None:
        self.inbound.attach(None if self._on_host else instance.machine.enter)
        if self._gateway:
            joined = self.memberships
            self._gateway.share(joined.places if joined else (), running=False)
            plug = joined.plug if joined and joined.waiting else None
            self._gateway.attach(instance.machine.enter, plug, _relay_of(instance))
            if problem := self._gateway.redirect_problem:
                warn([f"only clients that obey proxy variables can get out: {problem}"])

    def as_now(self, spec: Spec) -> Spec:
        """`spec` with the policy, the vault and the memberships that are in force."""
        if self.memberships:
            spec = spec._replace(join=self.memberships.joins)
        if self._gateway is None or self._names_only:
            return spec
        return spec._replace(network=Network.parse(self._gateway.policy), vault=self._gateway.vault)

    def close(self) -> None:
        self.inbound.close()
        if self.memberships and self._process == os.getpid():
            self.memberships.close()
        if self._gateway:
            self._gateway.close()
