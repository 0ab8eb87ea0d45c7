"""The system call filters. They are compiled once, when the runtime is staged.

The namespaces are the barrier. These rules take away the parts of the kernel that ordinary
programs do not need and that exploits favour, and those that no namespace covers.
"""

from __future__ import annotations

import errno
import os
import stat
import tempfile
from typing import Any

from pinfold.kernel.mounts import CLONE_NEWUSER
from pinfold.protocol import COOKIE_PLACEHOLDER
from pinfold.spec.errors import HostError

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
    setns mount umount umount2 pivot_root open_tree move_mount mount_setattr
    fsopen fsconfig fsmount fspick
"""
_TERMINAL_INJECTION = (0x5412, 0x541C)  # TIOCSTI, TIOCLINUX
_FAMILIES = (38, 40)  # AF_ALG, and AF_VSOCK, which reaches the hypervisor from any namespace.
_FCHMODAT2 = 452  # Newer than many a libseccomp.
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


def compile_filter(userns: bool) -> bytes:
    seccomp = _library()
    rules = _new(seccomp, foreign=True)
    denied, missing = seccomp.ERRNO(errno.EPERM), seccomp.ERRNO(errno.ENOSYS)
    for name in _DENIED.split() + ([] if userns else _NAMESPACES.split()):
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) != -1:
            rules.add_rule(denied, name)
    for name in _MISSING.split():
        rules.add_rule(missing, name)
    for request in _TERMINAL_INJECTION:
        rules.add_rule(denied, "ioctl", seccomp.Arg(1, seccomp.MASKED_EQ, _INT, request))
    for family in _FAMILIES:
        test = seccomp.Arg(0, seccomp.MASKED_EQ, _INT, family)
        rules.add_rule(seccomp.ERRNO(errno.EAFNOSUPPORT), "socket", test)
    if not userns:
        rules.add_rule(missing, "clone3")
        for name in ("clone", "unshare"):
            test = seccomp.Arg(0, seccomp.MASKED_EQ, CLONE_NEWUSER, CLONE_NEWUSER)
            rules.add_rule(denied, name, test)
    return _export(rules)


def compile_guard() -> bytes:
    """The filter that sends every setuid and setgid bit past execd. See execd/setuid_guard.py.

    It is for native code only: in a guarded sandbox, 32-bit programs are killed.
    """
    seccomp = _library()
    rules = _new(seccomp, foreign=False)
    denied = seccomp.ERRNO(errno.EPERM)
    ask_execd = 0x7FC00000  # SECCOMP_RET_USER_NOTIF
    stranger = seccomp.Arg(4, seccomp.NE, COOKIE_PLACEHOLDER)
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "openat2", stranger)
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), _FCHMODAT2)
    for bit in (stat.S_ISUID, stat.S_ISGID):

        def has(index: int, bits: int = bit) -> Any:
            return seccomp.Arg(index, seccomp.MASKED_EQ, bits, bits)

        rules.add_rule(ask_execd, "chmod", has(1))
        rules.add_rule(ask_execd, "fchmod", has(1))
        rules.add_rule(ask_execd, "fchmodat", has(2), stranger)
        for name, index in (("creat", 1), ("mknod", 1), ("mknodat", 2)):
            rules.add_rule(denied, name, has(index))
        for creates in _O_CREAT_OR_TMPFILE:
            rules.add_rule(denied, "open", has(1, creates), has(2))
            rules.add_rule(denied, "openat", has(2, creates), has(3))
    return _export(rules)
