"""A tenant's images.

A request for long work is a line of JSON, and then any archive. The answer is lines of JSON:
events and warnings, and last a result or an error. The work stops if the client leaves.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from json import dumps
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import Base64Bytes, Field
from starlette.types import Receive, Scope, Send

from pinfold.api import errors
from pinfold.api.auth import ServiceOf, TenantOf
from pinfold.api.flow import allow_body
from pinfold.api.opensandbox import convert, schema
from pinfold.api.opensandbox.vault import CredentialVaultCreateRequest
from pinfold.api.opensandbox.views import moment
from pinfold.api.parsing import Filled, Items, Map, Model, Pairs, Short, Text, parse
from pinfold.api.streaming import Streamed, json_array
from pinfold.build import builder, dockerfile, uploads
from pinfold.concurrency.waiting import offload
from pinfold.service.node import spool
from pinfold.service.records.model import CreateRequest
from pinfold.service.tenants.fairness import compute, meter
from pinfold.spec.errors import InvalidError
from pinfold.spec.images import BuildRequest, ImageEvent, ImageInfo, Listener

M = TypeVar("M", bound=Model)

router = APIRouter(tags=["pinfold"])

MAX_OPTIONS = 16 << 20
MAX_UNSENT = 2000  # Events that wait for a slow reader. More are dropped.


class Push(Model):
    name: Filled
    login: tuple[Short, Text] | None = Field(None, repr=False)


class Pull(Push):
    platform: Short | None = None


class Load(Model):
    name: Filled | None = None
    select: Filled | None = None
    platform: Short | None = None


class Build(Model):
    dockerfile: Base64Bytes
    tags: Items[Filled] = Field([], max_length=256)
    args: Pairs = Field({})
    target: Short | None = None
    labels: Pairs = Field({})
    cache: bool = True
    pull: bool = False
    logins: Map[Short, tuple[Short, Text]] = Field({}, repr=False)
    build_secrets: Map[Short, Base64Bytes] = Field({}, repr=False)
    resource_limits: schema.ResourceLimits | None = None
    network_policy: schema.NetworkPolicy | None = None
    vault: CredentialVaultCreateRequest | None = Field(None, repr=False)
    env: Pairs = Field({})


class Tag(Model):
    ref: Filled
    name: Filled


def _view(info: ImageInfo) -> dict[str, Any]:
    row = vars(info) | {"addedAt": moment(info.added).isoformat()}
    return {key: value for key, value in row.items() if key != "added"}


@router.get("/images")
async def list_images(service: ServiceOf, tenant: TenantOf) -> dict[str, Any]:
    """An item for each name."""
    items = [
        {
            "name": name,
            "id": info.id,
            "platform": info.platform,
            "layers": info.layers,
            "size": info.size,
            "addedAt": moment(info.added),
        }
        for info in await service.images.all(tenant)
        for name in info.names
    ]
    return {"items": items}


@router.get("/images/details")
async def describe_images(service: ServiceOf, tenant: TenantOf, ref: str | None = None) -> Response:
    """An item for each image, with its config."""
    images = service.images
    found = await images.all(tenant) if ref is None else [await images.get(tenant, ref)]
    return await json_array((dumps(_view(each)).encode() for each in found), b'{"items":', b"}")


@router.post("/images/tag", status_code=204)
async def tag_image(service: ServiceOf, tenant: TenantOf, body: Tag) -> None:
    await service.images.tag(tenant, body.ref, body.name)


@router.delete("/images")
async def remove_image(
    service: ServiceOf, tenant: TenantOf, ref: str, force: bool = False
) -> dict[str, Any]:
    return {"removed": await service.images.remove(tenant, ref, force)}


class _Holding(Streamed):
    """It closes `held` however it ends."""

    media_type = "application/x-ndjson"
    heartbeat, pulse = 1, b"\n"

    def __init__(self, pieces: AsyncGenerator[bytes, None], held: AsyncExitStack) -> None:
        super().__init__(pieces)
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._held):
            await super().__call__(scope, receive, send)


@router.get("/images/archive")
async def save_image(service: ServiceOf, tenant: TenantOf, ref: str) -> Response:
    images = service.images
    await images.stored(tenant, ref)

    async def pieces() -> AsyncGenerator[bytes, None]:
        async def write() -> None:
            with open(writing, "wb") as pipe:
                await images.save(tenant, ref, pipe)

        reading, writing = os.pipe()
        with open(reading, "rb", buffering=0) as source:
            writer = asyncio.create_task(write())
            writer.add_done_callback(asyncio.Task.exception)  # The reader may have left.
            while data := await offload(partial(source.read, 1 << 18), interrupted="finish"):
                yield data
        await writer

    return Streamed(pieces(), media_type="application/x-tar")


async def _read(request: Request, model: type[M]) -> tuple[M, AsyncIterator[bytes]]:
    """The line of JSON, and what follows it."""
    allow_body(request.scope, None)
    pieces, line, rest = aiter(request.stream()), bytearray(), b""
    async for piece in pieces:
        start, end, rest = piece.partition(b"\n")
        meter.get().require(len(start))
        if len(line := line + start) > MAX_OPTIONS:
            raise InvalidError(f"the line of JSON is over {MAX_OPTIONS} bytes", "too_large")
        if end:
            break

    async def remainder() -> AsyncIterator[bytes]:
        yield rest
        async for piece in pieces:
            yield piece

    return await parse(model, line), remainder()


def _working(
    held: AsyncExitStack,
    work: Callable[[Listener], Awaitable[object]],
    warnings: list[str] | None = None,
) -> Response:
    async def lines() -> AsyncGenerator[bytes, None]:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[dict[str, Any]]()

        def tell(event: ImageEvent) -> None:
            if events.qsize() < MAX_UNSENT:
                loop.call_soon_threadsafe(events.put_nowait, {"event": vars(event)})

        async def run() -> None:
            try:
                events.put_nowait({"result": await work(tell)})
            except Exception as error:
                status, code, message = errors.describe(error)
                problem = {"code": code, "message": message}
                events.put_nowait(
                    {"error": problem, "status": status, "class": type(error).__name__}
                )

        for warning in warnings or ():
            yield dumps({"warning": warning}).encode() + b"\n"
        task = asyncio.create_task(run())
        try:
            while "event" in (line := await events.get()):
                yield dumps(line).encode() + b"\n"
            await held_here.aclose()  # So that the client's next build finds the quota free.
            yield dumps(line).encode() + b"\n"
        finally:
            task.cancel()

    held_here = held.pop_all()
    return _Holding(lines(), held_here)


@router.post("/images/pull")
async def pull_image(request: Request, service: ServiceOf, tenant: TenantOf) -> Response:
    images, (body, _) = service.images, await _read(request, Pull)

    async def pull(told: Listener) -> object:
        await images.pull(tenant, body.name, body.platform, body.login, told)
        return _view(await images.get(tenant, body.name))

    return _working(AsyncExitStack(), pull)


@router.post("/images/push")
async def push_image(request: Request, service: ServiceOf, tenant: TenantOf) -> Response:
    images, (body, _) = service.images, await _read(request, Push)
    return _working(AsyncExitStack(), partial(images.push, tenant, body.name, body.login))


@router.post("/images/load")
async def load_image(request: Request, service: ServiceOf, tenant: TenantOf) -> Response:
    images, (body, data) = service.images, await _read(request, Load)

    async def load(told: Listener) -> object:
        names = await images.load(tenant, archive, body.name, body.select, body.platform, told)
        found = [await images.get(tenant, name) for name in names]
        return [*map(_view, {each.id: each for each in found}.values())]

    async with AsyncExitStack() as held:
        archive = f"{await held.enter_async_context(spool.workspace())}/archive"
        await spool.receive(service.node, data, archive)
        return _working(held, load)


@router.post("/images/build")
async def build_image(request: Request, service: ServiceOf, tenant: TenantOf) -> Response:
    images, (body, data) = service.images, await _read(request, Build)
    limits, gpus = convert.resources(body.resource_limits)
    if gpus:
        raise InvalidError("a build has no GPU")
    sandbox: dict[str, Any] = {}
    if body.vault:
        sandbox["secrets"] = await compute(
            len(body.vault.bindings), partial(body.vault.parse, body.env)
        )
    asked = BuildRequest(
        context="",
        names=tuple(body.tags),
        arguments=body.args,
        target=body.target,
        labels=body.labels,
        cache=body.cache,
        pull=body.pull,
        logins=body.logins,
        secrets=body.build_secrets,
        sandbox=sandbox,
    )

    def prepare() -> tuple[dockerfile.Dockerfile, list[str]]:
        os.mkdir(f"{work}/context")
        with open(f"{work}/tar", "rb") as tar:
            uploads.unpack_context(tar, f"{work}/context")
        os.unlink(f"{work}/tar")
        return (file := dockerfile.parse(body.dockerfile)), builder.unused_arguments(asked, file)

    async def build(told: Listener) -> object:
        id = await images.build(place, asked._replace(context=f"{work}/context"), file, told)
        return _view(await images.get(tenant, id))

    async with AsyncExitStack() as held:
        work = await held.enter_async_context(spool.workspace())
        await spool.receive(service.node, data, f"{work}/tar")
        terms = CreateRequest(limits=limits, egress=convert.egress(body.network_policy))
        place = await held.enter_async_context(service.helpers.running(tenant, "build", terms))
        file, warnings = await offload(prepare, interrupted="finish")
        return _working(held, build, warnings)
