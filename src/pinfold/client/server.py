"""`pinfold.connect`, and the server that it gives."""

from __future__ import annotations

import builtins
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Concatenate, Literal, ParamSpec, Self
from urllib.parse import urlencode

from pinfold.backends.remote import convert as orders
from pinfold.backends.remote.handle import (
    AsyncRemoteSandbox,
    RemoteSandbox,
    RemoteSnapshot,
    path_of,
    snapshot_id,
)
from pinfold.backends.remote.transport import Transport
from pinfold.client.blocking import _blocking
from pinfold.concurrency.waiting import offload
from pinfold.spec.errors import InvalidError, PinfoldError
from pinfold.spec.limits import Quantity
from pinfold.spec.network import Network, Policy
from pinfold.spec.runtimes import DEFAULT
from pinfold.spec.sandbox import StrPath, check_text, make_spec
from pinfold.spec.secrets import Vault
from pinfold.spec.values import _Value

P = ParamSpec("P")
_NOT_IN_SPEC = ("self", "snapshot", "pool", "entrypoint", "timeout", "metadata")


class SandboxInfo(_Value):
    """The dates are RFC 3339."""

    id: str
    state: str
    image: str | None
    created: str
    expires: str | None
    metadata: dict[str, str]


class AsyncServer:
    """A Pinfold server, for asyncio. Await a sandbox, or enter it with `async with`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def sandbox(
        self,
        *,
        image: str | None = None,
        snapshot: RemoteSnapshot | str | None = None,
        pool: str | None = None,
        env: Mapping[str, str] | None = None,
        memory: Quantity | None = None,
        cpus: Quantity | None = None,
        pids: Quantity | None = None,
        disk: Quantity | None = None,
        gpus: str | int | Sequence[int] | None = None,
        network: Literal["deny", "allowlist", "open"] | Policy | None = None,
        allow: Iterable[str] = (),
        allow_subdomains: Iterable[str] = (),
        deny: Iterable[str] = (),
        secrets: Sequence[str] | Vault = (),
        entrypoint: Sequence[str] | None = None,
        timeout: int | None = None,
        metadata: Mapping[str, str] | None = None,
        volumes: Iterable[str | Sequence[StrPath]] = (),
    ) -> AsyncRemoteSandbox:
        """A new sandbox, which `close` deletes. docs/remote.md describes the settings."""
        settings = {name: value for name, value in locals().items() if name not in _NOT_IN_SPEC}
        spec = make_spec(**settings, runtime=DEFAULT)
        vault, chosen = spec.vault or Vault(), spec.network or Network()
        if chosen.mode == "host":
            raise InvalidError("a server does not share its network", "network_mode_invalid")
        order = orders.origin_json(image, snapshot is not None, pool, entrypoint) | {
            "env": spec.env | dict(vault.variables) or None,
            "volumes": orders.volumes_json(spec.volumes) or None,
            "timeout": timeout,
            "metadata": metadata and dict(metadata),
            "secureAccess": True,
        }
        if (limits := orders.limits_json(spec.limits, spec.gpus)) or not pool:
            order["resourceLimits"] = limits
        if chosen.policy or network or not pool:  # A pool has a policy of its own.
            order["networkPolicy"] = orders.policy_json(chosen.policy or Policy())
        if vault.bindings:
            order["credentialProxy"] = {"enabled": True}
        create = functools.partial(self._create, order, snapshot, vault, chosen.policy or Policy())
        return AsyncRemoteSandbox(self._transport, create, owned=True)

    async def _create(
        self, order: dict[str, Any], snapshot: object, vault: Vault, policy: Policy
    ) -> str:
        call, given = self._transport.call, {k: v for k, v in order.items() if v is not None}
        if snapshot is not None:
            given["snapshotId"] = await snapshot_id(self._transport, snapshot)
        id: str = (await call("POST", "/sandboxes", given))["id"]
        path = path_of("sandboxes", id)
        try:
            if trusted := len(policy.trusted):
                await call("PUT", f"{path}/networkpolicy", given["networkPolicy"], trusted=trusted)
            if vault.bindings:
                await call("POST", f"{path}/proxy/18080/credential-vault", orders.vault_json(vault))
        except BaseException:
            with suppress(PinfoldError):
                await self.kill(id)
            raise
        return id

    def get(self, id: str) -> AsyncRemoteSandbox:
        """A sandbox that exists. `close` leaves it running."""

        async def obtain() -> str:
            return check_text("an id", id)

        return AsyncRemoteSandbox(self._transport, obtain, owned=False)

    async def list(
        self, *, states: Iterable[str] = (), metadata: Mapping[str, str] | None = None
    ) -> builtins.list[SandboxInfo]:
        """The sandboxes that are in any of `states`, and that have all of `metadata`."""
        query = {"state": [*states], "metadata": urlencode(metadata or {}) or None, "pageSize": 200}
        found = {}
        for page in itertools.count(1):
            reply = await self._transport.call("GET", "/sandboxes", page=page, **query)
            for row in reply["items"]:
                found[row["id"]] = SandboxInfo(
                    id=row["id"],
                    state=row["status"]["state"],
                    image=(row.get("image") or {}).get("uri"),
                    created=row["createdAt"],
                    expires=row.get("expiresAt"),
                    metadata=row.get("metadata") or {},
                )
            if not reply["pagination"]["hasNextPage"]:
                break
        return [*found.values()]

    async def logs(self, id: str) -> bytes:
        """The latest output of a sandbox's entrypoint, also after it has ended."""
        path = path_of("sandboxes", id) + "/pinfold/logs"
        return await offload(lambda: self._transport.request("GET", path))

    async def kill(self, id: str) -> None:
        await self._transport.call("DELETE", path_of("sandboxes", id))


def _started(
    method: Callable[Concatenate[AsyncServer, P], AsyncRemoteSandbox],
) -> Callable[Concatenate[Any, P], RemoteSandbox]:
    @functools.wraps(method)
    def start(self: Server, /, *args: P.args, **kwargs: P.kwargs) -> RemoteSandbox:
        return RemoteSandbox(method(self.aio, *args, **kwargs))

    return start


class Server:
    """A Pinfold server. `aio` is the same one for asyncio."""

    def __init__(self, transport: Transport) -> None:
        self.aio = self._twin = AsyncServer(transport)
        self.url = transport.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close idle connections. Close its sandboxes first."""
        self.aio._transport.close()

    sandbox = _started(AsyncServer.sandbox)
    get = _started(AsyncServer.get)
    list = _blocking(AsyncServer.list)
    logs = _blocking(AsyncServer.logs)
    kill = _blocking(AsyncServer.kill)


def connect(url: str | None = None, api_key: str | None = None) -> Server:
    """The server at `url`. It is first contacted when something is asked of it.

    The defaults are $PINFOLD_URL and $PINFOLD_API_KEY, and then this user's own `pinfold serve`.
    """
    return Server(Transport(url, api_key))
