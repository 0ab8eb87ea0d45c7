"""The daemon's process service: commands and terminals."""

from __future__ import annotations

import base64
import signal
from contextlib import aclosing
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from starlette.requests import Request

from pinfold.api.e2b import rpc
from pinfold.api.e2b.wire import Model, managed_of, user_of, variables
from pinfold.api.parsing import Items, Map, Short
from pinfold.client.processes import AsyncProcess
from pinfold.service.files.filesystem import Filesystem
from pinfold.service.processes.jobs import Jobs
from pinfold.service.processes.table import Launch
from pinfold.spec.errors import InvalidError
from pinfold.spec.values import Result


def _decode(text: object) -> bytes:
    """Protobuf's JSON allows either alphabet, with or without padding."""
    if not isinstance(text, str):
        raise ValueError("must be base64")
    text = text.rstrip("=")
    return base64.b64decode(text + "=" * (-len(text) % 4), "-_", validate=True)


Data = Annotated[bytes, BeforeValidator(_decode)]


class NoFields(Model):
    pass


class ProcessConfig(Model):
    cmd: str = Field(min_length=1)
    args: Items[str] = Field(default_factory=list)
    envs: Map[str, str] = Field(default_factory=dict)
    cwd: str | None = None


class PtySize(Model):
    cols: int
    rows: int


class PtyOptions(Model):
    size: PtySize


class StartRequest(Model):
    process: ProcessConfig
    pty: PtyOptions | None = None
    tag: Short | None = None
    stdin: bool = True


class Selector(Model):
    pid: int | None = None
    tag: Short | None = None


class Selected(Model):
    process: Selector

    @property
    def name(self) -> int | str:
        given = [name for name in (self.process.pid, self.process.tag) if name is not None]
        if len(given) != 1:
            raise InvalidError("name a process by its pid or by its tag")
        return given[0]


class ProcessInput(Model):
    stdin: Data | None = None
    pty: Data | None = None


class Typed(Model):
    input: ProcessInput


class SendInput(Selected, Typed):
    pass


class StreamInput(Model):
    start: Selected | None = None
    data: Typed | None = None
    keepalive: NoFields | None = None


class Update(Selected):
    pty: PtyOptions


class SendSignal(Selected):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL", 15, 9]


def _jobs(request: Request) -> Jobs:
    return managed_of(request).view(Jobs)


async def _start(request: Request, body: StartRequest) -> rpc.Messages:
    config = body.process
    tree = Filesystem(managed_of(request).box)
    cwd = await tree.working_folder(config.cwd) if config.cwd else None
    process = await _jobs(request).start(
        Launch((config.cmd, *config.args), config.envs, cwd, body.tag),
        usual=variables(managed_of(request)),
        user=await user_of(request),
        timeout=rpc.deadline(request),
        stdin=body.stdin,
        terminal=(body.pty.size.cols, body.pty.size.rows) if body.pty else None,
    )
    async with aclosing(_events(process)) as events:
        async for event in events:
            yield event


async def _connect(request: Request, body: Selected) -> rpc.Messages:
    async with aclosing(_events(await _jobs(request).follow(body.name, ended_ok=True))) as events:
        async for event in events:
            yield event


async def _events(process: AsyncProcess) -> rpc.Messages:
    try:
        yield {"event": {"start": {"pid": process.pid}}}
        async for piece in process:
            stream = "pty" if process.info.terminal else piece.stream
            yield {"event": {"data": {stream: base64.b64encode(piece.data).decode()}}}
        result = await process.wait()
    finally:
        process.detach()
    if result.cause == "timeout":  # The client's own clock is racing this, and should agree.
        raise rpc.OverdueError
    yield {"event": {"end": _ending(result)}}


def _ending(result: Result) -> dict[str, Any]:
    code, status = result.exit_code, f"exit status {result.exit_code}"
    if result.signal:
        code, status = -1, f"signal: {(signal.strsignal(result.signal) or 'unknown').lower()}"
    if result.cause not in ("exited", "signalled"):
        status += f" ({result.cause.replace('_', ' ')})"
    ending = {"exitCode": code, "exited": not result.signal, "status": status}
    return ending if result.ok else {**ending, "error": status}


async def _list(request: Request, _: NoFields) -> rpc.Message:
    processes = []
    for info, (argv, env, cwd, tag) in await _jobs(request).running():
        config = {"cmd": argv[0], "args": argv[1:], "envs": env} | ({"cwd": cwd} if cwd else {})
        processes.append({"pid": info.pid, "config": config} | ({"tag": tag} if tag else {}))
    return {"processes": processes}


async def _write(process: AsyncProcess, given: ProcessInput) -> None:
    terminal = process.info.terminal
    data, other = (given.pty, given.stdin) if terminal else (given.stdin, given.pty)
    if data is None or other is not None:
        raise InvalidError(f"this process takes {'pty' if terminal else 'stdin'} input alone")
    await process.write(data)


async def _send_input(request: Request, body: SendInput) -> rpc.Message:
    await _write(await _jobs(request).handle(body.name), body.input)
    return {}


async def _stream_input(request: Request) -> rpc.Message:
    process = None
    async for message in rpc.received(request, StreamInput):
        if message.start:
            process = await _jobs(request).handle(message.start.name)
        if message.data:
            if process is None:
                raise InvalidError("the stream must name its process before it sends input")
            await _write(process, message.data.input)
    return {}


async def _close_stdin(request: Request, body: Selected) -> rpc.Message:
    await (await _jobs(request).handle(body.name)).close_stdin()
    return {}


async def _update(request: Request, body: Update) -> rpc.Message:
    await (await _jobs(request).handle(body.name)).resize(body.pty.size.cols, body.pty.size.rows)
    return {}


async def _send_signal(request: Request, body: SendSignal) -> rpc.Message:
    number = signal.SIGTERM if body.signal in ("SIGNAL_SIGTERM", 15) else signal.SIGKILL
    await _jobs(request).signal(body.name, number)
    return {}


_KEEPALIVE: rpc.Message = {"event": {"keepalive": {}}}
routes = [
    rpc.outward("/process.Process/Start", StartRequest, _start, _KEEPALIVE),
    rpc.outward("/process.Process/Connect", Selected, _connect, _KEEPALIVE),
    rpc.plain("/process.Process/List", NoFields, _list),
    rpc.plain("/process.Process/SendInput", SendInput, _send_input),
    rpc.inward("/process.Process/StreamInput", _stream_input),
    rpc.plain("/process.Process/CloseStdin", Selected, _close_stdin),
    rpc.plain("/process.Process/Update", Update, _update),
    rpc.plain("/process.Process/SendSignal", SendSignal, _send_signal),
]
