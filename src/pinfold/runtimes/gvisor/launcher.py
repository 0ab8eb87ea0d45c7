"""The keeper's side of the gVisor runtime: runsc's own tree, with the sandbox's inside it."""

from __future__ import annotations

from pinfold.protocol import STAGED_PATH
from pinfold.rootfs.mount import Dev, Mount, Proc, Tmpfs, from_row, in_order
from pinfold.runtimes.launcher import Launcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.keeper.supervisor import Launch

GUEST_ROOT = "/sandbox"
JAIL = "/dev/.jail"  # What a plan mounts below this is for runsc itself.


def start(launch: Launch) -> int:
    launcher = Launcher(launch)

    def work() -> None:
        rows = [*launch.order["guest_mounts"], *launch.plan["mounts"]]
        guest = launcher.build(in_order(map(from_row, rows)))
        launcher.confine(_jail([from_row(row) for row in launch.order["runtime_mounts"]], guest))

    return launch.fork(work)


def is_guests(path: str) -> bool:
    """Whether gVisor would show the host's mount at `path`, and not its own."""
    return path == STAGED_PATH or path.split("/")[1] not in ("proc", "sys", "dev")


def _jail(own: list[Mount], guest: list[Mount]) -> list[Mount]:
    # runsc can mount a /proc of its own only while one is wholly uncovered.
    jail = [Proc("/proc"), Proc("/whole-proc"), Dev("/dev"), Tmpfs(0o700, "/tmp")]
    jail += own
    for mount in guest:
        dest = (GUEST_ROOT + mount.dest).rstrip("/")
        if isinstance(mount, Proc | Dev):
            jail.append(Tmpfs(0o755, dest))
        elif is_guests(mount.dest):
            jail.append(mount.at(dest))
        elif mount.dest.startswith(f"{JAIL}/"):
            jail.append(mount.at(mount.dest.removeprefix(JAIL)))
    if all(mount.dest != STAGED_PATH for mount in jail):
        jail += [mount for mount in guest if mount.dest == STAGED_PATH]
    return jail
