"""The setuid guard under gVisor, where the chmod that counts is runsc's.

This runs outside gVisor, as runsc's parent. See execd/setuid_guard.py for the rule and the method.
"""

from __future__ import annotations

import errno
import os
import stat

from pinfold.execd.loop import READ, Loop
from pinfold.execd.setuid_guard import ChmodFilter
from pinfold.kernel import paths, process
from pinfold.kernel.libc import NUMBERS


class _RunscGuard(ChmodFilter):
    def __init__(self, loop: Loop, own: str) -> None:
        self._own = os.stat(own).st_dev if own else None
        super().__init__(loop)

    def _chmod(self, pid: int, number: int, args: list[int]) -> None:
        refused = OSError(errno.EPERM, "")
        if number != NUMBERS["fchmod"]:
            raise refused
        with paths.Fd(os.open(f"/proc/{pid}/fd/{args[0] % 2**32}", os.O_PATH)) as fd:
            info = os.fstat(fd)
            if not stat.S_ISDIR(info.st_mode) and info.st_dev != self._own:
                raise refused
            paths.chmod(fd, args[1])


def run(own: str, *command: str) -> None:
    """Run `command`, and end with it. `own` is an overlay that is the sandbox's alone, or empty."""
    loop = Loop()
    _RunscGuard(loop, own)
    child = os.posix_spawn(command[0], command, {})
    loop.watch(process.pidfd_open(child), READ, lambda _: os._exit(0))
    loop.run()
