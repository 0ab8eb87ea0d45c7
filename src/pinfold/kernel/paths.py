"""Path resolution that the kernel confines to a folder."""

from __future__ import annotations

import errno
import os

from pinfold.kernel.libc import syscall, words

RESOLVE_NO_XDEV = 0x01
RESOLVE_NO_MAGICLINKS = 0x02
RESOLVE_NO_SYMLINKS = 0x04
RESOLVE_BENEATH = 0x08
RESOLVE_IN_ROOT = 0x10
RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2
AT_FDCWD = -100

# Passed as a call's sixth argument, where it has no use for one. execd's own filter lets
# calls that carry it through (see execd/interception.py); everywhere else the kernel ignores it.
cookie = [0]


class Fd(int):
    """A descriptor that `with` closes."""

    def __enter__(self) -> int:
        return int(self)

    def __exit__(self, *_: object) -> None:
        os.close(self)


def c_path(path: str | bytes) -> bytes:
    raw = os.fsencode(path)
    if b"\0" in raw:  # C would stop there, and act on a different path.
        raise OSError(errno.EINVAL, "the path contains a NUL byte")
    return raw


def openat2(dir_fd: int, path: str | bytes, flags: int, resolve: int, mode: int = 0) -> int:
    """Open `path` under the `resolve` rules, close-on-exec and never through a magic link.

    With RESOLVE_BENEATH, a path that leaves `dir_fd` raises EXDEV.
    """
    how = words(8, flags | os.O_CLOEXEC, mode, resolve | RESOLVE_NO_MAGICLINKS)
    raw = c_path(path)
    for _ in range(1000):
        try:
            return syscall("openat2", dir_fd, raw, how, len(how), 0, *cookie)
        except BlockingIOError:
            # A rename or mount anywhere on the machine raced with a ".." in this path.
            continue
    raise OSError(errno.EAGAIN, "the path kept changing while it was being opened")


def renameat2(old_dir: int, old: str | bytes, new_dir: int, new: str | bytes, flags: int) -> None:
    syscall("renameat2", old_dir, c_path(old), new_dir, c_path(new), flags, *cookie)


def rename(old_dir: int, old: str, new_dir: int, new: str, flags: int) -> None:
    """As `renameat2`. Where RENAME_NOREPLACE is not taken, as on NFS, it is kept in two steps."""
    try:
        renameat2(old_dir, old, new_dir, new, flags)
    except OSError as error:
        if error.errno != errno.EINVAL or flags != RENAME_NOREPLACE:
            raise
        try:
            os.lstat(new, dir_fd=new_dir)
        except FileNotFoundError:
            renameat2(old_dir, old, new_dir, new, 0)
        else:
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST)) from None


def chmod(fd: int, mode: int) -> None:
    """Change the mode of what `fd` refers to, even with O_PATH, and past the setuid guard."""
    syscall("fchmodat", AT_FDCWD, b"/proc/self/fd/%d" % fd, mode & 0o7777, 0, 0, *cookie)


def sync_directory(path: str) -> None:
    with Fd(os.open(path, os.O_RDONLY)) as fd:
        os.fsync(fd)


def syncfs(fd: int) -> None:
    syscall("syncfs", fd)
