"""The setuid guard under gVisor, where the chmod that counts is runsc's.

This runs outside gVisor, as runsc's parent. See execd/setuid_guard.py for the rule and the method.
"""

from __future__ import annotations

import errno
import os
import stat

from pinfold.execd import interception
from pinfold.execd.calls import Call
from pinfold.execd.loop import READ, Loop
from pinfold.kernel import paths, process
from pinfold.kernel.libc import NUMBERS


def _chmod(own: int | None, call: Call) -> bool:
    refused = OSError(errno.EPERM, "")
    if call.number != NUMBERS["fchmod"]:
        raise refused
    with paths.Fd(os.open(f"/proc/{call.pid}/fd/{call.signed(0)}", os.O_PATH)) as fd:
        info = os.fstat(fd)
        if not stat.S_ISDIR(info.st_mode) and info.st_dev != own:
            raise refused
        paths.chmod(fd, call.args[1])
    return True


def run(own: str, *command: str) -> None:
    """Run `command`, and end with it. `own` is an overlay that is the sandbox's alone, or empty."""
    loop = Loop()
    device = os.stat(own).st_dev if own else None
    interception.load(interception.read(["setuid_guard"]))
    interception.listen(loop, lambda call: _chmod(device, call))
    child = os.posix_spawn(command[0], command, {})
    loop.watch(process.pidfd_open(child), READ, lambda _: os._exit(0))
    loop.run()
