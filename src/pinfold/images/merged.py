"""The tree that overlayfs would show: a layer being written, on top of finished ones.

A layer's paths mean what they would in the whole image, so symbolic links are followed here, one
component at a time and never above the root. What reaches the kernel is always a path free of
links, opened with RESOLVE_BENEATH and RESOLVE_NO_SYMLINKS: a mistake here is an error, not a way
out. Deletions are kept in memory until the end, because they apply only to lower layers wherever
in the archive they come.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from pinfold.images import limits
from pinfold.kernel.paths import RESOLVE_BENEATH, RESOLVE_NO_SYMLINKS, RESOLVE_NO_XDEV, Fd, openat2
from pinfold.spec.errors import ImageError
from pinfold.trees import links, stubs
from pinfold.trees.tree import is_opaque, is_whiteout, make_opaque

FOLDER = os.O_RDONLY | os.O_DIRECTORY
_FOLDER_COST, _NAME_COST = 800, 100  # About the bytes that Python takes for each.


def beneath(root: int, path: bytes, flags: int) -> Fd:
    rules = RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS | RESOLVE_NO_XDEV
    return Fd(openat2(root, path or b".", flags | os.O_NOFOLLOW, rules))


def is_carried(xattr: bytes) -> bool:
    """Whether an attribute belongs to the image, rather than to overlayfs or to one machine."""
    if xattr.startswith(b"user."):
        return not xattr.startswith((b"user.overlay.", b"user.fuseoverlayfs."))
    return xattr == b"security.capability" or xattr.startswith(b"system.posix_acl_")


def read_xattrs(fd: int) -> dict[bytes, bytes]:
    try:
        names = [os.fsencode(name) for name in os.listxattr(fd)]
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            return {}
        raise
    return {name: os.getxattr(fd, name) for name in sorted(names) if is_carried(name)}


class Attributes(NamedTuple):
    mode: int
    uid: int
    gid: int
    mtime_ns: int
    xattrs: dict[bytes, bytes]

    @classmethod
    def of(cls, status: os.stat_result, xattrs: dict[bytes, bytes]) -> Attributes:
        mode = stat.S_IMODE(status.st_mode)
        return cls(mode, status.st_uid, status.st_gid, status.st_mtime_ns, xattrs)


class Found(NamedTuple):
    """An entry, and the root of the layer that has it."""

    layer: int
    status: os.stat_result


class Folder:
    __slots__ = ("attributes", "children", "hidden", "lowers", "made", "opaque", "parent", "path")

    def __init__(self, parent: Folder | None, path: bytes, lowers: list[int]) -> None:
        self.parent = parent
        self.path = path
        self.lowers = lowers  # Roots of the layers whose entries show here, top first.
        self.children: dict[bytes, Folder] = {}
        self.hidden: set[bytes] = set()
        self.made = False
        self.opaque = False
        self.attributes = Attributes(0o755, 0, 0, 0, {})

    def join(self, name: bytes) -> bytes:
        return self.path + b"/" + name if self.path else name

    def walk(self) -> Iterator[Folder]:
        pending = [self]
        while pending:
            folder = pending.pop()
            yield folder
            pending += folder.children.values()


def _probe(layer: int, path: bytes) -> Found | None:
    try:
        with beneath(layer, path, os.O_PATH) as fd:
            return Found(layer, os.fstat(fd))
    except FileNotFoundError:
        return None


def read_link(layer: int, path: bytes) -> bytes:
    with beneath(layer, path, os.O_PATH) as fd:
        return os.readlink(b"", dir_fd=fd)


class Merged:
    def __init__(self, upper: int, lowers: list[int]) -> None:
        """Both are descriptors of layer roots that the caller owns; `lowers` is top first."""
        self.upper = upper
        self.root = Folder(None, b"", lowers)
        self.root.made = True
        self._open: tuple[Folder, int] | None = None
        self._remembered = 0
        if lowers:
            self.root.attributes = Attributes.of(os.fstat(lowers[0]), read_xattrs(lowers[0]))

    def _remember(self, size: int) -> None:
        self._remembered += size
        if self._remembered > limits.MAX_REMEMBERED:
            message = (
                f"its directories and deletions take over {limits.MAX_REMEMBERED:,} bytes to hold"
            )
            raise ImageError(message, "layer_too_large")

    def describe(self, folder: Folder, attributes: Attributes) -> None:
        self._remember(sum(_NAME_COST + len(k) + len(v) for k, v in attributes.xattrs.items()))
        folder.attributes = attributes

    def close(self) -> None:
        if self._open:
            os.close(self._open[1])
            self._open = None

    def fd(self, folder: Folder) -> int:
        """The folder in the new layer, made if need be. Valid until the next call."""
        if self._open and self._open[0] is folder:
            return self._open[1]
        missing = []
        step: Folder | None = folder
        while step and not step.made:
            missing.append(step)
            step = step.parent
        for step in reversed(missing):
            assert step.parent
            os.mkdir(step.path.rpartition(b"/")[2], 0o700, dir_fd=self.fd(step.parent))
            step.made = True
        self.close()
        self._open = folder, beneath(self.upper, folder.path, FOLDER)
        return self._open[1]

    def find(self, folder: Folder, name: bytes) -> Found | None:
        found = _probe(self.upper, folder.join(name)) if folder.made else None
        return found or (None if name in folder.hidden else self.find_lower(folder, name))

    def find_lower(self, folder: Folder, name: bytes) -> Found | None:
        for layer in folder.lowers:
            if found := _probe(layer, folder.join(name)):
                return None if is_whiteout(found.status) else found
        return None

    def enter(self, parent: Folder, name: bytes) -> Folder:
        """The folder of this name, with the content and attributes that lower layers give it."""
        if name in parent.children:
            return parent.children[name]
        folder = parent.children[name] = Folder(parent, parent.join(name), [])
        self._remember(_FOLDER_COST + len(folder.path))
        folder.opaque = name in parent.hidden
        for layer in () if folder.opaque else parent.lowers:
            found = _probe(layer, folder.path)
            if found is None:
                continue
            if not stat.S_ISDIR(found.status.st_mode):
                break
            with beneath(layer, folder.path, FOLDER) as fd:
                if not folder.lowers:
                    self.describe(folder, Attributes.of(found.status, read_xattrs(fd)))
                folder.lowers.append(layer)
                if is_opaque(fd):
                    break
        return folder

    def resolve(self, parts: list[bytes], own_links: bool = True) -> Folder:
        """The folder at a path, which need not exist yet. Nothing is written."""

        def step(folder: Folder, name: bytes, _: bool) -> Folder | bytes:
            found = None if name in folder.children else self.find(folder, name)
            if found is None or stat.S_ISDIR(found.status.st_mode):
                return self.enter(folder, name)
            if stat.S_ISLNK(found.status.st_mode) and (own_links or found.layer != self.upper):
                return read_link(found.layer, folder.join(name))
            raise NotADirectoryError(errno.ENOTDIR, "one of its parents is not a directory")

        folder = self.root
        try:
            for name in parts:
                folder = folder.children[name]
        except KeyError:
            return links.follow(parts, self.root, step)
        return folder

    def hide(self, folder: Folder, name: bytes) -> None:
        """Delete what lower layers have under this name. The new layer's own entries stay."""
        self._remember(_NAME_COST + len(name))
        folder.hidden.add(name)
        if child := folder.children.get(name):
            if child.made:
                self.hide_all(child)
            else:
                del folder.children[name]

    def hide_all(self, folder: Folder) -> None:
        if folder is self.root:  # overlayfs ignores the opaque mark on a layer's root.
            for name in {name for layer in folder.lowers for name in os.listdir(layer)}:
                self.hide(folder, os.fsencode(name))
            return
        folder.opaque = True
        for each in folder.walk():
            each.lowers = []
            each.children = {name: child for name, child in each.children.items() if child.made}

    def write_deletions(self) -> bool:
        """True if there are any."""
        written = False
        for folder in list(self.root.walk()):
            if folder.opaque and folder.made:
                make_opaque(self.fd(folder))
                written = True
            for name in folder.hidden:
                # A whiteout that covers nothing can show up in a listing of its folder.
                if self.find_lower(folder, name) and not self.find(folder, name):
                    os.mknod(name, stat.S_IFCHR, 0, dir_fd=self.fd(folder))
                    stubs.hide_whiteouts(self.fd(folder))
                    written = True
        return written
