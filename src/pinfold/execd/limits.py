"""Naming the limit that a command ran into. The kernel and the host enforce them; this does not."""

from __future__ import annotations

import os
import select

from pinfold.kernel import process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.execd.jobs import Job
    from pinfold.execd.loop import Loop

_SIGXFSZ = 25
_KEYS = {"out_of_memory": b"oom_kill", "too_many_processes": b"max"}


class LimitMonitor:
    """`counters` has, for each cause, a read-only descriptor of the cgroup file that counts it."""

    def __init__(
        self, loop: Loop, jobs: dict[int, Job], counters: dict[str, int], largest_file: int | None
    ) -> None:
        self._loop, self._jobs, self._counters = loop, jobs, counters
        self._refused = 0
        self.limit_files(largest_file)
        if "too_many_processes" in counters:
            loop.watch(counters["too_many_processes"], select.EPOLLPRI, self._fork_refused)

    def limit_files(self, largest: int | None) -> None:
        self.largest_file = largest
        if largest:
            self.largest_file = min(largest, process.getrlimit(process.RLIMIT_FSIZE)[1])
            process.setrlimit(process.RLIMIT_FSIZE, self.largest_file, self.largest_file)

    def _count(self, cause: str) -> int:
        try:
            words = os.pread(self._counters[cause], 512, 0).split()
            return int(words[words.index(_KEYS[cause]) + 1])
        except (OSError, ValueError):
            return 0

    def counts(self) -> dict[str, int]:
        return {cause: self._count(cause) for cause in self._counters}

    def _fork_refused(self, _: int) -> None:
        # A shell would go on retrying, and keep the sandbox full for as long as it liked.
        refused, self._refused = self._refused, self._count("too_many_processes")
        if self._refused > refused:
            from pinfold.execd.proctable import end_largest

            end_largest(self._jobs)
            self._refused = self._count("too_many_processes")

    def cause(self, before: dict[str, int], code: int) -> str | None:
        """Why a command failed, if a limit was hit while it ran."""
        if self.largest_file and code == 128 + _SIGXFSZ:
            return "disk_full"
        return next((cause for cause, count in before.items() if self._count(cause) > count), None)
