"""The REST API's volumes, and their files. A volume's id is its name."""

from __future__ import annotations

import posixpath
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import Field

from pinfold.api.auth import ServiceOf, TenantOf, admit, service_of
from pinfold.api.e2b import views, wire
from pinfold.api.e2b.convert import VolumeName
from pinfold.api.e2b.wire import Model
from pinfold.api.flow import allow_body
from pinfold.api.streaming import download_range, json_array
from pinfold.service.files.filesystem import Filesystem, Rights
from pinfold.service.resources.volumes import PLACE
from pinfold.service.tenants import tokens
from pinfold.spec.checks import check_path
from pinfold.spec.errors import FileError, InvalidError, PinfoldError, printable
from pinfold.spec.values import FileInfo

router = APIRouter()

Id = Annotated[int | None, Field(ge=0, lt=2**32 - 1)]
_CONTENT = "/volumecontent/{name}"


class NewVolume(Model):
    name: VolumeName


class Metadata(Model):
    uid: Id = None
    gid: Id = None
    mode: Annotated[int | None, Field(ge=0, le=0o7777)] = None

    def rights(self, mode: int | None = None) -> Rights:
        ids = (None if id is None else str(id) for id in (self.uid, self.gid))
        return Rights(mode if self.mode is None else self.mode, *ids)


class NewEntry(Metadata):
    path: str
    force: bool = False


def _token(request: Request, tenant: str, name: str) -> str:
    return f"{tenant}.{service_of(request).signer.digest('volume', f'{tenant} {name}')}"


def _view(request: Request, tenant: str, name: str) -> dict[str, str]:
    token = _token(request, tenant, name)
    return {"volumeID": name, "name": name, "token": token, "domain": views.domain(request)}


@router.post("/volumes")
async def create(
    request: Request, service: ServiceOf, tenant: TenantOf, body: NewVolume
) -> Response:
    await service.volumes.create(tenant, body.name)
    return wire.reply(_view(request, tenant, body.name), 201)


@router.get("/volumes")
async def list_all(service: ServiceOf, tenant: TenantOf) -> Response:
    names = await service.volumes.all(tenant)
    return await json_array(wire.encode({"volumeID": name, "name": name}) for name in names)


@router.get("/volumes/{name}")
async def get(request: Request, service: ServiceOf, tenant: TenantOf, name: str) -> Response:
    await service.volumes.node_of(tenant, name)
    return wire.reply(_view(request, tenant, name))


@router.delete("/volumes/{name}", status_code=204)
async def delete(service: ServiceOf, tenant: TenantOf, name: str) -> None:
    await service.volumes.delete(tenant, name)


async def _files(request: Request, name: str) -> AsyncIterator[Filesystem]:
    given = request.headers.get("authorization", "").removeprefix("Bearer ")
    if not tokens.same(given, _token(request, tenant := given.partition(".")[0], name)):
        raise PinfoldError("this needs the volume's token", "unauthorized")
    async with service_of(request).volumes.files(admit(request, tenant), name) as tree:
        yield tree


# The volume is free again before the answer goes out, unless that is the file itself.
Tree = Annotated[Filesystem, Depends(_files, scope="function")]


def _inside(path: str) -> str:
    return (PLACE + posixpath.normpath("/" + check_path("path", path or "/").lstrip("/"))).rstrip(
        "/"
    )


def _entry(path: str, info: FileInfo) -> dict[str, Any]:
    path = path.removeprefix(PLACE) or "/"
    entry = {key: getattr(info, key) for key in ("size", "mode", "uid", "gid")}
    entry |= dict.fromkeys(("atime", "mtime", "ctime"), wire.moment(info.mtime))
    entry |= {"name": posixpath.basename(path) or "/", "path": path}
    entry["type"] = "unknown" if info.kind == "other" else info.kind
    return entry | ({"target": info.target} if info.target else {})


async def _described(tree: Filesystem, path: str, status: int = 200) -> Response:
    return wire.reply(_entry(path, await tree.files.stat(path, follow_symlinks=False)), status)


@router.get(f"{_CONTENT}/path")
async def stat(tree: Tree, path: str) -> Response:
    return await _described(tree, _inside(path))


@router.patch(f"{_CONTENT}/path")
async def change(tree: Tree, path: str, body: Metadata) -> Response:
    await tree.set_rights(_inside(path), body.rights())
    return await _described(tree, _inside(path))


@router.delete(f"{_CONTENT}/path", status_code=204)
async def remove(tree: Tree, path: str) -> None:
    if _inside(path) == PLACE:
        raise InvalidError("a volume's top directory goes only with the volume")
    await tree.files.remove(_inside(path), recursive=True)


@router.get(f"{_CONTENT}/dir")
async def list_folder(tree: Tree, path: str, depth: Annotated[int, Query(ge=1)] = 1) -> Response:
    return await json_array(
        wire.encode(_entry(*each)) async for each in tree.walk(_inside(path), depth)
    )


async def _make_way(tree: Filesystem, asked: NewEntry) -> str:
    """With `force`, missing directories are made, and what is there is no error."""
    path = _inside(asked.path)
    if not asked.force:
        await tree.files.stat(posixpath.dirname(path))
        if await tree.files.exists(path):
            raise FileError(f"{printable(asked.path)}: File exists", "volume_exists")
    missing, above = [], posixpath.dirname(path)
    while not await tree.files.exists(above):
        missing.append(above)
        above = posixpath.dirname(above)
    for folder in reversed(missing):
        await tree.make_folder(folder, asked.rights()._replace(mode=0o777))
    return path


@router.post(f"{_CONTENT}/dir")
async def make_folder(tree: Tree, asked: Annotated[NewEntry, Query()]) -> Response:
    await tree.make_folder(path := await _make_way(tree, asked), asked.rights(0o777))
    return await _described(tree, path, 201)


@router.put(f"{_CONTENT}/file")
async def write(request: Request, tree: Tree, asked: Annotated[NewEntry, Query()]) -> Response:
    allow_body(request.scope, None)
    path = await _make_way(tree, asked)
    async with aclosing(request.stream()) as content:
        await tree.write(path, content, asked.rights(0o666))
    return await _described(tree, path, 201)


@router.get(f"{_CONTENT}/file")
async def read(tree: Annotated[Filesystem, Depends(_files)], path: str) -> Response:
    return await download_range(tree.files, _inside(path), None, {})
