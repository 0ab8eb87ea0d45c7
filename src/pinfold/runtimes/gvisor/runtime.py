"""The caller's side of the gVisor runtime."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from pinfold.execd.gvisor.supervisor import GUEST_NAMESPACE_FD
from pinfold.host import staged_python
from pinfold.host.doctor import Finding
from pinfold.kernel import process
from pinfold.protocol import STAGED_PATH, link
from pinfold.rootfs.host_config import OWN_FOLDER
from pinfold.rootfs.mount import Bind, File, Mount, ReadOnly, Subtree, Writable, from_row
from pinfold.rootfs.plan import Plan
from pinfold.runtimes import bubblewrap
from pinfold.runtimes.base import Runtime
from pinfold.runtimes.gvisor import launcher
from pinfold.runtimes.gvisor.launcher import GUEST_ROOT, JAIL, is_guests
from pinfold.runtimes.gvisor.machine import SAVING, GvisorMachine
from pinfold.runtimes.gvisor.runsc import INSTALL, MODERN, NEWER, OLDEST, cpu_features, find
from pinfold.spec.errors import HostError, InvalidError, printable
from pinfold.spec.limits import DEFAULT_PIDS

MEMORY_MARGIN = 256 << 20  # For gVisor itself, and for what is taken before execd notices.
_MOST_PIDS = 4 * 1024 * 1024
# runsc's own, within the sandbox's user namespace. It drops most before any command runs.
_RUNSC_CAPABILITIES = """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID SETGID SETUID SETPCAP
    SYS_ADMIN SYS_CHROOT SYS_PTRACE
"""
# It then also makes a user namespace, and mapping root into one takes the last.
_FOR_OWN_STACK = ["CAP_NET_ADMIN", "CAP_NET_BIND_SERVICE", "CAP_NET_RAW", "CAP_SETFCAP"]
_FLAGS = (
    "--root=/tmp",
    "--ignore-cgroups",
    "--oci-seccomp",
    # Snapshots, change lists and the user read the tree from outside, so nothing is held back.
    "--overlay2=none",
    "--file-access=shared",
)
# "host" is the host's sockets, but of the sandbox's network namespace, where the gateway listens.
_STACKS = {"host": ["--network=host"], "own": ["--network=sandbox", "--net-disconnect-ok"]}


class Gvisor(Runtime):
    machine = GvisorMachine

    def require(self) -> None:
        find()
        bubblewrap.find()

    def examine(self, trial: Callable[[str], Finding]) -> Finding:
        try:
            path, release, _ = find()
            found = trial("gVisor")
            live = "with live forks" if release >= MODERN else f"live forks need {MODERN}"
            return found._replace(detail=f"runsc {release} at {path}: {found.detail}; {live}")
        except HostError:
            detail = f"no runsc of {OLDEST} or later, so --runtime gvisor is refused"
            return Finding("gVisor", "failure", detail, INSTALL)

    def why_not_resumable(self, made_by: Mapping[str, Any]) -> str | None:
        if (version := find().version) != made_by["runsc"]:
            return (
                f"runsc {printable(made_by['runsc'], 80)} saved it, and this is {version}; "
                "PINFOLD_RUNSC can name the other"
            )
        if missing := set(made_by["cpu"]) - set(cpu_features()):
            return f"this CPU lacks {printable(', '.join(sorted(missing)), 200)}, which it had"
        return None

    def start(self, plan: Plan) -> GvisorMachine:
        runsc, release, version = find()
        _check(plan)
        memory, cpus, pids = plan["limits"]
        unsavable = _why_unsavable(plan, release)
        if plan["checkpoint"] and unsavable:
            raise InvalidError(f"cannot resume processes: {unsavable}", "live_unsupported")
        linked, etc = not unsavable, OWN_FOLDER if plan["etc"] else "/etc"
        command = _command(plan, "own" if linked else "host")
        added: list[Mount] = [ReadOnly(runsc, f"{JAIL}/runsc")]
        if os.path.isdir(beside := f"{os.path.dirname(runsc)}/gvisor-bin"):  # In newer releases.
            added.append(ReadOnly(beside, f"{JAIL}/gvisor-bin"))
        if linked:
            added += _for_checkpoints(plan)
            added.append(File(f"nameserver {link.GATEWAY_ADDRESS}\n", f"{etc}/resolv.conf"))
        plan = _with(plan, added)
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
            "capabilities": [f"CAP_{name}" for name in _RUNSC_CAPABILITIES.split()]
            + _FOR_OWN_STACK * linked,
            "seccomp": "seccomp-userns",
        }
        config = File(json.dumps(_config(plan, linked)), "/config.json")
        preload = File(f"{STAGED_PATH}/statx.so\n", f"{etc}/ld.so.preload")
        mounts = {
            "runtime_mounts": [config.row()],
            "guest_mounts": [preload.row()] * (release < MODERN and os.uname()[4] == "x86_64"),
        }
        state = {"depth": 1 + (command[0] != "/runsc"), "runsc": version, "unsavable": unsavable}
        machine = GvisorMachine.launch(plan, {**order, **mounts}, state)
        machine.options = {"memory": memory, "pids": pids or DEFAULT_PIDS}
        machine.options |= {"edits_lines": release < MODERN, "linked": linked}
        return machine


RUNTIME = Gvisor


def _why_unsavable(plan: Plan, release: int) -> str:
    """Only gVisor's own network stack can be saved, and it is used wherever this is empty."""
    if release < MODERN:
        return f"runsc {release} is too old for that. {NEWER}"
    if plan["host_network"]:
        return "the sandbox is on the host's network"
    # Its programs expect to find their addresses on their own devices.
    return "the sandbox is a Docker container" if plan["container"] else ""


def _command(plan: Plan, stack: str) -> list[str]:
    runsc = ["/runsc", *_FLAGS, *_STACKS[stack]]
    action = "restore --image-path=/image" if plan["checkpoint"] else "run"
    action += " --bundle=/ pinfold"
    if stack == "host" and not plan["guard"]:
        return runsc + action.split()
    own = GUEST_ROOT if plan["image"] and plan["trees"]["root"]["layers"] else "on"
    how = own if plan["guard"] else "off", stack, action
    return [*staged_python.command(plan["python"]), "gvisor.supervisor", *how, *runsc]


def _for_checkpoints(plan: Plan) -> list[Mount]:
    os.mkdir(saving := f"{plan['scratch']}{SAVING}")
    os.chmod(saving, 0o777)  # runsc's ids may not be ours. Nobody else can get to it.
    added: list[Mount] = [Writable(saving, JAIL + SAVING)]
    if saved := plan["checkpoint"]:
        added += [
            ReadOnly(f"{saved}/image", f"{JAIL}/image"),
            ReadOnly(f"{saved}/python", STAGED_PATH),
            ReadOnly(plan["python"], JAIL + STAGED_PATH),
        ]
    return added


def _with(plan: Plan, added: list[Mount]) -> Plan:
    sources = {m.source: os.stat(m.source) for m in added if isinstance(m, Bind)}
    owners = {path: (info.st_uid, info.st_gid) for path, info in sources.items()}
    kept = [row for row in plan["mounts"] if all(row[1]["dest"] != new.dest for new in added)]
    mounts = kept + [mount.row() for mount in added]
    return {**plan, "mounts": mounts, "owners": owners | plan["owners"]}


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


def _config(plan: Plan, linked: bool) -> dict[str, Any]:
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
            "args": staged_python.command(plan["python"]),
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
        "linux": {
            "seccomp": {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [at_execd]},
            "namespaces": [{"type": "network", "path": f"/proc/1/fd/{GUEST_NAMESPACE_FD}"}]
            * linked,
        },
    }
