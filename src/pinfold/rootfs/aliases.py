"""`alias`: a second path inside for a shared directory."""

from __future__ import annotations

import os

from pinfold.rootfs.bind_mounts import BindMounts, check_place, existing
from pinfold.rootfs.mount import Bind, Mount, Subtree, Symlink, covering, in_order, rebase, within
from pinfold.spec.errors import InvalidError, printable


def add_mounts(shares: BindMounts) -> None:
    shared = in_order(shares.mounts)
    for path, target in shares.spec.alias.items():
        _alias(shares, path, target, shared)


def _alias(shares: BindMounts, path: str, target: str, shared: list[Mount]) -> None:
    check_place("alias", path)
    if any(
        within(m.dest, path) or within(path, m.dest) for m in shared if not isinstance(m, Symlink)
    ):
        raise InvalidError(f"alias {printable(path)} overlaps a shared directory", "bad_mount")
    if shares.source is None:
        place = os.path.normpath(os.path.join(shares.workspace.dest, target))
    else:
        place = shares.inside(existing("alias target", os.path.join(shares.source, target)))
    under = covering(shared, place)
    if not isinstance(under, Subtree | Bind):
        raise InvalidError(
            f"alias {printable(path)}: its target {printable(target)} is outside the workspace "
            "and has no mapping. Give that path as rw or ro too.",
            "unmapped_path",
        )
    shares.mounts.append(part := under.at(path))
    if isinstance(part, Subtree):
        part.path = rebase(place, under.dest, part.path)
    else:
        part.source = rebase(place, under.dest, part.source)
    # The same guards again, or the alias would be a way around them.
    for mount in shared:
        if mount.dest != place and within(mount.dest, place) and not isinstance(mount, Symlink):
            shares.mounts.append(mount.at(rebase(mount.dest, place, path)))
