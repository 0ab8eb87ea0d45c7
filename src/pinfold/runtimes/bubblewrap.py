"""A plan as bubblewrap's arguments. Only options that bubblewrap 0.6 has are used."""

from __future__ import annotations

from pinfold.host.apparmor import find_bubblewrap
from pinfold.host.ids import MISSING_BUBBLEWRAP
from pinfold.rootfs.mount import (
    Dev,
    Device,
    Empty,
    File,
    FromHost,
    Mount,
    Proc,
    ReadOnly,
    Symlink,
    System,
    Tmpfs,
)
from pinfold.spec.errors import HostError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypedDict

    from pinfold.rootfs.plan import Plan

    class Order(TypedDict):
        """What a runtime that uses bubblewrap sends to the keeper, beside the plan."""

        launcher: str
        limits: tuple[int | None, float | None, int | None, int]  # As `cgroups.Parent.create` has.
        bwrap: str
        command: list[str]
        environment: dict[str, str]
        capabilities: list[str]
        seccomp: str  # A filter of the staged Python's.


def find() -> str:
    if path := find_bubblewrap():
        return path
    raise HostError(MISSING_BUBBLEWRAP, "missing_program")


def confining(plan: Plan, capabilities: list[str], seccomp: int, info: int) -> list[str]:
    """The options for the namespaces of `plan`."""
    # No --new-session: the launcher has already left the caller's terminal, and a single process
    # group lets the keeper kill a sandbox that is only half started.
    args = ["--die-with-parent", "--as-pid-1", "--hostname", plan["hostname"]]
    args += ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    if not plan["host_network"]:
        args.append("--unshare-net")
    if plan["single_uid_map"]:
        uid, gid = plan["user"]
        args += ["--unshare-user", "--uid", str(uid), "--gid", str(gid)]
    args += ["--seccomp", str(seccomp), "--info-fd", str(info), "--cap-drop", "ALL"]
    for capability in capabilities:
        args += ["--cap-add", capability]
    return args


def mounting(mounts: list[Mount], hold: Callable[[str], int], writable_dev: bool) -> list[str]:
    """The options for `mounts`. `hold` gives a descriptor from which to read a file's content."""
    args: list[str] = []
    bound: list[str] = []
    sealed = ["/dev"] * (not writable_dev) + ["/"] * (mounts[0].dest != "/")
    for mount in mounts:
        if isinstance(mount, File):
            # On the fresh root a copy will do, and costs less than a mount.
            option = "--ro-bind-data" if mount.dest.startswith(tuple(bound)) else "--file"
            args += ["--perms", "0644", option, str(hold(mount.content)), mount.dest]
        elif isinstance(mount, FromHost):
            option = "--ro-bind" if isinstance(mount, System | ReadOnly) else "--bind"
            if isinstance(mount, Device):
                option = "--dev-bind"
            args += [option, mount.source, mount.dest]
            bound.append(mount.dest.rstrip("/") + "/")
        elif isinstance(mount, Symlink):
            args += ["--symlink", mount.target, mount.dest]
        elif isinstance(mount, Empty):
            args += ["--tmpfs", mount.dest]
            sealed.append(mount.dest)
        elif isinstance(mount, Tmpfs):
            args += ["--perms", f"{mount.mode:04o}", "--tmpfs", mount.dest]
        else:
            args += [{Proc: "--proc", Dev: "--dev"}[type(mount)], mount.dest]
            bound += ["/proc/"] * isinstance(mount, Proc)
    for place in sealed:
        args += ["--remount-ro", place]
    return [*args, "--chdir", "/"]
