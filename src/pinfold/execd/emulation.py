"""Users in an image, for a caller with no subordinate ids.

There is one real id. execd's filter lets every change of ids succeed and do nothing, which is all
that package managers need. A program that checks its own uid, as PostgreSQL does, is started in a
user namespace where that one id has the wanted number, and so owns every file.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os

from pinfold.kernel import privileges
from pinfold.kernel.paths import Fd

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pinfold.execd.context import User

# What an emulated root has. Its user namespace owns no other, so they only apply to files.
_ROOTS = """
    CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETGID SETUID SETPCAP SYS_CHROOT NET_BIND_SERVICE NET_RAW
"""


def close_keys() -> None:
    """Debian shares keys with services by group. One that then seems to own a key refuses that."""
    try:
        for entry in os.scandir("/etc/ssl/private"):
            if entry.is_file(follow_symlinks=False) and entry.stat().st_mode & 0o777 == 0o640:
                os.chmod(entry, 0o600)
    except OSError:
        pass  # It has none, or they are read-only.


def spawn_as(path: str, argv: list[str], env: dict[str, str], user: User, **options: Any) -> int:
    """As `posix_spawn`, which cannot make a namespace."""
    if user.uid:
        close_keys()
    failure, tell = map(Fd, os.pipe())
    with failure:
        with tell:
            if (pid := os.fork()) == 0:
                try:
                    try:
                        _become(user, **options)
                        os.execve(path, argv, env)
                    except BaseException as error:
                        os.write(tell, bytes([getattr(error, "errno", 0) or errno.EIO]))
                finally:
                    os._exit(127)
        said = os.read(failure, 1)
    if said:
        raise OSError(said[0], os.strerror(said[0]))
    return pid


def _become(
    user: User,
    file_actions: list[tuple[Any, ...]],
    setsigdef: tuple[int, ...],
    setsid: bool = False,
    setpgroup: int = 0,
) -> None:
    privileges.become_only_user(user.uid, user.gid)
    privileges.keep_only(_ROOTS.split())  # Any other user loses them at exec.
    _signal.set_wakeup_fd(-1)
    for number in setsigdef:
        _signal.signal(number, _signal.SIG_DFL)
    if setsid:
        os.setsid()
    else:
        os.setpgid(0, setpgroup)
    for kind, *values in file_actions:
        if kind == os.POSIX_SPAWN_OPEN:
            os.dup2(os.open(values[1], values[2]), values[0])
        else:
            os.set_inheritable(os.dup2(*values), True)
