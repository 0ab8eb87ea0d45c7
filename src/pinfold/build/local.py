"""The images of this machine, as the library and the server use them. Everything here blocks."""

from __future__ import annotations

import builtins
from collections.abc import Collection
from typing import BinaryIO

from pinfold.backends.local.origin import image_store
from pinfold.host.keeper_client import owner
from pinfold.host.state import state_dir
from pinfold.images import reference
from pinfold.images.sweep import ListedImage
from pinfold.spec.errors import ImageError, InvalidError
from pinfold.spec.images import BuildRequest, ImageInfo, Listener, Login, layer_progress


class LocalImages:
    def __init__(self) -> None:
        self._state = state_dir()
        self._store = image_store(self._state)

    def build(self, request: BuildRequest, listener: Listener | None) -> ImageInfo:
        from pinfold.build import builder

        return self.get(builder.build(request, listener).id)

    def pull(
        self, name: str, platform: str | None, login: Login | None, listener: Listener | None
    ) -> ImageInfo:
        progress = layer_progress(listener)
        return self.get(self._store.pull(name, progress, platform=platform, login=login).id)

    def push(
        self, name: str, login: Login | None, listener: Listener | None, ref: str | None = None
    ) -> str:
        """`ref` is the image, if that is not the one with this name."""
        from pinfold.images.push import push_image

        reference.parse_tag(name)
        image = self._store.get(ref or name)
        root = f"{self._state}/images"
        return push_image(root, owner, image.id, name, login, layer_progress(listener))

    def load(
        self,
        source: str | BinaryIO,
        name: str | None,
        select: str | None,
        platform: str | None,
        listener: Listener | None,
    ) -> builtins.list[ImageInfo]:
        from pinfold.build.archives import named_images

        progress = layer_progress(listener)
        if name:
            image = self._store.import_image(
                source, name, progress, platform=platform, select=select
            )
            return [self.get(image.id)]
        with named_images(source, select) as (path, names):
            if not names:
                raise InvalidError("it has no image with a name, so give the image one")
            ids = [
                self._store.import_image(path, each, progress, platform=platform, select=each).id
                for each in names
            ]
        return self.described(ids)

    def save(self, ref: str, target: str | BinaryIO) -> None:
        self._store.export(ref, target)

    def tag(self, ref: str, name: str) -> None:
        self._store.tag(ref, name)

    def get(self, ref: str) -> ImageInfo:
        for found in self.described([self._store.get(ref).id]):
            return found
        raise ImageError("the image has just been removed", "image_not_found")

    def list(self) -> builtins.list[ImageInfo]:
        return self._infos([row for row in self._store.list() if row.names or not row.cached])

    def described(self, ids: Collection[str]) -> builtins.list[ImageInfo]:
        return self._infos([row for row in self._store.list() if row.id in ids])

    def _infos(self, rows: builtins.list[ListedImage]) -> builtins.list[ImageInfo]:
        found = []
        for row in rows:
            try:
                config = self._store.get(row.id).config.raw
            except ImageError as error:
                if error.code == "image_not_found":  # It was removed meanwhile.
                    continue
                raise
            about = {key: getattr(row, key) for key in ("platform", "layers", "size", "added")}
            found.append(ImageInfo(id=row.id, names=tuple(row.names), **about, config=config))
        return found

    def remove(self, ref: str, force: bool) -> builtins.list[str]:
        removed = self._store.remove(ref, force=force)
        return [*removed.names, *removed.images]
