"""Synthetic addresses, for allowed names whose real ones are not public, or are not known.

Such a name resolves, inside the sandbox, to an address of its own from a reserved range. A real one
could be the sandbox's own, and would tell it about the host's network. The real address is found
and checked when it is dialled, so it cannot be swapped in between.
"""

from __future__ import annotations

import zlib
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from pinfold.spec.network import Address

MAX_NAMES = 16384
_IPV4 = IPv4Network("198.19.0.0/16")
_IPV6 = IPv6Network("fd70:696e:666f:1::/112")


class SyntheticAddresses:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._names: dict[int, str] = {}

    def addresses(self, name: str) -> tuple[IPv4Address, IPv6Address]:
        number = self._numbers.pop(name, None)
        if number is None:
            if len(self._numbers) >= MAX_NAMES:
                del self._names[self._numbers.pop(next(iter(self._numbers)))]
            # From the name, so that what a client cached stays right after a server's restart.
            number = zlib.crc32(name.encode()) % 65536
            while number in self._names or number % 256 in (0, 255):
                number = (number + 1) % 65536
        self._numbers[name], self._names[number] = number, name
        return _IPV4[number], _IPV6[number]

    def host(self, address: Address) -> str:
        """The name that an address stands for, or else the address."""
        if address in _IPV4 or address in _IPV6:
            return self._names.get(int(address) % 65536) or str(address)
        return str(address)
