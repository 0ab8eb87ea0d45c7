"""`volumes`: a named volume or a path of the host, mounted at a target of the user's choice."""

from __future__ import annotations

import os

from pinfold.rootfs import volumes
from pinfold.rootfs.bind_mounts import BindMounts, check_place, existing
from pinfold.rootfs.mount import ReadOnly, Writable, covering, in_order, rebase, within
from pinfold.rootfs.undo import placeholders_in_use
from pinfold.spec.errors import InvalidError, printable
from pinfold.spec.volumes import Volume


def add_mounts(shares: BindMounts, state: str, scratch: str) -> None:
    checked = [(each, _check(shares, each)) for each in shares.spec.volumes]
    for volume, real in sorted(checked, key=lambda pair: pair[0].target.split("/")):
        if volume.is_named:
            real = volumes.Volumes(state).claim(volumes.DEFAULT_TENANT, volume.source, scratch)
        else:
            above = real
            while not os.path.lexists(above):
                above = os.path.dirname(above)
            if above != real:
                volumes.beneath(above, rebase(real, above, ""), volume.mode == "rw", None)
            if existing("volume", real) != real:
                raise InvalidError(f"volume {printable(real)} was replaced", "bad_mount")
        under = covering(in_order(shares.mounts), volume.target)
        if isinstance(under, Writable) and os.path.isdir(real):
            point = rebase(volume.target, under.dest, under.source)
            if not os.path.lexists(point) or point in placeholders_in_use(f"{state}/run"):
                shares.undo["placeholders"].append(point)
        shares.mounts.append((Writable if volume.mode == "rw" else ReadOnly)(real, volume.target))
    # The same guards again, or a volume would be a way around them.
    for path in shares.read_only:
        shares.mounts += [ReadOnly(path, view) for view in shares.new_views(path)]


def _check(shares: BindMounts, volume: Volume) -> str:
    """The real path of a bind mount's source, which may not exist yet."""
    real = "" if volume.is_named else os.path.realpath(volume.source)
    again = (real, volume.mode, type(shares.workspace)) == (shares.source, "rw", Writable)
    if shares.source and volume.target == shares.workspace.dest and not again:
        message = f"no volume can be mounted at {printable(volume.target)}, which"
        raise InvalidError(f"{message} is the workspace", "volume_invalid")
    if volume.is_named:
        return real
    if real == "/":
        raise InvalidError('a volume cannot be /; filesystem="host" shows all of the host')
    check_place("volume", real)
    shares.links_to("volume", volume.source, real, may_be_planted=False)
    if volume.mode == "rw" and real in shares.read_only:
        raise InvalidError(f"{printable(real)} is given as both read-only and writable")
    overlaps = shares.in_workspace(real) or within(shares.source or "/", real)
    if volume.mode == "rw" and shares.spec.review and overlaps:
        message = f"volume {printable(real)} would let changes get around the review"
        raise InvalidError(f"{message}. Make it read-only, or use alias.", "volume_invalid")
    return real
