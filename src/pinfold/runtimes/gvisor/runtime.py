"""The caller's side of the gVisor runtime."""

from __future__ import annotations

import json
import os
import re
import subprocess
from collections.abc import Callable
from functools import cache
from typing import Any

from pinfold.host import staged_python
from pinfold.host.doctor import Finding
from pinfold.host.ids import find_program
from pinfold.kernel import atfork, process
from pinfold.protocol import STAGED_PATH
from pinfold.rootfs.host_config import OWN_FOLDER
from pinfold.rootfs.mount import Bind, File, Subtree, System, from_row
from pinfold.rootfs.plan import Plan
from pinfold.runtimes import bubblewrap
from pinfold.runtimes.base import Runtime
from pinfold.runtimes.gvisor import launcher
from pinfold.runtimes.gvisor.launcher import GUEST_ROOT, is_guests
from pinfold.runtimes.gvisor.machine import GvisorMachine
from pinfold.spec.errors import HostError, InvalidError, printable
from pinfold.spec.limits import DEFAULT_PIDS

INSTALL = "sudo apt install runsc"
OLDEST = 20221219
MEMORY_MARGIN = 256 << 20  # For gVisor itself, and for what is taken before execd notices.
_MENDED = 20240729  # The oldest release that is known to need no help with statx or lines.
_BY_HAND = "/usr/local/bin/runsc"  # Where gVisor's own instructions put it.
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
    """The path of the newest runsc, and the date of its release."""
    paths = [find_program("runsc"), _BY_HAND if os.access(_BY_HAND, os.X_OK) else None]
    usable = []
    failure = HostError(
        f"the gvisor runtime needs runsc, which is not installed. Install it: {INSTALL}",
        "missing_program",
    )
    for path in map(os.path.realpath, filter(None, paths)):
        try:
            usable.append((path, _release(path, os.stat(path).st_mtime_ns)))
        except HostError as error:
            failure = error
    if not usable:
        raise failure
    return max(usable, key=lambda found: found[1])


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
    machine = GvisorMachine

    def require(self) -> None:
        find()
        bubblewrap.find()

    def examine(self, trial: Callable[[str], Finding], chosen: bool) -> Finding:
        try:
            path, release = find()
            found = trial("gVisor")
            found = found._replace(detail=f"runsc {release} at {path}: {found.detail}")
        except HostError:
            detail = f"no runsc of {OLDEST} or later, so --runtime gvisor is refused"
            found = Finding("gVisor", "failure", detail, INSTALL)
        spared = found.status == "failure" and not chosen
        return found._replace(status="warning") if spared else found

    def start(self, plan: Plan) -> GvisorMachine:
        runsc, release = find()
        _check(plan)
        memory, cpus, pids = plan["limits"]
        execd = staged_python.command(plan["python"])
        command = ["/runsc", *_FLAGS, "run", "--bundle=/", "pinfold"]
        if plan["guard"]:
            own = GUEST_ROOT if plan["image"] and plan["trees"]["root"]["layers"] else ""
            command = [*execd, "gvisor.setuid_guard", own, *command]
        order: bubblewrap.Order = {
            "launcher": launcher.__name__,
            "limits": (
                memory and memory + MEMORY_MARGIN,
                cpus,
                pids and _host_tasks(pids),
                _host_tasks(DEFAULT_PIDS),
            ),
            "bwrap": bubblewrap.find(),
            "command": command,
            "environment": staged_python.ENVIRONMENT,
            "capabilities": [f"CAP_{name}" for name in _RUNSC_CAPABILITIES.split()],
            "seccomp": "seccomp-userns",
        }
        config = File(json.dumps(_config(plan, execd)), "/config.json")
        etc = OWN_FOLDER if plan["etc"] else "/etc"
        preload = File(f"{STAGED_PATH}/statx.so\n", f"{etc}/ld.so.preload")
        programs = [System(runsc, "/runsc")]
        if os.path.isdir(beside := f"{os.path.dirname(runsc)}/gvisor-bin"):  # In newer releases.
            programs.append(System(beside, "/gvisor-bin"))
        mounts = {
            "runtime_mounts": [mount.row() for mount in (*programs, config)],
            "guest_mounts": [preload.row()] * (release < _MENDED and os.uname()[4] == "x86_64"),
        }
        machine = GvisorMachine.launch(plan, {**order, **mounts}, {"depth": 1 + plan["guard"]})
        lines = release < _MENDED
        machine.options = {"memory": memory, "pids": pids or DEFAULT_PIDS, "edits_lines": lines}
        return machine


RUNTIME = Gvisor


def _check(plan: Plan) -> None:
    if plan["container"] and plan["container"]["sysctls"]:
        raise InvalidError("Sysctls cannot be set under the gvisor runtime")
    if plan["single_uid_map"] and plan["user"] != (0, 0):
        raise InvalidError(
            f"under the gvisor runtime, user {plan['user'][0]}:{plan['user'][1]} needs "
            "subordinate ids, which `pinfold doctor` says how to get. Or give user 0."
        )
    for mount in map(from_row, plan["mounts"]):
        if isinstance(mount, Bind | Subtree) and not is_guests(mount.dest):
            raise InvalidError(
                f"under the gvisor runtime, nothing can be mounted at {printable(mount.dest)}: "
                "/dev, /proc and /sys are gVisor's own",
                "bad_mount",
            )


def _host_tasks(pids: int) -> int:
    """Each thread inside takes a few of the host's, and gVisor ends if it is refused one."""
    return min(4 * pids + 512, _MOST_PIDS)


def _config(plan: Plan, execd: list[str]) -> dict[str, Any]:
    """The OCI runtime configuration that starts execd."""
    capabilities = plan["capabilities"]
    soft, hard = process.getrlimit(process.RLIMIT_NOFILE)
    sizes = [
        row["size"] for _, row in plan["mounts"] if row["dest"] == "/dev/shm" and "size" in row
    ]
    shm = ["mode=1777", *(f"size={size}" for size in sizes)]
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
            "args": execd,
            "env": [f"{name}={value}" for name, value in staged_python.ENVIRONMENT.items()],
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
                "destination": STAGED_PATH,
                "type": "bind",
                "source": GUEST_ROOT + STAGED_PATH,
                "options": ["rbind", "ro"],
            },
        ],
        "linux": {"seccomp": {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [at_execd]}},
    }
