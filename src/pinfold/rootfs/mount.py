"""Mounts as values."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterable
    from typing import Any, Self

    Row = tuple[str, dict[str, Any]]


class Mount:
    """One entry of a sandbox's tree, at the absolute path `dest` inside it."""

    def __init__(self, dest: str) -> None:
        self.dest = dest

    def row(self) -> Row:
        """As plain data, for `from_row`."""
        return type(self).__name__, vars(self).copy()

    def at(self, dest: str) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), dest=dest)
        return twin

    def __repr__(self) -> str:
        return repr(self.row())


class Proc(Mount):
    """A new /proc."""


class Dev(Mount):
    """A new /dev, with the harmless devices."""


class Sys(Mount):
    """A new, read-only /sys. `rootfs.sysfs` stands in for it where none can be had."""


class Cgroups(Mount):
    """The sandbox's own cgroup, read-only. `rootfs.sysfs` turns it into binds."""


class Empty(Mount):
    """A read-only folder, with nothing in it but what is mounted there."""


class Tmpfs(Mount):
    def __init__(self, mode: int, dest: str) -> None:
        self.mode, self.dest = mode, dest


class Symlink(Mount):
    def __init__(self, target: str, dest: str) -> None:
        self.target, self.dest = target, dest


class File(Mount):
    """A small file. Its `content` may have surrogate escapes."""

    def __init__(self, content: str, dest: str) -> None:
        self.content, self.dest = content, dest


class FromHost(Mount):
    """What is at the host's path `source`."""

    def __init__(self, source: str, dest: str) -> None:
        self.source, self.dest = source, dest


class System(FromHost):
    """Something that anyone may read, bound read-only as it is."""


class Device(FromHost):
    """A device node."""


class Bind(FromHost):
    """Something of the user's, by its real path."""


class ReadOnly(Bind):
    """The sandbox cannot change it."""


class Writable(Bind):
    """The sandbox's changes reach the host."""


class Anchor(Writable):
    """It is there only to keep its folder from being renamed."""


class Subtree(FromHost):
    """A writable `path` in the sandbox's own tree named `tree`. The launcher sets `source`."""

    def __init__(self, tree: str, path: str, dest: str) -> None:
        self.tree, self.path, self.source, self.dest = tree, path, "", dest


class SharedMemory(FromHost):
    """A tmpfs of `size` bytes. The launcher makes it, and sets `source`. `owner` is ids inside."""

    def __init__(
        self,
        size: int,
        dest: str,
        mode: int = 0o1777,
        owner: tuple[int, int] = (0, 0),
        flags: int = 0,
    ) -> None:
        self.size, self.source, self.dest = size, "", dest
        self.mode, self.owner, self.flags = mode, owner, flags


class Lent(FromHost):
    """A part of another sandbox's tree. `source` is a detached mount, in some /proc/PID/fd."""

    def __init__(self, source: str, dest: str, writable: bool) -> None:
        self.source, self.dest, self.writable = source, dest, writable


def from_row(row: Row) -> Mount:
    mount: Mount = object.__new__(globals()[row[0]])
    vars(mount).update(row[1])
    return mount


def in_root_tree(mount: Mount) -> bool:
    return isinstance(mount, Subtree) and mount.tree == "root"


def within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies under it. Both are normal and absolute."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def outermost(paths: Collection[str]) -> list[str]:
    """Those that are not within another, sorted."""
    kept: list[str] = []
    for path in sorted(paths, key=lambda path: path.split("/")):
        if not kept or not within(path, kept[-1]):
            kept.append(path)
    return kept


def rebase(path: str, old: str, new: str) -> str:
    """`path`, which is within `old`, as it is called within `new`."""
    rest = path[len(old) :].strip("/")
    return os.path.join(new, rest) if rest else new


def aside_name(name: str) -> str:
    """A new name for something that a tool on the host would obey."""
    return f"{name}.blocked-by-pinfold-{os.urandom(3).hex()}"


def covering(mounts: Iterable[Mount], path: str) -> Mount | None:
    """The mount that `path` ends up on, given mounts in the order in which they are made."""
    found = None
    for mount in mounts:
        if within(path, mount.dest):
            found = mount
    return found


def in_order(mounts: Iterable[Mount]) -> list[Mount]:
    """Parents first. Of two mounts at one place, only the later is kept."""
    return sorted({mount.dest: mount for mount in mounts}.values(), key=lambda m: m.dest.split("/"))


def follow_links(path: str) -> tuple[str, list[Symlink]]:
    """A host path's real path, and the symbolic links on the way to it."""
    links: list[Symlink] = []
    done, todo = "/", path.split("/")[::-1]
    while todo:
        step = os.path.normpath(os.path.join(done, todo.pop()))
        try:
            target = os.readlink(step)
        except OSError:
            done = step
            continue
        if len(links) == 40:
            return path, []  # A loop, which whoever opens the path will report.
        links.append(Symlink(target, step))
        todo += target.split("/")[::-1]
        done = "/" if target.startswith("/") else done
    return done, links
