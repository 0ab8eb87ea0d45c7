"""The review of a named sandbox, from its client's side. `reviewing` is the daemon's."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from pinfold.backends.local.review import AsyncReview
from pinfold.spec.errors import StateError
from pinfold.spec.values import Change


class NamedReview(AsyncReview):
    """It stops the sandbox. What is not applied stays in it."""

    def __init__(self, ask: Callable[..., tuple[Any, list[int]]]) -> None:
        self._ask, self._applied = ask, False
        shown, (self._diff,) = ask()
        self._seen = shown["seen"]
        self.changes = [Change(*each) for each in shown["changes"]]

    def __del__(self) -> None:
        if hasattr(self, "_diff"):
            os.close(self._diff)

    def _diff_file(self) -> str:
        return f"/proc/self/fd/{self._diff}"

    def _apply(self) -> list[str]:
        if self._applied:
            raise StateError("these changes have been applied", "already_applied")
        skipped: list[str] = self._ask(apply={"seen": self._seen})[0]
        self._applied = True
        return skipped
