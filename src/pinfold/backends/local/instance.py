"""One run of a sandbox, from launch to removal. Everything here may block."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from pinfold.backends.base import CLOSED
from pinfold.backends.local.connection import FORKED, Connection
from pinfold.backends.local.origin import ONE_ID, Record, RootfsLease, acquire, unusable
from pinfold.concurrency import cancellation
from pinfold.concurrency.waiting import drive
from pinfold.host.keeper_client import KeeperClient, ids, owner
from pinfold.host.state import state_dir
from pinfold.keeper import scratch as scratches
from pinfold.protocol import ops
from pinfold.rootfs.guards import Guards
from pinfold.rootfs.plan import Extras, Origin
from pinfold.rootfs.planner import Planner
from pinfold.runtimes.base import Machine, runtime_named, take_over
from pinfold.spec.errors import (
    FileError,
    HostError,
    PinfoldError,
    PinfoldWarning,
    StateError,
    afresh,
    printable,
)
from pinfold.spec.runtimes import can
from pinfold.spec.sandbox import Spec
from pinfold.trees.index import extend_index, write_index

if TYPE_CHECKING:
    from pinfold.backends.local.disk import DiskLimit
    from pinfold.backends.local.hidden import Hidden
    from pinfold.backends.local.manifest import Hosting
    from pinfold.images.model import Progress

T = TypeVar("T")

_PATIENCE = 120
_NOT_SHIFTED = (
    "{reason} The sandbox therefore runs as the host's root, though without any capability."
)


def warn(notices: Sequence[str]) -> None:
    for notice in notices:
        warnings.warn(notice, PinfoldWarning, stacklevel=2)


class Instance:
    """Takes over `scratch`, which may already pin the layers of `record`."""

    _hidden: Hidden | None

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
            writes += ("/",) * bool(extras.container and extras.container.shares)
            asked = spec._replace(rw=writes)
            sharer = extras.container.sharer if extras.container else ""
            self.rootfs, origin = acquire(asked, record, self.state, scratch, progress, sharer)
            failing.callback(self.rootfs.close)
            try:
                notices = self._boot(origin, extras, scratch)
            except OSError as error:
                raise HostError(f"cannot start a sandbox: {error}", "launch_failed") from None
            failing.callback(self.close)
            if self.layout.guarded.get("hidden"):
                from pinfold.backends.local.hidden import Hidden

                self._hidden = Hidden(spec, self.layout, self)
            warn(notices + [ONE_ID] * (self.layout.image and ids().count == 1))
            failing.pop_all()

    def _begin(self, spec: Spec, scratch: str) -> None:
        self.spec = spec
        self.scratch = self.storage = scratch
        self.state = state_dir()
        self.paused = False
        self.disk: DiskLimit | None = None
        self.guards: Guards | None = None
        self._hidden = None
        self.on_uncovered: Callable[[], object] | None = None  # A hidden path has been replaced.
        self.lock = threading.RLock()  # For stopping, pausing and capturing.
        self._resumed_at = 0.0
        self.resumed = False  # Its processes come from a checkpoint.
        self.process = os.getpid()

    def _boot(self, origin: Origin, extras: Extras, scratch: str) -> list[str]:
        idmapped = ids().real_root and self.spec.filesystem != "host"
        try:
            return self._launch(origin, extras, scratch, idmapped)
        except HostError as error:
            if error.code != "no_staging":
                raise
            # These never run as the host's root.
            if origin.root or extras.hosted or not can(self.spec.runtime, "unmapped_root"):
                raise HostError(str(error), "launch_failed") from None
            notices = self._launch(origin, extras, scratches.new(), idmapped=False)
            return [_NOT_SHIFTED.format(reason=error), *notices]

    def _launch(self, origin: Origin, extras: Extras, scratch: str, idmapped: bool) -> list[str]:
        self.scratch, self.storage = scratch, extras.storage or scratch
        planner = Planner(self.spec, origin, extras, ids(), self.state, scratch, idmapped)
        self.layout = planner.layout
        self.guards = Guards(self.layout.guarded) if self.layout.guarded else None
        for name in self.layout.trees:
            os.makedirs(f"{self.storage}/{name}", 0o755, exist_ok=True)
        cancellation.check()
        self.resumed, saved = bool(origin.checkpoint), origin.checkpoint
        if saved and origin.workspace not in ("", self.layout.workspace):
            raise unusable(f"their workspace was at {printable(str(origin.workspace))}")
        try:
            machine = runtime_named(self.spec.runtime).start(planner.plan)
            machine.state["python"] = f"{saved}/python" if saved else planner.plan["python"]
            self._connect(machine, taken_over=self.resumed)
            self._greet(planner.setup | {"resumed": True} if saved else planner.setup)
        except PinfoldError as error:
            if saved and error.code == "sandbox_lost":
                raise unusable(str(error).partition("\\n")[0][:500]) from None
            unexplained = ("sandbox_lost", "launch_failed", "permission_denied")
            if error.code in (*unexplained, *["no_staging"] * (not idmapped)):
                from pinfold.host.doctor import explain_failure

                raise explain_failure(str(error)) from None
            raise
        return planner.notices + self.machine.notices

    def _connect(self, machine: Machine, taken_over: bool = False) -> None:
        self.machine = machine
        self.connection = Connection(machine.socket, machine.why_ended, taken_over)

    def _greet(self, setup: ops.Setup) -> None:
        with ExitStack() as opened, ExitStack() as failing:
            failing.callback(self._end)
            setup, counters = self.machine.setup(setup)
            fds = [opened.enter_context(open(path, "rb", 0)).fileno() for path in counters.values()]
            greeting = self.connection.open(ops.SETUP(setup | {"counters": [*counters]}), fds=fds)
            self._take_baselines()  # While execd starts.
            deadline = time.monotonic() + _PATIENCE
            while not drive(greeting.bell.until(lambda: greeting.ended, 0.2)):
                self.machine.require_keeper()
                if time.monotonic() > deadline:
                    raise StateError(f"execd did not answer within {_PATIENCE} s", "sandbox_lost")
            drive(greeting.result())
            self.machine.confirm()
            failing.pop_all()

    def _take_baselines(self) -> None:
        stored, scaffold = self.storage != self.scratch, self.machine.scaffold
        for name in self.layout.trees:
            live, index = f"{self.storage}/{name}", self.index(name)
            if stored:
                scaffold[name] = self._extend(live, index, scaffold[name])
            elif os.access(live, os.R_OK | os.X_OK):
                write_index(live, index)
            else:  # It is closed, and one of our subordinate ids owns it.
                owner(write_index, live, index)
        index = self.index("source")
        known = stored and os.path.exists(index) and os.path.getsize(index)
        if self.spec.track_changes and self.layout.source and not known:
            write_index(self.layout.source, index, durable=stored)
        self._limit_disk(None)

    def _extend(self, live: str, index: str, made: list[str]) -> list[str]:
        """A stored tree's baseline is what Pinfold made in it, at this start and earlier ones."""
        try:
            return extend_index(live, index, made)
        except FileError:  # A folder is closed, and one of our subordinate ids owns it.
            return owner(extend_index, live, index, made)

    def _limit_disk(self, baseline: int | None) -> None:
        if limit := self.spec.limits.disk:
            from pinfold.backends.local.disk import DiskLimit
            from pinfold.trees.usage import usage

            paths = self.own_folders() + self.layout.writable
            walk = partial(owner, usage, paths) if self.layout.staged else partial(usage, paths)
            if baseline is None and self.storage != self.scratch:  # Earlier runs' files count.
                baseline = self.job(usage, self.layout.writable)
            self.disk = DiskLimit(
                self.connection, self.machine.cgroup, paths, walk, limit, baseline
            )

    def own_folders(self) -> list[str]:
        return [os.path.realpath(f"{self.storage}/{name}") for name in self.layout.trees]

    def index(self, name: str) -> str:
        """That of a tree, of the host's workspace as "source", or of a capture's layer."""
        lasts = name == "source" or name in self.layout.trees
        return f"{self.storage if lasts else self.scratch}/{name}.index"

    def job(self, function: Callable[..., T], *args: object, **options: object) -> T:
        """Read the sandbox's trees, as their owner if that is not simply us."""
        return (partial(owner, function) if self.layout.staged else function)(*args, **options)

    def require_running(self) -> None:
        if failure := self.connection.failure:
            raise afresh(failure)

    def require_ours(self) -> None:
        if os.getpid() != self.process:
            raise StateError(FORKED)

    @property
    def is_open(self) -> bool:
        """Its files are still there, though its processes may not be."""
        return not self.machine.removed

    def require_open(self) -> None:
        if not self.is_open:
            raise StateError(CLOSED)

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
                if self.guards:
                    self.guards.catch_up(surely=True)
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
        if not self.machine.freezes_all:
            drive(self.connection.open(ops.STOP_ALL({})).result())
        self.machine.freeze()
        self._resumed_at = float("inf")

    def _thaw(self) -> None:
        self._resumed_at = time.monotonic()
        self.machine.thaw()
        if not self.machine.freezes_all:
            self.connection.open(ops.CONTINUE_ALL({}))

    def stop(self, reason: str, code: str | None = None) -> None:
        """End every process, and keep the files."""
        with self.lock:
            self.require_open()
            self.connection.close(StateError(reason, code))
            self.paused = False
            self.machine.stop()
            if self.guards:
                self.guards.catch_up()

    def keep(self, key: str, spec: Spec, hosting: Hosting, bridges: Sequence[int] = ()) -> None:
        """Have a lasting keeper hold on to this for `take_over`. `spec` is its settings by now."""
        from pinfold.backends.local.manifest import Manifest, Run, encode

        with self.lock:
            self.require_running()
            disk = self.disk.baseline if self.disk else None
            run = Run(self.paused, self.machine.scaffold, disk, self.machine.state)
            manifest = encode(Manifest(spec, self.layout, self.rootfs.base, run, hosting))
            image = [self.rootfs.lease.fileno()] if self.rootfs.lease else []
            self.machine.keep(key, manifest, [*image, *bridges])

    @classmethod
    def take_over(cls, holder: KeeperClient, key: str) -> tuple[Instance, Hosting]:
        """A sandbox that an earlier process had kept. One that cannot be used is removed."""
        from pinfold.backends.local.manifest import decode

        (held, manifest), self = take_over(holder, key), cls.__new__(cls)
        try:
            spec, self.layout, base, run, hosting = decode(manifest)
            self._begin(spec, held.scratch)
            self.rootfs = RootfsLease.again(base, self.state)
        except Exception:
            held.socket.close()
            Machine(held, {}).remove()
            raise
        self._connect(runtime_named(spec.runtime).machine(held, run.machine), taken_over=True)
        self.guards = Guards(self.layout.guarded) if self.layout.guarded else None
        self.paused, self.machine.scaffold = run.paused, run.scaffold
        try:
            if not self.paused:
                self._thaw()  # That process may have been killed in the middle of a snapshot.
            if run.disk_baseline is not None:
                self._limit_disk(run.disk_baseline)
        except Exception as error:
            self.connection.close(StateError(str(error), "sandbox_lost"))
        return self, hosting

    def close(self, awaits_deletion: bool = True) -> None:
        """Return once every process and temporary file is gone."""
        if os.getpid() == self.process:
            notices = self._hidden.close() if self._hidden else []
            notices += self._end(awaits_deletion)
            self.rootfs.close()
            warn((self.guards.close() if self.guards else []) + notices)

    def _end(self, awaits_deletion: bool = True) -> list[str]:
        self.connection.close(StateError(CLOSED))
        with self.lock:
            self.paused = False
            return self.machine.remove(awaits_deletion)

    def __del__(self) -> None:
        if hasattr(self, "machine") and os.getpid() == self.process:
            if self._hidden:
                self._hidden.close()
            self.machine.release()
            self.rootfs.close()
