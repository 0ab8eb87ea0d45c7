"""A context: one kernel at a time, running one cell at a time."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from pinfold.backends.channel import Channel, within
from pinfold.client.notebook import messages
from pinfold.client.notebook.kernel import Exchange, GoneError, Kernel, Pythons, Settings
from pinfold.client.notebook.values import CellError, CellText, CodeContext, Display, Execution
from pinfold.concurrency.waiting import Expired, Queue, Ticket, who
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, printable

Event = CellText | Display | Execution

MAX_OUTPUT = 1 << 30
# How long past its timeout a cell's end may be, before the bridge is taken to be stuck.
_GRACE = 15
_FAILURES = {
    "interrupted": ("KeyboardInterrupt", "the cell was interrupted"),
    "timeout": ("TimeoutError", "the cell ran for longer than its timeout of {timeout} s"),
    "output_limit": ("OutputLimitError", "the cell's output passed its limit of {limit} bytes"),
    "out_of_memory": ("OutOfMemoryError", "the sandbox ran out of memory"),
    "too_many_processes": ("ProcessLimitError", "the cell started too many processes"),
    "disk_full": ("DiskFullError", "the sandbox passed its disk limit"),
    "kernel_died": ("DeadKernelError", "the kernel {ending}"),
}


def not_found(id: str) -> InvalidError:
    return InvalidError(f"there is no context {printable(id, 100)}", "context_not_found")


class KernelContext:
    """`settings.env` is None for one that someone else started, until its bridge has been asked."""

    def __init__(
        self,
        current: Callable[[], Channel],
        pythons: Pythons,
        settings: Settings,
        kernel: Kernel | None = None,
    ) -> None:
        self.settings = settings
        self.kernel = kernel
        self._current, self._pythons = current, pythons
        self._deleted = False
        self._queue = Queue()
        self._interrupted = False
        self._used = kernel is not None  # Someone may count on its variables.
        self._lost = False

    @property
    def value(self) -> CodeContext:
        id, language, _, cwd, _ = self.settings
        return CodeContext(id=id, language=language, cwd=cwd)

    @property
    def wanted(self) -> bool:
        """Someone has its turn, or is waiting for it."""
        return self._queue.first() is not None

    def _is_my_turn(self) -> bool:
        first = self._queue.first()
        return first is not None and first.holder == who()

    async def _take_turn(self, ticket: Ticket, timeout: float | None = None) -> None:
        # It would wait for itself, unless asyncio is about to close a stream that it dropped.
        seconds = 1 if self._is_my_turn() else timeout
        if not await within(self._current(), seconds, functools.partial(self._queue.wait, ticket)):
            raise self._busy()
        self._interrupted = False

    def _busy(self) -> StateError:
        message = f"context {printable(self.settings.id)} is running another cell"
        return StateError(message, "context_busy")

    async def _ready(self) -> Kernel:
        """A kernel that is not known to be gone."""
        channel, kernel = self._current(), self.kernel
        if kernel and not kernel.killed and kernel.channel is channel:
            return kernel
        self._lost, self._used = self._lost or self._used, False
        # Another client may have replaced it already.
        _, other = (await Kernel.discover(channel)).get(self.settings.id, (None, None))
        if other and not (kernel and kernel.channel is channel and kernel.process == other.process):
            self.kernel = other
        elif not self._deleted:
            self.kernel = await Kernel.start(channel, self._pythons, self.settings)
        if self._deleted or self.kernel is None:
            await self._end()
            raise not_found(self.settings.id)
        return self.kernel

    async def learn_settings(self) -> None:
        if self.settings.env is None and self.kernel:
            with contextlib.suppress(GoneError), self.kernel.exchange() as exchange:
                await exchange.describe(self.settings)
            kept = messages.mapping(self.kernel.about.get("settings"))
            cwd, env = kept.get("cwd"), messages.mapping(kept.get("env"))
            self.settings = self.settings._replace(
                cwd=cwd if isinstance(cwd, str) else None, env={k: str(v) for k, v in env.items()}
            )

    async def start(self) -> None:
        ticket = Ticket()
        try:
            await self._take_turn(ticket)
            await self._ready()
        finally:
            ticket.done = True
            self._queue.bell.ring()

    async def _begin(self, request: dict[str, Any], stack: contextlib.ExitStack) -> Exchange:
        """Hand a cell over. A kernel that turns out to be gone has not run it, and is replaced."""
        for _ in range(3):
            kernel = await self._ready()
            exchange = stack.enter_context(kernel.cell_exchange())
            stack.push(functools.partial(_cancel, kernel, exchange.tag))
            try:
                exchange.allow(_GRACE)
                await exchange.send(request)
                await exchange.until("queued")
            except (GoneError, Expired):
                kernel.kill()
                continue
            try:
                exchange.allow(request["timeout"] and request["timeout"] + _GRACE)
                await exchange.until("begun")
            except GoneError:
                continue
            except Expired:
                raise self._busy() from None
            if self._interrupted:  # While the kernel was starting.
                kernel.tell("interrupt")
            return exchange
        raise StateError("the kernel keeps ending before it takes a cell", "kernel_failed")

    async def run(
        self, code: str, timeout: float | None, limit: int, silent: bool = False
    ) -> AsyncGenerator[Event, None]:
        request = {"code": code, "silent": silent, "timeout": timeout, "max_output": limit}
        facts: dict[str, object] = {"timeout": f"{timeout or 0:g}", "limit": limit}
        transcript, count, ticket = messages.Transcript(), None, Ticket()
        try:
            await self._take_turn(ticket, timeout)
            with contextlib.ExitStack() as stack:
                exchange = await self._begin({"op": "execute", **request}, stack)
                exchange.allow(timeout and timeout + _GRACE, limit)
                started, self._used = time.monotonic(), True
                try:
                    while (answer := await exchange.read())[0] != "done":
                        if item := transcript.add(*answer):
                            yield item
                    done = messages.decode(answer[1]) or {}
                    error, count = _outcome(done, transcript.error, facts), done.get("count")
                except (GoneError, Expired) as end:
                    await self._end()
                    gone = end if isinstance(end, GoneError) else GoneError("timeout")
                    error = _death(gone, exchange.last_words, facts)
                    self._lost, self._used = True, False
            lost, self._lost = self._lost, False
        finally:
            ticket.done = True
            self._queue.bell.ring()
        yield Execution(
            outputs=transcript.outputs,
            error=error,
            count=count if type(count) is int and 0 <= count < 2**31 else None,
            state_lost=lost,
            duration=time.monotonic() - started,
        )

    def interrupt(self) -> None:
        self._interrupted = True
        if (kernel := self.kernel) and kernel.channel is self._current():
            kernel.tell("interrupt")

    async def _end(self) -> None:
        if self.kernel and (ending := self.kernel.kill()):
            await ending.bell.until(lambda: ending.ended, _GRACE)

    async def restart(self) -> None:
        self._used = self._lost = False
        await self._end()
        if not self._is_my_turn():  # Otherwise it is amid a stream, and the next cell starts one.
            await self.start()

    async def delete(self) -> None:
        self._deleted = True
        await self._end()


def _cancel(kernel: Kernel, tag: str, failure: object, *_: object) -> None:
    if failure and not kernel.killed:
        with contextlib.suppress(PinfoldError):  # It is paused or closed.
            kernel.tell("cancel", tag)


def _failure(cause: str, facts: dict[str, object], traceback: str, more: str = "") -> CellError:
    name, text = _FAILURES[cause]
    return CellError(name=name, value=text.format(**facts) + more, traceback=traceback, cause=cause)


def _outcome(
    done: dict[str, Any], raised: CellError | None, facts: dict[str, object]
) -> CellError | None:
    stopped, status = done.get("stopped"), done.get("status")
    # A cell may catch an interrupt and finish, or finish just before one arrives.
    if stopped in ("timeout", "output_limit") or (stopped == "interrupted" and status != "ok"):
        return _failure(stopped, facts, raised.traceback if raised else "")
    return None if status == "ok" else raised or messages.exception(done)


def _death(gone: GoneError, last_words: dict[str, Any], facts: dict[str, object]) -> CellError:
    cause = gone.cause
    if (stopped := last_words.get("stopped")) in ("timeout", "output_limit", "interrupted"):
        cause = stopped
    code = gone.exit_code or 0
    ending = f"was killed by signal {code - 128}" if code > 128 else f"exited with status {code}"
    return _failure(
        cause if cause in _FAILURES else "kernel_died",
        facts | {"ending": "was restarted or deleted" if cause == "killed" else ending},
        str(last_words.get("log") or ""),
        ". Its variables are gone, and the next cell gets a new kernel.",
    )
