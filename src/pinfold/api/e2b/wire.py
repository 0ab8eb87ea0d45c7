"""What E2B's three services share: models, errors and the sandbox that a request has reached."""

from __future__ import annotations

import json
from datetime import UTC, datetime
from typing import Any

from starlette.requests import HTTPConnection
from starlette.responses import Response

from pinfold.api import errors
from pinfold.api.errors import HttpError
from pinfold.api.streaming import INERT
from pinfold.service.managed.sandbox import ManagedSandbox

DAEMON_PORT, INTERPRETER_PORT = 49983, 49999
# The SDKs turn their features on by this. It is the last that they test for.
DAEMON_VERSION = "0.6.4"
MANAGED = "pinfold.e2b.sandbox"

# The SDKs know a sandbox that is not running by the words "was not found".
GONE = "the sandbox was not found"
PAUSED = "a running sandbox was not found: this one is paused, and connect() resumes it"


def managed_of(connection: HTTPConnection) -> ManagedSandbox:
    managed: ManagedSandbox = connection.scope[MANAGED]
    return managed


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
