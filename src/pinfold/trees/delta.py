"""Where a live tree differs from its last capture, for a layer that goes on top of that one."""

from __future__ import annotations

import os
import stat

from pinfold.trees.failures import UNLESS_GONE
from pinfold.trees.index import Index, Stamp, stamp
from pinfold.trees.tree import DiskTree, join

Delta = dict[str, set[str]]


def find_delta(live: DiskTree, index: Index) -> Delta | None:
    """For each folder that the new layer merges with the old, the names that it must hold.

    A name that the tree lacks is to be a whiteout. A named folder that is no key is to be copied
    whole. None if no layer can say it: a whiteout would also hide what is beneath the capture.
    """
    if any(index.get(path) for path in live.hidden):
        return None
    delta: Delta = {"": set()} if stamp(live.info) != index.top else {}
    pending = [""]
    while pending:
        folder = pending.pop()
        before = index.folders[folder]
        head, _, name = folder.rpartition("/")
        now = None
        with UNLESS_GONE, live.folder(folder) as fd:
            if not folder or folder in index.opaque or not live.is_opaque(fd):
                now = _stamps(live, fd, folder, before)
        if now is None:  # It has gone, or has come to hide what was beneath it.
            delta.pop(folder, None)
            _include(delta, head, {name})
            continue
        inner = [n for n, each in now.items() if stat.S_ISDIR(each[0])]
        were = (n for n in inner if n in before and stat.S_ISDIR(before[n][0]))
        known = [n for n in were if join(folder, n) in index.folders]
        pending += [join(folder, n) for n in known]
        if now != before or len(known) != len(inner):
            changed = {n for n in now.keys() | before.keys() if now.get(n) != before.get(n)}
            _include(delta, folder, changed | {*inner} - {*known})
            delta |= {join(folder, n): set() for n in changed.intersection(known)}
    return delta


def _stamps(live: DiskTree, fd: int, folder: str, before: dict[str, Stamp]) -> dict[str, Stamp]:
    """Most folders are as they were, which takes fewer steps to find out than `entries` does."""
    with UNLESS_GONE:
        if before == {name: stamp(os.lstat(name, dir_fd=fd)) for name in os.listdir(fd)}:
            return before
    return {name: stamp(info) for name, info in live.entries(fd, folder).items()}


def _include(delta: Delta, folder: str, names: set[str]) -> None:
    delta.setdefault(folder, set()).update(names)
    while folder:
        folder, _, name = folder.rpartition("/")
        delta.setdefault(folder, set()).add(name)
