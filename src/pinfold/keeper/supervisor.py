"""The keeper's event loop and children, and what it gives to a runtime's launcher."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import select

from pinfold.host import wire
from pinfold.host.ids import Ids
from pinfold.kernel import process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from pinfold.host.cgroups.group import Cgroup
    from pinfold.rootfs.plan import Plan

_MOST_FILES = 1 << 20  # Some programs try every descriptor up to their soft limit.


class Supervisor:
    """Attributes:
    umask, files: The caller's umask and its limits on open files, which each sandbox gets back.
    private: Sockets that a child closes, or the keeper would seem alive as long as the child is.
    lifelines: Sockets that are shut down when the keeper ends, which ends the children on them.
    """

    def __init__(self) -> None:
        self.ids = Ids()
        self.umask = os.umask(0o022)
        self.files = process.getrlimit(process.RLIMIT_NOFILE)
        process.setrlimit(process.RLIMIT_NOFILE, self.files[1], self.files[1])
        self.private: set[_socket.socket] = set()
        self.lifelines: set[_socket.socket] = set()
        self.children: dict[int, Callable[[], None]] = {}
        self._poll = select.epoll()
        self._readers: dict[int, Callable[[], None]] = {}

    def watch(self, fd: int, reader: Callable[[], None]) -> None:
        self._readers[fd] = reader
        self._poll.register(fd, select.EPOLLIN)

    def unwatch(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._poll.unregister(fd)

    def step(self) -> None:
        # One at a time: a reader may close descriptors whose numbers the next one reuses.
        for fd, _ in self._poll.poll(-1, 1):
            self._readers[fd]()

    def fork(
        self, work: Callable[[], None], sock: _socket.socket | None, then: Callable[[], None]
    ) -> int:
        """Do `work` in a child, which reports a failure on `sock`. Once it ends, call `then`."""
        if pid := os.fork():
            self.children[pid] = then
            return pid
        try:
            _signal.set_wakeup_fd(-1)
            for inherited in self.private:
                inherited.close()
            for number in (_signal.SIGCHLD, _signal.SIGTERM):
                _signal.signal(number, _signal.SIG_DFL)
            work()
        except BaseException as error:
            if sock:
                wire.send_failure(sock, error)
        finally:
            os._exit(0)

    def reap(self) -> None:
        try:
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                self.children.pop(pid, lambda: None)()
        except ChildProcessError:
            pass


class Launch:
    """The argument of a launcher module's `start`, which calls `fork` once and gives its result.

    The child leads a new session, calls `report`, and sees to it that execd is in `cgroup` and gets
    `execd_fd`. Then `{"child-pid": PID}` is written to `info_fd`, as bubblewrap writes it. Killing
    that process must end the sandbox.
    """

    cgroup: Cgroup
    info_fd: int
    fork: Callable[[Callable[[], None]], int]

    def __init__(
        self, supervisor: Supervisor, lease: _socket.socket, plan: Plan, order: Any, execd_fd: int
    ) -> None:
        self.supervisor, self.lease, self.execd_fd = supervisor, lease, execd_fd
        self.plan, self.order = plan, order
        self.umask, self.files = supervisor.umask, supervisor.files
        if plan["image"]:  # As in a container, whatever the caller's shell has.
            self.umask, self.files = 0o022, (min(self.files[1], _MOST_FILES), self.files[1])

    def open_log(self) -> int:
        """What is written here explains a sandbox that ends unasked."""
        return os.open(self.plan["scratch"] + "/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def report(self, scaffold: dict[str, list[str]], notices: Sequence[str] = ()) -> None:
        wire.send(self.lease, ("ok", (scaffold, self.cgroup.state(), [*notices])))
