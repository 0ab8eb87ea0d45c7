"""Is there room? Nothing here waits, so no other create can come between a check and its use."""

from __future__ import annotations

import os
import resource
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pinfold.host.cgroups.mounts import UNIFIED, Hierarchies
from pinfold.service.records.model import CreateRequest
from pinfold.service.settings import ServerSettings
from pinfold.spec.errors import InvalidError, StateError

COUNTED = ("sandboxes", "memory", "cpus", "gpus")
# A sandbox's sockets and listeners, with a few for its callers, and some for the server itself.
_FDS_EACH, _FDS_SPARE = 16, 128


class Use(NamedTuple):
    """`count` sandboxes of one kind, which are running or are kept warm."""

    tenant: str
    request: CreateRequest
    count_: int = 1


def most_sandboxes(settings: ServerSettings) -> int:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(settings.max_sandboxes, (files - _FDS_SPARE) // _FDS_EACH)


def admit(settings: ServerSettings, state: str, wanted: Use, present: Collection[Use]) -> None:
    check_quota(settings, wanted, [use for use in present if use.tenant == wanted.tenant], {})
    most = most_sandboxes(settings)
    if sum(use.count_ for use in present) + wanted.count_ > most:
        why = "max_sandboxes" if most == settings.max_sandboxes else "its limit on open files"
        raise _full(f"{why} allows {most} sandboxes")
    total, free = memory()
    for name, has in (("memory", total), ("cpus", len(os.sched_getaffinity(0)))):
        if asked := getattr(wanted.request.reserved, name):
            if asked > has:
                raise InvalidError(f"this machine cannot reserve {asked:g} of {name}: it has {has}")
            if asked + sum(getattr(use.request.reserved, name) or 0 for use in present) > has:
                raise _full(f"too much of its {name} is reserved")
    if free < settings.min_free_memory:
        raise _full(f"it has only {free >> 20} MiB of memory free")
    require_disk(settings, state)


def require_disk(settings: ServerSettings, state: str) -> None:
    disk = os.statvfs(state)
    if (free := disk.f_bavail * disk.f_frsize) < settings.min_free_disk:
        raise _full(f"it has only {free >> 20} MiB of disk free")


def over_quota(name: str, quota: float) -> StateError:
    return StateError(f"this would pass your quota, {name} = {quota}", "quota_exceeded")


def _full(why: str) -> StateError:
    return StateError(f"the server is full: {why}. Try again later.", "server_full")


def _amount(request: CreateRequest, name: str) -> float | None:
    """None is without limit."""
    if name == "sandboxes":
        return 1
    if name == "gpus":
        return request.gpu_count
    return request.limits.memory if name == "memory" else request.limits.cpus


def has_quota(settings: ServerSettings, tenant: str) -> bool:
    return any(getattr(settings.tenant(tenant), f"max_{name}") is not None for name in COUNTED)


def check_quota(
    settings: ServerSettings, wanted: Use, theirs: list[Use], besides: Mapping[str, float]
) -> None:
    for name in COUNTED:
        quota = getattr(settings.tenant(wanted.tenant), f"max_{name}")
        if quota is None:
            continue
        if _amount(wanted.request, name) is None:
            raise InvalidError(f"you have a quota of {name}, so give each sandbox a {name} limit")
        used = sum((_amount(use.request, name) or 0) * use.count_ for use in (wanted, *theirs))
        if round(used + besides.get(name, 0), 3) > quota:
            raise over_quota(f"max_{name}", quota)


def memory() -> tuple[int, int]:
    """Bytes in all and bytes free, on the machine or in the container that the server is in."""
    info = _numbers("/proc/meminfo")
    total, free = info["MemTotal:"] << 10, info["MemAvailable:"] << 10
    whole = total
    for prefix, limit, usage, cached in _enclosures():
        try:
            if (most := int(Path(prefix + limit).read_text())) < whole:
                used = int(Path(prefix + usage).read_text()) - _numbers(f"{prefix}stat")[cached]
                total, free = min(total, most), min(free, most - used)
        except (OSError, ValueError, KeyError):
            continue
    return total, free


@cache
def _enclosures() -> list[tuple[str, str, str, str]]:
    """The server's memory cgroup and those above it. A privileged container sees them all."""
    with open("/proc/self/cgroup") as own, open("/proc/self/mountinfo", errors="replace") as mounts:
        trees = Hierarchies(own.read(), mounts.read())
    if trees.version == 1:
        folder = trees.folder("memory")
        names = "limit_in_bytes", "usage_in_bytes", "total_inactive_file"
    else:
        folder, names = trees.folder(UNIFIED), ("max", "current", "inactive_file")
    found = []
    while folder and os.path.exists(f"{folder}/cgroup.procs"):
        found.append((f"{folder}/memory.", *names))
        folder = os.path.dirname(folder)
    return found


def _numbers(path: str) -> dict[str, int]:
    with open(path) as file:
        return {words[0]: int(words[1]) for words in map(str.split, file)}
