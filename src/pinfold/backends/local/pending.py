"""Changes that the host has not been given, from a sandbox under review or kept from one."""

from __future__ import annotations

import os
import stat
from collections.abc import Collection

from pinfold.host.keeper_client import owner
from pinfold.host.state import state_dir
from pinfold.rootfs import held, reviews
from pinfold.rootfs.git.ignored import ignored
from pinfold.trees.apply import apply
from pinfold.trees.changes import Changes
from pinfold.trees.diff import describe, render_diff
from pinfold.trees.index import Index, stamp
from pinfold.trees.remove import remove_tree


class Pending:
    """`stack` has the new version of each of `changes` to the host's directory `source`."""

    def __init__(
        self,
        source: str,
        stack: list[str],
        changes: Changes,
        protected: list[str],
        since: int,
        index: str | None = None,
    ) -> None:
        self.source, self.changes = source, changes
        self._stack, self._protected, self._since, self._index = stack, protected, since, index

    def fields(self) -> list[object]:
        """Its arguments, as plain data."""
        return [self.source, self._stack, self.changes, self._protected, self._since, self._index]

    def _of(self, paths: Collection[str]) -> Changes:
        wanted = set(paths)
        return [change for change in self.changes if change[0] in wanted]

    def survey(self, bench: str) -> tuple[dict[str, int], set[str]]:
        """Each path's mode, and the outermost paths that git ignores."""
        paths = [path for path, _ in self.changes]
        modes, rules = owner(describe, [self.source], self._stack, self.changes)
        folders = {path for path, mode in modes.items() if stat.S_ISDIR(mode)}
        return modes, ignored(self.source, bench, rules, paths, folders)

    def write_diff(self, paths: Collection[str], out: str) -> None:
        open(out, "wb").close()  # Ours, whoever writes it.
        owner(render_diff, [self.source], self._stack, self._of(paths), out)

    def conflicts(self) -> set[str]:
        """The files that the host has changed since the sandbox saw them."""
        found, index = set(), Index.load(self._index) if self._index else None
        for path, kind in self.changes:
            try:
                info = os.lstat(f"{self.source}/{path}")
            except OSError:
                found.update([path] * (kind == "changed"))
                continue
            seen = (index.get(path) or ())[:5] == stamp(info)[:5] if index else None
            newer = info.st_ctime_ns > self._since if seen is None else not seen
            if newer and not stat.S_ISDIR(info.st_mode):
                found.add(path)
        return found

    def apply(self, paths: Collection[str], overwrite: bool = False) -> list[str]:
        """Gives the paths that were left alone."""
        options = {"protected": self._protected, "expected_index": not overwrite and self._index}
        left = owner(apply, self._stack, self.source, self._of(paths), **options)
        held.accept(state_dir(), self.source, sorted(set(paths) - set(left)))
        return left

    def keep(self, paths: Collection[str]) -> str:
        """Store these for later, and give the id."""
        stored = self._stack, self._of(paths), self._protected, self._since
        return owner(reviews.keep, state_dir(), self.source, *stored)

    def way_back(self, id: str) -> str:
        """What the user is told, given the id from `keep`."""
        return f"what was not applied is kept for {reviews.MAX_DAYS} days: pinfold review {id}"

    def forget(self) -> None:
        """Nothing of it is wanted any more. A sandbox's go with the sandbox."""


class KeptPending(Pending):
    def __init__(self, kept: reviews.Kept) -> None:
        super().__init__(kept.source, [kept.files], kept.changes, kept.protected, kept.since)
        self._kept = kept

    def keep(self, paths: Collection[str]) -> str:
        self._kept._replace(changes=self._of(paths)).save()
        return self._kept.id

    def forget(self) -> None:
        os.unlink(f"{self._kept.folder}/review.json")
        owner(remove_tree, self._kept.folder)
