"""The keeper's half of `execd/zygote.py`: starting templates, and asking them for forks.

A template serves the sandboxes of one user namespace. It is started for the second of them, so a
program that needs only one sandbox pays nothing. Any other sandbox gets its execd from bubblewrap.
"""

from __future__ import annotations

import _socket
import marshal
import os

from pinfold.isolation import bubblewrap
from pinfold.isolation.ids import become_root
from pinfold.isolation.mount import RUNTIME_PATH
from pinfold.kernel import mounts
from pinfold.kernel.libc import words

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from pinfold.isolation.cgroups import Cgroup
    from pinfold.isolation.keeper import Keeper
    from pinfold.isolation.plan import Plan

_MAX_TEMPLATES = 8


def _pair() -> tuple[_socket.socket, _socket.socket]:
    return _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)


def _send(sock: _socket.socket, data: bytes, fds: Sequence[int]) -> None:
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, words(4, *fds))]
    sock.sendmsg([data], rights, _socket.MSG_NOSIGNAL | _socket.MSG_DONTWAIT)


class Templates:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._seen: set[tuple[int, str]] = set()
        self._running: dict[tuple[int, str], _socket.socket] = {}

    def order(
        self, plan: Plan, userns: int | None, cgroup: Cgroup, execd_fd: int
    ) -> _socket.socket | None:
        """A socket to a fork that is on its way, if this plan can have one."""
        if userns is None or not plan["forkable"]:
            return None
        key = userns, plan["runtime"]
        if key not in self._running:
            if key not in self._seen or len(self._running) == _MAX_TEMPLATES:
                self._seen.add(key)
                return None
            self._start(key, plan)
        ours, theirs = _pair()
        ours.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
        fds = [os.dup(execd_fd)]
        try:
            fds.append(open_log(plan))
            for path in cgroup.join_files():
                fds.append(os.open(path, os.O_WRONLY))
            _send(ours, marshal.dumps(self._wishes(plan)), fds)
            _send(self._running[key], b"+", [theirs.fileno()])
        except OSError:
            ours.close()
            return None
        finally:
            theirs.close()
            for fd in fds:
                os.close(fd)
        return ours

    def _wishes(self, plan: Plan) -> dict[str, object]:
        """What the launcher and bubblewrap would have done to an execd of theirs."""
        inherited = self._keeper.inherited
        return {
            "capabilities": plan["capabilities"],
            "cpus": plan["cpus"],
            "files": inherited.files,
            "hostname": plan["hostname"],
            "only_user": plan["user"] if plan["one_id"] else None,
            "seccomp": f"{RUNTIME_PATH}/{os.path.basename(plan['seccomp'])}",
            "umask": inherited.umask_for(plan),
        }

    def _start(self, key: tuple[int, str], plan: Plan) -> None:
        ours, theirs = _pair()

        def ended() -> None:
            self._running.pop(key).close()

        try:
            self._keeper.fork(lambda: _become_template(plan, key[0], theirs), None, ended)
        finally:
            theirs.close()
        self._running[key] = ours

    def end(self) -> None:
        for sock in self._running.values():
            sock.shutdown(_socket.SHUT_RDWR)  # The keeper's children hold copies of it.


def open_log(plan: Plan) -> int:
    return os.open(plan["scratch"] + "/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def _become_template(plan: Plan, userns: int, keeper: _socket.socket) -> None:
    os.setsid()
    os.dup2(keeper.fileno(), 0)
    runtime = plan["runtime"]
    if plan["shift"]:  # The shifted ids could not reach the state directory.
        mounts.unshare(mounts.CLONE_NEWNS)
        mounts.mount(None, "/", mounts.MS_REC | mounts.MS_PRIVATE)
        mounts.move_mount(mounts.open_tree(os.open(runtime, os.O_PATH)), "/tmp")
        runtime = "/tmp"
    become_root(userns)
    argv = ["bwrap", *bubblewrap.for_template(runtime), *plan["command"], "zygote"]
    os.execve(plan["bwrap"], argv, plan["environment"])


def await_fork(sock: _socket.socket) -> tuple[int, int] | None:
    """The fork's process id and PID namespace. None if the template could not make one."""
    try:
        _, extras, _, _ = sock.recvmsg(1, 64)
    except ConnectionError:
        return None
    found = {kind: memoryview(data).cast("i")[0] for _, kind, data in extras}
    if _socket.SCM_RIGHTS not in found:
        return None
    return found[_socket.SCM_CREDENTIALS], found[_socket.SCM_RIGHTS]
