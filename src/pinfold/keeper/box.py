"""One sandbox as the keeper sees it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import sys

from pinfold.host import wire
from pinfold.keeper import cleanup
from pinfold.kernel import process
from pinfold.rootfs import undo

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold.host.cgroups.parent import Parent
    from pinfold.keeper.supervisor import Launch


def _put_aside(manifest: bytes, beside: list[int]) -> int:
    """On the heap, a thousand manifests would slow each of the keeper's forks."""
    try:
        fd = process.memfd_create()
    except OSError:
        for fd in beside:
            os.close(fd)
        raise
    os.set_inheritable(fd, False)
    with open(fd, "wb", closefd=False) as file:
        file.write(manifest)
    return fd


class Box:
    """One sandbox, from launch to removal. It lasts while the caller holds `lease` open.

    The lease carries, in order: the launcher's report, PID 1's id on the host, an answer to each
    "thaw", "stop" and "keep", the notices from cleaning up, and word that its files are gone. Once
    it is kept, the sandbox outlasts its lease, and only "remove" ends it.
    """

    def __init__(self, launch: Launch, parent: Parent, gone: Callable[[Box], None]) -> None:
        loop, lease, plan = launch.supervisor, launch.lease, launch.plan
        self._loop, self._lease, self._on_gone = loop, lease, gone
        self._init: int | None = None
        self._pid: int | None = None
        self._remove = self._removing = self._answer_stop = False
        self._said = b""
        self._kept: list[int] = []  # A file with the manifest, execd's socket, and any others.
        self.key: str | None = None
        self.scratch: str = plan["scratch"]
        __import__(launcher := launch.order["launcher"])
        limits = launch.order["limits"]
        nests = [plan["nest"]] if plan["nest"] else []
        # It can mount its own cgroup, writable, but never the one above that.
        nests += [(plan["name"], limits[:3])] if plan["userns"] else []
        levels = [parent]
        for name, _ in nests:
            levels.append(parent := parent.within(name))
        # Before the cgroup exists, or a keeper killed in between would leave it to nobody.
        undo.record(plan, parent.locate(plan["name"]).state())
        for above, (name, shared) in zip(levels, nests, strict=False):
            above.nest(name, *shared, limits[3])
        fair = plan["hosted"] or bool(nests)
        self._cgroup = launch.cgroup = parent.create(plan["name"], *limits, fair=fair)
        self._info, launch.info_fd = os.pipe()
        launch.fork = lambda work: loop.fork(work, lease, self._child_ended)
        try:
            self._child: int | None = sys.modules[launcher].start(launch)
        except BaseException:
            os.close(self._info)
            self._cgroup.remove()
            raise
        finally:
            os.close(launch.info_fd)
        cleanup.watch_git(plan, loop, lambda: self._removing, lambda: self.stop(remove=False))
        loop.watch(self._info, self._read_info)
        loop.watch(lease.fileno(), self._read_lease)

    def _tell(self, value: object) -> None:
        try:
            wire.send(self._lease, ("ok", value))
        except OSError:
            pass

    def _read_info(self) -> None:
        more = os.read(self._info, 4096)
        self._said += more
        if more and b"}" not in self._said:
            return
        self._loop.unwatch(self._info)
        os.close(self._info)
        self._info = -1
        if more:
            pid = int(self._said.split(b":")[1].split(b",")[0].split()[0])
            try:
                self._init = process.pidfd_open(pid)
                self._loop.watch(self._init, self._init_ended)
                self._pid = pid
            except OSError:
                pass
        self._tell(self._pid)
        self._settle()

    def _read_lease(self) -> None:
        try:
            (verb, *arguments), fds = wire.receive(self._lease)
            if verb == "thaw":
                self._cgroup.thaw()
                return self._tell(None)
            manifest = _put_aside(arguments[1], fds) if verb == "keep" else -1
        except EOFError:
            return self.stop(remove=True) if self.key is None else self._drop_lease()
        except OSError as error:
            return wire.send_failure(self._lease, error)
        if verb == "keep":
            self._let_go()
            self.key, self._kept = arguments[0], [manifest, *fds]
            return self._tell(None)
        self._answer_stop = verb == "stop"
        return self.stop(remove=verb == "remove")

    def _drop_lease(self) -> None:
        self._loop.unwatch(self._lease.fileno())
        self._lease.close()

    def _let_go(self) -> None:
        for fd in self._kept:
            os.close(fd)
        self.key, self._kept = None, []

    def pidfds(self) -> list[int]:
        """PID 1's, or none once it has ended."""
        return [] if self._init is None else [self._init]

    def held(self) -> list[int]:
        """What came with execd's socket when it was kept."""
        return self._kept[2:]

    def hand_over(self, lease: _socket.socket) -> None:
        """Give a kept sandbox, with execd's socket and PID 1's pidfd, to a new caller."""
        manifest = os.pread(self._kept[0], os.fstat(self._kept[0]).st_size, 0)
        facts = manifest, self.scratch, self._pid, self._cgroup.state()
        wire.send(lease, ("ok", facts), [self._kept[1], *self.pidfds()])
        self._drop_lease()
        self._lease = lease
        self._loop.watch(lease.fileno(), self._read_lease)

    def stop(self, remove: bool) -> None:
        if remove:
            self._remove, self.key = True, None
            self._loop.unwatch(self._lease.fileno())
        try:
            if self._init is not None:
                # Our child is left to reap it, and then ends by itself.
                process.pidfd_send_signal(self._init, _signal.SIGKILL)
            elif self._child is not None:
                os.kill(self._child, _signal.SIGKILL)
        except ProcessLookupError:
            pass
        if self._child is not None or self._init is not None:
            self._cgroup.thaw()  # Under cgroup v1, a frozen process cannot die.
        self._settle()

    def _child_ended(self) -> None:
        assert self._child is not None
        try:
            # Killed during start-up, bubblewrap leaves a child that waits for it for ever.
            os.killpg(self._child, _signal.SIGKILL)
        except (ProcessLookupError, PermissionError):
            pass
        self._child = None
        if b"forked" not in self._said:  # A zygote's fork outlives our child.
            self._cgroup.thaw()
        self._settle()

    def _init_ended(self) -> None:
        assert self._init is not None
        self._loop.unwatch(self._init)
        os.close(self._init)
        self._init = None
        self._settle()

    def _settle(self) -> None:
        """Take the next step, once no process is left. PID 1 is the last of them to end."""
        if self._child is not None or self._init is not None or self._info >= 0:
            return
        if self._answer_stop:
            self._answer_stop = False
            self._tell(None)
        if self._remove and not self._removing:
            self._removing = True
            try:
                self._loop.fork(self._clean, self._lease, self._gone)
            except OSError:  # No process to be had. The keeper's last sweep will do it.
                self._gone()

    def _clean(self) -> None:
        cleanup.remove(self.scratch, self._loop.ids, self._tell)
        self._tell(None)

    def _gone(self) -> None:
        self._let_go()
        wire.hang_up(self._lease)
        self._on_gone(self)
