"""Sandboxes' network logs on disk, where they outlast the server. Each event is a line of JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from contextlib import suppress

from pinfold.network.verdict_log import VerdictLog
from pinfold.spec.network import NetworkEvent

_FORMAT = 1
_SLACK = 20_000  # Lines beyond those that the log still has, after which a file is written anew.


class NetworkLogs:
    """A full disk costs only the log's latest events."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._saved: dict[str, tuple[int, int]] = {}  # The log's count then, and the file's lines.

    def is_behind(self, id: str, log: VerdictLog) -> bool:
        return log.count != self._saved.get(id, (0, 0))[0]

    def save(self, id: str, log: VerdictLog) -> None:
        events, (count, lines) = log.read(), self._saved.get(id, (0, 0))
        total, path = len(events) + events.dropped, f"{self._folder}/{id}"
        adds = 0 < lines <= len(events) + _SLACK and total - count <= len(events) // 2
        rows = [vars(each) for each in events[len(events) - (total - count) if adds else 0 :]]
        head = [] if adds else [{"format": _FORMAT, "dropped": events.dropped}]
        self._saved[id] = total, 0
        with suppress(OSError):
            os.makedirs(self._folder, 0o700, exist_ok=True)
            with open(path if adds else f"{path}.new", "a" if adds else "w") as file:
                file.writelines(json.dumps(row) + "\n" for row in head + rows)
            if not adds:
                os.rename(f"{path}.new", path)
            self._saved[id] = total, lines * adds + len(rows)

    def restore(self, id: str, log: VerdictLog) -> None:
        """As far as the file can be read."""
        events, dropped = [], 0
        with (
            suppress(OSError, ValueError, TypeError, LookupError),
            open(f"{self._folder}/{id}") as file,
        ):
            if (head := json.loads(file.readline()))["format"] == _FORMAT:
                dropped = int(head["dropped"])
                for row in map(json.loads, file):
                    events.append(NetworkEvent(**row | {"secrets": tuple(row["secrets"])}))
        log.put_before(events, dropped)
        self._saved[id] = dropped + len(events), 0

    def remove(self, id: str) -> None:
        self._saved.pop(id, None)
        with suppress(OSError):
            os.unlink(f"{self._folder}/{id}")

    def keep_only(self, ids: Collection[str]) -> None:
        for name in os.listdir(self._folder) if os.path.isdir(self._folder) else ():
            if name not in ids:
                self.remove(name)
