"""Turning an OCI layer into an overlayfs lower folder. Runs as the owner of the trees."""

from __future__ import annotations

import errno
import filecmp
import hashlib
import os
import stat
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypedDict, TypeVar

from pinfold.images import limits, objects, recipes, sharing
from pinfold.images.merged import (
    FOLDER,
    Attributes,
    Folder,
    Found,
    Merged,
    beneath,
    is_carried,
    read_link,
    read_xattrs,
)
from pinfold.images.streams import Decompressed
from pinfold.images.tar import Reader, TarEntry, corrupt, show
from pinfold.kernel.paths import Fd
from pinfold.spec.errors import ImageError
from pinfold.trees import stubs
from pinfold.trees.content import copy_content
from pinfold.trees.failures import Suppress
from pinfold.trees.remove import remove_tree

T = TypeVar("T")

NOBODY = 65534
_BLOCK = 4096
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_LAYERS_FAULT = (errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL, errno.EMLINK)


class Source(TypedDict):
    """A tar, or with a folder of `objects` a recipe. `name` is for messages."""

    name: str
    path: str
    diff_id: str
    objects: str | None
    mode: str  # One of `sharing`'s.


def unpack_layers(
    lowers: list[str],
    jobs: list[tuple[Source, str]],
    ids: int,
    limit: int,
    pool: str = "",
) -> list[dict[str, int]]:
    """Unpack each into its new folder, on `lowers` and the jobs before it. Gives their sizes.

    `pool` is where the mode "links" finds files to link to.
    """
    sizes, contents = [], {}
    with ExitStack() as stack:
        below = [stack.enter_context(Fd(os.open(path, FOLDER))) for path in reversed(lowers)]
        for fd, path in zip(below, reversed(lowers), strict=True):
            contents[fd] = stubs.object_folders([path])
        for source, target in jobs:
            os.mkdir(target, 0o700)
            tree = Merged(stack.enter_context(Fd(os.open(target, FOLDER))), below)
            stack.callback(tree.close)
            try:
                sizes.append(_Unpacker(tree, target, ids, limit, contents).run(source, pool))
            except ImageError as error:
                raise ImageError(f"layer {source['name']}: {error}", error.code) from None
            tree.close()
            contents[tree.upper] = [source["objects"]] if source["objects"] else []
            below = [tree.upper, *below]
    return sizes


def make_empty(target: str) -> None:
    os.mkdir(target)
    os.chmod(target, 0o755)


def _parts(path: bytes) -> list[bytes]:
    if len(path) > limits.MAX_PATH:
        raise corrupt(f"{show(path)} is longer than {limits.MAX_PATH} bytes")
    parts: list[bytes] = []
    for part in path.split(b"/"):
        if part == b"..":
            if not parts:
                raise ImageError(f"the path {show(path)} leaves the image's root", "layer_escapes")
            parts.pop()
        elif part not in (b"", b"."):
            parts.append(part)
    return parts


def _write(fd: int, entry: TarEntry, reader: Reader) -> None:
    for offset, length in entry.extents:
        for chunk in reader.content(length):
            while chunk:
                written = os.pwrite(fd, chunk, offset)
                chunk, offset = chunk[written:], offset + written
    if entry.extents != [(0, entry.size)]:
        os.ftruncate(fd, entry.size)


class _Unpacker:
    """`contents` has the folders of objects for each lower layer that may hold stubs."""

    def __init__(
        self, tree: Merged, target: str, ids: int, limit: int, contents: dict[int, list[str]]
    ) -> None:
        self._tree = tree
        self._target = target
        self._ids = ids
        self._limit = limit
        self._contents = contents
        self._size = 0
        self._sizes = dict.fromkeys(("bytes", "content", "cloned"), 0)  # As the disk counts them.

    def run(self, source: Source, pool: str) -> dict[str, int]:
        self._objects, self._mode, self._pool = source["objects"] or "", source["mode"], pool
        if self._objects:
            with recipes.reading(source["path"]) as (reader, entries):
                self._add_all(reader, entries)
        else:
            with open(source["path"], "rb") as file:
                reader = Reader(stream := Decompressed(file, self._limit))
                self._add_all(reader, ((entry, None) for entry in reader))
                recipes.check_diff_id(stream, source["diff_id"])
        self._finish()
        return self._sizes

    def _add_all(self, reader: Reader, entries: Iterable[tuple[TarEntry, bytes | None]]) -> None:
        for entry, self._object in entries:
            try:
                self._add(entry, reader)
            except OSError as error:
                code = "layer_corrupt" if error.errno in _LAYERS_FAULT else "image_io"
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                why = f"cannot create {show(entry.name)}: {error.strerror}"
                raise ImageError(why, code) from None

    def _count(self, size: int, shared: str = "") -> None:
        blocks = -(-size // _BLOCK) * _BLOCK
        self._sizes["content"] += blocks
        if shared != "stub":
            self._sizes[shared or "bytes"] += blocks

    def _finish(self) -> None:
        try:
            if self._tree.write_deletions() and self._mode == "overlay":
                os.mknod(f"{os.path.dirname(self._target)}/{stubs.DELETES}", 0o644)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EPERM):
                raise
            raise ImageError(
                "the store's file system cannot hold overlayfs whiteouts; "
                "put PINFOLD_HOME on ext4, XFS or Btrfs",
                "store_unsupported",
            ) from None
        # Last, so that adding entries neither moves a folder's time nor inherits its ACL.
        for folder in self._tree.root.walk():
            if folder.made:
                self._count(_BLOCK)
                self._apply(self._tree.fd(folder), folder.attributes)

    def _add(self, entry: TarEntry, reader: Reader) -> None:
        parts = _parts(entry.name)
        if not parts:
            if entry.kind != "folder":
                raise corrupt(f"it makes the image's root a {entry.kind}")
            self._tree.root.attributes = self._attributes(entry)
            return
        *parents, name = parts
        if b".wh." in entry.name and any(part.startswith(b".wh.") for part in parents):
            return  # AUFS's own bookkeeping, or the remains of a deleted folder.
        if name.startswith(b".wh."):
            self._whiteout(parents, name)
            return
        folder = self._tree.resolve(parents)
        if entry.kind == "folder":
            self._tree.describe(self._folder(folder, name), self._attributes(entry))
        elif entry.kind == "hardlink":
            self._hardlink(folder, name, entry)
        elif entry.kind == "device":  # A user namespace cannot make one. It still replaces.
            self._tree.fd(folder)
            self._clear(folder, name)
        elif entry.kind == "file":
            self._file(folder, name, entry, reader)
        elif entry.kind == "symlink" and not entry.link:
            raise corrupt(f"the symbolic link {show(entry.name)} has no target")
        else:
            link = entry.link if entry.kind == "symlink" else None
            self._special(folder, name, link, self._attributes(entry))

    def _whiteout(self, parents: list[bytes], name: bytes) -> None:
        if name[4:] in (b"", b".", b".."):
            raise ImageError(f"the whiteout {show(name)} names no entry", "layer_escapes")
        try:
            folder = self._tree.resolve(parents, own_links=False)
        except NotADirectoryError:
            return  # Its folder has been replaced, which deleted everything in it.
        if name == b".wh..wh..opq":
            if folder.lowers:  # Emptying a folder keeps it, but does not create one.
                self._tree.fd(folder)
            self._tree.hide_all(folder)
        else:
            self._tree.hide(folder, name[4:])

    def _folder(self, parent: Folder, name: bytes) -> Folder:
        if name not in parent.children:
            found = self._tree.find(parent, name)
            if found and not stat.S_ISDIR(found.status.st_mode):
                self._clear(parent, name)
        folder = self._tree.enter(parent, name)
        self._tree.fd(folder)
        return folder

    def _clear(self, folder: Folder, name: bytes) -> None:
        """Make way: whatever has this name, in any layer, is gone."""
        child = folder.children.pop(name, None)
        if child and child.made:
            self._tree.close()
            remove_tree(os.path.join(self._target, os.fsdecode(child.path)))
        elif folder.made:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self._tree.fd(folder))
        self._tree.hide(folder, name)

    def _create(self, folder: Folder, name: bytes, make: Callable[[int], T]) -> T:
        if len(folder.join(name)) > limits.MAX_PATH:  # Links can lengthen a path.
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
        if name not in folder.children:
            try:
                return make(self._tree.fd(folder))
            except FileExistsError:
                pass
        self._clear(folder, name)
        return make(self._tree.fd(folder))

    def _new_file(self, folder: Folder, name: bytes, size: int) -> Fd:
        self._size += size
        if self._size > self._limit:
            raise limits.too_large(self._limit)
        return Fd(self._create(folder, name, lambda at: os.open(name, _NEW_FILE, 0o600, dir_fd=at)))

    def _file(self, folder: Folder, name: bytes, entry: TarEntry, reader: Reader) -> None:
        wanted = self._attributes(entry)
        with self._new_file(folder, name, entry.size) as fd:
            if self._object and self._mode == "overlay":
                stubs.make_stub(fd, entry.size, self._object)
                self._count(entry.size, "stub")
            elif self._object:
                with stubs.open_object([self._objects], self._object) as source:
                    if not (cloned := self._mode == "reflink" and sharing.clone(source, fd)):
                        copy_content(source, os.fstat(source), fd)
                self._count(entry.size, "cloned" * cloned)
            else:
                _write(fd, entry, reader)
                self._count(sum(length for _, length in entry.extents))
            self._apply(fd, wanted)
        if self._mode == "links" and entry.size:
            self._link_to_twin(folder.join(name), wanted)

    def _link_to_twin(self, inside: bytes, wanted: Attributes) -> None:
        """A twin has the same path too, so two of an image's files never become one."""
        path = os.path.join(os.fsencode(self._target), inside)
        facts = hashlib.sha256(objects.hash_file(path) + ascii((inside, wanted)).encode())
        twin = os.fsencode(self._pool) + b"/" + objects.name_of(facts.digest())
        os.makedirs(os.path.dirname(twin), 0o700, exist_ok=True)
        with Suppress(errno.EMLINK, errno.ENOENT, errno.ENAMETOOLONG):  # Then it stays a copy.
            try:
                os.link(path, twin)
            except FileExistsError:
                if filecmp.cmp(path, twin, shallow=False):
                    os.link(twin, spare := f"{self._target}.link")
                    os.rename(spare, path)

    def _special(self, folder: Folder, name: bytes, link: bytes | None, wanted: Attributes) -> None:
        """A symbolic link, or else a named pipe."""
        if link is None:
            self._create(folder, name, lambda at: os.mkfifo(name, dir_fd=at))
        else:
            self._create(folder, name, lambda at: os.symlink(link, name, dir_fd=at))
        at = self._tree.fd(folder)
        os.chown(name, wanted.uid, wanted.gid, dir_fd=at, follow_symlinks=False)
        if link is None:
            os.chmod(name, wanted.mode, dir_fd=at)
        os.utime(name, ns=(wanted.mtime_ns, wanted.mtime_ns), dir_fd=at, follow_symlinks=False)

    def _hardlink(self, folder: Folder, name: bytes, entry: TarEntry) -> None:
        *parents, old = _parts(entry.link) or [b"."]
        source = self._tree.resolve(parents)
        found = self._tree.find(source, old)
        if found is None and parents[:1] == [b"dev"]:
            return  # Another name for a device that was skipped.
        if found is None or stat.S_ISDIR(found.status.st_mode):
            raise corrupt(f"{show(entry.name)} links to {show(entry.link)}, which is not a file")
        if source is folder and old == name:
            return
        if found.layer != self._tree.upper:
            self._copy_up(source, old, found)
        with Fd(os.dup(self._tree.fd(source))) as origin:
            link = partial(os.link, old, name, src_dir_fd=origin, follow_symlinks=False)
            self._create(folder, name, lambda at: link(dst_dir_fd=at))

    def _copy_up(self, folder: Folder, name: bytes, found: Found) -> None:
        """A link needs both names in this layer: lower layers are shared, and never change."""
        path, mode = folder.join(name), found.status.st_mode
        if not stat.S_ISREG(mode):
            link = read_link(found.layer, path) if stat.S_ISLNK(mode) else None
            self._special(folder, name, link, Attributes.of(found.status, {}))
            return
        with (
            beneath(found.layer, path, os.O_RDONLY) as old,
            self._new_file(folder, name, found.status.st_size) as new,
        ):
            stored = stubs.object_name(old) if (folders := self._contents[found.layer]) else None
            with stubs.open_object(folders, stored) if stored else Fd(os.dup(old)) as content:
                self._count(copy_content(content, os.fstat(content), new))
            self._apply(new, Attributes.of(found.status, read_xattrs(old)))

    def _attributes(self, entry: TarEntry) -> Attributes:
        mode, uid, gid = entry.mode, entry.uid, entry.gid
        stand_in = 0 if self._ids == 1 else NOBODY
        if not 0 <= uid < self._ids:
            uid, mode = stand_in, mode & ~stat.S_ISUID
        if not 0 <= gid < self._ids:
            gid, mode = stand_in, mode if entry.kind == "folder" else mode & ~stat.S_ISGID
        xattrs = {k: v for k, v in entry.xattrs.items() if is_carried(k) and b"\0" not in k}
        return Attributes(mode, uid, gid, entry.mtime_ns, xattrs)

    def _apply(self, fd: int, wanted: Attributes) -> None:
        # chown clears setuid bits and capabilities, so it comes first.
        os.fchown(fd, wanted.uid, wanted.gid)
        os.fchmod(fd, wanted.mode)
        for name, value in wanted.xattrs.items():
            # The file system has no such attributes, or this one names an id that we lack.
            with Suppress(errno.ENOTSUP, errno.EINVAL):
                os.setxattr(fd, name, value)
        os.utime(fd, ns=(wanted.mtime_ns, wanted.mtime_ns))
