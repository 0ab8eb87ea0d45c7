"""A stack of layers, or a plain folder, read by the paths that a process rooted there would use.

Links are followed here, a component at a time and never above the root. The kernel follows none.
"""

from __future__ import annotations

import errno
import os
import stat

from pinfold.spec.errors import raise_if_exhausted
from pinfold.trees import links
from pinfold.trees.stack import Forest, StackEntry, names_in, resolve, survey
from pinfold.trees.tree import DiskTree, join

_Place = tuple[str, StackEntry | None]


class View:
    """A *real* path is relative and free of links, and the root's is empty."""

    def __init__(self, forest: Forest, stack: list[str], overlay: bool = True) -> None:
        layers = forest.stack(stack, overlay)
        root = StackEntry(layers[0], layers[0].info)
        root.layers = layers
        self._folders = {"": root}
        self._surveyed: dict[str, list[DiskTree]] = {}

    def _layers(self, folder: str) -> list[DiskTree]:
        if folder not in self._surveyed:
            node = self._folders.get(folder)
            self._surveyed[folder] = survey(node.layers, folder)[0] if node else []
        return self._surveyed[folder]

    def _find(self, folder: str, names: set[str]) -> dict[str, StackEntry]:
        nodes = resolve(self._layers(folder), folder, names)
        self._folders |= {join(folder, name): node for name, node in nodes.items() if node.layers}
        return nodes

    def children(self, folder: str) -> dict[str, StackEntry]:
        """By name, in order. `folder` is a real path that this view has come across."""
        return dict(sorted(self._find(folder, names_in(self._layers(folder), folder)).items()))

    def locate(self, path: str, follow: bool = True) -> _Place:
        """The real path for `path`, and what is there, if anything."""

        def step(folder: _Place, name: str, last: bool) -> _Place | str:
            real = join(folder[0], name)
            node = self._folders.get(real) or self._find(folder[0], {name}).get(name)
            if node and stat.S_ISLNK(node.info.st_mode) and (follow or not last):
                return node.tree.readlink(real)
            if node and not (node.layers or last):
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), real)
            return real, node

        root: _Place = "", self._folders[""]
        return links.follow(path.split("/"), root, step)

    def text(self, path: str, limit: int) -> str:
        """The start of a file. It is empty if there is no such file."""
        try:
            real, node = self.locate(path)
            if node is None or not stat.S_ISREG(node.info.st_mode):
                return ""
            with open(node.tree.open_file(real), "rb") as file:
                return os.fsdecode(file.read(limit))
        except OSError as error:
            raise_if_exhausted(error)
            return ""
