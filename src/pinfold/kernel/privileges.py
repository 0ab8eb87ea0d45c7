"""Giving up privileges."""

from __future__ import annotations

import errno
import os

from pinfold.kernel.libc import address, buffer, syscall, words
from pinfold.kernel.mounts import CLONE_NEWUSER, unshare
from pinfold.kernel.paths import Fd
from pinfold.kernel.process import prctl

_CAPABILITIES = {
    "CAP_CHOWN": 0,
    "CAP_DAC_OVERRIDE": 1,
    "CAP_FOWNER": 3,
    "CAP_FSETID": 4,
    "CAP_KILL": 5,
    "CAP_SETGID": 6,
    "CAP_SETUID": 7,
    "CAP_SETPCAP": 8,
    "CAP_NET_BIND_SERVICE": 10,
    "CAP_SYS_CHROOT": 18,
    "CAP_SETFCAP": 31,
}
_LINUX_CAPABILITY_VERSION_3 = 0x20080522
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
_SECCOMP_SET_MODE_FILTER = 1


def become_only_user(uid: int, gid: int) -> None:
    """Move to a new user namespace, in which the caller has these ids and no others exist."""
    maps = {
        "setgroups": "deny",
        "uid_map": f"{uid} {os.geteuid()} 1",
        "gid_map": f"{gid} {os.getegid()} 1",
    }
    unshare(CLONE_NEWUSER)
    for name, text in maps.items():
        with Fd(os.open(f"/proc/self/{name}", os.O_WRONLY)) as fd:
            os.write(fd, text.encode())


def confine(capabilities: list[str], seccomp: bytes) -> None:
    """Keep only these capabilities, for good, and go under the filter."""
    kept = sum([1 << _CAPABILITIES[name] for name in capabilities])
    for number in range(64):
        try:
            if not kept >> number & 1:
                prctl(_PR_CAPBSET_DROP, number)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            break  # Past the last one that this kernel has.
    syscall("capset", words(4, _LINUX_CAPABILITY_VERSION_3, 0), words(4, *[kept] * 3, 0, 0, 0))
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    load_filter(seccomp, 0)


def load_filter(code: bytes, flags: int) -> int:
    program = buffer(len(code))
    memoryview(program).cast("B")[:] = code
    described = words(8, len(code) // 8, address(program))
    return syscall("seccomp", _SECCOMP_SET_MODE_FILTER, flags, described)
