"""Keeping a running sandbox's `hide` paths covered, or else stopping it."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Protocol

from pinfold.rootfs.hiding import Watch, cover
from pinfold.spec.errors import PinfoldError, printable
from pinfold.spec.runtimes import can

if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold.rootfs.plan import Layout
    from pinfold.runtimes.base import Machine
    from pinfold.spec.sandbox import Spec


class _Instance(Protocol):
    machine: Machine
    on_uncovered: Callable[[], object] | None

    def stop(self, reason: str, /) -> None: ...


class Hidden:
    """It does not keep `instance` alive."""

    def __init__(self, spec: Spec, layout: Layout, instance: _Instance) -> None:
        self._machine, self._instance = instance.machine, weakref.ref(instance)
        self._can_mount = not can(spec.runtime, "own_kernel")
        self._hidden, self._blanks = layout.guarded["hidden"], layout.guarded["blanks"]
        self._notices: dict[str, str] = {}
        seen = {path: identity for path, (identity, _) in self._hidden.items()}
        self._watch = Watch(layout.source or "/", seen, self._replaced)

    def _replaced(self, path: str) -> None:
        what = f"{printable(path)}, which is hidden, was made or replaced while the sandbox ran"
        try:
            if self._can_mount:
                if self._machine.enter(cover, self._blanks, self._hidden[path][1])[0]:
                    self._notices[path] = f"{what}. It was in reach until it was covered again."
                    if (instance := self._instance()) and instance.on_uncovered:
                        instance.on_uncovered()
                return
        except (PinfoldError, OSError):
            pass
        try:
            if instance := self._instance():
                instance.stop(f"{what}, and could not be covered, so the sandbox was stopped")
        except PinfoldError:
            pass  # It has ended.

    def close(self) -> list[str]:
        self._watch.close()
        notices, self._notices = self._notices, {}
        return [*notices.values()]
