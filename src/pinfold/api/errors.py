"""Errors as HTTP: a status, a body of `code` and `message`, and a header with the class."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from pinfold.spec.errors import CLASS_HEADER, HostError, PinfoldError, StateError, printable

log = logging.getLogger("pinfold.api")

_RETRY_SECONDS = "5"
_BY_CODE = {
    "unauthorized": 401,
    "forbidden": 403,
    "permission_denied": 403,
    "no_such_process": 404,
    "credential_proxy_disabled": 412,
    "too_large": 413,
    "too_many_requests": 429,
    "port_not_listening": 502,
    "port_unreachable": 502,
    "server_full": 429,
    "quota_exceeded": 429,
    "pool_exhausted": 429,
    "internal": 500,
    "launch_failed": 503,
    "store_unavailable": 503,
    "node_unreachable": 503,
    "snapshot_unavailable": 503,
    "state_unusable": 503,
    "disk_full": 507,
}


class HttpError(HTTPException):
    """An HTTPException, since FastAPI replaces any other that is raised while it reads a body."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, message)
        self.code = code


def describe(error: BaseException) -> tuple[int, str, str]:
    """The status, code and message. What is unforeseen is logged, and not shown."""
    if isinstance(error, HttpError):
        return error.status_code, error.code.upper(), error.detail
    if isinstance(error, HTTPException):
        return error.status_code, HTTPStatus(error.status_code).name, str(error.detail)
    if isinstance(error, RequestValidationError | ValidationError):
        return 400, "INVALID_REQUEST", _problems(error.errors())
    if isinstance(error, ClientDisconnect):
        return 400, "INVALID_REQUEST", "the request was cut off"
    if isinstance(error, PinfoldError):
        return _status(error), error.code.upper(), str(error)
    log.error("a request failed", exc_info=error)
    return 500, "INTERNAL_ERROR", "the server failed; its log has the cause"


def _status(error: PinfoldError) -> int:
    if error.code in _BY_CODE:
        return _BY_CODE[error.code]
    # A missing image is a fault of the request: its URL names something that does exist.
    if error.code.endswith("not_found") and not error.code.startswith(("image", "volume")):
        return 404
    if isinstance(error, HostError):
        return 400  # It asks for what this machine lacks, and asking again will not help.
    return 409 if isinstance(error, StateError) else 400


def _problems(errors: Sequence[Any]) -> str:
    """Never the values that were sent, which may be secrets."""
    lines = []
    for error in errors[:10]:
        where = ".".join(str(part) for part in error["loc"] if part != "body")
        text = error["msg"].removeprefix("Value error, ")
        if error["type"] == "json_invalid":
            where, text = "", "the body is not valid JSON"
        lines.append(f"{where}: {text}" if where else text)
    return printable("; ".join(lines))


def class_header(error: BaseException) -> dict[str, str]:
    """In a header, since OpenSandbox's specification allows no more fields in the body."""
    return {CLASS_HEADER: type(error).__name__} if isinstance(error, PinfoldError) else {}


def response(error: BaseException) -> JSONResponse:
    status, code, message = describe(error)
    headers = dict(getattr(error, "headers", None) or {}) | class_header(error)
    if status in (429, 503):
        headers["Retry-After"] = _RETRY_SECONDS
    message = message.encode("utf-8", "backslashreplace").decode()
    return JSONResponse({"code": code, "message": message}, status, headers)
