"""Files in and out of a container as tar, running or not. execd does all that touches them."""

from __future__ import annotations

import base64
import json
import os
import posixpath
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pinfold.api.docker import times
from pinfold.api.docker.attachments import ask
from pinfold.api.docker.engine import Call, Container, route
from pinfold.api.docker.http import ApiError, bad
from pinfold.api.docker.uploads import spooled
from pinfold.backends.channel import expect, violation
from pinfold.backends.local.channel import LocalChannel
from pinfold.build.uploads import Entry, entries
from pinfold.concurrency.waiting import drive
from pinfold.protocol import frames, ops
from pinfold.spec.errors import FileError, printable

_TYPES = {
    "file": tarfile.REGTYPE,
    "directory": tarfile.DIRTYPE,
    "symlink": tarfile.SYMTYPE,
    "link": tarfile.LNKTYPE,
    "fifo": tarfile.FIFOTYPE,
}
_KINDS = {"folder": "directory", "hardlink": "link"}
_GO_KINDS = {"directory": 1 << 31, "symlink": 1 << 27, "file": 0}
_GO_BITS = {stat.S_ISUID: 1 << 23, stat.S_ISGID: 1 << 22, stat.S_ISVTX: 1 << 20}


@contextmanager
def _files(call: Call, container: Container, path: str) -> Iterator[LocalChannel]:
    if not path or "\0" in path:
        raise bad("path is missing, or has a NUL")
    try:
        with call.engine.using(container.sandbox) as resident, resident.files() as handle:
            yield handle.channel()
    except FileError as error:
        if error.code != "not_found":
            status = 403 if error.code == "read_only" else 400
            raise ApiError(status, error.code, str(error)) from None
        message = f"Could not find the file {printable(path)} in container {container.name}"
        raise ApiError(404, error.code, message) from None


def _scope(path: str) -> ops.OfPath:
    return {"path": posixpath.join("/", path), "whole": True, "user": "0"}


def _stat(channel: LocalChannel, path: str) -> dict[str, str]:
    follow = path.endswith(("/", "/."))
    entry: Any = ask(channel, ops.STAT({**_scope(path), "follow": follow}))["entry"]
    try:
        _, kind, size, mode, mtime, _, _, target = entry
        bits = sum(go for bit, go in _GO_BITS.items() if mode & bit) + _GO_KINDS.get(kind, 1 << 25)
        folder = posixpath.dirname(posixpath.join("/", path))
        link = posixpath.normpath(posixpath.join(folder, target)) if kind == "symlink" else ""
        about = {"name": posixpath.basename(path.rstrip("/")) or "/", "size": int(size)}
        about |= {
            "mode": mode & 0o777 | bits,
            "mtime": times.stamp(mtime / 1e9),
            "linkTarget": link,
        }
    except (TypeError, ValueError, OverflowError, OSError):
        raise violation("it described a file wrongly") from None
    return {"X-Docker-Container-Path-Stat": base64.b64encode(json.dumps(about).encode()).decode()}


def _header(member: ops.Member, top: str) -> bytes:
    info = tarfile.TarInfo((top + member["name"]).lstrip("/"))
    info.type, info.linkname = _TYPES[member["kind"]], member["target"]
    if member["kind"] == "link":
        info.linkname = (top + member["target"]).lstrip("/")
    for key in ("size", "mode", "mtime", "uid", "gid"):
        setattr(info, key, member[key])
    return info.tobuf() if info.name else b""


def _send_tar(call: Call, channel: LocalChannel, fields: ops.Pack, top: str) -> None:
    owed = padding = 0  # A file that shrinks meanwhile is filled up, to the size that was told.
    with channel.open(ops.PACK(fields)) as stream:
        while True:
            if isinstance(item := drive(stream.next()), bytes):
                call.write(data := item[1 : owed + 1])
                owed -= len(data)
                continue
            for start in range(0, owed + padding, frames.MAX_DATA):
                call.write(bytes(min(owed + padding - start, frames.MAX_DATA)))
            if item is None:
                break
            member = expect(ops.Member, item)
            try:
                call.write(_header(member, top))
            except (KeyError, ValueError):
                raise violation("it described a file wrongly") from None
            owed, padding = member["size"], -member["size"] % tarfile.BLOCKSIZE
        drive(stream.result())
    call.write(bytes(2 * tarfile.BLOCKSIZE))


@route("HEAD /containers/{}/archive", "path")
def describe(call: Call, ref: str) -> None:
    with _files(call, call.engine.find(ref), path := call.text("path")) as channel:
        headers = _stat(channel, path)
    call.answer(200, None, headers)


@route("GET /containers/{}/archive", "path")
def get(call: Call, ref: str) -> None:
    with _files(call, call.engine.find(ref), path := call.text("path")) as channel:
        call.begin("application/x-tar", _stat(channel, path))
        top = posixpath.basename(path.rstrip("/"))
        _send_tar(call, channel, {**_scope(path), "one_filesystem": False}, top)


@route("GET /containers/{}/export")
def export(call: Call, ref: str) -> None:
    with _files(call, call.engine.find(ref), "/") as channel:
        call.begin("application/x-tar")
        _send_tar(call, channel, {**_scope("/"), "one_filesystem": True}, "")


@route("PUT /containers/{}/archive", "path noOverwriteDirNonDir copyUIDGID")
def put(call: Call, ref: str) -> None:
    fields: ops.Unpack = {
        **_scope(path := call.text("path")),
        "as_user": call.flag("copyUIDGID"),
        "replace_other_kinds": not call.flag("noOverwriteDirNonDir"),
    }
    with (
        _files(call, call.engine.find(ref), path) as channel,
        channel.open(ops.UNPACK(fields)) as stream,
    ):
        for name, link, entry, content in _received(call):
            member: ops.Member = {
                "name": name or ".",
                "kind": _KINDS.get(entry.kind, entry.kind),
                "size": entry.size,
                "mode": entry.mode,
                "mtime": entry.mtime_ns // 10**9,
                "uid": entry.uid,
                "gid": entry.gid,
                "target": os.fsdecode(link),
            }
            if name:
                drive(stream.write(b"m" + frames.encode(member)))
            for piece in content:
                for start in range(0, len(piece), frames.MAX_DATA - 1):
                    drive(stream.write(b"d" + piece[start : start + frames.MAX_DATA - 1]))
            if stream.ended:
                break
        stream.end_input()
        drive(stream.result())
    call.answer(200)


@route("GET /containers/{}/changes")
def changes(call: Call, ref: str) -> object:
    kinds = {"changed": 0, "added": 1, "removed": 2}
    with call.engine.using(call.engine.find(ref).sandbox) as resident:
        found = resident.do_changes(None)
    return [{"Path": posixpath.join("/", path), "Kind": kinds.get(kind, 0)} for path, kind in found]


def _received(call: Call) -> Iterator[Entry]:
    with spooled(call, call.engine.state) as file:
        yield from entries(file)
