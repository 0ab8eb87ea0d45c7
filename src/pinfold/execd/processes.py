"""Commands, from start to result. A command is known by the id of the action that started it."""

from __future__ import annotations

import os
import time

from pinfold.execd.feeder import Feeder
from pinfold.execd.idempotency import IdempotencyTable
from pinfold.execd.jobs import Job
from pinfold.execd.output import OutputBuffer
from pinfold.execd.spawn import Invocation, NotStartedError
from pinfold.protocol import Refusal, frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.execd.context import Context
    from pinfold.execd.link import Responder
    from pinfold.execd.terminal import Pty
    from pinfold.protocol import ops

_TIMED_OUT = 124


class Processes:
    """The commands by their ids, for as long as the table of actions remembers those."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.known: dict[int, ChildProcess] = {}
        self.actions = IdempotencyTable(lambda action: self.known.pop(action, None))


class ChildProcess(Job):
    def __init__(self, processes: Processes, action: int, fields: ops.Exec) -> None:
        self._context, self._actions = processes.context, processes.actions
        self._platform = self._context.platform
        super().__init__(action, self._platform.marks)
        self._started, self._started_at = time.monotonic_ns(), time.time_ns()
        self._counts = self._platform.limits.counts()
        self._fed, self._deadline = 0, 0.0
        self.title = (fields.get("shell") or " ".join(fields.get("argv", ())))[:1000]
        self.output = OutputBuffer(self._context.loop, bool(fields.get("keep")))
        self.feeder: Feeder | None = None
        self.terminal: Pty | None = None

    def launch(self, fields: ops.Exec, passed: list[int]) -> None:
        # Nothing may fail once the command has started, or its id would be free to run it again.
        seconds = (fields.get("timeout") or 0) / 1000
        if len(fields["stdio"]) != 3:
            raise Refusal("invalid_argument", "a command has three standard streams")
        user = self._context.user(fields)
        command = Invocation(self._context, fields, user)
        theirs: list[int] = []
        try:
            # The user must own the pipes, to open them as /dev/stdout.
            with self.marks as self.mark, user:
                command.enter_folder()
                stdio = self._connect(fields, passed, theirs)
                if fields.get("clock"):
                    command.env["EXECD_CLOCK_FD"] = str(len(stdio))
                    stdio.append(self._context.clock.fileno())
                self.pid = command.start(stdio, self.terminal)
        finally:
            for fd in theirs:
                os.close(fd)
        self.group = (self.terminal and self.terminal.group) or self.pid
        self._platform.jobs[self.pid] = self
        if seconds:
            self._deadline = self._context.clock.now() + seconds
            self._context.loop.later(seconds, self._time_out)

    def _connect(self, fields: ops.Exec, passed: list[int], theirs: list[int]) -> list[int]:
        """The three standard streams. `stdio` has a kind or a descriptor's index for each."""
        loop = self._context.loop
        if fields.get("terminal"):
            self.terminal = self._platform.pty(fields["terminal"])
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
        from pinfold.execd.proctable import kill_tree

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
        result: ops.Exit = {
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
            self.cause = self._platform.limits.cause(self._counts, code)
            if self.cause == "too_many_processes" and self.pid:
                from pinfold.execd.proctable import kill_tree

                self.running = False
                kill_tree(self)  # What it left behind would keep the next command from starting.
        self.release(code, number)
        self._actions.record(self.action, self.output.size)

    def describe(self) -> ops.Announcement:
        return {
            "id": self.action.to_bytes(8),
            "pid": self.pid,
            "command": self.title,
            "terminal": self.terminal is not None,
            "started": self._started_at,
        }

    def attach(self, stream: Responder[ops.Exit], start: int = 0, announce: bool = True) -> None:
        if announce:
            stream.send(self.describe())
        self.output.attach(stream, start)

    def serve(self, stream: Responder[ops.Exit], announce: bool = True) -> None:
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


def start(processes: Processes, stream: Responder[ops.Exit], fields: ops.Exec) -> None:
    process = ChildProcess(processes, stream.action, fields)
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
    processes.actions.hand_over(stream.action, process.serve)
    processes.known[stream.action] = process
    process.serve(stream, announce=bool(fields.get("announce")))
    if failure:
        code, message = failure
        process.output.add(bytes([frames.STDERR]) + os.fsencode(f"pinfold: {message[:4000]}\n"))
        process.ended(code, None)


def reaped(processes: Processes, pid: int, status: int) -> None:
    jobs = processes.context.platform.jobs
    if pid not in jobs:
        return  # An orphan.
    process = processes.known[jobs[pid].action]
    if os.WIFSTOPPED(status):
        if process.terminal and process.terminal.job_control:
            process.output.tell({"stopped": os.WSTOPSIG(status)})
        return
    del jobs[pid]
    if os.WIFSIGNALED(status):
        process.ended(128 + os.WTERMSIG(status), os.WTERMSIG(status))
    else:
        process.ended(os.WEXITSTATUS(status), None)


def find(processes: Processes, fields: ops.OfProcess, running: bool = True) -> ChildProcess:
    action = int.from_bytes(fields["process"])
    if action not in processes.known:
        raise Refusal("no_such_process", f"no process {action} is running or remembered")
    if running and not processes.known[action].running:
        raise Refusal("process_ended", f"process {action} has ended")
    return processes.known[action]


def attach(processes: Processes, stream: Responder[ops.Exit], fields: ops.Attach) -> None:
    find(processes, fields, running=False).attach(stream, fields["start"])


def listing(processes: Processes, stream: Responder[ops.Empty], _: ops.Empty) -> None:
    jobs = processes.context.platform.jobs.values()
    stream.produce(iter([processes.known[job.action].describe() for job in jobs]), {})


def feed(processes: Processes, stream: Responder[ops.Empty], fields: ops.Input) -> None:
    process = find(processes, fields)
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


def resize(processes: Processes, stream: Responder[ops.Empty], fields: ops.Resize) -> None:
    process = find(processes, fields)
    if process.terminal is None:
        raise Refusal("invalid_argument", f"process {process.action} has no terminal")
    process.terminal.resize(fields["cols"], fields["rows"])
    stream.finish({})


def end(processes: Processes, stream: Responder[ops.Empty], fields: ops.OfProcess) -> None:
    from pinfold.execd.proctable import kill_tree

    kill_tree(find(processes, fields, running=False))
    stream.finish({})


def signal(processes: Processes, stream: Responder[ops.Empty], fields: ops.Signal) -> None:
    process = find(processes, fields)
    if fields["group"]:
        os.killpg(os.getpgid(process.pid), fields["signal"])
    else:
        os.kill(process.pid, fields["signal"])
    stream.finish({})
