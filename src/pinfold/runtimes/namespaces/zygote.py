"""The keeper's half of `execd/zygote.py`: starting zygotes, and asking them for forks.

A zygote serves the sandboxes of one user namespace and one staged Python, until the keeper ends.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import select

from pinfold.host import staged_python
from pinfold.host.ids import become_root
from pinfold.kernel import mounts, process
from pinfold.kernel.libc import words
from pinfold.protocol import OWN_ADDRESS, STAGED_PATH
from pinfold.rootfs.mount import Mount, ReadOnly, System, Writable
from pinfold.runtimes.namespaces.root import Root
from pinfold.spec.errors import HostError, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from pinfold.keeper.supervisor import Launch, Supervisor

_MAX_ZYGOTES = 256
_running: dict[tuple[int, str], _socket.socket] = {}


def _pair() -> tuple[_socket.socket, _socket.socket]:
    return _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)


def _has_hung_up(sock: _socket.socket) -> bool:
    poll = select.poll()
    poll.register(sock, select.POLLHUP)
    return bool(poll.poll(0))


def send(sock: _socket.socket, data: bytes, fds: Sequence[int], flags: int = 0) -> None:
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, words(4, *fds))]
    sock.sendmsg([data], rights, _socket.MSG_NOSIGNAL | flags)


class Fork:
    """A sandbox's PID 1, on its way. The keeper makes this, and its launcher uses it."""

    def __init__(self, launch: Launch, outer: int, userns: int) -> None:
        self._log = launch.plan["scratch"] + "/log"
        key = outer, launch.plan["python"]
        self._zygote = running(launch.supervisor, key, launch.plan["idmapped"], self._log)
        self.socket, self._theirs = _pair()
        self.socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
        opened: list[int] = []
        try:
            opened.append(launch.open_log())
            for path in launch.cgroup.join_files():
                opened.append(os.open(path, os.O_WRONLY))
            fds = [launch.execd_fd, opened[0], userns, *opened[1:]]
            send(self.socket, marshal.dumps(_order(launch)), fds)
            self._ask(_socket.MSG_DONTWAIT)
        except (BlockingIOError, ConnectionError):
            pass  # The zygote is behind, or gone. The launcher can wait for it, and say so.
        except BaseException:
            self.close()
            raise
        finally:
            for fd in opened:
                os.close(fd)

    def _ask(self, flags: int) -> None:
        send(self._zygote, b"+", [self._theirs.fileno()], flags)
        self._theirs.close()

    def close(self) -> None:
        self.socket.close()
        self._theirs.close()

    def wait(self) -> tuple[int, dict[str, int]]:
        """Its process id, and the file systems that show its namespaces."""
        try:
            if self._theirs.fileno() >= 0:
                self._ask(0)
            data, extras, _, _ = self.socket.recvmsg(4096, 256)
        except ConnectionError:
            data = b""
        if not data or isinstance(said := marshal.loads(data), str):
            with open(self._log, errors="replace") as log:
                reason = said if data else printable(log.read(4000).strip())
            raise HostError(
                reason or "the process that was starting it was killed", "launch_failed"
            )
        found = {kind: memoryview(packed).cast("i") for _, kind, packed in extras}
        views = dict(zip(said, found[_socket.SCM_RIGHTS], strict=True))
        return found[_socket.SCM_CREDENTIALS][0], views


def _order(launch: Launch) -> dict[str, object]:
    plan = launch.plan
    # An image's one id is root already.
    own_ids = plan["single_uid_map"] and not (plan["image"] and plan["user"] == (0, 0))
    # start-stop-daemon needs it to recognise another user's daemon, and debuggers to attach.
    more = ["CAP_SYS_PTRACE"] if plan["privileged"] else []
    shared = ("cpus", "host_network", "hostname", "image", "intercepts", "privileged", "setuid")
    return {name: value for name, value in plan.items() if name in shared} | {
        "address": _socket.inet_aton(OWN_ADDRESS),
        "capabilities": plan["capabilities"] + more,
        "files": launch.files,
        "only_user": plan["user"] if own_ids else None,
        "ping_groups": launch.supervisor.ids.widest_groups(plan["id_swap"]),
        "seccomp": launch.order["seccomp"].split("-")[1:],
        "sysctls": plan["container"]["sysctls"] if plan["container"] else {},
        "umask": launch.umask,
    }


def running(
    supervisor: Supervisor, key: tuple[int, str], idmapped: bool, log: str
) -> _socket.socket:
    """The socket of the zygote for a user namespace and a staged Python. It starts if need be."""
    if key in _running and _has_hung_up(_running[key]):  # It is reaped after its sandboxes.
        del _running[key]
    if key in _running:
        return _running[key]
    if len(_running) == _MAX_ZYGOTES:
        raise HostError(f"one program can run images as at most {_MAX_ZYGOTES} different users")
    ours, theirs = _pair()

    def work() -> None:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
        os.dup2(theirs.fileno(), 0)
        try:
            _become_zygote(*key, idmapped)
        except Exception as error:
            os.write(2, os.fsencode(f"cannot start execd: {error}\n"))

    def ended() -> None:
        supervisor.lifelines.remove(ours)
        if _running.get(key) is ours:
            del _running[key]
        ours.close()

    try:
        supervisor.fork(work, None, ended)
    except BaseException:
        ours.close()
        raise
    finally:
        theirs.close()
    _running[key] = ours
    supervisor.lifelines.add(ours)
    return ours


def _become_zygote(userns: int, python: str, idmapped: bool) -> None:
    os.setsid()
    command = staged_python.command(python)
    if idmapped:  # The shifted ids could not reach the state directory.
        mounts.unshare_mounts()
        mounts.move_mount(mounts.open_tree(os.open(python, os.O_PATH)), "/tmp")
        python = "/tmp"
    become_root(userns)
    mounts.unshare_mounts()
    # The kernel gives a new proc or sysfs only to a process that can see a whole one.
    kernels: list[Mount] = [Writable("/proc", "/proc"), System("/sys", "/sys")]
    Root({}, "", None).enter([ReadOnly(python, STAGED_PATH), *kernels[: 1 + os.path.isdir("/sys")]])
    process.prctl(process.PR_SET_PDEATHSIG, _signal.SIGKILL)
    os.execve(command[0], [*command, "zygote"], staged_python.ENVIRONMENT)
