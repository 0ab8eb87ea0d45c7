"""Listing and removing images. Trees are moved aside under the lock, and deleted after it."""

from __future__ import annotations

import fcntl
import os
import time
import warnings
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from pinfold.images import objects, reference
from pinfold.images.layout import (
    StoreLayout,
    hex_of,
    listdir,
    lock,
    read_bytes,
    read_record,
    recipe_name,
    unlink,
)
from pinfold.images.manifest import Blob, ImagePlan, Layer, chain_ids, compose, digest_of
from pinfold.images.streams import compression_of
from pinfold.kernel.atfork import FileLock
from pinfold.spec.errors import ImageError, PinfoldError, PinfoldWarning, printable, suppress_code
from pinfold.trees.remove import remove_tree

if TYPE_CHECKING:
    from pinfold.spec.ids import Owner

UNKNOWN_COMPRESSION = "dropped"  # No manifest that says so is ever sent.
_PATIENCE = 30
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


def layers_of(record: dict[str, Any]) -> list[Layer]:
    return [Layer(*layer) for layer in record["layers"]]


def trees_of(layers: Sequence[Layer]) -> list[str]:
    return chain_ids(layers) or [EMPTY]


def damaged_blob(digest: str) -> ImageError:
    return objects.damaged(f"the stored copy of layer {hex_of(digest)[:12]}")


def stored_plan(layout: StoreLayout, image_id: str) -> ImagePlan:
    record = read_record(layout.image(image_id))
    assert record, "the caller keeps the image from removal"
    manifest, config = (read_bytes(layout.blob(each)) for each in (record["manifest"], image_id))
    return ImagePlan(manifest, config, layers_of(record))


def oci_manifest(
    layout: StoreLayout,
    config: bytes,
    layers: Sequence[Blob | Layer],
    paths: Mapping[str, str] = {},
) -> bytes:
    """With media types that match the blobs, which are in the store or at `paths`."""
    blobs, kinds = [Blob(layer.digest, layer.size) for layer in layers], []
    for blob in blobs:
        try:
            kinds.append(compression_of(paths.get(blob.digest) or layout.blob(blob.digest)))
        except FileNotFoundError:
            kinds.append(UNKNOWN_COMPRESSION)
    return compose(config, blobs, kinds)


@contextmanager
def claim(path: str) -> Iterator[bool]:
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


def by_image(layout: StoreLayout, kind: str) -> dict[str, list[str]]:
    keys: dict[str, list[str]] = {}
    for key, image_id in sorted(layout.pointers(kind).items()):
        keys.setdefault(image_id, []).append(key)
    return keys


def _short(names: Iterable[str]) -> list[str]:
    return sorted(str(reference.parse(name)) for name in names)


def _listed(image_id: str, record: dict[str, Any], names: Iterable[str]) -> ListedImage:
    size = sum(size for _, size, _ in record["layers"])
    about = record["platform"], len(record["layers"]), size, record["added"]
    return ListedImage(image_id, _short(names), *about, in_use=False, holds=[], cached=False)


def list_images(layout: StoreLayout, shared: Sequence[StoreLayout]) -> list[ListedImage]:
    """A name is that of the first store to have it."""
    rows, names = {}, dict[str, list[str]]()
    with layout.locked():
        holds, cache = (by_image(layout, kind) for kind in ("holds", "cache"))
        pointers = ChainMap(*(each.pointers("names") for each in (layout, *shared)))
        for name, image_id in pointers.items():
            names.setdefault(image_id, []).append(name)
        for image_id, record in records(layout).items():
            with claim(layout.image(image_id)) as free:
                rows[image_id] = _listed(image_id, record, names.get(image_id, ()))._replace(
                    in_use=not free, holds=holds.get(image_id, []), cached=image_id in cache
                )
    for store in shared:
        for image_id, record in records(store).items():
            if image_id in names:
                rows.setdefault(image_id, _listed(image_id, record, names[image_id]))
    return sorted(rows.values(), key=lambda row: -row.added)


def _names_of(documents: list[str], layers: list[Layer]) -> set[str]:
    blobs = map(hex_of, [*documents, *(layer.digest for layer in layers)])
    return {*blobs, *(recipe_name(layer.diff_id) for layer in layers), *trees_of(layers)}


def parts_of(plan: ImagePlan) -> set[str]:
    """The names of its blobs, recipes and trees."""
    return _names_of([plan.id, digest_of(plan.manifest)], plan.layers)


def _parts(image_id: str, record: dict[str, Any]) -> set[str]:
    return _names_of([image_id, record["manifest"]], layers_of(record))


def forget_pull(layout: StoreLayout, name: str, image_id: str) -> None:
    """It got this name in another way, so it is never evicted. Needs the store's lock."""
    for key in (name, image_id):
        layout.unpoint("pulled", key)


def evict(layout: StoreLayout, image_id: str) -> Removed | None:
    """None if it is in use. Needs the store's lock."""
    with suppress_code("image_in_use"):
        return remove(layout, image_id, None, False)
    return None


def _forget(layout: StoreLayout, image_id: str) -> None:
    for key in listdir(f"{layout.root}/ready"):
        unlink(layout.ready(key, image_id))
    for key in by_image(layout, "pulled").get(image_id, ()):
        layout.unpoint("pulled", key)
    unlink(layout.image(image_id))


def remove(layout: StoreLayout, image_id: str, name: str | None, force: bool) -> Removed:
    """Needs the store's lock. With no `name`, the image was asked for by its id."""
    names, holds, cache = (
        by_image(layout, kind).get(image_id, []) for kind in ("names", "holds", "cache")
    )
    if name and len(names) > 1:
        layout.unpoint("names", name)
        return Removed(_short([name]), [], 0)
    record = read_record(layout.image(image_id))
    assert record
    with claim(layout.image(image_id)) as free:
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
    names, holds = by_image(layout, "names"), by_image(layout, "holds")
    for entry in listdir(f"{layout.root}/cache"):
        unlink(f"{layout.root}/cache/{entry}")
    untagged, gone = [], []
    for image_id in records(layout):
        if image_id in holds or (image_id in names and not named):
            continue
        with claim(layout.image(image_id)) as free:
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
    live = pins(layout)
    for image_id, record in records(layout).items():
        live |= _parts(image_id, record)

    def dead(folder: str) -> list[str]:
        unused = (name for name in listdir(folder) if name not in live and name[0] != ".")
        return [f"{folder}/{name}" for name in unused if only is None or name in only]

    freed = 0
    # Files first: on a full disk, even moving a folder aside may need room.
    for path in dead(f"{layout.root}/blobs") + dead(f"{layout.root}/partial"):
        freed += os.path.getsize(path)
        os.unlink(path)
    for key in listdir(f"{layout.root}/trees"):
        for tree in dead(f"{layout.root}/trees/{key}"):
            freed += tree_info(tree).get("bytes", 0)
            discard(layout, tree)
            if os.path.isdir(f"{layout.root}/links"):
                mark_unswept(layout)
    for recipe in dead(f"{layout.root}/recipes"):
        mark_unswept(layout)
        discard(layout, recipe)
    return freed


def pins(layout: StoreLayout, own_work: str = "") -> set[str]:
    """What other work in hand relies on. Needs the store's lock."""
    others = {f"{layout.root}/work/{work}" for work in listdir(f"{layout.root}/work")} - {own_work}
    files = filter(os.path.exists, (f"{folder}/pins" for folder in others))
    return {pin for path in files for pin in read_bytes(path).decode().split()}


def tree_info(tree: str) -> dict[str, int]:
    try:
        return read_record(f"{tree}/info") or {}
    except ImageError:  # Power was lost before it was written out.
        return {}


def mark_unswept(layout: StoreLayout) -> None:
    with suppress(OSError):  # On a full disk, `prune` sweeps without being told.
        os.close(os.open(f"{layout.root}/unswept", os.O_WRONLY | os.O_CREAT, 0o600))


def _queue(layout: StoreLayout) -> AbstractContextManager[None]:
    """For the lock on the objects. It is on a directory, as a full disk has room for no file."""
    return lock(f"{layout.root}/recipes")


@contextmanager
def adding_objects(layout: StoreLayout, draft: str) -> Iterator[None]:
    """No object is swept until the recipe at `draft` is in its place."""
    with ExitStack() as held:
        with _queue(layout):  # A sweep that waits is not overtaken.
            held.enter_context(FileLock(f"{layout.root}/objects", fcntl.LOCK_SH))
        try:
            yield
        finally:
            if os.path.exists(draft):
                mark_unswept(layout)


def finish(
    layout: StoreLayout, owner: Owner, patient: bool = False, always: bool = False
) -> int | None:
    """Delete the trash, and the objects that no recipe names. Gives the bytes of those.

    None if objects are being added, after waiting a while if it is `patient`.
    """
    empty_trash(layout, owner)
    if not (always or os.path.exists(f"{layout.root}/unswept")):
        return 0
    deadline = time.monotonic() + _PATIENCE * patient
    with _queue(layout):
        while True:
            with claim(f"{layout.root}/objects") as free:
                if free:
                    unlink(f"{layout.root}/unswept")
                    return _sweep_objects(layout, owner)
            if time.monotonic() > deadline:
                return None
            time.sleep(0.05)


def _sweep_objects(layout: StoreLayout, owner: Owner) -> int:
    if os.path.isdir(f"{layout.root}/links"):
        owner(remove_lone_links, f"{layout.root}/links")
    unused = objects.stored(f"{layout.root}/objects")
    for name in listdir(f"{layout.root}/recipes") if unused else ():
        with suppress(FileNotFoundError):  # It has just been removed.
            unused.difference_update(read_bytes(f"{layout.root}/recipes/{name}/names").split())
    return objects.remove(f"{layout.root}/objects", unused)


def remove_lone_links(pool: str) -> None:
    for folder, _, names in os.walk(pool):
        for name in names:
            if os.lstat(f"{folder}/{name}").st_nlink == 1:
                os.unlink(f"{folder}/{name}")


def discard_abandoned(layout: StoreLayout) -> bool:
    """Clear up after processes that died. Needs the store's lock."""
    trashed = False
    for name in listdir(f"{layout.root}/work"):
        with claim(path := f"{layout.root}/work/{name}") as free:
            if free:
                mark_unswept(layout)
                trashed |= discard(layout, path)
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
