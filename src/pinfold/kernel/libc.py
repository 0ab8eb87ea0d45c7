"""Calls into the C library.

This binds `_ctypes` directly: the `ctypes` package on top of it takes 3 ms to import, which
every sandbox would pay at start. Arguments are ints, bytes, None, or a `buffer()`.
"""

from __future__ import annotations

import _ctypes
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_raw: Any = _ctypes


class _Long(_raw._SimpleCData):  # type: ignore[misc]
    _type_ = "l"


class _Function(_raw.CFuncPtr):  # type: ignore[misc]
    _flags_ = _raw.FUNCFLAG_CDECL | _raw.FUNCFLAG_USE_ERRNO
    _restype_ = _Long


class _Process:
    _handle = _raw.dlopen(None, os.RTLD_LOCAL)


_syscall = _Function(("syscall", _Process))

# Calls numbered 424 and up are the same on every architecture.
_COMMON = {
    "pidfd_send_signal": 424,
    "open_tree": 428,
    "move_mount": 429,
    "fsopen": 430,
    "fsconfig": 431,
    "fsmount": 432,
    "pidfd_open": 434,
    "close_range": 436,
    "openat2": 437,
    "mount_setattr": 442,
}
_BY_MACHINE = {  # On x86-64, and on AArch64.
    "capget": (125, 90),
    "capset": (126, 91),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fcntl": (72, 25),
    "inotify_add_watch": (254, 27),
    "inotify_init1": (294, 26),
    "inotify_rm_watch": (255, 28),
    "ioctl": (16, 29),
    "memfd_create": (319, 279),
    "mount": (165, 40),
    "pivot_root": (155, 41),
    "prctl": (157, 167),
    "prlimit64": (302, 261),
    "process_vm_readv": (310, 270),
    "renameat2": (316, 276),
    "seccomp": (317, 277),
    "setns": (308, 268),
    "syncfs": (306, 267),
    "umount2": (166, 39),
    "unshare": (272, 97),
}
NUMBERS = dict(_COMMON)
if (_column := {"x86_64": 0, "aarch64": 1}.get(os.uname().machine)) is not None:
    NUMBERS |= {name: n for name, row in _BY_MACHINE.items() if (n := row[_column])}


def buffer(size: int) -> Any:
    """Zeroed memory that a call may write to. `bytes(it)` reads it."""
    array: Any = _Long
    return (array * ((size + 7) // 8))()


def address(memory: Any) -> int:
    found: int = _raw.addressof(memory)
    return found


def syscall(name: str, *args: object) -> int:
    """Make a system call, raising OSError when it fails."""
    # The spare zeros matter: prctl refuses rubbish in the arguments that it does not use.
    padded = [_Long(a) if isinstance(a, int) else a for a in (*args, 0, 0, 0, 0, 0, 0)[:6]]
    result: int = _syscall(_Long(NUMBERS[name]), *padded)
    if result == -1:
        number = _raw.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def call(name: str, *args: object) -> None:
    """Call a function of the C library that returns 0 or an error number."""
    given = [_Long(a) if isinstance(a, int) else a for a in args]
    if number := _Function((name, _Process))(*given) % 2**32:
        raise OSError(number, os.strerror(number))


def words(size: int, *values: int) -> bytes:
    """A C struct of unsigned integers that are all `size` bytes wide."""
    return b"".join([value.to_bytes(size, "little") for value in values])
