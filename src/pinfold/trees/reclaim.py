"""Giving a workspace's owner what a sandbox's other users left in it."""

from __future__ import annotations

import errno
import os
import stat

from pinfold.kernel.paths import Fd
from pinfold.trees.crawl import Crawl, open_here
from pinfold.trees.failures import GONE, failure

_NOT_OURS = (*GONE, errno.EXDEV, errno.EACCES, errno.EPERM, errno.EINVAL)


def reclaim(path: str, uid: int, gid: int, first: int, last: int, since: int = 0) -> None:
    """Give `uid`:`gid` every entry whose uid or gid lies in `first`..`last`, on `path`'s mount.

    Entries that last changed before `since`, in nanoseconds, are someone else's doing and are left.
    The kernel clears the setuid and setgid bits of a program as it changes hands.
    """
    problems: list[Exception] = []

    def stray(info: os.stat_result) -> bool:
        in_range = first <= info.st_uid <= last or first <= info.st_gid <= last
        return in_range and info.st_ctime_ns >= since and (info.st_uid, info.st_gid) != (uid, gid)

    def visit(folder: int, name: str) -> bool:
        info = os.lstat(name, dir_fd=folder)
        if stray(info):
            handle = open_here(folder, name)
            try:
                now = os.fstat(handle)  # The name may have been given to another file.
                if stray(now):
                    # A group outside our namespace shows as 65534, and is not a sandbox's doing.
                    # Setting the ids that it seems to have fails in just that case.
                    os.chown(f"/proc/self/fd/{handle}", now.st_uid, now.st_gid)
                    os.chown(f"/proc/self/fd/{handle}", uid, gid)
            except OSError as error:
                failed(error, name)
            finally:
                os.close(handle)
        return stat.S_ISDIR(info.st_mode)

    def failed(error: OSError, name: str) -> None:
        if not problems and error.errno not in _NOT_OURS:
            problems.append(failure(error, "take back", f"{name} in {path}"))

    try:
        top = os.open(path, os.O_PATH | os.O_DIRECTORY)
    except OSError as error:
        failed(error, ".")
    else:
        with Fd(top):
            Crawl(visit, failed).run(top, ".")
    if problems:
        raise problems[0]
