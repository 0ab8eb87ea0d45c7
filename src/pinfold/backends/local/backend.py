"""The backend of this machine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, NamedTuple

from pinfold.backends.base import Backend
from pinfold.backends.local.handle import LocalHandle
from pinfold.backends.local.instance import Instance
from pinfold.host import keeper_client, wire
from pinfold.host.state import state_dir
from pinfold.rootfs.plan import Extras
from pinfold.spec.errors import StateError, printable
from pinfold.spec.sandbox import Spec, warn_of_slips

if TYPE_CHECKING:
    from pinfold.backends.local.networks import LocalNetworkHandle


class Kept(NamedTuple):
    id: str
    folder: str  # Its keeper's.


class LocalBackend(Backend):
    """`list` and `open` know the sandboxes that a lasting keeper holds."""

    def __init__(self) -> None:
        self._kept: dict[str, Kept] = {}

    def create(
        self,
        spec: Spec,
        snapshot: object = None,
        *,
        extras: Extras | None = None,
        intercept: bool = False,
    ) -> LocalHandle:
        warn_of_slips(spec)
        return LocalHandle(spec, snapshot, extras or Extras(), intercept)

    def create_network(self, subnet: str | None) -> LocalNetworkHandle:
        from pinfold.backends.local.networks import LocalNetworkHandle

        return LocalNetworkHandle(subnet)

    def open(self, id: str) -> LocalHandle:
        """Take it over from whoever had it. Its state is `stopped` if it has ended meanwhile."""
        if id not in self._kept:
            self.list()
        for holder in _holders():
            if self._kept.get(id) == Kept(id, holder.folder):
                instance, hosting = Instance.take_over(holder, id)
                bridges = _last_held(holder, id, 2 * len(hosting.networks))
                return LocalHandle.taken_over(id, instance, hosting, bridges)
        raise StateError(f"there is no sandbox {printable(id, 100)}", "sandbox_not_found")

    def list(self) -> tuple[Kept, ...]:
        self._kept = {}
        for holder in _holders():
            with suppress(StateError):  # It has just been killed, and its sandboxes with it.
                self._kept |= _kept_by(holder)
        return tuple(self._kept.values())


def _holders() -> Iterator[keeper_client.KeeperClient]:
    """A retired keeper is connected only for its turn, as it cannot end while it is."""
    from pinfold.host import lasting

    yield keeper_client.keeper()
    yield from lasting.retired(state_dir())


def _last_held(holder: keeper_client.KeeperClient, key: str, count: int) -> list[int]:
    if not count:  # A keeper that is too old for this request has no such sandbox.
        return []
    with closing(holder.ask(("held", key, count))) as sock:
        return wire.result(sock)[1]


def _kept_by(holder: keeper_client.KeeperClient) -> dict[str, Kept]:
    with closing(holder.ask(("kept",))) as sock:
        return {id: Kept(id, holder.folder) for id in wire.result(sock)[0]}
