"""Shared stores: directories that any user on any machine runs images from.

One has `objects`, `recipes`, `blobs`, `images` and `names`, as a user's own store does, but no
layer's blob and no tree. Nothing is ever removed, and all arrives by rename after what it refers
to. So nobody takes a lock, which a network file system may lack.
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from pinfold.images import reference
from pinfold.images.layout import StoreLayout, read_record
from pinfold.spec.errors import InvalidError, printable

SETTING = "PINFOLD_IMAGE_STORES"
FOLDERS = ("objects", "recipes", "blobs", "images", "work", "names")


class Found(NamedTuple):
    layout: StoreLayout
    id: str
    record: dict[str, Any]


def stores() -> list[str]:
    given = [path for path in os.environ.get(SETTING, "").split(":") if path.strip()]
    return [os.path.realpath(os.path.expanduser(path.strip())) for path in given]


def layouts() -> list[StoreLayout]:
    for path in (found := stores()):
        if not os.access(f"{path}/names", os.R_OK | os.X_OK):
            raise InvalidError(
                f"{SETTING} has {printable(path)}, which is not a store that you can read; "
                "`pinfold image publish` makes one"
            )
    return [*map(StoreLayout, found)]


def find(ref: str) -> Found | None:
    """In the first store that has it."""
    for layout in layouts():
        if digits := reference.id_prefix(ref):
            known = layout.image_starting_with(digits)
        else:
            known = layout.pointer("names", reference.parse(ref).full)
        id = f"sha256:{known[-64:]}" if known else ""
        if reference.DIGEST.fullmatch(id) and (record := read_record(layout.image(id))):
            return Found(layout, id, record)
    return None
