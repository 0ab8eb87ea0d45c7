"""The keeper's side of the namespaces runtime: execd is a zygote's fork, or bubblewrap's child."""

from __future__ import annotations

import os

from pinfold.rootfs.mount import from_row
from pinfold.runtimes import bubblewrap
from pinfold.runtimes.launcher import Launcher
from pinfold.runtimes.namespaces import zygote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.keeper.supervisor import Launch


def start(launch: Launch) -> int:
    launcher = Launcher(launch)
    fork = zygote.order(launch, launcher.spaces.sandbox)

    def work() -> None:
        mounts = launcher.build([from_row(row) for row in launch.plan["mounts"]])
        if fork and (forked := zygote.await_fork(fork)):
            passed = [forked[1], fork.fileno(), os.dup(fork.fileno())]
            options = bubblewrap.for_fork(*passed)
            launcher.execute(options, mounts, bubblewrap.NOTHING, passed, init=forked[0])
        else:
            launcher.confine(mounts)

    try:
        return launch.fork(work)
    finally:
        if fork:
            fork.close()
