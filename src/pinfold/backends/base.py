"""What the client needs of a place where sandboxes live. tests/contract holds each to it.

The methods block, and are called on a thread of their own, with arguments that have been checked.
"""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Protocol, runtime_checkable

from pinfold.spec.errors import InvalidError

if TYPE_CHECKING:
    from socket import socket

    from pinfold.backends.channel import Channel
    from pinfold.spec.images import BuildRequest, ImageInfo, Listener, Login
    from pinfold.spec.joins import Join, Member
    from pinfold.spec.network import NetworkLog, Policy, Rule
    from pinfold.spec.sandbox import Spec
    from pinfold.spec.values import Change, Usage

CLOSED = "the sandbox is closed"
NOT_STARTED = "the sandbox has not started; await it, or use `async with`"
NO_JOIN = "join cannot go with name: a Network ends with its process, and a named sandbox does not"
ENTRYPOINT = 0x40 << 56  # The id of the command that a sandbox runs of its own accord.


class About(NamedTuple):
    """What is known of a sandbox once it has started."""

    workspace: str
    entrypoint: Sequence[str] = ()  # These two are its image's.
    cmd: Sequence[str] = ()
    host_root: bool = False  # Its root shows this machine's programs, and `tools` the user's own.
    tools: bool = True
    cwd: str = ""  # These three are what a command gets unless it asks otherwise, where known.
    env: Mapping[str, str] = {}
    uid: int = 0

    def command(self, given: Sequence[str] = (), entrypoint: str | None = None) -> list[str]:
        """As under Docker, a command replaces CMD, and an entrypoint replaces both."""
        if entrypoint is None:
            words = [*self.entrypoint, *(given or self.cmd)]
        else:
            words = [*filter(None, [entrypoint]), *given]
        if not words:
            raise InvalidError("give a command; only an image's ENTRYPOINT or CMD can stand in")
        return words


class Saved(Protocol):
    """A snapshot. Only the backend that took it can use it."""

    def delete(self) -> None: ...


class Handle(Protocol):
    """One sandbox, in any of the states of `spec.states`. `channel` and `about` never block."""

    id: str
    # Its work is done in this process, so an interrupted caller stays for what cannot be undone.
    in_process: bool

    @property
    def about(self) -> About: ...
    def channel(self) -> Channel: ...
    def start(self) -> None: ...
    def close(self) -> None: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def usage(self) -> Usage: ...
    def changes(self, since: object) -> list[Change]: ...
    def review(self) -> Any: ...
    def snapshot(self, name: str | None, live: bool = False) -> Any: ...
    def temporary_snapshot(self, live: bool = False) -> Saved:
        """One that need not outlive this handle."""

    def fork(self, share_workspace: bool, live: bool = False) -> Handle: ...
    def fork_many(self, count: int, share_workspace: bool, live: bool) -> Sequence[Handle]:
        """All of one instant. If one cannot start, none is left."""

    def rollback(self, snapshot: object) -> None: ...
    def connect(self, port: int) -> socket: ...
    def publish(self, port: int, host_port: int) -> int: ...
    def network_policy(self) -> Policy: ...
    def patch_network_policy(self, rules: Sequence[Rule], remove: Iterable[str]) -> Policy: ...
    def replace_network_policy(self, policy: Policy) -> Policy: ...
    def network_log(self) -> NetworkLog: ...
    def join(self, join: Join) -> str:
        """Gives its address on that network."""

    def leave(self, network: str) -> None:
        """It is fine if it is not on that network."""


class NetworkHandle(Protocol):
    """A network between sandboxes. `id` and `subnet` are empty until `start`."""

    id: str
    subnet: str

    def start(self) -> None: ...
    def members(self) -> list[Member]: ...
    def close(self) -> None: ...


@runtime_checkable
class Lasting(Protocol):
    """The handle of a sandbox that has a name. Its `close` only leaves the sandbox."""

    name: str | None

    def detach(self) -> None: ...
    def stop(self, timeout: float, keep_memory: bool = False) -> None: ...
    def remove(self, force: bool) -> None: ...


class Listed(Protocol):
    @property
    def id(self) -> str: ...


class Backend(Protocol):
    def create(self, spec: Spec, snapshot: object = None) -> Handle:
        """A new sandbox. Nothing is done, and so nothing blocks, until its `start`."""

    def create_network(self, subnet: str | None) -> NetworkHandle:
        """A new network. As with `create`, nothing is done until its `start`."""

    def open(self, id: str) -> Handle:
        """One that exists. Call its `start` before anything else."""

    def list(self) -> Sequence[Listed]:
        """Those that `open` can give."""


class ImageBackend(Protocol):
    """Where images live. `AsyncImages` describes the methods."""

    def build(self, request: BuildRequest, listener: Listener | None) -> ImageInfo: ...
    def pull(
        self, name: str, platform: str | None, login: Login | None, listener: Listener | None
    ) -> ImageInfo: ...
    def push(self, name: str, login: Login | None, listener: Listener | None) -> str: ...
    def load(
        self,
        source: str | BinaryIO,
        name: str | None,
        select: str | None,
        platform: str | None,
        listener: Listener | None,
    ) -> builtins.list[ImageInfo]: ...
    def save(self, ref: str, target: str | BinaryIO) -> None: ...
    def tag(self, ref: str, name: str) -> None: ...
    def get(self, ref: str) -> ImageInfo: ...
    def list(self) -> builtins.list[ImageInfo]: ...
    def remove(self, ref: str, force: bool) -> builtins.list[str]: ...
