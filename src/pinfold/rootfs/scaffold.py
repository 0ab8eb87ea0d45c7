"""Mount points and small files, made in the sandbox's own trees before anything is mounted.

bubblewrap makes a missing mount point by path, with the host's root still in reach, so a link in
an image, a snapshot or a workspace could make it write on the host. After this module, every
destination exists and has no link in it.
"""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

from pinfold.kernel.paths import AT_FDCWD, RESOLVE_BENEATH, RESOLVE_NO_SYMLINKS, Fd, openat2
from pinfold.rootfs.mount import (
    Bind,
    Dev,
    Device,
    File,
    Mount,
    Proc,
    SharedMemory,
    Subtree,
    Symlink,
    Sys,
    System,
    Writable,
    in_order,
    rebase,
    within,
)
from pinfold.spec.errors import HostError, InvalidError, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.rootfs.plan import Plan

_NO_LINKS = RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS
_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


class _Tree:
    def __init__(self, path: str) -> None:
        self.path = path
        self.made: list[str] = []

    def walk(self, path: str, follow: bool) -> tuple[int, str]:
        """Open a folder, making what is missing. Links, if followed, stay within the tree."""
        parts: list[str] = []
        todo = path.split("/")[::-1]
        fd = os.open(self.path, _FOLDER)
        links = 0
        while todo:
            name = todo.pop()
            if name in ("", "."):
                continue
            if name == "..":
                parts, todo = [], todo + parts[:-1][::-1]
            elif (target := self._enter(fd, parts, name)) is None:
                parts.append(name)
                fd = _replace(fd, os.open(name, _FOLDER, dir_fd=fd))
                continue
            elif follow and (links := links + 1) < 40:
                above = [] if target.startswith("/") else parts
                parts, todo = [], todo + (above + target.split("/"))[::-1]
            else:
                raise OSError(errno.ELOOP, "a symbolic link is in the way")
            fd = _replace(fd, os.open(self.path, _FOLDER))
        return fd, "/".join(parts)

    def _enter(self, fd: int, parts: list[str], name: str) -> str | None:
        """Make the folder `name` if nothing is there. Gives its target if it is a link."""
        try:
            return os.readlink(name, dir_fd=fd)
        except FileNotFoundError:
            os.mkdir(name, 0o755, dir_fd=fd)
            self.made.append("/".join([*parts, name]))
        except OSError:
            pass
        return None

    def place(self, path: str, mount: Mount, is_folder: bool, follow: bool) -> str:
        """Make what `mount` needs at `path`, and give the path without links."""
        if is_folder:
            fd, real = self.walk(path, follow)
            os.close(fd)
            return real
        head, _, name = path.rpartition("/")
        fd, real = self.walk(head, follow)
        real = f"{real}/{name}".lstrip("/")
        try:
            found = os.lstat(name, dir_fd=fd).st_mode
        except FileNotFoundError:
            found = 0
        if isinstance(mount, File | Symlink) or not stat.S_ISREG(found):
            if found:
                os.unlink(name, dir_fd=fd)
            _create(fd, name, mount)
            self.made.append(real)
        os.close(fd)
        return real


def _replace(old: int, new: int) -> int:
    os.close(old)
    return new


def _create(folder: int, name: str, mount: Mount) -> None:
    if isinstance(mount, Symlink):
        os.symlink(mount.target, name, dir_fd=folder)
        return
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder), "wb") as f:
        f.write(os.fsencode(mount.content) if isinstance(mount, File) else b"")


def build(
    mounts: list[Mount], paths: dict[str, str], plan: Plan
) -> tuple[list[Mount], dict[str, list[str]]]:
    """The mounts that are left to make, and what was made in each tree."""
    trees = {name: _Tree(path) for name, path in paths.items()}
    done: dict[str, Mount] = {}
    asked = [mount.dest for mount in mounts]
    for mount in mounts:
        try:
            if isinstance(mount, Subtree):
                os.close(trees[mount.tree].walk(mount.path, follow=False)[0])
            if _prepare(mount, done, trees, plan):
                done[mount.dest] = mount
        except OSError as error:
            raise refusal(mount, error) from None
    for mount, dest in zip(mounts, asked, strict=True):
        if mount.dest != dest and not isinstance(mount, File | Symlink):
            _require_apart(mount, dest, done)
    for path, mode, owner in plan["folders"]:
        _make_folder(trees["root"], path, mode, owner, plan["image"])
    for mount in done.values():
        if isinstance(mount, Subtree):
            mount.source = os.path.join(paths[mount.tree], mount.path)
    return in_order(done.values()), {name: tree.made for name, tree in trees.items()}


def open_source(path: str, flags: int = os.O_PATH) -> Fd:
    """A plan holds real paths. A link there now was swapped in since, perhaps by a sandbox."""
    try:
        return Fd(openat2(AT_FDCWD, path, flags, RESOLVE_NO_SYMLINKS))
    except OSError as error:
        why = "a link has taken its place" if error.errno == errno.ELOOP else error.strerror
        raise HostError(f"cannot open {printable(path)}: {why}", "bad_mount") from None


def open_within(folder: int, path: str) -> Fd:
    """A mount point in a shared folder. None is made there, and none is reached by a link."""
    try:
        return Fd(openat2(folder, path or ".", os.O_PATH, _NO_LINKS))
    except OSError as error:
        why = {
            errno.ELOOP: "a symbolic link is in the way",
            errno.ENOENT: "it is in a shared directory or a volume, and must exist there already",
        }.get(error.errno or 0, error.strerror)
        raise OSError(error.errno, why) from None


def refusal(mount: Mount, error: OSError) -> InvalidError:
    return InvalidError(f"cannot mount at {printable(mount.dest)}: {error.strerror}", "bad_mount")


def nearest(mounts: dict[str, Mount], path: str) -> Mount | None:
    """The mount that `path` is on, given mounts by their destinations."""
    while path and path not in mounts:
        path = path.rpartition("/")[0]
    return mounts.get(path or "/")


def _require_apart(moved: Mount, asked: str, done: dict[str, Mount]) -> None:
    """A mount that an image's link has moved must not be in another, such as execd's own files.

    Nor may one be in it, as that one's mount point was made in the image, and is now hidden.
    """
    met = [m for m in done.values() if within(m.dest, moved.dest) or within(moved.dest, m.dest)]
    if [mount for mount in met if mount.dest != "/"] != [moved]:
        reason = f"cannot mount at {printable(asked)}: the image links it to another mount"
        raise InvalidError(reason, "bad_mount")


def _prepare(mount: Mount, done: dict[str, Mount], trees: dict[str, _Tree], plan: Plan) -> bool:
    """Get `mount.dest` ready. False if that was all that the mount needed."""
    under = nearest(done, mount.dest)
    is_folder = not isinstance(mount, File | Symlink)
    if isinstance(mount, System | Device | Bind):
        is_folder = os.path.isdir(mount.source)
    if plan["container"] and isinstance(under, Writable | SharedMemory):  # As Docker does.
        _make_point(under.source, rebase(mount.dest, under.dest, ""), is_folder)
    if not isinstance(under, Subtree | Bind):
        return True
    path = rebase(mount.dest, under.dest, "")
    if isinstance(under, Bind):
        # Nothing else is ever made in the user's own folders.
        if under.dest != "/":
            with open_source(under.source) as folder:
                os.close(open_within(folder, path))
        return True
    # An image may really link /bin to usr/bin. Elsewhere a link is a sandbox's doing.
    follow = plan["image"] and under.dest == "/" and not isinstance(mount, Proc | Dev | Sys)
    real = trees[under.tree].place(os.path.join(under.path, path), mount, is_folder, follow)
    if follow and "/" + real != mount.dest:
        mount.dest = "/" + real
        if not real or nearest(done, mount.dest) is not under:
            raise OSError(errno.ELOOP, "the image links it to another mount")
    return not isinstance(mount, File | Symlink)


def _make_point(top: str, path: str, is_folder: bool) -> None:
    """Whatever fails here, opening the mount point then reports."""
    parts = [part for part in path.split("/") if part]
    with open_source(top) as folder:
        for count, name in enumerate(parts):
            with suppress(OSError), open_within(folder, "/".join(parts[:count])) as above:
                if is_folder or count < len(parts) - 1:
                    os.mkdir(name, 0o755, dir_fd=above)
                else:
                    os.mknod(name, 0o644, dir_fd=above)


def _make_folder(tree: _Tree, path: str, mode: int, owner: tuple[int, int], follow: bool) -> None:
    """Make a folder that the sandbox expects. One that an image or snapshot brings is kept."""
    try:
        fd, real = tree.walk(path, follow)
    except OSError as error:
        raise InvalidError(
            f"cannot make {printable(path)}: {error.strerror}", "bad_mount"
        ) from None
    if real in tree.made:
        os.chmod(".", mode, dir_fd=fd)
        if owner != (0, 0):
            os.chown(".", *owner, dir_fd=fd)
    os.close(fd)
