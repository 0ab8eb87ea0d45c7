"""One sandbox's policy and vault, and the only place where its verdicts are given and logged."""

from __future__ import annotations

import asyncio
import errno
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeVar

from pinfold.kernel import netlink
from pinfold.network.answers import Answers
from pinfold.network.local import LocalNetwork
from pinfold.network.loop import in_thread
from pinfold.network.mask import spellings
from pinfold.network.refusal import GatewayError, unreachable
from pinfold.network.settings import GatewayLimits, Proxies, host_certificates
from pinfold.network.synthetic_addresses import SyntheticAddresses
from pinfold.network.verdict import (
    OperatorRanges,
    Verdict,
    is_public,
    judge_address,
    judge_claim,
    judge_name,
)
from pinfold.network.verdict_log import VerdictLog
from pinfold.spec.errors import InvalidError, printable
from pinfold.spec.network import (
    Address,
    NetworkEvent,
    Policy,
    as_address,
    format_endpoint,
    parse_host,
)
from pinfold.spec.secrets import Vault

if TYPE_CHECKING:
    from pinfold.network.approvals import Approvals
    from pinfold.network.authority import Authority

T = TypeVar("T")

LOOKUPS_AT_ONCE = 16
LOOKUP_CACHE_SECONDS = 10
LOOKUP_CACHE_NAMES = 1024
MAX_ADDRESSES = 16
_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EACCES, errno.EINVAL, errno.ENOTSUP)


class Target(NamedTuple):
    host: str
    port: int | None
    via: str


def _is_own(address: Address) -> bool:
    try:
        return netlink.route_type(address.packed) == netlink.RTN_LOCAL
    except OSError as error:
        return error.errno not in _NO_ROUTE


def _getaddrinfo(name: str) -> list[Address] | None:
    try:
        found = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
    except OSError as error:
        return [] if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA) else None
    addresses = dict.fromkeys(as_address(str(entry[4][0])) for entry in found)
    return [address for address in addresses if address is not None][:MAX_ADDRESSES]


class Enforcer:
    operator_ranges: ClassVar[OperatorRanges | None] = None  # For every sandbox of this process.

    def __init__(
        self,
        policy: Policy,
        vault: Vault,
        verdict_log: VerdictLog,
        limits: GatewayLimits,
        environ: Mapping[str, str] | None,
        allow_private: bool,
    ) -> None:
        self.policy, self.vault, self.verdict_log, self.limits = policy, vault, verdict_log, limits
        self.read_host(environ)
        self.authority: Authority | None = None
        self.approvals: Approvals | None = None
        self.held = self.buffered = 0  # Bytes: of bodies that are edited, and of HTTP/2.
        self.local = LocalNetwork()
        self.synthetic, self.answers = SyntheticAddresses(), Answers()
        self.resumed = False  # The sandbox may remember what an earlier gateway answered.
        self._relearning: asyncio.Future[list[None]] | None = None
        self._spelled: tuple[Vault | None, tuple[bytes, ...]] = (None, ())
        self._allow_private = allow_private
        self._lookups = asyncio.Semaphore(LOOKUPS_AT_ONCE)
        self._resolved: dict[str, tuple[float, list[Address]]] = {}

    def read_host(self, environ: Mapping[str, str] | None) -> None:
        """Find the host's proxy and CA bundle. With None it has neither."""
        proxies = Proxies(environ or {})
        self.certificates = b"" if environ is None else host_certificates(environ)
        self.proxies = proxies

    def spellings(self) -> tuple[bytes, ...]:
        """What to mask in a bound server's replies."""
        if self._spelled[0] is not self.vault:
            self._spelled = self.vault, spellings(each.value for each in self.vault.credentials)
        return self._spelled[1]

    def record(
        self,
        target: Target,
        verdict: Verdict,
        address: Address | None = None,
        secrets: tuple[str, ...] = (),
    ) -> bool:
        """Log a verdict. Returns whether to go ahead: nothing passes that the audit missed."""
        event = NetworkEvent(
            time.time(),
            verdict.allowed,
            verdict.reason,
            target.via,
            printable(target.host, 300),
            target.port,
            str(address) if address else None,
            str(verdict.rule) if verdict.rule else None,
            secrets,
        )
        if not self.verdict_log.write_audit(event) and event.allowed:
            event = replace(event, allowed=False, reason="audit_unwritable", secrets=())
        self.verdict_log.keep(event)
        return event.allowed

    def enforce(
        self,
        target: Target,
        verdict: Verdict,
        address: Address | None = None,
        secrets: tuple[str, ...] = (),
    ) -> None:
        if not self.record(target, verdict, address, secrets):
            where = printable(format_endpoint(target.host, target.port), 300)
            message = f"Network target {where} denied by the Pinfold sandbox policy."
            raise GatewayError(403, "network_target_denied", message)

    def may_ask(self, target: Target) -> Approvals | None:
        """Who could yet allow a target that no rule matches. Nobody, for an inner address."""
        address = as_address(target.host)
        if not self.approvals or target.host.endswith(".localhost"):
            return None
        if address and not is_public(address):
            return None
        return self.approvals if self.judge(target, address) == Verdict(False, "default") else None

    async def ask(self, target: Target) -> None:
        if target.port and (approvals := self.may_ask(target)):
            await approvals.wait(target.host, target.port)

    def judge(self, target: Target, address: Address | None, lapsed: bool = False) -> Verdict:
        """With `lapsed`, an approval for once still counts, as it does for an open connection."""
        policy = self.policy
        if self.approvals:
            policy = self.approvals.policy(policy, target.host, lapsed)
        if address is None or target.port is None:
            return judge_name(policy, target.host, target.port)
        own = _is_own(address)
        verdict = judge_address(
            policy,
            target.host,
            target.port,
            address,
            own=own,
            allow_private=self._allow_private,
        )
        if verdict.allowed and self.operator_ranges and self.operator_ranges.bars(address, own):
            return Verdict(False, "private_address")
        return verdict

    def judge_claim(self, target: Target, claimed: str) -> Verdict:
        """Judge a TLS name or `Host`, as the client spelled it."""
        try:
            return judge_claim(self.policy, target.host, target.port or 0, parse_host(claimed))
        except InvalidError:
            return Verdict(False, "name_mismatch")

    async def look_up(self, function: Callable[[], T]) -> T:
        """Make a blocking lookup. Its turn ends with its thread, even if nobody waits for it."""
        await self._lookups.acquire()
        lookup = asyncio.create_task(in_thread(function))
        lookup.add_done_callback(lambda _: self._lookups.release())
        return await asyncio.shield(lookup)

    async def resolve(self, host: str) -> list[Address] | None:
        """Empty if there is no such name. None if the host's resolver does not answer."""
        # A proxy further on would take such a name for its own loopback.
        if literal := as_address("127.0.0.1" if host.endswith(".localhost") else host):
            return [literal]
        expires, known = self._resolved.get(host, (0.0, []))
        if expires > time.monotonic():
            return known
        found = await self.look_up(lambda: _getaddrinfo(host))
        if found is not None:
            if len(self._resolved) >= LOOKUP_CACHE_NAMES:
                self._resolved.clear()
            self._resolved[host] = (time.monotonic() + LOOKUP_CACHE_SECONDS, found)
        return found

    def may_show(self, addresses: list[Address]) -> bool:
        """Whether the sandbox is told a name's real addresses, and not a synthetic one."""
        closed = self.operator_ranges
        return all(is_public(a) and not (closed and closed.bars(a, False)) for a in addresses)

    def allowed_names(self) -> list[str]:
        """Those that a rule spells out."""
        rules = (rule for rule in self.policy.trusted + self.policy.rules if rule.action == "allow")
        names = {rule.host for rule in rules if rule.addresses is None and rule.host[0] != "*"}
        return [name for name in sorted(names) if judge_name(self.policy, name, None).allowed]

    async def names_at(self, address: Address) -> list[str]:
        """The names for which the sandbox was given this address, the latest first."""

        async def relearn(name: str) -> None:
            if (found := await self.resolve(name)) and self.may_show(found):
                self.answers.add(name, found)

        if self.resumed and not self.answers.names(address):
            if self._relearning is None:
                self._relearning = asyncio.gather(*map(relearn, self.allowed_names()))
            await asyncio.wait([self._relearning], timeout=self.limits.connect_seconds)
        return self.answers.names(address)

    async def admit(
        self, target: Target, *, proxied: bool, dialled: Address | None = None
    ) -> list[Address]:
        """The addresses that may be dialled. Empty if only the host's proxy knows the name.

        `dialled` is the real address that the client has chosen for the name.
        """
        if as_address(target.host) is None and not (early := self.judge(target, None)).allowed:
            self.enforce(target, early)
        addresses = await self.resolve(target.host)
        if not addresses:
            self.enforce(target, self.judge(target, None))
            if not proxied:
                raise unreachable("its name has no address")
            return []
        judged = [(self.judge(target, address), address) for address in addresses]
        if dialled is not None and as_address(target.host) is None:
            # The client may have checked that its address is public, so it gets no other kind.
            inner = Verdict(False, "private_address")
            judged = [(v if is_public(a) or not v.allowed else inner, a) for v, a in judged]
            judged.sort(key=lambda pair: pair[1] != dialled)
        allowed = [pair for pair in judged if pair[0].allowed]
        denied = [pair for pair in judged if not pair[0].allowed]
        # A proxy picks the address itself, so for it every one of them has to pass.
        self.enforce(target, *((denied or allowed) if proxied else (allowed or denied))[0])
        return [address for _, address in allowed]
