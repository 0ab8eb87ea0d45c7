"""What the gateway says to the sandbox when it will not, or cannot, pass something on."""

from __future__ import annotations

import json
from http import HTTPStatus

from pinfold.spec.errors import PinfoldError


class GatewayError(PinfoldError):
    """Its message goes to the sandbox, so it never quotes a header or another exception."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message, code)
        self.status = status

    def body(self) -> bytes:
        error = {"error": {"code": self.code, "message": str(self)}}
        return json.dumps(error, separators=(",", ":")).encode() + b"\n"

    def response(self, *, with_body: bool = True) -> bytes:
        body = self.body().decode()
        return (
            f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}\r\n"
            "Content-Type: application/json; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n{body if with_body else ''}"
        ).encode()


def malformed(why: str) -> GatewayError:
    return GatewayError(400, "network_request_invalid", f"The request was refused: {why}.")


def oversized(what: str, limit: int, status: int = 431) -> GatewayError:
    return GatewayError(status, "network_request_too_large", f"{what} is over {limit} bytes.")


def unreachable(why: str, code: str = "network_target_unreachable") -> GatewayError:
    return GatewayError(502, code, f"The target could not be reached: {why}.")
