"""One run of a sandbox, from launch to removal. Everything here may block."""

from __future__ import annotations

import _socket
import os
import select
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from pinfold.isolation import wire
from pinfold.isolation.cgroups.group import Cgroup
from pinfold.isolation.keeper_client import Keeper, ids, keeper, owner
from pinfold.isolation.plan import Extras, Origin, Planner
from pinfold.isolation.runtimes import runtime_for
from pinfold.kernel.atfork import no_fork
from pinfold.sandbox import scratch as scratches
from pinfold.sandbox.connection import FORKED, Connection, Fields, Stream
from pinfold.sandbox.origin import ONE_ID, Record, Start, acquire
from pinfold.sandbox.waiting import drive, offload
from pinfold.spec import cancellation
from pinfold.spec.errors import (
    HostError,
    PinfoldError,
    PinfoldWarning,
    StateError,
    afresh,
    printable,
)
from pinfold.spec.sandbox import Spec
from pinfold.trees.index import write_index

if TYPE_CHECKING:
    from pinfold.images.model import Progress
    from pinfold.sandbox.disk import DiskLimit
    from pinfold.sandbox.manifest import Hosting

T = TypeVar("T")

_PATIENCE = 120
_SIGCONT, _SIGSTOP = 18, 19
_NOT_SHIFTED = (
    "{reason} The sandbox therefore runs as the host's root, though without any capability."
)


def warn(notices: Sequence[str]) -> None:
    for notice in notices:
        warnings.warn(notice, PinfoldWarning, stacklevel=2)


def _why_gone(scratch: str, cause: Callable[[], str | None]) -> PinfoldError:
    try:
        with open(f"{scratch}/log", "rb") as file:
            said = printable(os.fsdecode(file.read(4000)).strip())
    except OSError:
        said = ""
    return StateError(cause() or said or "the sandbox ended unexpectedly", "sandbox_lost")


def _await_greeting(greeting: Stream, lease: _socket.socket) -> None:
    """If the keeper is killed now, bubblewrap's child may hold execd's socket and never start."""
    deadline = time.monotonic() + _PATIENCE
    while not drive(greeting.bell.until(lambda: greeting.ended, 0.2)):
        (hung_up := select.poll()).register(lease, select.POLLRDHUP)
        if hung_up.poll(0):
            raise StateError("the keeper process ended unexpectedly", "sandbox_lost")
        if time.monotonic() > deadline:
            raise StateError(f"execd did not answer within {_PATIENCE} s", "sandbox_lost")


class Instance:
    """Takes over `scratch`, which may already pin the layers of `record`."""

    def __init__(
        self,
        spec: Spec,
        record: Record | None,
        extras: Extras,
        scratch: str,
        progress: Progress | None = None,
    ) -> None:
        self._begin(spec, scratch)
        with ExitStack() as failing:
            failing.callback(scratches.discard, scratch)
            # A writable volume asks the same of an image's ids as any other writable folder.
            writes = (*spec.rw, *(source for source, _, writable in extras.binds if writable))
            asked = spec._replace(rw=writes)
            self.start, origin = acquire(asked, record, self.state, scratch, progress)
            failing.callback(self.start.close)
            try:
                notices = self._boot(origin, extras, scratch)
            except OSError as error:
                raise HostError(f"cannot start a sandbox: {error}", "launch_failed") from None
            failing.callback(self.close)
            warn(notices + [ONE_ID] * (self.layout.image and ids().count == 1))
            failing.pop_all()

    def _begin(self, spec: Spec, scratch: str) -> None:
        self.spec = spec
        self.scratch = scratch
        self.state = os.path.dirname(os.path.dirname(os.path.dirname(scratch)))
        self.paused = False
        self.awaits_deletion = True  # Or `close` leaves Pinfold's own files to the keeper.
        self.disk: DiskLimit | None = None
        self.lock = threading.RLock()  # For stopping, pausing and capturing.
        self._resumed_at = 0.0
        self.process = os.getpid()
        self._lease: _socket.socket | None = None

    def _boot(self, origin: Origin, extras: Extras, scratch: str) -> list[str]:
        shift = ids().real_root and self.spec.filesystem != "host"
        try:
            return self._launch(origin, extras, scratch, shift)
        except HostError as error:
            if error.code != "no_staging":
                raise
            # These never run as the host's root.
            if origin.root or extras.hosted or not self._runtime.may_be_host_root:
                raise HostError(str(error), "launch_failed") from None
            notices = self._launch(origin, extras, scratches.new(), shift=False)
            return [_NOT_SHIFTED.format(reason=error), *notices]

    def _launch(self, origin: Origin, extras: Extras, scratch: str, shift: bool) -> list[str]:
        self.scratch = scratch
        planner = Planner(self.spec, origin, extras, ids(), scratch, shift)
        self.layout, self._runtime = planner.layout, planner.runs_on
        for name in self.layout.trees:
            os.mkdir(f"{scratch}/{name}", 0o755)
        cancellation.check()
        ask = keeper().ask
        with no_fork:
            ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
            try:
                for end in (ours, theirs):
                    end.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, 1 << 20)
                self._lease = ask(("launch", planner.plan), [theirs.fileno()])
            finally:
                theirs.close()
        self.connection = Connection(ours, partial(_why_gone, scratch, self._runtime.cause))
        try:
            self._greet(self._lease, planner.setup)
        except BaseException as error:
            self._end()
            unexplained = ("sandbox_lost", "launch_failed", *["no_staging"] * (not shift))
            if isinstance(error, PinfoldError) and error.code in unexplained:
                from pinfold.isolation.doctor import explain_failure

                raise explain_failure(str(error)) from None
            raise
        return planner.notices

    def _greet(self, lease: _socket.socket, setup: Fields) -> None:
        if (report := wire.result(lease)[0]) is None:  # The keeper's word that there is no PID 1.
            raise StateError("the process that was starting it was killed", "sandbox_lost")
        self.scaffold, cgroup = report
        self.cgroup = Cgroup.from_state(cgroup)
        with ExitStack() as opened:
            counters = self._runtime.counters(self.cgroup)
            fds = [opened.enter_context(open(path, "rb", 0)).fileno() for path in counters.values()]
            setup = setup | {"counters": list(counters)}
            greeting = self.connection.open("setup", setup, fds=fds)
            self._take_baselines()  # While execd starts.
            _await_greeting(greeting, lease)
            drive(greeting.result())
        self.pid: int = wire.result(lease)[0]
        self._runtime.confirm(self.pid)

    def _take_baselines(self) -> None:
        for name in self.layout.trees:
            live = f"{self.scratch}/{name}"
            if os.access(live, os.R_OK | os.X_OK):
                write_index(live, self.index(name))
            else:  # It is closed, and one of our subordinate ids owns it.
                owner(write_index, live, self.index(name))
        if self.spec.track_changes and self.layout.source:
            write_index(self.layout.source, self.index("source"))
        self._limit_disk(None)

    def _limit_disk(self, baseline: int | None) -> None:
        if self.spec.limits.disk:
            from pinfold.sandbox.disk import DiskLimit

            self.disk = DiskLimit(self, self.spec.limits.disk, baseline)

    def index(self, name: str) -> str:
        return f"{self.scratch}/{name}.index"

    def job(self, function: Callable[..., T], *args: object) -> T:
        """Read the sandbox's trees, as their owner if that is not simply us."""
        return owner(function, *args) if self.layout.staged else function(*args)

    def open(self, op: str, fields: Fields, action: int = 0, fds: Sequence[int] = ()) -> Stream:
        if self.paused:
            raise StateError("the sandbox is paused; call resume() first", "sandbox_paused")
        return self.connection.open(op, fields, action, fds)

    def tell(self, op: str, fields: Fields) -> Stream:
        """Send an action of Pinfold's own."""
        return self.connection.open(op, fields, self.connection.new_action())

    async def check_disk(self) -> None:
        if disk := self.disk:
            await offload(lambda: disk.check(after_request=True))

    def require_running(self) -> None:
        if failure := self.connection.failure:
            raise afresh(failure)

    def require_ours(self) -> None:
        if os.getpid() != self.process:
            raise StateError(FORKED)

    @property
    def is_open(self) -> bool:
        """Its files are still there, though its processes may not be."""
        return self._lease is not None

    def require_open(self) -> None:
        if not self.is_open:
            raise StateError("the sandbox is closed")

    def was_paused_since(self, moment: float) -> bool:
        return self.paused or self._resumed_at > moment

    def pause(self) -> None:
        with self.lock:
            self.require_running()
            if not self.paused:
                self._freeze_or_thaw()
                self.paused = True

    def resume(self) -> None:
        with self.lock:
            self.require_running()
            if self.paused:
                self._thaw()
                self.paused = False

    @contextmanager
    def still(self) -> Iterator[None]:
        """Nothing in the sandbox runs meanwhile. Requests that come wait."""
        with self.lock, ExitStack() as stack:
            self.require_running()
            if not self.paused:
                stack.enter_context(self.connection.clock_stopped())
                self._freeze_or_thaw()
            try:
                yield
            finally:
                if not self.paused and not self.connection.failure:
                    self._thaw()

    def _freeze_or_thaw(self) -> None:
        try:
            self._freeze()
        except BaseException:
            if not self.connection.failure:
                self._thaw()
            raise

    def _freeze(self) -> None:
        if self.cgroup.can_freeze:
            self.cgroup.freeze()
        else:
            drive(self.tell("stop_all", {}).result())
            self._signal_execd(_SIGSTOP)
        self._resumed_at = float("inf")

    def _thaw(self) -> None:
        self._resumed_at = time.monotonic()
        if self.cgroup.can_freeze:
            self.cgroup.thaw()
        else:
            self._signal_execd(_SIGCONT)
            self.tell("continue_all", {})

    def _signal_execd(self, number: int) -> None:
        for pid in self._runtime.execd_pids(self.pid):
            os.kill(pid, number)

    def stop(self, reason: str) -> None:
        """End every process, and keep the files."""
        with self.lock:
            self.require_open()
            self.connection.close(StateError(reason))
            self.paused = False
            self._ask_keeper(("stop",))

    def _ask_keeper(self, request: tuple[object, ...], fds: Sequence[int] = ()) -> None:
        assert self._lease is not None
        try:
            wire.send(self._lease, request, fds)
        except ConnectionError:
            pass  # Reading the answer reports it.
        wire.result(self._lease)

    def keep(self, key: str, spec: Spec, hosting: Hosting) -> None:
        """Have a lasting keeper hold on to this for `take_over`. `spec` is its settings by now."""
        from pinfold.sandbox.manifest import Manifest, Run, encode

        with self.lock:
            self.require_running()
            disk = self.disk.baseline if self.disk else None
            run = Run(self.paused, self.scaffold, disk, self._runtime.state)
            manifest = encode(Manifest(spec, self.layout, self.start.base, run, hosting))
            image = [self.start.lease.fileno()] if self.start.lease else []
            self._ask_keeper(("keep", key, manifest), [self.connection.fileno(), *image])

    @classmethod
    def take_over(cls, holder: Keeper, key: str) -> tuple[Instance, Hosting]:
        """A sandbox that an earlier process had kept. One that cannot be used is removed."""
        from pinfold.sandbox.manifest import decode

        lease = holder.ask(("take_over", key))
        (manifest, scratch, pid, cgroup), fds = wire.result(lease)
        sock, self = _socket.socket(fileno=fds[0]), cls.__new__(cls)
        try:
            spec, self.layout, base, run, hosting = decode(manifest)
            self._begin(spec, scratch)
            self.start, self._runtime = Start.again(base, self.state), runtime_for(spec)
        except Exception:
            sock.close()
            wire.send(lease, ("remove",))
            lease.close()
            raise
        self._lease, self.pid, self.cgroup = lease, pid, Cgroup.from_state(cgroup)
        self.paused, self.scaffold, disk, self._runtime.state = run
        explain = partial(_why_gone, scratch, self._runtime.cause)
        self.connection = Connection(sock, explain, taken_over=True)
        try:
            if not self.paused:
                self._thaw()  # That process may have been killed in the middle of a snapshot.
            if disk is not None:
                self._limit_disk(disk)
        except Exception as error:
            self.connection.close(StateError(str(error), "sandbox_lost"))
        return self, hosting

    def close(self, reason: str = "the sandbox is closed") -> None:
        """Return once every process and temporary file is gone."""
        if os.getpid() == self.process:
            notices = self._end(reason)
            self.start.close()
            warn(notices)

    def _end(self, reason: str = "the sandbox is closed") -> list[str]:
        self.connection.close(StateError(reason))
        with self.lock:
            self.paused = False
            lease, self._lease = self._lease, None
            if lease is None:
                return []
            notices: list[str] = []
            try:
                wire.send(lease, ("remove",))
                while not isinstance(answer := wire.result(lease)[0], list):
                    pass  # Reports from a launch that was called off.
                notices += answer
                if self.awaits_deletion:
                    wire.result(lease)
                    lease.recv(1)
            except (StateError, ConnectionError):
                if cgroup := getattr(self, "cgroup", None):  # The keeper was killed.
                    cgroup.remove()
                scratches.discard(self.scratch)
            except PinfoldError as error:
                notices.append(f"cleaning up after the sandbox failed: {error}")
            finally:
                wire.hang_up(lease)
            return notices

    def __del__(self) -> None:
        # The keeper does the rest, when it sees the lease close.
        if (lease := getattr(self, "_lease", None)) is not None and os.getpid() == self.process:
            wire.hang_up(lease)
            self.start.close()
