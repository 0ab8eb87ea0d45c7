"""The place where sandboxes' cgroups are made, and the making of them."""

from __future__ import annotations

import errno
import os

from pinfold.host.cgroups import files
from pinfold.host.cgroups.group import NEST, PREFIX, Cgroup
from pinfold.spec.errors import HostError, InvalidError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Their v1 names. On v2 the last two are part of every cgroup.
CONTROLLERS = ("memory", "cpu", "pids", "freezer", "cpuacct")
_PERIOD_US = 100_000


class Diagnosis:
    """What cgroups offer here.

    `version` is 1, 2, or 0 for none. `where` tells a person where sandboxes' cgroups go, and is
    empty if nowhere. `missing` gives the reason and the fix for each controller that cannot be had.
    """

    def __init__(self, version: int, where: str, missing: dict[str, str]) -> None:
        self.version = version
        self.where = where
        self.missing = missing

    @property
    def controllers(self) -> tuple[str, ...]:
        return tuple([name for name in CONTROLLERS if name not in self.missing])


class Parent(Diagnosis):
    """`folders` maps each controller that can be had to the folder that cgroups are made in."""

    def __init__(self, version: int, folders: dict[str, str], missing: dict[str, str]) -> None:
        super().__init__(version, ", ".join(dict.fromkeys(folders.values())), missing)
        self.folders = folders

    def locate(self, name: str) -> Cgroup:
        """Whatever `create(name)` may have made, for removing it when no state was recorded."""
        if not 0 < len(name) <= 200 or not name.isprintable() or "/" in name:
            raise InvalidError(f"{name!r} cannot name a cgroup")
        leaf = PREFIX + name.removeprefix(PREFIX)
        folders = {controller: f"{folder}/{leaf}" for controller, folder in self.folders.items()}
        return Cgroup(self.version, folders, self.missing.get("freezer", ""))

    def within(self, name: str) -> Parent:
        """The place for the cgroups in a nest, which `nest` makes."""
        return Parent(self.version, self.locate(NEST + name).folders, self.missing)

    def nest(self, name: str, *limits: Any) -> None:
        """Make a cgroup for several sandboxes, unless it is there. It goes with the last one."""
        inner = self.within(name).folders
        if all(map(os.path.isdir, inner.values())):
            return
        self.locate(NEST + name).remove()
        self.create(NEST + name, *limits, fair=True)
        for controller in ("memory", "cpu", "pids") if self.version == 2 else ():
            if controller in inner:
                files.write(f"{inner[controller]}/cgroup.subtree_control", f"+{controller}")

    def create(
        self,
        name: str,
        memory: int | None = None,
        cpus: float | None = None,
        pids: int | None = None,
        default_pids: int | None = None,
        *,
        fair: bool = False,
    ) -> Cgroup:
        """Make the cgroup `pinfold-NAME`. Only `default_pids` and `fair` may go unenforced.

        With `fair`, its processes compete for the CPU as one, even without a limit.
        """
        asked = (("memory", "memory", memory), ("cpus", "cpu", cpus), ("pids", "pids", pids))
        for field, controller, value in asked:
            if value is not None and controller in self.missing:
                raise HostError(f"cannot limit {field}: {self.missing[controller]}")
        located = self.locate(name)
        folders = located.folders
        if cpus is None and not fair:
            folders.pop("cpu", None)  # On v1 that can be one hierarchy fewer to make and join.
        if pids is None and "pids" in folders:
            pids = default_pids
        made = []
        try:
            for folder in dict.fromkeys(folders.values()):
                os.mkdir(folder, 0o755)
                made.append(folder)
            if memory is not None:
                self._limit_memory(folders["memory"], memory)
            if cpus is not None:
                self._limit_cpu(folders["cpu"], cpus)
            if pids is not None:
                files.write(f"{folders['pids']}/pids.max", pids)
        except BaseException as error:
            for folder in made:
                os.rmdir(folder)
            if isinstance(error, OSError):
                raise HostError(
                    f"cannot set up the cgroup {error.filename}: {error.strerror}. Set "
                    "PINFOLD_CGROUP to another cgroup, or to `none` to run without limits."
                ) from None
            raise
        return Cgroup(self.version, folders, located.reason)

    def _limit_memory(self, folder: str, memory: int) -> None:
        if self.version == 1:
            files.write(f"{folder}/memory.limit_in_bytes", memory)
            # A disabled OOM killer is inherited, and would leave a hog hanging for ever.
            files.write(f"{folder}/memory.oom_control", 0)
            no_swap = files.write_if_there(f"{folder}/memory.memsw.limit_in_bytes", memory)
        else:
            # memory.oom.group starts at 0 whatever the parent's is: one process dies at a time.
            files.write(f"{folder}/memory.max", memory)
            no_swap = files.write_if_there(f"{folder}/memory.swap.max", 0)
        if not no_swap and len(files.read("/proc/swaps").splitlines()) > 1:
            raise HostError(
                "cannot limit memory: this machine has swap but does not count it, so a sandbox "
                "could swap its way past the limit. Boot with swapaccount=1, or run `swapoff -a`."
            )

    def _limit_cpu(self, folder: str, cpus: float) -> None:
        quota = max(round(cpus * _PERIOD_US), 1000)
        if self.version == 2:
            files.write(f"{folder}/cpu.max", f"{quota} {_PERIOD_US}")
            return
        files.write(f"{folder}/cpu.cfs_period_us", _PERIOD_US)
        try:
            files.write(f"{folder}/cpu.cfs_quota_us", quota)
        except OSError as error:
            # v1 refuses a quota above an ancestor's, which then holds the sandbox to less anyway.
            if error.errno != errno.EINVAL:
                raise
