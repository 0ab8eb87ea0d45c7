"""COPY, ADD and WORKDIR, as a tar for the layer unpacker. Runs as the owner of stored trees.

No sandbox is needed, so an image with no shell works. The unpacker keeps the result in the image.
"""

from __future__ import annotations

import hashlib
import os
import stat
import tarfile
import time
from collections.abc import Iterable
from typing import BinaryIO, TypedDict

from pinfold.build import modes, sources
from pinfold.build.dockerfile import Ignored
from pinfold.build.sources import CopyEntry, CopySource, failed
from pinfold.images import limits
from pinfold.images.tar import BLOCK
from pinfold.protocol import Refusal, accounts
from pinfold.spec.errors import printable
from pinfold.trees.stack import Forest, StackEntry
from pinfold.trees.tree import join, split
from pinfold.trees.view import View


class Copy(TypedDict):
    onto: list[str]  # The layers of the image so far.
    stack: list[str]  # The context, or the layers of another image.
    ignore: str | None  # The text of .dockerignore, and None for an image.
    patterns: list[str]
    documents: list[tuple[str, str]]  # The name and content of each heredoc.
    destination: str  # Absolute. With a final slash it is a folder, whatever is there.
    unpack: bool
    user: str | None  # USER[:GROUP], to own what is made.
    mode: str  # As for --chmod, or empty.
    parents: bool
    excluded: str  # Patterns, as lines.
    limit: int


def write_tar(copy: Copy, output: str) -> tuple[str, str] | None:
    """Gives the tar's digest and one that leaves times out, or None if there is nothing to add."""
    try:
        with Forest() as forest, open(output, "wb") as file:
            writer = _Writer(copy, View(forest, copy["onto"]), file)
            ignored = None if copy["ignore"] is None else Ignored(copy["ignore"])
            source = CopySource(View(forest, copy["stack"], overlay=ignored is None), ignored)
            writer.run(source)
            return writer.digests() if file.tell() else None
    except OSError as error:
        path = f" '{printable(str(error.filename), 300)}'" if error.filename else ""
        raise failed(f"cannot copy{path}: {error.strerror}") from None


def _owner(user: str, image: View) -> tuple[int, int]:
    passwd, group = (image.text(f"etc/{name}", accounts.MAX_FILE) for name in ("passwd", "group"))
    try:
        uid, gid, _, _ = accounts.resolve(user, passwd, group)
    except Refusal as error:
        raise failed(printable(error.message.replace("the sandbox", "the image"))) from None
    return uid, uid if user.isdigit() else gid


class _Writer:
    def __init__(self, copy: Copy, image: View, file: BinaryIO) -> None:
        self._copy = copy
        self._image = image
        self._file = file
        self._whole = hashlib.sha256()
        self._timeless = hashlib.sha256()
        self._excluded = Ignored(copy["excluded"])
        self._made: set[str] = set()
        self._user: tuple[int, int] | None = None
        self._target, self._found = image.locate(copy["destination"].rstrip("/"))

    def digests(self) -> tuple[str, str]:
        return "sha256:" + self._whole.hexdigest(), self._timeless.hexdigest()

    def run(self, source: CopySource) -> None:
        copy = self._copy
        matches = [
            match for pattern in copy["patterns"] for match in source.find(pattern, copy["parents"])
        ]
        matches = [
            match for match in matches if match[2].layers or not self._excluded.hides(match[0])
        ]
        count = len(matches) + len(copy["documents"])
        if copy["patterns"] and not count:
            return
        into = copy["destination"].endswith("/") or bool(self._found and self._found.layers)
        into |= copy["parents"]
        if count > 1 and not into:
            raise failed("with several sources, the destination must end with /")
        if into:
            self._make_folders(self._target)
        top = self._target
        for name, real, node in matches:
            if copy["parents"]:
                folder, name = (name, "") if node.layers else split(name)
                self._target = self._image.locate(join(top, folder) if folder else top)[0]
                self._make_folders(self._target)
            self._add_match(source, name if into else "", real, node)
        self._target = top
        for name, text in copy["documents"]:
            data = os.fsencode(text)
            about = (0o644, (0, 0), int(time.time()))
            self._add_all(
                [CopyEntry(name if into else "", tarfile.REGTYPE, *about, len(data), [data])]
            )

    def _add_match(self, source: CopySource, name: str, real: str, node: StackEntry) -> None:
        if node.layers:
            self._make_folders(self._target)
            self._add_all(source.contents(real, self._excluded))
        elif self._copy["unpack"] and sources.is_archive(real, node, self._copy["limit"]):
            self._make_folders(self._target)
            self._add_all(sources.members(real, node, self._copy["limit"]))
        else:
            self._add_all(source.entry(real, name, node))

    def _make_folders(self, real: str) -> None:
        missing = []
        while real not in self._made and (node := self._image.locate(real)[1]) is None:
            missing.append(real)
            real = split(real)[0]
        if real not in self._made and node and not node.layers:
            raise failed(f"'/{printable(real, 300)}' is in the way, and is not a directory")
        for path in reversed(missing):
            self._write(CopyEntry(path, tarfile.DIRTYPE, 0o755, (0, 0), int(time.time())))
        self._made.add(real)

    def _add_all(self, items: Iterable[CopyEntry]) -> None:
        for item in items:
            path = join(self._target, item.path) if item.path else self._target
            if not item.path:
                self._make_folders(split(path)[0])
            there = self._image.locate(path, follow=False)[1]
            is_folder = item.kind == tarfile.DIRTYPE
            if there and is_folder and stat.S_ISLNK(there.info.st_mode):
                there = self._image.locate(path)[1]
                if there and there.layers:
                    continue  # Such as /bin, which must stay a link to usr/bin.
            if there and bool(there.layers) != is_folder:
                kinds = "a file with a directory" if is_folder else "a directory with a file"
                raise failed(f"cannot replace {kinds} at '/{printable(path, 300)}'")
            link = join(self._target, item.link) if item.kind == tarfile.LNKTYPE else item.link
            text = self._copy["mode"]
            mode = modes.changed(text, item.mode, is_folder) if text else item.mode
            self._write(item._replace(path=path, link=link, mode=mode))

    def _write(self, item: CopyEntry) -> None:
        if "/.wh." in "/" + item.path:
            path = printable(item.path, 300)
            raise failed(
                f"an image cannot hold '/{path}': names that start with .wh. mean deletion"
            )
        if self._file.tell() + item.size > self._copy["limit"]:
            raise limits.too_large(self._copy["limit"], "the new layer")
        if self._copy["user"] and not self._user:
            self._user = _owner(self._copy["user"], self._image)
        info = tarfile.TarInfo(item.path)
        info.type, info.mode, info.size, info.linkname = item.kind, item.mode, item.size, item.link
        info.uid, info.gid = self._user or item.owner
        info.pax_headers = {
            f"SCHILY.xattr.{os.fsdecode(name)}": os.fsdecode(value)
            for name, value in (item.xattrs or {}).items()
        }
        self._timeless.update(info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape"))
        info.mtime = item.mtime
        self._put(info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape"))
        for chunk in item.content:
            self._timeless.update(chunk)
            self._put(chunk)
        self._put(bytes(-item.size % BLOCK))
        if item.kind == tarfile.DIRTYPE:
            self._made.add(item.path)

    def _put(self, data: bytes) -> None:
        self._whole.update(data)
        self._file.write(data)
