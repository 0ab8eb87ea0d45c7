"""An intake's access to layers' contents, which are in blobs, in recipes, or in both."""

from __future__ import annotations

import glob
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Protocol

from pinfold.concurrency import cancellation
from pinfold.images import recipes, shared, sweep
from pinfold.images.layout import StoreLayout, hex_of
from pinfold.images.manifest import Layer, chain_ids
from pinfold.images.recipes import Recipe
from pinfold.images.streams import file_digest
from pinfold.spec.errors import ImageError

if TYPE_CHECKING:
    from pinfold.spec.ids import Owner

Wait = Callable[[Layer], None]


class Work(Protocol):
    """What this needs of an intake."""

    layout: StoreLayout
    owner: Owner
    limit: int

    def scratch(self, folder: bool = False) -> str: ...
    def usable(self, folder: str) -> bool: ...
    def place(self, draft: str, folder: str) -> None: ...


class Contents:
    def __init__(self, work: Work) -> None:
        self._work, self._layout = work, work.layout

    def recipe(self, layer: Layer) -> Recipe | None:
        """One that is whole, and whose objects are within reach."""
        folder = self._layout.recipe(layer.diff_id)
        found = Recipe.at(folder) if self._work.usable(folder) else None
        return None if found and found.store and found.store not in shared.stores() else found

    def has_objects(self, layer: Layer) -> bool:
        return (recipe := self.recipe(layer)) is not None and recipe.store is not None

    def store_of(self, recipe: Recipe) -> str | None:
        return self._layout.root if recipe.store == "" else recipe.store

    def blob(self, layer: Layer) -> str | None:
        """Its blob at a path of the intake's own, where `compact` cannot take it."""
        os.unlink(path := self._work.scratch())
        with suppress(FileNotFoundError):
            os.link(self._layout.blob(layer.digest), path)
            return path
        return None

    def tar(self, layer: Layer) -> str:
        """Its blob, or else a tar with the same content that is made again."""
        if not (path := self.blob(layer)):
            self._join(layer, path := self._work.scratch())
        return path

    def as_blobs(self, layers: Sequence[Layer]) -> tuple[list[Layer], dict[str, str]]:
        """The layers as they can be sent, and the path of each one's digest."""
        found, paths = {}, {}
        for layer in dict.fromkeys(layers):
            found[layer] = layer
            if not (path := self.blob(layer)):
                path = self.tar(layer)
                found[layer] = Layer(file_digest(path), os.path.getsize(path), layer.diff_id)
            paths[found[layer].digest] = path
        return [found[layer] for layer in layers], paths

    def _join(self, layer: Layer, output: str | None) -> None:
        if not (recipe := self.recipe(layer)):
            raise sweep.damaged_blob(layer.digest)
        store, trees = self.store_of(recipe), list[str]()
        for record in () if store else sweep.records(self._layout).values():
            stack = sweep.layers_of(record)
            for each, chain in zip(stack, chain_ids(stack), strict=True):
                if each.diff_id == layer.diff_id and not trees:
                    trees = glob.glob(f"{glob.escape(self._layout.root)}/trees/*[0-9]/{chain}/fs")
        self._work.owner(recipes.join, recipe.folder, layer.diff_id, store, trees, output)

    def spares_blob(self, layer: Layer) -> bool:
        """Whether the layer can be made again without its blob. Its tree is unpacked."""
        if recipe := self.recipe(layer):
            if recipe.store is not None:
                return True
        else:
            self._make(layer, self.tar(layer), None, None)
        try:
            self._join(layer, None)
        except ImageError:  # Such as a tar that has one path twice.
            return False
        return True

    def _make(
        self, layer: Layer, tar: str, arriving: tuple[str, int] | None, store: str | None
    ) -> None:
        work, draft = self._work, self._work.scratch(folder=True)
        with sweep.adding_objects(self._layout, draft):
            work.owner(recipes.split, tar, arriving, layer.diff_id, draft, store, work.limit)
            with self._layout.turn(f"recipe:{layer.diff_id}"):
                if not self.has_objects(layer):
                    work.place(draft, self._layout.recipe(layer.diff_id))

    def split(self, layer: Layer, arrived: Wait | None) -> bool:
        """Have its contents among the objects. True if this checked its blob's diff id."""
        layout, digits = self._layout, hex_of(layer.digest)
        with layout.turn(f"split:{digits}"):
            if self.has_objects(layer):
                return False
            if arrived and not os.path.exists(layout.blob(digits)) and not self.recipe(layer):
                with suppress(ImageError):  # A download that was resumed may have begun again.
                    arriving = f"{layout.root}/partial/{digits}", layer.size
                    self._make(layer, layout.blob(digits), arriving, layout.root)
                    return True
            if arrived:
                arrived(layer)
            self._make(layer, (blob := self.blob(layer)) or self.tar(layer), None, layout.root)
        return blob is not None

    @contextmanager
    def splitting(
        self, layers: list[Layer], arrived: Wait | None
    ) -> Iterator[dict[Layer, Future[bool]]]:
        """Meanwhile they are split in order, on all cores, even as they download."""
        futures = {layer: Future[bool]() for layer in layers}
        queue, stops = deque(futures), []

        def work(stop: cancellation.Cancellation) -> None:
            cancellation.this_thread.cancellation = stop
            with suppress(IndexError):
                while layer := queue.popleft():
                    try:
                        futures[layer].set_result(self.split(layer, arrived))
                    except BaseException as error:
                        futures[layer].set_exception(error)
                        return

        threads = []
        try:
            for _ in range(min(len(futures), len(os.sched_getaffinity(0)))):
                stops.append(cancellation.Cancellation())
                thread = threading.Thread(
                    target=work, args=stops[-1:], name="pinfold-split", daemon=True
                )
                thread.start()
                threads.append(thread)
            yield futures
        finally:
            queue.clear()
            for thread, stop in zip(threads, stops, strict=False):
                for _ in range(20):  # One that waits for another process's turn stops after that.
                    if thread.is_alive():
                        stop.cancel()
                        thread.join(0.05)


def result(future: Future[bool], others: Sequence[Future[bool]]) -> bool:
    """A failure of one of the `others` is raised too, as this one may then never be started."""
    while not wait([future], 0.05).done:
        cancellation.check()
        for each in others:
            if each.done() and each.exception():
                each.result()
    return future.result()
