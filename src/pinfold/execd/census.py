"""Requests that need a look at every process in the sandbox."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import time

from pinfold.execd import processes
from pinfold.protocol import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.execd.context import Context
    from pinfold.execd.link import Stream
    from pinfold.execd.processes import Process
    from pinfold.protocol.frames import Fields

_PATIENCE = 5


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""


class _Task:
    def __init__(self, pid: int, stat: list[bytes]) -> None:
        self.pid = pid
        self.state = stat[0]
        self.parent, self.session, self.threads = int(stat[1]), int(stat[3]), int(stat[17])
        self.ticks = sum(map(int, stat[11:15]))
        self.pages, self.rss_limit = int(stat[21]), int(stat[22])
        # A process whose first thread has ended looks like a zombie.
        self.alive = self.state not in b"ZX" or self.threads > 1


def mark_of(task: _Task) -> int | None:
    soft = _read(f"/proc/{task.pid}/limits").partition(b"Max file locks")[2].split()[:1]
    return int(soft[0]) if soft and soft[0].isdigit() else None


def all_tasks() -> list[_Task]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        # The name in brackets is the process's to choose, and may hold anything.
        if stat := _read(f"/proc/{name}/stat").rpartition(b")")[2].split():
            found.append(_Task(int(name), stat))
    return found


def _tree(process: Process) -> list[_Task]:
    """A command's descendants, with those that were orphaned or that left its session."""
    tasks = [task for task in all_tasks() if task.pid != 1]
    leader = process.pid if process.running else -1
    tree = [t for t in tasks if leader in (t.pid, t.session) or mark_of(t) == process.mark]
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


def kill_tree(process: Process) -> None:
    if process.running:
        # One call stops the whole group, however fast it forks, and leaves its parentage to read.
        send(-process.group, _signal.SIGSTOP)
    patience, then = float(_PATIENCE), time.monotonic()
    while (tree := _tree(process)) and patience > 0:
        for task in tree:
            send(task.pid, _signal.SIGKILL)
        time.sleep(0.001)
        # No round counts for more than a second, since the sandbox may have been frozen in it.
        patience, then = patience - min(time.monotonic() - then, 1), time.monotonic()


def end(context: Context, stream: Stream, fields: Fields) -> None:
    kill_tree(processes.find(context, fields, running=False))
    stream.finish({})


def end_largest(context: Context) -> None:
    """Kill the command that has the most processes, unless what ended commands left has more."""
    sizes = {p: sum(task.threads for task in _tree(p)) for p in context.children.values()}
    others = sum(task.threads for task in all_tasks() if task.alive) - 1 - sum(sizes.values())
    if sizes and max(sizes.values()) >= others:
        largest = max(sizes, key=sizes.__getitem__)
        largest.cause = largest.cause or "too_many_processes"
        kill_tree(largest)


def end_all(context: Context, cause: str) -> None:
    for process in context.children.values():
        process.cause = process.cause or cause
    send(-1, _signal.SIGKILL)


def stop_all(context: Context, stream: Stream, _: Fields) -> None:
    """What stands in for the cgroup freezer where there is none."""
    context.held = {task.pid for task in all_tasks() if task.state in b"Tt"}
    deadline = time.monotonic() + _PATIENCE
    while _busy():
        if time.monotonic() > deadline:
            _continue(context)
            raise Refusal("freeze_timeout", "a process would not stop, so the sandbox is running")
        send(-1, _signal.SIGSTOP)
        time.sleep(0.001)
    stream.finish({})


def _busy() -> bool:
    tasks = [task for task in all_tasks() if task.pid != 1]
    # The caller of vfork sleeps, and cannot stop, for as long as its child is stopped.
    parents = {task.parent for task in tasks if task.state == b"T"}
    for task in tasks:
        resting = b"TtZXD" if task.pid in parents else b"TtZX"
        try:
            threads = os.listdir(f"/proc/{task.pid}/task")
        except OSError:
            continue
        for thread in threads:
            if (
                _read(f"/proc/{task.pid}/task/{thread}/stat").rpartition(b") ")[2][:1]
                not in resting
            ):
                return True
    return False


def _continue(context: Context) -> None:
    # Children first, so that a shell does not wake to find its job stopped.
    for task in reversed(all_tasks()):
        if task.pid != 1 and task.pid not in context.held:
            send(task.pid, _signal.SIGCONT)


def continue_all(context: Context, stream: Stream, _: Fields) -> None:
    _continue(context)
    stream.finish({})


def usage(context: Context, stream: Stream, _: Fields) -> None:
    tasks = all_tasks()
    milliseconds = sum(task.ticks for task in tasks) * 1000 // os.sysconf("SC_CLK_TCK")
    memory = sum(task.pages for task in tasks) * os.sysconf("SC_PAGE_SIZE")
    threads = sum(task.threads for task in tasks)
    stream.finish({"cpu_milliseconds": milliseconds, "memory_bytes": memory, "pids": threads})
