"""A list of changes, grouped into what a person decides on. No I/O."""

from __future__ import annotations

import stat
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from pinfold.backends.local.review import is_git_data
from pinfold.rootfs.tool_config import is_obeyed
from pinfold.spec.errors import printable
from pinfold.trees.tree import lineage

_FEW = 20  # So few ignored files are shown like any others.
_LOOSE = "\0"  # The group of the ignored files that lie among others.
_KINDS = ("added", "changed", "removed")


@dataclass
class Item:
    """A file, a git directory, or with `folded` many ignored files."""

    name: str
    paths: list[str] = field(default_factory=list)
    folded: bool = False


class Summary:
    """`ignored` has the outermost paths that git ignores. What is `tracked` is never folded."""

    def __init__(
        self,
        changes: list[tuple[str, str]],
        modes: dict[str, int],
        ignored: set[str],
        tracked: set[str],
        conflicts: set[str],
    ) -> None:
        self._kinds, self._modes, self.conflicts = dict(changes), modes, conflicts
        parents = {path.rpartition("/")[0] for path in self._kinds}
        # A directory that comes or goes with its files is no decision of its own.
        self._implied = {
            path for path in parents if self._kinds.get(path) in ("added", "removed")
        } & {path for path in parents if self._is_folder(path)}
        groups: dict[str, list[str]] = {}
        for path in self._kinds:
            if path not in self._implied:
                top = next((p for p in reversed(lineage(path)) if p in ignored), "")
                if path in tracked or is_obeyed(path) or (top and is_obeyed(top)):
                    top = ""
                groups.setdefault(top, []).append(path)
        self._ignored: set[str] = set()
        singles, folded = groups.pop("", []), []
        for top in [top for top, paths in groups.items() if len(paths) <= _FEW]:
            groups.setdefault(_LOOSE, []).extend(groups.pop(top))
        for top, paths in groups.items():
            if len(paths) > _FEW:
                folded.append(Item(top if top == _LOOSE else f"{top}/", paths, True))
            else:
                singles += paths
                self._ignored.update(paths)
        items: dict[str, Item] = {}
        for path in singles:
            name = self._group(path)
            items.setdefault(name, Item(name)).paths.append(path)
        self.items = sorted([*items.values(), *folded], key=self._rank)

    def _is_folder(self, path: str) -> bool:
        return stat.S_ISDIR(self._modes.get(path, 0))

    def _group(self, path: str) -> str:
        for above in reversed(lineage(path)):
            if above.rpartition("/")[2] == ".git" and (above != path or self._is_folder(path)):
                return f"{above}/"
            if above in self._kinds and not self._is_folder(above):  # It replaces a directory.
                return above
        return path + "/" * self._is_folder(path)

    def _is_git(self, item: Item) -> bool:
        return f"/{item.name}".endswith("/.git/")

    def _rank(self, item: Item) -> tuple[bool, bool, str]:
        """What must not be missed comes first, in case the list is cut."""
        return not is_obeyed(item.name), not (item.folded or self._is_git(item)), item.name

    def paths(self, items: list[Item], after: list[Item] | None = None) -> list[str]:
        """All that applying these takes, if those of `after` have been applied."""
        found = {path for item in items for path in item.paths}
        done = {path for item in after or () for path in item.paths}
        others = self._kinds.keys() - self._implied - found - done
        stay = {above for path in others for above in lineage(path)[1:]}
        for above in {above for path in found for above in lineage(path)[1:]} & self._kinds.keys():
            if not (self._kinds[above] == "removed" and above in stay):
                found.add(above)
        return sorted(found)

    def _counts(self, paths: list[str]) -> str:
        counts = Counter(self._kinds[path] for path in paths)
        return ", ".join(f"{counts[kind]:,} {kind}" for kind in _KINDS if counts[kind])

    def totals(self) -> str:
        shown = [path for item in self.items if not item.folded for path in item.paths]
        data = sum(map(is_git_data, shown))
        folded = sum(len(item.paths) for item in self.items if item.folded)
        parts = [self._counts([path for path in shown if not is_git_data(path)])]
        parts += [f"{folded:,} that git ignores, not shown"] * bool(folded)
        parts += [f"{data:,} in git's history and index, not shown"] * bool(data)
        return ", ".join(filter(None, parts))

    def _is_program(self, path: str) -> bool:
        mode = self._modes.get(path, 0)
        return self._kinds[path] != "removed" and stat.S_ISREG(mode) and bool(mode & 0o111)

    def needs_care(self, item: Item) -> bool:
        """Applying it would overwrite the host's work, or change what a tool there does."""
        return is_obeyed(item.paths[0]) or not self.conflicts.isdisjoint(item.paths)

    def row(self, item: Item) -> str:
        kind, name, notes = self.describe(item)
        return f"  {kind:8} {printable(name, 300)}" + (f"  ({'; '.join(notes)})" if notes else "")

    def describe(self, item: Item) -> tuple[str, str, list[str]]:
        """Its kind, its name, and what to note about it."""
        first, name, notes = item.paths[0], item.name, []
        if item.folded or self._is_git(item):
            kind = "ignored" if item.folded else "git"
            name = "other ignored files" if item.name == _LOOSE else name
            notes.append(self._counts(item.paths))
            if programs := sum(map(self._is_program, item.paths)):
                notes.append(f"{programs:,} executable")
        else:
            kind = self._kinds[first]
            notes += ["A TOOL ON YOUR HOST OBEYS IT"] * is_obeyed(first)
            notes += ["ignored by git"] * (first in self._ignored)
            notes += ["executable"] * self._is_program(first)
            notes += ["symbolic link"] * stat.S_ISLNK(self._modes.get(first, 0))
        notes += ["also changed on the host"] * (not self.conflicts.isdisjoint(item.paths))
        return kind, name, notes

    def rows(self, most: int | None) -> list[str]:
        rows = [*map(self.row, self.items[:most])]
        left = len(self.items) - len(rows)
        return rows + [f"  and {left:,} more, which the diff lists"] * bool(left)

    def names(self, items: list[Item]) -> Iterator[str]:
        """A row for each file of these."""
        return (self.row(Item(path, [path])) for item in items for path in item.paths)
