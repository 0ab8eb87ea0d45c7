"""How a container, a sandbox's own engine and the like take part in a named sandbox's runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from pinfold.backends.local.handle import LocalHandle
    from pinfold.rootfs.plan import Extras
    from pinfold.spec.sandbox import Spec

R = TypeVar("R")  # Always `Resident`, whose module imports this one.


class Extension(Generic[R]):
    """Code that runs in the daemon during each run of a sandbox.

    A sandbox's `extensions` map "module:Class" to JSON data. An error from `prepare` or `started`
    fails the start. A rollback calls `started` again.

    Attributes:
        ports: The port, host port and host address of each that `started` has published.
    """

    def __init__(self, resident: R, data: Any) -> None:
        self.resident, self.data = resident, data
        self.ports: list[tuple[int, int, str]] = []

    def prepare(self, spec: Spec, extras: Extras) -> tuple[Spec, Extras]:
        return spec, extras

    def for_files(self, spec: Spec, extras: Extras) -> tuple[Spec, Extras]:
        """In place of `prepare` and `started`, when a stopped sandbox is borrowed."""
        return spec, extras

    def started(self, handle: LocalHandle) -> None: ...

    def output(self, stream: int, data: bytes) -> None:
        """The entrypoint has written this, which is in the log now. It waits for the return."""

    def paused(self, is_paused: bool) -> None: ...

    def stopping(self) -> None:
        """The sandbox's processes are about to be killed."""

    def stopped(self) -> None:
        """The status has how it ended by now, if it ran."""
