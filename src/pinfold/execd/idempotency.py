"""Every action happens at most once.

An id is in one of four states. *Free*: never used, or its request was refused. *Running*: a repeat
waits for the outcome. *Recorded*: a repeat gets the outcome again. *Spent*: the record was dropped
to save memory, and a repeat is refused. Nothing leads from spent back to free.
"""

from __future__ import annotations

from pinfold.protocol import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pinfold.execd.link import Responder

MAX_RECORDS = 4096
MAX_BYTES = 8 << 20
MAX_RUNS = 65536


class Spent:
    """A set of ids, as sorted runs. When it is full it errs towards refusing."""

    def __init__(self) -> None:
        self._runs: list[tuple[int, int]] = []

    def _after(self, action: int) -> int:
        low, high = 0, len(self._runs)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self._runs[middle][0] <= action else (low, middle)
        return low

    def __contains__(self, action: int) -> bool:
        at = self._after(action)
        return at > 0 and action <= self._runs[at - 1][1]

    def add(self, action: int) -> None:
        if action in self:
            return
        runs, at = self._runs, self._after(action)
        first = last = action
        if at < len(runs) and runs[at][0] == action + 1:
            last = runs.pop(at)[1]
        if at > 0 and runs[at - 1][1] == action - 1:
            at -= 1
            first = runs.pop(at)[0]
        runs.insert(at, (first, last))
        if len(runs) > MAX_RUNS:
            self._close_gaps()

    def _close_gaps(self) -> None:
        runs = self._runs
        gaps = sorted(runs[i + 1][0] - runs[i][1] for i in range(len(runs) - 1))
        widest = gaps[len(gaps) // 64]
        self._runs = runs[:1]
        for first, last in runs[1:]:
            if first - self._runs[-1][1] <= widest:
                first = self._runs.pop()[0]
            self._runs.append((first, last))


class ActionRecord:
    __slots__ = ("fingerprint", "keep", "replay", "size")

    def __init__(self, fingerprint: int, keep: bool) -> None:
        self.fingerprint = fingerprint
        self.keep = keep
        self.replay: Callable[[Responder[Any]], None] | None = None
        self.size = 0


class IdempotencyTable:
    def __init__(self, dropped: Callable[[int], object]) -> None:
        self._dropped = dropped
        self._running: dict[int, ActionRecord] = {}
        self._recorded: dict[int, ActionRecord] = {}
        self._bytes = 0
        self._spent = Spent()

    def find(self, action: int, fingerprint: int) -> ActionRecord | None:
        """The entry that answers a repeat, or None when the id is free."""
        if action == 0:
            raise Refusal("invalid_argument", "an action needs an id other than 0")
        entry = self._running.get(action) or self._recorded.get(action)
        if entry is None and action in self._spent:
            raise Refusal("id_expired", f"id {action} is too old to answer, and will not run again")
        if entry and entry.fingerprint != fingerprint:
            raise Refusal("id_conflict", f"id {action} was already used for a different request")
        return entry

    def begin(self, action: int, fingerprint: int, keep: bool) -> ActionRecord:
        entry = self._running[action] = ActionRecord(fingerprint, keep)
        return entry

    def hand_over(self, action: int, replay: Callable[[Responder[Any]], None]) -> None:
        self._running[action].replay = replay

    def free(self, action: int) -> None:
        del self._running[action]

    def record(self, action: int, size: int) -> None:
        entry = self._running.pop(action)
        if not entry.keep:
            return self._spend(action)
        entry.size = size
        self._recorded[action] = entry
        self._bytes += size
        while len(self._recorded) > MAX_RECORDS or self._bytes > MAX_BYTES:
            oldest = next(iter(self._recorded))
            self._bytes -= self._recorded.pop(oldest).size
            self._spend(oldest)
        return None

    def _spend(self, action: int) -> None:
        self._spent.add(action)
        self._dropped(action)
