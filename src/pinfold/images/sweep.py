"""Listing and removing images. Trees are moved aside under the lock, and deleted after it."""

from __future__ import annotations

import fcntl
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from pinfold.images import reference
from pinfold.images.layout import (
    StoreLayout,
    hex_of,
    listdir,
    lock,
    read_bytes,
    read_record,
    unlink,
)
from pinfold.images.manifest import Blob, ImagePlan, Layer, chain_ids, compose
from pinfold.images.streams import compression_of
from pinfold.kernel.atfork import FileLock
from pinfold.spec.errors import ImageError, PinfoldError, PinfoldWarning, printable
from pinfold.trees.remove import remove_tree

if TYPE_CHECKING:
    from pinfold.spec.ids import Owner

EMPTY = "empty"  # The one tree of an image that has no layers.


class ListedImage(NamedTuple):
    id: str
    names: list[str]
    platform: str
    layers: int
    size: int  # Of its layers, as they are downloaded or exported.
    added: float
    in_use: bool
    holds: list[str]
    cached: bool


class Removed(NamedTuple):
    names: list[str]
    images: list[str]
    freed: int
    kept: str = ""  # Why an image that lost its last name is still here.


def trees_of(layers: Sequence[Layer]) -> list[str]:
    return chain_ids(layers) or [EMPTY]


def damaged_blob(digest: str) -> ImageError:
    return ImageError(
        f"the stored copy of layer {hex_of(digest)[:12]} is damaged or missing; "
        "remove the image, then pull or import it again",
        "store_damaged",
    )


def stored_plan(layout: StoreLayout, image_id: str) -> ImagePlan:
    record = read_record(layout.image(image_id))
    assert record, "the caller keeps the image from removal"
    manifest, config = (read_bytes(layout.blob(each)) for each in (record["manifest"], image_id))
    return ImagePlan(manifest, config, [Layer(*layer) for layer in record["layers"]])


def oci_manifest(layout: StoreLayout, config: bytes, layers: Sequence[Blob | Layer]) -> bytes:
    """For layers that are in the store, with media types that match their content."""
    blobs = [Blob(layer.digest, layer.size) for layer in layers]
    return compose(config, blobs, [compression_of(layout.blob(blob.digest)) for blob in blobs])


@contextmanager
def _claim(path: str) -> Iterator[bool]:
    """Whether nobody has `path` locked. If so, nobody gets it until the block ends."""
    with ExitStack() as held:
        free = False
        with suppress(BlockingIOError):
            held.enter_context(FileLock(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
            free = True
        yield free


def records(layout: StoreLayout) -> dict[str, dict[str, Any]]:
    ids = (f"sha256:{name}" for name in listdir(f"{layout.root}/images"))
    return {each: record for each in ids if (record := read_record(layout.image(each)))}


def _by_image(layout: StoreLayout, kind: str) -> dict[str, list[str]]:
    keys: dict[str, list[str]] = {}
    for key, image_id in sorted(layout.pointers(kind).items()):
        keys.setdefault(image_id, []).append(key)
    return keys


def _short(names: Iterable[str]) -> list[str]:
    return sorted(str(reference.parse(name)) for name in names)


def list_images(layout: StoreLayout) -> list[ListedImage]:
    rows = []
    with layout.locked():
        names, holds, cache = (_by_image(layout, kind) for kind in ("names", "holds", "cache"))
        for image_id, record in records(layout).items():
            with _claim(layout.image(image_id)) as free:
                row = ListedImage(
                    id=image_id,
                    names=_short(names.get(image_id, ())),
                    platform=record["platform"],
                    layers=len(record["layers"]),
                    size=sum(size for _, size, _ in record["layers"]),
                    added=record["added"],
                    in_use=not free,
                    holds=holds.get(image_id, []),
                    cached=image_id in cache,
                )
            rows.append(row)
    return sorted(rows, key=lambda row: -row.added)


def _parts(image_id: str, record: dict[str, Any]) -> set[str]:
    layers = [Layer(*layer) for layer in record["layers"]]
    blobs = [image_id, record["manifest"], *(layer.digest for layer in layers)]
    return {*map(hex_of, blobs), *trees_of(layers)}


def _forget(layout: StoreLayout, image_id: str) -> None:
    for key in listdir(f"{layout.root}/ready"):
        unlink(layout.ready(key, image_id))
    unlink(layout.image(image_id))


def remove(layout: StoreLayout, image_id: str, name: str | None, force: bool) -> Removed:
    """Needs the store's lock. With no `name`, the image was asked for by its id."""
    names, holds, cache = (
        _by_image(layout, kind).get(image_id, []) for kind in ("names", "holds", "cache")
    )
    if name and len(names) > 1:
        layout.unpoint("names", name)
        return Removed(_short([name]), [], 0)
    record = read_record(layout.image(image_id))
    assert record
    with _claim(layout.image(image_id)) as free:
        kept = f"it is held by {printable(', '.join(holds), 300)}" if holds else ""
        kept = kept if free else "it is in use"
        if kept and not (force and names) and not (free and name):
            shown = _short([name])[0] if name else hex_of(image_id)[:12]
            hint = "; --force removes the name alone" if names else ""
            raise ImageError(f"cannot remove {shown}: {kept}{hint}", "image_in_use")
        if cache and name and not kept:
            kept = "it is in the build cache, which `pinfold image prune` clears"
        for each in names:
            layout.unpoint("names", each)
        if kept:
            return Removed(_short(names), [], 0, kept)
        for key in cache:
            layout.unpoint("cache", key)
        _forget(layout, image_id)
    return Removed(_short(names), [image_id], collect(layout, _parts(image_id, record)))


def prune(layout: StoreLayout, named: bool) -> Removed:
    """Needs the store's lock."""
    names, holds = _by_image(layout, "names"), _by_image(layout, "holds")
    for entry in listdir(f"{layout.root}/cache"):
        unlink(f"{layout.root}/cache/{entry}")
    untagged, gone = [], []
    for image_id in records(layout):
        if image_id in holds or (image_id in names and not named):
            continue
        with _claim(layout.image(image_id)) as free:
            if free:
                for name in names.get(image_id, ()):
                    layout.unpoint("names", name)
                    untagged.append(name)
                _forget(layout, image_id)
                gone.append(image_id)
    return Removed(_short(untagged), sorted(gone), tidy(layout))


def tidy(layout: StoreLayout) -> int:
    """Drop all that is no part of an image or of work in hand. Needs the store's lock."""
    unlink(f"{layout.root}/record.new")
    for entry in listdir(f"{layout.root}/locks"):
        path, at_once = f"{layout.root}/locks/{entry}", fcntl.LOCK_EX | fcntl.LOCK_NB
        with suppress(FileNotFoundError, BlockingIOError), FileLock(path, at_once) as fd:
            if os.fstat(fd).st_nlink:  # Or the name is now another's lock.
                os.unlink(path)
    return collect(layout)


def collect(layout: StoreLayout, only: Collection[str] | None = None) -> int:
    """Drop blobs and trees that no image has and nobody has pinned. Needs the store's lock."""
    discard_abandoned(layout)
    live: set[str] = set()
    for image_id, record in records(layout).items():
        live |= _parts(image_id, record)
    for work in listdir(f"{layout.root}/work"):
        if os.path.exists(pins := f"{layout.root}/work/{work}/pins"):
            live.update(read_bytes(pins).decode().split())

    def dead(folder: str) -> list[str]:
        unused = (name for name in listdir(folder) if name not in live)
        return [f"{folder}/{name}" for name in unused if only is None or name in only]

    freed = 0
    # Files first: on a full disk, even moving a folder aside may need room.
    for path in dead(f"{layout.root}/blobs") + dead(f"{layout.root}/partial"):
        freed += os.path.getsize(path)
        os.unlink(path)
    for key in listdir(f"{layout.root}/trees"):
        for tree in dead(f"{layout.root}/trees/{key}"):
            freed += _tree_size(tree)
            discard(layout, tree)
    return freed


def _tree_size(tree: str) -> int:
    try:
        size: int = (read_record(f"{tree}/info") or {}).get("bytes", 0)
    except ImageError:  # Power was lost before it was written out.
        return 0
    return size


def discard_abandoned(layout: StoreLayout) -> bool:
    """Clear up after processes that died. Needs the store's lock."""
    trashed = False
    for name in listdir(f"{layout.root}/work"):
        with _claim(path := f"{layout.root}/work/{name}") as free:
            trashed |= free and discard(layout, path)
    return trashed


def discard(layout: StoreLayout, folder: str) -> bool:
    """Get rid of a folder of ours. True if it holds a tree, and so went to the trash instead."""
    for name in listdir(folder):
        with suppress(IsADirectoryError):
            os.unlink(f"{folder}/{name}")
    try:
        os.rmdir(folder)
    except OSError:
        os.rename(folder, f"{layout.root}/trash/{os.urandom(8).hex()}")
        return True
    return False


@contextmanager
def sweeping(layout: StoreLayout, owner: Owner) -> Iterator[None]:
    """Hold the store's lock for a block, and then delete the trees that it discarded."""
    with layout.locked():
        yield
    empty_trash(layout, owner)


def empty_trash(layout: StoreLayout, owner: Owner) -> None:
    trash = f"{layout.root}/trash"
    with lock(trash):
        if paths := [f"{trash}/{name}" for name in listdir(trash)]:
            for problem in owner(remove_trees, paths):
                warnings.warn(
                    f"{problem}; if your subordinate ids have changed, delete it as root",
                    PinfoldWarning,
                    stacklevel=3,
                )


def remove_trees(paths: list[str]) -> list[str]:
    problems = []
    for path in paths:
        try:
            remove_tree(path)
        except PinfoldError as error:
            problems.append(str(error))
    return problems
