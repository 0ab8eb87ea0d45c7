"""How many idle sandboxes the machine's limits leave room for."""

from __future__ import annotations

import math
import resource

from pinfold.host.cgroups import files

_KIB_EACH = 2250  # Measured: see docs/reference/performance.md.
# The kernel keeps 1 KiB in every memory cgroup for each 64 file systems, and a sandbox has ten.
_KIB_EACH_PAIR = 10 / 64
_DESCRIPTORS_EACH = 3  # In its caller: execd's socket, the keeper's lease and the image's lock.
_MEMORY_CGROUPS = 65_535
# A sandbox takes one of each.
_SYSCTLS = ["kernel.pid_max", "kernel.threads-max"]
_SYSCTLS += [
    f"user.max_{kind}_namespaces" for kind in ("cgroup", "ipc", "mnt", "net", "pid", "uts")
]


def fitting(kib: int) -> int:
    """How many sandboxes fit in that much memory."""
    return int(2 * kib / (_KIB_EACH + math.sqrt(_KIB_EACH**2 + 4 * _KIB_EACH_PAIR * kib)))


def ceilings() -> list[tuple[int, str]]:
    """For each limit that all of a user's programs share: the most that it allows, and its name."""
    found = [(_MEMORY_CGROUPS, "the kernel's ids for memory cgroups")]
    if (free := files.number("/proc/meminfo", "MemAvailable:")) is not None:
        found.append((fitting(free), "the available memory"))
    for name in _SYSCTLS:
        if (value := files.number(f"/proc/sys/{name.replace('.', '/')}")) is not None:
            found.append((value, f"the sysctl {name}"))
    if (tasks := resource.getrlimit(resource.RLIMIT_NPROC)[0]) != resource.RLIM_INFINITY:
        found.append((tasks, "`ulimit -u`"))
    return found


def per_process() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1] // _DESCRIPTORS_EACH
