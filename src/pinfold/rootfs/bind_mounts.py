"""The host's paths that a sandbox is given: which may be, and where each is seen inside."""

from __future__ import annotations

import os
import stat
from typing import Any

from pinfold.rootfs.mount import (
    Bind,
    Mount,
    ReadOnly,
    Subtree,
    Symlink,
    Writable,
    covering,
    follow_links,
    in_order,
    rebase,
    within,
)
from pinfold.spec.errors import InvalidError, printable
from pinfold.spec.sandbox import Spec

_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")


def existing(what: str, path: str, folder: bool = False) -> str:
    try:
        real = os.path.realpath(path, strict=True)
        mode = os.stat(real).st_mode
    except OSError as error:
        raise InvalidError(f"{what} {printable(path)}: {error.strerror}", "bad_mount") from None
    if folder and not stat.S_ISDIR(mode):
        raise InvalidError(f"{what} {printable(path)} is not a directory", "bad_mount")
    if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
        raise InvalidError(f"{what} {printable(path)} is a device", "bad_mount")
    check_place(what, real)
    return real


def check_place(what: str, path: str) -> None:
    if any(within(path, top) for top in _KERNEL_FOLDERS) and not path.startswith("/dev/shm/"):
        message = f"{what} {printable(path)}: a sandbox has its own /proc, /sys and /dev"
        raise InvalidError(message, "bad_mount")


class BindMounts:
    """It starts with ro, rw and `workspace`, which mounts the host's `source`, if there is one."""

    def __init__(self, spec: Spec, source: str | None, workspace: Mount) -> None:
        self.spec, self.source, self.workspace = spec, source, workspace
        self.mounts = [workspace]
        self.undo: dict[str, Any] = {"absent": [], "placeholders": [], "links": []}
        self.notices: list[str] = []
        self.protected: list[str] = []
        if spec.workspace and not spec.image:
            self.mounts += follow_links(os.path.abspath(spec.workspace))[1]
        given = [*spec.rw, *([os.path.abspath(spec.home)] if spec.home else [])]
        given += [each.source for each in spec.volumes if each.mode == "rw" and not each.is_named]
        self._reals = {path: os.path.realpath(path) for path in given}
        self.read_only: list[str] = []  # Those that no other view may write.
        self.writable = [*self._reals.values(), *([source] if source else [])]
        for path in spec.ro:
            self.share(ReadOnly, "ro", path)
        for path in spec.rw:
            self.share(Writable, "rw", path)

    def in_workspace(self, path: str) -> bool:
        return self.source is not None and within(path, self.source)

    def inside(self, path: str) -> str:
        """What the sandbox calls a real host path."""
        if self.source is not None and within(path, self.source):
            return rebase(path, self.source, self.workspace.dest)
        return path

    def links_to(self, what: str, path: str, real: str, may_be_planted: bool) -> list[Symlink]:
        reached, links = follow_links(path)
        if not real == reached == self._reals.get(path, real):  # Or a link could go unseen.
            message = f"{what} {printable(path)} was replaced while the sandbox was starting"
            raise InvalidError(message, "bad_mount")
        planted = any(within(link.dest, top) for link in links for top in self.writable)
        if planted and not may_be_planted:
            raise InvalidError(
                f"{what} {printable(path)} leads through a link in a writable directory, which a "
                f"sandbox could have made. If you mean {printable(real)}, give that path.",
                "bad_mount",
            )
        return links

    def share(self, kind: type[Bind], what: str, path: str, folder: bool = False) -> str:
        real = existing(what, path, folder)
        if real == "/":
            raise InvalidError(f'{what} cannot be /; filesystem="host" shows all of the host')
        links = self.links_to(what, path, real, may_be_planted=self.in_workspace(real))
        dest = path if self.spec.image and not self.in_workspace(real) else self.inside(real)
        if kind is Writable and any(
            isinstance(m, ReadOnly) and m.source == real for m in self.mounts
        ):
            raise InvalidError(f"{printable(real)} is given as both read-only and writable")
        if kind is ReadOnly or not self.in_workspace(real):
            self.mounts += [kind(real, dest), *([] if self.spec.image else links)]
        elif isinstance(covering(in_order(self.mounts), dest), ReadOnly):
            if isinstance(self.workspace, Subtree):
                raise InvalidError(
                    f"{what} {printable(path)} is in a read-only part of the workspace, "
                    "where review cannot hold changes back"
                )
            self.mounts.append(kind(real, dest))
        return dest

    def new_views(self, path: str) -> list[str]:
        views = self.views(path, in_order(self.mounts))
        return [view for view in views if all(m.dest != view for m in self.mounts)]

    def views(self, path: str, ordered: list[Mount]) -> list[str]:
        """Where a host path is writable inside, given these mounts."""
        views = [
            rebase(path, mount.source, mount.dest)
            for mount in ordered
            if isinstance(mount, Writable) and within(path, mount.source)
        ]
        if self.spec.review and self.in_workspace(path):
            views.append(self.inside(path))
        targets = [each.target for each in self.spec.volumes]

        def shows(mount: Mount | None, view: str) -> bool:
            if isinstance(mount, Writable) and mount.dest in targets:
                return rebase(view, mount.dest, mount.source) == path  # Or a volume hides it.
            return mount is not None and not isinstance(mount, ReadOnly)

        return [view for view in dict.fromkeys(views) if shows(covering(ordered, view), view)]
