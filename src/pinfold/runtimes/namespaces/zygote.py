"""The keeper's half of `execd/zygote.py`: starting zygotes, and asking them for forks.

A zygote serves the sandboxes of one user namespace. It is started for the second of them, so a
program that needs only one sandbox pays nothing. Any other sandbox gets its execd from bubblewrap.
"""

from __future__ import annotations

import _socket
import marshal
import os

from pinfold.host.ids import become_root
from pinfold.kernel import mounts
from pinfold.kernel.libc import words
from pinfold.protocol import STAGED_PATH
from pinfold.runtimes import bubblewrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from pinfold.keeper.supervisor import Launch

_MAX_ZYGOTES = 8
# By user namespace and staged Python.
_seen: set[tuple[int, str]] = set()
_running: dict[tuple[int, str], _socket.socket] = {}


def _pair() -> tuple[_socket.socket, _socket.socket]:
    return _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)


def _send(sock: _socket.socket, data: bytes, fds: Sequence[int]) -> None:
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, words(4, *fds))]
    sock.sendmsg([data], rights, _socket.MSG_NOSIGNAL | _socket.MSG_DONTWAIT)


def order(launch: Launch, userns: int | None) -> _socket.socket | None:
    """A socket to a fork that is on its way, if this sandbox can have one."""
    if userns is None or not launch.order["forkable"]:
        return None
    key = userns, launch.plan["python"]
    if key not in _running:
        if key not in _seen or len(_running) == _MAX_ZYGOTES:
            _seen.add(key)
            return None
        _start(key, launch)
    ours, theirs = _pair()
    ours.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
    fds = [os.dup(launch.execd_fd)]
    try:
        fds.append(launch.open_log())
        for path in launch.cgroup.join_files():
            fds.append(os.open(path, os.O_WRONLY))
        _send(ours, marshal.dumps(_wishes(launch)), fds)
        _send(_running[key], b"+", [theirs.fileno()])
    except OSError:
        ours.close()
        return None
    finally:
        theirs.close()
        for fd in fds:
            os.close(fd)
    return ours


def _wishes(launch: Launch) -> dict[str, object]:
    """What the launcher and bubblewrap would have done to an execd of theirs."""
    plan = launch.plan
    return {
        "capabilities": plan["capabilities"],
        "cpus": plan["cpus"],
        "files": launch.supervisor.files,
        "hostname": plan["hostname"],
        "only_user": plan["user"] if plan["single_uid_map"] else None,
        "seccomp": f"{STAGED_PATH}/{launch.order['seccomp']}",
        "umask": launch.umask,
    }


def _start(key: tuple[int, str], launch: Launch) -> None:
    (ours, theirs), supervisor = _pair(), launch.supervisor

    def ended() -> None:
        supervisor.lifelines.remove(ours)
        _running.pop(key).close()

    try:
        supervisor.fork(lambda: _become_zygote(launch, *key, theirs), None, ended)
    finally:
        theirs.close()
    _running[key] = ours
    supervisor.lifelines.add(ours)


def _become_zygote(launch: Launch, userns: int, python: str, keeper: _socket.socket) -> None:
    os.setsid()
    os.dup2(keeper.fileno(), 0)
    if launch.plan["idmapped"]:  # The shifted ids could not reach the state directory.
        mounts.unshare(mounts.CLONE_NEWNS)
        mounts.mount(None, "/", mounts.MS_REC | mounts.MS_PRIVATE)
        mounts.move_mount(mounts.open_tree(os.open(python, os.O_PATH)), "/tmp")
        python = "/tmp"
    become_root(userns)
    argv = ["bwrap", *bubblewrap.for_zygote(python), *launch.order["command"], "zygote"]
    os.execve(launch.order["bwrap"], argv, launch.order["environment"])


def await_fork(sock: _socket.socket) -> tuple[int, int] | None:
    """The fork's process id and PID namespace. None if the zygote could not make one."""
    try:
        _, extras, _, _ = sock.recvmsg(1, 64)
    except ConnectionError:
        return None
    found = {kind: memoryview(data).cast("i")[0] for _, kind, data in extras}
    if _socket.SCM_RIGHTS not in found:
        return None
    return found[_socket.SCM_CREDENTIALS], found[_socket.SCM_RIGHTS]
