"""The keeper's side of the namespaces runtime: we mount for a zygote's fork, or use bubblewrap."""

from __future__ import annotations

import os

from pinfold.host.ids import MISSING_BUBBLEWRAP
from pinfold.kernel.mounts import has_mount_setattr
from pinfold.rootfs.mount import Mount, from_row
from pinfold.runtimes.launcher import Launcher, outer_namespace
from pinfold.runtimes.namespaces import zygote
from pinfold.runtimes.namespaces.root import Root
from pinfold.spec.errors import HostError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.keeper.supervisor import Launch, Supervisor

_LACKING = (
    "bubblewrap starts this sandbox, so the image gets no setuid programs such as sudo, no ping or "
    "low ports for its other users, no tracing of them, no eth0 and little of /sys. "
    "The default runtime has them on Linux 5.12 or later; no_new_privileges does without."
)


def prepare(supervisor: Supervisor, python: str, idmapped: bool, staged: bool) -> None:
    """Start the zygote for a launch that is still being planned. If it fails, so will that."""
    outer = has_mount_setattr() and outer_namespace(supervisor.ids, idmapped, staged, True)
    if outer:
        zygote.running(supervisor, (outer, python), idmapped, os.devnull)


def start(launch: Launch) -> int:
    launcher = Launcher(launch, launch.order["direct"])
    outer, userns = launcher.spaces.outer, launcher.spaces.sandbox

    def build() -> list[Mount]:
        return launcher.build([from_row(row) for row in launch.plan["mounts"]])

    if not launcher.direct or outer is None or userns is None:
        if not launch.order["bwrap"]:
            reason = f"this machine does not let Pinfold mount by itself, so {MISSING_BUBBLEWRAP}"
            raise HostError(reason, "missing_program")
        if launch.plan["container"] and launch.plan["container"]["sysctls"]:
            raise HostError("Sysctls cannot be set where bubblewrap starts sandboxes")
        notices = [_LACKING] * launch.plan["setuid"]
        return launch.fork(lambda: launcher.confine(launcher.with_sysfs(build(), False), notices))

    def work() -> None:
        mounts = build()
        namespace = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        pid, views = fork.wait()
        launch.report(launcher.made)
        os.write(launch.info_fd, b'{"child-pid": %d, "forked": true}' % pid)
        try:
            mounts = launcher.with_sysfs(mounts, "sysfs" in views)
            Root(views, launcher.spare, launch.plan).enter(mounts)
            zygote.send(fork.socket, b"+", [namespace])
        except Exception as error:  # After the report, the log is what the caller reads.
            os.write(2, os.fsencode(f"{error}\n"))

    fork = zygote.Fork(launch, outer, userns)
    try:
        return launch.fork(work)
    finally:
        fork.close()
