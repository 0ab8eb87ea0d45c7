"""Fresh sandboxes from one snapshot. They start and close while other items run."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from pinfold.client.blocking import Sandbox
from pinfold.spec.errors import StateError


class Forks:
    def __init__(self, jobs: int) -> None:
        self._ahead = jobs + 1
        self._threads = ThreadPoolExecutor(self._ahead, "pinfold-forks")
        self._lock = threading.RLock()
        self._coming: deque[Future[Sandbox]] = deque()
        self._live: set[Sandbox] = set()
        self._closing: list[Future[None]] = []
        self._wanted = 0
        self._stopped = False

    def supply(self, make: Callable[[], Sandbox], count: int) -> None:
        with self._lock:
            self._make, self._wanted = make, count
            self._order()

    def _order(self) -> None:
        # Closing shares the threads and is first in their queue, so it never falls far behind.
        while self._wanted and len(self._coming) < self._ahead and not self._stopped:
            self._wanted -= 1
            self._coming.append(self._threads.submit(self._make))

    def take(self) -> Sandbox:
        with self._lock:
            coming = self._coming.popleft() if self._coming else None
            self._order()
        return coming.result() if coming else self._make()

    @contextmanager
    def using(self, box: Sandbox) -> Iterator[Sandbox]:
        """Own a sandbox, so that `interrupt` reaches it and it is closed afterwards."""
        try:
            with self._lock:
                if self._stopped:
                    raise StateError("the recording was stopped")
                self._live.add(box)
            yield box
        finally:
            with self._lock:
                self._live.discard(box)
                self._closing = [f for f in self._closing if not f.done() or f.exception()]
                self._closing.append(self._threads.submit(box.close))

    def interrupt(self) -> None:
        with self._lock:
            self._stopped = True
            live = list(self._live)
        for box in live:
            box.close()

    def close(self) -> None:
        self.interrupt()
        self._threads.shutdown()
        while self._coming:
            if (unused := self._coming.popleft()).exception() is None:
                unused.result().close()
        for closing in self._closing:
            closing.result()
