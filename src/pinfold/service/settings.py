"""What the operator decides. docs/server.md describes every setting."""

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
    api_key_file: Path | None = None
    allow_host_paths: list[Path] = []
    max_sandboxes: Count | None = None
    max_memory: Size | None = None
    max_cpus: Annotated[float, Field(ge=0)] | None = None
    max_gpus: Count | None = None
    max_snapshots: Count | None = None
    max_volumes: Count | None = None
    max_networks: Count | None = None
    max_images: Count = 10_000
    max_buffered_output: Annotated[Size, Field(ge=4 << 20)] = 512 << 20
    max_requests_per_second: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    shared_volumes: dict[Name, Path] = {}


class PoolSettings(_Section):
    size: Annotated[int, Field(ge=0, le=4096)]
    max_in_use: Count | None = None
    tenant: Name = DEFAULT_TENANT
    image: str = HOST_IMAGE
    entrypoint: Annotated[list[str], Field(min_length=1)] | None = None
    env: dict[str, str] = {}
    memory: Size | None = None
    cpus: float | str | None = None
    allow: list[str] | None = None
    kernels: list[str] | dict[str, str] = []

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
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    api_keys: list[str] = Field(default=[], repr=False)
    api_key_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    public_host: str | None = None
    wildcard_domain: str | None = None
    exact_output: bool = False
    allow_host_paths: list[Path] = []
    allow_networks: list[Range] = []
    enforce_limits: bool = True
    max_timeout: Annotated[int, Field(ge=60, le=MAX_TIMEOUT)] | None = None
    max_sandboxes: Count = 1000
    min_free_memory: Size = 256 << 20
    min_free_disk: Size = 256 << 20
    keep_ended: Count = 3600
    hibernate_after: Annotated[int, Field(ge=1)] | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    tenants: dict[Name, Tenant] = {}
    pools: dict[Name, PoolSettings] = {}
    shared_volumes: dict[Name, Path] = {}
    runtime: RuntimeName | None = None
    database: Annotated[str, AfterValidator(_database)] | None = Field(default=None, repr=False)
    cluster_networks: list[Range] = []
    role: Literal["api", "node"] | None = None
    node_name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][-\w.]*$", max_length=253)] | None = None
    peer_port: Annotated[int, Field(ge=0, le=65535)] = 8443
    nodes: list[Annotated[str, AfterValidator(_address)]] = []
    node_service: Name | None = None
    drain_seconds: Count | None = None
    lost_after: Annotated[int, Field(ge=3)] = 30
    snapshot_repository: Annotated[str, AfterValidator(_repository)] | None = None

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
