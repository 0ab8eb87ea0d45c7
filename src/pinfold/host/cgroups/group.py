"""One sandbox's cgroup. It holds no descriptor, so any process can rebuild it from `state()`."""

from __future__ import annotations

import errno
import os
import time

from pinfold.host.cgroups import files
from pinfold.spec.errors import HostError, InvalidError, StateError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing import Any, TypedDict

    class Usage(TypedDict):
        cpu_seconds: float | None
        memory_bytes: int | None
        memory_peak_bytes: int | None
        pids: int | None


PREFIX = "pinfold-"
NEST = f"{PREFIX}nest-"  # One that holds the cgroups of several sandboxes.
# The v2 leaf that holds Pinfold's own processes. No sandbox's cgroup can have this name.
LEAF = "pinfold.callers"
_SIGKILL = 9


class Cgroup:
    """`folders` maps each controller in use to its folder; on v2 they are all one.

    With no folders it is false, limits nothing, knows nothing, and `reason` says why.
    """

    def __init__(self, version: int, folders: Mapping[str, str], reason: str = "") -> None:
        self.version = version
        self.folders = dict(folders)
        self.reason = reason  # Why it cannot freeze, when it cannot.
        self._distinct = list(dict.fromkeys(folders.values()))

    def __bool__(self) -> bool:
        return bool(self.folders)

    def state(self) -> dict[str, Any]:
        return {"version": self.version, "folders": dict(self.folders), "reason": self.reason}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Cgroup:
        # A damaged record must not aim kill() at a cgroup that is someone else's.
        for folder in state["folders"].values():
            if not os.path.basename(folder).startswith(PREFIX):
                raise InvalidError(f"{folder!r} is not the cgroup of a sandbox")
        return cls(state["version"], state["folders"], state["reason"])

    def join(self) -> None:
        """Move the calling process in. It must have one thread, and not yet have changed ids."""
        for path in self.join_files():
            try:
                files.write(path, 0)
            except OSError as error:
                folder = os.path.dirname(path)
                raise HostError(f"cannot join the cgroup {folder}: {error.strerror}") from None

    def join_files(self) -> list[str]:
        """A process with one thread joins by writing 0 to each."""
        # Moving just the calling thread skips the machine-wide lock on thread groups, which can
        # wait out an RCU grace period. Only v1 allows that.
        name = "tasks" if self.version == 1 else "cgroup.procs"
        return [f"{folder}/{name}" for folder in self._distinct]

    def counter_files(self) -> dict[str, str]:
        """The files behind `events`, by the cause that each counts."""
        memory = "memory.oom_control" if self.version == 1 else "memory.events"
        names = {"out_of_memory": ("memory", memory), "too_many_processes": ("pids", "pids.events")}
        return {
            cause: f"{self.folders[controller]}/{name}"
            for cause, (controller, name) in names.items()
            if controller in self.folders
        }

    def events(self) -> tuple[int, int]:
        """How many processes were killed for memory so far, and how many forks were refused."""
        oom_kills = self._number("memory", "memory.oom_control", "memory.events", "oom_kill")
        return oom_kills or 0, self._number("pids", "pids.events", "pids.events", "max") or 0

    def cpu_seconds(self) -> float | None:
        if self.version == 1:
            cpu, per_second = self._number("cpuacct", "cpuacct.usage", ""), 1e9
        else:
            cpu, per_second = self._number("cpuacct", "", "cpu.stat", "usage_usec"), 1e6
        return None if cpu is None else cpu / per_second

    def usage(self) -> Usage:
        """Use as the limits count it: memory includes cached files, and pids include threads."""
        pids = self._number("pids", "pids.current", "pids.current")
        if pids is None and self and os.path.isdir(self._distinct[0]):
            threads = "tasks" if self.version == 1 else "cgroup.threads"
            pids = len(files.read(f"{self._distinct[0]}/{threads}").split())
        return {
            "cpu_seconds": self.cpu_seconds(),
            "memory_bytes": self._number("memory", "memory.usage_in_bytes", "memory.current"),
            "memory_peak_bytes": self._number("memory", "memory.max_usage_in_bytes", "memory.peak"),
            "pids": pids,
        }

    @property
    def can_freeze(self) -> bool:
        return "freezer" in self.folders

    def freeze(self, timeout: float = 10) -> None:
        """Return once every process has stopped. If one will not, thaw the rest and raise."""
        if not self.can_freeze:
            raise HostError(f"pausing needs the cgroup freezer, but {self.reason}")
        if not self._try_freeze(timeout):
            self.thaw()
            raise StateError(
                f"the sandbox did not freeze within {timeout:g} s, and is still running: one of "
                "its processes is waiting in the kernel, probably for a disk",
                "freeze_timeout",
            )

    def thaw(self) -> None:
        if self.can_freeze:
            self._set_frozen(False)

    def kill(self, timeout: float = 10) -> bool:
        """Kill every process, frozen or not. True once none is left; it is then thawed."""
        for _ in _attempts(timeout):
            if not self._members():
                self.thaw()
                return True
            self._signal_all()
        return False

    def remove(self, timeout: float = 10) -> bool:
        """Kill what is left and remove the cgroup. False if it is still busy: try again later."""
        for _ in _attempts(timeout):
            # The usual case, an empty cgroup, costs one rmdir for each hierarchy.
            busy = [folder for folder in self._distinct if not _rmdir(folder)]
            if not busy:
                for above in self._distinct:
                    while os.path.basename(above := os.path.dirname(above)).startswith(NEST):
                        _rmdir(above)  # Unless it has other members.
                return True
            self._signal_all()
            for folder in busy:
                for nested, _, _ in os.walk(folder, topdown=False):
                    _rmdir(nested)
        return False

    def _number(self, controller: str, v1: str, v2: str, key: str | None = None) -> int | None:
        if controller not in self.folders:
            return None
        return files.number(f"{self.folders[controller]}/{v1 if self.version == 1 else v2}", key)

    def _set_frozen(self, frozen: bool) -> bool:
        folder = self.folders["freezer"]
        if self.version == 1:
            return files.write_if_there(f"{folder}/freezer.state", "FROZEN" if frozen else "THAWED")
        return files.write_if_there(f"{folder}/cgroup.freeze", int(frozen))

    def _try_freeze(self, timeout: float) -> bool:
        folder = self.folders["freezer"]
        for _ in _attempts(timeout):
            # v1 can miss a process that is forking, and only asking again catches it.
            if not self._set_frozen(True):
                raise StateError("the sandbox's cgroup is gone")
            if self.version == 1:
                if files.read(f"{folder}/freezer.state") == "FROZEN\n":
                    return True
            elif files.number(f"{folder}/cgroup.events", "frozen"):
                return True
        return False

    def _members(self) -> set[int]:
        return {
            pid
            for folder in self._distinct
            for nested, _, _ in os.walk(folder)
            for pid in files.members(nested)
        }

    def _signal_all(self) -> None:
        if self.version == 2 and files.write_if_there(f"{self._distinct[0]}/cgroup.kill", 1):
            return
        if "pids" in self.folders and not self.can_freeze:
            files.write_if_there(f"{self.folders['pids']}/pids.max", 0)  # Or forks outrun us.
        try:
            # While frozen, no process can fork, or exit and let a stranger take its id.
            if self.can_freeze:
                self._try_freeze(0.1)
        except StateError:
            pass
        try:
            # To kill(), 0 would mean our own process group.
            for pid in self._members() - {0}:
                try:
                    os.kill(pid, _SIGKILL)
                except (ProcessLookupError, PermissionError):
                    # An earlier keeper's processes may not be ours to signal. They were sent
                    # SIGKILL when it died, and need only the thaw.
                    pass
        finally:
            self.thaw()  # On v1 even SIGKILL waits for this.


def _attempts(timeout: float) -> Iterator[None]:
    """Yield at once, then at growing intervals until the time is up."""
    deadline = time.monotonic() + timeout
    pause = 0.0001
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 2, 0.02)
        yield


def _rmdir(folder: str) -> bool:
    try:
        os.rmdir(folder)
    except OSError as error:
        if error.errno in (errno.EBUSY, errno.ENOTEMPTY):
            return False
        if error.errno not in files.GONE:
            raise HostError(f"cannot remove the cgroup {folder}: {error.strerror}") from None
    return True
