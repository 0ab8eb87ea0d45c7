"""The requests that only the host makes: pausing, stopping, measuring, and the disk limit."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import time

from pinfold.execd.jobs import read_proc
from pinfold.execd.proctable import PATIENCE, all_tasks, send
from pinfold.kernel import process
from pinfold.protocol import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.execd.context import Context
    from pinfold.execd.link import Responder
    from pinfold.protocol import ops

_LONGEST_AWAKE = 15  # Seconds with the clock stopped. Freezing is given up after 10.


def stop_clock(context: Context, stream: Responder[ops.Empty], _: ops.Empty) -> None:
    """Until the request ends, however it does. If the host never freezes us, that is soon.

    execd is frozen with the rest, and on thawing would act on a timer before it read any message.
    So the host has it stop the clock first, and freezes only once execd has said that it has.
    """
    clock, seconds = context.clock, iter(range(_LONGEST_AWAKE))

    def tick() -> None:  # A whole freeze counts as one.
        if next(seconds, None) is None:
            return stream.finish(Refusal("freeze_timeout", "the clock was stopped for too long"))
        return context.loop.later(1, tick)

    def start() -> None:
        context.loop.cancel(tick)
        clock.start()
        clock.publish()

    stream.on_close = start
    clock.stop()
    clock.publish()
    tick()
    stream.send({})


def terminate(context: Context, stream: Responder[ops.Empty], _: ops.Empty) -> None:
    """As at a machine's shutdown. It is answered once no other process is left."""

    def look() -> None:
        if any(task.alive and task.pid != 1 for task in all_tasks()):
            return context.loop.later(0.005, look)
        return stream.finish({})

    stream.on_close = lambda: context.loop.cancel(look)
    send(-1, _signal.SIGTERM)
    for task in all_tasks():
        if task.pid != 1 and int(task.stat[4]):  # An interactive shell ends only with its terminal.
            send(task.pid, _signal.SIGHUP)
    send(-1, _signal.SIGCONT)
    look()


def disk(context: Context, stream: Responder[ops.Empty], fields: ops.DiskState) -> None:
    """The host's word that the sandbox is over its disk limit, or under it again."""
    largest = context.platform.limits.largest_file or 0
    # As on a full disk, new commands can delete files but not write them.
    process.setrlimit(process.RLIMIT_FSIZE, 0 if fields["full"] else largest, largest)
    if fields["kill"]:
        for job in context.platform.jobs.values():
            job.cause = job.cause or "disk_full"
        send(-1, _signal.SIGKILL)
    stream.finish({})


def stop_all(context: Context, stream: Responder[ops.Empty], _: ops.Empty) -> None:
    """What stands in for the cgroup freezer where there is none."""
    context.held = {task.pid for task in all_tasks() if task.state in b"Tt"}
    deadline = time.monotonic() + PATIENCE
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
            stat = read_proc(f"/proc/{task.pid}/task/{thread}/stat")
            if stat.rpartition(b") ")[2][:1] not in resting:
                return True
    return False


def _continue(context: Context) -> None:
    # Children first, so that a shell does not wake to find its job stopped.
    for task in reversed(all_tasks()):
        if task.pid != 1 and task.pid not in context.held:
            send(task.pid, _signal.SIGCONT)


def continue_all(context: Context, stream: Responder[ops.Empty], _: ops.Empty) -> None:
    _continue(context)
    stream.finish({})


def usage(context: Context, stream: Responder[ops.Counts], _: ops.Empty) -> None:
    tasks = all_tasks()
    milliseconds = sum(task.ticks for task in tasks) * 1000 // os.sysconf("SC_CLK_TCK")
    memory = sum(task.pages for task in tasks) * os.sysconf("SC_PAGE_SIZE")
    threads = sum(task.threads for task in tasks)
    stream.finish({"cpu_milliseconds": milliseconds, "memory_bytes": memory, "pids": threads})


def route(context: Context, stream: Responder[ops.Empty], fields: ops.Routes) -> None:
    if context.platform.relay is None:
        raise Refusal("invalid_argument", "this sandbox's loopback needs no relay")
    context.platform.relay.route({(address, port): to for address, port, to in fields["routes"]})
    stream.finish({})
