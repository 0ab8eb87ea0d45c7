"""The life of a sandbox. Every change of state is checked against this one table."""

from __future__ import annotations

from enum import StrEnum

from pinfold.spec.errors import StateError


class State(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    PAUSING = "Pausing"
    PAUSED = "Paused"
    RESUMING = "Resuming"
    STOPPING = "Stopping"
    TERMINATED = "Terminated"
    FAILED = "Failed"


NEXT: dict[State, set[State]] = {
    State.PENDING: {State.RUNNING, State.STOPPING, State.FAILED},
    # A rollback goes back to Pending.
    State.RUNNING: {State.PAUSING, State.PENDING, State.STOPPING, State.FAILED},
    State.PAUSING: {State.PAUSED, State.RUNNING, State.STOPPING, State.FAILED},
    State.PAUSED: {State.RESUMING, State.PENDING, State.STOPPING, State.FAILED},
    State.RESUMING: {State.RUNNING, State.PAUSED, State.STOPPING, State.FAILED},
    State.STOPPING: {State.TERMINATED, State.FAILED},
    State.TERMINATED: set(),
    State.FAILED: set(),
}
ENDED = frozenset(state for state, following in NEXT.items() if not following)


def check_move(old: State, new: State) -> None:
    if new not in NEXT[old]:
        raise StateError(f"a sandbox that is {old} cannot become {new}", "invalid_state")
