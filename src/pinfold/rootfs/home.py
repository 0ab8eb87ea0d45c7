"""With `home`, what is shared from the user's own home is also where programs look for it."""

from __future__ import annotations

import os
import stat

from pinfold.kernel.paths import Fd
from pinfold.rootfs.bind_mounts import BindMounts
from pinfold.rootfs.mount import ReadOnly, Writable, covering, in_order, rebase, within
from pinfold.rootfs.scaffold import open_source
from pinfold.rootfs.undo import placeholders_in_use
from pinfold.spec.errors import printable

_NO_LINK = os.O_PATH | os.O_NOFOLLOW


def share_in_home(shares: BindMounts, home: str, state: str) -> None:
    own, kept = os.path.expanduser("~"), os.path.realpath(shares.spec.home or "")
    if shares.in_workspace(kept) and shares.spec.review:
        return
    for path in sorted((*shares.spec.ro, *shares.spec.rw)):
        real, rest = os.path.realpath(path), rebase(path, own, "")
        if not within(path, own) or not rest or within(own, kept) or within(real, kept):
            continue
        if shares.in_workspace(real) or within(kept, real):
            continue
        under = covering(in_order(shares.mounts), dest := f"{home}/{rest}")
        if under and within(under.dest, home) and under.dest != home:
            found = "empty"  # It is within another of these.
        else:
            found = mount_point(kept, rest, os.path.isdir(real))
        if found == "taken":
            shares.notices.append(
                f"{printable(path)} is only at that path, since home has its own {printable(rest)}"
            )
            continue
        if found == "made" or f"{kept}/{rest}" in placeholders_in_use(f"{state}/run"):
            shares.undo["placeholders"].append(f"{kept}/{rest}")
        shares.mounts.append((ReadOnly if path in shares.spec.ro else Writable)(real, dest))


def mount_point(home: str, path: str, is_folder: bool) -> str:
    """Make one at `path` in a directory that sandboxes write.

    Gives "made", "empty" if one was there, or "taken" if something else is.
    """
    *above, name = path.split("/")
    here = int(open_source(home))
    try:
        for part in above:
            _make(here, part, True)
            outer, here = here, os.open(part, _NO_LINK | os.O_DIRECTORY, dir_fd=here)
            os.close(outer)
        if _make(here, name, is_folder):
            return "made"
        with Fd(os.open(name, _NO_LINK, dir_fd=here)) as fd:
            info = os.fstat(fd)
            if is_folder:
                empty = stat.S_ISDIR(info.st_mode) and not os.listdir(f"/proc/self/fd/{fd}")
            else:
                empty = stat.S_ISREG(info.st_mode) and not info.st_size
        return "empty" if empty else "taken"
    except (NotADirectoryError, PermissionError):
        return "taken"
    finally:
        os.close(here)


def _make(folder: int, name: str, is_folder: bool) -> bool:
    try:
        if is_folder:
            os.mkdir(name, dir_fd=folder)
        else:
            os.mknod(name, 0o644, dir_fd=folder)
    except FileExistsError:
        return False
    if os.geteuid() == 0:
        owner = os.fstat(folder)
        os.chown(name, owner.st_uid, owner.st_gid, dir_fd=folder, follow_symlinks=False)
    return True
