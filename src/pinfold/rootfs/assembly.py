"""Mounts inside a shared folder, put together by descriptor.

bubblewrap mounts by path. A sandbox that is already running on the same folder could swap a link
into such a path at the right moment, and so mount anything of the user's in the new sandbox. So
each shared folder is put together here with all that is mounted in it, through no link, and
bubblewrap binds the whole from a path that is only ours.

A folder with nothing mounted in it needs none of this: nobody can move its destination, and execd
checks what has arrived there.
"""

from __future__ import annotations

import errno
import os

from pinfold.kernel import mounts as kernel
from pinfold.kernel.paths import Fd
from pinfold.rootfs.mount import (
    Anchor,
    Bind,
    Device,
    Empty,
    File,
    Mount,
    SharedMemory,
    Subtree,
    System,
    Writable,
    rebase,
    within,
)
from pinfold.rootfs.scaffold import open_source, open_within, refusal
from pinfold.spec.errors import HostError, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold.rootfs.plan import Plan


def assemble(
    mounts: list[Mount], trees: dict[str, str], plan: Plan, bench: str, enter: Callable[[], bool]
) -> list[Mount]:
    """The mounts that are left to make. The work is done on a tmpfs at `bench`.

    `enter` gets a mount namespace that we may change, or says that the machine gives none.
    """
    groups = _groups(mounts, plan)
    exposed = [group for group in groups if _is_exposed(group, trees, plan)]
    if not exposed:
        return mounts
    if not enter():
        if plan["hosted"]:
            raise HostError(
                f"a server mounts inside {printable(exposed[0][0].dest)} only with Linux 5.12 or "
                "later, and if its Python may make user namespaces",
                "bad_mount",
            )
        return mounts
    for folder in (bench, f"{bench}/parts"):
        make_bench(folder)
    # A source may hold the state directory, and must not bring the bench along. Nothing can be
    # bound from the outer tmpfs then, which is why there are two.
    kernel.mount(None, bench, kernel.MS_UNBINDABLE)
    for number, group in enumerate(exposed):
        place = f"{bench}/parts/{number}"
        _put_together(group, place)
        group[:] = [Writable(place, group[0].dest)]  # What is read-only in it stays so.
    kernel.mount(None, bench, kernel.MS_PRIVATE)
    return [mount for group in groups for mount in group]


def _groups(mounts: list[Mount], plan: Plan) -> list[list[Mount]]:
    """Each outermost mount that may show the host's files, with those inside it. Others alone."""
    groups: list[list[Mount]] = []
    outer = None
    for mount in mounts:
        if outer and within(mount.dest, outer):
            groups[-1].append(mount)
            continue
        groups.append([mount])
        reviewed = isinstance(mount, Subtree) and plan["trees"][mount.tree]["review"]
        outer = mount.dest if reviewed or isinstance(mount, System | Bind) else None
    return groups


def _is_exposed(group: list[Mount], trees: dict[str, str], plan: Plan) -> bool:
    """Whether bubblewrap would take a path through a folder that another sandbox may write."""
    outer, *inner = group
    if isinstance(outer, System):  # A project may be in /usr/src.
        return any(isinstance(mount, Subtree | Bind) for mount in inner)
    if isinstance(outer, Subtree) and plan["trees"][outer.tree]["review"]:
        # The user's folder shows through the overlay, and an alias may name a part of it.
        return bool(inner) or outer.source.rstrip("/") != trees[outer.tree]
    # With the whole host inside, there is nothing more to reach.
    return bool(inner) and outer.dest != "/"


def _put_together(group: list[Mount], place: str) -> None:
    outer = mount = group[0]
    try:
        whole = detached(outer, f"{place}.0")
        attach(whole, place)
        anchors, cover = _hidden_anchors(group)
        for number, mount in enumerate(group[1:], 1):
            if mount is cover:
                twin = detached(outer, "")
                _mount_within(whole, outer, mount, os.dup(twin))
                for anchor in anchors:
                    _mount_within(twin, outer, anchor, detached(anchor, ""))
                os.close(twin)
            if mount not in anchors:
                _mount_within(whole, outer, mount, detached(mount, f"{place}.{number}"))
        os.close(whole)
    except OSError as error:
        raise refusal(mount, error) from None


def _mount_within(whole: int, outer: Mount, mount: Mount, part: int) -> None:
    with Fd(part), open_within(whole, rebase(mount.dest, outer.dest, "")) as point:
        kernel.move_mount_onto(part, point)


def _hidden_anchors(group: list[Mount]) -> tuple[list[Mount], Mount | None]:
    """The anchors that can be put out of sight, and the mount that will cover them.

    A folder cannot be renamed while it is a mount point anywhere in the namespace. So its anchor
    can be in a covered twin of the shared folder, where it gives no EXDEV to `git mv`.
    """
    outer, *inner = group
    anchors: list[Mount] = [
        mount
        for mount in inner
        if isinstance(mount, Anchor)
        and isinstance(outer, Writable)
        and mount.source == rebase(mount.dest, outer.dest, outer.source)
    ]
    covers = (m for m in inner if type(m) is Writable and os.path.isdir(m.source))
    cover = next(covers, None) if anchors else None
    return anchors if cover else [], cover


def detached(mount: Mount, spare: str, attributes: int = kernel.NOSUID | kernel.NODEV) -> int:
    """`mount`, attached nowhere. If it has no source on the host, one is made at `spare`."""
    if isinstance(mount, Subtree | Bind):
        source: int = open_source(mount.source)
    elif isinstance(mount, System | Device | SharedMemory):
        source = os.open(mount.source, os.O_PATH)
    elif isinstance(mount, Empty):
        os.mkdir(spare, 0o755)
        source = os.open(spare, os.O_PATH)
    elif isinstance(mount, File):
        with open(spare, "xb") as file:
            file.write(os.fsencode(mount.content))
        source = os.open(spare, os.O_PATH)
    else:
        raise OSError(errno.EPERM, "it is inside a shared directory")
    tree = kernel.open_tree(source)
    os.close(source)
    # bubblewrap would remount, by path, any mount that it found without nosuid and nodev.
    writable = isinstance(mount, Writable | Subtree | Device | SharedMemory)
    kernel.restrict(tree, attributes | (0 if writable else kernel.RDONLY))
    return tree


def make_bench(path: str) -> None:
    os.makedirs(path, exist_ok=True)
    kernel.mount("tmpfs", path, kernel.MS_NOSUID | kernel.MS_NODEV, "mode=755")


def attach(tree: int, place: str) -> str:
    """Put a detached mount at a new path."""
    if os.path.isdir(f"/proc/self/fd/{tree}"):
        os.mkdir(place)
    else:
        os.mknod(place)
    kernel.move_mount(tree, place)
    return place
