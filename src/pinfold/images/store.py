"""The image store. Safe for any number of threads and processes at once.

Acquiring a present image is part of creating every sandbox: it reads three small files and takes
one lock. All other work is imported when it is needed.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO

from pinfold.images import reference
from pinfold.images.layout import StoreLayout, explained, listdir, read_bytes, read_record
from pinfold.images.model import Image, ImageConfig, Lease, Progress
from pinfold.kernel.atfork import close_private
from pinfold.spec.errors import ImageError, printable

if TYPE_CHECKING:
    from pinfold.images.endpoints import Route
    from pinfold.images.intake import Intake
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
            if lease := self._lease(ref, progress):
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
                    lease = self._lease(pull_image(intake, wanted, None, None), progress)
                    assert lease, "the intake that published it still keeps it"
                    return lease

    def get(self, ref: str) -> Image:
        """Look an image up, without pulling, unpacking or keeping it."""
        with self._explained(f"read {ref}"), self._layout.locked():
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
            return self._image(pull_image(intake, wanted, platform, login, route, hold))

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
            return self._image(import_image(intake, source, wanted, platform, select, hold))

    def export(
        self, ref: str, target: str | BinaryIO, *, folder: bool = False, name: str | None = None
    ) -> Image:
        """Write an OCI layout that `docker load` also reads: as a tar, or as a folder.

        There the image is called `name`, or else `ref`.
        """
        from pinfold.images.export import export_image

        with self._explained(f"export {ref}"):
            fd = self._layout.share(image_id := self._require(ref))
            if fd is None:
                raise _not_found(ref)
            try:
                called = None if reference.id_prefix(name or ref) else reference.parse(name or ref)
                export_image(self._layout, image_id, called, target, folder)
                return self._image(image_id)
            finally:
                close_private(fd)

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
            with self._layout.locked():
                base_id = None if base is None else self._require(base)
                stored = intake.keep(base_id) if base_id else None
            plan = commit_image(intake, stored, layer_dirs, config, history)
            return self._image(intake.publish(plan, pointers, unpacked=False))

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
        for row in self.list() if held else ():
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

    def list(self) -> Sequence[ListedImage]:
        """Every image, named or not, newest first."""
        from pinfold.images.sweep import list_images

        with self._explained("list images"):
            return list_images(self._layout)

    def remove(self, ref: str, *, force: bool = False) -> Removed:
        """Remove a name, or all of an id's names, and then the image if nothing else keeps it.

        Taking the last name of an image in use needs `force`, and leaves its files in place.
        """
        from pinfold.images import sweep

        with self._explained(f"remove {ref}"), sweep.sweeping(self._layout, self._owner):
            name = None if reference.id_prefix(ref) else reference.parse(ref).full
            return sweep.remove(self._layout, self._require(ref), name, force)

    def prune(self, *, named: bool = False) -> Removed:
        """Clear the build cache, and remove what is not named, held or in use."""
        from pinfold.images import sweep

        with self._explained("prune images"), sweep.sweeping(self._layout, self._owner):
            return sweep.prune(self._layout, named)

    def tidy(self) -> int:
        """Remove what interrupted work left, but no image. Gives the bytes freed."""
        from pinfold.images import sweep

        with self._explained("clear up the image store"), sweep.sweeping(self._layout, self._owner):
            return sweep.tidy(self._layout)

    def _explained(self, doing: str) -> AbstractContextManager[None]:
        return explained(doing, self._layout.root)

    def _intake(self, progress: Progress | None) -> Intake:
        from pinfold.images.intake import Intake

        return Intake(self._layout, self._owner, progress)

    def _point(self, kind: str, key: str, ref: str) -> None:
        with self._explained(f"keep {ref}"), self._layout.locked():
            self._layout.point(kind, key, self._require(ref))

    def _resolve(self, ref: str) -> str | None:
        digits = reference.id_prefix(ref)
        if digits is None:
            digits = self._layout.pointer("names", reference.parse(ref).full)
        elif len(digits) < 64:
            matches = [n for n in listdir(f"{self._layout.root}/images") if n.startswith(digits)]
            if len(matches) > 1:
                raise ImageError(f"several images start with {digits}", "image_ambiguous")
            digits = matches[0] if matches else None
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

    def _lease(self, ref: str, progress: Progress | None) -> Lease | None:
        image_id = self._resolve(ref)
        fd = self._layout.share(image_id) if image_id else None
        if image_id is None or fd is None:
            return None
        try:
            key = self._owner.key
            while not (ready := read_record(self._layout.ready(key, image_id))):
                with self._intake(progress) as intake:
                    intake.unpack_stored(image_id)
            trees = f"{self._layout.root}/trees/{key}"
            layers = [f"{trees}/{chain}/fs" for chain in ready["trees"].split()]
            return Lease(fd, self._image(image_id, ready), layers)
        except BaseException:
            close_private(fd)
            raise


def _not_found(ref: str) -> ImageError:
    return ImageError(
        f"there is no image '{printable(ref)}' here; `pinfold image ls` lists them",
        "image_not_found",
    )
