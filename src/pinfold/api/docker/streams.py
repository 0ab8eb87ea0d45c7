"""Logs, attaching, and execs."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import cast

from pinfold.api.docker import config as configs
from pinfold.api.docker import lifecycle, records, schema, times
from pinfold.api.docker.attachments import LOOK_AGAIN, Reader, ask, feed, framed, stream_kind
from pinfold.api.docker.commands import Command
from pinfold.api.docker.engine import Call, Container, Engine, route
from pinfold.api.docker.http import ApiError, bad
from pinfold.api.docker.schema import WORDS, Json
from pinfold.backends.base import ENTRYPOINT
from pinfold.backends.local.channel import LocalChannel
from pinfold.backends.named import locations, log
from pinfold.protocol import frames, ops
from pinfold.spec.checks import check_env
from pinfold.spec.errors import PinfoldError, StateError, printable

MAX_IDLE_EXECS = 1000  # Older ones that have ended, or never started, are forgotten.
MAX_EXEC = 256 << 10
MAX_DETACHED_EXECS = 1000
_STREAMS = {"stdout": frames.STDOUT, "stderr": frames.STDERR}
_EXEC = {
    **dict.fromkeys(("AttachStdin", "AttachStdout", "AttachStderr", "Tty", "Detach"), bool),
    **dict.fromkeys(("User", "WorkingDir", "DetachKeys", "Container"), str),
    "Env": [str],
    "Cmd": WORDS,
    "ConsoleSize": [int],
}
_CANNOT_RUN = 126


def _wanted(call: Call) -> set[int]:
    return {number for name, number in _STREAMS.items() if call.flag(name)}


def _lines(
    pieces: Iterable[log.Piece], streams: set[int]
) -> Iterator[tuple[log.Piece, list[tuple[bytes, bool]]]]:
    """Each piece, cut after each line, with whether each part begins one."""
    begins = dict.fromkeys(_STREAMS, True)
    for piece in pieces:
        if _STREAMS[piece.stream] in streams:
            parts = re.findall(rb"[^\n]*\n|[^\n]+", piece.data)
            yield piece, [(part, n > 0 or begins[piece.stream]) for n, part in enumerate(parts)]
            begins[piece.stream] = piece.data.endswith(b"\n")


def _replay(call: Call, container: Container, going_on: Callable[[], bool], tail: int = -1) -> None:
    folder, streams = locations.folder(call.engine.state, container.sandbox), _wanted(call)
    since, until = (times.moment(call.text(name)) for name in ("since", "until"))
    skip, terminal = 0, container.config["Tty"]
    if tail >= 0:
        skip = sum(new for _, parts in _lines(log.read(folder), streams) for _, new in parts) - tail
    call.begin(stream_kind(terminal))
    pieces = log.read(folder, lambda: going_on() and not 0 < until < time.time())
    for piece, parts in _lines(pieces, streams):
        stamp, wanted = f"{times.stamp(piece.time)} ".encode() * call.flag("timestamps"), []
        for part, begins in parts:
            if (skip := skip - begins) < 0 and since <= piece.time <= (until or piece.time):
                wanted.append(framed(_STREAMS[piece.stream], stamp * begins + part, terminal))
        call.write(b"".join(wanted))


@route("GET /containers/{}/logs", "follow stdout stderr since until timestamps tail details")
def logs(call: Call, ref: str) -> None:
    live = call.engine.live((container := call.engine.find(ref)).sandbox)
    if not _wanted(call):
        raise bad("Bad parameters: you must choose at least one stream")
    if container.host["LogConfig"]["Type"] == "none":
        raise ApiError(501, "not_supported", "configured logging driver does not support reading")
    tail, follows = (
        -1 if call.text("tail") == "all" else call.number("tail", -1),
        call.flag("follow"),
    )
    _replay(call, container, lambda: follows and live.is_running and not call.is_gone, tail)


def _escape(keys: str) -> bytes:
    found = b""
    for key in (keys or "ctrl-p,ctrl-q").split(","):
        if not re.fullmatch(r"[ -~]|ctrl-[a-z@\[\\\]^_]", key):
            raise bad(f"Invalid detach keys ({printable(keys, 40)}) provided")
        found += bytes([ord(key[-1]) & (0x1F if key[1:] else 0x7F)])
    return found


@route("POST /containers/{}/attach", "stream logs stdin stdout stderr detachKeys")
def attach(call: Call, ref: str) -> None:
    engine, escape = call.engine, _escape(call.text("detachKeys"))
    live = engine.live((container := engine.find(ref)).sandbox)
    terminal, reader = container.config["Tty"], Reader(_wanted(call), container.config["Tty"])

    def entrypoint() -> tuple[LocalChannel, bytes]:
        with live.changed:
            while not live.changed.wait_for(lambda: live.is_running, LOOK_AGAIN):
                if reader not in live.readers:
                    raise StateError("it never started")
        with engine.using(container.sandbox) as resident, resident.lock:
            return resident.channel(), ENTRYPOINT.to_bytes(8)

    with live.changed:
        live.readers += [reader] * call.flag("stream")
    try:
        engine.announce(container, "attach")
        call.hijack(stream_kind(terminal))
        if call.flag("logs"):
            _replay(call, container, lambda: False)
        if call.flag("stream"):
            if call.flag("stdin") and container.config["OpenStdin"]:
                closes = container.config["StdinOnce"] and not terminal
                feed(call, entrypoint, closes, escape * terminal, lambda: reader.hurry(ended=True))
            reader.deliver(call, lambda: live.is_removed)
    finally:
        reader.hurry(ended=True)
        with live.changed:
            live.readers = [each for each in live.readers if each is not reader]


def _size(rows: int, cols: int) -> ops.TerminalSize:
    if not (0 <= rows < 65536 and 0 <= cols < 65536):
        raise bad("a terminal has from 0 to 65535 rows and columns")
    return {"rows": rows or 24, "cols": cols or 80}


def _resize(call: Call, channel: LocalChannel, process: bytes) -> None:
    ask(channel, ops.RESIZE({"process": process, **_size(call.number("h"), call.number("w"))}))
    call.answer(200)


@route("POST /containers/{}/resize", "h w")
def resize(call: Call, ref: str) -> None:
    with lifecycle.running(call.engine, call.engine.find(ref)) as resident:
        with resident.lock:  # Until its start is over.
            channel = resident.channel()
        _resize(call, channel, ENTRYPOINT.to_bytes(8))


def _idle(engine: Engine, id: str) -> None:
    engine.idle_execs.append(id)
    while len(engine.idle_execs) > MAX_IDLE_EXECS:
        old = engine.execs.get(engine.idle_execs.popleft())
        if old and not old["running"] and old["id"] not in engine.idle_execs:
            engine.execs.pop(old["id"], None)


@route("POST /containers/{}/exec")
def create_exec(call: Call, ref: str) -> None:
    engine, container = call.engine, call.engine.find(ref)
    given = schema.read(_EXEC, call.json(), reasons=configs.REASONS)
    if not given["Cmd"]:
        raise bad("No exec command specified")
    if len(repr(given)) > MAX_EXEC:
        raise bad(f"an exec's command and environment have at most {MAX_EXEC} bytes")
    check_env(configs.variables(given["Env"]))
    _escape(given["DetachKeys"])
    with lifecycle.running(engine, container):
        id = records.new_id()
    state = {"id": id, "container": container.id, "running": False, "code": None, "command": None}
    engine.execs[id] = given | state
    _idle(engine, id)
    engine.announce(container, f"exec_create: {' '.join(given['Cmd'])}", execID=id)
    call.answer(201, {"Id": id})


def _exec(call: Call, id: str) -> Json:
    if not (found := call.engine.execs.get(id)):
        raise ApiError(404, "no_such_process", f"No such exec instance: {printable(id, 80)}")
    return found


def _fields(job: Json, size: list[int], detached: bool) -> ops.Exec:
    env = configs.variables(job["Env"])
    stdin = "pipe" if job["AttachStdin"] and not detached else "null"
    fields: ops.Exec = {"argv": job["Cmd"], "stdio": [stdin, "pipe", "pipe"], "env": env}
    if job["User"]:
        fields["user"] = job["User"]
    if job["WorkingDir"]:
        fields["cwd"] = job["WorkingDir"]
    if job["Tty"]:
        rows, cols = [*(size or job["ConsoleSize"]), 0, 0][:2]
        fields |= {
            "stdio": ["terminal"] * 3,
            "terminal": cast(ops.TerminalSettings, _size(rows, cols)),
        }
        fields["env"] = {"TERM": "xterm"} | env
    return fields


@route("POST /exec/{}/start")
def start_exec(call: Call, id: str) -> None:
    engine, job = call.engine, _exec(call, id)
    how = schema.read({"Detach": bool, "Tty": bool, "ConsoleSize": [int]}, call.json())
    container, fields = (
        engine.find(job["container"]),
        _fields(job, how["ConsoleSize"], how["Detach"]),
    )
    with lifecycle.running(engine, container) as resident:
        channel = resident.channel()
    if (
        how["Detach"]
        and sum(each["running"] for each in [*engine.execs.values()]) >= MAX_DETACHED_EXECS
    ):
        raise ApiError(
            429, "too_many_requests", f"at most {MAX_DETACHED_EXECS} execs can run at once"
        )
    if job.setdefault("started", call) is not call:
        raise ApiError(409, "invalid_state", f"exec {id} has already been started")
    job |= {"running": True, "started": None}
    wanted = {n for name, n in _STREAMS.items() if job[f"Attach{name.title()}"]}
    engine.announce(container, f"exec_start: {' '.join(job['Cmd'])}", execID=id)

    def run(streams: set[int]) -> None:
        """The command runs to its end, even if its client goes."""
        code = _CANNOT_RUN
        try:
            job["command"] = command = Command(channel, fields)
            if job["AttachStdin"] and call.is_hijacked:
                feed(call, lambda: (channel, command.id), closes=not job["Tty"])
            for stream, data in command.output():
                try:
                    if stream in streams:
                        call.write(framed(stream, data, how["Tty"]))
                except OSError:
                    streams = set()
            code = command.exit_code
        except PinfoldError as error:
            if streams:
                call.write(
                    framed(min(streams), os.fsencode(f"exec failed: {error}\r\n"), how["Tty"])
                )
        finally:
            job.update(running=False, code=code)
            _idle(engine, id)
            engine.announce(container, "exec_die", execID=id, exitCode=str(code))

    if how["Detach"]:
        lifecycle.later(engine, container, lambda: run(set()))
        call.answer(200)
        return
    with suppress(OSError):
        call.hijack(stream_kind(how["Tty"]))
    run(wanted)


@route("POST /exec/{}/resize", "h w")
def resize_exec(call: Call, id: str) -> None:
    job, deadline = _exec(call, id), time.monotonic() + 5
    while not job["command"] and job["code"] is None and time.monotonic() < deadline:
        time.sleep(0.005)  # Clients ask as soon as they have asked for the start.
    if not (job["running"] and job["command"]):
        raise ApiError(409, "invalid_state", f"exec {id} is not running")
    _resize(call, job["command"].channel, job["command"].id)


@route("GET /exec/{}/json")
def inspect_exec(call: Call, id: str) -> Json:
    job = _exec(call, id)
    process = {"tty": job["Tty"], "entrypoint": job["Cmd"][0], "arguments": job["Cmd"][1:]}
    return {
        "ID": id,
        "ContainerID": job["container"],
        "Running": job["running"],
        "ExitCode": job["code"],
        "Pid": job["command"].pid if job["command"] else 0,
        "ProcessConfig": process | {"privileged": False, "user": job["User"]},
        **{f"Open{name}": job[f"Attach{name}"] for name in ("Stdin", "Stdout", "Stderr")},
    }
