"""All that one set of Docker clients can see: the user's, or one sandbox's."""

from __future__ import annotations

import fcntl
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pinfold.api.docker import records
from pinfold.api.docker.catalog import Catalog, OwnCatalog
from pinfold.api.docker.events import Events
from pinfold.api.docker.http import ApiError, Exchange, bad
from pinfold.api.docker.records import Records
from pinfold.api.docker.schema import Json
from pinfold.backends.named import locations, store
from pinfold.images.endpoints import Route
from pinfold.kernel.atfork import FileLock
from pinfold.spec.errors import StateError, printable
from pinfold.spec.states import State

if TYPE_CHECKING:
    from pinfold.api.docker.attachments import Reader
    from pinfold.backends.local.handle import LocalHandle
    from pinfold.backends.named.resident import Resident
    from pinfold.rootfs.plan import Nest
    from pinfold.spec.sandbox import Spec

    Using = Callable[[str], AbstractContextManager[Resident]]

EXTENSION = "pinfold.api.docker.running:Running"
MAX_OWN_CONTAINERS = 256
MAX_OWN_VOLUMES = 1000
MAX_OWN_NETWORKS = 100
_SANDBOX_ID = 20  # A container's id starts with its sandbox's.


class SocketPolicy(NamedTuple):
    """What a socket imposes. Of `spec`, that is the network, the secrets, runtime and limits."""

    spec: Spec
    route: Route
    socket: str  # Its own path, which a bind of Docker's usual one gets.


class ParentSandbox(Protocol):
    """The sandbox whose files and loopback stand in for the host's."""

    nest: Nest

    def terms(self) -> SocketPolicy: ...

    def watch(self, step: LocalHandle) -> AbstractContextManager[object]:
        """Meanwhile, this sandbox of a build follows its policy and ends with it."""

    def lend(self, path: str, create: bool) -> int:
        """A detached mount of what it sees there."""

    def publish(
        self, address: str, port: int, connect: Callable[[], socket.socket]
    ) -> AbstractContextManager[int]:
        """Gives the port that is served."""


@dataclass
class Live:
    """What is known of a container only while this daemon runs. `changed` guards it."""

    changed: threading.Condition = field(default_factory=threading.Condition)
    terms: SocketPolicy | None = None
    readers: list[Reader] = field(default_factory=list)
    ports: list[tuple[int, str, int]] = field(default_factory=list)  # Inside, address, outside.
    addresses: dict[str, str] = field(default_factory=dict)  # By network's id.
    health: Json | None = None
    exits: int = 0
    exit_code: int = 0
    restarts: int = 0
    backoff: float = 0
    resident: Resident | None = None  # While it runs.
    is_restarting: bool = False
    is_removed: bool = False
    is_bouncing: bool = False  # A client is restarting it, so AutoRemove does not apply.

    @property
    def is_running(self) -> bool:
        return self.resident is not None


class Container(NamedTuple):
    """`definition` is the data of its sandbox's extension. docs/internals/state.md describes it."""

    sandbox: str
    name: str
    definition: Json
    info: store.Info

    @property
    def id(self) -> str:
        return str(self.definition["id"])

    @property
    def config(self) -> Any:
        return self.definition["config"]

    @property
    def host(self) -> Any:
        return self.definition["host"]

    @property
    def is_running(self) -> bool:
        return self.info.state in (State.RUNNING, State.PAUSED)


class Engine:
    """`owner` is the id of the sandbox, or empty for the user's engine."""

    def __init__(self, state: str, using: Using, owner: str = "") -> None:
        self.state, self.using, self.owner = state, using, owner
        self.prefix = owner and f"{owner}."  # Of the names of its containers' sandboxes.
        self.folder = f"{locations.folder(state, owner) if owner else state}/docker"
        self.lender: ParentSandbox | None = None
        self.lock = (
            threading.RLock()
        )  # For whatever makes or removes a user of a volume or network.
        self.events = Events()
        self.images = OwnCatalog(state, owner) if owner else Catalog(state)
        self.volumes = Records(self.folder, "volume", MAX_OWN_VOLUMES * bool(owner))
        self.networks = Records(self.folder, "network", MAX_OWN_NETWORKS * bool(owner))
        self.execs: dict[str, Json] = {}
        self.idle_execs: deque[str] = deque()
        self._live: dict[str, Live] = {}

    def live(self, sandbox: str) -> Live:
        return self._live.get(sandbox) or self._live.setdefault(sandbox, Live())

    def forget(self, sandbox: str) -> None:
        live = self._live.pop(sandbox, None) or Live()
        with live.changed:
            live.is_removed = True
            live.changed.notify_all()

    def container_of(self, info: store.Info) -> Container | None:
        definition = info.stored["extensions"].get(EXTENSION)
        if not definition or definition["owner"] != self.owner:
            return None
        name = info.stored["name"].removeprefix(self.prefix)
        return Container(info.id, name, records.checked(definition), info)

    def loaded(self, resident: Resident) -> Container:
        state = store.state_of(status := resident.status)
        found = self.container_of(
            store.Info(resident.id, resident.name, state, resident.stored, status)
        )
        assert found
        return found

    def _at(self, folder: str | None) -> Container | None:
        if (
            folder
            and (live := self._live.get(locations.id_of(folder)))
            and (resident := live.resident)
        ):
            return self.loaded(resident)
        with suppress(StateError):  # It is gone, or damaged, and must not hide the others.
            return self.container_of(store.describe(folder)) if folder else None
        return None

    def names(self) -> list[str]:
        """Of all sandboxes that may be its containers."""
        return [
            n for n in locations.listdir(locations.names(self.state)) if n.startswith(self.prefix)
        ]

    def containers(self) -> list[Container]:
        """Newest first."""
        folders = []
        with suppress(FileNotFoundError), FileLock(locations.names(self.state), fcntl.LOCK_SH):
            folders = [
                locations.named(self.state, name) for name in self.names()
            ]  # None is renamed.
        found = filter(None, map(self._at, folders))
        return sorted(found, key=lambda each: -each.info.stored["created"])

    def find(self, ref: str) -> Container:
        """By id, by name, or by the start of an id."""
        if len(ref) == 64 and locations.is_id(ref[:_SANDBOX_ID]):
            found = self._at(locations.folder(self.state, ref[:_SANDBOX_ID]))
            if found and found.id == ref:
                return found
        with suppress(ApiError):
            name = self.prefix + records.check_name("container", ref.removeprefix("/"))
            if found := self._at(locations.named(self.state, name)):
                return found
        matches = [each for each in self.containers() if ref and each.id.startswith(ref)]
        if len(matches) > 1:
            raise bad(f"multiple IDs found with provided prefix: {ref}")
        if not matches:
            raise StateError(f"No such container: {printable(ref, 300)}", "sandbox_not_found")
        return matches[0]

    def announce(self, container: Container, action: str, **more: str) -> None:
        about = {"image": container.config["Image"], "name": container.name}
        self.events.add(
            "container", action, container.id, container.config["Labels"] | about | more
        )


engines: dict[str, Engine] = {}  # Those that are open, by owner.


def users_engine(state: str, using: Using) -> Engine:
    return engines.get("") or engines.setdefault("", Engine(state, using))


class Call(Exchange):
    engine: Engine
    find_terms: Callable[[], SocketPolicy]
    version: tuple[int, ...]

    @property
    def terms(self) -> SocketPolicy:
        return self.find_terms()


Handler = Callable[..., object]
routes: dict[str, tuple[Handler, tuple[str, ...]]] = {}


def route(pattern: str, parameters: str = "") -> Callable[[Handler], Handler]:
    """In a pattern, {} is one part of the path and {*} any number. The handler is given each.

    What it returns is the answer, or 204 for None, unless it has answered by itself.
    """

    def register(handler: Handler) -> Handler:
        routes[pattern] = handler, tuple(parameters.split())
        return handler

    return register
