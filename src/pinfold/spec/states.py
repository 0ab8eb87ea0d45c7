"""The life of a sandbox, wherever it lives. Every change of state is looked up in one table.

- A sandbox is `created` until it first runs, and again while a rollback replaces its files.
- A `paused` one keeps its processes. A `stopped` one keeps only its files, and can start again.
- It can be removed in any state. It is then `gone`, and nothing follows that.
"""

from __future__ import annotations

from enum import StrEnum


class State(StrEnum):
    CREATED = "created"
    RUNNING = "running"
    PAUSED = "paused"
    STOPPED = "stopped"
    GONE = "gone"


class Transition(StrEnum):
    START = "start"
    PAUSE = "pause"
    RESUME = "resume"
    ROLL_BACK = "roll back"
    STOP = "stop"
    REMOVE = "remove"


_S, _T = State, Transition
TRANSITIONS: dict[Transition, dict[State, State]] = {
    _T.START: {_S.CREATED: _S.RUNNING, _S.STOPPED: _S.RUNNING},
    _T.PAUSE: {_S.RUNNING: _S.PAUSED},
    _T.RESUME: {_S.PAUSED: _S.RUNNING},
    _T.ROLL_BACK: dict.fromkeys((_S.RUNNING, _S.PAUSED, _S.STOPPED), _S.CREATED),
    _T.STOP: dict.fromkeys((_S.RUNNING, _S.PAUSED), _S.STOPPED),
    _T.REMOVE: dict.fromkeys((_S.CREATED, _S.RUNNING, _S.PAUSED, _S.STOPPED), _S.GONE),
}
