"""Mounts as values."""

from __future__ import annotations

import os

RUNTIME_PATH = "/dev/.pinfold"
HOST_KINDS = ("ro", "rw")
ANCHOR = "anchor"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


class Mount:
    """One entry of a sandbox's tree, at the absolute path `dest` inside it.

    | kind    | source                                                         |
    |---------|----------------------------------------------------------------|
    | system  | A host path that anyone may read, bound read-only as it is     |
    | device  | A host device node                                             |
    | ro, rw  | The real path of something of the user's                       |
    | tree    | A path in the sandbox's own tree named `tree`, bound writable  |
    | symlink | The link's target                                              |
    | data    | The file's content, with surrogate escapes                     |
    | copy    | A host file that anyone may read, to be copied in              |
    | tmpfs   | The folder's mode, in octal                                    |
    | shm     | The size of a tmpfs that anyone may write, in bytes            |
    | empty   | (none: an empty, read-only folder)                             |
    | proc    | (none)                                                         |
    | dev     | (none)                                                         |

    An `rw` mount whose `tree` is ANCHOR is there only to keep its folder from being renamed.
    """

    __slots__ = ("dest", "kind", "source", "tree")

    def __init__(self, kind: str, source: str, dest: str, tree: str = "") -> None:
        self.kind, self.source, self.dest, self.tree = kind, source, dest, tree

    def row(self) -> tuple[str, str, str, str]:
        return self.kind, self.source, self.dest, self.tree

    def __repr__(self) -> str:
        return f"Mount{self.row()}"


def within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies under it. Both are normal and absolute."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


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


def follow_links(path: str) -> tuple[str, list[Mount]]:
    """A host path's real path, and the symbolic links on the way to it."""
    links: list[Mount] = []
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
        links.append(Mount("symlink", target, step))
        todo += target.split("/")[::-1]
        done = "/" if target.startswith("/") else done
    return done, links
