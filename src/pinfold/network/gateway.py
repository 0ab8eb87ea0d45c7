"""A sandbox's gateway, as the rest of Pinfold sees it: synchronous, and safe from any thread."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

from pinfold.network import loop, netns
from pinfold.network.enforcer import Enforcer, Target
from pinfold.network.environment import CA_VARIABLES, git_variables, proxy_variables
from pinfold.network.listeners import Endpoint, Listeners
from pinfold.network.settings import GatewayLimits
from pinfold.network.verdict import judge_address, judge_name
from pinfold.network.verdict_log import VerdictLog
from pinfold.spec.errors import InvalidError, StateError
from pinfold.spec.network import (
    SCHEME_PORTS,
    NetworkLog,
    Policy,
    Rule,
    as_address,
    format_endpoint,
    patched,
)
from pinfold.spec.secrets import Vault

if TYPE_CHECKING:
    from pinfold.network.approvals import Approvals
    from pinfold.network.authority import Authority
    from pinfold.network.local import Place
    from pinfold.network.netns import Enter

CA_BUNDLE = "/run/pinfold/ca-bundle.pem"
RESOLVER = {"/etc/resolv.conf": b"nameserver 127.0.0.1\n"}
MAX_MIRRORS = 128
_SOCKETS_AT_ONCE = 16  # Entering the namespace costs a fork.

Plug = Callable[[list[int]], None]
Relay = Callable[[list[tuple[str, int, int]]], None]


def _mirrored(policy: Policy) -> set[Endpoint]:
    """The host's loopback services that answer at the same address inside."""
    found = set()
    for rule in policy.trusted + policy.rules:
        address = as_address(rule.host) if rule.port and rule.addresses else None
        if not (address and address.is_loopback and rule.port):
            continue
        if judge_address(policy, rule.host, rule.port, address).allowed:
            found.add((rule.host, rule.port))
    if len(found) > MAX_MIRRORS:
        message = f"at most {MAX_MIRRORS} loopback ports can be allowed"
        raise InvalidError(message, "network_policy_invalid")
    return found


def _subnets(places: Sequence[Place]) -> list[str]:
    return [f"{place.address}/{place.network.subnet.prefixlen}" for place in places]


def require_allowed(policy: Policy | None, vault: Vault) -> None:
    """Refuse a binding that could never apply. A secret does not open the way to its host."""
    for binding in vault.bindings:
        ports = binding.ports or [SCHEME_PORTS[scheme] for scheme in binding.schemes]
        for host in binding.hosts:
            address = as_address(host)
            if policy is None or not any(
                judge_address(policy, host, port, address, allow_private=True).allowed
                if address
                else judge_name(policy, host, port).allowed
                for port in ports
            ):
                flag = "--allow-subdomains" if host[0] == "*" else "--allow"
                raise InvalidError(
                    f"a secret is bound to {host}, which the sandbox cannot reach through its "
                    f"gateway; add {flag} {format_endpoint(host.removeprefix('*.'), ports[0])}",
                    "secret_host_not_allowed",
                )


class Gateway:
    """Make it, launch the sandbox with its `env` and `files`, then `attach` it.

    The sandbox trusts a CA of its own if the vault has a binding or `intercept` is set, and only
    then can bindings be added later. `saved_authority` carries that CA to a later process.
    `environ` is where the host's own proxy and CA bundle are read from; None puts that off until
    `read_host`. `audit` is appended to.
    """

    def __init__(
        self,
        policy: Policy,
        vault: Vault | None = None,
        *,
        intercept: bool = False,
        saved_authority: bytes | None = None,
        allow_private: bool = False,
        audit: str | os.PathLike[str] | None = None,
        limits: GatewayLimits | None = None,
        environ: Mapping[str, str] | None = os.environ,
    ) -> None:
        vault, limits = vault or Vault(), limits or GatewayLimits()
        _mirrored(policy)
        self.redirect_problem = ""
        """After `attach`: why only clients of the proxy get out, or empty if all do."""
        self.on_policy: Callable[[], object] | None = None
        """Called after each change of the policy."""
        self._lock = threading.RLock()
        self._owner: int | None = os.getpid()
        self._sandbox: Enter | None = None
        self._host_environ = environ or {}
        self._held_families: list[int] = []
        self._relay: Relay | None = None
        self._routes: dict[Endpoint, int] = {}
        self.vault_revision = 1 if vault != Vault() else 0
        """0 until there has been a vault, then one more with each change."""
        verdict_log = VerdictLog(limits, audit)
        try:
            self._enforcer = Enforcer(policy, vault, verdict_log, limits, environ, allow_private)
            if intercept or saved_authority or vault.bindings:
                from pinfold.network.authority import Authority  # cryptography is slow to import.

                self._enforcer.authority = Authority(saved_authority)
        except BaseException:
            verdict_log.close()
            raise
        self._listeners = Listeners(self._enforcer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read_host(self, environ: Mapping[str, str]) -> None:
        self._enforcer.read_host(environ)
        self._host_environ = environ

    @property
    def env(self) -> dict[str, str]:
        return self.env_beside({})

    def env_beside(self, given: Mapping[str, str]) -> dict[str, str]:
        """Variables for every command in the sandbox, to be set over those that are `given`."""
        env = proxy_variables(given, self._host_environ) | git_variables(given, self.vault)
        if CA_BUNDLE in self.files:
            env |= {name: CA_BUNDLE for name in CA_VARIABLES if name not in given}
        return env | dict(self.vault.variables)  # A placeholder wins over its secret.

    @property
    def authority(self) -> Authority | None:
        return self._enforcer.authority

    @property
    def files(self) -> dict[str, bytes]:
        """Files that the sandbox must find, readable by every user, by absolute path."""
        files = dict(RESOLVER)
        authority = self._enforcer.authority
        bundle = (authority.certificate if authority else b"") + self._enforcer.certificates
        return files | {CA_BUNDLE: bundle} if bundle else files

    def adopt_authority(self, saved: bytes) -> None:
        """Take the CA that the sandbox's processes already trust, if it is to have one."""
        if authority := self._enforcer.authority:
            self._enforcer.authority = type(authority)(saved)

    @property
    def saved_authority(self) -> bytes | None:
        """The CA with its private key, which is as secret as the vault."""
        return self._enforcer.authority.save() if self._enforcer.authority else None

    @contextmanager
    def _open(self) -> Iterator[None]:
        # Before the lock too: in a forked child, it may be held by a thread that is not there.
        if self._owner == os.getpid():
            with self._lock:
                if self._owner is not None:
                    yield
                    return
        raise StateError("the sandbox's gateway is closed, or belongs to another process")

    def attach(self, enter: Enter, plug: Plug | None = None, relay: Relay | None = None) -> None:
        """Serve a sandbox's network namespace, in place of any earlier one.

        `enter(function, *args)` calls a function of `netns` in a new single-threaded process,
        with the sandbox's pidfd first, and returns its data and descriptors. `plug` takes over
        the descriptors with which the sandbox is connected to its networks. If the sandbox is
        linked, `relay` is given each loopback address and port, with the port that it leads to.
        """
        with self._open():
            self._detach()
            facts, fds = enter(netns.prepare, _subnets(self._enforcer.local.joined), bool(plug))
            named = zip(facts["roles"], fds, strict=False)
            roles = [(role, socket.socket(fileno=fd)) for role, fd in named]
            try:
                if plug:
                    plug(fds[len(roles) :])
            except BaseException:
                for _, sock in roles:
                    sock.close()
                raise

            def make(family: int) -> list[socket.socket]:
                fds = enter(netns.sockets, family, _SOCKETS_AT_ONCE)[1]
                return [socket.socket(fileno=fd) for fd in fds]

            loop.run(self._listeners.open(roles, facts["ipv6"], facts["resumed"], make))
            self._held_families, self._enforcer.local.linked = facts["held"], facts["linked"]
            self._relay, self._routes = relay if facts["linked"] else None, {}
            self._sandbox, self.redirect_problem = enter, facts["problem"]
            try:
                self.replace_policy(self.policy)
            except BaseException:
                self._detach()
                raise

    @property
    def has_connections(self) -> bool:
        return self._listeners.has_connections

    @property
    def attached(self) -> bool:
        return self._sandbox is not None

    def _detach(self) -> None:
        if self._sandbox is not None:
            self._sandbox = None
            loop.run_to_close(self._listeners.close())

    def share(self, places: Sequence[Place], running: bool, plug: Plug | None = None) -> None:
        """Answer for these networks' names, and let traffic to their members pass unjudged."""
        with self._open():
            if running and self._sandbox:
                held = self._held_families
                _, fds = self._sandbox(netns.exempt, _subnets(places), held, bool(plug))
                if plug:
                    plug(fds)
            self._enforcer.local.joined = places

    @property
    def policy(self) -> Policy:
        return self._enforcer.policy

    def replace_policy(self, policy: Policy) -> Policy:
        """On return, connections that it forbids are closed. On an error, nothing has changed."""
        with self._open():
            wanted = _mirrored(policy)
            fresh = {}
            if self._sandbox and wanted != self._listeners.mirrors.keys():
                missing = sorted(wanted - self._listeners.mirrors.keys())
                _, fds = self._sandbox(netns.listen, missing, sorted(wanted), self._held_families)
                fresh = {at: socket.socket(fileno=fd) for at, fd in zip(missing, fds, strict=True)}
            if self._sandbox and self._relay:
                self._reroute(self._relay, wanted, fresh)
            loop.run(self._listeners.set_policy(policy, wanted, fresh))
        if self.on_policy:
            self.on_policy()
        return policy

    def _reroute(
        self, relay: Relay, wanted: set[Endpoint], fresh: dict[Endpoint, socket.socket]
    ) -> None:
        routes = {
            at: fresh[at].getsockname()[1] if at in fresh else self._routes[at] for at in wanted
        }
        routes["127.0.0.1", netns.PROXY_PORT] = netns.PROXY_PORT
        try:
            if routes != self._routes:
                relay([(*at, port) for at, port in routes.items()])
        except BaseException:
            for sock in fresh.values():
                sock.close()
            raise
        self._routes = routes

    def patch_policy(self, rules: Iterable[Rule] = (), *, remove: Iterable[str] = ()) -> Policy:
        """Drop the rules whose targets are in `remove`, then put `rules` first."""
        with self._open():
            return self.replace_policy(patched(self.policy, rules, remove))

    def ask_with(self, approvals: Approvals) -> None:
        """Put to a person what no rule matches. `approvals` is closed with this."""
        self._enforcer.approvals = approvals

    @property
    def vault(self) -> Vault:
        return self._enforcer.vault

    def replace_vault(
        self, vault: Vault | Callable[[Vault], Vault], *, expected_revision: int | None = None
    ) -> int:
        """Set the vault, or apply a function to it, from the next request on."""
        with self._open():
            if expected_revision not in (None, self.vault_revision):
                raise StateError(
                    f"the vault is at revision {self.vault_revision}, not {expected_revision}",
                    "vault_revision_conflict",
                )
            vault = vault if isinstance(vault, Vault) else vault(self.vault)
            if self._enforcer.authority is None and any(
                "https" in binding.schemes for binding in vault.bindings
            ):
                raise StateError(
                    "this sandbox was started with no secrets, so it trusts no CA of ours",
                    "vault_not_prepared",
                )
            loop.run(self._listeners.set_vault(vault))
            self.vault_revision += 1
            return self.vault_revision

    def would_allow(self, host: str, port: int | None, address: str | None) -> bool:
        """By the policy as it is now. `address` is where the name led, if that is known."""
        dialled = as_address(address or host)
        return self._enforcer.judge(Target(host, port, ""), dialled).allowed

    @property
    def verdict_log(self) -> VerdictLog:
        return self._enforcer.verdict_log

    def log(self) -> NetworkLog:
        """The verdicts so far. It can be read after `close`."""
        return self._enforcer.verdict_log.read()

    def close(self) -> None:
        if self._owner == os.getpid():
            with self._lock:
                self._owner = None
                self._detach()
                if approvals := self._enforcer.approvals:
                    self._enforcer.approvals = None
                    loop.run_to_close(approvals.close())
                self._enforcer.verdict_log.close()
