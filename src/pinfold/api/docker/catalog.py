"""The images that an engine's clients see: the user's, or else only one sandbox's own."""

from __future__ import annotations

from collections.abc import Callable

from pinfold.api.docker.http import ApiError
from pinfold.backends.local.origin import image_store
from pinfold.images import reference
from pinfold.images.model import Image
from pinfold.images.sweep import ListedImage
from pinfold.spec.errors import ImageError, printable

MAX_OWN_IMAGES = 2000  # Each name counts too.


def no_image(ref: str) -> ApiError:
    return ApiError(404, "image_not_found", f"No such image: {printable(ref, 300)}")


class Catalog:
    """The user's. Names are as `Reference.full` writes them."""

    def __init__(self, state: str) -> None:
        self.store = image_store(state)

    def _id_of(self, ref: str) -> str:
        return ref

    def get(self, ref: str) -> Image:
        try:
            return self.store.get(self._id_of(ref))
        except ImageError as error:
            if error.code == "image_not_found":
                raise no_image(ref) from None
            raise

    def rows(self) -> list[ListedImage]:
        found = self.store.list()
        return [row._replace(names=[reference.parse(n).full for n in row.names]) for row in found]

    def row(self, id: str) -> ListedImage:
        for row in self.rows():
            if row.id == id:
                return row
        raise no_image(id)

    def take(self, name: str, fetch: Callable[[str | None], Image]) -> Image:
        """`fetch` stores an image under that name, or under the hold that it is given instead."""
        return fetch(None)

    def add(self, id: str, name: str = "") -> None:
        if name:
            self.store.tag(id, name)

    def remove(self, id: str, name: str = "") -> None:
        """A name, or all of them. With the last, the image goes unless something keeps it."""
        self.store.remove(name or id, force=True)


class OwnCatalog(Catalog):
    """A sandbox's. Its names are holds, so it moves none of the user's and sees none."""

    def __init__(self, state: str, owner: str) -> None:
        super().__init__(state)
        self._prefix = f"sandbox:{owner}:"

    def _held(self) -> dict[str, str]:
        """Ids by name. Each id is also there under itself."""
        holds = self.store.holds().items()
        return {k.removeprefix(self._prefix): id for k, id in holds if k.startswith(self._prefix)}

    def _id_of(self, ref: str) -> str:
        held = self._held()
        if digits := reference.id_prefix(ref):
            found = {id for id in held.values() if id.startswith(f"sha256:{digits}")}
        else:
            found = {held[name]} if (name := reference.parse(ref).full) in held else set()
        if len(found) != 1:
            raise no_image(ref)
        return found.pop()

    def rows(self) -> list[ListedImage]:
        names: dict[str, list[str]] = {}
        for name, id in self._held().items():
            names.setdefault(id, []).extend([name] * (name != id))
        own = (row for row in self.store.list() if row.id in names)
        return [row._replace(names=names[row.id], cached=False, holds=[]) for row in own]

    def _require_room(self) -> None:
        if len(self._held()) >= MAX_OWN_IMAGES:
            message = f"a sandbox has at most {MAX_OWN_IMAGES} images and names"
            raise ApiError(403, "quota_exceeded", message)

    def take(self, name: str, fetch: Callable[[str | None], Image]) -> Image:
        self._require_room()
        image = fetch(self._prefix + reference.parse(name).full)
        self.store.hold(self._prefix + image.id, image.id)
        return image

    def add(self, id: str, name: str = "") -> None:
        self._require_room()
        for key in (id, *([reference.parse_tag(name).full] if name else ())):
            self.store.hold(self._prefix + key, id)

    def remove(self, id: str, name: str = "") -> None:
        keys = {key for key, held in self._held().items() if held == id}
        keys = {name} if name and keys - {name, id} else keys
        self.store.let_go(self._prefix + key for key in keys)
