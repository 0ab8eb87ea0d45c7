"""A loaded execd that forks, so that a sandbox need not wait for Python to start.

The zygote runs under bubblewrap with nothing mounted but the runtime. It is given only sockets,
and never reads from them, so it holds nothing of any sandbox.

A fork is PID 1 of a new namespace. It makes the other namespaces while bubblewrap, in the same PID
namespace, builds the mounts. Then it enters those, gives up its privileges, and only then reads
from the host. `runtimes/namespaces/zygote.py` is the other half.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import gc
import marshal
import os
import sys

from pinfold.kernel import mounts, privileges, process
from pinfold.kernel.libc import syscall, words

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PRELOADED = ("proctable", "edits", "files", "setuid_guard", "terminal")
_BUILDER = 2  # bubblewrap's child is the first process to join the namespace.
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def run() -> None:
    """Fork for each socket that the keeper sends. This returns only in a fork that is confined."""
    for name in _PRELOADED:
        __import__(f"pinfold.execd.{name}")
    gc.freeze()  # Or a collection in a fork would copy every page that it visits.
    process.prctl(process.PR_SET_NAME, b"pinfold-forker")
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    keeper = _socket.socket(fileno=os.dup(0))
    own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
    while True:
        asked, fds = _receive(keeper)
        if not asked:
            os._exit(0)
        for fd in fds:
            try:
                mounts.unshare(mounts.CLONE_NEWPID)
                forked = os.fork() == 0
            except OSError:
                forked = False  # The launcher sees the socket close, and starts Python itself.
            if forked:
                keeper.close()
                return _become_sandbox(_socket.socket(fileno=fd))
            os.close(fd)
            mounts.setns(own_pids, mounts.CLONE_NEWPID)


def _receive(sock: _socket.socket) -> tuple[bytes, list[int]]:
    data, rights, _, _ = sock.recvmsg(1 << 16, 256)
    return data, [fd for _, _, packed in rights for fd in memoryview(packed).cast("i")]


def _become_sandbox(launcher: _socket.socket) -> None:
    try:
        data, (host, log, *cgroups) = _receive(launcher)
        os.dup2(host, 0)
        os.dup2(log, 2)
        # This is the keeper's word. Nothing of the sandbox's own has run yet.
        order = marshal.loads(data)
        pids = words(4, os.open("/proc/self/ns/pid", os.O_RDONLY))
        launcher.sendmsg([b"+"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, pids)])
        _set_apart(order, cgroups)
        with open(order["seccomp"], "rb", buffering=0) as file:
            seccomp = file.read()
        _enter_mounts(launcher)
        if order["only_user"]:
            privileges.become_only_user(*order["only_user"])
        privileges.confine(order["capabilities"], seccomp)
        launcher.close()
    except BaseException as error:
        if not isinstance(error, EOFError | ConnectionError):  # Then bubblewrap has said why.
            print(f"cannot start from the zygote: {error}", file=sys.stderr, flush=True)
        os._exit(1)


def _set_apart(order: Any, cgroups: list[int]) -> None:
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
    mounts.unshare(
        mounts.CLONE_NEWNET | mounts.CLONE_NEWIPC | mounts.CLONE_NEWUTS | mounts.CLONE_NEWCGROUP
    )
    _socket.sethostname(order["hostname"])
    sock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    syscall("ioctl", sock.fileno(), _SIOCSIFFLAGS, b"lo".ljust(16, b"\0") + words(24, _IFF_UP))
    sock.close()


def _enter_mounts(bubblewrap: _socket.socket) -> None:
    """The socket is bubblewrap's `--json-status-fd` and its `--block-fd`."""
    if not bubblewrap.recv(4096):
        raise EOFError
    # /proc is the zygote's, where the builder has another number.
    with open(f"/proc/self/fdinfo/{process.pidfd_open(_BUILDER)}", "rb", buffering=0) as file:
        pid = int(file.read().partition(b"\nPid:")[2].split()[0])
    namespace = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
    bubblewrap.send(b"+")
    # An exit code is reported only for a command that started, so the mounts are then complete.
    # The builder is gone by then too, and no command can meet a process without the filter.
    said = b""
    while not said.endswith(b'"exit-code": 0 }\n'):
        if not (more := bubblewrap.recv(4096)):
            raise EOFError
        said += more
    mounts.setns(namespace, mounts.CLONE_NEWNS)
