"""Many sandboxes of the same settings and files, as a pool needs."""

from __future__ import annotations

import os
import threading
from contextlib import ExitStack, suppress
from typing import Any

from pinfold.backends.local import origin
from pinfold.backends.local.handle import LocalHandle
from pinfold.backends.local.snapshots import Unstored, record_of
from pinfold.host.state import state_dir
from pinfold.keeper import scratch
from pinfold.spec.errors import InvalidError, PinfoldError, StateError


class Template:
    """`model` never starts. Its image's or snapshot's name is looked up once, and that is kept."""

    def __init__(self, model: LocalHandle) -> None:
        self._model, spec = model, model.spec
        if spec.workspace is not None and not spec.review:
            raise InvalidError(
                "a pool's sandboxes would all write to that one workspace. Take a snapshot of a "
                "sandbox that has it, and give the pool that."
            )
        self._spec = spec._replace(  # The program may change its directory afterwards.
            workspace=spec.workspace and os.path.abspath(spec.workspace),
            home=spec.home and os.path.abspath(spec.home),
        )
        self._found: dict[str, Any] | None = None
        self._held: ExitStack | None = ExitStack()
        self._lock = threading.Lock()
        self._warm: Unstored | None = None
        self._tried = False

    def create(self) -> LocalHandle:
        root: Any = {"image": None, "snapshot": self._warm} if self._warm else self.root()
        return self._model.sibling(self._spec._replace(image=root["image"]), root["snapshot"])

    def is_copy(self, handle: object) -> bool:
        """Whether it started from what `copy_from` saved."""
        return self._warm is not None and getattr(handle, "origin", None) is self._warm

    def copy_from(self, handle: Any) -> None:
        """Where the runtime can, those that follow are live copies of this one."""
        with self._lock, suppress(PinfoldError):
            if self._held and not self._tried and handle.can_be_live:
                self._tried, saved = True, handle.temporary_snapshot(live=True)
                self._held.callback(saved.delete)
                self._warm = saved

    def root(self) -> dict[str, Any]:
        """`image` and `snapshot`, as a sandbox takes them."""
        if self._found is None:
            with self._lock, ExitStack() as held:
                if self._held is None:
                    raise StateError("the pool is closed", "pool_closed")
                self._found = self._found or self._look_up(held)
                self._held.push(held.pop_all())
        return self._found

    def _look_up(self, held: ExitStack) -> dict[str, Any]:
        image, snapshot, state = self._spec.image, self._model.origin, state_dir()
        if snapshot is not None:
            snapshot = Unstored(record := record_of(snapshot))
            origin.pin(record, state, held.enter_context(scratch.temporary()))
            if record["image"]:
                held.enter_context(origin.image_store(state).acquire(record["image"]))
        elif image:
            image = held.enter_context(origin.image_store(state).acquire(image)).image.id
        return {"image": image, "snapshot": snapshot}

    def close(self) -> None:
        with self._lock:
            held, self._held, self._warm = self._held, None, None
        if held:
            held.close()
