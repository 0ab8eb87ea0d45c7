"""Commands: the request, and the process that it starts."""

from __future__ import annotations

import io
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import get_args

from pinfold.backends.channel import MAX_ID, Channel, Fields, Stream, expect, violation, within
from pinfold.concurrency.waiting import Expired, Queue, Ticket, who
from pinfold.protocol import frames, ops
from pinfold.spec.checks import (
    StrPath,
    check_env,
    check_int,
    check_path,
    check_text,
    check_timeout,
    check_user,
)
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, suppress_code
from pinfold.spec.values import Cause, Output, ProcessInfo, Result

Command = str | Sequence[StrPath]
Data = bytes | bytearray | memoryview | str

MAX_OUTPUT = 16 * 1024 * 1024
FROM_NOW = -1
# How long past its timeout a command's result may be, before execd is taken to be stuck.
_GRACE = 60
_CAUSES = get_args(Cause)


def command_fields(
    command: object, cwd: object, env: object, timeout: object, user: object
) -> ops.Exec:
    fields: ops.Exec = {"stdio": ["null", "pipe", "pipe"]}
    if isinstance(command, str):
        fields["shell"] = check_text("the command", command, empty=True)
    elif isinstance(command, Sequence) and not isinstance(command, bytes | bytearray) and command:
        words = (os.fspath(word) if isinstance(word, os.PathLike) else word for word in command)
        fields["argv"] = [check_text("an argument", word, empty=True) for word in words]
    else:
        raise InvalidError("a command is a string for the shell, or a list of at least one string")
    if cwd is not None:
        fields["cwd"] = check_path("cwd", cwd)
        fields["whole"] = True  # An absolute one may be anywhere: the command can `cd` anyway.
    if env is not None:
        fields["env"] = dict(sorted(check_env(env).items()))
    if (seconds := check_timeout(timeout)) is not None:
        fields["timeout"] = max(1, round(seconds * 1000))
    if user is not None:
        fields["user"] = check_user(user)
    return fields


def terminal_size(cols: object, rows: object) -> ops.TerminalSize:
    return {"cols": check_int("cols", cols, 1, 65535), "rows": check_int("rows", rows, 1, 65535)}


def as_bytes(name: str, data: object) -> bytes | memoryview:
    if isinstance(data, str):
        try:
            return data.encode("utf-8", "surrogateescape")
        except UnicodeError:
            raise InvalidError(f"{name} contains half of a UTF-16 surrogate pair") from None
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidError(f"{name} must be bytes or a string, not {type(data).__name__}")
    view = memoryview(data)
    return view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()


def action_for(channel: Channel, fields: ops.Scope, id: object, data: object = None) -> int:
    """The action's id. One that the caller chose may be repeated, so execd must keep its record."""
    if id is None:
        return channel.new_action()
    fields["keep"] = True
    if data is not None:
        import hashlib

        fields["digest"] = hashlib.sha256(as_bytes("data with an id", data)).digest()
    return check_int("id", id, 1, MAX_ID)


def describe(event: Fields) -> ProcessInfo:
    told = expect(ops.Announcement, event)
    return ProcessInfo(
        id=int.from_bytes(told["id"][:8]),
        pid=told["pid"],
        command=told["command"],
        terminal=told["terminal"],
        started=told["started"] / 1e9,
    )


class SharedLimit(int):
    """A `max_output` for `run` that draws on room which other commands use too, as on a server."""

    async def take(self, size: int) -> bool:
        """Asked before each piece is kept. After False, no more of the output is."""
        raise NotImplementedError


class Collector:
    """Gathers output up to a limit for each of the two streams."""

    def __init__(self, limit: object) -> None:
        self._limit = check_limit(limit)
        self._last: tuple[bytes | None, int] = (None, 0)  # A piece, and where it was written.
        self._kept = {frames.STDOUT: io.BytesIO(), frames.STDERR: io.BytesIO()}
        self.shared = limit if isinstance(limit, SharedLimit) else None
        self.truncated = False

    async def make_room(self, item: bytes | Fields) -> None:
        if self.shared is not None and isinstance(item, bytes):
            size = min(len(item) - 1, self._room(self._kept[_source(item)].tell()))
            if not await self.shared.take(size):
                self._limit = 0

    def _room(self, used: int) -> int:
        return max(0, self._limit - used)

    def add(self, item: bytes | Fields) -> None:
        """Adding the same piece again, after an interruption, changes nothing."""
        if not isinstance(item, bytes):
            self.truncated |= "resumes_at" in item
            return
        kept = self._kept[_source(item)]
        if item is not self._last[0]:
            self._last = item, kept.tell()
        room = self._room(kept.seek(self._last[1]))
        self.truncated |= len(item) - 1 > room
        kept.write(memoryview(item)[1:][:room])

    def result(self, ended: ops.Exit) -> Result:
        if ended["cause"] not in _CAUSES:
            raise violation("a command ended for an unknown cause")
        return Result(
            exit_code=ended["exit_code"],
            cause=ended["cause"],
            signal=ended["signal"],
            stdout_bytes=self._kept[frames.STDOUT].getvalue(),
            stderr_bytes=self._kept[frames.STDERR].getvalue(),
            truncated=self.truncated,
            duration=ended["nanoseconds"] / 1e9,
        )


def check_limit(limit: object) -> int:
    return check_int("max_output", limit, 0, MAX_ID)


def _source(item: bytes) -> int:
    if item[:1] not in (b"\1", b"\2"):
        raise violation("output on an unknown channel")
    return item[0]


async def run(
    channel: Channel, fields: ops.Exec, stdin: object, id: object, max_output: object
) -> Result:
    output = Collector(max_output)
    data = None if stdin is None else as_bytes("stdin", stdin)
    fields["stdio"][0] = "null" if data is None else "pipe"
    action = action_for(channel, fields, id, data)
    patience = fields["timeout"] / 1000 + _GRACE if "timeout" in fields and id is None else None
    stream = None
    try:
        stream = channel.open(ops.EXEC(fields), action)
        await _exchange(channel, stream, data, output, patience)
    except BaseException as error:
        # With an id of the caller's, it runs on, and the same call collects it later.
        refused = stream is None and isinstance(error, PinfoldError)
        if id is None and not refused and not channel.failure:
            channel.tell(ops.END({"process": action.to_bytes(8)}))
        if stream:
            stream.cancel()
        raise
    return output.result(await stream.result())


async def _exchange(
    channel: Channel,
    stream: Stream[ops.Exit],
    data: bytes | memoryview | None,
    output: Collector,
    patience: float | None,
) -> None:
    """Write and read at once, since a command may not read more until its output is taken."""
    sent, started = 0, time.monotonic()

    def writable() -> bool:
        return data is not None and stream.can_write()

    while True:
        ended = stream.ended
        if (item := stream.take()) is not None:  # One at a time: they may never stop coming.
            if output.shared is not None:
                await output.make_room(item)
            output.add(item)
        if ended and item is None:
            return
        while data is not None and writable():
            if sent < len(data):
                stream.put(data[sent : sent + frames.MAX_DATA])
                sent += frames.MAX_DATA
            else:
                stream.end_input()
                data = None
        left = None if patience is None else max(0, started + patience - time.monotonic())
        if (left == 0 and not ended) or not await stream.bell.until(
            lambda: stream.has_item() or stream.ended or writable(), left
        ):
            if not channel.was_paused_since(started):
                message = f"the sandbox gave no answer within {_GRACE} s of the command's timeout"
                channel.close(StateError(message, "sandbox_lost"))
            started = time.monotonic()


async def running(channel: Channel) -> list[ProcessInfo]:
    found: list[ProcessInfo] = []
    with channel.open(ops.PROCESSES({})) as stream:
        while isinstance(event := await stream.next(), dict) and len(found) < 65536:
            found.append(describe(event))
        if stream.ended:
            await stream.result()
    return found


async def spawn(channel: Channel, fields: ops.Exec, id: object) -> AsyncProcess:
    action = action_for(channel, fields, id)
    request = ops.EXEC(fields | {"keep": True, "announce": True})
    return await AsyncProcess._begin(channel, request, action)


async def attach(channel: Channel, id: int, start: int) -> AsyncProcess:
    """With its output from the piece numbered `start`, or else `FROM_NOW`."""
    request = ops.ATTACH({"process": id.to_bytes(8), "start": start})
    return await AsyncProcess._begin(channel, request)


class AsyncProcess:
    """A command that runs while the caller does other things. Iterate over it for its output.

    While it is attached no output is lost, so the command blocks once 1 MiB is unread. When it is
    detached, or this object is dropped, it runs freely and its last 1 MiB is kept.

    Attributes:
        id: The number by which the sandbox's `attach` finds it again.
        pid: Its process id inside the sandbox.
        info: Its entry in the sandbox's `processes`.
    """

    def __init__(self, channel: Channel, stream: Stream[ops.Exit], info: ProcessInfo) -> None:
        self.id = info.id
        self.pid = info.pid
        self.info = info
        self._name: ops.OfProcess = {"process": info.id.to_bytes(8)}
        self._channel = channel
        self._stream: Stream[ops.Exit] | None = stream
        self._latest = stream  # It knows how far the output has been read.
        self._reader: object = None
        self._queue = Queue()
        self._collector: Collector | None = None
        self._missed = False
        self._result: Result | None = None

    @classmethod
    async def _begin(
        cls, channel: Channel, request: ops.Request[ops.Exit], action: int = 0
    ) -> AsyncProcess:
        stream = channel.open(request, action)
        try:
            event = await stream.next()
            if not isinstance(event, dict):
                await stream.result()
                raise violation("a process was not announced")
            return cls(channel, stream, describe(event))
        except BaseException:
            stream.cancel()
            raise

    def __del__(self) -> None:
        self.detach()

    def __repr__(self) -> str:
        return f"<process {self.id}>"

    def _attached(self) -> Stream[ops.Exit]:
        if self._stream is None:
            start = self._latest.position
            stream = self._channel.open(ops.ATTACH({**self._name, "start": start}))
            stream.position = start
            self._stream = self._latest = stream
        return self._stream

    async def _next(
        self,
        stream: Stream[ops.Exit],
        timeout: float | None = None,
        output: Collector | None = None,
    ) -> bytes | None:
        started = time.monotonic()
        while isinstance(item := await stream.next(timeout, output.add if output else None), dict):
            if "resumes_at" in item:
                stream.position, self._missed = expect(ops.Gap, item)["resumes_at"], True
            if timeout is not None and time.monotonic() - started > timeout and not stream.ended:
                raise Expired
        return item

    async def __aiter__(self) -> AsyncIterator[Output]:
        stream, self._reader = self._attached(), who()
        try:
            while stream is self._stream and (item := await self._next(stream)) is not None:
                yield Output("stdout" if _source(item) == frames.STDOUT else "stderr", item[1:])
            if stream is self._stream:
                await stream.result()
        finally:
            self._reader = None
            self._queue.bell.ring()

    async def wait(self, timeout: float | None = None, *, max_output: int = MAX_OUTPUT) -> Result:
        """Wait for the process to end.

        Args:
            timeout: The most seconds to wait. With 0 it only polls, and with None it has no limit.
            max_output: The most bytes to keep of each of stdout and stderr.

        Returns:
            Its result, with the output that nobody has iterated over.

        Raises:
            StateError: The timeout passed, with the code "still_running", and the process runs on.
                Or the sandbox is closed or lost.
            InvalidError: An argument is wrong.
        """
        seconds = 0 if timeout == 0 else check_timeout(timeout)
        if self._result is None:
            check_limit(max_output)
            wait = partial(self._wait, max_output)
            await within(self._channel, seconds, wait)
        if self._result is None:
            raise StateError(f"process {self.id} is still running", "still_running")
        return self._result

    async def _wait(self, max_output: int, seconds: float | None) -> bool:
        deadline = None if seconds is None else time.monotonic() + seconds
        ticket = Ticket()

        def left() -> float | None:
            return None if deadline is None else deadline - time.monotonic()

        def unread() -> bool:
            return self._reader in (None, ticket.holder)

        try:
            try:
                # Another thread or task that is reading the output, or waiting, is left to finish.
                if not await self._queue.bell.until(unread, left()):
                    raise Expired
                if not await self._queue.wait(ticket, left()):
                    raise Expired
                self._result = self._result or await self._collect(max_output, left)
            finally:
                ticket.done = True
                self._queue.bell.ring()
        except Expired:
            return False
        return True

    async def _collect(self, max_output: int, left: Callable[[], float | None]) -> Result:
        output = self._collector = self._collector or Collector(max_output)
        while True:
            stream = self._attached()
            while stream is self._stream and await self._next(stream, left(), output) is not None:
                if (seconds := left()) is not None and seconds < 0 and not stream.ended:
                    raise Expired
            if stream is self._stream:  # Otherwise someone detached meanwhile.
                output.truncated |= self._missed
                return output.result(await stream.result())

    def detach(self) -> None:
        """Stop reading its output. Iterating or waiting attaches again, from the same place."""
        if (stream := self._stream) is not None and not stream.ended:
            self._stream = None
            stream.cancel()

    async def _act(
        self, request: ops.Request[ops.Empty], data: bytes | memoryview | None = None
    ) -> None:
        with self._channel.open(request) as stream:
            if data is not None:
                await stream.write(data)
                stream.end_input()
            await stream.result()

    async def write(self, data: Data) -> None:
        """Write to its standard input, or type at its terminal.

        Args:
            data: Bytes, or a string to write as UTF-8.

        Raises:
            StateError: It has ended ("process_ended") or has no open input ("stdin_closed"), or the
                sandbox is paused or closed.
            InvalidError: An argument is wrong.
        """
        await self._act(ops.INPUT({**self._name, "close": False}), as_bytes("data", data))

    async def close_stdin(self) -> None:
        """Close its standard input, or type Ctrl-D at its terminal. It is fine if it has ended.

        Raises:
            StateError: The sandbox is paused, closed or lost.
        """
        with suppress_code("process_ended", "stdin_closed"):
            await self._act(ops.INPUT({**self._name, "close": True}), b"")

    async def resize(self, cols: int, rows: int) -> None:
        """Resize its terminal.

        Args:
            cols: The width, in characters.
            rows: The height, in lines.

        Raises:
            InvalidError: It has no terminal, or a size is out of range.
            StateError: It has ended, or the sandbox is paused or closed.
        """
        await self._act(ops.RESIZE({**self._name, **terminal_size(cols, rows)}))

    async def signal(self, number: int) -> None:
        """Send a signal to its process group.

        Args:
            number: The signal's number on Linux, such as 15 for SIGTERM.

        Raises:
            InvalidError: The number is no signal.
            StateError: It has ended, or the sandbox is paused or closed.
        """
        checked = check_int("signal", number, 1, 64)
        await self._act(ops.SIGNAL({**self._name, "signal": checked, "group": True}))

    async def kill(self) -> None:
        """Kill it and everything that it started. It is fine if they have ended.

        Raises:
            StateError: The sandbox is paused, closed or lost.
        """
        with suppress_code("no_such_process"):
            await self._act(ops.END(self._name))
