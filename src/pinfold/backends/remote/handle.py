"""A sandbox on a server. What goes through execd is inherited, and the rest is a request."""

from __future__ import annotations

import re
import socket
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast
from urllib.parse import quote

from pinfold.backends.remote import convert as orders
from pinfold.backends.remote import tunnel
from pinfold.backends.remote.channel import RemoteChannel
from pinfold.backends.remote.transport import Transport
from pinfold.client.blocking import Sandbox, _blocking, _giving
from pinfold.client.processes import Command
from pinfold.client.sandbox import AsyncSandbox
from pinfold.concurrency.waiting import drive, offload
from pinfold.protocol import ops
from pinfold.spec.errors import ImageError, InvalidError, PinfoldError, StateError, printable
from pinfold.spec.network import (
    NetworkEvent,
    NetworkLog,
    Policy,
    Rule,
    checked_rules,
    checked_targets,
)
from pinfold.spec.sandbox import (
    check_flag,
    check_int,
    check_port,
    check_snapshot_ref,
    check_text,
    make_spec,
)
from pinfold.spec.values import Change, Usage

if TYPE_CHECKING:
    import asyncio


def path_of(kind: str, id: object) -> str:
    escaped = quote(check_text("an id", id), safe="", errors="replace").replace(".", "%2E")
    return f"/{kind}/{escaped}"


class RemoteSnapshot:
    """A snapshot that the server keeps. Its `id` or its `name` will do wherever it does."""

    def __init__(self, transport: Transport, row: dict[str, Any]) -> None:
        self._transport = transport
        self.id: str = row["id"]
        self.name: str | None = row.get("name")
        self.created = datetime.fromisoformat(row["createdAt"]).timestamp()

    def __repr__(self) -> str:
        return f"<snapshot {self.id} on {self._transport.url}>"

    def delete(self) -> None:
        _delete(self._transport, path_of("snapshots", self.id))


def _delete(transport: Transport, path: str) -> None:
    try:
        transport.request("DELETE", path)
    except PinfoldError as error:
        if not error.code.endswith("not_found"):
            raise


async def snapshot_id(transport: Transport, snapshot: object) -> str:
    """As with a local snapshot, an id comes before a name, and a name means the newest."""
    if isinstance(snapshot, RemoteSnapshot):
        return snapshot.id
    ref = check_snapshot_ref(snapshot)
    if re.fullmatch("[0-9a-f]{20}", ref):
        with suppress(ImageError):
            return str((await transport.call("GET", f"/snapshots/{ref}"))["id"])
    named = await transport.call("GET", "/snapshots", name=ref, state="Ready", pageSize=1)
    return str(named["items"][0]["id"]) if named["items"] else ref


class AsyncRemoteSandbox(AsyncSandbox):
    """`obtain` makes or finds it, and gives its id. `close` deletes it only if it is `owned`."""

    def __init__(
        self, transport: Transport, obtain: Callable[[], Awaitable[str]], owned: bool
    ) -> None:
        self._adopt(make_spec())
        self._transport, self._obtain, self._owned = transport, obtain, owned
        self._channel: RemoteChannel | None = None
        self._published: list[tunnel.Published] = []
        self._about: dict[str, Any] = {}
        self._last: dict[str, Any] = {}  # What can still be read once it is deleted.
        self.id = ""

    def __repr__(self) -> str:
        return f"<sandbox {self.id} on {self._transport.url}>"

    def _start(self) -> None:
        with self._lock:
            if self._closed:
                raise StateError("the sandbox is closed")
            if self._channel is None:
                self.id = drive(cast(Any, self._obtain()))
                try:
                    self._about = drive(self._call("GET", "/pinfold"))
                except BaseException:
                    self._close()
                    raise
                self._channel = RemoteChannel(self._transport, self._path("/pinfold/link"))
                self._current.use(self._channel)

    def _path(self, below: str) -> str:
        if not self.id:
            self._current.channel()  # It says how to start one.
        return path_of("sandboxes", self.id) + below

    async def _call(self, method: str, below: str, body: object = None, **query: object) -> Any:
        if self._closed and method == "GET" and below in self._last:
            return self._last[below]
        return await self._transport.call(method, self._open_path(below), body, **query)

    def _open_path(self, below: str) -> str:
        if self._closed:
            raise StateError("the sandbox is closed")
        return self._path(below)

    def _close(self) -> None:
        with self._lock:
            self._closed = True
            while self._published:
                self._published.pop().close()
            if self._channel:
                self._channel.close(StateError("the sandbox is closed"))
            if self._owned and self.id:
                for below in ("/networkpolicy", "/pinfold/network-log"):
                    with suppress(PinfoldError):
                        self._last[below] = drive(self._transport.call("GET", self._path(below)))
                _delete(self._transport, self._path(""))
                self._owned = False

    async def detach(self) -> None:
        """Let go of it, and leave it running on the server."""
        self._owned = False
        await self.close()

    @property
    def workspace(self) -> str:
        self._current.channel()
        return str(self._about["workspace"])

    def _command(self, command: Command | None, *settings: object) -> ops.Exec:
        if command is None and not (command := self._about["command"]):
            raise InvalidError("give a command; only an image's ENTRYPOINT or CMD can stand in")
        return super()._command(command, *settings)

    def _dialler(self, port: int) -> Callable[[], Any]:
        path = self._open_path(f"/pinfold/ports/{check_port(port)}")
        return partial(self._transport.websocket, path)

    async def connect(self, port: int) -> socket.socket:
        dial = self._dialler(port)
        return await offload(lambda: tunnel.as_socket(dial()), socket.socket.close)

    async def publish(self, port: int, host_port: int | None = None) -> int:
        dial, chosen = self._dialler(port), port if host_port is None else check_port(host_port, 0)
        self._published.append(published := tunnel.Published(dial, chosen))
        return published.port

    async def url(self, port: int, lifetime: int = 3600) -> str:
        """A link to a port's HTTP server, which anyone can use for `lifetime` seconds."""
        expires = int(time.time()) + check_int("lifetime", lifetime, 1, 2**31) + 1
        path = f"/endpoints/{check_int('port', port, 1, 65535)}"
        found = await self._call("GET", path, expires=expires)
        return f"{self._transport.url.partition(':')[0]}://{found['endpoint']}/"

    async def network_policy(self) -> Policy:
        return orders.policy_from(await self._call("GET", "/networkpolicy"))

    async def patch_network_policy(
        self, rules: Iterable[Rule] = (), *, remove: Iterable[str] = ()
    ) -> Policy:
        first, gone = orders.rules_json(checked_rules(rules)), list(checked_targets(remove))
        body = {"rules": first, "remove": gone}
        return orders.policy_from(await self._call("PATCH", "/pinfold/network-policy", body))

    async def replace_network_policy(self, policy: Policy) -> Policy:
        body, trusted = orders.policy_json(policy), len(policy.trusted) or None
        return orders.policy_from(await self._call("PUT", "/networkpolicy", body, trusted=trusted))

    async def network_log(self) -> NetworkLog:
        found = await self._call("GET", "/pinfold/network-log")
        known = NetworkEvent.__dataclass_fields__  # A later server may say more.
        rows = (event | {"secrets": tuple(event["secrets"])} for event in found["events"])
        log = NetworkLog(NetworkEvent(**{name: row[name] for name in known}) for row in rows)
        log.dropped = found["dropped"]
        return log

    async def usage(self) -> Usage:
        found = await self._call("GET", "/pinfold/usage")
        return Usage(
            cpu_seconds=found["cpuSeconds"],
            memory_bytes=found["memoryBytes"],
            memory_peak_bytes=found["memoryPeakBytes"],
            pids=found["pids"],
            disk_bytes=found["diskBytes"],
        )

    async def _settle(self, path: str, passing: tuple[str, ...]) -> dict[str, Any]:
        """Wait until the thing at `path` is in none of these states."""
        delay = 0.005
        while (found := await self._transport.call("GET", path))["status"]["state"] in passing:
            await offload(lambda: time.sleep(delay))  # noqa: B023
            delay = min(2 * delay, 0.5)
        return dict(found["status"])

    async def _keep_renewing(self, every: float) -> asyncio.Task[None]:
        """Until the task is cancelled, keep as much life ahead of the sandbox as it has now."""
        import asyncio  # Blocking callers never load it.

        # Counted from the server's own first expiry, as the two clocks may differ.
        first, since = (
            datetime.fromisoformat((await self._call("GET", ""))["expiresAt"]),
            time.time(),
        )

        async def renew() -> None:
            while True:
                await asyncio.sleep(every)
                expires = first + timedelta(seconds=time.time() - since - 1)
                with suppress(PinfoldError):  # It may be restarting.
                    await self._call(
                        "POST", "/renew-expiration", {"expiresAt": expires.isoformat()}
                    )

        return asyncio.create_task(renew())

    async def _become(self, state: str, action: str) -> None:
        try:
            await self._call("POST", action)
        except StateError as error:  # As in the library, asking twice is fine.
            if (await self._call("GET", ""))["status"]["state"] != state:
                raise error from None
        await self._settle(self._path(""), ("Pausing", "Resuming"))

    async def pause(self) -> None:
        await self._become("Paused", "/pause")

    async def resume(self) -> None:
        await self._become("Running", "/resume")

    async def changes(self, since: object = None) -> list[Change]:
        id = None if since is None else await snapshot_id(self._transport, since)
        found = await self._call("GET", "/pinfold/changes", since=id)
        return [Change(change["path"], change["kind"]) for change in found["changes"]]

    async def review(self) -> NoReturn:
        raise InvalidError(
            "review holds back changes to a folder here; a server's sandbox has none"
        )

    async def snapshot(self, name: str | None = None) -> RemoteSnapshot:  # type: ignore[override]
        body = {} if name is None else {"name": check_snapshot_ref(name)}
        made = await self._call("POST", "/snapshots", body, pausedOk=True)
        status = await self._settle(path_of("snapshots", made["id"]), ("Creating",))
        if status["state"] != "Ready":
            raise ImageError(printable(str(status.get("message"))), "snapshot_failed")
        return RemoteSnapshot(self._transport, made)

    async def fork(self, *, share_workspace: bool = False) -> Self:
        if check_flag("share_workspace", share_workspace):
            raise InvalidError("only a workspace that is a folder of the host can be shared")

        async def obtain() -> str:
            return str((await self._call("POST", "/pinfold/fork"))["id"])

        return await type(self)(self._transport, obtain, owned=True).__aenter__()

    async def rollback(self, snapshot: object) -> None:
        id = await snapshot_id(self._transport, snapshot)
        await self._call("POST", "/pinfold/rollback", {"snapshotId": id})


def _wrap(twin: AsyncRemoteSandbox) -> RemoteSandbox:
    return RemoteSandbox(twin)


class RemoteSandbox(Sandbox):
    """A sandbox on a server, with the methods of `Sandbox`."""

    id: str

    def __init__(self, twin: AsyncRemoteSandbox) -> None:
        self._adopt(drive(twin.__aenter__()))

    def __repr__(self) -> str:
        return repr(self._twin)

    detach = _blocking(AsyncRemoteSandbox.detach)
    connect = _blocking(AsyncRemoteSandbox.connect)
    publish = _blocking(AsyncRemoteSandbox.publish)
    url = _blocking(AsyncRemoteSandbox.url)
    network_policy = _blocking(AsyncRemoteSandbox.network_policy)
    patch_network_policy = _blocking(AsyncRemoteSandbox.patch_network_policy)
    replace_network_policy = _blocking(AsyncRemoteSandbox.replace_network_policy)
    network_log = _blocking(AsyncRemoteSandbox.network_log)
    usage = _blocking(AsyncRemoteSandbox.usage)
    pause = _blocking(AsyncRemoteSandbox.pause)
    resume = _blocking(AsyncRemoteSandbox.resume)
    changes = _blocking(AsyncRemoteSandbox.changes)
    review = _blocking(AsyncRemoteSandbox.review)
    snapshot = _blocking(AsyncRemoteSandbox.snapshot)  # type: ignore[arg-type]
    fork = _giving(_wrap, AsyncRemoteSandbox.fork)
    rollback = _blocking(AsyncRemoteSandbox.rollback)
