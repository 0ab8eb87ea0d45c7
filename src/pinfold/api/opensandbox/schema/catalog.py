"""What sandboxes start from: snapshots, templates and pools."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import Field, StrictInt, model_validator

from pinfold.api.opensandbox.schema.base import PaginationInfo, PaginationRequest, ResourceLimits
from pinfold.api.opensandbox.schema.sandboxes import NetworkPolicy
from pinfold.api.parsing import Argv, Filled, Items, Label, Map, Model, Pairs, Short, Text, at_most


class CreateSnapshotRequest(Model):
    name: Filled | None = None


class SnapshotStatus(Model):
    state: str
    reason: str | None = None
    message: str | None = None
    last_transition_at: datetime | None = None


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
