"""Reading a stack of layers as the overlay would show it, without mounting it.

Here a folder's `layers` are the trees that have a part in it, top first.
"""

from __future__ import annotations

import os
import stat

from pinfold.spec.errors import FileError, printable
from pinfold.trees.failures import UNLESS_GONE
from pinfold.trees.tree import DiskTree, is_whiteout, split

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


class Forest:
    """Owns open trees. A layer that is in two stacks is one object."""

    def __init__(self) -> None:
        self._trees: dict[str, DiskTree] = {}

    def __enter__(self) -> Forest:
        return self

    def __exit__(self, *_: object) -> None:
        for tree in self._trees.values():
            tree.close()

    def tree(self, path: str, overlay: bool = True) -> DiskTree:
        path = os.path.normpath(path)
        if path not in self._trees:
            self._trees[path] = DiskTree(path, overlay)
        return self._trees[path]

    def stack(self, paths: list[str], overlay: bool = True) -> list[DiskTree]:
        """Without `overlay` the top is a plain folder, which is whole and hides the rest."""
        if paths and not overlay:
            return [self.tree(paths[-1], overlay=False)]
        return [self.tree(path) for path in reversed(paths)]


class StackEntry:
    """An entry, as the topmost `tree` that has it describes it."""

    __slots__ = ("info", "layers", "sealed", "tree")

    def __init__(self, tree: DiskTree, info: os.stat_result) -> None:
        self.tree = tree
        self.info = info
        self.layers = [tree] if stat.S_ISDIR(info.st_mode) else []  # Empty unless a folder.
        self.sealed = not self.layers  # Nothing further down can show through.


def survey(layers: list[DiskTree], folder: str) -> tuple[list[DiskTree], bool]:
    """The layers down to the first in which `folder` is opaque, and whether there is one."""
    for depth, tree in enumerate(layers if folder else ()):
        with UNLESS_GONE, tree.folder(folder) as fd:
            if tree.is_opaque(fd):
                return layers[: depth + 1], True
    return layers, False


def names_in(layers: list[DiskTree], folder: str) -> set[str]:
    names: set[str] = set()
    for tree in layers:
        with UNLESS_GONE, tree.folder(folder) as fd:
            names.update(os.listdir(fd))
    return names


def resolve(
    layers: list[DiskTree], folder: str, names: Iterable[str], whiteouts: bool = False
) -> dict[str, StackEntry]:
    """Find `names` in a folder whose `layers` have been through `survey`."""
    nodes: dict[str, StackEntry] = {}
    pending = set(names)
    for tree in layers:
        if not pending:
            break
        entries = {}
        with UNLESS_GONE, tree.folder(folder) as fd:
            # One listing beats many failed lookups, unless the folder is large.
            many = len(pending) * 256 > os.fstat(fd).st_size
            wanted = pending.intersection(os.listdir(fd)) if many else pending
            entries = tree.entries(fd, folder, wanted)
        for name, info in entries.items():
            node = nodes.get(name)
            if node is None:
                node = nodes[name] = StackEntry(tree, info)
            elif stat.S_ISDIR(info.st_mode):
                node.layers.append(tree)
            else:
                node.sealed = True
            if node.sealed:
                pending.remove(name)
    return {name: node for name, node in nodes.items() if whiteouts or not is_whiteout(node.info)}


def lookup(layers: list[DiskTree], paths: Iterable[str]) -> dict[str, StackEntry]:
    """Those of `paths`, and of the folders above them, that exist. No link is followed."""
    wanted: dict[str, set[str]] = {}
    for path in paths:
        if "\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
            problem = f"{printable(path)!r} is not a plain relative path"
            raise FileError(problem, "invalid_argument")
        while path:
            path, name = split(path)
            known = path in wanted
            wanted.setdefault(path, set()).add(name)
            if known:
                break
    nodes: dict[str, StackEntry] = {}
    for folder in sorted(wanted):
        if not folder or folder in nodes:
            here = survey(nodes[folder].layers if folder else layers, folder)[0]
            prefix = folder and folder + "/"
            for name, node in resolve(here, folder, wanted[folder]).items():
                nodes[prefix + name] = node
    return nodes
