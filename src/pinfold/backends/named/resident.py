"""A named sandbox while the daemon has it loaded.

It runs while a client has entered it, or from being detached until it is stopped. Work on a
stopped one's files *borrows* it: it is launched with no network, no secret and no command, and
still counts as stopped.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from pinfold.backends.local.handle import LocalHandle
from pinfold.backends.local.origin import is_live, without_memory
from pinfold.backends.local.snapshots import Unstored, record_of
from pinfold.backends.named import background, hibernation, launching, store
from pinfold.backends.named.loaded import Loaded
from pinfold.backends.named.served import load
from pinfold.backends.named.store import Entrypoint, Status, Stored
from pinfold.rootfs.plan import Extras
from pinfold.spec.errors import InvalidError, PinfoldError, StateError
from pinfold.spec.states import Transition

if TYPE_CHECKING:
    from pinfold.backends.local.origin import Record
    from pinfold.backends.named.detached import Detached
    from pinfold.backends.named.extension import Extension
    from pinfold.spec.sandbox import Spec

STOP_SECONDS = 10
_LEAVE_SECONDS = 2  # For what is left when the last client goes.
_PATIENCE = 600


class Resident(Loaded):
    """Its life.

    Attributes:
        using: Gives any sandbox of this daemon by its id, and keeps it loaded meanwhile.
        extensions: Those of the present run.
    """

    def __init__(
        self,
        state: str,
        id: str,
        address: str,
        using: Callable[[str], AbstractContextManager[Resident]],
    ) -> None:
        self.using = using
        self.extensions: dict[str, Extension[Resident]] = {}
        self._clients: set[object] = set()
        self._borrowers = 0
        self._detached = self._stopping = self._reviewed = False
        self._commands: Detached | None = None
        super().__init__(state, id, address)

    @property
    def commands(self) -> Detached | None:
        return self._commands

    @property
    def is_stopping(self) -> bool:
        """Whether somebody has asked the present run to end."""
        return self._stopping

    def _require_unreviewed(self) -> None:
        if self._reviewed:
            message = f"the changes of sandbox {self.name} are being reviewed; answer that first"
            raise StateError(message, "sandbox_in_review")

    def _launch(self, spec: Spec, environ: Mapping[str, str], borrowed: bool) -> None:
        self._require_stored()
        self._require_unreviewed()
        launching.await_clean_up(self.status.get("scratch"))
        extras = Extras(programs=self.stored["programs"], environ=environ)
        self._borrowed, self._overrides = borrowed, {}
        try:
            for name, data in self.stored["extensions"].items():
                self.extensions[name] = extension = load(name)(self, data)
                spec, extras = (extension.for_files if borrowed else extension.prepare)(
                    spec, extras
                )
            launching.rebase(self.folder, self.stored)
            base = self.stored["base"]
            base = without_memory(base) if borrowed else base
            handle = launching.new_handle(self.stored, base, spec, extras)
            handle.launching = self._launching
            handle.name, handle.keeps_rule = self.name, self._keep_rule
            with hibernation.waking(self) if is_live(base) else nullcontext():
                handle.start()
            self._handle = handle
            ports = [] if borrowed else self.stored["ports"]
            self._began([[port, self._publish(port, at, host), host] for port, at, host in ports])
        except BaseException:
            self._call_off()
            raise

    def _call_off(self) -> None:
        """A start has failed. Processes that it has woken are saved again."""
        if self._handle and self._handle.instance.resumed:
            with suppress(PinfoldError):
                hibernation.save(self, self._handle)
        self._finish()

    def _launching(self, scratch: str, rollback: Record | None) -> str:
        self.note(scratch=scratch)
        if rollback:
            self.stored = launching.next_files(self.state, self.folder, self.stored, rollback)
        return f"{self.folder}/{self.stored['files']}"

    def _began(self, ports: list[list[Any]], *before: Transition) -> None:
        handle = self.handle
        self._commands = None
        handle.instance.connection.on_close(self._closed)
        if not self._borrowed:
            for extension in self.extensions.values():
                extension.started(handle)
            if handle.instance.resumed:
                self._detached_commands(handle).rejoin(self.stored["entrypoint"])
            fresh: dict[str, Any] = {"exit_code": None, "cause": None, "error": "", "ports": ports}
            fresh["extension_ports"] = [p for each in self.extensions.values() for p in each.ports]
            fresh |= {"started": time.time(), "pid": handle.instance.machine.pid}
            self._move(*before, Transition.START, **fresh)

    def soon(self, work: Callable[[], object]) -> None:
        """Do `work` on a thread of its own, with the lock held, unless the run is over by then."""
        handle = self._handle

        def run() -> None:
            with self.lock:
                if self._handle is not handle:
                    return
            with self.using(self.id), self.lock:
                if handle and self._handle is handle:
                    work()

        background.start(run, self.using, self.id)

    def _closed(self) -> None:
        """This may be the thread that reads for every sandbox, which must live on."""
        with suppress(RuntimeError):  # With no thread to be had, the next request notices.
            self.soon(self._check)

    def _check(self) -> None:
        if failure := self.handle.instance.connection.failure:
            self._finish(str(failure))

    def _finish(self, error: str = "") -> None:
        """End the run, if there is one, and keep the files."""
        handle, ran = self._handle, self._can(Transition.STOP)
        try:
            for extension in self.extensions.values():
                with suppress(Exception):
                    extension.stopping()
            if handle and handle.instance.is_open:
                with suppress(PinfoldError):
                    handle.instance.stop(f"sandbox {self.name} was stopped", "sandbox_stopped")
            if handle and ran:
                self._keep_network_log()
            if handle:
                handle.close()
        finally:
            self._handle = None
            self._detached = self._stopping = self._borrowed = False
            self._clients.clear()
            ending = self._commands.finish() if self._commands else {}
            self._commands = None
            if ran:
                self._move(
                    Transition.STOP, finished=time.time(), error=error, **store.IDLE, **ending
                )
            while self.extensions:
                with suppress(Exception):  # One that fails must not keep the sandbox running.
                    self.extensions.popitem()[1].stopped()
            self.lock.notify_all()
        if ran and self.stored["auto_remove"]:
            self.do_remove(force=False)

    @contextmanager
    def files(self) -> Iterator[LocalHandle]:
        with self.lock:
            self._notice_loss()
            if not self._handle:
                self._launch(launching.spec_for_files(self.stored), os.environ, borrowed=True)
            handle, borrowed = self.handle, self._borrowed
            self._borrowers += borrowed
        try:
            yield handle
        finally:
            with self.lock:
                self._borrowers -= borrowed
                if self._borrowed and not self._borrowers:
                    self._finish()

    def _notice_loss(self) -> None:
        if self._handle:
            self._check()

    def await_turn(self) -> None:
        if not self.lock.wait_for(lambda: not (self._borrowed or self._stopping), _PATIENCE):
            message = f"the files of sandbox {self.name} are in use; `pinfold stop` ends that"
            raise StateError(message, "sandbox_busy")
        self._notice_loss()

    @contextmanager
    def enter(self, files_only: bool = False, **how: Any) -> Iterator[dict[str, Any]]:
        if files_only:
            with self.files():
                yield self.about()
            return
        with self.lock:
            self.start(**how)
            about = self.about()
            self._clients.add(client := object())
        try:
            yield about
        finally:
            with self.lock:
                if client in self._clients:
                    self._clients.remove(client)
                    if not (self._clients or self._detached):
                        self.end_run(_LEAVE_SECONDS)

    def start(
        self,
        environ: Mapping[str, str],
        secrets: Mapping[str, str] | None = None,
        change: Mapping[str, Any] | None = None,
    ) -> None:
        """`change` has new parts of the record, and as `before` the settings that it started from.

        They are stored only once they have taken effect.
        """
        self.await_turn()
        change = dict(change or {})
        if change.pop("before", self.settings()) != self.settings():
            raise StateError("the sandbox's settings have just been changed", "settings_changed")
        old, new = self.stored, Stored(**self.stored | change)  # type: ignore[typeddict-item]
        if self._handle:
            return self._reconfigure(new, environ, secrets or {}, [*change.get("passed", ())])
        launching.check_change(self.state, old, new)
        spec = launching.spec_to_run(new, environ, secrets or {})
        try:
            self.stored = new
            self._launch(spec, environ, borrowed=False)
            store.claim_volumes(self.state, self.folder, new["settings"])
            if self.stored is new and new != old:
                store.save(self.folder, new)
        except BaseException:
            self._call_off()
            if self.stored is new:
                self.stored = old
            elif new != old:  # A wake has stored them too soon.
                store.save(self.folder, old := old | {"base": self.stored["base"]})
                self.stored = old
            raise
        return None

    def do_detach(
        self, entrypoint: bool = False, command: Any = None, cwd: Any = None, **_: Any
    ) -> None:
        """Leave it running. With `entrypoint`, also start that, unless this run has done so.

        A `command` becomes the entrypoint, or is run beside it if the sandbox is detached already.
        """
        with self.lock:
            handle, main = self._running(), self.stored["entrypoint"]
            if entrypoint or command:
                commands = self._detached_commands(handle)
                given = Entrypoint(command=command, cwd=cwd)
                if command and (self._detached or commands.entrypoint):
                    commands.run(given, self.command_defaults({}), False)
                elif not commands.entrypoint:
                    if command:
                        self.save(entrypoint=(main := (main or given) | given))
                    if main:
                        commands.run(main, self.command_defaults({}), True)
            self._detached = True

    def _detached_commands(self, handle: LocalHandle) -> Detached:
        from pinfold.backends.named.detached import Detached

        commands: Detached = self._commands or Detached(
            handle.channel(),
            self.folder,
            lambda: self.soon(lambda: self._exited(commands)),
            [extension.output for extension in self.extensions.values()],
            (self.stored["entrypoint"] or Entrypoint(command=[])).get("log_bytes"),
        )
        self._commands = commands
        return commands

    def do_is_last(self) -> bool:
        """Whether it stops when the client that asks leaves it."""
        return len(self._clients) <= 1 and not self._detached

    def _exited(self, commands: Detached) -> None:
        if commands is self._commands and commands.entrypoint:
            if commands.entrypoint.get("ends"):
                self._finish()
            else:
                self.note(**commands.ending)

    def do_stop(self, timeout: float) -> None:
        with self.lock:
            if is_live(self.stored["base"]):
                hibernation.drop(self)
        self.end_run(timeout)

    def end_run(self, timeout: float) -> None:
        """Processes that are saved stay so."""
        with self.lock:
            if not (handle := self._handle):
                return
            commands, self._stopping = self._commands, True
            if timeout:
                with suppress(PinfoldError):
                    handle.resume()
        if timeout:  # Without the lock, so that another client can cut this short.
            started = time.monotonic()
            if commands:
                commands.ask_to_end(timeout)
            handle.terminate(max(0, started + timeout - time.monotonic()))
        with self.lock:
            if self._handle is handle:
                self._finish()

    def do_hibernate(self) -> None:
        with self.lock:
            self._notice_loss()
            if self.is_running or not is_live(self.stored["base"]):
                hibernation.require_possible(self)
                hibernation.save(self, self._running())
                self._stopping = True
                self._finish()
                self.note(exit_code=None, cause=None)

    def do_kill(self) -> None:
        with self.lock:
            self._stopping = True
            self._finish()

    def do_remove(self, force: bool) -> None:
        with self.lock:
            self._notice_loss()
            self._require_unreviewed()
            if self._can(Transition.STOP) and not force:
                message = f"sandbox {self.name} is running; stop it first, or give --force"
                raise StateError(message, "sandbox_running")
            self._finish()
            if self._can(Transition.REMOVE):
                self._removed = True
                store.remove(self.state, self.folder)

    def do_wait(self, exits: bool) -> Status:
        """Until it is not running, or with `exits`, until its entrypoint is not."""
        with self.lock:
            run = self._handle

            def over() -> bool:
                ended = exits and self.status.get("exit_code") is not None
                return ended or self._handle is not run or not self.is_running

            self.lock.wait_for(over)
            return self.status

    def do_pause(self) -> None:
        with self.lock:
            self._running().pause()
            if self._can(Transition.PAUSE):  # Asking twice is fine.
                self._move(Transition.PAUSE)
            for extension in self.extensions.values():
                extension.paused(True)

    def do_resume(self) -> None:
        with self.lock:
            self._running().resume()
            if self._can(Transition.RESUME):
                self._move(Transition.RESUME)
            for extension in self.extensions.values():
                extension.paused(False)

    def do_rollback(self, snapshot: str) -> None:
        with self.files() as handle, self.lock:
            commands, record = self._commands, record_of(snapshot)
            try:
                handle.rollback(Unstored(without_memory(record) if self._borrowed else record))
                if self._borrowed and is_live(record):  # They go on when it is started.
                    hibernation.keep(self, record["trees"]["memory"])
            finally:
                self._notice_loss()
            if commands:
                commands.finish()
            self._began(self.status.get("ports", []), Transition.ROLL_BACK)
            if commands and commands.entrypoint:
                self.do_detach(entrypoint=True)

    @contextmanager
    def review(self) -> Iterator[list[Any]]:
        """It stops the sandbox, which cannot start until the client has decided."""
        if not self.settings()["review"]:
            raise InvalidError("only a sandbox made with review holds its changes back")
        self.end_run(_LEAVE_SECONDS)
        with self.lock:
            self.await_turn()
            with self.files() as handle:
                fields = handle.review()._pending.fields()
            self._finish()
            self._reviewed = True
        try:
            yield fields
        finally:
            self._reviewed = False

    def do_settle(self, undecided: list[str]) -> None:
        """After a review, all else has been applied or discarded."""
        with self.lock:
            if self._reviewed:
                launching.settle(self.folder, self.stored, undecided)
