"""A named sandbox while the daemon has it loaded.

It runs while a client has entered it, or from being detached until it is stopped. Work on a
stopped one's files *borrows* it: it is launched with no network, no secret and no command, and
still counts as stopped.
"""

from __future__ import annotations

import fcntl
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from pinfold.backends.local.handle import LocalHandle
from pinfold.backends.named import calls, launching, places, settings, store
from pinfold.backends.named.served import Served, load
from pinfold.backends.named.store import Entrypoint, Status, Stored
from pinfold.host.state import write_whole
from pinfold.kernel.atfork import close_private, open_private
from pinfold.rootfs.plan import Extras
from pinfold.spec import stored as plain_data
from pinfold.spec.errors import InvalidError, PinfoldError, StateError
from pinfold.spec.states import State

if TYPE_CHECKING:
    from pinfold.backends.local.origin import Record
    from pinfold.backends.named.detached import Detached
    from pinfold.spec.network import Policy, Rule
    from pinfold.spec.sandbox import Spec

STOP_SECONDS = 10
_LEAVE_SECONDS = 2  # For what is left when the last client goes.
_BORROW_PATIENCE = 600


class Extension:
    """Code that runs in the daemon during each run of a sandbox.

    A sandbox's `extensions` map "module:Class" to JSON data. An error from `prepare` or `started`
    fails the start. A rollback calls `started` again.
    """

    def __init__(self, resident: Resident, data: Any) -> None:
        self.resident, self.data = resident, data

    def prepare(self, spec: Spec, extras: Extras) -> tuple[Spec, Extras]:
        return spec, extras

    def for_files(self, spec: Spec) -> Spec:
        """In place of all the others, when a stopped sandbox is borrowed."""
        return spec

    def started(self, handle: LocalHandle) -> None: ...

    def stopped(self) -> None: ...


class Resident(Served):
    """Attributes:
    lock: Held for each change of state. It is notified of each.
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
        super().__init__(None)
        self.state, self.id, self.folder, self.using = state, id, places.folder(state, id), using
        self.lock = threading.Condition()
        self.extensions: dict[str, Extension] = {}
        self._clients: set[object] = set()
        self._borrowers = 0
        self._borrowed = self._detached = self._removed = self._reviewed = False
        self._commands: Detached | None = None
        self._overrides: dict[str, Any] = {}
        self._load(address)

    def _load(self, address: str) -> None:
        with ExitStack() as failing:
            try:
                self._fd = open_private(self.folder)
                failing.callback(close_private, self._fd)
                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except FileNotFoundError:
                raise places.not_found(self.id) from None
            except BlockingIOError:
                raise StateError("another process has the sandbox", calls.ELSEWHERE) from None
            with suppress(FileNotFoundError):
                os.unlink(f"{self.folder}/socket")
            info = store.describe(self.folder)
            self.stored, self.status = info.stored, info.status
            if info.state != self.status.get("state", State.CREATED):
                self.note(state=info.state.value)
            with store.storing():
                os.link(address, f"{self.folder}/socket")
            failing.pop_all()

    def unload(self) -> None:
        with suppress(OSError):
            os.unlink(f"{self.folder}/socket")
        close_private(self._fd)

    @property
    def name(self) -> str:
        return self.stored["name"]

    @property
    def is_launched(self) -> bool:
        return self._handle is not None

    @property
    def is_running(self) -> bool:
        return self._handle is not None and not self._borrowed

    def note(self, **changes: Any) -> None:
        """Change the status. A full disk must not keep a sandbox from stopping."""
        with self.lock, suppress(OSError):
            self.status = Status(**self.status | changes)  # type: ignore[typeddict-item]
            self.lock.notify_all()
            store.write_status(self.folder, self.status)

    def save(self, **changes: Any) -> None:
        """Change the record, durably."""
        with self.lock:
            self._require_stored()
            new = Stored(**self.stored | changes)  # type: ignore[typeddict-item]
            if new["name"] != self.name:
                store.publish(self.state, new)
            elif new != self.stored:
                store.save(self.folder, new)
            self.stored = new

    def _require_stored(self) -> None:
        if self._removed:
            raise places.not_found(self.name)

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
                if borrowed:
                    spec = load(name)(self, data).for_files(spec)
                    continue
                self.extensions[name] = extension = load(name)(self, data)
                spec, extras = extension.prepare(spec, extras)
            handle = launching.new_handle(self.stored, spec, extras)
            handle.launching = self._launching
            handle.name, handle.keeps_rule = self.name, self._keep_rule
            handle.start()
            self._handle = handle
            ports = [] if borrowed else self.stored["ports"]
            self._began([[port, handle.publish(port, at, host), host] for port, at, host in ports])
        except BaseException:
            self._finish()
            raise

    def _launching(self, scratch: str, rollback: Record | None) -> str:
        self.note(scratch=scratch)
        if rollback:
            self.stored = launching.next_files(self.state, self.folder, self.stored, rollback)
        return f"{self.folder}/{self.stored['files']}"

    def _began(self, ports: list[list[Any]]) -> None:
        handle = self.handle
        self._commands = None
        handle.instance.connection.on_close(lambda: self.soon(self._check))
        if not self._borrowed:
            for extension in self.extensions.values():
                extension.started(handle)
            fresh: dict[str, Any] = {"exit_code": None, "cause": None, "error": "", "ports": ports}
            self.note(
                state="running", started=time.time(), pid=handle.instance.machine.pid, **fresh
            )

    def soon(self, work: Callable[[], object]) -> None:
        """Do `work` on a thread of its own, with the lock held, unless the run is over by then."""
        handle = self._handle

        def run() -> None:
            with suppress(PinfoldError, OSError), self.using(self.id), self.lock:
                if handle and self._handle is handle:
                    work()

        threading.Thread(target=run, daemon=True).start()

    def _check(self) -> None:
        if failure := self.handle.instance.connection.failure:
            self._finish(str(failure))

    def _finish(self, error: str = "") -> None:
        """End the run, if there is one, and keep the files."""
        handle, ran = self._handle, self.status.get("state") in ("running", "paused")
        try:
            if handle and handle.instance.is_open:
                with suppress(PinfoldError):
                    handle.instance.stop(f"sandbox {self.name} was stopped", "sandbox_stopped")
            if handle and ran and handle.gateway:
                with suppress(OSError):
                    log = json.dumps(super().do_network_log()).encode()
                    write_whole(f"{self.folder}/network.json", log, 0o600, durable=False)
            if handle:
                handle.close()
        finally:
            self._handle, self._detached, self._borrowed = None, False, False
            self._clients.clear()
            ending = self._commands.finish() if self._commands else {}
            self._commands = None
            while self.extensions:
                with suppress(Exception):  # One that fails must not keep the sandbox running.
                    self.extensions.popitem()[1].stopped()
            if ran:
                self.note(
                    state="stopped", finished=time.time(), pid=0, ports=[], error=error, **ending
                )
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

    def _await_borrowers(self) -> None:
        if not self.lock.wait_for(lambda: not self._borrowed, _BORROW_PATIENCE):
            message = f"the files of sandbox {self.name} are in use; `pinfold stop` ends that"
            raise StateError(message, "sandbox_busy")
        self._notice_loss()

    def about(self) -> dict[str, Any]:
        about = super().about()
        about["env"] = about["env"] | self._overrides.get("env", {})
        return about | {"name": self.name, "ports": self.status.get("ports", [])}

    def settings(self) -> dict[str, Any]:
        return self.stored["settings"]

    def command_defaults(self, fields: Any) -> Any:
        if env := self._overrides.get("env"):
            fields["env"] = env | fields.get("env", {})
        if "cwd" in self._overrides and "cwd" not in fields and not fields.get("git"):
            fields |= {"cwd": self._overrides["cwd"] or ".", "whole": True}
        return fields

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
                        self.do_stop(_LEAVE_SECONDS)

    def start(
        self,
        environ: Mapping[str, str],
        secrets: Mapping[str, str] | None = None,
        change: Mapping[str, Any] | None = None,
    ) -> None:
        """`change` has new parts of the record, and as `before` the settings that it started from.

        They are stored only once they have taken effect.
        """
        self._await_borrowers()
        change = dict(change or {})
        if change.pop("before", self.settings()) != self.settings():
            raise StateError("the sandbox's settings have just been changed", "settings_changed")
        old, new = self.stored, Stored(**self.stored | change)  # type: ignore[typeddict-item]
        if self._handle:
            return self._reconfigure(new, environ, secrets or {}, [*change.get("passed", ())])
        try:
            launching.check_change(self.state, old, new)
            self.stored = new
            self._launch(launching.spec_to_run(new, environ, secrets or {}), environ, False)
        finally:
            self.stored = old
        try:
            return self.save(**change)
        except BaseException:
            self._finish()
            raise

    def _reconfigure(
        self, new: Stored, environ: Mapping[str, str], secrets: Mapping[str, str], passed: list[str]
    ) -> None:
        before, after, handle = self.settings(), new["settings"], self.handle
        changed = settings.differences(before, after)
        live = (
            settings.LIVE if "host" not in (before["network"], after["network"]) else ("env", "cwd")
        )
        if late := [name for name in changed if name not in live]:
            why = f"it cannot change while that runs. Run `pinfold stop {self.name}` first."
            raise settings.refusal(self.name, late[0], why)
        for port, at, host in new["ports"]:
            self.do_publish(port, at, host)
        if "network" in changed:
            self.set_policy(settings.policy_of(after))
        self.save(settings=after, passed=new["passed"])
        env = {
            name: value for name, value in after["env"].items() if before["env"].get(name) != value
        }
        env |= {name: environ[name] for name in passed if name in environ}
        placeholders = dict(handle.spec.vault.variables) if handle.spec.vault else {}
        env = {name: value for name, value in env.items() if name not in placeholders}
        self._overrides["env"] = self._overrides.get("env", {}) | env
        self._overrides |= {"cwd": after["cwd"]} if "cwd" in changed else {}
        if secrets and (gateway := handle.gateway):
            gateway.replace_vault(lambda vault: settings.with_values(vault, secrets))

    def do_detach(
        self, entrypoint: bool = False, command: Any = None, cwd: Any = None, **_: Any
    ) -> None:
        """Leave it running. With `entrypoint`, also start that, unless this run has done so.

        A `command` becomes the entrypoint, or is run beside it if the sandbox is detached already.
        """
        with self.lock:
            handle, main = self._running(), self.stored["entrypoint"]
            if entrypoint or command:
                from pinfold.backends.named.detached import Detached

                self._commands = commands = self._commands or Detached(
                    handle.channel(), self.folder, lambda: self.soon(lambda: self._exited(commands))
                )
                if command and self._detached:
                    commands.run(
                        Entrypoint(command=command, cwd=cwd), self.command_defaults({}), False
                    )
                elif not commands.entrypoint:
                    if command:
                        main = {**(main or Entrypoint(command=[])), "command": command, "cwd": cwd}
                        self.save(entrypoint=main)
                    if main:
                        commands.run(main, self.command_defaults({}), True)
            self._detached = True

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
            if not (handle := self._handle):
                return
            commands = self._commands
        if timeout:  # Without the lock, so that another client can cut this short.
            started = time.monotonic()
            if commands:
                commands.ask_to_end(timeout)
            handle.terminate(max(0, started + timeout - time.monotonic()))
        with self.lock:
            if self._handle is handle:
                self._finish()

    def do_remove(self, force: bool) -> None:
        with self.lock:
            self._notice_loss()
            self._require_unreviewed()
            if self.is_running and not force:
                message = f"sandbox {self.name} is running; stop it first, or give --force"
                raise StateError(message, "sandbox_running")
            self._finish()
            if not self._removed:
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

    def do_update(self, **changes: Any) -> None:
        self.save(**changes)

    def do_pause(self) -> None:
        with self.lock:
            self._running().pause()
            self.note(state="paused")

    def do_resume(self) -> None:
        with self.lock:
            self._running().resume()
            self.note(state="running")

    def _running(self) -> LocalHandle:
        if not self.is_running:
            raise StateError(f"sandbox {self.name} is not running", "sandbox_stopped")
        return self.handle

    def do_rollback(self, snapshot: str) -> None:
        with self.files() as handle, self.lock:
            commands = self._commands
            try:
                handle.rollback(snapshot)
            finally:
                self._notice_loss()
            if commands:
                commands.finish()
            self._began(self.status.get("ports", []))
            if commands and commands.entrypoint:
                self.do_detach(entrypoint=True)

    @contextmanager
    def review(self) -> Iterator[list[Any]]:
        """It stops the sandbox, which cannot start until the client has decided."""
        if not self.settings()["review"]:
            raise InvalidError("only a sandbox made with review holds its changes back")
        self.do_stop(_LEAVE_SECONDS)
        with self.lock:
            self._await_borrowers()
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
                launching.settle(
                    f"{self.folder}/{self.stored['files']}", self.settings(), undecided
                )

    def do_publish(self, port: int, host_port: int, host: str) -> int:
        with self.lock:
            now = self.status.get("ports", []) if self.is_running else []
            known = [at for p, at, h in now if (p, h) == (port, host) and host_port in (0, at)]
            chosen = known[0] if known else host_port
            if self.is_running and not known:
                chosen = self.handle.publish(port, host_port, host)
                self.note(ports=[*now, [port, chosen, host]])
            others = [
                p for p in self.stored["ports"] if not host_port or p[1:] != [host_port, host]
            ]
            if [port, host_port, host] not in self.stored["ports"]:
                self.save(ports=[*others, [port, host_port, host]])
            return int(chosen)

    def do_policy(self) -> dict[str, Any]:
        return plain_data.data_of(settings.policy_of(self.settings()))

    def do_patch_policy(self, rules: list[str], remove: list[str]) -> dict[str, Any]:
        from pinfold.spec.network import Rule, patched

        added = [Rule(*rule.split()) for rule in rules]  # type: ignore[arg-type]
        with self.lock:
            self.set_policy(patched(settings.policy_of(self.settings()), added, remove))
            return self.do_policy()

    def do_replace_policy(self, policy: dict[str, Any]) -> dict[str, Any]:
        with self.lock:
            settings.policy_of(self.settings())  # The host's network has none to replace.
            self.set_policy(plain_data.policy_from(policy))
            return self.do_policy()

    def _keep_rule(self, rule: Rule) -> None:
        from pinfold.spec.network import appended

        with self.lock:
            self.set_policy(appended(settings.policy_of(self.settings()), rule))

    def set_policy(self, policy: Policy) -> None:
        """Put it in force and store it, or do neither."""
        with self.lock:
            former = self.handle.network_policy() if self.is_running else None
            if former is not None:
                self.handle.replace_network_policy(policy)
            try:
                self.save(settings=self.settings() | {"network": plain_data.data_of(policy)})
            except BaseException:
                if former is not None:
                    self.handle.replace_network_policy(former)
                raise

    def do_network_log(self, skip: int = 0) -> dict[str, Any]:
        with self.lock:
            if self.is_running:
                return super().do_network_log(skip)
        try:
            with open(f"{self.folder}/network.json", "rb") as file:
                last: dict[str, Any] = json.load(file)
        except (FileNotFoundError, ValueError):
            return {"events": [], "dropped": 0}
        return last
