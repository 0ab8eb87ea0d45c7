"""One implementation for blocking and for asyncio callers.

The library is written as coroutines that suspend only through this module. Under `drive`, they
block the thread here instead of suspending, and so run to their end with no event loop.

A signal handler may raise anything, between any two calls of the caller's thread. So nothing here
catches a built-in exception, and work of several steps is done on another thread, by `offload`.
"""

from __future__ import annotations

import _thread
import sys
import threading
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from time import monotonic
from typing import Any, Generic, Literal, TypeVar

from pinfold.concurrency import cancellation
from pinfold.spec.errors import out_of_descriptors

T = TypeVar("T")

_MOST_WAITS_AWAKE = 4
_DEAF_WHILE_WAITING = sys.platform == "win32"  # There, Ctrl-C does not interrupt a lock.
_NOT_DRIVING = object()


class Expired(Exception):
    """A deadline of our own. It is no TimeoutError, which the caller's signal handler may raise."""


class _Mode(threading.local):
    driver: object = _NOT_DRIVING  # The task, or None, that called `drive`.
    offloaded = False
    depth = 0  # Of calls to `drive`.


_mode = _Mode()


def _task() -> object:
    running = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return sys.modules["asyncio"].current_task() if running and running() else None


def blocking() -> bool:
    """False again in an event loop that the caller's generator or callback runs beneath `drive`."""
    return _mode.driver is _task()


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    before, handled = (_mode.driver, _mode.depth), sys.exception()
    try:
        _mode.driver, _mode.depth = _task(), _mode.depth + 1
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    except Exception as error:
        if clearer := out_of_descriptors(error, handled):
            raise clearer from None
        raise
    finally:
        _mode.driver, _mode.depth = before
        coroutine.close()
    raise RuntimeError("a blocking call was given something that only asyncio can wait for")


def who() -> object:
    """The thread or the task that is running."""
    return threading.get_ident() if blocking() else _task()


class Bell:
    """Wakes threads and tasks alike. It may be rung from any thread."""

    def __init__(self) -> None:
        self._sleepers: dict[Callable[[], object], None] = {}
        self._waits_awake = 0

    def ring(self) -> None:
        for wake in list(self._sleepers):
            try:
                del self._sleepers[wake]  # Not `pop`: a signal's handler may raise after any call.
            except KeyError:
                continue  # Another thread rang first.
            wake()

    async def until(self, ready: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for `ready` to give something true. False if `timeout` passes first."""
        self._waits_awake += 1
        if self._waits_awake > _MOST_WAITS_AWAKE:
            self._waits_awake = 0
            if not blocking():
                import asyncio

                # A sandbox that always has something ready must not keep the loop to itself.
                await asyncio.sleep(0)
        if timeout is None:
            while not ready():
                await self._sleep(ready, None)
            return True
        deadline = monotonic() + timeout
        while not ready():
            if (left := deadline - monotonic()) <= 0:
                return False
            await self._sleep(ready, min(left, 86400))
        return True

    async def _sleep(self, ready: Callable[[], object], timeout: float | None) -> None:
        if not blocking():
            return await self._suspend(ready, timeout)
        if _DEAF_WHILE_WAITING:
            timeout = min(timeout or 0.2, 0.2)
        (lock := _thread.allocate_lock()).acquire()
        self._sleepers[wake := lock.release] = None
        try:
            if not ready():  # Checked again now that a ring would reach us.
                lock.acquire(timeout=-1 if timeout is None else timeout)
        finally:
            self._sleepers.pop(wake, None)
        return None

    async def _suspend(self, ready: Callable[[], object], timeout: float | None) -> None:
        import asyncio

        loop = asyncio.get_running_loop()
        rung = loop.create_future()

        def wake() -> None:
            try:
                loop.call_soon_threadsafe(_settle, rung)
            except RuntimeError:
                pass  # Its event loop is closed.

        timer = None if timeout is None else loop.call_later(timeout, _settle, rung)
        self._sleepers[wake] = None
        try:
            if not ready():
                self._waits_awake = 0
                await rung
        finally:
            self._sleepers.pop(wake, None)
            if timer:
                timer.cancel()


def _settle(future: Any) -> None:
    if not future.done():
        future.set_result(None)


class Ticket:
    """A place in a `Queue`. Give it up in a `finally`: set `done`, then ring the queue's bell."""

    def __init__(self) -> None:
        self.holder = who()
        self.done = False


class Queue:
    """Threads and tasks take turns. Unlike a lock, it blocks no event loop, and an exception from
    a signal handler cannot leave it held, since giving up a turn takes no call."""

    def __init__(self) -> None:
        self._tickets: dict[Ticket, None] = {}
        self.bell = Bell()

    def first(self) -> Ticket | None:
        for ticket in list(self._tickets):
            if not ticket.done:
                return ticket
            self._tickets.pop(ticket, None)
        return None

    async def wait(self, ticket: Ticket, timeout: float | None = None) -> bool:
        self._tickets[ticket] = None
        deadline = monotonic() + (float("inf") if timeout is None else timeout)
        # Each second it looks for itself, in case whoever should have rung was interrupted.
        while not await self.bell.until(
            lambda: self.first() is ticket, min(1, deadline - monotonic())
        ):
            if monotonic() >= deadline:
                return False
        return True


class _Job(Generic[T]):
    def __init__(self, work: Callable[[], T], abandon: Callable[[T], object] | None) -> None:
        self._work, self._abandon = work, abandon
        self.cancellation = cancellation.Cancellation()
        self.bell = Bell()
        self.threads: list[int] = []
        self.results: list[T] = []
        self.errors: list[BaseException] = []
        self.abandoned = False

    def start(self, target: Callable[..., object], *args: object) -> None:
        # In one call of C, so that whatever interrupts us, `threads` says whether it runs.
        start: Callable[..., int] = _thread.start_new_thread
        self.threads.extend(map(start, [copy_context().run], [(target, *args)]))

    def run(self, stoppable: bool) -> None:
        _mode.offloaded = True
        cancellation.this_thread.cancellation = self.cancellation if stoppable else None
        try:
            self.results.append(self._work())
        except BaseException as error:
            self.errors.append(out_of_descriptors(error) or error)
        self.bell.ring()
        if self.abandoned:
            self.tidy()

    def ended(self) -> bool:
        return bool(self.results or self.errors)

    def tidy(self) -> None:
        _mode.offloaded, cancellation.this_thread.cancellation = True, None
        if self.results and (abandon := vars(self).pop("_abandon", None)):  # Only one thread does.
            abandon(self.results[0])


async def offload(
    work: Callable[[], T],
    abandon: Callable[[T], object] | None = None,
    *,
    interrupted: Literal["detach", "stop", "finish"] = "detach",
) -> T:
    """Do blocking work where it holds up no event loop, and no signal handler can cut it short.

    It gets a thread of its own, as a shared pool could be filled by calls that wait on each other.
    If the caller is cancelled or interrupted, any result goes to `abandon`, and the work

    - with "detach", goes on to its end;
    - with "stop", fails at its next `concurrency.cancellation` point, and cleans up;
    - with "finish", ends before the caller gets its exception, unless a second one comes.
    """
    # A signal handler's call may be amid another, whose locks only this thread can re-enter.
    if (_mode.offloaded or _mode.depth > 1 or sys.is_finalizing()) and blocking():
        return work()
    job = _Job(work, abandon)
    try:
        try:
            job.start(job.run, interrupted == "stop")
        except RuntimeError as error:
            if job.threads or "new thread" not in str(error):
                raise
            return work()  # There is none to be had, as in an exit handler of Python 3.12.
        await job.bell.until(job.ended)
    except BaseException as error:
        job.abandoned = True
        job.cancellation.cancel()
        if abandon and job.results:
            job.start(job.tidy)
        if interrupted == "finish" and job.threads and not isinstance(error, GeneratorExit):
            await job.bell.until(job.ended)
        raise
    if job.errors:
        raise job.errors.pop()
    return job.results[0]
