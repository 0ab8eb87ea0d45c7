"""One sandbox's places on networks. Its handle's lock is held for every call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from pinfold.backends.local import networks
from pinfold.backends.local.networks import Seat
from pinfold.network.bridge import Inside
from pinfold.network.local import Place
from pinfold.spec.errors import InvalidError, StateError
from pinfold.spec.joins import Join, check_count


class Memberships:
    """`evict` has the sandbox leave the network with that id, which is closing."""

    def __init__(self, sandbox: str, evict: Callable[[str], None]) -> None:
        self._sandbox, self._evict = sandbox, evict
        self.seats: dict[str, Seat] = {}

    @property
    def places(self) -> list[Place]:
        return [Place(seat.network, seat.address) for seat in self.seats.values()]

    @property
    def joins(self) -> tuple[Join, ...]:
        return tuple(Join(id, seat.names, str(seat.address)) for id, seat in self.seats.items())

    def reserve(self, join: Join) -> Seat:
        network = networks.find(join.network)
        if network.id in self.seats:
            raise StateError("the sandbox is on that network already", "already_joined")
        check_count(len(self.seats) + 1)
        for other, _ in self.places:
            if other.subnet.overlaps(network.subnet):
                message = f"a sandbox cannot join both {other.subnet} and {network.subnet}"
                raise InvalidError(f"{message}, which overlap", "subnet_overlaps")
        seat = network.reserve(self._sandbox, join, partial(self._evict, network.id))
        taken = {each.device for each in self.seats.values()}
        seat.device = next(f"eth{n}" for n in range(1, len(taken) + 2) if f"eth{n}" not in taken)
        self.seats[network.id] = seat
        return seat

    @property
    def waiting(self) -> list[Seat]:
        return [seat for seat in self.seats.values() if seat.port is None]

    def plug(self, fds: list[int]) -> None:
        """Connect the sandbox to each network that it has reserved a place on."""
        with closing(Inside(fds)) as inside:
            for seat in self.waiting:
                seat.network.plug(seat, inside)

    def unplug(self) -> None:
        """Its run has ended. Its names and addresses wait for the next."""
        for seat in self.seats.values():
            seat.network.unplug(seat, running=False)

    def release(self, network: str, running: bool) -> None:
        if seat := self.seats.get(network):
            seat.network.release(seat, running)
            del self.seats[network]

    def close(self) -> None:
        for network in [*self.seats]:
            self.release(network, running=False)

    def save(self, sandbox: str) -> tuple[dict[str, Any], list[int]]:
        """JSON data and descriptors for `restore`. From now on the sandbox has this id."""
        self._sandbox = sandbox
        saved, fds = {}, []
        for id, seat in self.seats.items():
            seat.sandbox = sandbox
            saved[id] = {"subnet": str(seat.network.subnet), "device": seat.device}
            saved[id] |= {"port": seat.port or ""}
            fds += seat.network.start().fds
        return saved, fds

    def restore(self, joins: Sequence[Join], saved: Mapping[str, Any], fds: Sequence[int]) -> None:
        """Take over from the process that called `save`. No packet is lost."""
        for number, (id, facts) in enumerate(saved.items()):
            networks.create(facts["subnet"], id).start(fds[2 * number : 2 * number + 2])
        with ExitStack() as failing:
            failing.callback(self.close)
            for join in joins:
                seat, facts = self.reserve(join), saved[join.network]
                seat.device, seat.port = facts["device"], facts["port"]
            failing.pop_all()
