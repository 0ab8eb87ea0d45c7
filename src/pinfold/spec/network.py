"""Where a sandbox may connect, and the record of where it tried.

A host has one spelling here: a name is lower-case ASCII with no final dot, an address is in its
shortest form, and `localhost` is 127.0.0.1. Whatever compares hosts relies on that.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

from pinfold.spec.errors import InvalidError, printable

Action = Literal["allow", "deny"]
Mode = Literal["deny", "allowlist", "open", "host"]
Address = ipaddress.IPv4Address | ipaddress.IPv6Address
AddressRange = ipaddress.IPv4Network | ipaddress.IPv6Network

MODES: tuple[Mode, ...] = ("deny", "allowlist", "open", "host")
MAX_RULES = 4096
SCHEME_PORTS = {"http": 80, "https": 443}

_LONGEST_ADDRESS = len("0000:0000:0000:0000:0000:ffff:255.255.255.255")
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
# The C library reads 2130706433, 0x7f.1 and 127.1 as addresses, so none may pass for a name.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_RANGE_AND_PORT = re.compile(r"([0-9.]+/[0-9]+|\[[0-9a-fA-F:.]+/[0-9]+\]):([0-9]+)")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)(.*)", re.DOTALL)


def _invalid(text: str, why: str) -> InvalidError:
    # What precedes an @ may be a password.
    shown = printable(text.rpartition("@")[2], 300)
    return InvalidError(f"'{shown}' {why}", "network_target_invalid")


def as_address(host: str) -> Address | None:
    """The address that `host` spells, with an IPv4-mapped one unwrapped. None for a name."""
    might_be = len(host) <= _LONGEST_ADDRESS and (":" in host or host[-1:].isdigit())
    return _parse_address(host) if might_be and "%" not in host else None


@lru_cache(1024)
def _parse_address(host: str) -> Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def parse_host(text: str) -> str:
    """The one spelling of a name or an address."""
    if (address := as_address(text)) is not None:
        return str(address)
    if not text.isascii():
        raise _invalid(text, "is not ASCII; give an international name in its xn-- form")
    name = text.lower().removesuffix(".")
    if len(name) > 253 or not _NAME.fullmatch(name):
        raise _invalid(text, "is not a host name or an address")
    if _NUMBER.fullmatch(name.rpartition(".")[2]):
        raise _invalid(text, "is not a usual address; write four decimal numbers")
    return "127.0.0.1" if name == "localhost" else name


def parse_endpoint(text: str) -> tuple[str, int | None]:
    """Split `HOST`, `HOST:PORT` or `[IPV6]:PORT`."""
    if bracketed := re.fullmatch(r"\[([^\]]*:[^\]]*)\](?::(.*))?", text):
        host, port = bracketed.groups()
    elif text.count(":") == 1:
        host, port = text.split(":")
    else:
        host, port = text, None
    if port is not None and not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise _invalid(text, "needs a port from 1 to 65535")
    return parse_host(host), None if port is None else int(port)


def format_endpoint(host: str, port: int | None) -> str:
    if port is None:
        return host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_url(text: str) -> tuple[str, str, str] | None:
    """A URL's scheme in lower case, its authority, and the rest. None if it is no URL."""
    match = _URL.fullmatch(text)
    return (match[1].lower(), match[2], match[3]) if match else None


def _parse_range(text: str) -> AddressRange:
    try:
        network = ipaddress.ip_network(text.replace("%", "?"))
    except ValueError:
        raise _invalid(text, "is not a range such as 10.1.0.0/16, with its host bits 0") from None
    if mapped := getattr(network.network_address, "ipv4_mapped", None):
        return ipaddress.IPv4Network((mapped, network.prefixlen - 96))
    return network


@dataclass(frozen=True)
class Rule:
    """One rule of a network policy.

    Args:
        action: "allow" or "deny".
        target: A host name, `*.name`, an IP address or a CIDR range, each with an optional
            `:port`. A rule with a port applies only to that port.

    Raises:
        InvalidError: The action or the target is wrong.
    """

    action: Action
    target: str
    host: str = field(init=False, repr=False, compare=False)
    port: int | None = field(init=False, repr=False, compare=False)
    addresses: AddressRange | None = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.action not in ("allow", "deny"):
            raise InvalidError("a rule's action is 'allow' or 'deny'", "network_policy_invalid")
        text = self.target.strip()
        addresses, port = None, None
        if "/" in text:
            if found := _RANGE_AND_PORT.fullmatch(text):
                text, port = found[1].strip("[]"), parse_endpoint(f"host:{found[2]}")[1]
            addresses = _parse_range(text)
            host = str(addresses.network_address if addresses.num_addresses == 1 else addresses)
        elif "*" in text.removeprefix("*."):
            raise _invalid(text, "may have a wildcard only at the front, as in *.example.com")
        else:
            host, port = parse_endpoint(text.removeprefix("*."))
            if (address := as_address(host)) is not None:
                addresses = ipaddress.ip_network(address)
            if text.startswith("*."):
                if addresses is not None:
                    raise _invalid(text, "puts a wildcard before an address; use a CIDR")
                host = "*." + host
        derived = {"host": host, "port": port, "addresses": addresses}
        for name, value in {**derived, "target": format_endpoint(host, port)}.items():
            object.__setattr__(self, name, value)

    def __str__(self) -> str:
        return f"{self.action} {self.target}"


def name_matches(pattern: str, name: str) -> bool:
    """`*.example.com` covers any depth below example.com, but not example.com itself."""
    return name.endswith(pattern[1:]) if pattern[0] == "*" else name == pattern


@dataclass(frozen=True)
class Policy:
    """Where a sandbox may connect. The first rule that matches wins.

    Args:
        rules: The rules, in order.
        default: The action for a connection that no rule matches.
        trusted: Rules that come before all others, and that a patch does not change.

    Raises:
        InvalidError: A value is wrong, or there are over 4096 rules.
    """

    rules: tuple[Rule, ...] = ()
    default: Action = "deny"
    trusted: tuple[Rule, ...] = ()

    if TYPE_CHECKING:  # It takes lists, and keeps tuples.

        def __init__(
            self, rules: Iterable[Rule] = (), default: Action = "deny", trusted: Iterable[Rule] = ()
        ) -> None: ...

    def __post_init__(self) -> None:
        object.__setattr__(self, "rules", tuple(self.rules))
        object.__setattr__(self, "trusted", tuple(self.trusted))
        if self.default not in ("allow", "deny"):
            raise InvalidError("a policy's default is 'allow' or 'deny'", "network_policy_invalid")
        if not all(isinstance(rule, Rule) for rule in self.rules + self.trusted):
            raise InvalidError("a policy's rules are Rule values", "network_policy_invalid")
        if max(len(self.rules), len(self.trusted)) > MAX_RULES:
            raise InvalidError(f"a policy has at most {MAX_RULES} rules", "network_policy_invalid")


def checked_rules(rules: object) -> tuple[Rule, ...]:
    return Policy(rules if isinstance(rules, Iterable) else [None]).rules  # type: ignore[list-item]


def checked_targets(targets: Iterable[str]) -> set[str]:
    return {Rule("deny", target).target for target in _entries("remove", targets)}


def patched(policy: Policy, rules: Iterable[Rule] = (), remove: Iterable[str] = ()) -> Policy:
    """Put `rules` first, in place of any with the same target or with one in `remove`.

    Among `rules`, the first for a target wins.
    """
    gone = checked_targets(remove)
    merged: dict[str, Rule] = {}
    for rule in (
        *checked_rules(rules),
        *(rule for rule in policy.rules if rule.target not in gone),
    ):
        merged.setdefault(rule.target, rule)
    return replace(policy, rules=tuple(merged.values()))


def appended(policy: Policy, rule: Rule) -> Policy:
    """With `rule` last, so that every denial still holds."""
    return replace(policy, rules=(*policy.rules, rule))


def _entries(name: str, values: Iterable[str]) -> list[str]:
    entries: list[Any] = list(values) if isinstance(values, Iterable) else [None]
    if isinstance(values, str) or not all(isinstance(entry, str) for entry in entries):
        raise InvalidError(f"{name} is a list of strings", "network_policy_invalid")
    return [entry.strip() for entry in entries]


def _origin(entry: str) -> str:
    if not (url := split_url(entry)):
        return entry
    if "@" in url[1] or url[2] not in ("", "/"):
        raise _invalid(url[1], "is allowed or denied as a whole; drop the URL's user and path")
    return url[1]


def _allow_rule(entry: str) -> Rule:
    if "*" in entry:
        raise _invalid(entry, "is not an exact hostname; use --allow-subdomains DOMAIN")
    rule = Rule("allow", _origin(entry))
    if rule.port is None and rule.addresses is not None and rule.addresses.is_loopback:
        raise _invalid(entry, "needs the port of one service on the host, as in 127.0.0.1:5432")
    return rule


_VALID = "an allowed host, host:port or URL (--allow), or an HTTP(S) trusted URL"


def _trusted_rule(entry: str) -> Rule:
    url = split_url(entry)
    if not url or url[0] not in SCHEME_PORTS:
        raise _invalid(entry.partition("?")[0], f"is no network target; give {_VALID}")
    host, port = parse_endpoint(url[1].rpartition("@")[2])
    return Rule("allow", format_endpoint(host, port or SCHEME_PORTS[url[0]]))


@dataclass(frozen=True)
class Network:
    """A sandbox's network. It has a gateway exactly when `policy` is not None."""

    mode: Mode = "deny"
    policy: Policy | None = None

    @classmethod
    def parse(
        cls,
        network: str | Policy | None = None,
        *,
        allow: Iterable[str] = (),
        allow_subdomains: Iterable[str] = (),
        deny: Iterable[str] = (),
        trusted_urls: Iterable[str] = (),
    ) -> Network:
        """Read the options of that name. Denials come first, then `allow`, then a given policy."""
        denied = [Rule("deny", _origin(entry)) for entry in _entries("deny", deny)]
        allowed = [_allow_rule(entry) for entry in _entries("allow", allow)]
        for domain in _entries("allow_subdomains", allow_subdomains):
            allowed.append(Rule("allow", "*." + domain.removeprefix("*.")))
        trusted = tuple(_trusted_rule(url) for url in _entries("trusted_urls", trusted_urls))
        rules = (*denied, *allowed)
        if isinstance(network, Policy):
            policy = Policy(rules + network.rules, network.default, trusted + network.trusted)
            return cls("open" if policy.default == "allow" else "allowlist", policy)
        if network is None:
            network = "allowlist" if allowed or trusted else "deny"
        if network == "open":
            return cls("open", Policy(rules, "allow", trusted))
        if network == "allowlist":
            if not allowed and not trusted:
                raise InvalidError(f"an allowlist needs {_VALID}", "network_policy_invalid")
            return cls("allowlist", Policy(rules, "deny", trusted))
        if network not in MODES:
            raise InvalidError(
                'network must be "deny" or "allowlist" or "open" or "host", '
                f"not '{printable(str(network), 100)}'",
                "network_mode_invalid",
            )
        if rules or trusted:
            raise InvalidError(
                f"network '{network}' takes no allow or deny rules and no trusted URLs; "
                "use --allow for an allowlist, or --network open",
                "network_policy_invalid",
            )
        return cls("host" if network == "host" else "deny")


@dataclass(frozen=True)
class NetworkEvent:
    """One verdict. `host` is text from the sandbox, already made printable."""

    time: float
    allowed: bool
    reason: str
    via: str
    host: str
    port: int | None = None
    address: str | None = None
    rule: str | None = None
    secrets: tuple[str, ...] = ()


class NetworkLog(list[NetworkEvent]):
    """Verdicts, oldest first. `dropped` counts those that no longer fitted."""

    dropped = 0
