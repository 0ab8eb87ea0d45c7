"""Keeps setuid and setgid programs out of the host's folders when root runs Pinfold.

What such a sandbox writes in a shared folder is root's on the host, where any user could run it.
A filter cannot tell one file from another, and package managers do set these bits inside an image.
So the filter refers each such chmod to execd, which does it on the caller's behalf if it is on a
folder or in the sandbox's own root, and refuses it otherwise. The call itself never goes ahead, so
changing a path after the check gains nothing.
"""

from __future__ import annotations

import errno
import os
import stat

from pinfold.execd.calls import Call, field
from pinfold.execd.context import Context
from pinfold.kernel import paths
from pinfold.kernel.libc import NUMBERS


class SetuidGuard:
    def __init__(self, context: Context) -> None:
        self._context = context
        context.check_setuid = self._check
        self._own_mount = _mount_id(context.whole.fd) if context.image else None

    def chmod(self, call: Call) -> bool:
        try:
            start, rest, mode = _target(call)
        except PermissionError:  # Without CAP_SYS_PTRACE, only its own user can read a process.
            with call.user(self._context):
                start, rest, mode = _target(call)
        with (
            start,
            call.user(self._context),
            paths.Fd(os.open(rest, os.O_PATH, dir_fd=start) if rest else os.dup(start)) as fd,
        ):
            self._context.chmod(fd, mode)
        return True

    def _check(self, fd: int) -> None:
        if not stat.S_ISDIR(os.fstat(fd).st_mode) and _mount_id(fd) != self._own_mount:
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))


def _target(call: Call) -> tuple[paths.Fd, bytes, int]:
    """Where the caller's path starts, the rest of it, and the mode."""
    if call.number == NUMBERS["fchmod"]:
        path, mode = b"/proc/%d/fd/%d" % (call.pid, call.signed(0)), call.args[1]
    elif call.number == NUMBERS["fchmodat"]:
        path, mode = call.path(call.signed(0), 1), call.args[2]
    else:
        path, mode = call.path(paths.AT_FDCWD, 0), call.args[1]
    parts = path.split(b"/")
    at = 5 if parts[3] == b"fd" else 4
    start = paths.Fd(os.open(b"/".join(parts[:at]), os.O_PATH))
    return start, b"/".join(parts[at:]).lstrip(b"/"), mode


def _mount_id(fd: int) -> int:
    return field(f"/proc/self/fdinfo/{fd}", "mnt_id:")[0]
