"""Work on stored trees that takes several steps, for the keeper to run as their owner."""

from __future__ import annotations

import os

from pinfold.trees import stubs
from pinfold.trees.capture import capture
from pinfold.trees.merge import merge
from pinfold.trees.remove import remove_tree
from pinfold.trees.stack import Forest
from pinfold.trees.tree import make_opaque
from pinfold.trees.view import View


def swapped_copy(layer: str, copy: str, swap: tuple[int, int], draft: str) -> None:
    capture(layer, draft, overlay=True, swap=swap)
    if os.path.exists(f"{os.path.dirname(layer)}/{stubs.DELETES}"):
        for _, _, _, folder in os.fwalk(draft):
            stubs.hide_whiteouts(folder)
    try:
        os.rename(draft, copy)
    except OSError:
        if not os.path.isdir(copy):  # Otherwise another sandbox made it first.
            raise
        remove_tree(draft)


def nest(stack: list[str], layer: str, path: str, below: list[str]) -> None:
    """A layer that puts the content of `stack` at `path`, in place of whatever `below` has."""
    with Forest() as forest:
        view = View(forest, below)
        names = view.locate(path)[0].split("/")
        for depth in range(len(names)):
            parent = "/".join(names[:depth])
            os.mkdir(folder := f"{layer}/{parent}")
            if node := view.locate(parent)[1]:  # The topmost layer sets a folder's owner and mode.
                os.chown(folder, node.info.st_uid, node.info.st_gid)
                os.chmod(folder, node.info.st_mode & 0o7777)
    place = "/".join([layer, *names])
    merge(stack, place, durable=False)
    make_opaque(place)
