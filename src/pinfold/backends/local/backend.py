"""The backend of this machine."""

from __future__ import annotations

from contextlib import closing, suppress
from typing import NamedTuple

from pinfold.backends.local.handle import LocalHandle
from pinfold.backends.local.instance import Instance
from pinfold.host import keeper_client, wire
from pinfold.host.state import state_dir
from pinfold.rootfs.plan import Extras
from pinfold.spec.errors import StateError, printable
from pinfold.spec.sandbox import Spec


class Kept(NamedTuple):
    id: str
    holder: keeper_client.KeeperClient


class LocalBackend:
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
        return LocalHandle(spec, snapshot, extras or Extras(), intercept)

    def open(self, id: str) -> LocalHandle:
        """Take it over from whoever had it. Its state is `stopped` if it has ended meanwhile."""
        if id not in self._kept and id not in (kept.id for kept in self.list()):
            raise StateError(f"there is no sandbox {printable(id, 100)}", "sandbox_not_found")
        return LocalHandle.taken_over(id, *Instance.take_over(self._kept[id].holder, id))

    def list(self) -> tuple[Kept, ...]:
        from pinfold.host import lasting

        self._kept = _kept_by(keeper_client.keeper())
        for holder in lasting.retired(state_dir()):
            with suppress(StateError):  # It has just been killed, and its sandboxes with it.
                self._kept |= _kept_by(holder)
        return tuple(self._kept.values())


def _kept_by(holder: keeper_client.KeeperClient) -> dict[str, Kept]:
    with closing(holder.ask(("kept",))) as sock:
        return {id: Kept(id, holder) for id in wire.result(sock)[0]}
