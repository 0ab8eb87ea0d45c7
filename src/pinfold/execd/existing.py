"""A file that is about to get new content, by `write` or by a patch.

The rule is that of a shell's `>`: the file's own permissions decide, and it keeps all that it had.
Renaming a new file over it is atomic, so that is done whenever nothing else would show it.
"""

from __future__ import annotations

import errno
import os
import stat

from pinfold.execd.root import Root, staged_name
from pinfold.kernel.paths import Fd
from pinfold.kernel.rewrite import inherit
from pinfold.protocol import Refusal

# What a rename says of a file that can only be written: it is a mount, or in a sticky directory.
CANNOT_RENAME = (errno.EBUSY, errno.EPERM, errno.EACCES)


def open_in_place(folder: int, name: str) -> Fd:
    # With O_CREAT, as from a shell, the kernel also applies fs.protected_regular.
    flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    fd = Fd(os.open(name, flags, 0o666, dir_fd=folder))
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise Refusal("not_a_file", f"{name}: is a device, a socket or a FIFO")
    return fd


def require_writable(folder: int, name: str) -> None:
    # Opening it would copy it out of a lower layer, so that is done only to learn the reason.
    if not os.access(name, os.W_OK, dir_fd=folder):
        os.close(open_in_place(folder, name))


def can_replace(root: Root, folder: int, name: str, staged: int, mode: int) -> bool:
    """Make `staged` like the file `name`, with `mode`. False if that must be written in place."""

    def lossless() -> bool:
        with Fd(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)) as old:
            return inherit(old, staged, mode) and os.fstat(old).st_nlink == 1 and root.shows(old)

    links = os.lstat(name, dir_fd=folder).st_nlink
    if lossless():
        return True
    try:
        os.close(open_in_place(folder, name))
    except OSError as error:
        # An overlay cannot copy up a file of an id that it does not know, but can replace it.
        return error.errno == errno.EOVERFLOW
    # Layers share files by hard links, which the copy that opening has made no longer has.
    return links > 1 and lossless()


def spare_file() -> int:
    """A file with no name, for content that has no room beside its place."""
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
    path = f"{'/tmp' if os.access('/tmp', os.W_OK) else '/dev/shm'}/{staged_name()}"
    fd = os.open(path, flags, 0o600)
    os.unlink(path)
    return fd
