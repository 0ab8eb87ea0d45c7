"""Where a plug-in's sandboxes are: on this machine, or on a server."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

import pinfold
from pinfold import AsyncImages, AsyncSandbox, ImageError, InvalidError


class Image(NamedTuple):
    """What Docker would start it with."""

    ref: str
    workdir: str | None = None
    entrypoint: tuple[str, ...] = ()


class Place:
    """It is the server at `url`, or at $PINFOLD_URL, or else this machine."""

    def __init__(self, url: str | None = None) -> None:
        url = url or os.environ.get("PINFOLD_URL")
        self.server = pinfold.connect(url).aio if url else None

    @property
    def _images(self) -> AsyncImages:
        return self.server.images if self.server else AsyncImages()

    def require_local(self, what: str) -> None:
        if self.server:
            raise InvalidError(f"{what} works only on this machine, and not on a server")

    async def build(self, dockerfile: Path) -> Image:
        """However many processes ask at once, each step runs in one of them."""
        info = await self._images.build(dockerfile.parent, dockerfile=dockerfile)
        return _image(info.id, info)

    async def image(self, ref: str) -> Image:
        try:
            return _image(ref, await self._images.get(ref))
        except ImageError as error:
            if error.code != "image_not_found":
                raise
        return _image(ref, await self._images.pull(ref))

    async def start(self, name: str | None = None, **settings: Any) -> AsyncSandbox:
        """Only a local one takes the `name`. The caller closes it."""
        given = {key: value for key, value in settings.items() if value is not None}
        box = self.server.sandbox(**given) if self.server else AsyncSandbox(name=name, **given)
        return await box.__aenter__()


def _image(ref: str, info: pinfold.ImageInfo) -> Image:
    config = info.config.get("config") or {}
    return Image(ref, config.get("WorkingDir") or "/", tuple(config.get("Entrypoint") or ()))
