"""Work on stored trees, in the form that the keeper runs: plain arguments and plain results."""

from __future__ import annotations

import os

from pinfold.trees.remove import remove_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def capture(live: str, layer: str, options: dict[str, Any]) -> None:
    from pinfold.trees.capture import capture

    capture(live, layer, **options)


def changes(before: list[str], after: list[str], options: dict[str, Any]) -> list[tuple[str, str]]:
    from pinfold.trees.changes import changes

    return changes(before, after, **options)


def changes_since_index(index: str, live: str, scaffold: Any) -> list[tuple[str, str]]:
    from pinfold.trees.changes import changes_since_index

    return changes_since_index(index, live, scaffold=scaffold)


def diff(
    before: list[str], after: list[str], changed: list[tuple[str, str]], out: str, overlay: bool
) -> None:
    from pinfold.trees.diff import render_diff

    render_diff(before, after, changed, out, overlay=overlay)


def merge(stack: list[str], layer: str, durable: bool) -> None:
    from pinfold.trees.merge import merge

    merge(stack, layer, durable=durable)


def apply(
    stack: list[str], target: str, changed: list[tuple[str, str]], options: dict[str, Any]
) -> list[str]:
    from pinfold.trees.apply import apply

    return apply(stack, target, changed, **options)


def swapped_copy(layer: str, copy: str, swap: tuple[int, int], draft: str) -> None:
    from pinfold.trees.capture import capture

    capture(layer, draft, overlay=True, swap=swap)
    try:
        os.rename(draft, copy)
    except OSError:
        if not os.path.isdir(copy):  # Otherwise another sandbox made it first.
            raise
        remove_tree(draft)


def nest(stack: list[str], layer: str, path: str, below: list[str]) -> None:
    """A layer that puts the content of `stack` at `path`, in place of whatever `below` has."""
    from pinfold.trees.merge import merge
    from pinfold.trees.stack import Forest
    from pinfold.trees.tree import make_opaque
    from pinfold.trees.view import View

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
