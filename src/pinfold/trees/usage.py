"""How much disk a tree takes."""

from __future__ import annotations

import errno
import os
import stat

from pinfold.kernel.paths import AT_FDCWD, RESOLVE_NO_SYMLINKS, Fd, openat2
from pinfold.trees.crawl import Crawl
from pinfold.trees.failures import GONE, failure


def usage(paths: list[str]) -> int:
    """Bytes allocated under `paths`, at any depth, counting hard links once.

    What vanishes meanwhile, other mounts and other users' closed folders are left out. The paths
    are real ones, so a link on the way is a sandbox's doing, and is not followed.
    """
    total = 0
    seen: set[tuple[int, int]] = set()

    def visit(folder: int, name: str) -> bool:
        nonlocal total
        info = os.lstat(name, dir_fd=folder)
        is_folder = stat.S_ISDIR(info.st_mode)
        if is_folder or info.st_nlink > 1:
            if (info.st_dev, info.st_ino) in seen:
                return False
            seen.add((info.st_dev, info.st_ino))
        total += info.st_blocks * 512
        return is_folder

    def failed(error: OSError, name: str) -> None:
        if error.errno not in (*GONE, errno.EXDEV, errno.EACCES):
            raise failure(error, "measure", name)

    for path in paths:
        try:
            # Starting from inside lets the path itself be a mount point.
            head, name = (path, ".") if os.path.isdir(path) else os.path.split(path)
            top = openat2(AT_FDCWD, head, os.O_PATH | os.O_DIRECTORY, RESOLVE_NO_SYMLINKS)
        except OSError as error:
            failed(error, path)
            continue
        with Fd(top):
            Crawl(visit, failed).run(top, name)
    return total
