"""What a tenant can do with images. Ask `Service.images` for it, which finds a node first."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, BinaryIO, TypeVar

from pinfold.backends.local.origin import image_store
from pinfold.build import builder, uploads
from pinfold.build.archives import named_images
from pinfold.build.dockerfile import Dockerfile
from pinfold.build.local import LocalImages
from pinfold.build.scope import BuildScope
from pinfold.build.tunnels import Tunnels
from pinfold.concurrency.cancellation import Cancellable
from pinfold.concurrency.waiting import offload
from pinfold.host.keeper_client import owner
from pinfold.images import reference
from pinfold.images.endpoints import Route
from pinfold.images.model import Image, Progress
from pinfold.rootfs.plan import Extras
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.node.local import LocalNode
from pinfold.service.node.own_images import find_own
from pinfold.service.records.model import CreateRequest, Egress, ImageRecord
from pinfold.service.resources.helpers import Helpers
from pinfold.service.resources.sandboxes import Sandboxes
from pinfold.service.tasks import race
from pinfold.service.tenants import capacity
from pinfold.spec.errors import ImageError, InvalidError, StateError, printable
from pinfold.spec.images import BuildRequest, ImageInfo, Listener, Login, layer_progress
from pinfold.spec.network import Policy, format_endpoint, parse_endpoint

T = TypeVar("T")


def _missing(ref: str) -> ImageError:
    return ImageError(f"there is no image '{printable(ref)}' on this server", "image_not_found")


def _shown(name: str) -> list[str]:
    return [] if reference.id_prefix(name) else [str(reference.parse(name))]


def _infos(records: list[ImageRecord]) -> dict[str, ImageInfo]:
    found: dict[str, dict[str, Any]] = {}
    for each in records:
        about = {key: getattr(each, key) for key in ("platform", "layers", "size", "config")}
        row = found.setdefault(each.image, about | {"names": (), "added": each.created})
        row["names"] = tuple(sorted([*row["names"], *_shown(each.name)]))
    return {id: ImageInfo(id=id, **row) for id, row in found.items()}


class TenantImages:
    def __init__(self, node: LocalNode, sandboxes: Sandboxes, helpers: Helpers) -> None:
        self._node, self._sandboxes, self._own = node, sandboxes, node.images.own
        self._helpers = helpers
        self._rows, self._images = node.store.images, image_store(node.state)

    async def all(self, tenant: str) -> list[ImageInfo]:
        """Its own and the shared ones, newest first."""
        own = await self._rows.unended(tenant=tenant)
        found, taken = _infos(own), {record.name for record in own}
        shared: dict[str, list[str]] = {}
        for name, row in await self._node.images.usable_by(tenant):
            if reference.parse(name).full not in taken:
                shared.setdefault(row.id, []).append(name)
        for info in await offload(lambda: LocalImages().described(shared.keys())):
            names = sorted([*shared[info.id], *(found[info.id].names if info.id in found else ())])
            found[info.id] = ImageInfo(**vars(info) | {"names": tuple(names)})
        return sorted(found.values(), key=lambda info: -info.added)

    async def get(self, tenant: str, ref: str) -> ImageInfo:
        if record := await find_own(self._node.store, tenant, ref):
            same = await self._rows.by_handle(tenant, record.handle)
            return _infos([record, *(each for each in same if each.id != record.id)])[record.image]
        info = await offload(partial(LocalImages().get, await self.stored(tenant, ref)))
        usable = {name for name, _ in await self._node.images.usable_by(tenant)}
        return ImageInfo(**vars(info) | {"names": tuple(n for n in info.names if n in usable)})

    async def stored(self, tenant: str, ref: str) -> str:
        """The id of an image that it can use without a pull."""
        if found := await self._node.images.find(tenant, ref):
            return found
        raise _missing(ref)

    async def tag(self, tenant: str, ref: str, name: str) -> None:
        reference.parse_tag(name)
        await self._own.add(tenant, await self.stored(tenant, ref), name)

    async def remove(self, tenant: str, ref: str, force: bool) -> list[str]:
        if not (record := await find_own(self._node.store, tenant, ref)):
            await self.stored(tenant, ref)
            message = "that image is the server's, and only its operator can remove it"
            raise InvalidError(message, "forbidden")
        same = await self._rows.by_handle(tenant, record.handle)
        last = reference.id_prefix(ref) or sum(bool(_shown(each.name)) for each in same) == 1
        if last and not force and self._sandboxes.uses_image(tenant, record.image):
            raise ImageError(f"cannot remove {printable(ref)}: it is in use", "image_in_use")
        await self._own.remove(gone := same if last else [record])
        return sorted(name for each in gone for name in _shown(each.name)) + [record.image] * bool(
            last
        )

    async def _take(self, tenant: str, name: str, fetch: Callable[..., Image]) -> str:
        """`fetch` stores an image under the `hold` that it is given."""
        capacity.require_disk(self._node.settings, self._node.state)
        await self._own.require_room(tenant, name)
        async with self._own.arriving() as hold:
            image = await offload(partial(fetch, hold=hold), interrupted="stop")
            return (await self._own.add(tenant, image.id, name)).image

    async def pull(
        self,
        tenant: str,
        name: str,
        platform: str | None,
        login: Login | None,
        told: Listener | None,
    ) -> str:
        self._node.images.check_name(name)
        progress = layer_progress(told)
        pull = partial(self._images.pull, name, progress, platform=platform, login=login)
        return await self._take(tenant, name, pull)

    async def load(
        self,
        tenant: str,
        archive: str,
        name: str | None,
        select: str | None,
        platform: str | None,
        told: Listener | None,
    ) -> list[str]:
        """Gives the names."""

        def find_names() -> list[str]:
            with named_images(archive, select, uploads.MAX_UPLOAD) as (_, names):
                return names

        if not (names := [name] if name else await offload(find_names)):
            raise InvalidError("it has no image with a name, so give the image one")
        for each in names:
            how = {"platform": platform, "select": select if name else each}
            load = partial(self._images.import_image, archive, each, layer_progress(told), **how)
            await self._take(tenant, each, load)
        return names

    async def save(self, tenant: str, ref: str, output: BinaryIO) -> None:
        image = await self.stored(tenant, ref)
        await offload(partial(self._images.export, image, output, name=ref), interrupted="finish")

    async def push(self, tenant: str, name: str, login: Login | None, told: Listener | None) -> str:
        """It goes out as a sandbox of the tenant's would, and has none of the server's logins."""
        from pinfold.images.push import push_image

        host, port = parse_endpoint(reference.parse_tag(name).registry)
        self._node.images.check_name(name)
        image = await self.stored(tenant, name)
        egress = Egress(rules=(("allow", format_endpoint(host, port or 443)),))
        async with self._helpers.running(tenant, "push", CreateRequest(egress=egress)) as managed:
            with closing(Tunnels(managed.handle)) as tunnels:
                root, route = f"{self._node.state}/images", Route(os.environ, tunnels.to)
                asked = root, owner, image, name, login, layer_progress(told), route
                return await offload(partial(push_image, *asked), interrupted="stop")

    async def build(
        self, place: ManagedSandbox, request: BuildRequest, file: Dockerfile, told: Listener | None
    ) -> str:
        """`place` is an idle helper, which takes up the quota, and whose end stops the build.

        Each RUN has its limits and its network.
        """
        tenant, loop, built = place.record.tenant, asyncio.get_running_loop(), []
        for name in request.names or (None,):
            await self._own.require_room(tenant, name and reference.parse_tag(name).full)
        given = await self._node.box_settings(tenant, place.record.request, {"image": None})
        policy: Policy = given["network"]
        sandbox = {k: v for k, v in given.items() if k not in ("image", "intercept", "env")}
        sandbox |= {"network": policy if policy != Policy() else "deny", **request.sandbox}
        logins = {reference.canonical_registry(host): pair for host, pair in request.logins.items()}

        async def find(name: str, progress: Progress | None) -> str:
            if reference.id_prefix(name):
                return await self.stored(tenant, name)
            login = logins.get(reference.parse(name).registry)
            if request.pull:
                return await self.pull(tenant, name, None, login, told)
            return await self._node.images.resolve(tenant, name, login, progress)

        def resolve(name: str, _: BuildRequest, progress: Progress | None) -> str:
            with Cancellable(
                (found := asyncio.run_coroutine_threadsafe(find(name, progress), loop)).cancel
            ):
                return found.result()

        async def work() -> None:
            site = BuildScope(f"tenant {tenant}", resolve, Extras(hosted=True))
            asked = request._replace(names=(), sandbox=sandbox), file, "", told, site
            built.append(await offload(partial(builder.run, *asked), interrupted="stop"))

        await race(work(), place.outlast(place.record.state))
        if not built:
            raise StateError(f"the build was stopped: {place.record.message}", "sandbox_ended")
        for name in request.names or (None,):
            await self._own.add(tenant, built[0].id, name)
        return built[0].id
