"""The two ways to give a file new content: as a new inode that is made like it, or in place."""

from __future__ import annotations

import errno
import os

ACL = "system.posix_acl_access"
OVERFLOW_ID = 65534  # How an id from outside our user namespace shows.
# These vouch for the old content, and the kernel drops or renews them on any write.
_OF_CONTENT = ("security.capability", "security.ima", "security.evm")
_CHUNK = 1 << 20


def _attribute_names(file: str | int, skip: tuple[str, ...]) -> list[str]:
    try:
        return [name for name in os.listxattr(file) if not name.startswith(_OF_CONTENT + skip)]
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return []


def without_acl(mode: int, acl: bytes) -> int:
    """With an ACL, a mode's group bits are its mask. Without, they must be the group's own."""
    entries = [acl[at : at + 8] for at in range(4, len(acl), 8)]
    group = next((entry[2] for entry in entries if entry[0] == 4), 0)  # ACL_GROUP_OBJ
    return mode & (~0o070 | group << 3)


def inherit(old: int, new: int, mode: int, skip: tuple[str, ...] = ()) -> bool:
    """Give `new` this mode, and the owner and extended attributes of `old`, which may be O_PATH.

    False if some of that cannot be given. `new` then has the rest, and no more rights for a group.
    Attributes that start with one of `skip` are left as they are.
    """
    source, info, whole = f"/proc/self/fd/{old}", os.fstat(old), True
    names, present = _attribute_names(source, skip), _attribute_names(new, skip)
    if ACL in present and ACL not in names:
        os.removexattr(new, ACL)  # It came from the directory's default ACL.
    # "user." goes before "system.": an ACL sets the mode, which may take away our right to write.
    for name in sorted(names, reverse=True):
        value = b""
        try:
            value = os.getxattr(source, name)
            if name not in present or os.getxattr(new, name) != value:
                os.setxattr(new, name, value)
        except OSError:  # Such as an ACL that names an id from outside our user namespace.
            mode, whole = without_acl(mode, value) if name == ACL else mode, False
    os.fchmod(new, mode)
    # Without the right to give a file away, its group may still be ours to keep.
    for ids in ((-1, info.st_gid), (info.st_uid, -1)):
        try:
            os.fchown(new, *ids)
        except OSError:
            whole = False
    return whole


def _copy(source: int, start: int, target: int, offset: int, end: int) -> None:
    while offset < end and (data := os.pread(source, min(_CHUNK, end - offset), start + offset)):
        offset += os.pwrite(target, data, offset)


def overwrite(target: int, source: int, size: int, start: int = 0) -> None:
    """Make the content of `target` the `size` bytes at `start` in `source`, and sync it."""
    before = os.fstat(target).st_size
    try:  # What it grows by goes first, so that a full disk leaves it as it was.
        _copy(source, start, target, before, size)
    except OSError:
        os.ftruncate(target, before)
        raise
    _copy(source, start, target, 0, min(before, size))
    if size < before:
        os.ftruncate(target, size)
    sync(target)


def sync(fd: int) -> None:
    """/proc cannot sync a file, nor some file systems a directory, which is no failure."""
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
