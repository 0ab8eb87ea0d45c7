"""execd's routes for files and folders. They are served again for each uid and gid."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from pydantic import AfterValidator, Field, ValidationError

from pinfold.api.access import Reached
from pinfold.api.errors import HttpError
from pinfold.api.flow import allow_body
from pinfold.api.opensandbox.views import rfc3339, text_of
from pinfold.api.parsing import Items, Map, Strict
from pinfold.api.streaming import Streamed, download_range, json_array, primed
from pinfold.api.upload import Parts
from pinfold.service.files.filesystem import Filesystem, Rights
from pinfold.service.files.search import search
from pinfold.spec.errors import FileError, InvalidError, printable
from pinfold.spec.values import FileInfo

router = APIRouter()

_MAX_METADATA = 64 * 1024


async def _filesystem(request: Request, managed: Reached) -> AsyncIterator[Filesystem]:
    ids = [request.path_params[name] for name in ("uid", "gid") if name in request.path_params]
    try:
        yield Filesystem(managed.box, ":".join(ids) or None)
    except FileError as error:
        if error.code == "not_found":
            raise HttpError(404, "FILE_NOT_FOUND", str(error)) from None
        raise HttpError(400, error.code.upper(), str(error)) from None


def _bits(digits: int) -> int:
    if not re.fullmatch(r"[0-7]{1,4}", str(digits)):
        raise ValueError("a mode is octal digits written as a number, such as 644")
    return int(str(digits), 8)


Tree = Annotated[Filesystem, Depends(_filesystem, scope="function")]
Paths = Annotated[list[str], Query(alias="path")]
Mode = Annotated[int, AfterValidator(_bits)]


class Permission(Strict):
    owner: str | None = None
    group: str | None = None
    mode: Mode | None = None

    def rights(self) -> Rights:
        """Clients send 0 for a mode that they leave alone."""
        return Rights(self.mode or None, self.owner, self.group)


class FileMetadata(Permission):
    path: str


class RenameFileItem(Strict):
    src: str
    dest: str


class ReplaceFileContentItem(Strict):
    old: Annotated[str, Field(min_length=1)]
    new: str


async def _describer(tree: Filesystem) -> Callable[[str, FileInfo], dict[str, Any]]:
    users, groups = await tree.names("passwd"), await tree.names("group")

    def describe(path: str, info: FileInfo) -> dict[str, Any]:
        modified = rfc3339(info.mtime)
        return {
            "path": text_of(path),
            "type": info.kind,
            "size": info.size,
            "modified_at": modified,
            "created_at": modified,
            "owner": users.get(info.uid, str(info.uid)),
            "group": groups.get(info.gid, str(info.gid)),
            "mode": int(f"{info.mode:o}"),
        }

    return describe


async def _array(tree: Filesystem, found: AsyncIterator[tuple[str, FileInfo]]) -> Response:
    describe = await _describer(tree)
    return await json_array(json.dumps(describe(path, info)).encode() async for path, info in found)


@router.get("/files/info")
async def file_info(tree: Tree, paths: Paths) -> dict[str, dict[str, Any]]:
    describe, found = await _describer(tree), {}
    for asked in paths:
        path = tree.absolute(asked)
        found[asked] = describe(path, await tree.files.stat(path, follow_symlinks=False))
    return found


@router.delete("/files")
async def remove_files(tree: Tree, paths: Paths) -> Response:
    await tree.remove([*map(tree.absolute, paths)], folders=False)
    return Response()


@router.delete("/directories")
async def remove_folders(tree: Tree, paths: Paths) -> Response:
    await tree.remove([*map(tree.absolute, paths)], folders=True)
    return Response()


@router.post("/files/permissions")
async def set_permissions(tree: Tree, body: Map[str, Permission]) -> Response:
    for path, wanted in [(tree.absolute(path), wanted) for path, wanted in body.items()]:
        await tree.set_rights(path, wanted.rights())
    return Response()


@router.post("/directories")
async def make_folders(tree: Tree, body: Map[str, Permission]) -> Response:
    for path, wanted in [(tree.absolute(path), wanted) for path, wanted in body.items()]:
        await tree.make_folder(path, wanted.rights())
    return Response()


@router.post("/files/mv")
async def move_files(tree: Tree, body: Items[RenameFileItem]) -> Response:
    for source, target in [(tree.absolute(item.src), tree.absolute(item.dest)) for item in body]:
        await tree.move(source, target)
    return Response()


@router.post("/files/replace")
async def replace_text(
    tree: Tree, body: Map[str, ReplaceFileContentItem], verbose: bool = False
) -> Response:
    counts = {}
    for asked, path in [(asked, tree.absolute(asked)) for asked in body]:
        old, new = (text.encode(errors="replace") for text in (body[asked].old, body[asked].new))
        counts[asked] = {"replacedCount": await tree.replace(path, old, new)}
    # Some SDKs parse the reply even when they did not ask for counts.
    return Response(json.dumps(counts if verbose else {}), media_type="application/json")


@router.get("/files/search")
async def search_files(
    tree: Tree, path: str, pattern: Annotated[str, Query(max_length=1024)] = "**"
) -> Response:
    """A pattern with no slash is for the base name, and any other for the path below `path`."""
    return await _array(tree, search(tree, tree.absolute(path), pattern or "**"))


@router.get("/directories/list")
async def list_folder(tree: Tree, path: str, depth: Annotated[int, Query(ge=0)] = 1) -> Response:
    """As for the kernel, `link/.` is the directory that a link names."""
    top = tree.absolute(path)
    if (await tree.files.stat(top, follow_symlinks=path.endswith("/."))).kind == "symlink":
        raise InvalidError(f"{printable(top)} is a symbolic link; list the directory that it names")
    return await _array(tree, tree.walk(top, depth))


@router.post("/files/upload")
async def upload_files(request: Request, tree: Tree) -> Response:
    """Parts named `metadata` and `file`, in turn. Each file appears whole, or not at all.

    With `If-None-Match: *`, none replaces a file that is there.
    """
    allow_body(request.scope, None)
    parts, count = Parts(request), 0
    while (name := await parts.next_name()) is not None or not count:
        if name != b"metadata":
            raise InvalidError("each file needs a part named metadata before it")
        try:
            wanted = FileMetadata.model_validate_json(await parts.read(_MAX_METADATA))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, ("metadata", *first["loc"])))
            raise InvalidError(printable(f"{where}: {first['msg']}")) from None
        if await parts.next_name() != b"file":
            raise InvalidError("each metadata part needs a part named file after it")
        path = tree.absolute(wanted.path)
        write = tree.create if request.headers.get("If-None-Match") == "*" else tree.write
        await write(path, parts.content(), wanted.rights())
        count += 1
    return Response()


@router.get("/files/download")
async def download_file(
    tree: Tree,
    path: str,
    offset: Annotated[int | None, Query(ge=1, le=2**62)] = None,
    limit: Annotated[int | None, Query(ge=1, le=2**62)] = None,
    wanted: Annotated[str | None, Header(alias="Range")] = None,
) -> Response:
    path = tree.absolute(path)
    if offset or limit:
        if wanted:
            raise InvalidError("give either a Range, or offset and limit in lines")
        return Streamed(await primed(tree.lines(path, offset or 1, limit)), media_type="text/plain")
    name = quote(text_of(posixpath.basename(path)), safe="")
    headers = {
        "Content-Disposition": f"attachment; filename=\"{name}\"; filename*=UTF-8''{name}",
    }
    return await download_range(tree.files, path, wanted, headers)
