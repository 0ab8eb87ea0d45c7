"""Destination to verdict. No I/O.

A destination is judged twice: `judge_name` before any lookup, and `judge_address` for each
address about to be dialled. The second never allows a name that the first denies.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Address, ip_network

from pinfold.spec.network import Address, AddressRange, Policy, Rule, as_address, name_matches


def _ranges(text: str) -> tuple[AddressRange, ...]:
    return tuple(ip_network(word) for word in text.split())


_UNUSABLE = _ranges("0.0.0.0/8 224.0.0.0/4 255.255.255.255/32 ::/128 ff00::/8")
# Loopback, link-local, and the metadata services that some clouds keep outside link-local.
_LOCAL = _ranges(
    "127.0.0.0/8 169.254.0.0/16 ::1/128 fe80::/10 "
    "100.100.100.200/32 168.63.129.16/32 192.0.0.192/32 fd00:ec2::/32 fd20:ce::254/128"
)
# The documentation ranges 203.0.113.0/24 and 2001:db8::/32 stand for public addresses.
_PRIVATE = _ranges(
    "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 192.168.0.0/16 "
    "198.18.0.0/15 198.51.100.0/24 240.0.0.0/4 fc00::/7 fec0::/10 64:ff9b:1::/48 2001::/32"
)
_ENDS_IN_IPV4 = _ranges("64:ff9b::/96 ::/96 ::ffff:0:0/96 ::ffff:0:0:0/96")


@dataclass(frozen=True)
class Verdict:
    allowed: bool
    reason: str
    rule: Rule | None = None


def _within(address: Address, ranges: tuple[AddressRange, ...]) -> bool:
    return any(address in each for each in ranges)


def _aliases(address: Address) -> tuple[Address, ...]:
    """The address, and the IPv4 address that a translator would turn it into."""
    if isinstance(address, IPv4Address) or int(address) <= 1:
        return (address,)
    if _within(address, _ENDS_IN_IPV4):
        return address, IPv4Address(address.packed[12:])
    return (address, address.sixtofour) if address.sixtofour else (address,)


@lru_cache(1024)
def _scope(aliases: tuple[Address, ...], own: bool) -> str:
    for scope, ranges in (("unusable", _UNUSABLE), ("local", _LOCAL), ("private", _PRIVATE)):
        if (own and scope == "local") or any(_within(alias, ranges) for alias in aliases):
            return scope
    return "public"


def is_public(address: Address) -> bool:
    return _scope(_aliases(address), False) == "public"


def _opens(rule: Rule, scope: str) -> bool:
    """Whether an allow rule is specific enough for an address of this scope."""
    if scope == "public":
        return True
    if rule.addresses is None:
        return scope == "private" and not rule.host.startswith("*")
    if scope == "local":
        return rule.addresses.num_addresses == 1
    # 0.0.0.0/0 means the internet. A range opens private space only if it lies inside it.
    first, last = rule.addresses[0], rule.addresses[-1]
    return first == last or any(first in each and last in each for each in _PRIVATE)


def judge_name(policy: Policy, name: str, port: int | None) -> Verdict:
    """Judge a name alone. With no port, as for a DNS query: is it allowed on any port?"""
    closed: set[int | None] = set()
    for rule in policy.trusted + policy.rules:
        if rule.addresses is not None or not name_matches(rule.host, name):
            continue
        if rule.port in (None, port):
            return Verdict(rule.action == "allow", "rule", rule)
        if port is None:
            if rule.action == "allow" and rule.port not in closed:
                return Verdict(True, "rule", rule)
            closed.add(rule.port)
    return Verdict(policy.default == "allow", "default")


def judge_address(
    policy: Policy,
    host: str,
    port: int,
    address: Address,
    *,
    own: bool = False,
    allow_private: bool = False,
) -> Verdict:
    """Judge dialling `address` for `host`, which is a name or that address.

    `own` says that the address is one of this machine's.
    """
    named = as_address(host) is None
    if named and not (by_name := judge_name(policy, host, port)).allowed:
        return by_name
    aliases = _aliases(address)
    scope = _scope(aliases, own)
    if scope == "unusable":
        return Verdict(False, "unusable_address")
    if scope == "private" and allow_private:
        scope = "public"
    too_wide = False
    for rule in policy.trusted + policy.rules:
        if rule.port not in (None, port):
            continue
        if rule.addresses is None:
            matches = named and name_matches(rule.host, host)
        else:
            # A denial reaches through a translator. A permission is for the address as written.
            seen = aliases if rule.action == "deny" else aliases[:1]
            matches = any(alias in rule.addresses for alias in seen)
        if matches and (rule.action == "deny" or _opens(rule, scope)):
            return Verdict(rule.action == "allow", "rule", rule)
        too_wide |= matches
    if scope != "public" and (too_wide or policy.default == "allow"):
        return Verdict(False, f"{scope}_address")
    return Verdict(policy.default == "allow", "default")


@dataclass(frozen=True)
class OperatorRanges:
    """A server's operator's say, which no policy overrides, not even by naming a host.

    Of the addresses that are not public, or are `closed`, only those in `opened` can be reached.
    """

    opened: tuple[AddressRange, ...] = ()
    closed: tuple[AddressRange, ...] = ()

    def bars(self, address: Address, own: bool) -> bool:
        aliases = _aliases(address)
        inner = _scope(aliases, own) != "public" or any(_within(a, self.closed) for a in aliases)
        return inner and not _within(address, self.opened)


def judge_claim(policy: Policy, host: str, port: int, claimed: str) -> Verdict:
    """Judge the TLS name or `Host` that a client sends on an allowed connection to `host`."""
    if claimed == host:
        return Verdict(True, "same_name")
    if as_address(host) is None:
        return Verdict(False, "name_mismatch")
    # Whoever may reach an address may call it anything, except a name that a rule denies.
    by_name = judge_name(policy, claimed, port)
    return by_name if by_name.rule else Verdict(True, "default")
