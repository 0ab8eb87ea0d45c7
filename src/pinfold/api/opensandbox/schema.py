"""The lifecycle API's requests and answers, under the names that its specification gives them."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, Field, RootModel, StrictBool, StrictInt, model_validator

from pinfold.api.parsing import (
    MAX_PAGE,
    Argv,
    Filled,
    Items,
    Label,
    Map,
    Model,
    Pairs,
    Short,
    Text,
    at_most,
)
from pinfold.service.records.model import NAME
from pinfold.spec.network import MAX_RULES, Action, format_endpoint

Port = Annotated[StrictInt, Field(ge=1, le=65535)]


class ResourceLimits(RootModel[Map[Short, Short]]):
    pass


class ErrorResponse(Model):
    code: str
    message: str


class PaginationRequest(Model):
    page: int = Field(1, ge=1)
    page_size: int = Field(20, ge=1, le=MAX_PAGE)


class PaginationInfo(Model):
    page: int = Field(ge=1)
    page_size: int = Field(ge=1)
    total_items: int = Field(ge=0)
    total_pages: int = Field(ge=0)
    has_next_page: bool


class Host(Model):
    path: str = Field(pattern=r"^(/|[A-Za-z]:[\\/])", max_length=4095)


class PVC(Model):
    claim_name: str = Field(pattern=f"^{NAME}$", max_length=253)
    create_if_not_exists: StrictBool = True
    delete_on_sandbox_termination: StrictBool = False
    storage_class: Short | None = None
    storage: Annotated[Short, Field(pattern=r"^\d+(\.\d+)?(Ki|Mi|Gi|Ti|Pi|Ei)?$")] | None = None
    access_modes: Items[Short] | None = None


class OSSFS(Model):
    bucket: str = Field(min_length=3, max_length=63)
    endpoint: Filled
    version: Literal["1.0", "2.0"] = "2.0"
    options: Annotated[list[Short], at_most(64)] | None = None
    access_key_id: Filled = Field(repr=False)
    access_key_secret: Filled = Field(repr=False)


class Volume(Model):
    name: Label
    host: Host | None = None
    pvc: PVC | None = None
    ossfs: OSSFS | None = None
    mount_path: str = Field(pattern="^/", max_length=4095)
    read_only: StrictBool = False
    sub_path: Short | None = None

    @model_validator(mode="after")
    def _one_backend(self) -> Self:
        if sum(backend is not None for backend in (self.host, self.pvc, self.ossfs)) != 1:
            raise ValueError("a volume has exactly one backend: host, pvc or ossfs")
        return self


class ImageAuth(Model):
    username: Short = ""
    password: Text = Field("", repr=False)


class ImageSpec(Model):
    uri: Short
    auth: ImageAuth | None = None


class PlatformSpec(Model):
    os: Literal["linux", "windows"]
    arch: Literal["amd64", "arm64"]


class NetworkRule(Model):
    action: Action
    target: Short | None = None
    ports: Annotated[list[Port], at_most(256)] | None = None

    @model_validator(mode="after")
    def _has_target(self) -> Self:
        if self.target is None and not self.ports:
            raise ValueError("a rule needs a target or ports")
        return self

    def targets(self) -> list[str]:
        """One for each port."""
        if not self.ports:
            return [self.target or ""]
        hosts = ["0.0.0.0/0", "::/0"] if self.target is None else [self.target.strip()]
        return [format_endpoint(host, port) for host in hosts for port in self.ports]


class NetworkPolicy(Model):
    default_action: Action | None = None
    egress: Annotated[list[NetworkRule], at_most(MAX_RULES)] = Field([])


class CredentialProxyConfig(Model):
    enabled: StrictBool = False


class LifecycleHook(Model):
    command: Argv
    timeout_seconds: Annotated[StrictInt, Field(ge=1, le=10800)] | None = None


class PeriodicLifecycleHook(Model):
    name: Filled
    schedule: Filled
    command: Argv
    timeout_seconds: Annotated[StrictInt, Field(ge=1, le=300)] | None = None


class ActivityProbe(Model):
    port: Port
    path: str = Field(pattern=r"^/[!-~]*$", max_length=2048)
    timeout_seconds: Annotated[StrictInt, Field(ge=1, le=60)] = 2


class IdlePolicy(Model):
    idle_timeout_seconds: Annotated[StrictInt, Field(ge=1, le=2**31)] | None = None
    on_idle: Literal["pause"] | None = None
    wake_on_access: StrictBool = True
    active_probe: ActivityProbe | None = None

    @model_validator(mode="after")
    def _together(self) -> Self:
        if (self.idle_timeout_seconds is None) != (self.on_idle is None):
            raise ValueError("idleTimeoutSeconds and onIdle go together")
        if self.active_probe and not self.on_idle:
            raise ValueError("activeProbe needs idleTimeoutSeconds")
        return self


class RenewalPolicy(Model):
    extend_seconds: Annotated[StrictInt, Field(ge=300, le=86400)]


class SandboxLifecycle(Model):
    idle_policy: IdlePolicy | None = None
    renewal_policy: RenewalPolicy | None = None
    pre_start: LifecycleHook | None = None
    periodic: Items[PeriodicLifecycleHook] | None = None


_NOT_WITH_POOL = ("snapshot_id", "template_id", "network_policy", "platform", "volumes")
_NOT_WITH_TEMPLATE = (
    *("image", "snapshot_id", "entrypoint", "env", "resource_limits", "resource_requests"),
    *("volumes", "platform", "credential_proxy", "secure_access", "lifecycle"),
)


class CreateSandboxRequest(Model):
    image: ImageSpec | None = None
    snapshot_id: Short | None = None
    template_id: Short | None = None
    platform: PlatformSpec | None = None
    timeout: Annotated[StrictInt, Field(ge=60)] | None = None
    resource_limits: ResourceLimits | None = None
    resource_requests: ResourceLimits | None = None
    env: Pairs | None = Field(None, repr=False)
    metadata: Pairs | None = None
    lifecycle: SandboxLifecycle | None = None
    entrypoint: Argv | None = None
    network_policy: NetworkPolicy | None = None
    credential_proxy: CredentialProxyConfig | None = None
    secure_access: StrictBool = False
    volumes: Items[Volume] | None = None
    extensions: Pairs | None = None

    @property
    def pool_ref(self) -> str | None:
        return (self.extensions or {}).get("poolRef", "").strip() or None

    @property
    def intercepts(self) -> bool:
        return self.credential_proxy is not None and self.credential_proxy.enabled

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.image and not self.image.uri.strip():
            self.image = None
        self.snapshot_id = (self.snapshot_id or "").strip() or None
        self.template_id = (self.template_id or "").strip() or None
        if len({volume.name for volume in self.volumes or ()}) < len(self.volumes or ()):
            raise ValueError("two volumes have the same name")
        if self.pool_ref:
            if self.intercepts:
                raise ValueError("credentialProxy.enabled cannot be used together with poolRef")
            self._refuse(_NOT_WITH_POOL, "poolRef")
        elif self.template_id:
            self._refuse(_NOT_WITH_TEMPLATE, "templateId")
            if self.timeout is None:
                raise ValueError("templateId requires timeout")
        else:
            self._check_plain()
        return self

    def _refuse(self, names: tuple[str, ...], source: str) -> None:
        hooks = self.lifecycle and (self.lifecycle.pre_start or self.lifecycle.periodic)
        policies = self.lifecycle and (self.lifecycle.idle_policy or self.lifecycle.renewal_policy)
        for name in names:
            if getattr(self, name) and not (name == "lifecycle" and policies and not hooks):
                alias = type(self).model_fields[name].alias
                raise ValueError(f"{alias} cannot be used together with {source}")

    def _check_plain(self) -> None:
        if (self.image is None) == (self.snapshot_id is None):
            raise ValueError("give exactly one of image, snapshotId, templateId and poolRef")
        if self.image and not self.entrypoint:
            raise ValueError("image requires entrypoint")
        if self.resource_limits is None:
            raise ValueError("resourceLimits is required, except with poolRef or templateId")
        if self.intercepts and self.network_policy is None:
            raise ValueError("credentialProxy.enabled requires networkPolicy")


class SandboxStatus(Model):
    state: str
    reason: str | None = None
    message: str | None = None
    last_transition_at: datetime | None = None


class AllocationSummary(Model):
    mode: Literal["pool"] = "pool"
    pool_ref: str
    state: Literal["allocated"] = "allocated"


class CreateSandboxResponse(Model):
    id: str
    status: SandboxStatus
    metadata: dict[str, str] | None = None
    extensions: dict[str, str] | None = None
    platform: PlatformSpec | None = None
    expires_at: datetime | None = None
    created_at: datetime
    entrypoint: list[str]


class Sandbox(CreateSandboxResponse):
    image: ImageSpec | None = None
    snapshot_id: str | None = None
    allocation: AllocationSummary | None = None


class ListSandboxesResponse(Model):
    items: list[Sandbox]
    pagination: PaginationInfo


class RenewSandboxExpirationRequest(Model):
    expires_at: AwareDatetime


class RenewSandboxExpirationResponse(Model):
    expires_at: datetime


class MetricsEvent(Model):
    event_type: Literal["sandbox.create"]
    create_duration_ms: int = Field(ge=0, le=10**9)
    success: bool
    sandbox_id: Short | None = None
    image: Short | None = None


class DiagnosticContentResponse(Model):
    sandbox_id: str
    kind: Literal["logs", "events"]
    scope: str
    delivery: Literal["inline"] = "inline"
    content_type: str = "text/plain; charset=utf-8"
    content: str
    content_length: int
    truncated: bool


class CreateSnapshotRequest(Model):
    mode: Literal["full", "rootfsOnly"] | None = None  # Either keeps the files, as on Docker.
    name: Filled | None = None


class SnapshotStatus(SandboxStatus):
    pass


class Snapshot(Model):
    id: str
    sandbox_id: str
    name: str | None = None
    status: SnapshotStatus
    created_at: datetime


class SnapshotFilter(Model):
    sandbox_id: str | None = None
    state: Items[str] | None = None


class ListSnapshotsRequest(Model):
    filter: SnapshotFilter = Field(default_factory=SnapshotFilter)
    pagination: PaginationRequest | None = None


class ListSnapshotsResponse(Model):
    items: list[Snapshot]
    pagination: PaginationInfo


class FsbTemplateReadiness(Model):
    probe: Text | None = None
    warmup_seconds: Annotated[StrictInt, Field(ge=0, le=3600)] | None = None


class CreateFsbTemplateRequest(Model):
    image: Filled
    publish: Filled
    resource_limits: ResourceLimits | None = None
    entrypoint: Annotated[list[Text], at_most(4096)] | None = None
    env: Map[Annotated[Short, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], Text] | None = None
    metadata: Pairs | None = None
    readiness: FsbTemplateReadiness | None = None
    format: Literal["native", "overlaybd"] = "overlaybd"


class FsbTemplateStatus(Model):
    phase: Literal["Pending", "Building", "Succeeded", "Failed"]
    manifest_ref: str | None = None
    message: str | None = None


class FsbTemplate(CreateFsbTemplateRequest):
    template_id: str
    status: FsbTemplateStatus
    created_at: datetime
    updated_at: datetime


class ListFsbTemplatesResponse(Model):
    items: list[FsbTemplate]
    pagination: PaginationInfo


_Count = Annotated[StrictInt, Field(ge=0, le=1_000_000)]


class PoolCapacitySpec(Model):
    buffer_min: _Count
    buffer_max: _Count
    pool_min: _Count = 0
    pool_max: _Count

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.buffer_min > self.buffer_max or max(self.pool_min, self.buffer_min) > self.pool_max:
            raise ValueError("a minimum is over its maximum, or bufferMin is over poolMax")
        return self


class PoolTemplate(Model):
    image: Filled | None = None
    snapshot_id: Filled | None = None
    entrypoint: Argv | None = None
    env: Pairs | None = None
    resource_limits: ResourceLimits | None = None
    network_policy: NetworkPolicy | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.image is None) == (self.snapshot_id is None):
            raise ValueError("give exactly one of image and snapshotId")
        return self


class CreatePoolRequest(Model):
    name: Label
    template: PoolTemplate
    capacity_spec: PoolCapacitySpec


class UpdatePoolRequest(Model):
    capacity_spec: PoolCapacitySpec


class PoolStatus(Model):
    total: int
    allocated: int
    available: int
    message: str | None = None


class PoolResponse(Model):
    name: str
    capacity_spec: PoolCapacitySpec
    status: PoolStatus
    created_at: datetime


class ListPoolsResponse(Model):
    items: list[PoolResponse]
