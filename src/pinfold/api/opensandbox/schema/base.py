"""What the dialect's models share."""

from __future__ import annotations

from pydantic import Field, RootModel

from pinfold.api.parsing import MAX_PAGE, Map, Model, Short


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
