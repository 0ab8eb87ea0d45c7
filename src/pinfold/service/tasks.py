"""Work that goes on after the call that began it has returned."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from pinfold.spec.errors import PinfoldError, out_of_descriptors

T = TypeVar("T")

# How long a call waits for slow work before it answers that the work is under way. Clients give
# up after 30 s.
PATIENCE = 20

log = logging.getLogger("pinfold.service")


class Tasks:
    """Owns tasks. Unlike in a TaskGroup, one that fails is logged and the others run on."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._done)
        return task

    def keep(self, loop: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run a loop that the server cannot do without, and begin it again if it fails."""

        async def again() -> None:
            while True:
                try:
                    return await loop()
                except Exception:
                    log.exception("background work failed, and begins again")
                await asyncio.sleep(1)

        self.spawn(again())

    def _done(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("background work failed", exc_info=error)

    async def cancel(self) -> None:
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)


def explained(error: Exception) -> PinfoldError:
    """`error` as a caller may see it. Anything unforeseen goes to the log alone."""
    error = out_of_descriptors(error) or error
    if isinstance(error, PinfoldError):
        return error
    log.error("unexpected failure", exc_info=error)
    return PinfoldError("the server failed; its log has the cause")


async def race(*work: Coroutine[Any, Any, object]) -> None:
    """Run until the first ends, with its error if it has one."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
