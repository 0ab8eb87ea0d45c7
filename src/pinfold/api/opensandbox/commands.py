"""execd's routes for commands and shell sessions."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from pinfold.api.access import Reached
from pinfold.api.auth import service_of
from pinfold.api.opensandbox import code
from pinfold.api.opensandbox.environment import environment, folder
from pinfold.api.opensandbox.events import EventStream, ExactText, LineText, error_event, event
from pinfold.api.opensandbox.views import rfc3339, text_of
from pinfold.api.parsing import Items, Key, Map, Strict
from pinfold.api.streaming import INERT, Last
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.processes.commands import MAX_TEXT, Commands, interrupt
from pinfold.service.processes.shells import Shells
from pinfold.service.processes.table import TrackedProcess
from pinfold.spec.errors import InvalidError, PinfoldError, StateError
from pinfold.spec.values import Result

router = APIRouter()

# Harbor joins events with nothing between, so by lines its model would see `seq 3` as 123.
_HARBORS_SESSION = re.compile(r"__(env\Z|verifier__|[0-9a-f]{8}\Z)")
OUTPUT_EXTENSION = "pinfold.output"

Milliseconds = Annotated[int | None, Field(ge=0, le=2**48)]
Id = Annotated[int | None, Field(ge=0, lt=2**32)]


class RunCommandRequest(Strict):
    command: str | None = None
    argv: Items[str] | None = None
    cwd: str | None = None
    background: bool | None = False
    timeout: Milliseconds = None
    uid: Id = None
    gid: Id = None
    envs: Map[str, str] | None = None


class CreateSessionRequest(Strict):
    cwd: str | None = None


class RunInSessionRequest(Strict):
    command: str
    cwd: str | None = None
    timeout: Milliseconds = None


def _reason(result: Result) -> str:
    if result.cause == "exited":
        return f"exit status {result.exit_code}"
    if result.cause == "signalled":
        return f"ended by signal {result.signal}"
    return f"killed: {result.cause.replace('_', ' ')}"


def _dialect(request: Request, managed: ManagedSandbox) -> type[ExactText]:
    is_harbors = _HARBORS_SESSION.search(managed.record.metadata.get("session_id", ""))
    usual = "exact" if is_harbors or service_of(request).settings.exact_output else "lines"
    chosen = managed.record.request.extensions.get(OUTPUT_EXTENSION, usual)
    return ExactText if chosen == "exact" else LineText


async def _events(command: TrackedProcess, dialect: type[ExactText]) -> AsyncGenerator[bytes, None]:
    yield event("init", text=command.id)
    texts = {stream: dialect(stream) for stream in ("stdout", "stderr")}
    async with aclosing(command.output()) as output:
        async for stream, data in output:
            for piece in texts[stream].events(data) if data else ():
                yield piece
    for text in texts.values():
        for piece in text.events(b""):
            yield piece
    assert command.result is not None
    if command.result.ok:
        ending = event("execution_complete", execution_time=int(command.result.duration * 1000))
    else:
        status = str(command.result.exit_code)
        ending = error_event("CommandExecError", status, _reason(command.result))
    yield Last(ending)


def _foreground(command: TrackedProcess, dialect: type[ExactText], key: str | None) -> EventStream:
    async def abandon() -> None:
        try:
            if key is None and command.result is None:  # With a key, a retry can collect it.
                with suppress(PinfoldError):
                    await command.process.kill()
        finally:
            command.process.detach()
            command.settled.set()

    return EventStream(_events(command, dialect), abandon)


@router.post("/command", response_class=EventStream, status_code=200)
async def run_command(
    request: Request, managed: Reached, body: RunCommandRequest, key: Key = None
) -> Response:
    if bool(body.command) == bool(body.argv) or (body.argv and not body.argv[0]):
        raise InvalidError("give either command, or argv with a program's name first")
    if body.gid is not None and body.uid is None:
        raise InvalidError("gid needs uid")
    await code.before_command(managed.box, body.command or "")
    env = await environment(managed.box, body.envs)
    command = await managed.view(Commands).start(
        body.command or body.argv or "",
        cwd=await folder(managed.box, body.cwd, env),
        env=env,
        timeout=body.timeout / 1000 if body.timeout else None,
        user=":".join(str(id) for id in (body.uid, body.gid) if id is not None) or None,
        key=key,
        background=bool(body.background),
    )
    if not body.background:
        return _foreground(command, _dialect(request, managed), key)
    started = event("init", text=command.id) + event("execution_complete", execution_time=0)
    return Response(started, headers={"Content-Type": "text/event-stream"})


@router.delete("/command")
async def interrupt_command(managed: Reached, id: str) -> Response:
    """`id` is a command's, or a session's for the command that is running in it."""
    try:
        command: TrackedProcess | None = await managed.view(Commands).find(id)
    except StateError as error:
        if error.code != "command_not_found":
            raise
        try:
            command = (await managed.view(Shells).find(id)).latest
        except StateError:
            raise InvalidError(str(error), "unknown_command") from None
    if command and command.result is None:
        await interrupt(command, managed.handle.channel())
    return Response()


@router.get("/command/status/{id}")
async def command_status(managed: Reached, id: str) -> dict[str, Any]:
    command = await managed.view(Commands).find(id)
    result = command.result
    return {
        "id": command.id,
        "content": text_of(" ".join(command.launch.argv)[:MAX_TEXT]),
        "running": result is None,
        "exit_code": result and result.exit_code,
        "error": _reason(result) if result and not result.ok else "",
        "started_at": rfc3339(command.process.info.started),
        "finished_at": command.finished and rfc3339(command.finished),
    }


def _whole_characters(data: bytes) -> bytes:
    """Without a last character whose remaining bytes are still to come."""
    for back, byte in enumerate(reversed(data[-3:]), 1):
        if byte >= 0xC0:
            return data[:-back] if back < 2 + (byte >= 0xE0) + (byte >= 0xF0) else data
        if byte < 0x80:
            break
    return data


@router.get("/command/{id}/logs")
async def command_logs(
    managed: Reached, id: str, cursor: Annotated[int, Query(ge=0)] = 0
) -> Response:
    command = await managed.view(Commands).find(id)
    start = min(max(cursor, command.log.start), command.log.end)
    data = command.log.since(start)
    data = data if command.result else _whole_characters(data)
    headers = {**INERT, "EXECD-COMMANDS-TAIL-CURSOR": str(start + len(data))}
    return Response(data, headers=headers, media_type="text/plain")


@router.post("/session")
async def create_session(
    managed: Reached, body: CreateSessionRequest | None = None
) -> dict[str, str]:
    cwd = await folder(managed.box, body.cwd if body else None, await environment(managed.box))
    return {"session_id": (await managed.view(Shells).create(cwd)).id}


@router.post("/session/{session_id}/run", response_class=EventStream, status_code=200)
async def run_in_session(
    request: Request, managed: Reached, session_id: str, body: RunInSessionRequest, key: Key = None
) -> Response:
    try:
        session = await managed.view(Shells).find(session_id)
    except StateError as error:  # This route has no 404.
        if error.code != "session_not_found":
            raise
        raise InvalidError(str(error), "unknown_session") from None
    command = await session.run(
        body.command,
        cwd=body.cwd,
        env=await environment(managed.box),
        timeout=body.timeout / 1000 if body.timeout else None,
        key=key,
    )
    return _foreground(command, _dialect(request, managed), key)


@router.delete("/session/{session_id}")
async def delete_session(managed: Reached, session_id: str) -> Response:
    await managed.view(Shells).delete(session_id)
    return Response()
