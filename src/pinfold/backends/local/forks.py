"""Many forks of one capture."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from pinfold.concurrency import cancellation

if TYPE_CHECKING:
    from pinfold.backends.base import Saved
    from pinfold.backends.local.handle import LocalHandle

_MOST_AT_ONCE = 8  # The keeper has one thread, and more would only queue for it.


class ForkSource(NamedTuple):
    """`new` gives a fork that has not started. Each must start before `saved` is deleted."""

    saved: Saved
    new: Callable[[], LocalHandle]

    def start(self, count: int) -> list[LocalHandle]:
        """Start them side by side, all or none, and delete `saved`."""
        try:
            return _start_all([self.new() for _ in range(count)])
        finally:
            self.saved.delete()


def _start_all(forks: list[LocalHandle]) -> list[LocalHandle]:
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
