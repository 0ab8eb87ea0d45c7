"""The states of `spec.states` under the names that records and clients have for them."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum
from itertools import pairwise

from pinfold.spec.errors import StateError
from pinfold.spec.states import TRANSITIONS, State, Transition


class Status(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    PAUSING = "Pausing"
    PAUSED = "Paused"
    RESUMING = "Resuming"
    STOPPING = "Stopping"
    TERMINATED = "Terminated"
    FAILED = "Failed"


# A server stops no sandbox but to remove it. One that is gone may instead have Failed.
_AT_REST = {
    State.CREATED: Status.PENDING,
    State.RUNNING: Status.RUNNING,
    State.PAUSED: Status.PAUSED,
    State.GONE: Status.TERMINATED,
}
_UNDER_WAY = {
    Transition.PAUSE: Status.PAUSING,
    Transition.RESUME: Status.RESUMING,
    Transition.REMOVE: Status.STOPPING,
}
ENDED = frozenset((Status.TERMINATED, Status.FAILED))


def _moves() -> Iterator[tuple[Status, Status]]:
    for transition, table in TRANSITIONS.items():
        for old, new in table.items():
            if old in _AT_REST and new in _AT_REST:
                path = _AT_REST[old], _UNDER_WAY.get(transition), _AT_REST[new]
                yield from pairwise(status for status in path if status)
    for status in set(Status) - ENDED:
        yield status, Status.FAILED
    yield from ((Status.PAUSING, Status.STOPPING), (Status.RESUMING, Status.STOPPING))


# A pause or a resume that fails goes back to where it began.
MOVES = {*_moves(), (Status.PAUSING, Status.RUNNING), (Status.RESUMING, Status.PAUSED)}


def check_move(old: Status, new: Status) -> None:
    if (old, new) not in MOVES:
        raise StateError(f"a sandbox that is {old} cannot become {new}", "invalid_state")
