"""The daemon's files: contents over plain HTTP, and the rest as its filesystem service."""

from __future__ import annotations

import posixpath
import stat
import zlib
from collections.abc import AsyncIterator
from contextlib import closing
from typing import Any
from urllib.parse import quote

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pinfold.api.e2b import rpc, wire
from pinfold.api.e2b.wire import Model
from pinfold.api.errors import HttpError
from pinfold.api.flow import allow_body
from pinfold.api.streaming import download_range, json_array
from pinfold.api.upload import Parts
from pinfold.service.files.filesystem import Filesystem
from pinfold.service.files.watches import DirectoryWatch, Seen, Watches
from pinfold.service.tenants.fairness import pace
from pinfold.spec.errors import FileError, InvalidError, printable, suppress_code
from pinfold.spec.values import FileInfo

MAX_PARTS = 100_000
_PIECE = 256 * 1024
_BITS = {"directory": stat.S_IFDIR, "symlink": stat.S_IFLNK}
_EVENTS = {"added": "CREATE", "changed": "WRITE", "removed": "REMOVE"}


class At(Model):
    path: str = ""


class ListDir(At):
    depth: int = Field(0, ge=0)


class MoveRequest(Model):
    source: str
    destination: str


class WatchDir(At):
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False  # No mount is ever refused.


class Watcher(Model):
    watcher_id: str


async def _download(request: Request) -> Response:
    tree = await wire.tree_of(request)
    path = tree.absolute(request.query_params.get("path", ""))
    name = quote(posixpath.basename(path), safe="", errors="replace")
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
    return await download_range(tree.files, path, request.headers.get("range"), headers)


async def _unzipped(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """It raises if the data is cut short, so half a file is never taken for a whole one."""
    unzip = zlib.decompressobj(31)
    try:
        async for piece in pieces:
            while piece:
                if unzip.eof:  # gzip allows one member after another.
                    unzip = zlib.decompressobj(31)
                yield unzip.decompress(piece, _PIECE)
                piece = unzip.unused_data if unzip.eof else unzip.unconsumed_tail
                await pace(_PIECE)
        yield unzip.flush()
    except zlib.error:
        raise InvalidError("the body is not gzip") from None
    if not unzip.eof:
        raise InvalidError("the gzip body is cut short")


async def _upload(request: Request) -> Response:
    if any(name.startswith("x-metadata-") for name in request.headers):
        async for _ in request.stream():  # Or the client may see a reset in place of the answer.
            pass
        raise wire.lacking("a file's metadata", "Keep it in a file of its own.")
    allow_body(request.scope, None)
    tree, named, written = await wire.tree_of(request), request.query_params.get("path"), []

    async def write(path: str, content: AsyncIterator[bytes]) -> None:
        await tree.files.write(path := tree.absolute(path), content)
        written.append({"name": posixpath.basename(path), "type": "file", "path": path})

    multipart = request.headers.get("content-type", "").lower().startswith("multipart/")
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding != "identity" and (multipart or encoding != "gzip"):
        raise HttpError(415, "unsupported", "only gzip, and only of a body that is not multipart")
    if not multipart:
        body = request.stream()
        await write(named or "", _unzipped(body) if encoding == "gzip" else body)
        return wire.reply(written)
    parts = Parts(request)
    while (name := await parts.next_name()) is not None:
        if name != b"file":
            raise InvalidError("each part must be named file")
        if len(written) >= (1 if named else MAX_PARTS):
            raise InvalidError(f"an upload has one file with a path, or {MAX_PARTS} without")
        # Browsers and httpx write a quotation mark so.
        filename = parts.filename.replace(b"%22", b'"').decode("utf-8", "surrogateescape")
        await write(named or filename, parts.content())
    return wire.reply(written)


class _Entries:
    """Describes files. It reads the sandbox's accounts once."""

    def __init__(self, tree: Filesystem) -> None:
        self._tree = tree
        self._names: tuple[dict[int, str], dict[int, str]] | None = None

    async def of(self, path: str, info: FileInfo | None = None) -> dict[str, Any]:
        tree = self._tree
        info = info or await tree.files.stat(path, follow_symlinks=False)
        self._names = self._names or (await tree.names("passwd"), await tree.names("group"))
        entry = {
            "name": posixpath.basename(path) or "/",
            "type": _type(info),
            "path": path,
            "size": str(info.size),
            "mode": info.mode & 0o777,
            "permissions": stat.filemode(info.mode | _BITS.get(info.kind, stat.S_IFREG)),
            "owner": self._names[0].get(info.uid, str(info.uid)),
            "group": self._names[1].get(info.gid, str(info.gid)),
            "modifiedTime": wire.moment(info.mtime),
        }
        if info.target is not None:
            target = posixpath.normpath(posixpath.join(posixpath.dirname(path), info.target))
            entry |= {"isSymlink": True, "symlinkTarget": target}
            try:
                entry["type"] = _type(await tree.files.stat(path))
            except FileError:
                entry["type"] = "FILE_TYPE_SYMLINK"
        return entry


def _type(info: FileInfo) -> str:
    return "FILE_TYPE_DIRECTORY" if info.is_dir else "FILE_TYPE_FILE"


async def _stat(request: Request, body: At) -> rpc.Message:
    tree = await wire.tree_of(request)
    try:
        return {"entry": await _Entries(tree).of(tree.absolute(body.path or "."))}
    except FileError as error:
        if error.code == "not_a_directory":
            raise FileError(str(error), "not_found") from None
        raise


async def _list_dir(request: Request, body: ListDir) -> Response:
    tree = await wire.tree_of(request)
    entries, walk = _Entries(tree), tree.walk(tree.absolute(body.path or "."), body.depth or 1)
    rows = (wire.encode(await entries.of(path, info)) async for path, info in walk)
    return await json_array(rows, b'{"entries":', b"}")


async def _make_dir(request: Request, body: At) -> rpc.Message:
    tree = await wire.tree_of(request)
    if await tree.files.exists(path := tree.absolute(body.path)):
        if (await tree.files.stat(path)).is_dir:
            raise FileError(f"{printable(path)}: File exists", "already_exists")
        raise InvalidError(f"{printable(path)} exists, and is not a directory")
    await tree.files.mkdir(path)
    return {"entry": await _Entries(tree).of(path)}


async def _move(request: Request, body: MoveRequest) -> rpc.Message:
    tree = await wire.tree_of(request)
    await tree.move(tree.absolute(body.source), path := tree.absolute(body.destination), True)
    return {"entry": await _Entries(tree).of(path)}


async def _remove(request: Request, body: At) -> rpc.Message:
    tree = await wire.tree_of(request)
    with suppress_code("not_found"):
        await tree.files.remove(tree.absolute(body.path), recursive=True)
    return {}


async def _watch(request: Request, body: WatchDir) -> DirectoryWatch:
    tree = await wire.tree_of(request)
    return await DirectoryWatch.open(tree, body.path or ".", body.recursive, body.include_entry)


async def _events(watch: DirectoryWatch, entries: _Entries, seen: Seen) -> list[rpc.Message]:
    change, info = seen
    kinds = [_EVENTS[change.kind]]
    # An upload appears whole, in one step, and programs wait for it to be written.
    if change.kind == "added" and info and info.kind == "file" and info.size:
        kinds.append("WRITE")
    event: rpc.Message = {"name": change.path}
    if info and watch.detail:
        event["entry"] = await entries.of(posixpath.join(watch.folder, change.path), info)
    return [{**event, "type": f"EVENT_TYPE_{kind}"} for kind in kinds]


async def _watch_dir(request: Request, body: WatchDir) -> rpc.Messages:
    with closing(await _watch(request, body)) as watch:
        entries = _Entries(watch.tree)
        yield {"start": {}}
        while seen := await watch.next():
            for event in await _events(watch, entries, seen):
                yield {"filesystem": event}


def _watches(request: Request) -> Watches:
    return wire.managed_of(request).part(Watches)


async def _create_watcher(request: Request, body: WatchDir) -> rpc.Message:
    return {"watcherId": _watches(request).add(await _watch(request, body))}


async def _watcher_events(request: Request, body: Watcher) -> rpc.Message:
    watch = _watches(request).find(body.watcher_id)
    entries, events = _Entries(watch.tree), []
    for seen in await watch.news():
        events += await _events(watch, entries, seen)
    return {"events": events}


async def _remove_watcher(request: Request, body: Watcher) -> rpc.Message:
    _watches(request).remove(body.watcher_id)
    return {}


routes = [
    Route("/files", _download, methods=["GET"]),
    Route("/files", _upload, methods=["POST"]),
    rpc.plain("/filesystem.Filesystem/Stat", At, _stat),
    rpc.plain("/filesystem.Filesystem/ListDir", ListDir, _list_dir),
    rpc.plain("/filesystem.Filesystem/MakeDir", At, _make_dir),
    rpc.plain("/filesystem.Filesystem/Move", MoveRequest, _move),
    rpc.plain("/filesystem.Filesystem/Remove", At, _remove),
    rpc.outward("/filesystem.Filesystem/WatchDir", WatchDir, _watch_dir, {"keepalive": {}}),
    rpc.plain("/filesystem.Filesystem/CreateWatcher", WatchDir, _create_watcher),
    rpc.plain("/filesystem.Filesystem/GetWatcherEvents", Watcher, _watcher_events),
    rpc.plain("/filesystem.Filesystem/RemoveWatcher", Watcher, _remove_watcher),
]
