"""A named sandbox's record while the daemon has it loaded, and the settings that change live."""

from __future__ import annotations

import fcntl
import json
import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from pinfold.backends.named import locations, rpc, settings, store
from pinfold.backends.named.served import Served
from pinfold.backends.named.store import Status, Stored
from pinfold.host.state import write_whole
from pinfold.kernel.atfork import close_private, open_private
from pinfold.spec import stored as plain_data
from pinfold.spec.errors import HostError, InvalidError, StateError
from pinfold.spec.states import TRANSITIONS, State, Transition

if TYPE_CHECKING:
    from pinfold.backends.local.handle import LocalHandle
    from pinfold.spec.network import Policy, Rule


class Loaded(Served):
    """It has the directory's lock, and a link there to the daemon's socket, until `unload`.

    Attributes:
        lock: Held for each change of state. It is notified of each.
    """

    is_plain = False

    def __init__(self, state: str, id: str, address: str) -> None:
        super().__init__(None)
        self.state, self.id, self.folder = state, id, locations.folder(state, id)
        self.lock = threading.Condition()
        self._borrowed = self._removed = False
        self._overrides: dict[str, Any] = {}  # The settings that have changed since the launch.
        self._load(address)

    def _load(self, address: str) -> None:
        with ExitStack() as failing:
            try:
                self._fd = open_private(self.folder)
                failing.callback(close_private, self._fd)
                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except FileNotFoundError:
                raise locations.not_found(self.id) from None
            except BlockingIOError:
                raise StateError("another process has the sandbox", rpc.ELSEWHERE) from None
            with suppress(FileNotFoundError):
                os.unlink(f"{self.folder}/socket")
            info = store.describe(self.folder)
            self.stored, self.status = info.stored, info.status
            if info.state is State.STOPPED and self.status.get("state") != info.state:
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

    @property
    def phase(self) -> State:
        """Its state, in which being borrowed does not show. `state` is the state directory."""
        return State.GONE if self._removed else store.state_of(self.status)

    def _can(self, transition: Transition) -> bool:
        return self.phase in TRANSITIONS[transition]

    def _move(self, *transitions: Transition, **changes: Any) -> None:
        state = self.phase
        for transition in transitions:
            state = TRANSITIONS[transition][state]
        self.note(state=state.value, **changes)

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

    def _running(self) -> LocalHandle:
        if not self.is_running:
            raise StateError(f"sandbox {self.name} is not running", "sandbox_stopped")
        return self.handle

    def _require_stored(self) -> None:
        if self._removed:
            raise locations.not_found(self.name)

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

    def _reconfigure(
        self, new: Stored, environ: Mapping[str, str], secrets: Mapping[str, str], passed: list[str]
    ) -> None:
        before, after, handle = self.settings(), new["settings"], self.handle
        changed = settings.differences(before, after)
        on_host = "host" in (before["network"], after["network"])
        live = [name for name in settings.LIVE if not (on_host and name == "network")]
        if late := [name for name in changed if name not in live]:
            why = f"it cannot change while that runs. Run `pinfold stop {self.name}` first."
            raise settings.refusal(self.name, late[0], why)
        for port, at, host in new["ports"]:
            self.do_publish(port, at, host)
        if "network" in changed:
            self.set_policy(settings.policy_of(after))
        self.save(
            settings=after, passed=new["passed"], labels=new["labels"], extensions=new["extensions"]
        )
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

    def do_update(self, **changes: Any) -> None:
        self.save(**changes)

    def _publish(self, port: int, host_port: int, host: str) -> int:
        try:
            return self.handle.publish(port, host_port, host)
        except HostError as error:
            how = f"`pinfold publish --remove {self.name} {port}` drops this one"
            raise HostError(f"{error}. {how}.", error.code) from None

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

    def do_unpublish(self, port: int, host_port: int | None) -> None:
        """Without `host_port`, wherever the port is published."""
        with self.lock:
            now, stored = self.status.get("ports", []), self.stored["ports"]
            live = [each for each in now if each[0] == port and host_port in (None, each[1])]
            asked = (host_port, 0) if live else (host_port,)
            gone = [e for e in stored if e[0] == port and (host_port is None or e[1] in asked)]
            if not (live or gone):
                raise InvalidError(f"port {port} of sandbox {self.name} is not published there")
            self.save(ports=[each for each in stored if each not in gone])
            for _, at, host in live:
                self.handle.unpublish(at, host)
            self.note(ports=[each for each in now if each not in live])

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

    def _keep_network_log(self) -> None:
        with suppress(OSError):
            if isinstance(self.settings()["network"], dict):
                log = json.dumps(super().do_network_log()).encode()
                write_whole(f"{self.folder}/network.json", log, 0o600, durable=False)
