"""One operation that adds to the store: its scratch space, its unpacking, and its last step.

Before an intake relies on a blob or a tree it pins it, so that a prune in another process passes
it over. Pins last as long as the lock on the intake's folder, and so die with its process.
"""

from __future__ import annotations

import errno
import fcntl
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING, Any

from pinfold.images import limits, space, sweep
from pinfold.images.contents import Contents, Wait
from pinfold.images.layout import (
    StoreLayout,
    hex_of,
    read_bytes,
    read_record,
)
from pinfold.images.manifest import ImagePlan, Layer, decode, digest_of, platform_of
from pinfold.images.model import RUN_FIELDS, Progress
from pinfold.images.streams import file_digest
from pinfold.images.unpacking import Unpacking
from pinfold.kernel.atfork import FileLock, close_private
from pinfold.kernel.paths import Fd, sync_directory, syncfs
from pinfold.spec.errors import ImageError, PinfoldError
from pinfold.trees.stubs import MARK

if TYPE_CHECKING:
    from pinfold.spec.ids import Owner

# Trying again is the remedy for these, and what was fetched so far makes it shorter.
_PASSING = ("registry_unreachable", "registry_rate_limited", "registry_error", "registry_auth")


class Intake:
    def __init__(self, layout: StoreLayout, owner: Owner, progress: Progress | None) -> None:
        self.layout = layout
        self.owner = owner
        self.limit = limits.layer_bytes()
        self.folder = f"{layout.root}/work/{os.urandom(8).hex()}"
        self._progress = progress
        self._pins: set[str] = set()
        self._held = ExitStack()
        self._surplus = False
        self._proven: set[tuple[str, str]] | None = None
        self._trees: list[str] | None = None
        self.shown: set[str] | None = None
        """For a stranger, the blobs that they have brought. Knowing a digest gets them no other."""

    def __enter__(self) -> Intake:
        with self.layout.locked(), ExitStack() as stack:
            abandoned = sweep.discard_abandoned(self.layout)
            os.mkdir(self.folder, 0o700)
            stack.enter_context(FileLock(self.folder, fcntl.LOCK_EX))
            self._held = stack.pop_all()
        self._trash = abandoned
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        hopeless = full or (isinstance(error, ImageError) and error.code not in _PASSING)
        unwanted = hopeless or self._surplus
        try:
            with self.layout.locked(), self._held:
                self._trash |= sweep.discard(self.layout, self.folder)
                if unwanted:
                    sweep.collect(self.layout, only=self._pins)
            if self._trash or unwanted:
                sweep.finish(self.layout, self.owner)
        except (OSError, PinfoldError):
            # The next prune takes what is left. It must not hide how the work itself went.
            self._held.close()

    def report(self, layer: Layer, stage: str, done: int = 0) -> None:
        if self._progress:
            self._progress(layer.digest, stage, done, layer.size)

    def scratch(self, folder: bool = False) -> str:
        """A new, empty file or folder."""
        path = f"{self.folder}/{os.urandom(8).hex()}"
        if folder:
            os.mkdir(path, 0o700)
        else:
            _touch(path)
        return path

    def pin(self, digests: Iterable[str]) -> None:
        if new := {hex_of(digest) for digest in digests} - self._pins:
            self._pins |= new
            with self.layout.locked(), open(f"{self.folder}/pins", "a") as file:
                file.write("".join(f"{pin}\n" for pin in new))

    def keep(self, image_id: str) -> ImagePlan | None:
        """A stored image, which from now on stays for as long as this intake does."""
        fd = self.layout.share(image_id)
        if fd is None:
            return None
        self._held.callback(close_private, fd)
        return sweep.stored_plan(self.layout, image_id)

    def has(self, layer: Layer) -> bool:
        known = self.shown is None or layer.digest in self.shown
        if known and os.path.exists(self.layout.blob(layer.digest)):
            return True
        return known and Contents(self).recipe(layer) is not None and self.is_proven(layer)

    def is_proven(self, layer: Layer) -> bool:
        """Whether a stored image has shown that a blob of that digest has that content."""
        if self._proven is None:
            records = sweep.records(self.layout).values()
            self._proven = {(blob, diff) for each in records for blob, _, diff in each["layers"]}
        return (layer.digest, layer.diff_id) in self._proven

    def begin(self, plan: ImagePlan) -> ImagePlan:
        """Pin an image's parts. If it is here already, however compressed, that copy is used."""
        stored = self.keep(plan.id)
        self._surplus = bool(stored) and stored != plan
        if stored and all(map(self.has, stored.layers)):
            plan = stored
        for layer in plan.layers:
            if layer.size > self.limit:
                raise limits.too_large(self.limit, f"layer {hex_of(layer.digest)[:12]}")
        self.pin(sweep.parts_of(plan))
        for layer in plan.layers:
            self.report(layer, "waiting")
        return plan

    def adopt(self, path: str, digest: str | None = None) -> str:
        """Make a blob of a finished file. A digest that is passed has been checked and pinned."""
        if digest is None:
            self.pin([digest := file_digest(path)])
        with open(path, "rb") as file:
            os.fsync(file.fileno())
        os.rename(path, self.layout.blob(digest))
        if self.shown is not None:
            self.shown.add(digest)
        return digest

    def unpack(self, layers: list[Layer], wait: Wait | None = None, anew: bool = False) -> None:
        """Make every missing tree. `wait` returns once a layer's blob is in the store."""
        (unpacking := Unpacking(self, layers, anew)).run(wait)
        self._trees = unpacking.trees
        folders = [f"{self.layout.root}/trees/{tree}" for tree in unpacking.trees]
        self.sync(folders + [self.layout.recipe(layer.diff_id) for layer in layers])

    def unpack_stored(self, image_id: str, anew: bool = False) -> ImagePlan:
        plan = self.keep(image_id)
        assert plan, "the caller holds a lease"
        self.unpack(plan.layers, anew=anew)
        with self.layout.locked():
            self._mark_ready(plan)
        return plan

    def is_packed(self, plan: ImagePlan) -> bool:
        """Whether it has objects and recipes but no trees, which would just take room."""
        records = (self.layout.ready(self.owner.key, plan.id, stubs) for stubs in (False, True))
        unpacked = any(map(os.path.exists, records))
        return not unpacked and all(map(Contents(self).has_objects, plan.layers))

    def drop_blobs(self, plan: ImagePlan) -> int:
        """Those that its recipes, and any trees, can stand for. Gives the bytes freed."""
        layers = [each for each in plan.layers if os.path.exists(self.layout.blob(each.digest))]
        spared = [each for each in dict.fromkeys(layers) if Contents(self).spares_blob(each)]
        self.sync([self.layout.recipe(layer.diff_id) for layer in spared])
        with self.layout.locked():
            return space.drop_blobs(self.layout, spared, self.folder)

    def publish(self, plan: ImagePlan, pointers: Mapping[str, str | None]) -> str:
        for document in (plan.config, plan.manifest):
            if not os.path.exists(self.layout.blob(digest := digest_of(document))):
                with open(path := self.scratch(), "wb") as file:
                    file.write(document)
                self.adopt(path, digest)
        sync_directory(f"{self.layout.root}/blobs")
        with self.layout.locked():
            if not os.path.exists(self.layout.image(plan.id)):
                self.layout.write_record(
                    self.layout.image(plan.id),
                    manifest=digest_of(plan.manifest),
                    layers=plan.layers,
                    run=_run(plan),
                    platform=platform_of(decode(plan.config, "the config")),
                    added=time.time(),
                )
            self.keep(plan.id)
            if self._trees is not None:
                self._mark_ready(plan)
            if (name := pointers.get("names")) and "pulled" not in pointers:
                sweep.forget_pull(self.layout, name, plan.id)
            for kind, key in pointers.items():
                if key is not None:
                    self.layout.point(kind, key, plan.id)
        self._proven = None
        return plan.id

    def _mark_ready(self, plan: ImagePlan) -> None:
        key, trees = self.owner.key, self._trees or []
        if not (stubs := any(MARK in tree for tree in trees)):
            trees = [tree.removeprefix(f"{key}/") for tree in trees]
        # One string, because parsing 500 short ones would be most of what a lease costs.
        path, text = self.layout.ready(key, plan.id, stubs), " ".join(trees)
        if (read_record(path) or {}).get("trees") != text:
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            self.layout.write_record(path, trees=text, run=_run(plan))

    def usable(self, folder: str) -> bool:
        """A tree or a recipe is shared before it is on disk, but not across a boot."""
        return os.path.exists(f"{folder}/synced") or os.path.exists(f"{folder}/{_boot()}")

    def place(self, draft: str, folder: str) -> None:
        """Needs that tree's or recipe's turn. Whatever was there is of no use."""
        _touch(f"{draft}/{_boot()}")
        if os.path.exists(folder):
            self._trash |= sweep.discard(self.layout, folder)
        os.rename(draft, folder)

    def sync(self, folders: list[str]) -> None:
        """One flush for the whole image, where one for each file would take minutes."""
        marks = [f"{folder}/synced" for folder in folders if self.usable(folder)]
        if missing := [mark for mark in marks if not os.path.exists(mark)]:
            with Fd(os.open(self.layout.root, os.O_RDONLY)) as fd:
                syncfs(fd)
            for mark in missing:
                _touch(mark)


def _run(plan: ImagePlan) -> dict[str, Any]:
    run = decode(plan.config, "the config").get("config") or {}
    return {field: run[field] for field in RUN_FIELDS if field in run}


@cache
def _boot() -> str:
    return "boot-" + read_bytes("/proc/sys/kernel/random/boot_id").decode().strip()


def _touch(path: str) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
