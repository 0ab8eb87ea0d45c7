"""What the sandbox reaches without the gateway, and so without meeting the policy.

A client that obeys proxy variables brings such traffic to the proxy all the same, unless
`no_proxy` spells its target. The proxy then dials from inside the sandbox's own namespace, where
it can reach nothing that the client could not.
"""

from __future__ import annotations

import asyncio
import random
import socket
from collections.abc import Callable, Sequence
from ipaddress import IPv4Network, ip_address, ip_network
from typing import NamedTuple, Protocol

from pinfold.network import netns
from pinfold.network.loop import in_thread
from pinfold.network.streams import Tcp
from pinfold.protocol import OWN_ADDRESS, link
from pinfold.spec.errors import PinfoldError
from pinfold.spec.network import Address, as_address

_OWN = ("127.0.0.0/8", "::1", "0.0.0.0", "::", *netns.OWN_ADDRESSES.values())
_OWN_RANGES = [*map(ip_network, _OWN)]
_IPV4, _IPV6 = ip_address("127.0.0.1"), ip_address("::1")

MakeSockets = Callable[[int], list[socket.socket]]


class Joined(Protocol):
    """A network between sandboxes."""

    subnet: IPv4Network

    def addresses(self, name: str) -> list[Address]: ...
    def names(self, address: Address) -> Sequence[str]: ...


class Place(NamedTuple):
    network: Joined
    address: Address  # The sandbox's own there.


class LocalNetwork:
    """`joined` may be replaced at any time. The rest runs on the shared loop."""

    def __init__(self) -> None:
        self.hostname = "pinfold"
        self.joined: Sequence[Place] = ()
        self.linked = False  # See netns.py.
        self._make: MakeSockets | None = None
        self._spare: dict[int, list[socket.socket]] = {}
        self._refilling = asyncio.Lock()

    def addresses(self, host: str) -> list[Address]:
        """Where a name or an address leads. Empty if that is not local."""
        if address := as_address(host):
            is_own = any(address in each for each in _OWN_RANGES)
            return [address] if is_own or self.network_of(address) else []
        if host.endswith(".localhost"):
            return [_IPV4]
        if host == self.hostname:  # A server that binds it can then be reached by the members.
            if self.linked and self.joined:
                return [ip_address(OWN_ADDRESS)]
            return [place.address for place in self.joined] or [_IPV4]
        for network, _ in self.joined:
            if found := network.addresses(host):
                return random.sample(found, len(found))  # Members of one name share the load.
        return [_IPV6] if host in ("ip6-localhost", "ip6-loopback") else []

    def network_of(self, address: Address) -> Joined | None:
        return next((each for each, _ in self.joined if address in each.subnet), None)

    def attach(self, make: MakeSockets | None) -> None:
        """`make` blocks, and gives some sockets of a family from the sandbox's namespace."""
        self._make = make
        while self._spare:
            for sock in self._spare.popitem()[1]:
                sock.close()

    async def _socket(self, family: int) -> socket.socket:
        async with self._refilling:
            if not self._spare.get(family):
                if (make := self._make) is None:
                    raise ConnectionAbortedError
                try:
                    self._spare[family] = await in_thread(lambda: make(family))
                except PinfoldError:  # The sandbox has ended.
                    raise ConnectionAbortedError from None
            return self._spare[family].pop()

    async def dial(self, addresses: list[Address], port: int) -> Tcp:
        for address in addresses:
            family = socket.AF_INET if address.version == 4 else socket.AF_INET6
            stream = Tcp(await self._socket(int(family)))
            try:
                await self._connect(stream, str(address), port)
                return stream
            except BaseException as error:
                stream.close()
                if not isinstance(error, OSError):
                    raise
        raise ConnectionRefusedError

    async def _connect(self, stream: Tcp, address: str, port: int) -> None:
        if not self.linked:
            return await stream.connect(address, port)
        await stream.connect(OWN_ADDRESS, link.RELAY_PORT)
        await stream.send(link.request(address, port))
        if await asyncio.get_running_loop().sock_recv(stream.sock, 1) != link.CONNECTED:
            raise ConnectionRefusedError
        return None
