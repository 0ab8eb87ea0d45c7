"""The clock that deadlines go by. It stands still while Pinfold freezes a sandbox to capture it."""

from __future__ import annotations

import time

_RUNNING = float("inf")


class Clock:
    """One thread stops and starts it, and any may read it."""

    def __init__(self) -> None:
        self.state = (0.0, _RUNNING)  # The seconds that it has lost, and when it stopped.

    def now(self) -> float:
        while True:
            lost, stopped = state = self.state
            moment = time.monotonic()
            if state is self.state:  # Or a whole freeze may lie between the two.
                return min(moment, stopped) - lost

    def lost(self) -> float:
        lost, stopped = self.state
        return lost + max(0, time.monotonic() - stopped)

    def stop(self) -> None:
        self.state = (self.state[0], min(self.state[1], time.monotonic()))

    def start(self) -> None:
        self.state = (self.lost(), _RUNNING)
