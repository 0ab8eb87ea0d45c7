"""What a store takes on disk, and making that less."""

from __future__ import annotations

import glob
import os
import time
import warnings
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from pinfold.images import limits, sweep
from pinfold.images.layout import StoreLayout, listdir, read_record, unlink
from pinfold.images.manifest import Layer
from pinfold.spec.errors import PinfoldWarning
from pinfold.trees.stubs import MARK
from pinfold.trees.usage import usage

if TYPE_CHECKING:
    from pinfold.spec.ids import Owner


class Space(NamedTuple):
    """In bytes. `content` is what the layers' files would take with no sharing."""

    blobs: int
    files: int
    content: int

    @property
    def total(self) -> int:
        return self.blobs + self.files


def measure(layout: StoreLayout, owner: Owner, quick: bool = False) -> Space:
    """With `quick`, the trees are not walked: their records are believed."""
    root = layout.root
    infos = [sweep.tree_info(tree) for tree in glob.glob(f"{glob.escape(root)}/trees/*/*")]
    own = sum(info.get("bytes", 0) for info in infos)
    content = sum(info.get("content", info.get("bytes", 0)) for info in infos)
    blobs = usage([f"{root}/blobs", f"{root}/partial"])
    stored = [f"{root}/objects", f"{root}/recipes"]
    if quick:
        return Space(blobs, usage(stored) + own, content)
    clones = sum(info.get("cloned", 0) for info in infos)
    return Space(blobs, owner(usage, [*stored, f"{root}/trees", f"{root}/links"]) - clones, content)


def _next_to_go(layout: StoreLayout) -> list[str]:
    """Those that can be had again, the least recently used first. Needs the store's lock."""
    pulled, names = layout.pointers("pulled"), sweep.by_image(layout, "names")
    kept = {*layout.pointers("holds").values(), *layout.pointers("cache").values()}
    found = [
        id
        for id in {*pulled.values()} - kept
        if all(pulled.get(name) == id for name in names.get(id, [id]))
        and os.path.exists(layout.image(id))
    ]
    return sorted(found, key=lambda id: os.stat(layout.image(id)).st_mtime_ns)


def evict(layout: StoreLayout, owner: Owner, most: int) -> list[str]:
    """Remove images until the store is within `most` bytes. Gives their ids."""
    gone = []
    with layout.turn("evict"):
        sweep.finish(layout, owner, patient=True)
        over = measure(layout, owner, quick=True).total - most
        while over > 0:
            with layout.locked():
                removed = next(
                    filter(None, (sweep.evict(layout, id) for id in _next_to_go(layout))), None
                )
            if removed is None:
                message = (
                    f"the images take {over + most:,} bytes, over the cap of {most:,}, and "
                    "the rest are in use or cannot be pulled again"
                )
                warnings.warn(message, PinfoldWarning, stacklevel=3)
                break
            gone += removed.images
            if (freed := sweep.finish(layout, owner, patient=True)) is None:
                break  # A long pull is in the way, and will do this when it ends.
            over -= removed.freed + freed
    return gone


def drop_blobs(layout: StoreLayout, layers: list[Layer], own_work: str) -> int:
    """Less those that other work relies on. Needs the store's lock."""
    pinned, freed = sweep.pins(layout, own_work), 0
    for layer in layers:
        path = layout.blob(layer.digest)
        if layer.digest[7:] not in pinned and os.path.exists(path):
            freed += os.path.getsize(path)
            os.unlink(path)
    return freed


def drop_copies(layout: StoreLayout, key: str) -> None:
    """Remove the trees of copies that stubs have replaced. Needs the store's lock."""
    needed = sweep.pins(layout)
    for id, record in sweep.records(layout).items():
        stubbed = read_record(layout.ready(key, id, stubs=True))
        with sweep.claim(layout.image(id)) as free:
            if free and stubbed:
                unlink(layout.ready(key, id))
                needed |= {
                    tree.partition("/")[2]
                    for tree in stubbed["trees"].split()
                    if tree.startswith(f"{key}/")
                }
            else:
                needed |= {*sweep.trees_of(sweep.layers_of(record))}
    for chain in {*listdir(f"{layout.root}/trees/{key}")} - needed:
        sweep.discard(layout, f"{layout.root}/trees/{key}/{chain}")


class _Spare(NamedTuple):
    used: float
    started: bool
    image_id: str
    trees: list[str]
    size: int


def _spare_trees(layout: StoreLayout, key: str) -> list[_Spare]:
    """The trees of stubs that only one image has, the least recently used first.

    They hold no content, and the image's next start makes them again from its recipes. Needs the
    store's lock.
    """
    records, held = sweep.records(layout), {*layout.pointers("holds").values()}
    chains = {id: sweep.trees_of(sweep.layers_of(record)) for id, record in records.items()}
    users = Counter([*sweep.pins(layout), *(chain for own in chains.values() for chain in own)])
    found = []
    for id in records.keys() - held:
        ready = read_record(path := layout.ready(key, id, stubs=True))
        trees = ready["trees"].split() if ready else []
        alone = (tree for tree in trees if MARK in tree and users[os.path.basename(tree)] == 1)
        if own := [f"{layout.root}/trees/{tree}" for tree in alone]:
            leased, unpacked = os.path.getmtime(layout.image(id)), os.path.getmtime(path)
            size = sum(sweep.tree_info(tree).get("bytes", 0) for tree in own)
            found.append(_Spare(max(leased, unpacked), leased > unpacked, id, own, size))
    return sorted(found)


def _drop(layout: StoreLayout, key: str, spare: _Spare) -> bool:
    with sweep.claim(layout.image(spare.image_id)) as free:
        if free:
            unlink(layout.ready(key, spare.image_id, stubs=True))
            for tree in spare.trees:
                sweep.discard(layout, tree)
    return free


def drop_idle_stubs(layout: StoreLayout, owner: Owner) -> None:
    with layout.locked():
        for spare in _spare_trees(layout, owner.key):
            _drop(layout, owner.key, spare)
    sweep.empty_trash(layout, owner)


def trim_stubs(layout: StoreLayout, owner: Owner) -> None:
    """Keep the spare trees to their share of the store. Those of a working set do not count."""

    def resting() -> list[_Spare]:
        since = time.time() - limits.WORKING_SET_SECONDS
        return [s for s in _spare_trees(layout, owner.key) if not s.started or s.used < since]

    with layout.locked():
        if sum(spare.size for spare in resting()) <= limits.SPARE_TREE_BYTES:
            return
    room = usage([f"{layout.root}/objects"]) * limits.SPARE_TREE_SHARE
    with layout.locked():
        spares = resting()
        over = sum(spare.size for spare in spares) - max(room, limits.SPARE_TREE_BYTES)
        for spare in spares:
            if over > 0 and _drop(layout, owner.key, spare):
                over -= spare.size
    sweep.empty_trash(layout, owner)
