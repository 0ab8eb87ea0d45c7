"""What a sandbox has under /sys, once its cgroup is known."""

from __future__ import annotations

import os

from pinfold.rootfs.mount import Cgroups, Empty, Mount, Symlink, Sys, System

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.host.cgroups.group import Cgroup

CPUS = "/sys/devices/system/cpu"
DEVICES = ("/sys/class", "/sys/devices")
# As in Docker: the firmware's tables, and energy counters that tell what others compute.
MASKED = ("/sys/firmware", "/sys/devices/virtual/powercap")
# Under cgroup v1, a JVM heeds no limit unless it finds all of these in its table of mounts.
_JAVA_NEEDS = ("cpu", "cpuacct", "cpuset", "memory")


def expand(mounts: list[Mount], cgroup: Cgroup, has_sysfs: bool, limited: bool) -> list[Mount]:
    """`mounts` with only binds and empty folders for `Cgroups`, and for `Sys` if it must be."""
    expanded: list[Mount] = []
    for mount in mounts:
        if isinstance(mount, Cgroups):
            expanded += _cgroups(mount.dest, cgroup, limited)
        elif isinstance(mount, Sys) and not has_sysfs:
            expanded += [Empty(mount.dest), *[System(CPUS, CPUS)] * os.path.isdir(CPUS)]
        else:
            expanded.append(mount)
    # In order, but with both of two mounts at one place.
    return sorted(expanded, key=lambda mount: mount.dest.split("/"))


def _cgroups(top: str, cgroup: Cgroup, limited: bool) -> list[Mount]:
    if cgroup.version != 1:
        return [System(folder, top) for folder in {*cgroup.folders.values()}]
    mounts: list[Mount] = [Empty(top)]
    names: dict[str, str] = {}  # Controllers can share a hierarchy.
    for name, folder in cgroup.folders.items():
        if folder in names:
            mounts.append(Symlink(names[folder], f"{top}/{name}"))
        elif name != "freezer":
            names[folder] = name
            mounts.append(System(folder, f"{top}/{name}"))
    for name in _JAVA_NEEDS if limited and "memory" in cgroup.folders else ():
        if name not in cgroup.folders and os.path.isdir(place := f"{top}/{name}"):
            # It has other cgroups than the sandbox's in it, and so is covered at once.
            mounts += [System(place, place), Empty(place)]
    return mounts
