"""A loaded execd that forks, so that a sandbox need not wait for Python to start.

The zygote has nothing mounted but its Python and the kernel's own file systems. It is given only
sockets, and never reads from them, so it holds nothing of any sandbox.

A fork is PID 1 of a new namespace. It makes the other namespaces, and gives the launcher the file
systems that show them. Then it enters the launcher's mounts, gives up its privileges, and only then
reads from the host. `runtimes/namespaces/zygote.py` is the other half.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import gc
import marshal
import os
import sys

from pinfold.execd import interception
from pinfold.kernel import mounts, privileges, process
from pinfold.kernel.libc import syscall, words
from pinfold.kernel.paths import Fd

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PRELOADED = ("proctable", "edits", "files", "setuid_guard", "terminal")
_SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK, _SIOCBRADDBR, _IFF_UP = (
    0x8914,
    0x8916,
    0x891C,
    0x89A0,
    1,
)
_RESTRICTED = mounts.NOSUID | mounts.NODEV | mounts.NOEXEC


def run() -> None:
    """Fork for each socket that the keeper sends. This returns only in a fork that is confined."""
    process.prctl(process.PR_SET_NAME, b"pinfold-forker")
    process.close_all_but([])
    _become_init()
    os.dup2(1, 2)  # So far, it was the first sandbox's log.
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    keeper = _socket.socket(fileno=os.dup(0))
    own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
    served = 0
    while (asked := _receive(keeper))[0]:
        if (served := served + 1) == 2:  # A program that needs one sandbox does not wait for this.
            for name in _PRELOADED:
                __import__(f"pinfold.execd.{name}")
            gc.freeze()  # Or a collection in a fork would copy every page that it visits.
        for fd in asked[1]:
            try:
                mounts.unshare(mounts.CLONE_NEWPID)
                if os.fork() == 0:
                    keeper.close()
                    return _become_sandbox(_socket.socket(fileno=fd))
            except OSError as error:
                os.write(fd, marshal.dumps(f"cannot start a process: {error.strerror}"))
            os.close(fd)
            mounts.setns(own_pids, mounts.CLONE_NEWPID)
    os._exit(0)


def _become_init() -> None:
    """Go on as PID 1 of a namespace of our own, to which we may return after each fork."""
    mounts.unshare(mounts.CLONE_NEWPID)
    if pid := os.fork():
        os.close(0)
        os.close(2)
        os.waitpid(pid, 0)
        os._exit(0)
    process.prctl(process.PR_SET_PDEATHSIG, _signal.SIGKILL)


def _receive(sock: _socket.socket) -> tuple[bytes, list[int]]:
    data, rights, _, _ = sock.recvmsg(1 << 16, 256)
    return data, [fd for _, _, packed in rights for fd in memoryview(packed).cast("i")]


def _become_sandbox(launcher: _socket.socket) -> None:
    try:
        data, (host, log, userns, *cgroups) = _receive(launcher)
        os.dup2(host, 0)
        os.dup2(log, 2)
        # This is the keeper's word. Nothing of the sandbox's own has run yet.
        order = marshal.loads(data)
        _take_limits(order, cgroups)
        views = _make_namespaces(order, userns)
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, words(4, *views.values()))]
        launcher.sendmsg([marshal.dumps([*views])], rights)
        if not order["host_network"]:
            _set_up_network(order, views["proc"])
        for name, value in order["sysctls"].items():
            _set_sysctl(views["proc"], name, value)
        filters = interception.read(order["seccomp"]), order["intercepts"]
        second = filters[1] and interception.read(filters[1])
        if not (ready := _receive(launcher)[1]):
            raise EOFError
        mounts.setns(ready[0], mounts.CLONE_NEWNS)
        _confine(order, filters[0], second)
        launcher.close()
    except BaseException as error:
        if not isinstance(error, EOFError | ConnectionError):  # Then the launcher has said why.
            print(f"cannot confine a sandbox: {error}", file=sys.stderr, flush=True)
        os._exit(1)


def _take_limits(order: Any, cgroups: list[int]) -> None:
    os.setsid()
    for fd in cgroups:
        try:
            os.write(fd, b"0")
        except PermissionError:  # Cgroup v1 wants whoever opened it to be root, or to be us.
            os.write(os.open(f"/proc/self/fd/{fd}", os.O_WRONLY), b"0")
    if order["cpus"]:
        os.sched_setaffinity(0, order["cpus"])
    os.umask(order["umask"])
    process.setrlimit(process.RLIMIT_NOFILE, *order["files"])


def _make_namespaces(order: Any, userns: int) -> dict[str, int]:
    """Gives a detached mount of each file system that shows one."""
    views = {"proc": mounts.new_filesystem("proc", _RESTRICTED)}
    wanted = mounts.CLONE_NEWIPC | mounts.CLONE_NEWUTS | mounts.CLONE_NEWCGROUP
    if order["image"]:
        # Our memory stays the outer namespace's, where no capability of a command reaches it.
        mounts.setns(userns, mounts.CLONE_NEWUSER)
        wanted |= mounts.CLONE_NEWNS
    mounts.unshare(wanted | (0 if order["host_network"] else mounts.CLONE_NEWNET))
    _socket.sethostname(order["hostname"])
    for kind, attributes in (("sysfs", mounts.RDONLY), ("mqueue", 0)) if order["image"] else ():
        try:
            views[kind] = mounts.new_filesystem(kind, _RESTRICTED | attributes)
        except OSError:
            pass  # The kernel lacks it, or the container around us hides parts of its own.
    return views


def _set_up_network(order: Any, proc: int) -> None:
    sock = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)

    def configure(request: int, device: bytes, value: bytes) -> None:
        syscall("ioctl", sock.fileno(), request, device.ljust(16, b"\0") + value.ljust(24, b"\0"))

    def sysctl(name: str, value: str) -> None:
        with Fd(os.open(f"sys/net/{name}", os.O_WRONLY, dir_fd=proc)) as fd:
            os.write(fd, value.encode())

    configure(_SIOCSIFFLAGS, b"lo", words(2, _IFF_UP))
    if order["image"]:
        sysctl("ipv4/ip_unprivileged_port_start", "0")
        sysctl("ipv4/ping_group_range", order["ping_groups"])
        try:
            # A bridge with no port leads nowhere. Programs only look for a device and its address.
            configure(_SIOCBRADDBR, b"eth0", b"")
            for request, address in (
                (_SIOCSIFADDR, order["address"]),
                (_SIOCSIFNETMASK, b"\xff" * 4),
            ):
                configure(request, b"eth0", words(2, _socket.AF_INET, 0) + address)
            if os.access("sys/net/ipv6", os.F_OK, dir_fd=proc):
                sysctl("ipv6/conf/eth0/disable_ipv6", "1")
            configure(_SIOCSIFFLAGS, b"eth0", words(2, _IFF_UP))
        except OSError:
            pass  # The kernel has no bridges.
    sock.close()


def _set_sysctl(proc: int, name: str, value: str) -> None:
    try:
        with Fd(os.open("sys/" + name.replace(".", "/"), os.O_WRONLY, dir_fd=proc)) as fd:
            os.write(fd, value.encode())
    except OSError as error:
        raise OSError(f"sysctl {name}: {error.strerror}") from None


def _confine(order: Any, first: bytes, second: bytes) -> None:
    if order["only_user"]:
        privileges.become_only_user(*order["only_user"])
    # While we have CAP_SYS_ADMIN, a filter does not need no_new_privs.
    privileges.load_filter(first, 0)
    if second:
        interception.load(second)
    privileges.keep_only(order["capabilities"], order["privileged"])
    if not order["setuid"]:
        privileges.forbid_new_privileges()
