"""What Pinfold itself put in a live tree before the start: mount points, etc/hosts and the like."""

from __future__ import annotations

import os
import stat

from pinfold.trees.failures import UNLESS_GONE
from pinfold.trees.index import Index, id_view, stamp
from pinfold.trees.tree import DiskTree, split

# The index that was written at the start, and relative paths. Each folder is listed for itself.
Scaffold = tuple[str, list[str]] | tuple[()]


def hide_scaffold(tree: DiskTree, scaffold: Scaffold) -> None:
    """Hide from `tree` the scaffolding that the sandbox has left alone."""
    if not scaffold or not scaffold[1]:
        return
    index = Index.load(scaffold[0])
    same_view = index.view == id_view()
    for path in sorted({path.strip("/") for path in scaffold[1]}, reverse=True):
        with UNLESS_GONE:
            if _untouched(tree, index, path, same_view):
                tree.hidden.add(path)
        tree.repay()


def _untouched(tree: DiskTree, index: Index, path: str, same_view: bool) -> bool:
    then = index.get(path)
    if then is None:
        return False
    folder, name = split(path)
    with tree.folder(folder) as fd:
        now = stamp(os.lstat(name, dir_fd=fd))
    if not index.unchanged(tree, path, now):
        return False
    if not stat.S_ISDIR(now[0]):
        return True
    if same_view and then[5:] != now[5:]:
        return False
    with tree.folder(path) as fd:
        return not tree.is_opaque(fd) and not tree.entries(fd, path)
