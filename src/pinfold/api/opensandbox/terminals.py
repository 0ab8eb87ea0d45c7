"""execd's routes for terminals. A binary message's first byte is its channel, and text is JSON."""

from __future__ import annotations

import json
import signal
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response, WebSocket, WebSocketDisconnect

from pinfold.api.access import Reached
from pinfold.api.errors import HttpError
from pinfold.api.opensandbox.environment import environment, folder
from pinfold.api.parsing import Strict, ValueCounter
from pinfold.client.processes import AsyncProcess
from pinfold.service.processes.terminals import Terminals, TerminalSession, Viewer
from pinfold.service.tasks import race
from pinfold.spec.checks import check_text
from pinfold.spec.errors import InvalidError, PinfoldError

router = APIRouter()

_STDIN, _STDOUT, _STDERR, _REPLAY = (bytes([channel]) for channel in range(4))
_TAKEN_OVER = 4001
_REPLAY_PIECE = 256 * 1024  # Many clients refuse a message of 1 MiB.


class CreatePtyRequest(Strict):
    cwd: str | None = None
    command: str | None = None


@router.post("/pty", status_code=201)
async def create_terminal(managed: Reached, body: CreatePtyRequest | None = None) -> dict[str, str]:
    body, env = body or CreatePtyRequest(), await environment(managed.box)
    command = check_text("command", body.command) if body.command else None
    cwd = await folder(managed.box, body.cwd, env)
    return {"session_id": managed.view(Terminals).create(command, cwd=cwd, env=env).id}


@router.get("/pty/{session_id}")
async def terminal_status(managed: Reached, session_id: str) -> dict[str, Any]:
    terminal = await managed.view(Terminals).find(session_id)
    entry = terminal.entry
    running = entry is not None and terminal.outcome is None
    return {
        "session_id": terminal.id,
        "running": running,
        "output_offset": entry.log.end if entry else 0,
    }


@router.delete("/pty/{session_id}")
async def delete_terminal(managed: Reached, session_id: str) -> Response:
    await managed.view(Terminals).delete(session_id)
    return Response()


@router.websocket("/pty/{session_id}/ws")
async def view_terminal(
    socket: WebSocket,
    managed: Reached,
    session_id: str,
    since: Annotated[int, Query(ge=0)] = 0,
    takeover: bool = False,
    pty: bool = True,
) -> None:
    terminal = await managed.view(Terminals).find(session_id)
    viewer = await terminal.view(since, take_over=takeover, pipes=not pty)

    async def listen() -> None:
        while (message := await socket.receive())["type"] == "websocket.receive":
            managed.touch()
            assert terminal.entry
            try:
                await _obey(
                    socket, terminal.entry.process, message.get("bytes"), message.get("text")
                )
            except PinfoldError as error:
                if error.code != "process_ended":
                    await socket.send_json(_problem(error))

    try:
        with suppress(WebSocketDisconnect):
            await socket.accept()
            await race(_show(socket, terminal, viewer), listen())
    finally:
        terminal.leave(viewer)


def _problem(error: PinfoldError) -> dict[str, str]:
    return {"type": "error", "code": error.code.upper(), "error": str(error)}


async def _show(socket: WebSocket, terminal: TerminalSession, viewer: Viewer) -> None:
    for at in range(0, len(viewer.replay), _REPLAY_PIECE):
        head = _REPLAY + (viewer.offset + at).to_bytes(8)
        await socket.send_bytes(head + viewer.replay[at : at + _REPLAY_PIECE])
    mode = "pty" if terminal.entry and terminal.entry.process.info.terminal else "pipe"
    await socket.send_json({"type": "connected", "session_id": terminal.id, "mode": mode})
    async for stream, data in viewer:
        await socket.send_bytes((_STDOUT if stream == "stdout" else _STDERR) + data)
    if viewer.replaced or terminal.outcome is None:
        await socket.close(_TAKEN_OVER, "TAKEN_OVER")
    elif isinstance(terminal.outcome, PinfoldError):
        await socket.send_json(_problem(terminal.outcome))
        await socket.close(1011)
    else:
        await socket.send_json({"type": "exit", "exit_code": terminal.outcome.exit_code})
        await socket.close()


async def _obey(
    socket: WebSocket, process: AsyncProcess, data: bytes | None, text: str | None
) -> None:
    if data and data.startswith(_STDIN):
        return await process.write(data[1:])
    try:
        await ValueCounter().feed_in_steps((text or "").encode())
        asked = json.loads(text or "")
    except (ValueError, RecursionError, HttpError):
        asked = None
    match asked:
        case {"type": "stdin", "data": str(typed)}:
            await process.write(typed)
        case {"type": "resize", "cols": int(cols), "rows": int(rows)}:
            await process.resize(cols, rows)
        case {"type": "signal", "signal": "SIGINT"} if process.info.terminal:
            await process.write(b"\x03")  # It is meant for the job in front, and not the shell.
        case {"type": "signal", "signal": str(name)} if name in signal.Signals.__members__:
            await process.signal(signal.Signals[name])
        case {"type": "ping"}:
            await socket.send_json({"type": "pong"})
        case _:
            raise InvalidError("expected stdin, resize, signal or ping", "invalid_frame")
    return None
