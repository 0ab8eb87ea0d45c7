"""What the operator decides. The manual's reference is made from the fields' docstrings."""

from __future__ import annotations

import os
from collections.abc import Mapping
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from pinfold.images import reference
from pinfold.service.records.database import parse_url
from pinfold.service.records.model import HOST_IMAGE, NAME, Egress, SandboxTemplate
from pinfold.spec.checks import MAX_TIMEOUT
from pinfold.spec.errors import InvalidError, printable
from pinfold.spec.limits import parse_limits
from pinfold.spec.network import Network, parse_endpoint
from pinfold.spec.sandbox import RuntimeName
from pinfold.spec.text import decode
from pinfold.spec.toml import parse_toml

DEFAULT_TENANT = "default"
DATABASE = "PINFOLD_DATABASE"
_MAX_FILE = 1 << 20
_OF_CLUSTERS = (
    *("node_name", "peer_port", "nodes", "node_service"),
    *("drain_seconds", "lost_after", "snapshot_repository"),
)


def _path(value: str, info: ValidationInfo) -> str:
    if not value or "\0" in value:
        raise ValueError("is not a path")
    return os.path.abspath(os.path.join(info.context or "", os.path.expanduser(value)))


def _size(value: Any) -> int | None:
    try:
        return 0 if value in (0, "0") else parse_limits(disk=value).disk
    except InvalidError:
        raise ValueError('is not 0 or a size of 1Mi or more, such as "512Mi"') from None


def _database(value: str) -> str:
    try:
        parse_url(value)
    except InvalidError as error:
        raise ValueError(str(error)) from None
    return value


def _address(value: str) -> str:
    try:
        parse_endpoint(value)
    except InvalidError:
        raise ValueError("is not HOST[:PORT]") from None
    return value


def _repository(value: str) -> str:
    try:
        found = reference.parse(f"{value}:tag")
    except InvalidError:
        raise ValueError("is not REGISTRY[:PORT]/PATH, with no scheme, login or tag") from None
    # A bare name would mean Docker Hub, and nobody's files should go there by a slip.
    if found.registry == reference.HUB and not value.startswith(f"{reference.HUB}/"):
        raise ValueError("must begin with its registry's host name")
    return f"{found.registry}/{found.repository}"


Path = Annotated[str, AfterValidator(_path)]
Size = Annotated[int, BeforeValidator(_size)]
Count = Annotated[int, Field(ge=0)]
Name = Annotated[str, Field(pattern=f"^{NAME}$", max_length=63)]
Range = Annotated[IPv4Network | IPv6Network, BeforeValidator(lambda v: ip_network(str(v)))]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class Tenant(_Section):
    """A quota of None is no quota."""

    api_keys: list[str] = Field(default=[], repr=False)
    """The tenant's API keys."""
    api_key_file: Path | None = None
    """A file with more of them, one on each line."""
    allow_host_paths: list[Path] = []
    """Prefixes of the paths that it may bind mount."""
    max_sandboxes: Count | None = None
    """The most sandboxes that it may have."""
    max_memory: Size | None = None
    """The most that its sandboxes' memory limits may add up to. Each must then have one."""
    max_cpus: Annotated[float, Field(ge=0)] | None = None
    """The same for CPUs."""
    max_gpus: Count | None = None
    """The same for GPUs."""
    max_snapshots: Count | None = None
    """The most snapshots and templates that it may have."""
    max_volumes: Count | None = None
    """The most named volumes that it may have."""
    max_networks: Count | None = None
    """The most networks that it may have."""
    max_images: Count = 10_000
    """The most image names that it may have."""
    max_buffered_output: Annotated[Size, Field(ge=4 << 20)] = 512 << 20
    """Memory for output that the server holds for it. Visitors to its ports get as much again."""
    max_requests_per_second: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Its rate limit, in any dialect, with a burst of one second. Visits to ports do not count."""
    shared_volumes: dict[Name, Path] = {}
    """A table of volume names, each with the host directory that it stands for."""


class PoolSettings(_Section):
    size: Annotated[int, Field(ge=0, le=4096)]
    """How many sandboxes to keep warm."""
    max_in_use: Count | None = None
    """The most that may be in use at once."""
    tenant: Name = DEFAULT_TENANT
    """The tenant that the pool belongs to."""
    image: str = HOST_IMAGE
    """The image of its sandboxes."""
    entrypoint: Annotated[list[str], Field(min_length=1)] | None = None
    """Their entrypoint."""
    env: dict[str, str] = {}
    """Their environment variables."""
    memory: Size | None = None
    """The memory limit of each."""
    cpus: float | str | None = None
    """The CPU limit of each."""
    allow: list[str] | None = None
    """The hosts that they may reach. Without it, they have the open network."""
    kernels: list[str] | dict[str, str] = []
    """Languages whose kernels start in each, or a table of languages and warm-up code."""

    def template(self) -> SandboxTemplate:
        egress = None
        if self.allow is not None:
            policy = Network.parse(allow=self.allow).policy
            rules = tuple((rule.action, rule.target) for rule in policy.rules) if policy else ()
            egress = Egress(default="deny", rules=rules)
        return SandboxTemplate(
            image=self.image,
            entrypoint=None if self.entrypoint is None else tuple(self.entrypoint),
            env=self.env,
            limits=parse_limits(self.memory, self.cpus),
            egress=egress,
        )


class ServerSettings(_Section):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    """The port to listen on. 0 takes any free one."""
    api_keys: list[str] = Field(default=[], repr=False)
    """API keys of the tenant `default`. If no tenant has a key, one is generated."""
    api_key_file: Path | None = None
    """A file with more of them, one on each line."""
    tls_cert: Path | None = None
    """A PEM certificate. Use TLS, or a TLS proxy, on any address but loopback."""
    tls_key: Path | None = None
    """Its PEM key."""
    public_host: str | None = None
    """The `HOST[:PORT]` to put in endpoints. The default is the request's `Host` header."""
    wildcard_domain: str | None = None
    """Gives each port of each sandbox a host name under this domain."""
    exact_output: bool = False
    """Send commands' output byte for byte, and not line by line."""
    allow_host_paths: list[Path] = []
    """Prefixes of the paths that any tenant may bind mount."""
    allow_networks: list[Range] = []
    """Private or loopback ranges that a policy or a bucket may name. No other can be reached."""
    enforce_limits: bool = True
    """The SDKs always ask for limits. Without cgroups, `false` accepts them unenforced."""
    max_timeout: Annotated[int, Field(ge=60, le=MAX_TIMEOUT)] | None = None
    """The longest lifetime, in seconds. With it, every sandbox needs a `timeout`."""
    max_sandboxes: Count = 1000
    """The most sandboxes on this machine, counting warm ones."""
    min_free_memory: Size = 256 << 20
    """With less memory free, a create gets 429."""
    min_free_disk: Size = 256 << 20
    """With less disk space free, a create gets 429."""
    keep_ended: Count = 3600
    """Seconds for which an ended sandbox's record and idempotency key are kept."""
    hibernate_after: Annotated[int, Field(ge=1)] | None = None
    """Seconds without use after which a sandbox hibernates, if its runtime can."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`debug`, `info`, `warning` or `error`."""
    tenants: dict[Name, Tenant] = {}
    """A table of tenants. `[tenants.default]` applies to the top-level keys."""
    pools: dict[Name, PoolSettings] = {}
    """A table of warm pools."""
    shared_volumes: dict[Name, Path] = {}
    """A table of volume names for every tenant, each with the host directory that it stands for."""
    runtime: RuntimeName | None = None
    """The runtime of every new sandbox, pool and template build."""
    database: Annotated[str, AfterValidator(_database)] | None = Field(default=None, repr=False)
    """A PostgreSQL URL. The default is SQLite, in the state directory."""
    cluster_networks: list[Range] = []
    """Public ranges to treat as private."""
    role: Literal["api", "node"] | None = None
    """In a cluster, `api` or `node`. Both need `database` and keys, and wait 120 s for it."""
    node_name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][-\w.]*$", max_length=253)] | None = None
    """A node's name, which must last as long as its state directory. The default is the host's."""
    peer_port: Annotated[int, Field(ge=0, le=65535)] = 8443
    """Where a node answers replicas. Its `port` then has only health checks and metrics."""
    nodes: list[Annotated[str, AfterValidator(_address)]] = []
    """For a replica, each node's `HOST[:PORT]`."""
    node_service: Name | None = None
    """Or else a Kubernetes Service in the replica's namespace, with a port named `peer`."""
    drain_seconds: Count | None = None
    """How long work may go on after SIGTERM. The default is 30 for a replica and 600 for a node."""
    lost_after: Annotated[int, Field(ge=3)] = 30
    """Seconds of silence after which a node counts as lost."""
    snapshot_repository: Annotated[str, AfterValidator(_repository)] | None = None
    """The `REGISTRY/PATH` for snapshots. Without it, one starts only on the node that made it."""

    @model_validator(mode="after")
    def _together(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("tls_cert and tls_key go together; give both")
        for name, pool in self.pools.items():
            if pool.tenant not in (DEFAULT_TENANT, *self.tenants):
                raise ValueError(f"the pool {name} is for {pool.tenant}, which is not a tenant")
        return self

    @model_validator(mode="after")
    def _in_a_cluster(self) -> Self:
        if self.role is None and (given := [n for n in _OF_CLUSTERS if n in self.model_fields_set]):
            raise ValueError(f"{given[0]} is for a cluster, so it needs --role")
        if self.role and not self.database:
            raise ValueError(f"a cluster needs PostgreSQL; give --database or {DATABASE}")
        if self.role == "api" and bool(self.nodes) == bool(self.node_service):
            raise ValueError("a replica needs either --node-service or --node")
        if self.role and not (self.api_keys or self.api_key_file or self.tenants):
            raise ValueError("a cluster makes no key of its own; give all of it the same keys")
        return self

    def shared_volume(self, tenant: str, name: str) -> str | None:
        return self.tenant(tenant).shared_volumes.get(name) or self.shared_volumes.get(name)

    def tenant(self, name: str) -> Tenant:
        return self.tenants.get(name) or _UNLIMITED


_UNLIMITED = Tenant()


def load(file: str | None, flags: Mapping[str, object]) -> ServerSettings:
    """The file's settings, whose paths are relative to it, with `flags` laid over them."""
    values: dict[str, Any] = {}
    if file is not None:
        try:
            values = parse_toml(read_text(file))
        except ValueError as error:
            raise InvalidError(
                f"{printable(file)} is not TOML: {printable(str(error))}", "config_invalid"
            ) from None
    try:
        folder = os.path.dirname(os.path.abspath(file)) if file else None
        return ServerSettings.model_validate(values | dict(flags), context=folder)
    except ValidationError as error:
        # Never the values, which may be keys.
        problems = "; ".join(_problem(e["loc"], e["type"], e["msg"]) for e in error.errors())
        raise InvalidError(f"bad settings: {printable(problems)}", "config_invalid") from None


def _problem(where: tuple[int | str, ...], kind: str, message: str) -> str:
    message = "there is no such setting" if kind == "extra_forbidden" else message
    message = message.removeprefix("Value error, ")
    return f"{'.'.join(map(str, where))}: {message}" if where else message


def read_text(path: str) -> str:
    """A small file, as any editor may have saved it."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE + 1)
        if len(data) > _MAX_FILE:
            raise OSError(0, "it is over 1 MiB")
        return decode(data)
    except (OSError, UnicodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise InvalidError(f"cannot read {printable(path)}: {why}", "config_invalid") from None
