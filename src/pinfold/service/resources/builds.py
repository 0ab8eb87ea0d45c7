"""Named templates. Each is its builds: a tenant's image, with a size and a command to start."""

from __future__ import annotations

import asyncio
import glob
import os
import re
import time
import uuid
from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import sqlalchemy as sa

from pinfold.build import uploads
from pinfold.build.dockerfile import Dockerfile
from pinfold.concurrency.waiting import offload
from pinfold.service.node import spool
from pinfold.service.node.local import LocalNode
from pinfold.service.node.own_images import find_own
from pinfold.service.records.database import persist, take_turn
from pinfold.service.records.model import BuildRecord, CreateRequest, Hook, handle_for
from pinfold.service.records.store import BUILDS
from pinfold.service.resources.helpers import Helpers
from pinfold.service.resources.images import TenantImages
from pinfold.service.resources.snapshots import INTERRUPTED
from pinfold.service.routing import Router
from pinfold.service.tasks import Tasks, explained
from pinfold.service.tenants.capacity import over_quota
from pinfold.spec.errors import InvalidError, PinfoldError, StateError
from pinfold.spec.images import BuildRequest, ImageEvent
from pinfold.spec.limits import Limits

DEFAULT_TAG = "default"
MAX_TAGS = 256
MAX_BUILD_LOG = 2 << 20
MAX_READY_SECONDS = 600
MAX_UPLOAD_AGE = 24 * 3600
NAME, TAG = r"[a-z0-9][a-z0-9_./-]{0,127}", r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
# What the SDKs send for a Dockerfile's CMD. It was meant to be waited for once, not at each start.
_NO_READY_COMMAND = "sleep 20"
_LOGIN = (
    '[ -x /bin/bash ] && s=/bin/bash || s=/bin/sh; exec $s -l -c "PATH=\\$1:\\$PATH; shift\n$0" '
    '$s "$PATH"'
)


class Recipe(NamedTuple):
    """`files` names the upload that is unpacked in each directory of the context."""

    file: Dockerfile
    files: dict[str, str]
    request: BuildRequest
    start: str | None
    ready: str | None


def in_login_shell(command: str) -> list[str]:
    """The image's PATH comes before whatever the profile sets."""
    return ["/bin/sh", "-c", _LOGIN, command]


def image_name(build: BuildRecord) -> str:
    return f"templates.invalid/builds:{build.id}"


def request_for(build: BuildRecord) -> CreateRequest:
    request = CreateRequest(image=image_name(build), limits=build.limits)
    if not (build.start or build.ready):
        return request
    check = () if build.ready == _NO_READY_COMMAND else in_login_shell(build.ready or "true")
    return request.but(
        entrypoint=tuple(in_login_shell(build.start)) if build.start else None,
        ready=Hook(name="ready", command=tuple(check), timeout=MAX_READY_SECONDS),
    )


def tagged(builds: Iterable[BuildRecord], *states: str) -> dict[str, BuildRecord]:
    """The build that each tag stands for, among those in these states."""
    given = [(at, tag, b) for b in builds if b.state in states for tag, at in b.tags.items()]
    return {tag: build for _, tag, build in sorted(given, key=lambda each: each[0])}


def _check_tags(tags: Iterable[str]) -> dict[str, float]:
    found = dict.fromkeys(tags, time.time())
    if len(found) > MAX_TAGS or not all(re.fullmatch(TAG, tag) for tag in found):
        raise InvalidError(f"a build has up to {MAX_TAGS} tags, of letters, digits, _ . and -")
    return found


class _Log:
    def __init__(self) -> None:
        self.lines: list[tuple[float, str]] = []
        self.step = 0
        self._size = 0

    def say(self, text: str) -> None:
        if self._size <= MAX_BUILD_LOG:
            self._size += len(text) + 40
            self.lines.append((time.time(), text if self._size <= MAX_BUILD_LOG else "[log cut]"))

    def hear(self, event: ImageEvent) -> None:
        if event.kind == "step":
            self.step = event.done
            self.say(f"[{event.done}/{event.total}] {event.text}")
        elif event.kind != "layer":
            self.say(event.text or "CACHED")


class TemplateBuilds:
    def __init__(
        self,
        node: LocalNode,
        helpers: Helpers,
        images: TenantImages,
        router: Router,
        tasks: Tasks,
    ) -> None:
        self._node, self._helpers, self._images = node, helpers, images
        self._router, self._tasks, self._rows = router, tasks, node.store.builds
        self._uploads = f"{node.state}/server/uploads"
        self._running: dict[str, tuple[asyncio.Task[None], _Log]] = {}

    async def of(self, tenant: str, name: str) -> list[BuildRecord]:
        """Of the template with this name or id, newest first."""
        found = await self._rows.by_handle(tenant, handle_for(name.lower()))
        if not found and re.fullmatch("[0-9a-f]{20}", name):
            found = await self._rows.by_handle(tenant, name)
        return sorted((each for each in found if not each.hidden), key=lambda each: -each.created)

    async def find(self, tenant: str, ref: str) -> BuildRecord | None:
        """For NAME, NAME:TAG or NAME:BUILD. It raises if the template lacks such a build."""
        name, _, tag = ref.partition(":")
        if not (builds := await self.of(tenant, name)):
            return None
        ready = tagged(builds, "Ready") | {b.id: b for b in builds if b.state == "Ready"}
        if found := ready.get(tag or DEFAULT_TAG):
            return found
        message = f"a finished build '{name}:{tag or DEFAULT_TAG}' does not exist"
        raise InvalidError(message, "template_not_found")

    async def announce(
        self, tenant: str, name: str, tags: list[str], limits: Limits
    ) -> BuildRecord:
        """It is forgotten unless it is started within a day."""
        if not re.fullmatch(NAME, name := name.lower()) or name.startswith("tpl_"):
            raise InvalidError("a template's name has letters, digits, _ . / and -, and no tpl_")
        record = BuildRecord(
            id=str(uuid.uuid4()),
            tenant=tenant,
            state="Waiting",
            name=name,
            tags=_check_tags(tags or [DEFAULT_TAG]),
            limits=limits,
            ended=time.time() + MAX_UPLOAD_AGE,
        )

        def guard(db: sa.Connection) -> None:
            most = self._node.settings.tenant(tenant).max_images
            count = sa.select(sa.func.count()).where(BUILDS.c.tenant == tenant, ~BUILDS.c.hidden)
            if (db.scalar(count) or 0) >= most:
                raise over_quota("max_images", most)

        await self._rows.add(record, guard)
        return record

    def has_upload(self, tenant: str, hash: str) -> bool:
        with suppress(FileNotFoundError):
            os.utime(f"{self._uploads}/{tenant}/{hash}")
            return True
        return False

    async def upload(self, tenant: str, hash: str, pieces: AsyncIterable[bytes]) -> None:
        def keep() -> None:
            os.makedirs(folder := f"{self._uploads}/{tenant}", 0o700, exist_ok=True)
            paths = [f"{work}/tar", *glob.glob(f"{glob.escape(folder)}/*")]
            if sum(map(os.path.getsize, paths)) > uploads.MAX_UPLOAD:
                message = f"a day's uploads have at most {uploads.MAX_UPLOAD} bytes"
                raise StateError(message, "quota_exceeded")
            os.rename(f"{work}/tar", f"{folder}/{hash}")

        async with spool.workspace() as work:
            await spool.receive(self._node, pieces, f"{work}/tar")
            await offload(keep, interrupted="finish")

    async def drop_uploads(self) -> None:
        def drop() -> None:
            for path in glob.glob(f"{glob.escape(self._uploads)}/*/*"):
                if os.path.getmtime(path) < time.time() - MAX_UPLOAD_AGE:
                    os.unlink(path)

        if os.path.isdir(self._uploads):
            await offload(drop)

    async def start(self, record: BuildRecord, recipe: Recipe) -> None:
        """Starting it again does nothing. A build for which there is no room fails here."""
        if record.state != "Waiting" or record.id in self._running:
            return
        if not all(self.has_upload(record.tenant, hash) for hash in recipe.files.values()):
            raise InvalidError("the files of a COPY step have not been uploaded")
        log, begun = _Log(), asyncio.get_running_loop().create_future()
        task = self._tasks.spawn(self._run(record, recipe, log, begun))
        self._running[record.id] = task, log
        task.add_done_callback(lambda _: self._running.pop(record.id))
        await asyncio.shield(begun)

    async def _run(
        self, record: BuildRecord, recipe: Recipe, log: _Log, begun: asyncio.Future[None]
    ) -> None:
        tenant, outcome = record.tenant, dict[str, object](state="Ready")
        record = record.but(start=recipe.start, ready=recipe.ready, node=self._node.store.node)
        try:
            async with self._helpers.running(
                tenant, "build", CreateRequest(limits=record.limits)
            ) as place:
                await self._rows.replace(record.but(state="Building", ended=None))
                begun.set_result(None)
                async with spool.workspace() as context:
                    await offload(
                        partial(self._unpack, tenant, recipe, context), interrupted="finish"
                    )
                    request = recipe.request._replace(context=context, names=(image_name(record),))
                    await self._images.build(place, request, recipe.file, log.hear)
            log.step = 0
            if record.start or record.ready:
                log.say("Trying the start and ready commands")
                async with self._helpers.running(tenant, "build", request_for(record)):
                    pass
        except Exception as error:
            if not begun.done():
                return begun.set_exception(error)
            await self._drop_image(record)
            steps = [recipe.file.stages[0].start, *recipe.file.stages[0].steps]
            message = re.sub(r"^Dockerfile line [0-9]+: ", "", str(explained(error)))
            outcome = {"state": "Failed", "message": message, "ended": time.time()}
            outcome["step"] = steps[min(log.step, len(steps)) - 1].line if log.step else -1
        finally:
            begun.cancel()
        logged = record.but(
            id=f"{record.id}-log", hidden=True, log=tuple(log.lines), ended=time.time()
        )
        with suppress(PinfoldError):
            await self._rows.add(logged.but(name=record.id))
        change = partial(self._change, tenant, [record.id], lambda now: now.but(**outcome))
        if not await persist(change):  # The template has been deleted.
            await self._drop_image(record)
        return None

    def _unpack(self, tenant: str, recipe: Recipe, context: str) -> None:
        for name, hash in recipe.files.items():
            os.mkdir(f"{context}/{name}")
            with open(f"{self._uploads}/{tenant}/{hash}", "rb") as file:
                uploads.unpack_context(file, f"{context}/{name}")

    async def _change(
        self, tenant: str, ids: list[str], edit: Callable[[BuildRecord], BuildRecord]
    ) -> bool:
        def work(db: sa.Connection) -> bool:
            take_turn(db, f"tenant {tenant}")
            found = [each for id in ids for each in self._rows.where_in(db, id=id)]
            return all(
                [self._rows.update_in(db, edit(e).but(changed=time.time())) for e in found]
                or [False]
            )

        return await self._node.store.run(work)

    async def log(self, record: BuildRecord) -> list[tuple[float, str]]:
        """That of a build that has ended is kept for as long as an ended sandbox's record is."""
        if running := self._running.get(record.id):
            return running[1].lines
        if record.state == "Building":
            await self._router.defer(record)
        return list((await self._rows.find(f"{record.id}-log") or record).log)

    async def add_tags(self, build: BuildRecord, tags: list[str]) -> None:
        _check_tags([*build.tags, *tags])
        more = _check_tags(tags)
        await self._change(build.tenant, [build.id], lambda now: now.but(tags=now.tags | more))

    async def remove_tags(self, builds: list[BuildRecord], tags: list[str]) -> None:
        def without(now: BuildRecord) -> BuildRecord:
            return now.but(tags={tag: at for tag, at in now.tags.items() if tag not in tags})

        await self._change(builds[0].tenant, [each.id for each in builds], without)

    async def delete(self, builds: list[BuildRecord]) -> None:
        for build in builds:
            if running := self._running.get(build.id):
                running[0].cancel()
                await asyncio.wait([running[0]])
            await self._rows.remove(build.id)
            await self._drop_image(build)

    async def _drop_image(self, build: BuildRecord) -> None:
        if image := await find_own(self._node.store, build.tenant, image_name(build)):
            await self._node.images.own.remove([image])

    async def recover(self) -> None:
        for record in await self._rows.unended(node=self._node.store.node, state="Building"):
            await self._drop_image(record)
            await self._rows.update(
                record.but(state="Failed", message=INTERRUPTED, ended=time.time())
            )
