"""Making one layer of several."""

from __future__ import annotations

import stat

from pinfold.spec.errors import FileError
from pinfold.trees import stubs
from pinfold.trees.failures import failure
from pinfold.trees.layer import LayerWriter
from pinfold.trees.stack import Forest, StackEntry, names_in, resolve, survey
from pinfold.trees.tree import DiskTree, is_whiteout, join


def merge(stack: list[str], layer: str, *, durable: bool = True) -> None:
    """Write a layer, of hard links, that acts as `stack` does over any lower stack."""
    if not stack:
        raise FileError("there are no layers to merge", "invalid_argument")
    try:
        with Forest() as forest, LayerWriter(layer, durable) as writer:
            trees = forest.stack(stack)
            root = StackEntry(trees[0], trees[0].info)
            root.layers = trees
            pending = [("", root, False)]
            filled: dict[int, str] = {}
            while pending:
                pending += _merge_folder(writer, filled, *pending.pop())
            writer.finish()
    except OSError as error:
        raise failure(error, "merge layers into", str(layer)) from None


def _merge_folder(
    writer: LayerWriter, filled: dict[int, str], folder: str, node: StackEntry, shut_off: bool
) -> list[tuple[str, StackEntry, bool]]:
    """`shut_off`: a folder above is opaque, so there is nothing lower for a whiteout to hide.

    `filled` has the path at which each stub's content was written, by the stub's inode.
    """
    layers, opaque = survey(node.layers, folder)
    opaque = (opaque or node.sealed) and not shut_off
    shut_off = shut_off or opaque
    children = resolve(layers, folder, names_in(layers, folder), whiteouts=not shut_off)
    by_tree: dict[DiskTree, list[str]] = {}
    for name, child in children.items():
        if not child.layers:
            by_tree.setdefault(child.tree, []).append(name)
    with node.tree.folder(folder) as top, writer.folder(folder, node.info, top, opaque) as target:
        if folder and any(is_whiteout(child.info) for child in children.values()):
            stubs.hide_whiteouts(target)  # The layer that they hid files of may be merged away.
        for tree, names in by_tree.items():
            with tree.folder(folder) as source:
                for name in names:
                    info = children[name].info
                    if tree.objects and stat.S_ISREG(info.st_mode):
                        # The new layer outlives the image, so it cannot have its stubs.
                        path = join(folder, name)
                        first = filled.setdefault(info.st_ino, path)
                        if first == path or not writer.link(writer.fd, first, target, name):
                            writer.copy(source, name, info, target, tree=tree)
                    elif not writer.link(source, name, target, name):
                        writer.copy(source, name, info, target)
    return [(join(folder, name), sub, shut_off) for name, sub in children.items() if sub.layers]
