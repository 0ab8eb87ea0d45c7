"""What execd needs from its kernel that not every kernel gives in Linux's way."""

from __future__ import annotations

import os

from pinfold.execd.jobs import Job, Marks
from pinfold.execd.limits import LimitMonitor
from pinfold.kernel import paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.execd.loop import Loop
    from pinfold.execd.relay import Relay
    from pinfold.execd.terminal import Pty
    from pinfold.protocol import ops


class Platform:
    """Linux. For another kernel, the setup names a module whose `create` gives a subclass."""

    openat = staticmethod(paths.openat2)
    shows_attributes = True  # Of the host's files.
    relay: Relay | None = None

    def __init__(self, loop: Loop, setup: ops.Setup, fds: list[int], oom_score: int | None) -> None:
        self.marks = Marks(oom_score)
        self.jobs: dict[int, Job] = {}  # By pid, while they run.
        counters = dict(zip(setup["counters"], map(os.dup, fds), strict=True))
        self.limits = LimitMonitor(loop, self.jobs, counters, setup["largest_file"])

    def renew(self, setup: ops.Setup) -> None:
        self.limits.limit_files(setup["largest_file"])

    def chmod(self, fd: int, mode: int) -> None:
        paths.chmod(fd, mode)

    def pty(self, request: ops.TerminalSettings) -> Pty:
        from pinfold.execd.terminal import Pty

        return Pty(request)
