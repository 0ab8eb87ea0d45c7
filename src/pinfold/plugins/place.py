"""Where a plug-in's sandboxes are: on this machine, or on a server."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

import pinfold
from pinfold import AsyncImages, AsyncSandbox, ImageError, InvalidError


class Image(NamedTuple):
    """What Docker would start it with. A server's is known only by its name."""

    ref: str
    workdir: str | None = None
    entrypoint: tuple[str, ...] = ()


class Place:
    """It is the server at `url`, or at $PINFOLD_URL, or else this machine."""

    def __init__(self, url: str | None = None) -> None:
        url = url or os.environ.get("PINFOLD_URL")
        self.server = pinfold.connect(url).aio if url else None

    def require_local(self, what: str) -> None:
        if self.server:
            raise InvalidError(
                f"{what} works only on this machine; a server needs a prebuilt image"
            )

    async def build(self, dockerfile: Path, cache: bool = True) -> Image:
        """However many processes ask at once, each step runs in one of them."""
        self.require_local("a Dockerfile")
        return _image(
            await AsyncImages().build(dockerfile.parent, dockerfile=dockerfile, cache=cache)
        )

    async def image(self, ref: str) -> Image:
        if self.server:
            return Image(ref)
        try:
            return _image(await AsyncImages().get(ref))
        except ImageError as error:
            if error.code != "image_not_found":
                raise
        return _image(await AsyncImages().pull(ref))

    async def start(self, name: str | None = None, **settings: Any) -> AsyncSandbox:
        """Only a local one takes the `name`. The caller closes it."""
        given = {key: value for key, value in settings.items() if value is not None}
        box = self.server.sandbox(**given) if self.server else AsyncSandbox(name=name, **given)
        return await box.__aenter__()


def _image(info: pinfold.ImageInfo) -> Image:
    config = info.config.get("config") or {}
    return Image(info.id, config.get("WorkingDir") or "/", tuple(config.get("Entrypoint") or ()))
