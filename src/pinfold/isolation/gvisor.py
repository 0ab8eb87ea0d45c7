"""gVisor as a runtime: execd runs on runsc's kernel, and runsc runs in a bubblewrap sandbox.

bubblewrap builds the usual tree, one folder down, and runsc serves that folder as the root. So
mounts, ids, cgroups, the network namespace and cleaning up are the same under both runtimes, and
code that breaks out of gVisor is still in a sandbox. docs/gvisor.md lists what differs.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
from functools import cache
from typing import Any

from pinfold.isolation.bubblewrap import GUEST_ROOT, is_guests
from pinfold.isolation.cgroups import Cgroup
from pinfold.isolation.ids import find_program
from pinfold.isolation.mount import HOST_KINDS, RUNTIME_PATH, Mount
from pinfold.isolation.plan import Plan
from pinfold.isolation.runtimes import Runtime
from pinfold.kernel import atfork, process
from pinfold.kernel.paths import RESOLVE_IN_ROOT, openat2
from pinfold.spec.errors import HostError, InvalidError, printable
from pinfold.spec.limits import DEFAULT_PIDS
from pinfold.spec.sandbox import Spec

INSTALL = "sudo apt install runsc"
OLDEST = 20221219
MEMORY_MARGIN = 256 << 20  # For gVisor itself, and for what is taken before execd notices.
_MENDED = 20240729  # The oldest release that is known to need no help with statx or lines.
_MOST_PIDS = 4 * 1024 * 1024
# runsc's own, within the sandbox's user namespace. It drops most before any command runs.
_RUNSC_CAPABILITIES = """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID SETGID SETUID SETPCAP
    SYS_ADMIN SYS_CHROOT SYS_PTRACE
"""
_FLAGS = (
    "--root=/tmp",
    "--ignore-cgroups",
    "--oci-seccomp",
    # The host's sockets, but of the sandbox's network namespace, where the gateway listens.
    "--network=host",
    # Snapshots, change lists and the user read the tree from outside, so nothing is held back.
    "--overlay2=none",
    "--file-access=shared",
)


def find() -> tuple[str, int]:
    """runsc's path, and the date of its release."""
    path = find_program("runsc")
    if path is None:
        raise HostError(
            f"the gvisor runtime needs runsc, which is not installed. Install it: {INSTALL}",
            "missing_program",
        )
    path = os.path.realpath(path)
    return path, _release(path, os.stat(path).st_mtime_ns)


@cache
def _release(path: str, _changed: int) -> int:
    try:
        done = atfork.run([path, "--version"])
        said = (done.stdout or done.stderr).decode(errors="replace").partition("\n")[0]
    except (OSError, subprocess.TimeoutExpired) as error:
        said = str(error)
    date = re.search(r"\b20\d{6}\b", said)
    if date is None or int(date[0]) < OLDEST:
        raise HostError(
            f"the gvisor runtime needs runsc {OLDEST} or later, and {printable(path)} says "
            f"{printable(said, 200)!r}. Install a newer one: {INSTALL}",
            "missing_program",
        )
    return int(date[0])


class Gvisor(Runtime):
    may_be_host_root = False

    def __init__(self) -> None:
        self._runsc, self._release = find()
        self._expected: list[tuple[str, str]] = []
        self._cgroup: Cgroup | None = None
        self.state = {"depth": 1}  # How far below bubblewrap's PID 1 gVisor's kernel is.

    def account(self) -> tuple[str, int, int]:
        # runsc serves files only as id 0 of its namespace, and that one id is the caller.
        return "root", 0, 0

    def mounts(self) -> list[Mount]:
        if self._release < _MENDED and os.uname().machine == "x86_64":
            return [Mount("data", f"{RUNTIME_PATH}/statx.so\n", "/etc/ld.so.preload")]
        return []

    def adapt(self, spec: Spec, plan: Plan, setup: dict[str, Any]) -> None:
        if plan["one_id"] and plan["user"] != (0, 0):
            raise InvalidError(
                f"under the gvisor runtime, user {plan['user'][0]}:{plan['user'][1]} needs "
                "subordinate ids, which `pinfold doctor` says how to get. Or give user 0."
            )
        for kind, _, dest, _ in plan["mounts"]:
            if kind in (*HOST_KINDS, "tree") and not is_guests(dest):
                raise InvalidError(
                    f"under the gvisor runtime, nothing can be mounted at {printable(dest)}: "
                    "/dev, /proc and /sys are gVisor's own",
                    "bad_mount",
                )
        memory, cpus, pids, _ = plan["limits"]
        config = json.dumps(_config(plan, memory))
        plan["jail"] = [
            Mount("system", self._runsc, "/runsc").row(),
            Mount("data", config, "/config.json").row(),
        ]
        runsc = ["/runsc", *_FLAGS, "run", "--bundle=/", "pinfold"]
        if setup["guard"]:
            own = GUEST_ROOT if plan["image"] and plan["trees"]["root"]["layers"] else ""
            runsc = [*plan["command"], "gvisor.setuid_guard", own, *runsc]
            self.state["depth"] += 1
        plan["command"], plan["forkable"] = runsc, False
        plan["capabilities"] = [f"CAP_{name}" for name in _RUNSC_CAPABILITIES.split()]
        plan["seccomp"] = f"{os.path.dirname(plan['seccomp'])}/seccomp-userns"
        plan["limits"] = (
            memory and memory + MEMORY_MARGIN,
            cpus,
            pids and _host_tasks(pids),
            _host_tasks(DEFAULT_PIDS),
        )
        if not plan["image"]:  # As id 0, GNU tar would try to restore owners, and fail.
            setup["env"].setdefault("TAR_OPTIONS", "--no-same-owner")
        # Inode numbers are gVisor's own inside, so `confirm` compares them instead of execd.
        self._expected, setup["expected"] = setup["expected"], []
        setup["guard"] = False
        setup["platform"] = "gvisor.platform"
        setup["options"] = {
            "memory": memory,
            "pids": pids or DEFAULT_PIDS,
            "edits_lines": self._release < _MENDED,
        }

    def counters(self, cgroup: Cgroup) -> dict[str, str]:
        self._cgroup = cgroup
        return {}

    def cause(self) -> str | None:
        out_of_memory, refused_forks = self._cgroup.events() if self._cgroup else (0, 0)
        if out_of_memory or refused_forks:
            what = "ran out of memory" if out_of_memory else "started too many processes"
            return f"the sandbox {what} too fast for one command to be ended, so it was ended whole"
        return None

    def confirm(self, pid: int) -> None:
        root = os.open(f"/proc/{pid}/root{GUEST_ROOT}", os.O_PATH)
        try:
            for path, identity in self._expected:
                fd = openat2(root, path, os.O_PATH, RESOLVE_IN_ROOT)
                found = os.fstat(fd)
                os.close(fd)
                if f"{found.st_dev}:{found.st_ino}" != identity:
                    message = f"{printable(path)} was replaced while the sandbox was starting"
                    raise InvalidError(message, "bad_mount")
        finally:
            os.close(root)

    def execd_pids(self, pid: int) -> list[int]:
        """runsc's children: gVisor's kernel, and its file server."""
        parents = {}
        for name in filter(str.isdigit, os.listdir("/proc")):
            try:
                with open(f"/proc/{name}/stat", "rb") as file:
                    parents[int(name)] = int(file.read().rpartition(b")")[2].split()[1])
            except (OSError, IndexError):
                pass  # It has just ended.
        found = [pid]
        for _ in range(self.state["depth"]):
            found = [child for child, parent in parents.items() if parent in found]
        return found


def _host_tasks(pids: int) -> int:
    """Each thread inside takes a few of the host's, and gVisor ends if it is refused one."""
    return min(4 * pids + 512, _MOST_PIDS)


def _config(plan: Plan, memory: int | None) -> dict[str, Any]:
    """The OCI runtime configuration that starts execd."""
    capabilities = plan["capabilities"]
    soft, hard = process.getrlimit(process.RLIMIT_NOFILE)
    shm = ["mode=1777", *([f"size={memory // 2}"] if memory else [])]
    # Linux drops a signal that is sent to PID 1 from inside. gVisor may not.
    at_execd = {
        "names": ["kill", "tkill", "tgkill"],
        "action": "SCMP_ACT_ERRNO",
        "args": [{"index": 0, "value": 1, "op": "SCMP_CMP_EQ"}],
    }
    return {
        "ociVersion": "1.0.2",
        "hostname": plan["hostname"],
        "root": {"path": GUEST_ROOT},
        "process": {
            "args": plan["command"],
            "env": [f"{name}={value}" for name, value in plan["environment"].items()],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
            "noNewPrivileges": True,
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": soft, "hard": hard}],
        },
        "mounts": [
            # Unless /tmp is named, runsc hides it under memory. It skips a type that is unknown.
            {"destination": "/tmp", "type": "as-it-is"},
            {"destination": "/dev/shm", "type": "tmpfs", "options": shm},
            {
                "destination": RUNTIME_PATH,
                "type": "bind",
                "source": GUEST_ROOT + RUNTIME_PATH,
                "options": ["rbind", "ro"],
            },
        ],
        "linux": {"seccomp": {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [at_execd]}},
    }
