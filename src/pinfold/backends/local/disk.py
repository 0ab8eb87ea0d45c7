"""The disk limit. An ordinary user cannot have a quota, so the host measures what was written.

Measuring walks the sandbox's files, so it is done only when the file system's free space, which
is cheap to read, says that the limit may have been passed. Neighbours move the free space too, so
only what moves while a sandbox uses the CPU is put down to it.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from pinfold.backends.local.connection import Connection
from pinfold.concurrency.waiting import drive
from pinfold.host.cgroups.group import Cgroup
from pinfold.protocol import ops
from pinfold.spec.errors import PinfoldError, StateError, out_of_descriptors

_INTERVAL = 0.02
_LONGEST_UNMEASURED = 1.0
_HIDDEN = 16 << 20  # How much of a short command's growth others' deletions are taken to hide.


class DiskLimit:
    """Counts the sandbox's own files, and the growth of the host folders that it can write."""

    def __init__(
        self,
        connection: Connection,
        cgroup: Cgroup,
        paths: list[str],
        walk: Callable[[], int],
        limit: int,
        baseline: int | None,
    ) -> None:
        self._connection, self._cgroup, self._walk, self._limit = connection, cgroup, walk, limit
        self._disks = {os.stat(path).st_dev: path for path in paths}
        self._lock = threading.Lock()
        self._free = self._free_now({})
        self.baseline = walk() if baseline is None else baseline
        self._due = time.monotonic() + _LONGEST_UNMEASURED
        self._stale = False  # Whether free space has moved since the last measurement.
        self._moved = 0  # How far it has gone, up and down, while this sandbox ran.
        self._unclaimed = 0  # Its latest step. The kernel adds up CPU time a little late.
        self._cpu: float | None = None
        self._full = False
        self.used = 0
        self.trips: int = 0  # How often it has been found growing past the limit.
        _watch(self)

    def _free_now(self, known: dict[int, int]) -> int:
        """`known` has the free bytes of each disk that has just been asked."""
        for device in self._disks.keys() - known.keys():
            info = os.statvfs(self._disks[device])
            known[device] = info.f_bfree * info.f_frsize
        return sum(known[device] for device in self._disks)

    def room(self) -> int:
        return max(0, self._limit - self.used)

    def _note_free(self, known: dict[int, int]) -> None:
        before, self._free = self._free, self._free_now(known)
        # Others' deletions on the same disk can hide growth, so a rise in free space counts as a
        # fall does, and time alone is a reason too.
        moved = abs(before - self._free)
        self._stale |= moved > 0
        if moved or self._unclaimed:
            was, self._cpu = self._cpu, None
            with suppress(OSError):
                self._cpu = self._cgroup.cpu_seconds()
            if was is None or was != self._cpu:
                self._moved, moved = self._moved + self._unclaimed + moved, 0
            self._unclaimed = moved

    def _may_be_over(self, hidden: int = 0) -> bool:
        return self._moved > 0 and self._moved + hidden >= self.room()

    def _overdue(self) -> bool:
        return self._stale and time.monotonic() > self._due

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (PinfoldError, OSError) as error:
            # Descriptors may be back at the next round, and until then it cannot be over.
            if not (lack := out_of_descriptors(error)) or self._may_be_over():
                why = f"the sandbox was ended, as its disk use cannot be measured: {lack or error}"
                self._connection.close(StateError(why, "sandbox_lost"))

    def patrol(self, known: dict[int, int]) -> None:
        """Never waits: one thread patrols for all, and each measurement has a thread of its own."""
        if self._connection.failure or not self._lock.acquire(blocking=False):
            return
        with ExitStack() as held:
            held.callback(self._lock.release)
            with self._ending_on_failure():
                self._note_free(known)
            if not (self._may_be_over() or (self._moved and self._overdue())):
                if not (self._overdue() and _idle_turn.acquire(blocking=False)):
                    return
                held.callback(_idle_turn.release)
            handed = held.pop_all()

        def measure() -> None:
            with handed, self._ending_on_failure():
                self._measure()

        try:
            threading.Thread(target=measure, name="pinfold-disk-measure", daemon=True).start()
        except RuntimeError:  # There is no thread to be had.
            measure()

    def check(self, after_request: bool = False, now: bool = False) -> None:
        """Measure if it is worth it, and tell execd what was found."""
        if self._connection.failure:
            return
        with self._lock:
            try:
                self._cpu = None  # It has run, though its counter may not show that yet.
                self._note_free({})
                near = after_request and (self._full or self._may_be_over(_HIDDEN))
                if now or near or self._overdue() or self._may_be_over():
                    self._measure()
            except (PinfoldError, OSError):
                if not self._connection.failure:
                    raise

    def _measure(self) -> None:
        started, free = time.monotonic(), self._free_now({})
        before, self.used = self.used, max(0, self._walk() - self.baseline)
        self._free, self._moved, self._unclaimed, self._stale = free, 0, 0, False
        self._due = time.monotonic() + max(_LONGEST_UNMEASURED, 20 * (time.monotonic() - started))
        full = self.used >= self._limit
        grew = full and self.used > before
        self.trips += grew
        if grew or full != self._full:
            told = self._connection.open(ops.DISK({"full": full, "kill": grew}))
            if grew:
                # What was written before the kill took hold is not the next command's doing.
                drive(told.bell.until(lambda: told.ended, 1))
                self.used = max(0, self._walk() - self.baseline)
        self._full = full


_limits: weakref.WeakSet[DiskLimit] = weakref.WeakSet()
_watching = threading.Lock()
_idle_turn = threading.Lock()  # Sandboxes that have not run are measured one at a time.
_watcher: threading.Thread | None = None


def _watch(limit: DiskLimit) -> None:
    global _watcher
    with _watching:
        _limits.add(limit)
        if _watcher is None or not _watcher.is_alive():
            _watcher = threading.Thread(target=_patrol, name="pinfold-disk", daemon=True)
            _watcher.start()


def _patrol() -> None:
    global _watcher
    while True:
        time.sleep(_INTERVAL)
        with _watching:
            if not (limits := list(_limits)):
                _watcher = None
                return
        known: dict[int, int] = {}
        limits.sort(key=lambda limit: -limit._due)  # The idle turn goes to who has waited longest.
        while limits:
            limits.pop().patrol(known)


def _forget() -> None:
    global _watching, _idle_turn
    _limits.clear()
    _watching, _idle_turn = threading.Lock(), threading.Lock()


os.register_at_fork(after_in_child=_forget)
