"""`pinfold.connect`, the server that it gives, and what that server's sandboxes can do besides."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, cast

import pinfold
from pinfold.backends.remote.backend import RemoteBackend
from pinfold.backends.remote.handle import RemoteHandle, RemoteSnapshot
from pinfold.backends.remote.transport import Transport
from pinfold.client.blocking import Sandbox, _blocking, _giving, _plainly
from pinfold.client.images import AsyncImages, Images, images_over, wrap_images
from pinfold.client.network import network_over, wrap_network
from pinfold.client.sandbox import AsyncSandbox
from pinfold.concurrency.waiting import drive, offload
from pinfold.spec.checks import StrPath, check_int
from pinfold.spec.joins import network_id, parse_subnet
from pinfold.spec.limits import Quantity
from pinfold.spec.network import Network, Policy
from pinfold.spec.runtimes import DEFAULT
from pinfold.spec.sandbox import make_spec
from pinfold.spec.secrets import Vault
from pinfold.spec.values import SandboxInfo


class AsyncRemoteSandbox(AsyncSandbox):
    """A sandbox on a server, for asyncio. `AsyncServer.sandbox` and `AsyncServer.get` give one."""

    id: str
    _handle: RemoteHandle

    def __init__(self, handle: RemoteHandle) -> None:
        self._bind(handle)

    def __repr__(self) -> str:
        return f"<sandbox {self.id} on {self._handle.transport.url}>"

    async def detach(self) -> None:
        """Let go of the sandbox, and leave it running on the server."""
        self._handle.owned = False
        await self.close()

    async def url(self, port: int, lifetime: int = 3600) -> str:
        """Sign a link to an HTTP server inside the sandbox.

        Args:
            port: The port inside.
            lifetime: Seconds for which the link works.

        Returns:
            A URL that anyone can use.

        Raises:
            StateError: The sandbox is closed, or the server cannot be reached.
        """
        asked = check_int("port", port, 1, 65535), check_int("lifetime", lifetime, 1, 2**31)
        return await offload(lambda: self._handle.url(*asked))

    async def snapshot(  # type: ignore[override]
        self, name: str | None = None, *, live: bool = False
    ) -> RemoteSnapshot:
        """Have the server store the files as they are at one moment.

        Args:
            name: A name to find it by. If it is used again, it means the newest snapshot.
            live: Also store the processes, with their memory. It needs the gVisor runtime.

        Returns:
            The snapshot, which is kept until it is deleted.

        Raises:
            ImageError: It cannot be stored.
        """
        return cast(RemoteSnapshot, await super().snapshot(name, live=live))

    async def hibernate(self) -> None:
        """Pause it by writing it to disk, which frees its memory. `resume` wakes it.

        Raises:
            InvalidError: The server's runtime cannot save memory.
            StateError: A process has something open that cannot be saved, or the sandbox is closed.
        """
        await self._complete(self._handle.hibernate)


class RemoteSandbox(Sandbox):
    """A sandbox on a server. `Server.sandbox` and `Server.get` give one."""

    id: str

    def __init__(self, twin: AsyncRemoteSandbox) -> None:
        self._adopt(drive(twin.__aenter__()))

    detach = _blocking(AsyncRemoteSandbox.detach)
    hibernate = _blocking(AsyncRemoteSandbox.hibernate)
    url = _blocking(AsyncRemoteSandbox.url)
    snapshot = _blocking(AsyncRemoteSandbox.snapshot)  # type: ignore[arg-type]
    fork = _giving(lambda twin: RemoteSandbox(twin), AsyncRemoteSandbox.fork)
    fork_many = _giving(lambda twins: [*map(RemoteSandbox, twins)], AsyncRemoteSandbox.fork_many)


class AsyncServer:
    """A Pinfold server, for asyncio. Await a sandbox, or enter it with `async with`."""

    def __init__(self, backend: RemoteBackend) -> None:
        self._backend = backend

    @property
    def images(self) -> AsyncImages:
        """The tenant's images on the server."""
        from pinfold.build.remote import RemoteImages

        return images_over(RemoteImages(self._backend.transport))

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
        join: Mapping[Any, str | Iterable[str]] | None = None,
    ) -> AsyncRemoteSandbox:
        """Create a sandbox on the server.

        Args:
            image: An OCI image to use as the root. The default is the server's own root.
            snapshot: A snapshot to start from, or its id or name.
            pool: The name of a warm pool to take it from.
            env: Environment variables for every command.
            memory: The memory limit, such as "512Mi".
            cpus: The CPU limit, such as 1.5.
            pids: The most processes and threads.
            disk: The most that it may write, such as "1Gi".
            gpus: "all", a count, or a list of indexes.
            network: "deny", "allowlist", "open" or a `Policy`. The default is none, or the pool's.
            allow: Hosts that it may reach, as `host`, `host:port` or an address range.
            allow_subdomains: Domains whose subdomains it may reach.
            deny: Hosts that it may not reach, whatever else allows them.
            secrets: Entries like "API_KEY@api.example.com", or a `Vault`. Values are read here.
            entrypoint: Its main command. The sandbox ends when that does.
            timeout: Seconds until the server deletes it, at least 60.
            metadata: Labels to list it by.
            volumes: The server's volumes and directories, each as "SOURCE:TARGET[:ro]".
            join: Networks of this server's, each with the names by which its members find this one.

        Returns:
            The sandbox, which `close` deletes.

        Raises:
            InvalidError: A setting is wrong.
            PinfoldError: When it starts, as for a local sandbox.
        """
        settings = {k: v for k, v in locals().items() if k not in ("self", "snapshot")}
        own = {name: settings.pop(name) for name in ("pool", "entrypoint", "timeout", "metadata")}
        settings |= {"image": image or None, "gpus": gpus or None}  # Here, "" and False mean none.
        spec = make_spec(**settings, runtime=DEFAULT)
        if spec.network in (None, Network()):  # Only an outright "deny" overrules a pool's policy.
            spec = spec._replace(network=Network() if network else None)
        return AsyncRemoteSandbox(self._backend.create(spec, snapshot, **own))

    def get(self, id: str) -> AsyncRemoteSandbox:
        """Open a sandbox that exists.

        Args:
            id: The sandbox's id.

        Returns:
            The sandbox, which `close` leaves running.

        Raises:
            StateError: When it is opened, if there is no such sandbox.
        """
        return AsyncRemoteSandbox(self._backend.open(id))

    async def list(
        self, *, states: Iterable[str] = (), metadata: Mapping[str, str] | None = None
    ) -> builtins.list[SandboxInfo]:
        """List the tenant's sandboxes.

        Args:
            states: Only those in one of these states, such as "Running".
            metadata: Only those that have all of these labels.

        Returns:
            One entry for each sandbox.

        Raises:
            StateError: The server cannot be reached.
        """
        return [*await offload(lambda: self._backend.list(states, metadata))]

    def network(
        self,
        subnet: str | None = None,
        *,
        beside: pinfold.Network | pinfold.AsyncNetwork | str | None = None,
    ) -> pinfold.AsyncNetwork:
        """Create a network on which the tenant's sandboxes reach each other.

        Args:
            subnet: Its IPv4 range, such as "172.20.0.0/24". The default is a free one.
            beside: A network whose node this one shares in a cluster, for sandboxes that join both.

        Returns:
            The network, which `close` deletes.

        Raises:
            InvalidError: The subnet is wrong.
            StateError: When it starts, if the tenant has too many.
        """
        other = None if beside is None else network_id(beside)
        return network_over(self._backend.create_network(parse_subnet(subnet), other))

    async def networks(self) -> builtins.list[pinfold.AsyncNetwork]:
        """List the tenant's networks.

        Returns:
            Each network, newest first. Its `close` deletes it.

        Raises:
            StateError: The server cannot be reached.
        """
        return [*map(network_over, await offload(self._backend.networks))]

    async def logs(self, id: str) -> bytes:
        """Read the recent output of a sandbox's entrypoint, also after it has ended.

        Args:
            id: The sandbox's id.

        Returns:
            Its standard output and standard error, mixed.

        Raises:
            StateError: There is no such sandbox.
        """
        return await offload(lambda: self._backend.logs(id))

    async def kill(self, id: str) -> None:
        """Terminate a sandbox and delete it.

        Args:
            id: The sandbox's id.

        Raises:
            StateError: There is no such sandbox.
        """
        await offload(lambda: self._backend.kill(id))


class Server:
    """A Pinfold server. `connect` gives one.

    Attributes:
        aio: The same server, for asyncio.
        url: Its address.
    """

    aio: AsyncServer
    url: str

    def __init__(self, backend: RemoteBackend) -> None:
        self.aio = self._twin = AsyncServer(backend)
        self.url = backend.transport.url

    @property
    def images(self) -> Images:
        """The tenant's images on the server."""
        return wrap_images(self.aio.images)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close idle connections. Close its sandboxes first."""
        self.aio._backend.transport.close()

    sandbox = _plainly(RemoteSandbox, AsyncServer.sandbox)
    get = _plainly(RemoteSandbox, AsyncServer.get)
    list = _blocking(AsyncServer.list)
    network = _plainly(lambda twin: wrap_network(drive(twin.__aenter__())), AsyncServer.network)
    networks = _giving(lambda twins: [*map(wrap_network, twins)], AsyncServer.networks)
    logs = _blocking(AsyncServer.logs)
    kill = _blocking(AsyncServer.kill)


def connect(url: str | None = None, api_key: str | None = None) -> Server:
    """Make a client for a Pinfold server. It connects at the first request.

    Args:
        url: Its address. The default is `$PINFOLD_URL`, or else this user's own `pinfold serve`.
        api_key: The default is `$PINFOLD_API_KEY`, or else the key of this user's own server.

    Returns:
        The server.

    Raises:
        InvalidError: The address is malformed, or there is no key.
    """
    return Server(RemoteBackend(Transport(url, api_key)))
