"""What runs in a container, and what it uses."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from pinfold.api.docker import lifecycle, times
from pinfold.api.docker.engine import Call, Container, route
from pinfold.api.docker.http import ApiError
from pinfold.api.docker.schema import Json, require_one_of
from pinfold.concurrency.waiting import drive
from pinfold.kernel.paths import Fd
from pinfold.spec.errors import PinfoldError
from pinfold.spec.runtimes import can

_TITLES = ["UID", "PID", "PPID", "C", "STIME", "TTY", "TIME", "CMD"]
_TICKS = os.sysconf("SC_CLK_TCK")


def machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _read(folder: int, name: str) -> str:
    with Fd(os.open(name, os.O_RDONLY, dir_fd=folder)) as fd:
        return os.read(fd, 8192).decode(errors="replace")


def _processes(first: int) -> list[list[str]]:
    """The descendants of a sandbox's first process, with the ids that they have inside."""
    rows, inside, todo = [], {first: "0"}, [first]
    while todo:
        pid = todo.pop(0)
        with suppress(OSError, KeyError), Fd(os.open(f"/proc/{pid}", os.O_PATH)) as folder:
            for task in os.listdir(f"/proc/{pid}/task"):
                todo += map(int, _read(folder, f"task/{task}/children").split())
            status = dict(line.partition(":")[::2] for line in _read(folder, "status").split("\n"))
            if pid == first:
                continue
            inside[pid], uid = status["NSpid"].split()[-1], int(status["Uid"].split()[1])
            maps = ([*map(int, line.split())] for line in _read(folder, "uid_map").splitlines())
            uid = next((own + uid - base for own, base, n in maps if 0 <= uid - base < n), uid)
            fields = _read(folder, "stat").rpartition(")")[2].split()
            used = time.gmtime((int(fields[11]) + int(fields[12])) / _TICKS)
            began = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + int(fields[19]) / _TICKS
            ids = [str(uid or "root"), inside[pid], inside[int(status["PPid"])], "0"]
            spans = [
                time.strftime("%H:%M", time.gmtime(began)),
                "?",
                time.strftime("%H:%M:%S", used),
            ]
            rows.append([*ids, *spans, _read(folder, "cmdline").replace("\0", " ").strip()])
    return rows


@route("GET /containers/{}/top", "ps_args")
def top(call: Call, ref: str) -> Json:
    require_one_of("ps_args", call.text("ps_args"), "-ef", why="run ps in the container")
    with lifecycle.running(call.engine, call.engine.find(ref), paused=True) as resident:
        if can(resident.handle.spec.runtime, "own_kernel"):
            message = "the host cannot see this runtime's processes; run ps in the container"
            raise ApiError(501, "not_supported", message)
        return {"Titles": _TITLES, "Processes": _processes(resident.status["pid"])}


def _sample(call: Call, container: Container) -> Json:
    now = {"read": times.stamp(time.time()), "name": f"/{container.name}", "id": container.id}
    try:
        with lifecycle.running(call.engine, container, paused=True) as resident:
            counted, limits = drive(resident.handle.counters()), resident.handle.spec.limits
    except PinfoldError:
        return now | {
            "cpu_stats": {"cpu_usage": {"total_usage": 0}},
            "memory_stats": {},
            "pids_stats": {},
        }
    cpus = os.cpu_count() or 1
    cpu = {"cpu_usage": {"total_usage": int(counted["cpu_seconds"] * 1e9)}, "online_cpus": cpus}
    memory = {"usage": counted["memory_bytes"], "limit": limits.memory or machine_memory()}
    return now | {
        "cpu_stats": cpu | {"system_cpu_usage": time.monotonic_ns() * cpus},
        "memory_stats": memory | {"max_usage": counted["memory_peak_bytes"] or 0, "stats": {}},
        "pids_stats": {"current": counted["pids"]},
    }


@route("GET /containers/{}/stats", "stream one-shot")
def stats(call: Call, ref: str) -> None:
    container, streams = call.engine.find(ref), call.flag("stream", True)
    live = call.engine.live(container.sandbox)
    last: Json = {"read": times.stamp(0), "cpu_stats": {"cpu_usage": {"total_usage": 0}}}
    silent = not (streams or call.flag("one-shot")) and container.is_running
    while not (live.is_removed or call.is_gone):
        now = _sample(call, container)
        if not silent:
            call.tell(now | {"preread": last["read"], "precpu_stats": last["cpu_stats"]})
            if not streams:
                return
        last, silent = now, False
        time.sleep(1)
