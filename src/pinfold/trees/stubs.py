"""Image layers whose files are stubs: each has its own metadata, and its content is an *object*.

A stub is a sparse file with overlayfs's `metacopy` and `redirect` attributes. The kernel finds its
object in a data-only layer, and code that reads a layer unmounted finds it here.

Only a layer at `STORE/trees/IDS+overlay[-SET]/CHAIN/fs` holds stubs, and only the image store
writes there. The same attributes anywhere else, such as in a workspace, lead nowhere.
"""

from __future__ import annotations

import errno
import os

from pinfold.kernel.paths import Fd

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

MARK = "+overlay"
SHARED = ".shared"  # Beside the chains of a SET: the other folders of objects that they use.
_METACOPY, _REDIRECT = b"user.overlay.metacopy", b"user.overlay.redirect"


def object_folders(layers: Iterable[str]) -> list[str]:
    """The data-only layers that an overlay of `layers` needs. Most stacks need none."""
    folders = []
    for chains in dict.fromkeys(layer.rsplit("/", 2)[0] for layer in layers if MARK in layer):
        store, _, kind = chains.rpartition("/trees/")
        if store and MARK in kind and "/" not in kind:
            folders.append(f"{store}/objects")
            if not kind.endswith(MARK):
                with open(f"{chains}/{SHARED}", "rb") as file:
                    folders += os.fsdecode(file.read()).split("\0")
    return list(dict.fromkeys(folders))


def make_stub(fd: int, size: int, name: bytes) -> None:
    """Turn a new, empty file into a stub of the object `name`."""
    os.ftruncate(fd, size)
    os.setxattr(fd, _METACOPY, b"")
    os.setxattr(fd, _REDIRECT, b"/" + name)


def object_name(fd: int) -> bytes | None:
    """For a file in a layer of stubs. An empty file has no object."""
    try:
        return os.getxattr(fd, _REDIRECT)[1:]
    except OSError as error:
        if error.errno == errno.ENODATA:
            return None
        raise


def open_object(folders: Iterable[str], name: bytes) -> Fd:
    for folder in folders:
        try:
            return Fd(os.open(os.fsencode(folder) + b"/" + name, os.O_RDONLY | os.O_NOFOLLOW))
        except FileNotFoundError:
            continue
    raise OSError(errno.EIO, "the image store has lost its content")
