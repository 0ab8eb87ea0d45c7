from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, model_validator

from pinfold.api.parsing import Filled, Items, Label, Model, Short, at_most
from pinfold.service.records.model import NAME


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
