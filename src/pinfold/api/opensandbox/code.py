"""execd's /code routes, for OpenSandbox's code interpreter."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator

from fastapi import APIRouter, Response

from pinfold.api.access import Reached
from pinfold.api.opensandbox.events import EventStream, error_event, event
from pinfold.api.parsing import Model
from pinfold.client.notebook.interpreter import check_code, check_language
from pinfold.client.notebook.values import CellText, CodeContext, Display, Execution
from pinfold.client.sandbox import AsyncSandbox, interpreter_of
from pinfold.spec.errors import PinfoldError

router = APIRouter(tags=["code"])

_READINESS_PROBE = "/dev/tcp/127.0.0.1/${JUPYTER_PORT:-44771}"


class ContextRequest(Model):
    language: str | None = None
    cwd: str | None = None


class ContextName(Model):
    id: str | None = None
    language: str | None = None


class CodeRequest(Model):
    code: str
    context: ContextName | None = None


async def before_command(box: AsyncSandbox, command: str) -> None:
    """The client waits for Jupyter's port. No such server runs, so open it once a kernel answers.

    Where none can start, the probe fails, as it should. The /code routes say why.
    """
    if _READINESS_PROBE in command:
        with contextlib.suppress(PinfoldError):
            await interpreter_of(box).choose(None, None)
            await interpreter_of(box).helper("listen")


def _view(context: CodeContext) -> dict[str, str]:
    return {"id": context.id, "language": context.language}


async def _contexts(box: AsyncSandbox, language: str | None) -> list[CodeContext]:
    wanted = check_language(language) if language else None
    return [context for context in await box.contexts() if wanted in (None, context.language)]


@router.post("/code/context")
async def create_context(managed: Reached, body: ContextRequest) -> dict[str, str]:
    return _view(await managed.box.create_context(body.language or "python", cwd=body.cwd))


@router.get("/code/contexts")
async def list_contexts(managed: Reached, language: str | None = None) -> list[dict[str, str]]:
    return [*map(_view, await _contexts(managed.box, language))]


@router.delete("/code/contexts")
async def delete_contexts(managed: Reached, language: str) -> Response:
    for context in await _contexts(managed.box, check_language(language)):
        await managed.box.delete_context(context)
    return Response()


@router.get("/code/contexts/{context_id}")
async def get_context(managed: Reached, context_id: str) -> dict[str, str]:
    return _view((await interpreter_of(managed.box).find(context_id)).value)


@router.delete("/code/contexts/{context_id}")
async def delete_context(managed: Reached, context_id: str) -> Response:
    await managed.box.delete_context(context_id)
    return Response()


@router.delete("/code")
async def interrupt_code(managed: Reached, id: str) -> Response:
    await managed.box.interrupt_context(id)
    return Response()


@router.post("/code")
async def run_code(managed: Reached, body: CodeRequest) -> Response:
    named, code = body.context or ContextName(), check_code(body.code)
    # Before the stream begins, so that an unknown context or language gets its own status.
    context = await interpreter_of(managed.box).choose(named.id or None, named.language or None)
    return EventStream(_events(managed.box, code, context.value.id))


async def _events(box: AsyncSandbox, code: str, context: str) -> AsyncGenerator[bytes, None]:
    yield event("init", text=context)
    async with contextlib.aclosing(box.stream_code(code, context)) as outputs:
        async for output in outputs:
            if isinstance(output, CellText):
                yield event(output.stream, text=output.text)
            elif isinstance(output, Display):
                data = {"text" if k == "text/plain" else k: v for k, v in output.data.items()}
                yield event("result", results=data)
            else:
                yield _ending(output)


def _ending(execution: Execution) -> bytes:
    events = b""
    if execution.count is not None:
        events += event("execution_count", execution_count=execution.count)
    if error := execution.error:
        events += error_event(error.name, error.value, *error.traceback.splitlines())
    return events + event("execution_complete", execution_time=round(execution.duration * 1000))
