"""What has happened lately, for those who follow it."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Mapping

from pinfold.api.docker.schema import Json

MAX_EVENTS = 4096
MAX_EVENT_BYTES = 16 << 20  # Of all their attributes.


class Events:
    def __init__(self) -> None:
        self._kept: deque[tuple[Json, int]] = deque()
        self._bytes = 0
        self._changed = threading.Condition()
        self.count = 0

    def add(self, kind: str, action: str, id: str, attributes: Mapping[str, str]) -> None:
        now, action = time.time_ns(), action[:1000]
        event: Json = {"Type": kind, "Action": action, "scope": "local"}
        event |= {"Actor": {"ID": id, "Attributes": dict(attributes)}}
        event |= {"time": now // 10**9, "timeNano": now}
        if kind in ("container", "image"):
            event |= {"status": action, "id": id}
        if kind == "container":
            event["from"] = attributes["image"]
        size = sum(len(key) + len(value) + 100 for key, value in attributes.items())
        with self._changed:
            self._kept.append((event, size))
            self._bytes += size
            while len(self._kept) > MAX_EVENTS or self._bytes > MAX_EVENT_BYTES:
                self._bytes -= self._kept.popleft()[1]
            self.count += 1
            self._changed.notify_all()

    def after(self, count: int, seconds: float) -> tuple[list[Json], int]:
        """Those that are kept of all but the first `count`, and how many there have been."""
        with self._changed:
            self._changed.wait_for(lambda: self.count > count, seconds)
            new = min(self.count - count, len(self._kept))
            return [self._kept[-back][0] for back in range(new, 0, -1)], self.count
