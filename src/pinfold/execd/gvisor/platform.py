"""gVisor as execd's kernel.

To the host, all the sandbox's processes are one program, which its cgroup could only end whole.
So execd ends the command that passes a limit first. The cgroup's limits lie somewhat further out,
and hold whatever execd does.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os
import time

from pinfold.execd import proctable
from pinfold.execd.gvisor.line_discipline import GvisorPty
from pinfold.execd.jobs import Job, Marks
from pinfold.execd.limits import LimitMonitor
from pinfold.execd.platform import Platform
from pinfold.kernel import process, walk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.execd.loop import Loop
    from pinfold.protocol import ops

_RLIMIT_RSS, _RLIMIT_NPROC = 5, 6
_FASTEST_GROWTH = 4 << 30  # Bytes a second.
_SHORTEST_WAIT, _LONGEST_WAIT = 0.01, 0.25


class GvisorPlatform(Platform):
    openat = staticmethod(walk.open_walking)
    shows_attributes = False

    def __init__(self, loop: Loop, setup: ops.Setup, fds: list[int], _: int | None) -> None:
        super().__init__(loop, setup, fds, None)
        self.marks = _RssMarks(None, _RLIMIT_RSS)
        self.limits = self._watched = _Watched(loop, self.jobs, setup)
        if setup["options"]["linked"]:
            from pinfold.execd.relay import Relay

            self.relay = Relay(loop)
        self._edits_lines: bool = setup["options"]["edits_lines"]
        # Commands can open what is in /proc/1/fd here, and the log is a file of the host's.
        for fd in (1, 2):
            os.dup2(0, fd)
        # Unlike Linux, it may deliver a signal to PID 1 that has no handler.
        for number in (_signal.SIGHUP, _signal.SIGINT, _signal.SIGQUIT, _signal.SIGTERM):
            _signal.signal(number, lambda *_: None)

    def renew(self, setup: ops.Setup) -> None:
        super().renew(setup)
        self._watched.set(setup)
        self._watched.counts()
        if self.relay:
            self.relay.route({})

    def chmod(self, fd: int, mode: int) -> None:
        super().chmod(fd, mode)
        if (os.fstat(fd).st_mode ^ mode) & 0o6777:  # It may hide that the host refused.
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    def pty(self, request: ops.TerminalSettings) -> GvisorPty:
        return GvisorPty(request, self._edits_lines)


create = GvisorPlatform


class _RssMarks(Marks):
    """gVisor lets no process set RLIMIT_LOCKS, and has no /proc/PID/limits."""

    def of(self, pid: int, stat: list[bytes]) -> int:
        return int(stat[22])


def _anonymous_bytes() -> int:
    with open("/proc/meminfo", "rb", buffering=0) as file:
        return int(file.read(4096).partition(b"AnonPages:")[2].split()[0]) * 1024


class _Watched(LimitMonitor):
    """Looks at the sandbox's use for as long as any process runs."""

    def __init__(self, loop: Loop, jobs: dict[int, Job], setup: ops.Setup) -> None:
        super().__init__(loop, jobs, {}, setup["largest_file"])
        self._passed = {"out_of_memory": 0, "too_many_processes": 0}
        self._watching = False
        self.set(setup)

    def set(self, setup: ops.Setup) -> None:
        self._memory: int | None = setup["options"]["memory"]
        self._pids: int = setup["options"]["pids"]
        # One more than the limit, since a refused fork leaves nothing to see.
        process.setrlimit(_RLIMIT_NPROC, self._pids + 1, self._pids + 1)

    def _count(self, cause: str) -> int:
        return self._passed[cause]

    def counts(self) -> dict[str, int]:
        if not self._watching:  # A command is starting.
            self._watching = True
            self._loop.later(_LONGEST_WAIT, self._look_at_tasks)
        if self._memory:
            self._loop.later(_SHORTEST_WAIT, self._look_at_memory)
        return dict(self._passed)

    def cause(self, before: dict[str, int], code: int) -> str | None:
        crowded = sum(task.threads for task in proctable.all_tasks()) >= self._pids
        return super().cause(before, code) or ("too_many_processes" if crowded else None)

    def _look_at_tasks(self) -> None:
        started = time.monotonic()
        tasks = proctable.all_tasks()
        wait = max(_LONGEST_WAIT, 100 * (time.monotonic() - started))
        if sum(task.threads for task in tasks) > self._pids:
            self._passed["too_many_processes"] += 1
            proctable.end_largest(self._jobs)
        self._watching = len(tasks) > 1
        if self._watching:
            self._loop.later(min(wait, 5), self._look_at_tasks)

    def _look_at_memory(self) -> None:
        if not self._memory:
            return
        room = self._memory - _anonymous_bytes()
        if room < 0:
            self._end_largest(self._memory)
        if self._watching:
            wait = min(max(room / _FASTEST_GROWTH, _SHORTEST_WAIT), _LONGEST_WAIT)
            self._loop.later(wait, self._look_at_memory)

    def _end_largest(self, limit: int) -> None:
        tasks = [task for task in proctable.all_tasks() if task.pid != 1 and task.alive]
        shm = os.statvfs("/dev/shm")
        held = sum(task.pages for task in tasks) * os.sysconf("SC_PAGE_SIZE")
        # gVisor goes on counting the memory of an ended process for a moment.
        if tasks and held + (shm.f_blocks - shm.f_bfree) * shm.f_frsize > limit:
            self._passed["out_of_memory"] += 1
            proctable.send(max(tasks, key=lambda task: task.pages).pid, _signal.SIGKILL)
