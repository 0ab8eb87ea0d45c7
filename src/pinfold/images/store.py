"""The image store. Safe for any number of threads and processes at once.

Acquiring a present image is part of creating every sandbox: it reads three small files and takes
one lock. All other work is imported when it is needed.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO

from pinfold.images import reference
from pinfold.images import shared as shared_stores
from pinfold.images.layout import StoreLayout, explained, read_bytes, read_record
from pinfold.images.model import Image, ImageConfig, Lease, Progress
from pinfold.kernel.atfork import close_private
from pinfold.spec.errors import ImageError, printable
from pinfold.trees.stubs import object_folders

if TYPE_CHECKING:
    from pinfold.images.endpoints import Route
    from pinfold.images.intake import Intake
    from pinfold.images.space import Space
    from pinfold.images.sweep import ListedImage, Removed
    from pinfold.spec.ids import Owner


class ImageStore:
    """A `ref` is a name by Docker's rules, an image id, or the first 12 or more digits of one."""

    def __init__(self, root: str, owner: Owner) -> None:
        self._layout = StoreLayout(root)
        self._owner = owner

    def acquire(self, ref: str, progress: Progress | None = None, *, pull: bool = True) -> Lease:
        """Lease an image, pulling it if it is missing and unpacking it if it is not ready."""
        with self._explained(f"use {ref}"):
            if lease := self._lease(ref, progress) or (
                self._adopt(ref) and self._lease(ref, progress)
            ):
                return lease
            if not pull or reference.id_prefix(ref):
                raise _not_found(ref)
            from pinfold.images.pull import pull_image

            wanted = reference.parse(ref)
            self._layout.create()
            # Of many sandboxes that start at once, one asks the registry.
            with self._layout.turn(f"pull:{wanted.full}"):
                if lease := self._lease(ref, progress):
                    return lease
                with self._intake(progress) as intake:
                    pulled = self._settle(intake, pull_image(intake, wanted, None, None))
                    lease = self._lease(pulled, progress)
                    assert lease, "the intake that published it still keeps it"
                    return lease

    def get(self, ref: str) -> Image:
        """Look an image up, without pulling, unpacking or keeping it."""
        with self._explained(f"read {ref}"), self._having(ref):
            return self._image(self._require(ref))

    def pull(
        self,
        name: str,
        progress: Progress | None = None,
        *,
        platform: str | None = None,
        login: tuple[str, str] | None = None,
        route: Route | None = None,
        hold: str | None = None,
    ) -> Image:
        """Ask the registry what `name` is now, and fetch whatever of it is missing.

        With `hold`, here and in `import_image`, it is for a stranger: the image gets that hold in
        place of the name, and each layer must be brought though the store has it.
        """
        from pinfold.images.pull import pull_image

        wanted = reference.parse(name)
        with self._explained(f"pull {wanted}"), self._intake(progress) as intake:
            pulled = pull_image(intake, wanted, platform, login, route, hold)
            return self._image(self._settle(intake, pulled))

    def import_image(
        self,
        source: str | BinaryIO,
        name: str,
        progress: Progress | None = None,
        *,
        platform: str | None = None,
        select: str | None = None,
        hold: str | None = None,
    ) -> Image:
        """Take in a root filesystem, an OCI layout or `docker save` output, as a folder or tar."""
        from pinfold.images.importing import import_image

        wanted = reference.parse_tag(name)
        with self._explained(f"import {wanted}"), self._intake(progress) as intake:
            imported = import_image(intake, source, wanted, platform, select, hold)
            return self._image(self._settle(intake, imported))

    def export(
        self, ref: str, target: str | BinaryIO, *, folder: bool = False, name: str | None = None
    ) -> Image:
        """Write an OCI layout that `docker load` also reads: as a tar, or as a folder.

        There the image is called `name`, or else `ref`.
        """
        from pinfold.images.export import export_image

        with self._explained(f"export {ref}"), self._intake(None) as intake:
            called = None if reference.id_prefix(name or ref) else reference.parse(name or ref)
            export_image(intake, image_id := self._keep(intake, ref), called, target, folder)
            return self._image(image_id)

    def publish(self, ref: str, root: str, apart: Callable[..., Any]) -> Image:
        """Put it in the shared store at `root`, under its name if `ref` is one."""
        from pinfold.images.publishing import publish

        name = None if reference.id_prefix(ref) else reference.parse(ref).full
        with explained(f"publish {ref}", root), self._intake(None) as intake:
            publish(intake, image_id := self._keep(intake, ref), name, os.path.abspath(root), apart)
            return self._image(image_id)

    def compact(self, idle: bool = False) -> None:
        """Move every image to the best sharing that there is, and drop the layers' blobs."""
        from pinfold.images import space, sweep

        with self._explained("compact images"):
            for row in sorted(self.list(shared=False), key=lambda row: row.layers):
                with self._intake(None) as intake:
                    if plan := intake.keep(row.id):
                        if not intake.is_packed(plan):
                            intake.unpack_stored(row.id, anew=True)
                        intake.drop_blobs(plan)
                with self._layout.locked():  # At once, so that little more room is ever needed.
                    space.drop_copies(self._layout, self._owner.key)
                sweep.finish(self._layout, self._owner)
            (space.drop_idle_stubs if idle else space.trim_stubs)(self._layout, self._owner)

    def space(self) -> Space:
        from pinfold.images.space import measure

        with self._explained("measure images"):
            return measure(self._layout, self._owner)

    def sharing(self) -> str:
        """One of the modes of `images.sharing`."""
        from pinfold.images.sharing import mode

        with self._explained("look at the image store"):
            return mode(self._layout, self._owner)

    def commit(
        self,
        base: str | None,
        layer_dirs: Sequence[str],
        config: dict[str, Any],
        name: str | None = None,
        history: str | Sequence[dict[str, Any]] = (),
        *,
        cache_key: str | None = None,
    ) -> Image:
        """Make an image of `base` and overlayfs upper folders, which are read and left alone.

        `config` is the "config" object of an OCI config (Env, Cmd, Labels...), laid key by key
        over the base's; None unsets a key. A whole document, as from `Config.raw`, replaces the
        base's instead. `history` is the command that made the step, or OCI history entries.
        The image appears together with its name and cache key, so no prune comes between.
        """
        from pinfold.images.commit import commit_image

        full = None if name is None else reference.parse_tag(name).full
        pointers = {"names": full, "cache": cache_key}
        with self._explained("commit an image"), self._intake(None) as intake:
            stored = None if base is None else intake.keep(self._keep(intake, base))
            plan = commit_image(intake, stored, layer_dirs, config, history)
            return self._image(intake.publish(plan, pointers))

    def tag(self, ref: str, name: str) -> None:
        self._point("names", reference.parse_tag(name).full, ref)

    def hold(self, name: str, image_id: str) -> None:
        """Keep an image, across restarts, until `release(name)`. A name holds one image."""
        self._point("holds", name, image_id)

    def release(self, name: str) -> None:
        """Drop a hold, if there is one. The image stays until it is removed or pruned."""
        with self._explained(f"release {name}"), self._layout.locked():
            self._layout.unpoint("holds", name)

    def let_go(self, names: Iterable[str]) -> None:
        """Release these holds, and remove their images unless a name or a user keeps them."""
        names = set(names)
        held = {id for name, id in self.holds().items() if name in names}
        for name in names:
            self.release(name)
        for row in self.list(shared=False) if held else ():
            if row.id in held and not (row.names or row.holds or row.in_use):
                with suppress(ImageError):  # It has just been taken up again.
                    self.remove(row.id)

    def holds(self) -> dict[str, str]:
        with self._explained("list holds"):
            return self._layout.pointers("holds")

    def recall(self, key: str) -> Image | None:
        with self._explained("read the build cache"), self._layout.locked():
            image_id = self._layout.pointer("cache", key)
            return self._image(image_id) if image_id and self._resolve(image_id) else None

    def list(self, shared: bool = True) -> Sequence[ListedImage]:
        """Every image, named or not, newest first. With `shared`, also the shared stores'."""
        from pinfold.images.sweep import list_images

        with self._explained("list images"):
            return list_images(self._layout, shared_stores.layouts() if shared else [])

    def remove(self, ref: str, *, force: bool = False) -> Removed:
        """Remove a name, or all of an id's names, and then the image if nothing else keeps it.

        Taking the last name of an image in use needs `force`, and leaves its files in place.
        """
        from pinfold.images import sweep

        with self._explained(f"remove {ref}"):
            name = None if reference.id_prefix(ref) else reference.parse(ref).full
            with self._layout.locked():
                if name and not self._layout.pointer("names", name) and shared_stores.find(ref):
                    message = f"{printable(ref)} is in a shared store, where images stay"
                    raise ImageError(message, "image_in_use")
                removed = sweep.remove(self._layout, self._require(ref), name, force)
            return removed._replace(freed=removed.freed + self._finish())

    def prune(self, *, named: bool = False) -> Removed:
        """Clear the build cache, and remove what is not named, held or in use."""
        from pinfold.images import sweep

        with self._explained("prune images"):
            with self._layout.locked():
                removed = sweep.prune(self._layout, named)
            return removed._replace(freed=removed.freed + self._finish(always=True))

    def tidy(self) -> int:
        """Remove what interrupted work left, but no image. Gives the bytes freed."""
        from pinfold.images import sweep

        with self._explained("clear up the image store"):
            with self._layout.locked():
                freed = sweep.tidy(self._layout)
            return freed + self._finish(always=True)

    def _finish(self, always: bool = False) -> int:
        from pinfold.images import sweep

        return sweep.finish(self._layout, self._owner, always=always) or 0

    def _settle(self, intake: Intake, image_id: str) -> str:
        """Obey the settings about space, now that an image has been unpacked."""
        from pinfold.images import limits, space

        if not limits.keeps_blobs() and (plan := intake.keep(image_id)):
            intake.drop_blobs(plan)
        space.trim_stubs(self._layout, self._owner)
        if (most := limits.store_bytes()) is not None:
            space.evict(self._layout, self._owner, most)
        return image_id

    def _adopt(self, ref: str) -> bool:
        """Take an image up from a shared store, unless this one has it."""
        if self._resolve(ref) or not (found := shared_stores.find(ref)):
            return False
        from pinfold.images.publishing import adopt

        with self._intake(None) as intake:
            adopt(intake, found)
        return True

    def _having(self, ref: str) -> AbstractContextManager[None]:
        """The store's lock, once the image is here if a shared store has it."""
        self._adopt(ref)
        return self._layout.locked()

    def _keep(self, intake: Intake, ref: str) -> str:
        with self._having(ref):
            intake.keep(image_id := self._require(ref))
        return image_id

    def _explained(self, doing: str) -> AbstractContextManager[None]:
        return explained(doing, self._layout.root)

    def _intake(self, progress: Progress | None) -> Intake:
        from pinfold.images import limits
        from pinfold.images.intake import Intake

        limits.keeps_blobs(), limits.store_bytes()  # A wrong one is refused before any work.
        return Intake(self._layout, self._owner, progress)

    def _point(self, kind: str, key: str, ref: str) -> None:
        with self._explained(f"keep {ref}"), self._having(ref):
            image_id = self._require(ref)
            if kind == "names" and self._layout.pointer(kind, key) != image_id:
                self._layout.unpoint("pulled", key)
            self._layout.point(kind, key, image_id)

    def _resolve(self, ref: str) -> str | None:
        digits = reference.id_prefix(ref)
        if digits is None:
            digits = self._layout.pointer("names", reference.parse(ref).full)
            if digits is None and (found := shared_stores.find(ref)):
                digits = found.id
        elif len(digits) < 64:
            digits = self._layout.image_starting_with(digits)
        if digits is None or not os.path.exists(self._layout.image(digits)):
            return None
        return "sha256:" + digits[-64:]

    def _require(self, ref: str) -> str:
        image_id = self._resolve(ref)
        if image_id is None:
            raise _not_found(ref)
        return image_id

    def _image(self, image_id: str, record: dict[str, Any] | None = None) -> Image:
        record = record or read_record(self._layout.image(image_id))
        assert record, "the caller keeps the image from removal"
        config = ImageConfig(record["run"], read_bytes(self._layout.blob(image_id)))
        return Image(image_id, config)

    def _ready(self, image_id: str) -> dict[str, Any] | None:
        key = self._owner.key
        ready = read_record(self._layout.ready(key, image_id, stubs=True))
        if ready and self.sharing() == "overlay":  # The kernel may be an older one by now.
            trees = [f"{self._layout.root}/trees/{tree}/fs" for tree in ready["trees"].split()]
            stores = {os.path.dirname(folder) for folder in object_folders(trees)}
            if stores <= {self._layout.root, *shared_stores.stores()}:
                return ready
        return read_record(self._layout.ready(key, image_id))

    def _lease(self, ref: str, progress: Progress | None) -> Lease | None:
        image_id = self._resolve(ref)
        fd = self._layout.share(image_id) if image_id else None
        if image_id is None or fd is None:
            return None
        try:
            while not (ready := self._ready(image_id)):
                with self._intake(progress) as intake:
                    intake.unpack_stored(image_id)
                    self._settle(intake, image_id)
            with suppress(OSError):
                # The kernel's own stamp is coarse, and could equal that of the unpacking.
                os.utime(fd, (now := time.time(), now))
            top, trees = f"{self._layout.root}/trees", ready["trees"]
            top += "" if "/" in trees else f"/{self._owner.key}"
            layers = [f"{top}/{tree}/fs" for tree in trees.split()]
            return Lease(fd, self._image(image_id, ready), layers)
        except BaseException:
            close_private(fd)
            raise


def _not_found(ref: str) -> ImageError:
    return ImageError(
        f"there is no image '{printable(ref)}' here; `pinfold image ls` lists them",
        "image_not_found",
    )
