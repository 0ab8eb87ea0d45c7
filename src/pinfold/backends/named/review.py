"""The review of a named sandbox. Its changes are read in place, while nothing can start it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from pinfold.backends.local.pending import Pending
from pinfold.backends.local.review import AsyncReview
from pinfold.keeper import scratch
from pinfold.spec.values import Change


class _Stored(Pending):
    def __init__(self, name: str, fields: list[Any], settle: Callable[[list[str]], object]) -> None:
        super().__init__(*fields)
        self._name, self._settle = name, settle

    def keep(self, paths: Collection[str]) -> str:
        if len(paths) < len(self.changes):
            self._settle([*paths])
        return self._name

    def forget(self) -> None:
        self._settle([])

    def way_back(self, id: str) -> str:
        return f"what was not applied stays in the sandbox: pinfold apply {id}"


class NamedReview(AsyncReview):
    """`settle` is given the paths that are still undecided. `check` raises once it is too late."""

    def __init__(
        self,
        name: str,
        fields: list[Any],
        settle: Callable[[list[str]], object],
        check: Callable[[], object],
    ) -> None:
        self._pending, self._check = _Stored(name, fields, settle), check
        self._applied, self._scratch = False, ""
        self.changes = [Change(*each) for each in self._pending.changes]  # type: ignore[arg-type]

    @property
    def pending(self) -> Pending:
        return self._pending

    def _diff_file(self) -> str:
        self._check()
        self._scratch = self._scratch or scratch.new()
        return self._diff_in(self._scratch)

    def _apply(self) -> list[str]:
        skipped = self._apply_once()
        self._pending.forget()
        return skipped

    def close(self) -> None:
        if self._scratch:
            scratch.discard(self._scratch)
