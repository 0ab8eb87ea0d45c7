"""What E2B's three services share: errors, and the sandbox and the user that a call is for."""

from __future__ import annotations

import base64
import json
from datetime import UTC, datetime
from typing import Any

from pydantic import model_validator
from starlette.requests import HTTPConnection
from starlette.responses import Response

from pinfold.api import errors, parsing
from pinfold.api.errors import HttpError
from pinfold.api.streaming import INERT
from pinfold.service.files.filesystem import Filesystem
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.spec.errors import InvalidError

DAEMON_PORT, INTERPRETER_PORT = 49983, 49999
# The SDKs turn their features on by this. It is the last that they test for.
DAEMON_VERSION = "0.6.4"
TEMPLATE, HOST_MASK = "e2b.template", "e2b.host"  # Among a request's extensions.
MANAGED = "pinfold.e2b.sandbox"
_USUAL_USER = "user"  # Every E2B template has one, and programs name it.

# The SDKs know a sandbox that is not running by the words "was not found".
GONE = "the sandbox was not found"
PAUSED = "a running sandbox was not found: this one is paused, and connect() resumes it"


class Model(parsing.Model):
    @model_validator(mode="before")
    @classmethod
    def _without_unknown_nulls(cls, given: Any) -> Any:
        """A newer SDK sends a new field as null when it is not used, which asks for nothing."""
        if (
            not isinstance(given, dict)
            or len(given) > parsing.MAX_FIELDS
            or None not in given.values()
        ):
            return given
        known = {word for name, field in cls.model_fields.items() for word in (name, field.alias)}
        return {name: value for name, value in given.items() if value is not None or name in known}


def variables(managed: ManagedSandbox) -> dict[str, str]:
    """What E2B tells each process. A fork or a pool's sandbox was started without knowing it."""
    template = managed.record.request.extensions.get(TEMPLATE, "")
    return {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": managed.id, "E2B_TEMPLATE_ID": template}


def managed_of(connection: HTTPConnection) -> ManagedSandbox:
    managed: ManagedSandbox = connection.scope[MANAGED]
    return managed


def _named_user(request: HTTPConnection) -> str | None:
    if name := request.query_params.get("username"):
        return name
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return None
    try:
        return base64.b64decode(value, validate=True).decode().partition(":")[0] or None
    except ValueError:
        raise InvalidError("the user's name in Authorization is not base64 of UTF-8") from None


async def user_of(request: HTTPConnection) -> str | None:
    """Whom a call acts as. None is the sandbox's own."""
    name = _named_user(request)
    if name == _USUAL_USER and not await Filesystem(managed_of(request).box).knows("passwd", name):
        return None
    return name


async def tree_of(request: HTTPConnection) -> Filesystem:
    return Filesystem(managed_of(request).box, await user_of(request))


def lacking(what: str, instead: str, status: int = 400) -> HttpError:
    return HttpError(status, "unsupported", f"Pinfold does not support {what}. {instead}")


def moment(seconds: float) -> str:
    last = 253402300799  # A file's time can be anything, and the format ends with the year 9999.
    when = datetime.fromtimestamp(min(max(seconds, 0), last), UTC)
    return when.isoformat(timespec="microseconds").replace("+00:00", "Z")


def encode(value: Any) -> bytes:
    """A byte of a file's name that is not UTF-8 becomes a question mark."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "replace")


def reply(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, INERT | (headers or {}), "application/json")


def failure(status: int, message: str) -> Response:
    later = {"Retry-After": "5"} if status in (429, 503) else None
    return reply({"code": status, "message": message}, status, later)


def inside(error: BaseException, managed: ManagedSandbox | None) -> tuple[int, str, str]:
    """The status, code and message for a call into a sandbox."""
    status, code, message = errors.describe(error)
    ended = managed is not None and (managed.ending or not managed.handle.alive)
    if ended or code in ("SANDBOX_NOT_FOUND", "SANDBOX_ENDED"):
        return 502, "GONE", GONE
    if code == "SANDBOX_PAUSED":
        return 502, "GONE", PAUSED
    return status, code, message
