"""A sandbox of this process, as other processes reach it. `resident` extends it for named ones."""

from __future__ import annotations

import _socket
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from pinfold.backends.local.channel import LocalChannel
from pinfold.backends.local.handle import LocalHandle, record_or_none
from pinfold.backends.named import rpc, upgrades
from pinfold.backends.named.notices import collecting, notice
from pinfold.backends.named.relay import Relay
from pinfold.concurrency.waiting import drive
from pinfold.host import wire
from pinfold.spec import stored
from pinfold.spec.errors import InvalidError, StateError, printable


class WithFds(NamedTuple):
    """An answer with descriptors, which are closed here once they are sent."""

    value: object
    fds: list[int]


class Served:
    """Each `do_VERB` answers a request, with plain data. `enter` and `review` last."""

    is_plain = True

    def __init__(self, handle: LocalHandle | None) -> None:
        self._handle = handle

    @property
    def handle(self) -> LocalHandle:
        if self._handle is None:
            raise StateError("the sandbox is not running", "sandbox_stopped")
        return self._handle

    def files(self) -> AbstractContextManager[LocalHandle]:
        """For work that needs only the sandbox's files."""
        return nullcontext(self.handle)

    def channel(self) -> LocalChannel:
        return self.handle.channel()

    def command_defaults(self, fields: Any) -> Any:
        return fields

    def about(self) -> dict[str, Any]:
        handle = self.handle
        return handle.about._asdict() | {"name": None, "settings": self.settings()}

    def settings(self) -> dict[str, Any]:
        from pinfold.backends.named.settings import to_store

        return to_store(self.handle.spec_now(), resolve=False)[0]

    @contextmanager
    def enter(self, **_: Any) -> Iterator[dict[str, Any]]:
        self.handle.instance.require_running()
        yield self.about()

    def do_detach(self, **_: Any) -> None:
        raise unnamed("left running")

    def do_stop(self, timeout: float) -> None:
        self.handle.terminate(timeout)
        self.handle.instance.stop("the sandbox was stopped from outside")

    def do_hibernate(self) -> None:
        raise unnamed("hibernated")

    def do_remove(self, force: bool) -> None:
        if not force:
            raise StateError("the sandbox is running; stop it, or give --force", "sandbox_running")
        self.do_stop(0)

    def do_pause(self) -> None:
        self.handle.pause()

    def do_resume(self) -> None:
        self.handle.resume()

    def do_usage(self) -> dict[str, Any]:
        return vars(self.handle.usage())

    def do_counters(self) -> dict[str, Any]:
        return drive(self.handle.counters())

    def do_changes(self, since: str | None) -> list[tuple[str, str]]:
        with self.files() as handle:
            found = handle.history().changes(
                record_or_none(since), notice_untracked if self.is_plain else None
            )
        return [(each.path, each.kind) for each in found]

    def do_patch(self, since: str | None) -> WithFds:
        with self.files() as handle:
            return WithFds(None, [handle.history().patch(record_or_none(since), notice_untracked)])

    def do_diff(self, path: str, since: str | None) -> bytes:
        with self.files() as handle:
            return handle.diff(path, since)

    def _capturing(self, live: bool) -> AbstractContextManager[LocalHandle]:
        return nullcontext(self._running()) if live else self.files()

    def _running(self) -> LocalHandle:
        return self.handle

    def do_snapshot(self, name: str | None, live: bool = False) -> str:
        with self._capturing(live) as handle:
            return handle.snapshot(name, live).id

    def do_capture(self, holder: str, durable: bool, live: bool = False) -> dict[str, Any]:
        """The files, in layers that the client's directory pins, and the settings by now."""
        with self._capturing(live) as handle:
            record = handle.history().capture(holder, durable, handle.live(live))
            vault = handle.spec_now().vault
        secrets = {each.name: each.value for each in vault.credentials} if vault else {}
        env = handle.spec.env
        return {"record": record, "settings": self.settings(), "secrets": secrets, "env": env}

    def do_rollback(self, snapshot: str) -> None:
        raise unnamed("rolled back from outside, which would end its command")

    def review(self) -> AbstractContextManager[list[Any]]:
        raise unnamed("reviewed from outside, as it asks when its command ends")

    def do_connect(self, port: int) -> WithFds:
        return WithFds(None, [self.handle.connect(port).detach()])

    def do_publish(self, port: int, host_port: int, host: str) -> int:
        return self.handle.publish(port, host_port, host)

    def do_unpublish(self, port: int, host_port: int | None) -> None:
        self.handle.unpublish(host_port or port)

    def do_settings(self) -> dict[str, Any]:
        return self.settings()

    def do_policy(self) -> dict[str, Any]:
        return stored.data_of(self.handle.network_policy())

    def do_patch_policy(self, rules: list[str], remove: list[str]) -> dict[str, Any]:
        from pinfold.spec.network import Rule

        added = [Rule(*rule.split()) for rule in rules]  # type: ignore[arg-type]
        return stored.data_of(self.handle.patch_network_policy(added, remove))

    def do_replace_policy(self, policy: dict[str, Any]) -> dict[str, Any]:
        return stored.data_of(self.handle.replace_network_policy(stored.policy_from(policy)))

    def do_network_log(self, skip: int = 0) -> dict[str, Any]:
        log = self.handle.network_log()
        events = log[max(0, skip - log.dropped) :]
        return {"events": [vars(event) for event in events], "dropped": log.dropped}

    def do_would_allow(self, targets: list[tuple[str, int | None, str | None]]) -> list[bool]:
        gateway = self.handle.network_gateway()
        return [gateway.would_allow(*target) for target in targets]

    def do_verdicts(self) -> int:
        """How many there have been, for `skip`."""
        log = self.handle.network_log()
        return len(log) + log.dropped

    def do_lacked_network(self) -> bool:
        from pinfold.backends.local.network import lacked_network

        return lacked_network(self.handle.spec_now(), self.handle.instance)

    def do_call(self, function: str, arguments: dict[str, Any]) -> object:
        """Call one of Pinfold's functions, named as "module:function", with this object first."""
        return load(function)(self, **arguments)


def notice_untracked(workspace: str) -> None:
    notice(f"{printable(workspace)} is left out, as no copy of its earlier state is kept")


def load(function: str) -> Any:
    from importlib import import_module

    module, _, name = function.partition(":")
    if not module.startswith("pinfold."):
        raise InvalidError(f"{printable(function)} is no part of Pinfold")
    return getattr(import_module(module), name)


def unnamed(what: str) -> InvalidError:
    return InvalidError(f"a sandbox without a name cannot be {what}", "sandbox_unnamed")


def is_ours(sock: _socket.socket) -> bool:
    peer = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return memoryview(peer).cast("I")[1] == os.geteuid()


def serve(sock: _socket.socket, using: Callable[[str], AbstractContextManager[Served]]) -> None:
    """One connection, on a thread of its own. `using` gives the sandbox that has an id."""
    try:
        sock.setblocking(True)
        if not is_ours(sock):
            return None
        (version, *request), fds = wire.receive(sock)
        if version != rpc.VERSION:
            message = "the sandbox was started by another release of Pinfold; stop it with that"
            raise StateError(message, "keeper_outdated")
        id, verb, arguments = request
        if verb == "channel":
            return Relay(_socket.socket(fileno=fds[0]), lambda: using(id)).serve()
        if verb == "service":  # It is for no one sandbox, and has the connection to itself.
            load(arguments.pop("function"))(sock, fds, using, **arguments)
            return None
        with using(id) as served:
            wire.send(sock, ("ok", (True, [])))
            _answer(sock, served, verb, arguments)
    except EOFError:
        pass  # It only looked whether anybody listens.
    except Exception as error:
        wire.send_failure(sock, error)
    finally:
        wire.hang_up(sock)
    return None


def _answer(sock: _socket.socket, served: Served, verb: str, arguments: dict[str, Any]) -> None:
    upgrades.check(verb)
    with collecting() as notices:
        if verb in ("enter", "review"):
            with getattr(served, verb)(**arguments) as about, suppress(EOFError, ConnectionError):
                wire.send(sock, ("ok", (about, notices)))
                notices.clear()
                wire.receive(sock)
            value = None
        elif handler := getattr(served, f"do_{verb}", None):
            value = handler(**arguments)
        else:
            raise InvalidError(f"this sandbox takes no request '{printable(verb)}'", "unknown_op")
    value, fds = value if isinstance(value, WithFds) else (value, [])
    try:
        wire.send(sock, ("ok", (value, notices)), fds)
    finally:
        for fd in fds:
            os.close(fd)
