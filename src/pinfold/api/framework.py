"""FastAPI, as every dialect sets it up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from pinfold.service.core import Service
from pinfold.spec.errors import PinfoldError


def new_app(
    service: Service | None, word: Callable[[Exception], Response], **options: Any
) -> FastAPI:
    """`word` turns an error into the dialect's answer."""
    app = FastAPI(
        docs_url=None,  # Both pages load scripts from elsewhere.
        redoc_url=None,
        redirect_slashes=False,
        # Its spans would hold paths and queries, and so links' signatures.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        **options,
    )
    app.state.service = service

    async def answer(_: Request, error: Exception) -> Response:
        return word(error)

    for kind in (PinfoldError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, answer)
    return app


def build_routes(app: FastAPI) -> None:
    """FastAPI builds included routes when a request first passes them, which stalls all others."""
    for route in app.routes:
        route.matches({"type": "http", "method": "GET", "path": "/\0", "headers": []})
