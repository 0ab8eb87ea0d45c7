"""execd's start, and the table of requests.

The host's socket is standard input. When it closes, execd exits, and as execd is PID 1 the kernel
ends everything else. Modules that the first command does not need are imported on first use.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os
import sys

from pinfold.execd import processes
from pinfold.execd.context import Context
from pinfold.execd.link import Link, Stream
from pinfold.execd.loop import READ, Loop
from pinfold.kernel import process
from pinfold.protocol import Refusal, frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.protocol.frames import Fields

# Each op's module and function, and whether it is an action: one that changes something, and so
# goes through the ledger.
_OPS = {
    "exec": ("processes", "start", True),
    "attach": ("processes", "attach", False),
    "processes": ("processes", "listing", False),
    "input": ("processes", "feed", True),
    "resize": ("processes", "resize", True),
    "signal": ("processes", "signal", True),
    "end": ("census", "end", True),
    "stop_all": ("census", "stop_all", True),
    "continue_all": ("census", "continue_all", True),
    "stop_clock": ("timeouts", "stop_clock", False),
    "disk": ("limits", "disk", True),
    "usage": ("census", "usage", False),
    "stat": ("files", "describe", False),
    "list": ("files", "listing", False),
    "read": ("files", "read", False),
    "write": ("edits", "write", True),
    "mkdir": ("edits", "make_folder", True),
    "chmod": ("edits", "change_mode", True),
    "chown": ("edits", "change_owner", True),
    "move": ("edits", "move", True),
    "remove": ("edits", "remove", True),
    "patch": ("edits", "patch", True),
    "watch": ("watch", "watch", False),
}
# These say how a caller waits, so a repeat may differ in them and still be the same request.
_MANNER = ("timeout", "announce", "keep")


class _Daemon:
    def __init__(self, loop: Loop, oom_score: int | None) -> None:
        self._loop = loop
        self._oom_score = oom_score
        self._context: Context | None = None

    def serve(self, stream: Stream, op: str, body: bytes) -> None:
        try:
            fields = frames.decode(body)
        except frames.MalformedError as error:
            raise Refusal("invalid_argument", f"{op} {stream.action}: {error}") from None
        if op == "setup" and self._context is None:
            self._context = Context(self._loop, fields, stream.fds, self._oom_score)
            if fields["guard"]:
                from pinfold.execd.guard import Guard

                Guard(self._context)
            return stream.finish({})
        if op == "reset":
            return stream.reset_others()
        if op not in _OPS or self._context is None:
            raise Refusal("unknown_op", f"unknown op {op!r}")
        module, name, is_action = _OPS[op]
        __import__(f"pinfold.execd.{module}")
        handler = getattr(sys.modules[f"pinfold.execd.{module}"], name)
        if not is_action or self._admit(self._context, stream, op, fields):
            try:
                handler(self._context, stream, fields)
            except (KeyError, TypeError, AttributeError, OverflowError) as error:
                reason = f"a field is missing or of the wrong type ({error!r})"
                raise Refusal("invalid_argument", f"{op} {stream.action}: {reason}") from None
        return None

    def _admit(self, context: Context, stream: Stream, op: str, fields: Fields) -> bool:
        """Enter a new action in the ledger. A repeat is answered from there instead."""
        ledger, action = context.ledger, stream.action
        fingerprint = hash(repr([op, *(item for item in fields.items() if item[0] not in _MANNER)]))
        if (entry := ledger.find(action, fingerprint)) and entry.replay:
            entry.replay(stream)
            return False
        entry = ledger.begin(action, fingerprint, bool(fields.get("keep")))
        waiting: list[Stream] = []

        def settle(outcome: Fields | Refusal) -> None:
            if isinstance(outcome, Refusal):
                ledger.free(action)
            else:
                entry.replay = lambda repeat: repeat.finish(outcome)
                ledger.record(action, len(repr(outcome)))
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
            if self._context:
                processes.reaped(self._context, pid, status)


def _open_oom_score() -> int | None:
    try:
        return os.open("/proc/self/oom_score_adj", os.O_RDWR)
    except OSError:
        return None


def main() -> None:
    if sys.argv[1:2] == ["warden"]:
        from pinfold.execd import warden

        warden.run(*sys.argv[2:])
    if sys.argv[1:] == ["template"]:
        from pinfold.execd import template

        template.serve()
    host = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    process.close_all_but([host])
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
    Link(loop, host, daemon.serve)
    loop.run()
