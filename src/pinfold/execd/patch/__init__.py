"""Applying a diff to a folder, all or nothing. See docs/reference/patch.md.

`parse` turns bytes into `model.FileDiff`s, `text` and `binary` turn a FileDiff and content into new
content, `steps` orders the work, and only `disk` touches files.
"""

from __future__ import annotations

from pinfold.execd.patch.parse import parse
from pinfold.execd.patch.steps import apply_all
from pinfold.execd.root import Root


def apply_patch(root: Root, diff: bytes) -> list[tuple[str, str]]:
    """Apply `diff`, or raise Refusal having changed nothing.

    Gives each path with "added", "changed" or "removed", in the diff's order.
    """
    return apply_all(root, parse(bytes(diff)))
