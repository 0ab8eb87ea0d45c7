"""Files as a planned sandbox will see them, read before it starts."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from pinfold.kernel.paths import AT_FDCWD, RESOLVE_NO_SYMLINKS, openat2
from pinfold.rootfs.mount import Bind, Mount, Subtree, System, covering, in_order, rebase, within
from pinfold.rootfs.plan import Tree
from pinfold.trees.stack import Forest
from pinfold.trees.view import View


class Found(NamedTuple):
    path: str  # Inside, and free of links.
    content: bytes
    mount: Mount
    is_public: bool


class Preview:
    """Only what is mounted can be read, whatever a link says. `forest` owns the open layers."""

    def __init__(
        self, mounts: list[Mount], trees: Mapping[str, Tree], image: bool, forest: Forest
    ) -> None:
        self._mounts, self._trees, self._image = in_order(mounts), trees, image
        self._views = {name: View(forest, t["layers"]) for name, t in trees.items() if t["layers"]}

    def _place(self, path: str) -> tuple[Mount | None, View | None, str]:
        """The mount that has `path`, and its path in a view, or else on the host."""
        mount = covering(self._mounts, path)
        if isinstance(mount, Subtree):
            if review := self._trees[mount.tree]["review"]:
                return mount, None, rebase(path, mount.dest, review)
            if view := self._views.get(mount.tree):
                return mount, view, rebase(path, mount.dest, mount.path)
        elif isinstance(mount, Bind | System):
            return mount, None, rebase(path, mount.dest, mount.source)
        return None, None, ""

    def real(self, path: str) -> str:
        """On the host's root, paths and links are the same inside as outside."""
        if not self._image:
            return os.path.realpath(path)
        mount, view, inner = self._place(path := os.path.normpath(path))
        with suppress(OSError):
            if mount and view:
                return os.path.join(mount.dest, view.locate(inner)[0]).rstrip("/") or "/"
            if mount and within(real := os.path.realpath(inner), top := self._place(mount.dest)[2]):
                return rebase(real, top, mount.dest)
        return path

    def exists(self, path: str) -> bool:
        mount, view, inner = self._place(self.real(path))
        with suppress(OSError):
            return bool(view.locate(inner)[1] if view else mount and os.lstat(inner))
        return False

    def can_make(self, folder: str) -> bool:
        """Whether it is a folder of the image's own tree, or nothing stands in the way of one."""
        mount, view, inner = self._place(self.real(folder))
        with suppress(OSError):
            if mount and view and mount.dest == "/":
                entry = view.locate(inner)[1]
                return entry is None or bool(entry.layers)
        return False

    def names(self, folder: str) -> list[str] | None:
        """None if it is not a folder."""
        mount, view, inner = self._place(self.real(folder))
        with suppress(OSError):
            if view:
                real, entry = view.locate(inner)
                return [*view.children(real)] if entry and entry.layers else None
            if mount:
                return sorted(os.listdir(inner))
        return None

    def read(self, path: str, limit: int) -> Found | None:
        """None if it is not a regular file of at most `limit` bytes that can be read."""
        mount, view, inner = self._place(path := self.real(path))
        with suppress(OSError):
            if view:
                real, entry = view.locate(inner)
                if not (entry and stat.S_ISREG(entry.info.st_mode)):
                    return None
                fd, info = int(entry.tree.open_file(real)), entry.info
            elif mount and stat.S_ISREG(os.lstat(inner).st_mode):
                fd = openat2(AT_FDCWD, inner, os.O_RDONLY | os.O_NONBLOCK, RESOLVE_NO_SYMLINKS)
                info = os.fstat(fd)
            else:
                return None
            with open(fd, "rb") as file:
                if mount and stat.S_ISREG(info.st_mode) and info.st_size <= limit:
                    return Found(path, file.read(limit), mount, bool(info.st_mode & 0o004))
        return None
