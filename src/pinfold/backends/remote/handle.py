"""A sandbox on a server. What goes through execd takes a WebSocket, and the rest is a request."""

from __future__ import annotations

import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NoReturn, Self

from pinfold.backends.base import CLOSED, NOT_STARTED, About
from pinfold.backends.remote import convert, tunnel
from pinfold.backends.remote.channel import RemoteChannel
from pinfold.backends.remote.transport import Transport, path_of
from pinfold.concurrency import cancellation
from pinfold.spec.checks import FILES_ONLY, check_snapshot_ref
from pinfold.spec.errors import ImageError, InvalidError, PinfoldError, StateError, printable
from pinfold.spec.joins import Join
from pinfold.spec.network import NetworkEvent, NetworkLog, Policy, Rule
from pinfold.spec.values import Change, Usage


class RemoteSnapshot:
    """A snapshot that a server keeps. Its `id` or its `name` will do wherever it does.

    Attributes:
        id: Its unique id.
        name: The name that it was given, if any.
        created: When it was taken, in seconds since the epoch.
    """

    def __init__(self, transport: Transport, row: dict[str, Any]) -> None:
        self._transport = transport
        self.id: str = row["id"]
        self.name: str | None = row.get("name")
        self.created = datetime.fromisoformat(row["createdAt"]).timestamp()

    def __repr__(self) -> str:
        return f"<snapshot {self.id} on {self._transport.url}>"

    def delete(self) -> None:
        """Delete it. Sandboxes that were made from it are not affected.

        Calling it again is fine.

        Raises:
            StateError: A pool starts from it, or the server cannot be reached.
        """
        delete(self._transport, path_of("snapshots", self.id))


def delete(transport: Transport, path: str) -> None:
    try:
        transport.request("DELETE", path)
    except PinfoldError as error:
        if not error.code.endswith("not_found"):
            raise


def snapshot_id(transport: Transport, snapshot: object) -> str:
    """As with a local snapshot, an id comes before a name, and a name means the newest."""
    if isinstance(snapshot, RemoteSnapshot):
        return snapshot.id
    ref = check_snapshot_ref(snapshot)
    if re.fullmatch("[0-9a-f]{20}", ref):
        with suppress(ImageError):
            return str(transport.call("GET", f"/snapshots/{ref}")["id"])
    named = transport.call("GET", "/snapshots", name=ref, state="Ready", pageSize=1)
    if not named["items"] and ref[1:].endswith(FILES_ONLY):
        return snapshot_id(transport, ref.removesuffix(FILES_ONLY)) + FILES_ONLY
    return str(named["items"][0]["id"]) if named["items"] else ref


class RemoteHandle:
    """`obtain` makes or finds it, and gives its id. `close` deletes it only if it is `owned`."""

    in_process = False

    def __init__(self, transport: Transport, obtain: Callable[[], str], owned: bool) -> None:
        self.id = ""
        self.transport, self.owned, self._obtain = transport, owned, obtain
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._process = os.getpid()
        self._started: tuple[About, RemoteChannel] | None = None
        self._held: list[Callable[[], object]] = []  # What `close` undoes.
        self._last: dict[str, Any] = {}  # What can still be read once it is deleted.

    def _require_started(self) -> tuple[About, RemoteChannel]:
        if self._started is None:
            raise StateError(NOT_STARTED, "sandbox_not_started")
        return self._started

    @property
    def about(self) -> About:
        return self._require_started()[0]

    def channel(self) -> RemoteChannel:
        return self._require_started()[1]

    def start(self) -> None:
        # No daemon, so that a program which Ctrl-C ends still deletes its sandbox.
        closer = threading.Thread(target=self._close_quietly, name="pinfold-close", daemon=False)
        with cancellation.Cancellable(closer.start):
            with self._lock:
                if not self._closed.is_set():
                    self.id = self.id or self._obtain()
            try:  # This waits for its image's pull, which `close` need not.
                ready = self._started and not self._closed.is_set()
                found = None if ready else self._get("/pinfold")
            except BaseException:
                self.close()
                raise
        with self._lock:
            if found and not self._started:
                channel = RemoteChannel(self.transport, self._path("/pinfold/link"))
                self._started = About(found["workspace"], cmd=found["command"] or ()), channel

    def _path(self, below: str) -> str:
        if self._closed.is_set():
            raise StateError(CLOSED)
        if not self.id:
            self._require_started()
        return path_of("sandboxes", self.id) + below

    def _call(self, method: str, below: str, body: object = None, **query: object) -> Any:
        return self.transport.call(method, self._path(below), body, **query)

    def _get(self, below: str, **query: object) -> Any:
        return self._last.get(below) or self._call("GET", below, **query)

    def close(self) -> None:
        if self._process != os.getpid():  # A forked child may use it, but it stays its parent's.
            return
        with self._lock:
            if self.owned and self._started:
                with suppress(PinfoldError):
                    for below in ("/networkpolicy", "/pinfold/network-log"):
                        self._last[below] = self._call("GET", below)
            self._closed.set()
            if self._started:
                self._started[1].close(StateError(CLOSED))
            while self._held:
                with suppress(PinfoldError):
                    self._held.pop()()
            if self.owned and self.id:
                delete(self.transport, path_of("sandboxes", self.id))
                self.owned = False

    def _close_quietly(self) -> None:
        with suppress(PinfoldError):
            self.close()

    def keep_renewing(self, every: float) -> None:
        """Until it is closed, keep as much life ahead of the sandbox as it has now."""
        # Counted from the server's own first expiry, as the two clocks may differ.
        first, since = datetime.fromisoformat(self._get("")["expiresAt"]), time.time()

        def renew() -> None:
            while not self._closed.wait(every):
                expires = first + timedelta(seconds=time.time() - since - 1)
                with suppress(PinfoldError):  # It may be restarting.
                    self._call("POST", "/renew-expiration", {"expiresAt": expires.isoformat()})

        threading.Thread(target=renew, name="pinfold-renew", daemon=True).start()

    def _settle(self, path: str, passing: tuple[str, ...]) -> dict[str, Any]:
        """Wait until the thing at `path` is in none of these states."""
        delay = 0.005
        while (found := self.transport.call("GET", path))["status"]["state"] in passing:
            time.sleep(delay)
            delay = min(2 * delay, 0.5)
        return dict(found["status"])

    def _become(self, state: str, action: str) -> None:
        try:
            self._call("POST", action)
        except StateError as error:  # As in the library, asking twice is fine.
            if self._get("")["status"]["state"] != state:
                raise error from None
        self._settle(self._path(""), ("Pausing", "Resuming"))

    def pause(self) -> None:
        self._become("Paused", "/pause")

    def hibernate(self) -> None:
        self._call("POST", "/pinfold/hibernate")

    def resume(self) -> None:
        self._become("Running", "/resume")

    def usage(self) -> Usage:
        found = self._get("/pinfold/usage")
        return Usage(
            cpu_seconds=found["cpuSeconds"],
            memory_bytes=found["memoryBytes"],
            memory_peak_bytes=found["memoryPeakBytes"],
            pids=found["pids"],
            disk_bytes=found["diskBytes"],
        )

    def changes(self, since: object) -> list[Change]:
        id = None if since is None else snapshot_id(self.transport, since)
        found = self._get("/pinfold/changes", since=id)
        return [Change(change["path"], change["kind"]) for change in found["changes"]]

    def review(self) -> NoReturn:
        raise InvalidError(
            "review holds back changes to a directory here; a server's sandbox has none"
        )

    def snapshot(self, name: str | None, live: bool = False) -> RemoteSnapshot:
        body = {"name": name} if name else {}
        # A server from before live snapshots would pass over a parameter, but not over a route.
        path = "/pinfold/live-snapshots" if live else "/snapshots"
        made = self._call("POST", path, body, pausedOk=None if live else True)
        status = self._settle(path_of("snapshots", made["id"]), ("Creating",))
        if status["state"] != "Ready":
            raise ImageError(printable(str(status.get("message"))), "snapshot_failed")
        return RemoteSnapshot(self.transport, made)

    def temporary_snapshot(self, live: bool = False) -> RemoteSnapshot:
        self._held.append((taken := self.snapshot(f"temporary-{self.id}", live)).delete)
        return taken

    def _forked(self, share_workspace: bool, route: str, body: object) -> Any:
        if share_workspace:
            raise InvalidError("only a workspace that is a directory of the host can be shared")
        return self._call("POST", route, body)

    def fork(self, share_workspace: bool, live: bool = False) -> Self:
        body = {"live": True} if live else None
        make = partial(self._forked, share_workspace, "/pinfold/fork", body)
        child = type(self)(self.transport, lambda: make()["id"], True)
        child.start()
        return child

    def fork_many(self, count: int, share_workspace: bool, live: bool) -> list[Self]:
        made = self._forked(share_workspace, "/pinfold/forks", {"count": count, "live": live})
        with ExitStack() as failing:
            forks = [type(self)(self.transport, str, True) for _ in made["items"]]
            for fork, row in zip(forks, made["items"], strict=True):
                fork.id = row["id"]
                failing.callback(fork._close_quietly)
            for fork in forks:
                fork.start()
            failing.pop_all()
        return forks

    def rollback(self, snapshot: object) -> None:
        body = {"snapshotId": snapshot_id(self.transport, snapshot)}
        self._call("POST", "/pinfold/rollback", body)

    def _dialler(self, port: int) -> Callable[[], Any]:
        return partial(self.transport.websocket, self._path(f"/pinfold/ports/{port}"))

    def connect(self, port: int) -> socket.socket:
        return tunnel.as_socket(self._dialler(port)())

    def publish(self, port: int, host_port: int) -> int:
        self._held.append((published := tunnel.Published(self._dialler(port), host_port)).close)
        return published.port

    def url(self, port: int, lifetime: int) -> str:
        found = self._get(f"/endpoints/{port}", expires=int(time.time()) + lifetime + 1)
        return f"{self.transport.url.partition(':')[0]}://{found['endpoint']}/"

    def network_policy(self) -> Policy:
        return convert.policy_from(self._get("/networkpolicy"))

    def patch_network_policy(self, rules: Sequence[Rule], remove: Iterable[str]) -> Policy:
        body = {"rules": convert.rules_json(tuple(rules)), "remove": list(remove)}
        return convert.policy_from(self._call("PATCH", "/pinfold/network-policy", body))

    def replace_network_policy(self, policy: Policy) -> Policy:
        body, trusted = convert.policy_json(policy), len(policy.trusted) or None
        return convert.policy_from(self._call("PUT", "/networkpolicy", body, trusted=trusted))

    def join(self, join: Join) -> str:
        below = "/pinfold" + path_of("networks", join.network)
        return str(self._call("PUT", below, {"names": join.entries})["address"])

    def leave(self, network: str) -> None:
        if not self._closed.is_set():
            self._call("DELETE", "/pinfold" + path_of("networks", network))

    def network_log(self) -> NetworkLog:
        found = self._get("/pinfold/network-log")
        known = NetworkEvent.__dataclass_fields__  # A later server may say more.
        rows = (event | {"secrets": tuple(event["secrets"])} for event in found["events"])
        log = NetworkLog(NetworkEvent(**{name: row[name] for name in known}) for row in rows)
        log.dropped = found["dropped"]
        return log
