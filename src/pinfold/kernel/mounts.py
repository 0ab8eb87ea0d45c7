"""Namespaces and mounts."""

from __future__ import annotations

import errno
import os

from pinfold.kernel.libc import syscall, words
from pinfold.kernel.paths import AT_FDCWD, Fd, cookie

CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

_NS_GET_USERNS = 0xB701
MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_REC = 0x4000
MS_UNBINDABLE = 0x20000
MS_PRIVATE = 0x40000
MS_SLAVE = 0x80000

_AT_EMPTY_PATH = 0x1000
_AT_RECURSIVE = 0x8000
_OPEN_TREE_CLONE = 0x1
_MOVE_MOUNT_F_EMPTY_PATH = 0x4
_MOVE_MOUNT_T_EMPTY_PATH = 0x40
_MOUNT_ATTR_IDMAP = 0x100000
_FSCONFIG_SET_STRING, _FSCONFIG_CMD_CREATE = 1, 6
_CLOEXEC = 0x1  # Of fsopen and fsmount.
_MNT_DETACH = 0x2

# A mount's attributes.
RDONLY, NOSUID, NODEV, NOEXEC = 0x1, 0x2, 0x4, 0x8


def unshare(flags: int) -> None:
    syscall("unshare", flags, 0, 0, 0, 0, *cookie)


def setns(fd: int, kind: int) -> None:
    syscall("setns", fd, kind)


def join_owner(namespace: int) -> None:
    """Enter the user namespace that owns another, unless that is ours."""
    with Fd(syscall("ioctl", namespace, _NS_GET_USERNS, 0)) as owner:
        if not os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user")):
            setns(owner, CLONE_NEWUSER)


def mount(kind: str | None, target: str, flags: int, options: str = "") -> None:
    name = kind.encode() if kind else None
    syscall("mount", name, os.fsencode(target), name, flags, options.encode())


def unshare_mounts(propagation: int = MS_PRIVATE) -> None:
    """Take a mount namespace of our own, from which no mount reaches another."""
    unshare(CLONE_NEWNS)
    mount(None, "/", MS_REC | propagation)


def open_tree(fd: int) -> int:
    """A detached copy of the mounts at and under `fd`."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE
    return syscall("open_tree", fd, b"", flags)


def idmap(tree: int, userns: int, recursive: bool) -> None:
    attributes = words(8, _MOUNT_ATTR_IDMAP, 0, 0, userns)
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    syscall("mount_setattr", tree, b"", flags, attributes, len(attributes))


def restrict(tree: int, attributes: int, recursive: bool = True) -> None:
    """Add `attributes` to every mount of `tree`, or to its first alone."""
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    syscall("mount_setattr", tree, b"", flags, words(8, attributes, 0, 0, 0), 32)


def new_filesystem(kind: str, attributes: int, **options: str) -> int:
    """A detached mount. Those that show a namespace, such as proc, show the caller's."""
    with Fd(syscall("fsopen", kind.encode(), _CLOEXEC)) as context:
        for name, value in {"source": kind, **options}.items():
            syscall("fsconfig", context, _FSCONFIG_SET_STRING, name.encode(), value.encode(), 0)
        syscall("fsconfig", context, _FSCONFIG_CMD_CREATE)
        return syscall("fsmount", context, _CLOEXEC, attributes)


def pivot_root(root: int) -> None:
    """Make the attached mount `root` this namespace's root, and drop every mount outside it."""
    os.fchdir(root)
    syscall("pivot_root", b".", b".")
    syscall("umount2", b".", _MNT_DETACH)
    os.chdir("/")


def has_mount_setattr() -> bool:
    """It came with Linux 5.12, and a container's filter may hide it."""
    try:
        syscall("mount_setattr", -1, None, -1)
    except OSError as error:
        return error.errno == errno.EINVAL
    return False


def move_mount_onto(tree: int, point: int) -> None:
    flags = _MOVE_MOUNT_F_EMPTY_PATH | _MOVE_MOUNT_T_EMPTY_PATH
    syscall("move_mount", tree, b"", point, b"", flags)


def move_mount(tree: int, target: str) -> None:
    syscall("move_mount", tree, b"", AT_FDCWD, os.fsencode(target), _MOVE_MOUNT_F_EMPTY_PATH)
