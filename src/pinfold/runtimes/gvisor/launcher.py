"""The keeper's side of the gVisor runtime: runsc's own tree, with the sandbox's inside it."""

from __future__ import annotations

from pinfold.isolation.mount import RUNTIME_PATH, Mount, in_order
from pinfold.runtimes.launcher import Launcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.isolation.supervisor import Launch

GUEST_ROOT = "/sandbox"


def start(launch: Launch) -> int:
    launcher = Launcher(launch)

    def work() -> None:
        rows = [*launch.order["guest_mounts"], *launch.plan["mounts"]]
        guest = launcher.build(in_order(Mount(*row) for row in rows))
        launcher.confine(_jail([Mount(*row) for row in launch.order["runtime_mounts"]], guest))

    return launch.fork(work)


def is_guests(path: str) -> bool:
    """Whether gVisor would show the host's mount at `path`, and not its own."""
    return path == RUNTIME_PATH or path.split("/")[1] not in ("proc", "sys", "dev")


def _jail(own: list[Mount], guest: list[Mount]) -> list[Mount]:
    jail = [Mount("proc", "", "/proc"), Mount("dev", "", "/dev"), Mount("tmpfs", "0700", "/tmp")]
    jail += own
    for mount in guest:
        dest = (GUEST_ROOT + mount.dest).rstrip("/")
        if mount.kind in ("proc", "dev"):
            jail.append(Mount("tmpfs", "0755", dest))
        elif is_guests(mount.dest):
            jail.append(Mount(mount.kind, mount.source, dest))
        if mount.dest == RUNTIME_PATH:
            jail.append(mount)
    return jail
