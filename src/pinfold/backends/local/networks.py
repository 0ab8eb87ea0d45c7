"""This process's networks between sandboxes: their subnets, their members and their names.

A spec names a network by its id, and `find` gives the network. Everything here may block, and is
safe from any thread.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface, IPv4Network

from pinfold.host import keeper_client
from pinfold.network.bridge import Bridge, Inside
from pinfold.spec.errors import InvalidError, StateError, printable
from pinfold.spec.joins import MAX_MEMBERS, NOT_STARTED, Join, Member
from pinfold.spec.network import Address

# Private, as programs expect of their peers, and clear of what Docker and Kubernetes default to.
_POOL, _PREFIX = IPv4Network("10.208.0.0/12"), 22

_lock = threading.Lock()
_networks: dict[str, SharedNetwork] = {}
_subnets: Counter[IPv4Network] = Counter()


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _networks.clear()
    _subnets.clear()


os.register_at_fork(after_in_child=_forget)


@dataclass(eq=False)
class Seat:
    """One sandbox's place on one network. It lasts through a rollback, and its port does not."""

    network: SharedNetwork
    sandbox: str
    names: tuple[str, ...]
    address: IPv4Address
    evict: Callable[[], None]  # Has the sandbox leave.
    device: str = ""
    port: str | None = None


class SharedNetwork:
    """Its bridge is made by `start`, or else for its first member."""

    def __init__(self, id: str, subnet: IPv4Network) -> None:
        self.id, self.subnet = id, subnet
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._closed = False
        self._bridge: Bridge | None = None
        self._seats: dict[Address, Seat] = {}
        self._named: dict[str, tuple[Seat, ...]] = {}  # Gateways read these two without the lock.
        self._last = 1  # Under Docker the first address is the router's, and files rely on that.

    def _require_open(self) -> None:
        if self._closed:
            raise _missing(self.id)

    def start(self, fds: Sequence[int] = ()) -> Bridge:
        """`fds` are those of the bridge that an earlier process made, and are taken over."""
        with self._lock:
            if self._bridge or self._closed:
                for fd in fds:
                    os.close(fd)
            self._require_open()
            if self._bridge is None:
                self._bridge = Bridge(fds) if fds else Bridge.make(keeper_client.enter)
            return self._bridge

    def members(self) -> list[Member]:
        seats = [*self._seats.values()]
        return [Member(seat.sandbox, str(seat.address), seat.names) for seat in seats]

    def addresses(self, name: str) -> list[Address]:
        return [seat.address for seat in self._named.get(name, ()) if seat.port]

    def names(self, address: Address) -> Sequence[str]:
        return seat.names if (seat := self._seats.get(address)) else ()

    def reserve(self, sandbox: str, join: Join, evict: Callable[[], None]) -> Seat:
        with self._lock:
            self._require_open()
            if len(self._seats) >= (most := min(MAX_MEMBERS, self.subnet.num_addresses - 3)):
                raise StateError(f"the network is full, with {most} members", "network_full")
            address = self._checked(IPv4Address(join.address)) if join.address else self._free()
            seat = self._seats[address] = Seat(self, sandbox, (), address, evict)
            self._call(seat, join.names)
            return seat

    def _call(self, seat: Seat, names: tuple[str, ...]) -> None:
        for name in {*seat.names} - {*names}:
            self._named[name] = tuple(s for s in self._named[name] if s is not seat)
            if not self._named[name]:
                del self._named[name]
        for name in {*names} - {*seat.names}:
            self._named[name] = (*self._named.get(name, ()), seat)
        seat.names = names

    def rename(self, sandbox: str, names: tuple[str, ...]) -> None:
        with self._lock:
            for seat in self._seats.values():
                if seat.sandbox == sandbox:
                    self._call(seat, names)

    def _checked(self, address: IPv4Address) -> IPv4Address:
        if not self.subnet[0] < address < self.subnet[-1]:
            raise InvalidError(f"{address} is not an address for a member of {self.subnet}")
        if address in self._seats:
            raise StateError(f"another member has the address {address}", "address_in_use")
        return address

    def _free(self) -> IPv4Address:
        """They are taken in turn, so a client that cached one does not reach a newcomer."""
        while True:
            self._last = 2 + (self._last - 1) % (self.subnet.num_addresses - 3)
            if self.subnet[self._last] not in self._seats:
                return self.subnet[self._last]

    def plug(self, seat: Seat, inside: Inside) -> None:
        address = IPv4Interface((seat.address, self.subnet.prefixlen))
        seat.port = self.start().connect(inside, seat.device, address)

    def unplug(self, seat: Seat, running: bool) -> None:
        if self._bridge and seat.port:
            self._bridge.disconnect(seat.port, remove=running)
        seat.port = None

    def release(self, seat: Seat, running: bool) -> None:
        self.unplug(seat, running)
        with self._lock:
            if self._seats.get(seat.address) is seat:
                del self._seats[seat.address]
                self._call(seat, ())

    def close(self) -> None:
        """Its members leave it, and run on."""
        if self._process != os.getpid():
            return
        with self._lock:
            self._closed, seats = True, [*self._seats.values()]
        with _lock:
            if _networks.get(self.id) is self:
                del _networks[self.id]
                _subnets[self.subnet] -= 1
                if not _subnets[self.subnet]:
                    del _subnets[self.subnet]
        for seat in seats:
            seat.evict()
        if self._bridge:
            self._bridge.close()


def _missing(id: str) -> StateError:
    message = f"there is no network {printable(id, 100)} here; it may have been closed"
    return StateError(message, "network_not_found")


def choose_subnet(taken: Counter[IPv4Network]) -> IPv4Network:
    """One that the fewest others have. Two networks clash only for a sandbox that joins both."""
    odd = [each for each in taken if each.prefixlen != _PREFIX and each.overlaps(_POOL)]
    best, fewest = _POOL, None
    for subnet in _POOL.subnets(new_prefix=_PREFIX):
        users = taken[subnet] + sum(map(subnet.overlaps, odd))
        if not users:
            return subnet
        if fewest is None or users < fewest:
            best, fewest = subnet, users
    return best


def create(subnet: str | None = None, id: str | None = None) -> SharedNetwork:
    """A new network, from a checked subnet. With the `id` of one that is here, that one."""
    with _lock:
        id = id or os.urandom(10).hex()
        if id not in _networks:
            chosen = IPv4Network(subnet) if subnet else choose_subnet(_subnets)
            _networks[id] = SharedNetwork(id, chosen)
            _subnets[chosen] += 1
        return _networks[id]


def ids() -> set[str]:
    return {*_networks}


def find(id: str) -> SharedNetwork:
    if (found := _networks.get(id)) is None:
        raise _missing(id)
    return found


class LocalNetworkHandle:
    """A network as the client has it."""

    def __init__(self, subnet: str | None) -> None:
        self.id = self.subnet = ""
        self._asked = subnet
        self._lock = threading.Lock()
        self._closed = False

    def start(self) -> None:
        with self._lock:
            if self._closed:
                raise StateError("the network is closed", "network_not_found")
            if not self.id:
                network = create(self._asked)
                try:
                    network.start()
                except BaseException:
                    network.close()
                    raise
                self.id, self.subnet = network.id, str(network.subnet)

    def members(self) -> list[Member]:
        if not (self.id or self._closed):
            raise InvalidError(NOT_STARTED, "network_not_started")
        return find(self.id).members()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if network := _networks.get(self.id):
            network.close()
