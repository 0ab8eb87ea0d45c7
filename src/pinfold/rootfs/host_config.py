"""The /etc of a sandbox without an image, and the other files that the host's programs need.

The host's /etc is never mounted. A filtered copy is made in the state directory by
`host_config_copy`, and made again when its sources change, so that it costs one mount.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from pinfold.rootfs.mount import File, Mount, ReadOnly, Symlink, rebase, within

# What each sandbox has its own of. In the copy these are links into OWN_FOLDER, on the fresh root,
# where a file costs no mount.
OWN_FILES = ("passwd", "group", "hosts", "resolv.conf", "gitconfig", "ld.so.preload")
OWN_FOLDER = "/.pinfold"
_ASIDE = f"{OWN_FOLDER}/etc"
_OWN = {f"/etc/{name}": f"{OWN_FOLDER}/{name}" for name in OWN_FILES}


class HostConfig(NamedTuple):
    folder: str  # The copy of /etc.
    data: list[str]  # Folders in /var that packages generate for their programs.
    installations: list[str]  # Folders in /opt that the system's programs link into.
    sources: list[str]  # The paths whose change makes all this out of date.
    stamp: list[object]


def status(path: str) -> object:
    try:
        info = os.lstat(path)
    except OSError:
        return None
    return info.st_ino, info.st_ctime_ns


def epoch() -> tuple[bytes, list[str]]:
    """What no source's status shows. A copy is not synced to disk, so it lasts for one boot."""
    with open("/proc/sys/kernel/random/boot_id", "rb", 0) as file:
        return file.read(64), sorted(os.listdir("/etc"))


def with_etc(mounts: list[Mount], copy: str) -> list[Mount]:
    """`mounts`, and the copy at /etc, around whatever they put there."""
    kept, taken = [], []
    for mount in mounts:
        if isinstance(mount, File) and mount.dest in _OWN:
            mount = mount.at(_OWN[mount.dest])
        elif mount.dest.startswith("/etc/"):
            if isinstance(mount, Symlink) and os.path.islink(rebase(mount.dest, "/etc", copy)):
                continue  # It is on the way to a tool, and the copy has it too.
            taken.append(mount.dest)
        kept.append(mount)
    if not taken:
        return [*kept, ReadOnly(copy, "/etc")]
    return [*kept, ReadOnly(copy, _ASIDE), *_links_around(taken, "/etc", copy)]


def _links_around(taken: list[str], folder: str, copy: str) -> list[Mount]:
    """No mount point can be made in the copy, so a folder that needs one is made of links."""
    links: list[Mount] = []
    with os.scandir(rebase(folder, "/etc", copy)) as entries:
        for entry in entries:
            path = f"{folder}/{entry.name}"
            if not any(within(dest, path) for dest in taken):
                aside = rebase(path, "/etc", _ASIDE)
                links.append(Symlink(os.readlink(entry) if entry.is_symlink() else aside, path))
            elif path not in taken and entry.is_dir(follow_symlinks=False):
                links += _links_around(taken, path, copy)
    return links
