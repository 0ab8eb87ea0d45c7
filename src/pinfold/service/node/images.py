"""Which stored image a tenant may start from.

The image store serves a name to whoever asks. So a name that is pulled with a tenant's login is
marked private *before* the pull, and from then on each tenant must get it from the registry once.
"""

from __future__ import annotations

import asyncio
import json
from weakref import WeakValueDictionary

from pinfold.backends.local.origin import image_store
from pinfold.concurrency.waiting import offload
from pinfold.images import reference
from pinfold.images.model import Progress
from pinfold.images.sweep import ListedImage
from pinfold.service.node.own_images import OwnImages, find_own
from pinfold.service.records.model import EMPTY_IMAGE
from pinfold.service.records.store import Store
from pinfold.service.settings import ServerSettings
from pinfold.spec.errors import InvalidError, PinfoldError, suppress_code

_FACT = "private-image "


class Images:
    def __init__(self, settings: ServerSettings, state: str, store: Store) -> None:
        self.own = OwnImages(settings, state, store)
        self._images = image_store(state)
        self._store = store
        self._shared = bool(settings.tenants)
        self._private: dict[str, dict[str, str]] = {}  # Name, then tenant, to the id it was given.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def load(self) -> None:
        facts = await self._store.facts(_FACT)
        self._private = {name: json.loads(grants) for name, grants in facts.items()}

    def check_name(self, ref: str) -> None:
        if self.own.transfer:
            self.own.transfer.check_image(ref)

    async def find(self, tenant: str, ref: str) -> str | None:
        """The id of the tenant's own image, or else of a shared one. Nothing is pulled."""
        if record := await find_own(self._store, tenant, ref):
            return await self.own.at_hand(record)
        if not reference.id_prefix(ref):
            return await self._usable(tenant, reference.parse(ref).full)
        if self._shared:
            message = "on a server with several tenants, give a shared image's name and not its id"
            raise InvalidError(message, "image_name_invalid")
        return ref

    async def resolve(
        self, tenant: str, ref: str, login: tuple[str, str] | None, progress: Progress | None = None
    ) -> str:
        """The id of the image, which is pulled if need be."""
        self.check_name(ref)
        if found := await self.find(tenant, ref):
            return found
        name = reference.parse(ref).full
        async with self._turns.setdefault(name, asyncio.Lock()):
            if ref == EMPTY_IMAGE:
                return await self._usable(tenant, name) or await offload(self._make_empty)
            return await self._usable(tenant, name) or await self._pull(
                tenant, name, login, progress
            )

    def _make_empty(self) -> str:
        found = self._images.recall(EMPTY_IMAGE)
        return (found or self._images.commit(None, [], {}, cache_key=EMPTY_IMAGE)).id

    async def stands_for(self, tenant: str, ref: str, id: str) -> bool:
        """Whether `ref`, which once resolved to `id`, still does. Nothing is pulled."""
        return bool(reference.id_prefix(ref)) or await self.find(tenant, ref) == id

    async def usable_by(self, tenant: str) -> list[tuple[str, ListedImage]]:
        """Each stored name that `resolve` would give this tenant without a pull, newest first."""
        stored = await offload(self._images.list)
        named = [(name, image) for image in stored for name in image.names]
        return [(n, i) for n, i in named if self._granted(tenant, reference.parse(n).full, i.id)]

    def _granted(self, tenant: str, name: str, id: str) -> bool:
        grants = self._private.get(name)
        return grants is None or grants.get(tenant) == id

    async def _usable(self, tenant: str, name: str) -> str | None:
        with suppress_code("image_not_found"):
            found = (await offload(lambda: self._images.get(name))).id
            return found if self._granted(tenant, name, found) else None
        return None

    async def _pull(
        self, tenant: str, name: str, login: tuple[str, str] | None, progress: Progress | None
    ) -> str:
        marking = login is not None and name not in self._private
        if marking:
            await self._remember(name, {})
        try:
            found = (await offload(lambda: self._images.pull(name, progress, login=login))).id
        except PinfoldError:
            if marking:
                await self._remember(name, None)
            raise
        if name in self._private:
            await self._remember(name, self._private[name] | {tenant: found})
        return found

    async def _remember(self, name: str, grants: dict[str, str] | None) -> None:
        await self._store.set_fact(_FACT + name, None if grants is None else json.dumps(grants))
        if grants is None:
            del self._private[name]
        else:
            self._private[name] = grants
