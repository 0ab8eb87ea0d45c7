"""Commands, from start to result. A command is known by the id of the action that started it."""

from __future__ import annotations

import os
import time

from pinfold.execd.feeder import Feeder
from pinfold.execd.output import Output
from pinfold.execd.spawn import Command, Marked, NotStartedError
from pinfold.protocol import Refusal, frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from pinfold.execd.context import Context
    from pinfold.execd.link import Stream
    from pinfold.execd.terminal import Terminal
    from pinfold.protocol.frames import Fields

_TIMED_OUT = 124


class Process:
    def __init__(self, context: Context, action: int, fields: Fields) -> None:
        self._context = context
        self._started, self._started_at = time.monotonic_ns(), time.time_ns()
        self._counts = context.limits.counts()
        self.action = action
        self.title = (fields.get("shell") or " ".join(fields.get("argv", ())))[:1000]
        self.output = Output(context.loop, bool(fields.get("keep")))
        self.pid = self.group = self.mark = self._fed = 0
        self.feeder: Feeder | None = None
        self.terminal: Terminal | None = None
        self.cause: str | None = None  # Set by whoever ends it.
        self.running = True
        self._deadline = 0.0

    def launch(self, fields: Fields, passed: list[int]) -> None:
        # Nothing may fail once the command has started, or its id would be free to run it again.
        seconds = (fields.get("timeout") or 0) / 1000
        if len(fields["stdio"]) != 3:
            raise Refusal("invalid_argument", "a command has three standard streams")
        user = self._context.user(fields)
        command = Command(self._context, fields, user)
        marked = Marked(self._context)
        theirs: list[int] = []
        try:
            with marked, user:  # The user must own the pipes, to open them as /dev/stdout.
                command.enter_folder()
                stdio = self._connect(fields, passed, theirs)
                if fields.get("clock"):
                    command.env["PINFOLD_CLOCK_FD"] = str(len(stdio))
                    stdio.append(self._context.clock.fileno())
                self.pid = command.start(stdio, self.terminal)
        finally:
            for fd in theirs:
                os.close(fd)
        self.mark = marked.mark
        self.group = (self.terminal and self.terminal.group) or self.pid
        self._context.children[self.pid] = self
        if seconds:
            self._deadline = self._context.clock.now() + seconds
            self._context.loop.later(seconds, self._time_out)

    def _connect(self, fields: Fields, passed: list[int], theirs: list[int]) -> list[int]:
        """The three standard streams. `stdio` has a kind or a descriptor's index for each."""
        loop = self._context.loop
        if fields.get("terminal"):
            from pinfold.execd.terminal import Terminal

            self.terminal = (self._context.terminal_kind or Terminal)(fields["terminal"])
            self.output.add_source(self.terminal.master, frames.STDOUT)
            self.feeder = self.terminal.feeder(loop)
        stdio = []
        for number, kind in enumerate(fields["stdio"]):
            if isinstance(kind, int):
                stdio.append(passed[kind])
            elif self.terminal and kind == "terminal":
                stdio.append(self.terminal.slave)
            elif kind == "null":
                theirs.append(os.open(os.devnull, os.O_RDWR))
                stdio.append(theirs[-1])
            else:
                reader, writer = os.pipe()
                theirs.append(writer if number else reader)
                stdio.append(theirs[-1])
                if number:
                    self.output.add_source(reader, number)
                else:
                    if self.feeder:
                        self.feeder.close()
                    self.feeder = Feeder(loop, writer)
        return stdio

    def _time_out(self) -> None:
        from pinfold.execd.census import kill_tree

        if (left := self._deadline - self._context.clock.now()) > 0:  # The clock was stopped.
            return self._context.loop.later(max(left, 0.01), self._time_out)
        self.cause = "timeout"
        return kill_tree(self)

    def release(self, code: int, number: int | None) -> None:
        """Let go of everything, and give the readers the result."""
        self.running = False
        self._context.loop.cancel(self._time_out)
        if self.feeder:
            self.feeder.close()
        result = {
            "exit_code": _TIMED_OUT if self.cause == "timeout" else code,
            "signal": number,
            "cause": self.cause or ("signalled" if number else "exited"),
            "nanoseconds": time.monotonic_ns() - self._started,
        }
        self.output.finish(result, self.terminal.master if self.terminal else None)
        if self.terminal:
            self.terminal.close()

    def ended(self, code: int, number: int | None) -> None:
        if code and not self.cause:
            self.cause = self._context.limits.cause(self._counts, code)
            if self.cause == "too_many_processes" and self.pid:
                from pinfold.execd.census import kill_tree

                self.running = False
                kill_tree(self)  # What it left behind would keep the next command from starting.
        self.release(code, number)
        self._context.ledger.record(self.action, self.output.size)

    def describe(self) -> Fields:
        terminal = self.terminal is not None
        return {
            "id": self.action.to_bytes(8),
            "pid": self.pid,
            "command": self.title,
            "terminal": terminal,
            "started": self._started_at,
        }

    def attach(self, stream: Stream, start: int = 0, announce: bool = True) -> None:
        if announce:
            stream.send(self.describe())
        self.output.attach(stream, start)

    def serve(self, stream: Stream, announce: bool = True) -> None:
        """Answer the request that started it, or a repeat of that.

        A repeat carries the same input, and supplies whatever part an earlier caller left unsent.
        """
        self.attach(stream, announce=announce)
        if (feeder := self.feeder) is None:
            return
        seen = 0

        def take(data: bytes) -> None:
            nonlocal seen
            fresh = data[self._fed - seen :]
            seen += len(data)
            self._fed += len(fresh)
            feeder.put(fresh, lambda: stream.consumed(data))

        if stream.open:
            stream.on_data, stream.on_end = take, lambda: feeder.put(b"", feeder.close)


def start(context: Context, stream: Stream, fields: Fields) -> None:
    process = Process(context, stream.action, fields)
    failure = None
    try:
        process.launch(fields, stream.fds)
    except NotStartedError as error:
        failure = error.args
    except BaseException:
        process.release(0, None)
        raise
    # It has now happened. From here on its record is the process's, whatever becomes of the stream.
    stream.on_outcome = lambda _: None
    context.ledger.hand_over(stream.action, process.serve)
    context.processes[stream.action] = process
    process.serve(stream, announce=bool(fields.get("announce")))
    if failure:
        code, message = failure
        process.output.add(bytes([frames.STDERR]) + os.fsencode(f"pinfold: {message[:4000]}\n"))
        process.ended(code, None)


def reaped(context: Context, pid: int, status: int) -> None:
    if pid not in context.children:
        return  # An orphan.
    if os.WIFSTOPPED(status):
        process = context.children[pid]
        if process.terminal and process.terminal.job_control:
            process.output.tell({"stopped": os.WSTOPSIG(status)})
    elif os.WIFSIGNALED(status):
        context.children.pop(pid).ended(128 + os.WTERMSIG(status), os.WTERMSIG(status))
    else:
        context.children.pop(pid).ended(os.WEXITSTATUS(status), None)


def find(context: Context, fields: Fields, running: bool = True) -> Process:
    action = int.from_bytes(fields["process"])
    if action not in context.processes:
        raise Refusal("no_such_process", f"no process {action} is running or remembered")
    if running and not context.processes[action].running:
        raise Refusal("process_ended", f"process {action} has ended")
    return context.processes[action]


def attach(context: Context, stream: Stream, fields: Fields) -> None:
    find(context, fields, running=False).attach(stream, fields["start"])


def listing(context: Context, stream: Stream, _: Fields) -> None:
    described: Iterator[Fields] = iter(
        [process.describe() for process in context.children.values()]
    )
    stream.produce(described, {})


def feed(context: Context, stream: Stream, fields: Fields) -> None:
    process = find(context, fields)
    feeder = process.feeder
    if feeder is None or not feeder.open:
        raise Refusal("stdin_closed", f"process {process.action} has no open standard input")
    lost = []
    closes = fields["close"] and not process.terminal
    if fields["close"] and process.terminal:
        feeder.put(b"\x04", lambda: None)

    def written(data: bytes) -> None:
        if not feeder.open:
            lost.append(True)
        stream.consumed(data)

    def done() -> None:
        refusal = Refusal("stdin_closed", f"process {process.action} stopped reading its input")
        stream.finish(refusal if lost else {})
        if closes:
            feeder.close()

    stream.on_data = lambda data: feeder.put(data, lambda: written(data))
    stream.on_end = lambda: feeder.put(b"", done)


def resize(context: Context, stream: Stream, fields: Fields) -> None:
    process = find(context, fields)
    if process.terminal is None:
        raise Refusal("invalid_argument", f"process {process.action} has no terminal")
    process.terminal.resize(fields["cols"], fields["rows"])
    stream.finish({})


def signal(context: Context, stream: Stream, fields: Fields) -> None:
    process = find(context, fields)
    if fields["group"]:
        os.killpg(os.getpgid(process.pid), fields["signal"])
    else:
        os.kill(process.pid, fields["signal"])
    stream.finish({})
