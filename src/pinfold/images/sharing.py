"""How this store keeps one copy of each file's content. It is on the path of every create.

| Mode      | A layer's files are                                       | It needs                |
|-----------|-----------------------------------------------------------|-------------------------|
| `overlay` | Stubs, whose content the kernel finds among the objects   | Data-only overlay layers |
| `reflink` | Clones of the objects                                     | XFS, Btrfs or the like  |
| `links`   | Hard links to the same file of other layers               | To be asked for         |
| `none`    | Copies                                                    |                         |
"""

from __future__ import annotations

import errno
import fcntl
import os
from contextlib import suppress
from typing import TYPE_CHECKING

from pinfold.images.layout import StoreLayout, read_record
from pinfold.kernel import mounts
from pinfold.kernel.paths import Fd
from pinfold.spec.errors import InvalidError, printable
from pinfold.trees import stubs

if TYPE_CHECKING:
    from pinfold.spec.ids import Owner

SETTING = "PINFOLD_IMAGE_SHARING"
WITH_OBJECTS = ("overlay", "reflink")
_FICLONE = 0x40049409


def mode(layout: StoreLayout, owner: Owner) -> str:
    """The best that works here, which is tried once for each kernel and id mapping."""
    path, machine = f"{layout.root}/sharing", f"{os.uname().release} {owner.key}"
    record = read_record(path)
    if record and record["machine"] == machine:
        working: list[str] = record["modes"]
    else:
        working = _find(layout, owner)
        with layout.locked():
            layout.write_record(path, machine=machine, modes=working)
    offered = [*working, "none", "links"]
    wanted = os.environ.get(SETTING, "").strip().lower() or offered[0]
    if wanted not in offered:
        raise InvalidError(
            f"{SETTING} is one of {', '.join(offered)} here, not {printable(wanted)}"
        )
    return wanted


def _find(layout: StoreLayout, owner: Owner) -> list[str]:
    from pinfold.images.sweep import empty_trash

    layout.create()
    with layout.turn("probe"):
        found = owner(probe, f"{layout.root}/trash")
    empty_trash(layout, owner)
    return found


def probe(trash: str) -> list[str]:
    """As the trees' owner. It leaves its files in the trash, which waits for it."""
    found = []
    with Fd(os.open(trash, os.O_RDONLY)) as held:
        fcntl.flock(held, fcntl.LOCK_SH)
        os.mkdir(folder := f"{trash}/{os.urandom(8).hex()}")
        os.chdir(folder)
        for name in ("data", "low", "high", "alone", "upper", "work", "root"):
            os.mkdir(name)
        with open("data/object", "wb") as file:
            file.write(b"content")
        for name, attempt in (("overlay", _try_overlay), ("reflink", _try_reflink)):
            try:
                found += [name] * attempt()
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENOMEM):
                    raise
    return found


def _try_overlay() -> bool:
    """As `trees.stubs` has it: one layer at the bottom, and one by way of a mount of its own."""
    for layer in ("low", "high"):
        with Fd(os.open(f"{layer}/{layer}", os.O_WRONLY | os.O_CREAT, 0o644)) as fd:
            stubs.make_stub(fd, len(b"content"), b"object")
    mounts.unshare_mounts()
    mounts.mount("overlay", "alone", mounts.MS_RDONLY, "lowerdir=high::data,userxattr")
    options = "lowerdir=alone:low::data,upperdir=upper,workdir=work,userxattr,volatile"
    mounts.mount("overlay", "root", 0, options)
    with open("root/low", "r+b") as low, open("root/high", "r+b") as high:
        return low.read() == high.read() == b"content"


def _try_reflink() -> bool:
    with open("data/object", "rb") as source, open("clone", "wb") as target:
        return clone(source.fileno(), target.fileno())


def clone(source: int, target: int) -> bool:
    with suppress(OSError):
        fcntl.ioctl(target, _FICLONE, source)
        return True
    return False
