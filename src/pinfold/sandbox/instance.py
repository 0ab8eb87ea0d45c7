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
from typing import TYPE_CHECKING, Any, TypeVar

from pinfold.isolation import wire
from pinfold.isolation.cgroups.group import Cgroup
from pinfold.isolation.keeper_client import ids, keeper, owner
from pinfold.isolation.plan import Extras, Layout
from pinfold.kernel.atfork import no_fork
from pinfold.sandbox import scratch as scratches
from pinfold.sandbox.connection import FORKED, Connection, Fields, Stream
from pinfold.sandbox.origin import Record, Start, image_store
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

T = TypeVar("T")

_PATIENCE = 120
_SAVED = ("spec", "scratch", "layout", "scaffold", "cgroup", "pid", "paused")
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
            self.start = Start(spec._replace(rw=writes), record, self.state, scratch, progress)
            failing.callback(self.start.close)
            try:
                notices = self._boot(extras, scratch)
            except OSError as error:
                raise HostError(f"cannot start a sandbox: {error}", "launch_failed") from None
            failing.callback(self.close)
            warn(notices + self.start.notices + self.layout.notices)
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

    def _boot(self, extras: Extras, scratch: str) -> list[str]:
        shift = ids().real_root and self.spec.filesystem != "host"
        try:
            self._launch(extras, scratch, shift)
        except HostError as error:
            if error.code != "no_staging":
                raise
            # These never run as the host's root.
            if self.start.origin.root or extras.hosted or not self.layout.runs_on.may_be_host_root:
                raise HostError(str(error), "launch_failed") from None
            self._launch(extras, scratches.new(), shift=False)
            return [_NOT_SHIFTED.format(reason=error)]
        return []

    def _launch(self, extras: Extras, scratch: str, shift: bool) -> None:
        self.scratch = scratch
        self.layout = Layout(self.spec, self.start.origin, extras, ids(), scratch, shift)
        for name in self.layout.trees:
            os.mkdir(f"{scratch}/{name}", 0o755)
        cancellation.check()
        ask = keeper().ask
        with no_fork:
            ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
            try:
                for end in (ours, theirs):
                    end.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, 1 << 20)
                self._lease = ask(("launch", self.layout.plan), [theirs.fileno()])
            finally:
                theirs.close()
        self.connection = Connection(ours, partial(_why_gone, scratch, self.layout.runs_on.cause))
        try:
            self._greet(self._lease)
        except BaseException as error:
            self._end()
            unexplained = ("sandbox_lost", "launch_failed", *["no_staging"] * (not shift))
            if isinstance(error, PinfoldError) and error.code in unexplained:
                from pinfold.isolation.doctor import explain_failure

                raise explain_failure(str(error)) from None
            raise

    def _greet(self, lease: _socket.socket) -> None:
        if (report := wire.result(lease)[0]) is None:  # The keeper's word that there is no PID 1.
            raise StateError("the process that was starting it was killed", "sandbox_lost")
        self.scaffold, cgroup = report
        self.cgroup = Cgroup.from_state(cgroup)
        with ExitStack() as opened:
            counters = self.layout.runs_on.counters(self.cgroup)
            fds = [opened.enter_context(open(path, "rb", 0)).fileno() for path in counters.values()]
            setup = self.layout.setup | {"counters": list(counters)}
            greeting = self.connection.open("setup", setup, fds=fds)
            self._take_baselines()  # While execd starts.
            _await_greeting(greeting, lease)
            drive(greeting.result())
        self.pid: int = wire.result(lease)[0]
        self.layout.runs_on.confirm(self.pid)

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
        return owner(function, *args) if self.layout.plan["staged"] else function(*args)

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
        for pid in self.layout.runs_on.execd_pids(self.pid):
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

    def keep(self, key: str, more: object) -> None:
        """Have a lasting keeper hold on to this, and to `more`, for `take_over`."""
        import copy
        import pickle

        with self.lock:
            self.require_running()
            start, image = copy.copy(self.start), self.start.lease
            start.lease = None
            saved = {name: getattr(self, name) for name in _SAVED} | {"start": start}
            disk = self.disk.baseline if self.disk else None
            blob = pickle.dumps((saved, image and image.image.id, disk, more))
            fds = [self.connection.fileno(), *([image.fileno()] if image else [])]
            self._ask_keeper(("keep", key, blob), fds)

    @classmethod
    def take_over(cls, key: str) -> tuple[Instance, Any]:
        """A sandbox that an earlier process had kept, and the `more` that it gave."""
        import pickle

        lease = keeper().ask(("take_over", key))
        blob, fds = wire.result(lease)
        # It was this user's own process that wrote it, and only the keeper's memory has held it.
        saved, image, disk, more = pickle.loads(blob)
        self = cls.__new__(cls)
        self._begin(saved["spec"], saved["scratch"])
        vars(self).update(saved)
        self._lease = lease
        explain = partial(_why_gone, self.scratch, self.layout.runs_on.cause)
        self.connection = Connection(_socket.socket(fileno=fds[0]), explain, taken_over=True)
        if image:
            self.start.lease = image_store(self.state).acquire(image, pull=False)
        try:
            if not self.paused:
                self._thaw()  # That process may have been killed in the middle of a snapshot.
            if disk is not None:
                self._limit_disk(disk)
        except (PinfoldError, OSError) as error:
            self.connection.close(StateError(str(error), "sandbox_lost"))
        return self, more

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
