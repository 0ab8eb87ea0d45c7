"""How every dialect reads a request: its models' rules, its bounds, and shared parameters."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any, TypeVar
from urllib.parse import parse_qsl, unquote

from fastapi import Header
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticKnownError

from pinfold.api.errors import HttpError
from pinfold.service.records.model import NAME
from pinfold.service.tenants.fairness import STEP, pace
from pinfold.spec.errors import InvalidError

T = TypeVar("T")
K = TypeVar("K")
M = TypeVar("M", bound=BaseModel)

MAX_PAGE = 200
MAX_VALUES = 65_536  # In one body. Each costs far more time and memory than its bytes.
MAX_ITEMS = 16_384
MAX_FIELDS = 64


def _refuse_over(most: int, value: Any) -> Any:
    if isinstance(value, list | dict) and len(value) > most:
        kind = "List" if isinstance(value, list) else "Dictionary"
        facts = {"field_type": kind, "max_length": most, "actual_length": len(value)}
        raise PydanticKnownError("too_long", facts)
    return value


def at_most(count: int) -> Any:
    """Annotates a list or a map. It is measured first, and only its first bad item is reported."""
    field = Field(max_length=count, fail_fast=True)
    field.metadata.append(BeforeValidator(partial(_refuse_over, count)))
    return field


Items = Annotated[list[T], at_most(MAX_ITEMS)]
Map = Annotated[dict[K, T], at_most(MAX_ITEMS)]

# A bound also makes pydantic refuse half of a surrogate pair, which JSON can spell.
Text = Annotated[str, StringConstraints(max_length=128 * 1024)]
Short = Annotated[str, StringConstraints(max_length=1024)]
Filled = Annotated[str, StringConstraints(min_length=1, max_length=1024)]
Label = Annotated[str, StringConstraints(pattern=f"^{NAME}$", max_length=63)]
Argv = Annotated[list[Text], Field(min_length=1), at_most(4096)]
Pairs = Annotated[dict[Short, Text], at_most(4096)]
Key = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)]


class _Bounded(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _few_fields(cls, given: Any) -> Any:
        """Or each unknown field would become an error of its own."""
        return _refuse_over(MAX_FIELDS, given) if isinstance(given, dict) else given


class Model(_Bounded):
    """Fields are camelCase on the wire. One that is unknown is refused, never dropped."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, extra="forbid")


class Strict(_Bounded):
    """As `Model`, but fields have their own names on the wire, and no value is converted."""

    model_config = ConfigDict(extra="forbid", strict=True)


class ValueCounter:
    """Refuses JSON that has too many values, as it arrives and before any of them is built."""

    def __init__(self) -> None:
        self._count = 0
        self._in_string = False
        self._escape = b""  # A backslash that ended the last piece.
        self._wide = False

    def feed(self, piece: bytes | bytearray) -> None:
        # In UTF-16 any character could pass for a quotation mark, so there strings count too.
        self._wide |= b"\0" in piece
        if not self._wide:
            if b"\\" in (piece := self._escape + piece):
                piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            self._escape = b"\\" * piece.endswith(b"\\")
            parts = piece.split(b'"')
            piece = b"".join(parts[self._in_string :: 2])
            self._in_string ^= len(parts) % 2 == 0
        self._count += sum(map(piece.count, (b",", b"[", b"{")))
        if self._count > MAX_VALUES:
            raise HttpError(413, "too_large", f"the JSON has over {MAX_VALUES} values")

    async def feed_in_steps(self, data: bytes | bytearray) -> None:
        for at in range(0, len(data), 2 * STEP):
            await pace(len(piece := data[at : at + 2 * STEP]))
            self.feed(piece)


async def parse(model: type[M], data: bytes | bytearray) -> M:
    """For JSON that is not a whole body of the usual size, and so has not been counted."""
    await ValueCounter().feed_in_steps(data)
    return model.model_validate_json(data)


def wanted_metadata(nested: str | None) -> list[tuple[str, str]]:
    """A query string in a query string, whose parts some clients have encoded once more."""
    try:
        pairs = parse_qsl(nested or "", keep_blank_values=True, max_num_fields=256)
    except ValueError:
        raise InvalidError("a metadata filter may have 256 keys") from None
    return [(unquote(key), unquote(value)) for key, value in pairs]
