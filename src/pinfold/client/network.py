"""A network between sandboxes, wherever it lives."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, Self, TypeVar

import pinfold
from pinfold.backends.base import NetworkHandle
from pinfold.client.blocking import _blocking
from pinfold.concurrency.waiting import drive, offload
from pinfold.spec.errors import ExplainingExhaustion
from pinfold.spec.joins import parse_subnet
from pinfold.spec.sandbox import require_linux

N = TypeVar("N", bound="AsyncNetwork")


class AsyncNetwork:
    """A network on which sandboxes reach each other, for asyncio. Await it, or use `async with`.

    It gives no way out. Pass it to a sandbox as `join={network: "name"}`.

    Args:
        subnet: Its IPv4 range, such as "172.20.0.0/24". The default is a free one.

    Raises:
        InvalidError: The subnet is wrong.
        HostError: This machine's kernel cannot make one.
    """

    def __init__(self, subnet: str | None = None) -> None:
        require_linux("a network on this machine")
        with ExplainingExhaustion():
            from pinfold.backends.local.backend import LocalBackend

            self._handle: NetworkHandle = LocalBackend().create_network(parse_subnet(subnet))

    def __repr__(self) -> str:
        return f"<network {self.id}>"

    def __await__(self: N) -> Generator[Any, None, N]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await offload(self._handle.start, lambda _: self._handle.close())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def id(self) -> str:
        """The network's id, which will do wherever the network does. Empty until it starts."""
        return self._handle.id

    _network_id = id

    @property
    def subnet(self) -> str:
        """The IPv4 range of its members' addresses. Empty until it starts."""
        return self._handle.subnet

    async def members(self) -> list[pinfold.Member]:
        """List the sandboxes that are on the network.

        Returns:
            One entry for each, with its address and its names.

        Raises:
            StateError: The network is closed.
        """
        return await offload(self._handle.members)

    async def close(self) -> None:
        """Remove the network. Its members leave it, and run on. Calling it again is fine.

        Raises:
            StateError: It is on a server that cannot be reached.
        """
        await offload(self._handle.close, interrupted="finish")


class Network:
    __doc__ = "A network on which sandboxes reach each other. It may be used from any thread.\n"
    __doc__ += (AsyncNetwork.__doc__ or "").partition("\n")[2]

    def __init__(self, subnet: str | None = None) -> None:
        self._twin = drive(AsyncNetwork(subnet).__aenter__())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._twin)

    @property
    def id(self) -> str:
        """The network's id, which will do wherever the network does."""
        return self._twin.id

    _network_id = id

    @property
    def subnet(self) -> str:
        """The IPv4 range of its members' addresses."""
        return self._twin.subnet

    members = _blocking(AsyncNetwork.members)
    close = _blocking(AsyncNetwork.close)


def network_over(handle: NetworkHandle) -> AsyncNetwork:
    network = object.__new__(AsyncNetwork)
    network._handle = handle
    return network


def wrap_network(twin: AsyncNetwork) -> Network:
    """`twin` has started."""
    network = object.__new__(Network)
    network._twin = twin
    return network
