"""A named sandbox, or a plain `pinfold run`, from any process of its user."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

from pinfold.backends.base import CLOSED, NO_JOIN, NOT_STARTED, About, Handle
from pinfold.backends.local.connection import FORKED
from pinfold.backends.named import locations, rpc
from pinfold.backends.named.channel import NamedChannel
from pinfold.host import wire
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, suppress_code
from pinfold.spec.values import Change, Usage

if TYPE_CHECKING:
    from _socket import socket as RawSocket
    from socket import socket

    from pinfold.backends.local.snapshots import Snapshot, Unstored
    from pinfold.backends.named.log import Piece
    from pinfold.backends.named.review import NamedReview
    from pinfold.backends.named.store import Info, Status
    from pinfold.images.model import Progress
    from pinfold.spec.network import NetworkLog, Policy, Rule

STOP_SECONDS = 10


class NamedHandle:
    """`start` enters the sandbox, and `close` leaves it. Only commands and files need that.

    `prepare` is called first, once. It finds or stores the sandbox and sets `folder`, and gives the
    arguments for entering it.

    Attributes:
        settings, ports: As they were when it was entered.
        created: Whether this handle stored it.
    """

    in_process = False

    def __init__(
        self,
        state: str,
        folder: str = "",
        prepare: Callable[[NamedHandle], dict[str, Any]] = lambda _: {},
    ) -> None:
        self.state, self.folder, self._prepare = state, folder, prepare
        self.id = locations.id_of(folder)
        self.name: str | None = None
        self.progress: Progress | None = None  # Told how its image's pull goes.
        self.created = False
        self.settings: dict[str, Any] = {}
        self.ports: list[list[Any]] = []
        self._about: About | None = None
        self._session: RawSocket | None = None
        self._channel: NamedChannel | None = None
        self._review: tuple[RawSocket, NamedReview] | None = None
        self._closed = False
        self._lock = threading.RLock()
        self._process = os.getpid()

    def __del__(self) -> None:
        if self._session and self._process == os.getpid():
            wire.hang_up(self._session)

    @property
    def about(self) -> About:
        if self._about is None:
            raise StateError(NOT_STARTED, "sandbox_not_started")
        return self._about

    @about.setter
    def about(self, about: About) -> None:
        """For a caller who uses a sandbox that runs, without entering it."""
        self._about = about

    def _require_open(self) -> None:
        if self._process != os.getpid():
            raise StateError(FORKED)
        if self._closed:
            raise StateError(CLOSED)
        if not self.folder:
            raise StateError(NOT_STARTED, "sandbox_not_started")

    def channel(self) -> NamedChannel:
        self._require_open()
        if (found := self._channel) is None or found.failure:
            found = self._channel = NamedChannel(self.folder)
        return found

    def ask(self, verb: str, wake: bool = True, /, **arguments: Any) -> tuple[Any, list[int]]:
        if not (self.folder and verb in ("policy", "network_log", "stop", "remove", "wait")):
            self._require_open()
        sock, value, fds = rpc.begin(self.state, self.folder, verb, arguments, wake)
        wire.hang_up(sock)
        return value, fds

    def call(self, function: str, /, **arguments: Any) -> Any:
        """Call "pinfold.module:function" where the sandbox is held, with its `Served` first."""
        return self.ask("call", function=function, arguments=arguments)[0]

    def store(self) -> None:
        """Create it without starting it."""
        self._prepare(self)

    def start(self, files_only: bool = False) -> None:
        """Enter it, starting it if need be. With `files_only`, it still counts as stopped."""
        with self._lock:
            if self._closed:
                raise StateError(CLOSED)
            while self._session is None:
                fresh = not self.created
                how = {"environ": dict(os.environ), **self._prepare(self)}
                try:
                    self._enter({"files_only": True} if files_only else how)
                except PinfoldError as error:
                    if fresh and self.created:  # Wrong settings leave nothing behind.
                        with suppress(PinfoldError):
                            self.remove()
                    if error.code != "settings_changed":
                        raise

    def _enter(self, how: dict[str, Any]) -> None:
        self._session, about, _ = rpc.begin(self.state, self.folder, "enter", how)
        self.name, self.settings = about["name"], about["settings"]
        self.ports = about.get("ports", [])
        self._about = About(**{key: about[key] for key in About._fields if key in about})

    def close(self) -> None:
        """Leave it. It stops if nobody else has entered it, unless it is detached."""
        if self._process != os.getpid():
            return
        with self._lock:
            self._closed = True
            if self._channel:
                self._channel.close(StateError(CLOSED))
            session, self._session = self._session, None
            if session:
                _leave(session)
            self._end_review()

    def detach(
        self, entrypoint: bool = False, command: Sequence[str] = (), cwd: str | None = None
    ) -> None:
        """Let it run on after `close`. See `Resident.do_detach`."""
        self.ask("detach", False, entrypoint=entrypoint, command=list(command), cwd=cwd)

    def stop(self, timeout: float = STOP_SECONDS, keep_memory: bool = False) -> None:
        """Its processes get SIGTERM, and SIGKILL after `timeout`. It is fine if it is stopped.

        With `keep_memory` they are saved instead. Without, those that were saved are dropped.
        """
        if keep_memory:
            self.ask("hibernate")
            return
        with suppress_code(
            "sandbox_stopped", "sandbox_lost"
        ):  # A plain run may exit before it has answered.
            self.ask("stop", self._is_hibernated(), timeout=timeout)

    def _is_hibernated(self) -> bool:
        with suppress(StateError):
            return self.info().is_hibernated
        return False

    def remove(self, force: bool = False) -> None:
        from pinfold.backends.named.removing import remove

        self._end_review()
        remove(self.state, self.folder, lambda: self.ask("remove", False, force=force))

    def info(self) -> Info:
        from pinfold.backends.named.listing import describe

        return describe(self.folder)

    def update(self, **changes: Any) -> None:
        """Change its `name`, or parts of its `store.Definition`, which the next start uses."""
        self.ask("update", **changes)

    def wait(self, exits: bool = False) -> Status:
        """Until it is not running, or with `exits`, until its entrypoint is not."""
        try:
            status: Status = self.ask("wait", False, exits=exits)[0]
        except StateError as error:
            if error.code not in ("sandbox_stopped", "sandbox_lost"):
                raise
            return self.info().status
        return status

    def output(self, follow: bool = False) -> Iterator[Piece]:
        """What its detached commands wrote, in all its runs. `follow` goes on until it stops."""
        from pinfold.backends.named import log

        def running() -> bool:
            with suppress(StateError):
                return follow and self.info().state in ("running", "paused")
            return False

        return log.read(self.folder, running)

    def pause(self) -> None:
        self.ask("pause", False)

    def resume(self) -> None:
        self.ask("resume", False)

    def usage(self) -> Usage:
        return Usage(**self.ask("usage", False)[0])

    def counters(self) -> dict[str, Any]:
        """As `usage` but for the disk, and so quick."""
        return dict(self.ask("counters", False)[0])

    def changes(self, since: object) -> list[Change]:
        return [Change(*each) for each in self.ask("changes", since=_id_of(since))[0]]

    def diff(self, path: str, since: object) -> bytes:
        return bytes(self.ask("diff", path=path, since=_id_of(since))[0])

    def patch(self, since: object) -> BinaryIO:
        """All of `changes`, in git's format."""
        return open(self.ask("patch", since=_id_of(since))[1][0], "rb")

    def review(self) -> NamedReview:
        from pinfold.backends.named.review import NamedReview

        with self._lock:
            self._require_open()
            self._end_review()
            session, fields, _ = rpc.begin(self.state, self.folder, "review", {})
            name = self.name or str(self.info().name)
            settle = partial(NamedHandle(self.state, self.folder).ask, "settle")
            held = NamedReview(
                name, fields, lambda rest: settle(undecided=rest), lambda: _require(session)
            )
            self._review = session, held
        return held

    def _end_review(self) -> None:
        review, self._review = self._review, None
        if review:
            _leave(review[0])
            review[1].close()

    def join(self, join: object) -> str:
        raise InvalidError(NO_JOIN)

    def leave(self, network: str) -> None:
        pass

    def snapshot(self, name: str | None, live: bool = False) -> Snapshot:
        from pinfold.backends.local.snapshots import Snapshot

        return Snapshot(self.ask("snapshot", name=name, **{"live": True} if live else {})[0])

    def temporary_snapshot(self, live: bool = False) -> Unstored:
        from pinfold.backends.named.forking import capture_apart

        return capture_apart(self.ask, live)[0]

    def fork(self, share_workspace: bool, live: bool = False) -> Handle:
        return self.fork_many(1, share_workspace, live)[0]

    def fork_many(self, count: int, share_workspace: bool, live: bool) -> Sequence[Handle]:
        """The forks have no names, and are this process's own."""
        from pinfold.backends.named.forking import fork_here

        return fork_here(self.ask, count, share_workspace, live)

    def rollback(self, snapshot: object) -> None:
        self.ask("rollback", snapshot=_id_of(snapshot, required=True))

    def connect(self, port: int) -> socket:
        from socket import socket

        return socket(fileno=self.ask("connect", False, port=port)[1][0])

    def publish(self, port: int, host_port: int, host: str = "127.0.0.1") -> int:
        return int(self.ask("publish", port=port, host_port=host_port, host=host)[0])

    def unpublish(self, port: int, host_port: int | None = None) -> None:
        self.ask("unpublish", port=port, host_port=host_port)

    def _policy(self, verb: str, **arguments: Any) -> Policy:
        from pinfold.spec.stored import policy_from

        return policy_from(self.ask(verb, **arguments)[0])

    def network_policy(self) -> Policy:
        return self._policy("policy")

    def patch_network_policy(self, rules: Sequence[Rule], remove: Iterable[str]) -> Policy:
        return self._policy("patch_policy", rules=[*map(str, rules)], remove=[*remove])

    def replace_network_policy(self, policy: Policy) -> Policy:
        from pinfold.spec.stored import data_of

        return self._policy("replace_policy", policy=data_of(policy))

    def network_log(self, skip: int = 0) -> NetworkLog:
        from pinfold.spec.network import NetworkEvent, NetworkLog

        found = self.ask("network_log", skip=skip)[0]
        events = (each | {"secrets": tuple(each["secrets"])} for each in found["events"])
        log = NetworkLog(NetworkEvent(**each) for each in events)
        log.dropped = found["dropped"]
        return log


def _leave(session: RawSocket) -> None:
    try:
        with suppress(StateError, ConnectionError):
            wire.send(session, None)
            rpc.answer(session)
    finally:
        wire.hang_up(session)


def _require(session: RawSocket) -> None:
    if session.fileno() < 0:
        raise StateError(CLOSED)


def _id_of(snapshot: object, required: bool = False) -> str | None:
    if snapshot is None and not required:
        return None
    from pinfold.backends.local.snapshots import look_up
    from pinfold.spec.checks import FILES_ONLY

    found, files_only = look_up(snapshot)
    return found.id + FILES_ONLY * files_only
