"""The networks that a sandbox shares with others, and what it is called on each."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from pinfold.spec.checks import check_text, shown
from pinfold.spec.errors import InvalidError
from pinfold.spec.network import as_address, parse_host

MAX_NETWORKS = 32
MAX_NAMES = 64
MAX_MEMBERS = 1000  # A bridge has 1023 ports, and those of ended sandboxes linger for a moment.

NOT_STARTED = "the network has not started; await it, or use `async with`"

_ID = re.compile(r"[0-9a-f]{20}")
# What a sandbox's addresses already mean: itself, its gateway's own, link-local and multicast.
_RESERVED = ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "198.18.0.0/15", "224.0.0.0/3")


class Join(NamedTuple):
    network: str  # Its id.
    names: tuple[str, ...] = ()
    address: str | None = None  # None takes any that is free.

    @property
    def entries(self) -> list[str]:
        """As `parse_join` reads them."""
        return [*self.names, *filter(None, [self.address])]


class Member(NamedTuple):
    """A sandbox on a network.

    Attributes:
        sandbox: The sandbox's id.
        address: Its IPv4 address on the network.
        names: The names by which the other members find it.
    """

    sandbox: str
    address: str
    names: tuple[str, ...]


def parse_subnet(value: object) -> str | None:
    if value is None:
        return None
    text = check_text("subnet", value)
    try:
        subnet = IPv4Network(text.strip())
    except ValueError:
        message = f"subnet must be an IPv4 range such as 172.20.0.0/24, not {shown(text)}"
        raise InvalidError(message, "subnet_invalid") from None
    if not 8 <= subnet.prefixlen <= 29:
        raise InvalidError(f"the subnet {subnet} must be from /8 to /29", "subnet_invalid")
    for reserved in _RESERVED:
        if subnet.overlaps(IPv4Network(reserved)):
            message = f"the subnet {subnet} overlaps {reserved}, which is reserved"
            raise InvalidError(message, "subnet_invalid")
    return str(subnet)


def network_id(network: object) -> str:
    """That of a `Network`, or the id itself."""
    id = getattr(network, "_network_id", network)
    if id == "" and id is not network:
        raise InvalidError(NOT_STARTED, "network_not_started")
    if not isinstance(id, str) or not _ID.fullmatch(id):
        raise InvalidError(f"{shown(network)} is not a network to join, nor the id of one")
    return id


def parse_join(network: object, entries: object) -> Join:
    """`entries` are names, and at most one address, which is then the sandbox's."""
    if isinstance(entries, str):
        entries = [entries]
    if isinstance(entries, bytes | Mapping) or not isinstance(entries, Iterable):
        raise InvalidError(f"join takes a name or a list of names, not {shown(entries)}")
    names: dict[str, None] = {}
    addresses = set()
    for entry in entries:
        address = as_address(text := check_text("a name to join under", entry))
        if isinstance(address, IPv4Address):
            addresses.add(str(address))
        elif address:
            raise InvalidError(f"cannot join at {address}: a network has only IPv4 addresses")
        elif as_address(name := parse_host(text)) or name.endswith((".localhost", ".arpa")):
            raise InvalidError(f"cannot join as {shown(text)}: that name is reserved")
        else:
            names[name] = None
        if len(names) > MAX_NAMES:
            raise InvalidError(f"a sandbox can join a network under at most {MAX_NAMES} names")
        if len(addresses) > 1:
            raise InvalidError("a sandbox can join a network at only one address")
    return Join(network_id(network), tuple(names), min(addresses, default=None))


def parse_joins(value: object) -> tuple[Join, ...]:
    if not isinstance(value, Mapping):
        raise InvalidError(f'join maps networks to names, as in {{net: "db"}}, not {shown(value)}')
    check_count(len(value))
    joins = tuple(parse_join(*pair) for pair in value.items())
    if len({join.network for join in joins}) < len(joins):
        raise InvalidError("join gives one network twice")
    return joins


def check_count(networks: int) -> None:
    if networks > MAX_NETWORKS:
        raise InvalidError(f"a sandbox can join at most {MAX_NETWORKS} networks")
