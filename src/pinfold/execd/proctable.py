"""The kernel's table of the sandbox's processes, and killing a command's share of it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import time

from pinfold.execd.jobs import Job, read_proc

PATIENCE = 5


class _Task:
    def __init__(self, pid: int, stat: list[bytes]) -> None:
        self.pid, self.stat, self.state = pid, stat, stat[0]
        self.parent, self.session, self.threads = int(stat[1]), int(stat[3]), int(stat[17])
        self.ticks = sum(map(int, stat[11:15]))
        self.pages = int(stat[21])
        # A process whose first thread has ended looks like a zombie.
        self.alive = self.state not in b"ZX" or self.threads > 1


def all_tasks() -> list[_Task]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        # The name in brackets is the process's to choose, and may hold anything.
        if stat := read_proc(f"/proc/{name}/stat").rpartition(b")")[2].split():
            found.append(_Task(int(name), stat))
    return found


def _tree(job: Job) -> list[_Task]:
    """A command's descendants, with those that were orphaned or that left its session."""
    tasks = [task for task in all_tasks() if task.pid != 1]
    leader, mark = job.pid if job.running else -1, job.marks.of
    tree = [t for t in tasks if leader in (t.pid, t.session) or mark(t.pid, t.stat) == job.mark]
    children: dict[int, list[_Task]] = {}
    for task in set(tasks) - set(tree):
        children.setdefault(task.parent, []).append(task)
    for task in tree:
        tree += children.pop(task.pid, ())
    return [task for task in tree if task.alive]


def send(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        pass


def kill_tree(job: Job) -> None:
    if job.running:
        # One call stops the whole group, however fast it forks, and leaves its parentage to read.
        send(-job.group, _signal.SIGSTOP)
    patience, then = float(PATIENCE), time.monotonic()
    while (tree := _tree(job)) and patience > 0:
        for task in tree:
            send(task.pid, _signal.SIGKILL)
        time.sleep(0.001)
        # No round counts for more than a second, since the sandbox may have been frozen in it.
        patience, then = patience - min(time.monotonic() - then, 1), time.monotonic()


def end_largest(jobs: dict[int, Job]) -> None:
    """Kill the command that has the most processes, unless what ended commands left has more."""
    sizes = {p: sum(task.threads for task in _tree(p)) for p in jobs.values()}
    others = sum(task.threads for task in all_tasks() if task.alive) - 1 - sum(sizes.values())
    if sizes and max(sizes.values()) >= others:
        largest = max(sizes, key=sizes.__getitem__)
        largest.cause = largest.cause or "too_many_processes"
        kill_tree(largest)
