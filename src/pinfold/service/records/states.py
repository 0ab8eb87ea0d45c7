"""The life of a sandbox. Every change of state is checked against this one table."""

from __future__ import annotations

from enum import StrEnum

from pinfold.spec.errors import StateError


class Status(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    PAUSING = "Pausing"
    PAUSED = "Paused"
    RESUMING = "Resuming"
    STOPPING = "Stopping"
    TERMINATED = "Terminated"
    FAILED = "Failed"


NEXT: dict[Status, set[Status]] = {
    Status.PENDING: {Status.RUNNING, Status.STOPPING, Status.FAILED},
    # A rollback goes back to Pending.
    Status.RUNNING: {Status.PAUSING, Status.PENDING, Status.STOPPING, Status.FAILED},
    Status.PAUSING: {Status.PAUSED, Status.RUNNING, Status.STOPPING, Status.FAILED},
    Status.PAUSED: {Status.RESUMING, Status.PENDING, Status.STOPPING, Status.FAILED},
    Status.RESUMING: {Status.RUNNING, Status.PAUSED, Status.STOPPING, Status.FAILED},
    Status.STOPPING: {Status.TERMINATED, Status.FAILED},
    Status.TERMINATED: set(),
    Status.FAILED: set(),
}
ENDED = frozenset(state for state, following in NEXT.items() if not following)


def check_move(old: Status, new: Status) -> None:
    if new not in NEXT[old]:
        raise StateError(f"a sandbox that is {old} cannot become {new}", "invalid_state")
