"""What a sandbox uses: by its cgroup where it has one, and otherwise by its processes."""

from __future__ import annotations

from typing import Any

from pinfold.backends.local.channel import LocalChannel
from pinfold.backends.local.instance import Instance
from pinfold.concurrency.waiting import drive
from pinfold.protocol import ops
from pinfold.spec.values import Usage
from pinfold.trees.usage import usage


def _disk_bytes(instance: Instance) -> int:
    if instance.disk is None:
        return instance.job(usage, instance.own_folders())
    instance.disk.check(now=True)
    return instance.disk.used


async def counters(instance: Instance) -> dict[str, Any]:
    """All but the disk, whose measuring walks the sandbox's files."""
    instance.require_running()
    found: dict[str, Any] = dict(instance.machine.usage())
    if None in (found["cpu_seconds"], found["memory_bytes"], found["pids"]):
        with LocalChannel(instance).open(ops.USAGE({})) as stream:
            counted = await stream.result()
        found["cpu_seconds"] = found["cpu_seconds"] or counted["cpu_milliseconds"] / 1000
        found["memory_bytes"] = found["memory_bytes"] or counted["memory_bytes"]
        found["pids"] = found["pids"] or counted["pids"]
    return found


def measure(instance: Instance) -> Usage:
    return Usage(**drive(counters(instance)), disk_bytes=_disk_bytes(instance))
