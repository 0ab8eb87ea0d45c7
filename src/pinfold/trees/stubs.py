"""Image layers whose files are stubs: each has its own metadata, and its content is an *object*.

A stub is a sparse file with overlayfs's `metacopy` and `redirect` attributes. The kernel finds its
object in a data-only layer, and code that reads a layer unmounted finds it here.

Only a layer at `STORE/trees/IDS+overlay[-SET]/CHAIN/fs` holds stubs, and only the image store
writes there. The same attributes anywhere else, such as in a workspace, lead nowhere.

Without privilege, the kernel follows a stub only in an overlay's lowest layer. So each higher layer
of stubs is first mounted as an overlay by itself. That hides its whiteouts and opaque marks, so if
it has any, the layer itself goes just beneath its mount, where only those are ever reached.
"""

from __future__ import annotations

import errno
import os

from pinfold.kernel.paths import Fd

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

MARK = "+overlay"
SHARED = ".shared"  # Beside the chains of a SET: the other folders of objects that they use.
DELETES = "deletes"  # Beside `fs`, if that has a whiteout or an opaque folder.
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


def depth(layers: Sequence[str]) -> int:
    """The most that they can count for, towards the kernel's limit on an overlay's layers."""
    return len(layers) + sum(MARK in layer for layer in layers) + len(object_folders(layers))


class Stack:
    """Layers, bottom first, opened for mounting. `opener` gives a path's descriptor."""

    def __init__(self, layers: Sequence[str], opener: Callable[[str], int]) -> None:
        self._layers = []
        for layer in layers:
            objects = [*map(opener, object_folders([layer]))]
            deletes = bool(objects) and os.path.exists(f"{os.path.dirname(layer)}/{DELETES}")
            self._layers.append((opener(layer), objects, deletes))

    def lay_on(self, folder: int) -> None:
        self._layers.insert(0, (folder, [], False))

    def top(self) -> int:
        return self._layers[-1][0]

    def lowerdir(self, places: str) -> str:
        """That option's value, as paths in /proc/self/fd, which becomes the working directory.

        `places` begins the names of the mounts that this takes. Numbers fit 500 in one page.
        """
        from pinfold.kernel import mounts

        os.chdir("/proc/self/fd")
        lowers = [self._layers[0][0]]
        for number, (fd, objects, deletes) in enumerate(self._layers[1:]):
            if objects:
                os.mkdir(place := f"{places}{number}")
                alone = "::".join(map(str, [fd, *objects]))
                mounts.mount("overlay", place, mounts.MS_RDONLY, f"lowerdir={alone},userxattr")
                lowers += [fd] * deletes
                fd = os.open(place, os.O_PATH)
            lowers.append(fd)
        return "::".join([":".join(map(str, reversed(lowers))), *map(str, self._layers[0][1])])


def hide_whiteouts(folder: int) -> None:
    """The kernel lists them in a folder that only one layer has, unless that has an origin."""
    os.setxattr(folder, "user.overlay.origin", b"")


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
