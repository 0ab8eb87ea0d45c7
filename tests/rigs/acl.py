"""ACLs as the kernel stores them, so that the tests need no setfacl."""

import os
import struct

from tests.support import need

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"


def grant(path, uid, kind=ACCESS):
    """Let `uid` read and write, and the file's group nothing. Its mode then shows 660."""
    entries = [(1, 6, -1), (2, 6, uid), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
    if kind == DEFAULT:
        entries[0] = (1, 7, -1)
    try:
        os.setxattr(path, kind, b"\2\0\0\0" + b"".join(struct.pack("<HHi", *e) for e in entries))
    except OSError as error:
        need(False, f"this file system has no ACLs: {error}")


def identity(path):
    """All that a file has, apart from its content, its times and its inode."""
    info = os.lstat(path)
    attributes = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return oct(info.st_mode), info.st_uid, info.st_gid, info.st_nlink, attributes
