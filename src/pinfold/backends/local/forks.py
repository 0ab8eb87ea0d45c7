"""Many forks of one capture."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from pinfold.backends.base import Handle, Saved
from pinfold.concurrency import cancellation

H = TypeVar("H", bound=Handle)

_MOST_AT_ONCE = 8  # The keeper has one thread, and more would only queue for it.


class ForkSource(NamedTuple, Generic[H]):
    """`new` gives a fork that has not started. Each must start before `saved` is deleted."""

    saved: Saved
    new: Callable[[], H]

    def start(self, count: int) -> list[H]:
        """Start them side by side, all or none, and delete `saved`."""
        try:
            return _start_all([self.new() for _ in range(count)])
        finally:
            self.saved.delete()


def _start_all(forks: list[H]) -> list[H]:
    waiting = iter(forks)
    failures: list[BaseException] = []

    def work() -> None:
        try:
            while not failures and (fork := next(waiting, None)):
                cancellation.check()
                fork.start()
        except BaseException as error:
            failures.append(error)

    helpers = []
    for _ in range(min(len(forks), len(os.sched_getaffinity(0)) + 1, _MOST_AT_ONCE) - 1):
        try:
            (helper := threading.Thread(target=work, name="pinfold-fork")).start()
        except RuntimeError:  # There is no thread to be had, so the others do its share.
            break
        helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if failures:
        for fork in forks:
            fork.close()
        raise failures[0]
    return forks
