"""What differs between two stacks, or between a plain folder and its index."""

from __future__ import annotations

import os
import stat

from pinfold.spec.errors import FileError
from pinfold.trees.content import same_content
from pinfold.trees.failures import UNLESS_GONE, Explaining, failure
from pinfold.trees.index import Index, scan, stamp
from pinfold.trees.scaffold import Scaffold, hide_scaffold
from pinfold.trees.stack import Forest, StackEntry, lookup, names_in, resolve, survey
from pinfold.trees.tree import DiskTree, join

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

Changes = list[tuple[str, str]]


def changes(
    before: list[str],
    after: list[str],
    *,
    overlay: bool = True,
    scaffold: Scaffold = (),
    previous: tuple[str, str] | None = None,
) -> Changes:
    """Each path that is "added", "changed" or "removed", sorted. Shared layers are not listed.

    Type, mode, link target and content count; times, owners and attributes do not. The top of
    `after` may be a live tree: `overlay`, `scaffold` and `previous` describe it as for `capture`.
    """
    found: Changes = []
    folder = ""
    try:
        with Forest() as forest:
            new = forest.stack(after, overlay)
            if new:
                hide_scaffold(new[0], scaffold)
            judge = _Judge(new[0] if new else None, previous)
            pending = [("", forest.stack(before), new)]
            while pending:
                folder, old, new = pending.pop()
                for name, was, now in _pairs(folder, old, new):
                    path = join(folder, name)
                    if was is None or now is None:
                        found.append((path, "added" if now else "removed"))
                    elif not judge.same(path, was, now):
                        found.append((path, "changed"))
                    inside = (was.layers if was else [], now.layers if now else [])
                    if inside[0] != inside[1]:
                        pending.append((path, *inside))
    except OSError as error:
        raise failure(error, "compare", error.filename or folder or ".") from None
    return sorted(found)


def differences(before: str, after: str, paths: Collection[str]) -> Changes:
    """As `changes`, for only these paths of two plain folders."""
    found, judge = [], _Judge(None, None)
    with Forest() as forest:
        old, new = (lookup([forest.tree(top, overlay=False)], paths) for top in (before, after))
        for path in sorted(paths):
            if (path in old) != (path in new):
                found.append((path, "added" if path in new else "removed"))
            elif path in old and not judge.same(path, old[path], new[path]):
                found.append((path, "changed"))
    return found


def _pairs(
    folder: str, old: list[DiskTree], new: list[DiskTree]
) -> list[tuple[str, StackEntry | None, StackEntry | None]]:
    """Both versions of each name that a layer on only one side has a say in."""
    old, new = survey(old, folder)[0], survey(new, folder)[0]
    shared = 0
    while shared < min(len(old), len(new)) and old[-1 - shared] is new[-1 - shared]:
        shared += 1
    names = names_in(old[: len(old) - shared] + new[: len(new) - shared], folder)
    was, now = resolve(old, folder, names), resolve(new, folder, names)
    return [(name, was.get(name), now.get(name)) for name in was.keys() | now.keys()]


class _Judge:
    def __init__(self, live: DiskTree | None, previous: tuple[str, str] | None) -> None:
        self._live = live
        self._captured = ""
        self._index: Index | None = None
        if previous:
            try:
                self._index = Index.load(previous[1])
            except FileError:
                return  # It would only have saved reading.
            self._captured = os.path.normpath(previous[0])

    def same(self, path: str, was: StackEntry, now: StackEntry) -> bool:
        old, new = was.info, now.info
        if old.st_mode != new.st_mode:
            return False
        if stat.S_ISDIR(new.st_mode) or os.path.samestat(old, new):
            return True
        if not stat.S_ISREG(new.st_mode) and not stat.S_ISLNK(new.st_mode):
            return old.st_rdev == new.st_rdev
        if old.st_size != new.st_size:
            return False
        indexed = now.tree is self._live and was.tree.path == self._captured
        if indexed and self._index and self._index.unchanged(now.tree, path, stamp(new)):
            return True
        with UNLESS_GONE:
            if stat.S_ISLNK(new.st_mode):
                return was.tree.readlink(path) == now.tree.readlink(path)
            with was.tree.open_file(path) as one, now.tree.open_file(path) as other:
                return same_content(one, other)
        return False


def changes_since_index(index_path: str, live: str, *, scaffold: Scaffold = ()) -> Changes:
    """As `changes`, for a plain folder of which only an index is left.

    With no old content to compare, a file that was touched or rewritten counts as changed.
    """
    index = Index.load(index_path)
    found: Changes = []
    with Explaining("compare", str(live)), DiskTree(live, overlay=False) as tree:
        hide_scaffold(tree, scaffold)
        folders = scan(tree, index)
        for folder, stamps in folders.items():
            for name, now in stamps.items():
                path = join(folder, name)
                if not index.unchanged(tree, path, now):
                    found.append((path, "changed" if index.get(path) else "added"))
    ours = {path.strip("/") for path in scaffold[1]} if scaffold else set()
    for folder, stamps in index.folders.items():
        paths = [join(folder, name) for name in stamps.keys() - folders.get(folder, {}).keys()]
        found += [(path, "removed") for path in paths if path not in ours]
    return sorted(found)
