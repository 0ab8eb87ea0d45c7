"""Named sandboxes on disk. docs/internals/state.md describes the files.

A sandbox exists exactly while its `sandbox.json` does. Whoever holds the lock on its directory may
change it: its creator, the daemon that has loaded it, or whoever removes it.
"""

from __future__ import annotations

import fcntl
import json
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, TypedDict

from pinfold.backends.named import locations
from pinfold.host.state import write_whole
from pinfold.kernel.atfork import FileLock
from pinfold.kernel.paths import sync_directory
from pinfold.spec.checks import check_name, shown
from pinfold.spec.errors import FileError, PinfoldWarning, StateError, raise_if_exhausted
from pinfold.spec.states import State

if TYPE_CHECKING:
    from pinfold.backends.local.origin import Record

FORMAT = 1
OWNER = (
    "pinfold.owner"  # A label. The name starts with that id and a dot, and it goes with its owner.
)
_STATES = {each.value: each for each in (State.RUNNING, State.PAUSED, State.STOPPED)}


class Entrypoint(TypedDict):
    """The command that `start` runs, with its output in the log."""

    command: list[str]
    cwd: NotRequired[str | None]
    ends: NotRequired[bool]  # The sandbox stops when it exits.
    terminal: NotRequired[bool]
    stdin: NotRequired[bool]
    stop_signal: NotRequired[int]
    log_bytes: NotRequired[int]  # The most that its log keeps.


class Definition(TypedDict, total=False):
    """What a sandbox has besides its settings."""

    entrypoint: Entrypoint | None
    labels: dict[str, str]
    ports: list[list[Any]]  # The port inside, the host's port or 0, and the host's address.
    passed: list[str]  # Environment variables whose values each start takes from its caller.
    programs: list[str]
    extensions: dict[str, Any]  # See `extension.Extension`.
    auto_remove: bool


class Stored(Definition):
    """`sandbox.json`."""

    format: int
    id: str
    name: str
    created: float
    settings: dict[str, Any]
    base: Record
    files: str


class Status(TypedDict, total=False):
    """`status.json`, which a crash may lose."""

    state: str
    started: float
    finished: float
    pid: int
    ports: list[list[Any]]
    extension_ports: list[list[Any]]  # Such as a container's, which `unpublish` leaves alone.
    exit_code: int | None  # The entrypoint's, as is the next.
    cause: str | None
    error: str
    scratch: str


IDLE: Status = {"pid": 0, "ports": [], "extension_ports": []}  # What a stop sets.


class Info(NamedTuple):
    """A plain `pinfold run` has no name."""

    id: str
    name: str | None
    state: State
    stored: Stored
    status: Status

    @property
    def is_hibernated(self) -> bool:
        """Its next start resumes processes."""
        return bool(self.name) and "memory" in self.stored["base"]["trees"]


def defaults() -> Definition:
    return Definition(
        entrypoint=None, labels={}, ports=[], passed=[], programs=[], extensions={},
        auto_remove=False,
    )  # fmt: skip


@contextmanager
def storing(what: str = "the sandbox") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise_if_exhausted(error)
        code = "disk_full" if error.errno in (28, 122) else "io_error"  # ENOSPC and EDQUOT.
        raise FileError(f"cannot store {what}: {error.strerror}", code) from None


def load(folder: str) -> Stored:
    id = os.path.basename(folder)
    try:
        with open(f"{folder}/sandbox.json", "rb") as file:
            stored: Stored = json.load(file)
        if (found := stored["format"]) == FORMAT and stored.keys() >= Stored.__required_keys__:
            return {**defaults(), **stored}
        if isinstance(found, int) and found > FORMAT:
            message = f"sandbox {id} has format {found}, and this Pinfold reads {FORMAT}"
            raise StateError(f"{message}; upgrade Pinfold", "store_too_new")
    except (FileNotFoundError, NotADirectoryError):
        raise locations.not_found(id) from None
    except OSError as error:
        raise_if_exhausted(error)
    except (ValueError, LookupError, TypeError):
        pass
    message = f"the record of sandbox {id} is damaged. Its files are in {folder}"
    raise StateError(f"{message}, and `pinfold rm {id}` removes them", "sandbox_corrupt")


def save(folder: str, stored: Stored) -> None:
    with storing():
        write_whole(f"{folder}/sandbox.json", json.dumps(stored, indent=1).encode(), 0o600)
        sync_directory(folder)


def read_status(folder: str) -> Status:
    try:
        with open(f"{folder}/status.json", "rb") as file:
            status: Status = json.load(file)
    except (OSError, ValueError) as error:
        raise_if_exhausted(error)
        return {}
    return status if isinstance(status, dict) else {}


def write_status(folder: str, status: Status) -> None:
    with open(f"{folder}/status.new", "w") as file:
        file.write(json.dumps(status))
    os.replace(f"{folder}/status.new", f"{folder}/status.json")


def state_of(status: Status, otherwise: State = State.CREATED) -> State:
    return _STATES.get(str(status.get("state")), otherwise)


def describe(folder: str) -> Info:
    """It asks no process, so one that is suspended holds nobody up."""
    stored, status = load(folder), read_status(folder)
    lost = not status and os.path.exists(f"{folder}/status.json")
    state = state_of(status, State.STOPPED if lost else State.CREATED)
    if state in (State.RUNNING, State.PAUSED) and not locations.is_served(folder):
        state = State.STOPPED
        status = {**status, **IDLE, "error": "it was not stopped cleanly"}
    return Info(stored["id"], stored["name"] or None, state, stored, status)


def every(state: str) -> list[Info]:
    """Oldest first."""
    found = []
    for folder in locations.stored(state):
        try:
            found.append(describe(folder))
        except StateError as error:  # One that cannot be read must not hide the others.
            if error.code != "sandbox_not_found":
                warnings.warn(f"a sandbox is left out: {error}", PinfoldWarning, stacklevel=2)
    return sorted(found, key=lambda info: info.stored["created"])


@contextmanager
def drafting(state: str, id: str) -> Iterator[str]:
    """A new sandbox's directory, which goes again unless the block calls `publish`."""
    folder = locations.folder(state, id)
    with ExitStack() as held:
        with storing():
            os.makedirs(locations.names(state), 0o700, exist_ok=True)
            os.chmod(os.path.dirname(folder), 0o700)
            with FileLock(os.path.dirname(folder), fcntl.LOCK_SH):  # `gc` must not see it unlocked.
                os.mkdir(folder, 0o700)
                held.enter_context(FileLock(folder, fcntl.LOCK_EX))
        try:
            yield folder
        except BaseException:
            remove(state, folder)
            raise


def new(id: str, name: str, settings: dict[str, Any], base: Record, more: Definition) -> Stored:
    fixed = Stored(
        format=FORMAT, id=id, name=name, created=time.time(), settings=settings, base=base,
        files="files-1",
    )  # fmt: skip
    return {**defaults(), **more, **fixed}


def publish(state: str, stored: Stored) -> None:
    """Store a new sandbox, or one with a new name. The caller leases its image."""
    from pinfold.backends.local.origin import image_store

    id, name = stored["id"], check_name(stored["name"])
    folder, link = locations.folder(state, id), f"{locations.names(state)}/{name}"
    if image := stored["base"]["image"]:
        image_store(state).hold(f"sandbox:{id}", image)
    with storing(), FileLock(locations.names(state), fcntl.LOCK_EX):
        if locations.named(state, name) not in (None, folder):
            raise taken(name)
        former = _links_to(state, folder)
        with suppress(FileNotFoundError):
            os.unlink(link)
        os.symlink(f"../{id}", link)
        save(folder, stored)
        for other in set(former) - {link}:
            os.unlink(other)
    with storing():
        sync_directory(locations.names(state))
        sync_directory(os.path.dirname(folder))


def taken(name: str) -> StateError:
    return StateError(f"there is already a sandbox named {shown(name)}", "name_taken")


def _links_to(state: str, folder: str) -> list[str]:
    if not os.path.exists(f"{folder}/sandbox.json"):
        return []
    try:
        names = [load(folder)["name"]]
    except StateError:
        names = os.listdir(locations.names(state))
    found = [name for name in names if locations.named(state, name) == folder]
    return [f"{locations.names(state)}/{name}" for name in found]


def remove(state: str, folder: str) -> None:
    """The caller holds its lock. Removing the record needs no room, and `gc` can do the rest."""
    from pinfold.backends.local.origin import image_store

    if os.path.isdir(f"{folder}/docker"):
        _remove_owned(state, locations.id_of(folder))
    with FileLock(locations.names(state), fcntl.LOCK_EX):
        for path in [f"{folder}/sandbox.json", *_links_to(state, folder)]:
            with suppress(FileNotFoundError):
                os.unlink(path)
    for name in os.listdir(folder):
        if name.startswith(("files-", "docker")):
            discard_files(f"{folder}/{name}")
    with suppress(OSError):
        for name in os.listdir(folder):
            os.unlink(f"{folder}/{name}")
        os.rmdir(folder)
    if os.path.isdir(f"{state}/images/holds"):
        image_store(state).release(f"sandbox:{os.path.basename(folder)}")


def _remove_owned(state: str, id: str) -> None:
    """The containers and images of a sandbox's own Docker engine, which has stopped."""
    from pinfold.backends.local.origin import image_store

    for name in locations.listdir(locations.names(state)):
        if name.startswith(f"{id}.") and (folder := locations.named(state, name)):
            with suppress(StateError, FileNotFoundError), FileLock(folder, fcntl.LOCK_EX):
                if load(folder)["labels"].get(OWNER) == id:
                    remove(state, folder)
    images = image_store(state)
    images.let_go(hold for hold in images.holds() if hold.startswith(f"sandbox:{id}:"))


def discard_files(files: str) -> None:
    """Have the keeper remove a sandbox's trees, and the layers that only they pin."""
    from pinfold.keeper import scratch
    from pinfold.spec.errors import HostError

    with suppress(OSError, HostError), scratch.temporary() as trash:
        os.rename(files, trash)


def claim_volumes(state: str, folder: str, own: dict[str, Any]) -> None:
    """So that none is removed while the sandbox is stopped. Each claim ends with `folder`."""
    for source, *_ in own["volumes"]:
        if not source.startswith("/"):
            from pinfold.rootfs.volumes import DEFAULT_TENANT, Volumes

            Volumes(state).claim(DEFAULT_TENANT, source, folder)
