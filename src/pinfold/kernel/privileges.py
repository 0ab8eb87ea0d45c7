"""Giving up privileges."""

from __future__ import annotations

import errno
import os

from pinfold.kernel.libc import address, buffer, syscall, words
from pinfold.kernel.mounts import CLONE_NEWUSER, unshare
from pinfold.kernel.paths import Fd
from pinfold.kernel.process import prctl

# By number.
CAPABILITIES = """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO
    SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG
    MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP
""".split()  # noqa: SIM905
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
    if not os.path.exists("/proc/self/setgroups"):  # gVisor has none, and needs none.
        del maps["setgroups"]
    unshare(CLONE_NEWUSER)
    for name, text in maps.items():
        with Fd(os.open(f"/proc/self/{name}", os.O_WRONLY)) as fd:
            os.write(fd, text.encode())


def keep_only(capabilities: list[str], hold: bool = True) -> None:
    """Give up all other capabilities for good: no setuid program brings one back.

    Without `hold`, these too are only for such programs to gain.
    """
    kept = sum({1 << CAPABILITIES.index(name.removeprefix("CAP_")) for name in capabilities})
    for number in range(64):
        try:
            if not kept >> number & 1:
                prctl(_PR_CAPBSET_DROP, number)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            break  # Past the last one that this kernel has.
    held = kept * hold
    syscall("capset", words(4, _LINUX_CAPABILITY_VERSION_3, 0), words(4, held, held, 0, 0, 0, 0))


def withhold(capabilities: list[str]) -> None:
    """Keep these, but let no program that we start have them. It takes CAP_SETPCAP."""
    header, sets = buffer(8), buffer(24)
    memoryview(header).cast("B")[:] = words(4, _LINUX_CAPABILITY_VERSION_3, 0)
    syscall("capget", header, sets)
    effective, permitted, inheritable = memoryview(sets).cast("B").cast("I")[:3]
    for number in map(CAPABILITIES.index, capabilities):
        if permitted >> number & 1:  # Otherwise we have none at all, or gave it up for good.
            prctl(_PR_CAPBSET_DROP, number)
            inheritable &= ~(1 << number)
    syscall("capset", header, words(4, effective, permitted, inheritable, 0, 0, 0))


def forbid_new_privileges() -> None:
    prctl(_PR_SET_NO_NEW_PRIVS, 1)


def load_filter(code: bytes, flags: int) -> int:
    """It takes CAP_SYS_ADMIN, or `forbid_new_privileges`."""
    program = buffer(len(code))
    memoryview(program).cast("B")[:] = code
    described = words(8, len(code) // 8, address(program))
    return syscall("seccomp", _SECCOMP_SET_MODE_FILTER, flags, described)
