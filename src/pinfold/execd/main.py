"""execd's start, and the table of requests.

The host's socket is standard input. When it closes, execd exits, and as execd is PID 1 the kernel
ends everything else. Modules that the first command does not need are imported on first use.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os
import sys

from pinfold.execd import interception, processes
from pinfold.execd.context import Context
from pinfold.execd.link import HostLink, Responder
from pinfold.execd.loop import READ, Loop
from pinfold.execd.platform import Platform
from pinfold.kernel import process
from pinfold.protocol import VERSION, Refusal, frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pinfold.execd.idempotency import IdempotencyTable
    from pinfold.protocol import ops
    from pinfold.protocol.frames import Fields

# Each op's module and function, and whether it is an action: one that changes something, and so
# goes through the idempotency table. protocol/ops.py has their fields.
_OPS = {
    "exec": ("processes", "start", True),
    "attach": ("processes", "attach", False),
    "processes": ("processes", "listing", False),
    "input": ("processes", "feed", True),
    "resize": ("processes", "resize", True),
    "signal": ("processes", "signal", True),
    "end": ("processes", "end", True),
    "stop_all": ("control", "stop_all", True),
    "continue_all": ("control", "continue_all", True),
    "stop_clock": ("control", "stop_clock", False),
    "terminate": ("control", "terminate", False),
    "disk": ("control", "disk", True),
    "usage": ("control", "usage", False),
    "route": ("control", "route", False),
    "stat": ("files", "describe", False),
    "list": ("files", "listing", False),
    "read": ("files", "read", False),
    "write": ("edits", "Write", True),
    "mkdir": ("edits", "make_folder", True),
    "chmod": ("edits", "change_mode", True),
    "chown": ("edits", "change_owner", True),
    "move": ("edits", "move", True),
    "remove": ("edits", "remove", True),
    "patch": ("edits", "patch", True),
    "pack": ("archives", "pack", False),
    "unpack": ("archives", "Unpack", True),
    "listen": ("sockets", "listen", False),
    "watch": ("watch", "Watch", False),
}
# These say how a caller waits, so a repeat may differ in them and still be the same request.
_MANNER = ("timeout", "announce", "keep")


def _load(module: str, name: str) -> Any:
    __import__(f"pinfold.execd.{module}")
    return getattr(sys.modules[f"pinfold.execd.{module}"], name)


class _Daemon:
    def __init__(self, loop: Loop, oom_score: int | None) -> None:
        self._loop = loop
        self._oom_score = oom_score
        self._processes: processes.Processes | None = None

    def serve(self, stream: Responder[Any], op: str, body: bytes) -> None:
        try:
            fields: Any = frames.decode(body)
        except frames.MalformedError as error:
            raise Refusal("invalid_argument", f"{op} {stream.action}: {error}") from None
        if op == "setup" and self._processes is None:
            return self._set_up(stream, fields)
        if op == "setup" and self._processes and fields.get("resumed"):
            self._processes.context.renew(fields)
            return stream.finish({"version": VERSION})
        if op == "reset":
            stream.reset_others()
            return stream.finish({})
        if op not in _OPS or self._processes is None:
            raise Refusal("unknown_op", f"unknown op {op!r}")
        module, name, is_action = _OPS[op]
        handler = _load(module, name)
        subject = self._processes if module == "processes" else self._processes.context
        if not is_action or self._admit(self._processes.actions, stream, op, fields):
            try:
                handler(subject, stream, fields)
            except (KeyError, TypeError, AttributeError, OverflowError) as error:
                reason = f"a field is missing or of the wrong type ({error!r})"
                raise Refusal("invalid_argument", f"{op} {stream.action}: {reason}") from None
        return None

    def _set_up(self, stream: Responder[ops.Greeting], setup: ops.Setup) -> None:
        create = _load(setup["platform"], "create") if "platform" in setup else Platform
        context = Context(self._loop, setup, create(self._loop, setup, stream.fds, self._oom_score))
        self._processes = processes.Processes(context)
        interception.serve(context, setup["intercepts"])
        if "one_id" in setup["intercepts"] and setup["account"][0]:
            _load("emulation", "close_keys")()
        if (container := setup.get("container")) and any(container.values()):
            _load("container", "set_up")(context, container)
        stream.finish({"version": VERSION})

    def _admit(
        self, table: IdempotencyTable, stream: Responder[Any], op: str, fields: Fields
    ) -> bool:
        """Enter a new action in the table. A repeat is answered from there instead."""
        action = stream.action
        fingerprint = hash(repr([op, *sorted(i for i in fields.items() if i[0] not in _MANNER)]))
        if (entry := table.find(action, fingerprint)) and entry.replay:
            entry.replay(stream)
            return False
        entry = table.begin(action, fingerprint, bool(fields.get("keep")))
        waiting: list[Responder[Any]] = []

        def settle(outcome: Fields | Refusal) -> None:
            if isinstance(outcome, Refusal):
                table.free(action)
            else:
                entry.replay = lambda repeat: repeat.finish(outcome)
                table.record(action, len(repr(outcome)))
            for repeat in waiting:
                repeat.finish(outcome)

        entry.replay = waiting.append
        stream.on_outcome = settle
        return True

    def reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                return
            if pid == 0:
                return
            if self._processes:
                processes.reaped(self._processes, pid, status)


def _open_oom_score() -> int | None:
    try:
        return os.open("/proc/self/oom_score_adj", os.O_RDWR)
    except OSError:
        return None


def main() -> None:
    if sys.argv[1:]:  # Another of execd's programs. The zygote returns, in a fork.
        _load(sys.argv[1], "run")(*sys.argv[2:])
    host = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    process.close_all_but([host, *interception.listener])
    oom_score = _open_oom_score()  # While /proc/self is still ours.
    # Otherwise a command could read /proc/1, and take the host's socket from it.
    process.prctl(process.PR_SET_DUMPABLE, 0)
    try:
        process.prctl(process.PR_CAP_AMBIENT, process.PR_CAP_AMBIENT_CLEAR_ALL)
    except OSError as error:
        if error.errno != errno.EINVAL:  # gVisor has no ambient capabilities.
            raise
    process.prctl(process.PR_SET_NAME, b"pinfold-execd")
    # The kernel drops every signal sent to PID 1 from inside, unless it has a handler.
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    _signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    loop = Loop()
    daemon = _Daemon(loop, oom_score)

    def woken(_: int) -> None:
        os.read(wake, 4096)
        daemon.reap()

    loop.watch(wake, READ, woken)
    HostLink(loop, host, daemon.serve)
    loop.run()
