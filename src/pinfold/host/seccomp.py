"""The system call filters. They are compiled once, when the runtime is staged.

The namespaces are the barrier. These rules take away the parts of the kernel that ordinary
programs do not need and that exploits favour, and those that no namespace covers.
"""

from __future__ import annotations

import errno
import os
import stat
import struct
import tempfile
from typing import Any

from pinfold.kernel.mounts import CLONE_NEWUSER
from pinfold.protocol import COOKIE_PLACEHOLDER
from pinfold.spec.errors import HostError
from pinfold.spec.ids import ID_COUNT

_DENIED = """
    add_key keyctl request_key
    bpf perf_event_open userfaultfd fanotify_init lookup_dcookie
    init_module finit_module delete_module kexec_load kexec_file_load uselib
    open_by_handle_at syslog acct swapon swapoff reboot quotactl quotactl_fd vhangup
    iopl ioperm vm86 vm86old
"""
# Runtimes fall back to older calls on ENOSYS. clone3 keeps its flags where a filter cannot see.
_MISSING = "io_uring_setup io_uring_enter io_uring_register"
_NAMESPACES = """
    setns mount umount umount2 pivot_root open_tree open_tree_attr move_mount mount_setattr
    fsopen fsconfig fsmount fspick
"""
_CHANGE_IDS = """
    chown lchown fchown fchownat chown32 lchown32 fchown32 setgroups setgroups32
    setuid setreuid setresuid setuid32 setreuid32 setresuid32
    setgid setregid setresgid setgid32 setregid32 setresgid32
"""
_GET_IDS = "getuid geteuid getgid getegid getuid32 geteuid32 getgid32 getegid32"
_ASK_EXECD = 0x7FC00000  # SECCOMP_RET_USER_NOTIF
_ON_OVERLAY = ((), ("high_ids",), ("one_id",), ("one_id", "no_userns"))
# Every set of parts that execd, or a program of its, may ask for.
INTERCEPTIONS = [("setuid_guard",), ("setuid_guard", "no_xattrs"), ("one_id",), ("as_root",)] + [
    (*guard, "renames", *ids) for guard in ((), ("setuid_guard",)) for ids in _ON_OVERLAY
]
_TERMINAL_INJECTION = (0x5412, 0x541C)  # TIOCSTI, TIOCLINUX
_FAMILIES = (38, 40)  # AF_ALG, and AF_VSOCK, which reaches the hypervisor from any namespace.
_FCHMODAT2, _SETXATTRAT = 452, 463  # Newer than many a libseccomp.
_O_CREAT_OR_TMPFILE = (0o100, 0o20000000)
_INT = 0xFFFFFFFF  # The kernel ignores the upper half of an int, so a rule must too.


def _library() -> Any:
    try:
        import pyseccomp
    except (ImportError, RuntimeError, OSError):
        raise HostError(
            "Pinfold needs libseccomp. Install it: sudo apt install libseccomp2", "missing_program"
        ) from None
    return pyseccomp


def _new(seccomp: Any, foreign: bool) -> Any:
    """A filter for this machine. Code of an architecture that no filter names is killed."""
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    if foreign:
        rules.add_arch(seccomp.Arch.X86 if os.uname().machine == "x86_64" else seccomp.Arch.ARM)
    return rules


def _export(rules: Any) -> bytes:
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()


def _add(seccomp: Any, rules: Any, action: int, names: str, *tests: Any) -> None:
    """For each of these calls that this libseccomp knows."""
    for name in names.split():
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) != -1:
            rules.add_rule(action, name, *tests)


def _deny_namespaces(seccomp: Any, rules: Any, *unless: Any) -> None:
    denied = seccomp.ERRNO(errno.EPERM)
    _add(seccomp, rules, denied, _NAMESPACES)
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    test = seccomp.Arg(0, seccomp.MASKED_EQ, CLONE_NEWUSER, CLONE_NEWUSER)
    rules.add_rule(denied, "clone", test)
    rules.add_rule(denied, "unshare", test, *unless)


def compile_filter(userns: bool) -> bytes:
    seccomp = _library()
    rules = _new(seccomp, foreign=True)
    denied = seccomp.ERRNO(errno.EPERM)
    _add(seccomp, rules, denied, _DENIED)
    _add(seccomp, rules, seccomp.ERRNO(errno.ENOSYS), _MISSING)
    for request in _TERMINAL_INJECTION:
        rules.add_rule(denied, "ioctl", seccomp.Arg(1, seccomp.MASKED_EQ, _INT, request))
    for family in _FAMILIES:
        test = seccomp.Arg(0, seccomp.MASKED_EQ, _INT, family)
        rules.add_rule(seccomp.ERRNO(errno.EAFNOSUPPORT), "socket", test)
    if not userns:
        _deny_namespaces(seccomp, rules)
    return _export(rules)


def compile_interception(parts: tuple[str, ...]) -> bytes:
    """execd's own filter. See execd/interception.py.

    The setuid guard is for native code only: under it, 32-bit programs are killed.
    """
    seccomp = _library()
    rules = _new(seccomp, foreign="setuid_guard" not in parts)
    stranger = seccomp.Arg(5, seccomp.NE, COOKIE_PLACEHOLDER)
    if "setuid_guard" in parts:
        _guard_setuid(seccomp, rules, stranger)
    if "no_xattrs" in parts:  # For a program that needs CAP_SETFCAP, and must leave no file one.
        unsupported = seccomp.ERRNO(errno.EOPNOTSUPP)
        _add(seccomp, rules, unsupported, "setxattr lsetxattr fsetxattr")
        rules.add_rule(unsupported, _SETXATTRAT)
    if "renames" in parts:
        _add(seccomp, rules, _ASK_EXECD, "rename renameat")
        rules.add_rule(_ASK_EXECD, "renameat2", stranger)
    if "one_id" in parts:
        _add(seccomp, rules, seccomp.ERRNO(0), _CHANGE_IDS)
    if "as_root" in parts:
        _add(seccomp, rules, seccomp.ERRNO(0), _GET_IDS)
    if "no_userns" in parts:
        _deny_namespaces(seccomp, rules, stranger)
    return (_high_ids() if "high_ids" in parts else b"") + _export(rules)


def _high_ids() -> bytes:
    """Instructions by which a chown to an id that the sandbox lacks succeeds, and does nothing.

    libseccomp cannot test one argument twice, as "above 65535, but not -1" takes.
    """
    seccomp = _library()
    load, equals, above, answer = 0x20, 0x15, 0x25, 0x06  # Opcodes of classic BPF.
    code = []
    for name, first in (("chown", 1), ("lchown", 1), ("fchown", 1), ("fchownat", 2)):
        if (number := seccomp.resolve_syscall(seccomp.Arch.NATIVE, name)) < 0:
            continue
        code += [(load, 0, 0, 4), (equals, 0, 10, seccomp.system_arch())]
        code += [(load, 0, 0, 0), (equals, 0, 8, number)]
        for index in (first, first + 1):
            code += [(load, 0, 0, 16 + 8 * index), (equals, 2, 0, _INT)]
            code += [(above, 0, 1, ID_COUNT - 1), (answer, 0, 0, seccomp.ERRNO(0))]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in code)


def _guard_setuid(seccomp: Any, rules: Any, stranger: Any) -> None:
    denied = seccomp.ERRNO(errno.EPERM)
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "openat2", stranger)
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), _FCHMODAT2)
    for bit in (stat.S_ISUID, stat.S_ISGID):

        def has(index: int, bits: int = bit) -> Any:
            return seccomp.Arg(index, seccomp.MASKED_EQ, bits, bits)

        rules.add_rule(_ASK_EXECD, "chmod", has(1))
        rules.add_rule(_ASK_EXECD, "fchmod", has(1))
        rules.add_rule(_ASK_EXECD, "fchmodat", has(2), stranger)
        for name, index in (("creat", 1), ("mknod", 1), ("mknodat", 2)):
            rules.add_rule(denied, name, has(index))
        for creates in _O_CREAT_OR_TMPFILE:
            rules.add_rule(denied, "open", has(1, creates), has(2))
            rules.add_rule(denied, "openat", has(2, creates), has(3))
