"""The code interpreter's routes."""

from __future__ import annotations

import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pinfold.api.e2b import wire
from pinfold.api.e2b.wire import Model
from pinfold.api.flow import allow_body
from pinfold.api.parsing import Map
from pinfold.api.streaming import Streamed
from pinfold.client.notebook.context import Event
from pinfold.client.notebook.values import TABLE, CellText, CodeContext, Display
from pinfold.service.files.filesystem import Filesystem
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.processes.cells import CHART, VALUE, Cells
from pinfold.spec.errors import PinfoldError

_MAX_BODY = 32 << 20
_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/javascript": "javascript",
    "application/json": "json",
    VALUE: "json",
    CHART: "chart",
}


class Execute(Model):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: Map[str, str] | None = None


class NewContext(Model):
    language: str | None = None
    cwd: str | None = None


async def _execute(request: Request) -> Response:
    allow_body(request.scope, _MAX_BODY, json=True)
    body, managed = Execute.model_validate_json(await request.body()), wire.managed_of(request)
    cells = managed.part(Cells)
    cell = await cells.begin(
        body.code, body.context_id, body.language, body.env_vars or {}, wire.variables(managed)
    )
    # No heartbeat: the Python SDK's timeout is the longest silence that it puts up with.
    return Streamed(_lines(cell, managed), media_type="application/x-ndjson")


def _line(kind: str, **fields: Any) -> bytes:
    # In ASCII, as the SDK also splits lines at Unicode's other line breaks.
    return json.dumps({"type": kind, **fields}).encode() + b"\n"


async def _lines(
    cell: AsyncGenerator[Event, None], managed: ManagedSandbox
) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(cell):
            async for event in cell:
                if isinstance(event, CellText):
                    yield _line(event.stream, text=event.text, timestamp=time.time_ns())
                elif isinstance(event, Display):
                    yield _line("result", **_result(event))
                else:
                    if event.count is not None:
                        yield _line("number_of_executions", execution_count=event.count)
                    if e := event.error:
                        yield _line("error", name=e.name, value=e.value, traceback=e.traceback)
    except PinfoldError as error:
        _, code, message = wire.inside(error, managed)
        if code == "GONE":
            raise  # When the connection breaks, the SDKs ask whether the sandbox is running.
        yield _line("error", name="SandboxError", value=message, traceback="")
    yield _line("end_of_execution")


def _result(display: Display) -> dict[str, Any]:
    result = {_FORMATS[kind]: value for kind, value in display.data.items() if kind in _FORMATS}
    extra = {kind: value for kind, value in display.data.items() if kind not in _FORMATS}
    text = result.get("text", "")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":  # A string comes unquoted.
        result["text"] = text[1:-1]
    if (rows := display.table) and len(rows) == extra[TABLE].get("total_rows"):
        del extra[TABLE]
        result["data"] = {name: [row.get(name) for row in rows] for name in rows[0]}
    return {**result, "extra": extra, "is_main_result": display.main}


def _view(request: Request, context: CodeContext) -> dict[str, str]:
    cwd = Filesystem(wire.managed_of(request).box).absolute(context.cwd or ".")
    return {"id": context.id, "language": context.language, "cwd": cwd}


async def _create(request: Request) -> Response:
    body, managed = NewContext.model_validate_json(await request.body()), wire.managed_of(request)
    box, env = managed.box, wire.variables(managed)
    cwd = Filesystem(box).absolute(body.cwd) if body.cwd else None
    context = await box.create_context(body.language or "python", cwd=cwd, env=env)
    return wire.reply(_view(request, context))


async def _list(request: Request) -> Response:
    return wire.reply([_view(request, c) for c in await wire.managed_of(request).box.contexts()])


async def _restart(request: Request) -> Response:
    await wire.managed_of(request).box.restart_context(request.path_params["id"])
    return wire.reply({})


async def _delete(request: Request) -> Response:
    await wire.managed_of(request).box.delete_context(request.path_params["id"])
    return wire.reply({})


routes = [
    Route("/execute", _execute, methods=["POST"]),
    Route("/contexts", _create, methods=["POST"]),
    Route("/contexts", _list, methods=["GET"]),
    Route("/contexts/{id}/restart", _restart, methods=["POST"]),
    Route("/contexts/{id}", _delete, methods=["DELETE"]),
]
