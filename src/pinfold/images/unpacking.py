"""Making the trees of an image's layers, for this id mapping."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Protocol

from pinfold.images import contents, sharing, sweep
from pinfold.images.contents import Contents, Wait
from pinfold.images.layout import FORMAT, hex_of, unlink
from pinfold.images.manifest import Layer, chain_ids
from pinfold.images.recipes import Recipe, check_diff_id
from pinfold.images.streams import Decompressed, file_digest
from pinfold.images.unpack import Source, make_empty, unpack_layers
from pinfold.spec.errors import ImageError
from pinfold.trees import stubs

# Small layers share one call to the owner, which costs more than unpacking them does.
_BATCH_BYTES = 16 << 20
# A layer of stubs costs each create a mount, and may count as two of an overlay's 500.
LEAST_FOR_STUBS, _DEEPEST_WITH_STUBS = 256 << 10, 200


class Work(contents.Work, Protocol):
    def report(self, layer: Layer, stage: str, done: int = 0) -> None: ...
    def has(self, layer: Layer) -> bool: ...
    def is_proven(self, layer: Layer) -> bool: ...


class Unpacking:
    """With `anew`, trees of copies that are there already are not used if better can be made."""

    def __init__(self, work: Work, layers: list[Layer], anew: bool = False) -> None:
        self._work, self._layout, self._layers = work, work.layout, layers
        self._contents, self._chains = Contents(work), chain_ids(layers)
        self._mode = sharing.mode(work.layout, work.owner)
        if self._mode == "overlay" and len(layers) > _DEEPEST_WITH_STUBS:
            self._mode = "none"
        self._anew = anew and self._mode == "overlay"
        self.trees: list[str] = []  # Each as FOLDER/CHAIN, bottom first.

    def _path(self, tree: str) -> str:
        return f"{self._layout.root}/trees/{tree}"

    def _plain(self, at: int) -> str | None:
        tree = f"{self._work.owner.key}/{self._chains[at]}"
        return tree if not self._anew and self._work.usable(self._path(tree)) else None

    def _mode_for(self, recipe: Recipe | None) -> str:
        if self._mode != "overlay" or (
            recipe and recipe.store is not None and recipe.size >= LEAST_FOR_STUBS
        ):
            return self._mode
        return "none"

    def _place_for(self, at: int) -> str:
        """Stubs lie in a folder that says where their objects are. See `trees.stubs`."""
        folder, recipe = self._work.owner.key, self._contents.recipe(self._layers[at])
        store = recipe.store if recipe and self._mode_for(recipe) == "overlay" else None
        folder += "" if store is None else stubs.MARK
        folder += f"-{hashlib.sha256(os.fsencode(store)).hexdigest()[:12]}" if store else ""
        os.makedirs(self._path(folder), 0o700, exist_ok=True)
        if store and not os.path.exists(listed := self._path(f"{folder}/{stubs.SHARED}")):
            with open(draft := self._work.scratch(), "wb") as file:
                file.write(os.fsencode(f"{store}/objects"))
                os.fsync(file.fileno())
            os.rename(draft, listed)
        return f"{folder}/{self._chains[at]}"

    def run(self, wait: Wait | None) -> None:
        """`wait` returns once a layer's blob is in the store."""
        layers, wanted = self._layers, []
        if not layers:
            return self._make_empty()
        if self._mode in sharing.WITH_OBJECTS:
            missing = (layer for at, layer in enumerate(layers) if not self._plain(at))
            wanted = [layer for layer in missing if not self._contents.has_objects(layer)]
        with self._contents.splitting(wanted, wait) as splits:
            while (at := len(self.trees)) < len(layers):
                if wait:
                    wait(layers[at])
                try:
                    self._advance(at, splits)
                except ImageError as error:
                    self._drop_rotten(layers[at:])
                    named = error.code == "store_damaged" or str(error).startswith("layer ")
                    failed = (
                        each for each, it in splits.items() if it.done() and it.exception() is error
                    )
                    name = hex_of(next(failed, layers[at]).digest)[:12]
                    raise (
                        error if named else ImageError(f"layer {name}: {error}", error.code)
                    ) from None
                for layer in layers[at : len(self.trees)]:
                    self._work.report(layer, "done", layer.size)
        return None

    def _advance(self, at: int, splits: Mapping[Layer, Future[bool]]) -> None:
        layer = self._layers[at]
        if layer in splits:
            self._work.report(layer, "unpacking", layer.size)
            contents.result(splits[layer], [*splits.values()])
        # Whoever wants a later tree of this batch wants this one first, and so waits here.
        with self._layout.turn(f"unpack:{self._work.owner.key}:{self._chains[at]}"):
            tree = self._plain(at) or self._place_for(at)
            if self._work.usable(self._path(tree)):
                self._prove(layer, splits)
                self.trees.append(tree)
            else:
                self._unpack_batch(at, splits)

    def _batch_end(self, at: int, splits: Mapping[Layer, Future[bool]]) -> int:
        layers, end, size = self._layers, at + 1, self._layers[at].size
        while end < len(layers) and self._work.has(layer := layers[end]):
            if (size := size + layer.size) > _BATCH_BYTES or self._plain(end):
                break
            if layer in splits:
                contents.result(splits[layer], [*splits.values()])
            if os.path.exists(self._path(self._place_for(end))):
                break
            end += 1
        return end

    def _source(self, layer: Layer, splits: Mapping[Layer, Future[bool]]) -> Source:
        recipe = self._contents.recipe(layer)
        if recipe and (store := self._contents.store_of(recipe)):
            self._prove(layer, splits)
            path, objects = recipe.folder, f"{store}/objects"
        else:
            path, objects = self._contents.tar(layer), None
        name, mode = hex_of(layer.digest)[:12], self._mode_for(recipe)
        return Source(name=name, path=path, diff_id=layer.diff_id, objects=objects, mode=mode)

    def _unpack_batch(self, at: int, splits: Mapping[Layer, Future[bool]]) -> None:
        work, jobs, places = self._work, [], []
        for number in range(at, self._batch_end(at, splits)):
            layer, draft = self._layers[number], work.scratch(folder=True)
            jobs.append((self._source(layer, splits), f"{draft}/fs"))
            places.append((draft, self._place_for(number)))
            if layer not in splits:
                work.report(layer, "unpacking", layer.size)
        lowers = [f"{self._path(tree)}/fs" for tree in self.trees]
        pool = f"{self._layout.root}/links/{work.owner.key}"
        sizes = work.owner(unpack_layers, lowers, jobs, work.owner.ids, work.limit, pool)
        # Top first: until the bottom one appears, others are still waiting for their turn at it.
        for (draft, tree), size in reversed(list(zip(places, sizes, strict=True))):
            self._place(draft, tree, size)
        self.trees += [tree for _, tree in places]

    def _place(self, draft: str, tree: str, sizes: dict[str, int]) -> None:
        with open(f"{draft}/info", "w") as file:
            json.dump({"format": FORMAT, **sizes}, file)
        self._work.place(draft, self._path(tree))

    def _make_empty(self) -> None:
        self.trees = [tree := f"{self._work.owner.key}/{sweep.EMPTY}"]
        os.makedirs(self._path(self._work.owner.key), 0o700, exist_ok=True)
        with self._layout.turn(f"unpack:{tree}"):
            if not self._work.usable(self._path(tree)):
                self._work.owner(make_empty, f"{(draft := self._work.scratch(folder=True))}/fs")
                self._place(draft, tree, {"bytes": 0})

    def _drop_rotten(self, layers: list[Layer]) -> None:
        """A blob that the disk has changed must go, or no later pull would replace it."""
        for layer in layers:
            path = self._layout.blob(layer.digest)
            if os.path.exists(path) and file_digest(path) != layer.digest:
                unlink(path)
                raise sweep.damaged_blob(layer.digest)

    def _prove(self, layer: Layer, splits: Mapping[Layer, Future[bool]]) -> None:
        """Naming a layer that is here must not be enough to get it: it may be a private image's."""
        if not ((layer in splits and splits[layer].result()) or self._work.is_proven(layer)):
            with open(self._layout.blob(layer.digest), "rb") as file:
                check_diff_id(Decompressed(file, self._work.limit), layer.diff_id)
