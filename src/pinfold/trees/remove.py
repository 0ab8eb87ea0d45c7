"""Deleting a tree of any depth and any modes."""

from __future__ import annotations

import errno
import os

from pinfold.kernel.paths import Fd
from pinfold.spec.errors import FileError, printable
from pinfold.trees.crawl import Crawl
from pinfold.trees.failures import GONE, failure

_SWEEPS = 20


def remove_tree(path: str) -> None:
    """Remove `path` and everything in it. A missing path is fine.

    A mount point, even `path` itself, is never entered. All else is removed, and then FileError
    is raised with the code "busy".
    """
    head, name = os.path.split(os.fspath(path).rstrip("/"))
    if name in ("", ".", ".."):
        raise FileError(f"refusing to remove {printable(str(path))!r}", "invalid_argument")
    try:
        top = os.open(head or ".", os.O_PATH | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise failure(error, "remove", str(path)) from None
    with Fd(top):
        # A process that is still dying may add to a folder behind us.
        for _ in range(_SWEEPS):
            _sweep(top, name, str(path))
            if not os.access(name, os.F_OK, dir_fd=top, follow_symlinks=False):
                return
    raise FileError(f"cannot remove {printable(str(path))}: it is still being written to", "busy")


def _sweep(top: int, name: str, path: str) -> None:
    first: list[FileError] = []

    def failed(error: OSError, entry: str) -> None:
        if not first and error.errno not in (*GONE, errno.ENOTEMPTY):
            if error.errno == errno.EBUSY:
                error = OSError(errno.EBUSY, "it is a mount point")
            first.append(failure(error, "remove", path if entry == name else f"{entry} in {path}"))

    Crawl(_unlink, failed, lambda fd, entry: os.rmdir(entry, dir_fd=fd), 0o700).run(top, name)
    if first:
        raise first[0]


def _unlink(folder: int, name: str) -> bool:
    """Remove an entry. True if it is a folder that must be emptied first."""
    try:
        try:
            os.unlink(name, dir_fd=folder)
        except IsADirectoryError:
            # This also takes an empty folder of another user, which we could not open.
            os.rmdir(name, dir_fd=folder)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return True
        raise
    return False
