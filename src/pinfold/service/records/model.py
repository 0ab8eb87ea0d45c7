"""What callers ask for, and what is remembered of it. Times are seconds since the epoch.

A record is stored as its JSON. A field with `exclude=True` is never stored: it may hold a secret,
or matters only until the sandbox has started. An alias is the name that a field is stored under.
"""

from __future__ import annotations

import hashlib
import os
import time
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from pinfold.service.records.states import Status
from pinfold.spec.limits import Gpus, Limits
from pinfold.spec.network import Action, Policy, Rule

HOST_IMAGE, EMPTY_IMAGE = "host", "scratch"
IDLE = ("tail", "-f", "/dev/null")
NAME = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"


def new_id() -> str:
    """Fits in a host name's label, together with a port and a signature."""
    return os.urandom(10).hex()


def handle_for(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:20]


T = TypeVar("T")
# A field that came after the first release. Unless it is set, records and their digests lack it.
Added = Annotated[T, Field(exclude_if=lambda value: not value)]


class Value(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True
    )

    def but(self, **changes: object) -> Self:
        """A copy with these changes, which are not validated."""
        return self.model_copy(update=changes)


class Hook(Value):
    name: str
    command: tuple[str, ...]
    timeout: int = 60
    schedule: str = ""


class HostFolder(Value):
    path: str


class Claim(Value):
    """A named volume. `temporary` applies only if this claim is what makes it."""

    name: str
    create: bool = True
    temporary: bool = False


class Bucket(Value):
    bucket: str
    endpoint: str
    options: tuple[str, ...] = ()
    key_id: str = Field(default="", exclude=True, repr=False)
    secret: str = Field(default="", exclude=True, repr=False)


class VolumeMount(Value):
    source: HostFolder | Claim | Bucket
    path: str
    read_only: bool = False
    sub_path: str = ""


class Egress(Value):
    default: Action = "allow"
    rules: tuple[tuple[Action, str], ...] = ()

    def policy(self) -> Policy:
        return Policy(tuple(Rule(*rule) for rule in self.rules), self.default)


class ActivityProbe(Value):
    """A page in the sandbox that says whether it is at work."""

    port: int
    path: str
    timeout: int = 2


class AutoPause(Value):
    """See `managed.pausing`. `keep` is the seconds for which it may stay paused."""

    on_expiry: bool = False
    after_idle: Added[int | None] = None
    probe: Added[ActivityProbe | None] = None
    resumes_on_use: Annotated[bool, Field(alias="wakes")] = False
    keep: int | None = None


class CreateRequest(Value):
    """A sandbox as it was asked for. It starts from a pool, template, snapshot or image."""

    image: str | None = None
    login: tuple[str, str] | None = Field(default=None, exclude=True, repr=False)
    snapshot: str | None = None
    template: str | None = None
    pool: str | None = None
    platform: tuple[str, str] | None = None
    entrypoint: tuple[str, ...] | None = None
    env: dict[str, str] = Field(default={}, exclude=True, repr=False)
    limits: Limits = Limits()
    reserved: Limits = Limits()
    gpus: Gpus | None = None
    egress: Egress | None = Field(default=None, exclude=True)
    intercept: bool = False
    secure_access: bool = False
    mounts: tuple[VolumeMount, ...] = ()
    pre_start: Hook | None = None
    ready: Added[Hook | None] = None  # Run until it passes. The sandbox outlives its entrypoint.
    periodic: tuple[Hook, ...] = ()
    timeout: int | None = None
    renew_on_access: int | None = None
    auto_pause: Annotated[AutoPause, Field(alias="nap")] = AutoPause()
    home: str | None = None  # On the host's root, the home and the workspace.
    metadata: dict[str, str] = Field(default={}, exclude=True)
    extensions: dict[str, str] = {}
    join: dict[str, list[str]] = Field(default={}, exclude=True)  # Names, by network.

    @property
    def gpu_count(self) -> int | None:
        """None is all that there are."""
        gpus = self.gpus or 0
        return None if gpus == "all" else len(gpus) if isinstance(gpus, tuple) else gpus


class Event(Value):
    time: float
    scope: Literal["lifecycle", "process"]
    text: str


class BaseRecord(Value):
    """What every table's rows have."""

    id: str
    tenant: str
    node: str = ""  # In a cluster, where it runs or was made.
    created: float = Field(default_factory=time.time)
    changed: float = Field(default_factory=lambda fields: fields["created"])
    state: str
    message: str = ""
    metadata: dict[str, str] = {}
    ended: float | None = None  # The row is removed some time after this.
    hidden: bool = False

    @property
    def handle(self) -> str | None:
        """A second way to find the row."""
        return None


class RegistrySnapshot(Value):
    """A snapshot in a registry. `depths`: how many top layers of a tree's image are its own."""

    images: dict[str, str]
    depths: dict[str, int]
    facts: dict[str, Any]  # The rest of its snapshot.json.


class SnapshotBacked(BaseRecord):
    """What has a snapshot's files."""

    stored: str | None = None  # Their id in any state directory that has them.
    in_registry: Annotated[RegistrySnapshot | None, Field(alias="parcel")] = None


class Hibernated(SnapshotBacked):
    """See `resources.hibernation`."""

    sealed: tuple[str, ...] = Field(repr=False)


class SandboxRecord(BaseRecord):
    """A sandbox. One that was deleted is `hidden`, and still answers a retry of its create."""

    state: Status
    reason: str = ""
    request: Annotated[CreateRequest, Field(alias="order")]
    expires: float | None = None
    family: str  # Forks share their first ancestor's mounts.
    retry_key: str | None = None
    fingerprint: str = ""
    helper: Added[bool] = False  # The server started it for some work, and it ends with that.
    remembered: Added[bool] = False  # Though it is hidden, a console still shows how it ended.
    baseline: Added[str] = ""  # What its changes count from, if that is not its start.
    hibernated: Added[Hibernated | None] = None
    events: tuple[Event, ...] = ()
    output: str = ""  # The end of the entrypoint's, once the sandbox has ended.

    @property
    def handle(self) -> str | None:
        return self.retry_key

    @property
    def can_move(self) -> bool:
        """Whether any node of a cluster could wake it."""
        return bool(self.hibernated and self.hibernated.in_registry and not self.request.mounts)

    # These four are columns too, for the database to add up.

    @property
    def pool(self) -> str | None:
        return self.request.pool

    @property
    def memory(self) -> int | None:
        return self.request.limits.memory

    @property
    def cpus(self) -> float | None:
        return self.request.limits.cpus

    @property
    def gpus(self) -> int | None:
        return self.request.gpu_count


class SnapshotRecord(SnapshotBacked):
    state: Literal["Creating", "Ready", "Failed", "Deleting"]
    sandbox: str
    name: str | None = None

    @property
    def handle(self) -> str | None:
        return self.sandbox


class SandboxTemplate(Value):
    """What a template or a pool fixes of a request. Unlike a request's, its `env` is stored."""

    image: str | None = None
    snapshot: str | None = None
    entrypoint: tuple[str, ...] | None = None
    env: dict[str, str] = Field(default={}, repr=False)
    limits: Limits = Limits()
    gpus: Gpus | None = None
    egress: Egress | None = None

    def request(self) -> CreateRequest:
        return CreateRequest(**dict(self))


class TemplateRecord(SnapshotBacked):
    state: Literal["Building", "Succeeded", "Failed"]
    template: Annotated[SandboxTemplate, Field(alias="recipe")]
    probe: str | None = None
    warmup: int | None = None
    remarks: dict[str, str] = {}  # Kept for the edge that made it.


class ImageRecord(BaseRecord):
    """One name of a tenant's own image. That of an image with no name is the image's id."""

    state: Literal["Ready"] = "Ready"
    name: str
    image: str
    in_registry: str | None = None
    platform: str = ""
    layers: int = 0
    size: int = 0
    config: dict[str, Any] = {}

    @property
    def handle(self) -> str:
        return self.image.removeprefix("sha256:")


class BuildRecord(BaseRecord):
    """One build of a named template, or else, if it is `hidden`, the log of one."""

    state: Literal["Waiting", "Building", "Ready", "Failed"]
    name: str
    tags: dict[str, float] = {}  # When each was given. Of the builds that have one, the last wins.
    limits: Limits = Limits()
    start: str | None = None
    ready: str | None = None
    step: int = 0  # The one that failed.
    log: tuple[tuple[float, str], ...] = ()

    @property
    def handle(self) -> str:
        """Its template's id."""
        return handle_for(self.name)


class SecretRecord(BaseRecord):
    """`sealed` has its value once for each of the tenant's API keys, which are not stored."""

    state: Literal["Ready"] = "Ready"
    name: str
    reference: str  # What stands for it in a rule: its name, or a random word.
    version: int = 1
    sealed: tuple[str, ...] = Field(repr=False)

    @property
    def handle(self) -> str:
        return handle_for(self.name)


class NetworkRecord(BaseRecord):
    """Its `node` is empty while it has no members."""

    state: Literal["Ready"] = "Ready"
    subnet: str
    family: str  # The members of all networks of one family share a node.

    @property
    def handle(self) -> str | None:
        return self.subnet


class PoolSize(Value):
    warm: int
    most: int | None = None  # How many may be in use at once.


class PoolRecord(BaseRecord):
    name: str
    template: Annotated[SandboxTemplate, Field(alias="recipe")]
    size: PoolSize
    remarks: dict[str, int] = {}
