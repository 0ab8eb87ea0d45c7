"""One operation that adds to the store: its scratch space, its unpacking, and its last step.

Before an intake relies on a blob or a tree it pins it, so that a prune in another process passes
it over. Pins last as long as the lock on the intake's folder, and so die with its process.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from pinfold.images import limits, sweep
from pinfold.images.layout import FORMAT, StoreLayout, hex_of, read_bytes, sync_folder, unlink
from pinfold.images.manifest import ImagePlan, Layer, chain_ids, decode, digest_of, platform_of
from pinfold.images.model import RUN_FIELDS, Progress
from pinfold.images.streams import Decompressed, file_digest
from pinfold.images.unpack import check_diff_id, make_empty, unpack_layers
from pinfold.kernel.atfork import FileLock, close_private
from pinfold.kernel.paths import Fd, syncfs
from pinfold.spec.errors import ImageError, PinfoldError

if TYPE_CHECKING:
    from pinfold.spec.ids import Owner

# Small layers share one call to the owner, which costs more than unpacking them does.
_BATCH_BYTES = 16 << 20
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
                sweep.empty_trash(self.layout, self.owner)
        except (OSError, PinfoldError):
            # The next prune takes what is left. It must not hide how the work itself went.
            self._held.close()

    def report(self, layer: Layer, stage: str, done: int = 0) -> None:
        if self._progress:
            self._progress(layer.digest, stage, done, layer.size)

    def scratch(self) -> str:
        """A new, empty file."""
        path = f"{self.folder}/{os.urandom(8).hex()}"
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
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
        return known and os.path.exists(self.layout.blob(layer.digest))

    def begin(self, plan: ImagePlan) -> ImagePlan:
        """Pin an image's parts. If it is here already, however compressed, that copy is used."""
        stored = self.keep(plan.id)
        self._surplus = bool(stored) and stored != plan
        if stored and all(map(self.has, stored.layers)):
            plan = stored
        for layer in plan.layers:
            if layer.size > self.limit:
                raise limits.too_large(self.limit, f"layer {hex_of(layer.digest)[:12]}")
        blobs = [plan.id, digest_of(plan.manifest), *(layer.digest for layer in plan.layers)]
        self.pin([*blobs, *sweep.trees_of(plan.layers)])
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

    def unpack(self, layers: list[Layer], wait: Callable[[Layer], None] | None = None) -> None:
        """Make every missing tree. `wait` returns once a layer's blob is in the store."""
        os.makedirs(self._tree(""), 0o700, exist_ok=True)
        if not layers:
            self._make_empty()
        chains = chain_ids(layers)
        proven: set[tuple[str, str]] | None = None
        at = 0
        while at < len(layers):
            if wait:
                wait(layers[at])
            # Whoever wants a later tree of this batch wants this one first, and so waits here.
            with self.layout.turn(f"unpack:{self.owner.key}:{chains[at]}"):
                count = 0 if self._usable(chains[at]) else self._unpack_batch(layers, chains, at)
            if not count:
                proven = self._proven() if proven is None else proven
                self._prove(layers[at], proven)
            for layer in layers[at : at + (count or 1)]:
                self.report(layer, "done", layer.size)
            at += count or 1
        self._sync(sweep.trees_of(layers))

    def unpack_stored(self, image_id: str) -> None:
        plan = self.keep(image_id)
        assert plan, "the caller holds a lease"
        self.unpack(plan.layers, self._require_blob)
        with self.layout.locked():
            self._mark_ready(plan)

    def publish(
        self, plan: ImagePlan, pointers: Mapping[str, str | None], unpacked: bool = True
    ) -> str:
        for document in (plan.config, plan.manifest):
            if not os.path.exists(self.layout.blob(digest := digest_of(document))):
                with open(path := self.scratch(), "wb") as file:
                    file.write(document)
                self.adopt(path, digest)
        sync_folder(f"{self.layout.root}/blobs")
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
            if unpacked:
                self._mark_ready(plan)
            for kind, key in pointers.items():
                if key is not None:
                    self.layout.point(kind, key, plan.id)
        return plan.id

    def _mark_ready(self, plan: ImagePlan) -> None:
        path = self.layout.ready(self.owner.key, plan.id)
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            # One string, because parsing 500 short ones would be most of what a lease costs.
            trees = " ".join(sweep.trees_of(plan.layers))
            self.layout.write_record(path, trees=trees, run=_run(plan))

    def _tree(self, chain: str) -> str:
        return f"{self.layout.root}/trees/{self.owner.key}/{chain}"

    def _usable(self, chain: str) -> bool:
        """Needs the tree's turn. A tree is shared before it is on disk, but not across a boot."""
        tree = self._tree(chain)
        if os.path.exists(f"{tree}/synced") or os.path.exists(f"{tree}/{_boot()}"):
            return True
        if os.path.exists(tree):
            self._trash |= sweep.discard(self.layout, tree)
        return False

    def _require_blob(self, layer: Layer) -> None:
        if not self.has(layer):
            raise sweep.damaged_blob(layer.digest)

    def _unpack_batch(self, layers: list[Layer], chains: list[str], at: int) -> int:
        end, size = at + 1, layers[at].size
        while end < len(layers) and self.has(layers[end]):
            size += layers[end].size
            if size > _BATCH_BYTES or os.path.exists(self._tree(chains[end])):
                break
            end += 1
        jobs = []
        for layer, chain in zip(layers[at:end], chains[at:end], strict=True):
            os.mkdir(f"{self.folder}/{chain}", 0o700)
            target = f"{self.folder}/{chain}/fs"
            jobs.append([self.layout.blob(layer.digest), layer.diff_id, target])
            self.report(layer, "unpacking", layer.size)
        lowers = [f"{self._tree(chain)}/fs" for chain in chains[:at]]
        try:
            sizes = self.owner(unpack_layers, lowers, jobs, self.owner.ids, self.limit)
        except ImageError:
            self._drop_rotten(layers[at:end])
            raise
        # Top first: until the bottom one appears, others are still waiting for their turn at it.
        for chain, unpacked in reversed(list(zip(chains[at:end], sizes, strict=True))):
            self._place(chain, unpacked)
        return end - at

    def _make_empty(self) -> None:
        with self.layout.turn(f"unpack:{self.owner.key}:{sweep.EMPTY}"):
            if not self._usable(sweep.EMPTY):
                os.mkdir(f"{self.folder}/{sweep.EMPTY}", 0o700)
                self.owner(make_empty, f"{self.folder}/{sweep.EMPTY}/fs")
                self._place(sweep.EMPTY, 0)

    def _place(self, chain: str, size: int) -> None:
        with open(f"{self.folder}/{chain}/info", "w") as file:
            json.dump({"format": FORMAT, "bytes": size}, file)
        _touch(f"{self.folder}/{chain}/{_boot()}")
        os.rename(f"{self.folder}/{chain}", self._tree(chain))

    def _sync(self, chains: list[str]) -> None:
        """One flush for the whole image, where one for each file would take minutes."""
        marks = [f"{self._tree(chain)}/synced" for chain in chains]
        if missing := [mark for mark in marks if not os.path.exists(mark)]:
            with Fd(os.open(self.layout.root, os.O_RDONLY)) as fd:
                syncfs(fd)
            for mark in missing:
                _touch(mark)

    def _drop_rotten(self, layers: list[Layer]) -> None:
        """A blob that the disk has changed must go, or no later pull would replace it."""
        for layer in layers:
            if file_digest(path := self.layout.blob(layer.digest)) != layer.digest:
                unlink(path)
                raise sweep.damaged_blob(layer.digest)

    def _proven(self) -> set[tuple[str, str]]:
        records = sweep.records(self.layout).values()
        return {(blob, diff) for record in records for blob, _, diff in record["layers"]}

    def _prove(self, layer: Layer, proven: set[tuple[str, str]]) -> None:
        """Naming a tree that is here must not be enough to get it: it may be a private image's."""
        if (layer.digest, layer.diff_id) not in proven:
            with open(self.layout.blob(layer.digest), "rb") as file:
                try:
                    check_diff_id(Decompressed(file, self.limit), layer.diff_id)
                except ImageError as error:
                    name = hex_of(layer.digest)[:12]
                    raise ImageError(f"layer {name}: {error}", error.code) from None


def _run(plan: ImagePlan) -> dict[str, Any]:
    run = decode(plan.config, "the config").get("config") or {}
    return {field: run[field] for field in RUN_FIELDS if field in run}


def _boot() -> str:
    return "boot-" + read_bytes("/proc/sys/kernel/random/boot_id").decode().strip()


def _touch(path: str) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
