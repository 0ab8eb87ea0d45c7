"""The harmless parts of the user's own git configuration, as a sandbox's system-wide one."""

from __future__ import annotations

import os

from pinfold.kernel.paths import AT_FDCWD, RESOLVE_NO_SYMLINKS, Fd, openat2
from pinfold.rootfs.git import config, settings
from pinfold.rootfs.mount import File, Mount, follow_links, within
from pinfold.spec.errors import raise_if_exhausted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

MAX_FILE_BYTES = 1 << 20
_SYSTEM = "/etc/gitconfig"
_FILES = "/.pinfold-git"


def mounts(
    entries: list[config.Entry], writable: list[str], layers: Sequence[str] | None, mirrored: bool
) -> list[Mount]:
    """`layers` are the image's, if there is one. What its own file says comes last, and wins."""
    carried = settings.of_the_user(entries, programs=layers is None)
    if mirrored:  # Or `git gc` would take the host's loose refs before the host has them packed.
        carried.append(("gc.packrefs", "false"))
    files = []
    for key, path in settings.files_of_the_user(entries).items():
        real, links = follow_links(path)
        # A sandbox could have pointed such a link at a secret, for the next one to read.
        planted = any(within(link.dest, top) for link in links for top in writable)
        if not planted and (text := _text(real)):
            files.append(File(text, f"{_FILES}/{key.partition('.')[2]}"))
            carried.append((key, files[-1].dest))
    if not carried:
        return []
    present = (layer for layer in reversed(layers or ()) if os.path.lexists(layer + _SYSTEM))
    own = _text(top + _SYSTEM) if (top := next(present, None)) else ""
    return [*files, File(settings.render(carried) + own.lstrip("\ufeff"), _SYSTEM)]


def _text(path: str) -> str:
    try:
        fd = openat2(AT_FDCWD, path, os.O_PATH, RESOLVE_NO_SYMLINKS)
    except OSError as error:
        raise_if_exhausted(error)
        return ""
    with Fd(fd):
        return config.text(f"/proc/self/fd/{fd}", MAX_FILE_BYTES)
