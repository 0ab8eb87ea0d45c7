"""Calling off work that runs on a thread of its own, at the points where that is safe."""

from __future__ import annotations

import _thread

from pinfold.spec.errors import StateError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Cancellation:
    """It makes one step of the work fail. Whatever cleans up after that step runs as usual."""

    def __init__(self) -> None:
        self._lock = _thread.allocate_lock()
        self._pending = False
        self._stop: Callable[[], object] | None = None

    def cancel(self) -> None:
        with self._lock:
            self._pending = self._stop is None
            if self._stop:
                self._stop()

    def _swap(self, stop: Callable[[], object] | None) -> Callable[[], object] | None:
        with self._lock:
            before, self._stop = self._stop, stop
        return before


class _Thread(_thread._local):
    cancellation: Cancellation | None = None


this_thread = _Thread()


def check() -> None:
    """Raise if this thread's work has been called off."""
    if (current := this_thread.cancellation) and current._pending:
        current._pending = False
        raise StateError("the call was interrupted", "cancelled")


class Cancellable:
    """A block that waits. If the work is called off, another thread calls `stop` to fail it."""

    def __init__(self, stop: Callable[[], object]) -> None:
        self._stop = stop

    def __enter__(self) -> None:
        if current := this_thread.cancellation:
            self._outer = current._swap(self._stop)
            try:
                check()
            except StateError:
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        if current := this_thread.cancellation:
            current._swap(self._outer)
