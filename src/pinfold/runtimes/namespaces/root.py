"""A sandbox's root, mounted by descriptor, with no bubblewrap."""

from __future__ import annotations

import os

from pinfold.kernel import mounts as kernel
from pinfold.kernel.mounts import NODEV, NOEXEC, NOSUID, RDONLY
from pinfold.kernel.paths import RESOLVE_IN_ROOT, Fd, openat2
from pinfold.rootfs.assembly import detached, make_bench
from pinfold.rootfs.mount import (
    Dev,
    Device,
    Empty,
    File,
    Mount,
    Proc,
    Symlink,
    Sys,
    Tmpfs,
    in_root_tree,
)
from pinfold.rootfs.scaffold import refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.rootfs.plan import Plan

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_LINKS = {
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "fd": "/proc/self/fd",
    "core": "/proc/kcore",
    "ptmx": "pts/ptmx",
}
_DEV_SIZE = "64m"
_TTY_GROUP = "5"


class Root:
    """It takes a mount namespace that we may change, and `enter` leaves only the root in it.

    Args:
        given: The detached proc, sysfs and mqueue of the sandbox's own namespaces.
        spare: A path for a tmpfs, on which to make files that cover others.
        plan: None for a zygote's root.
    """

    def __init__(self, given: dict[str, int], spare: str, plan: Plan | None) -> None:
        self._given, self._spare, self._plan = given, spare, plan
        self._ours: set[int] = set()  # The file systems on which mount points may be made.
        self._sealed: list[int] = []  # Those that turn read-only at the end.
        self._files = 0
        self._root = -1

    def enter(self, mounts: list[Mount]) -> None:
        first, *rest = mounts if mounts[0].dest == "/" else [Empty("/"), *mounts]
        # Over the old root. Absolute paths start beneath such a mount, and still mean the host's.
        self._root = self._source(first)
        kernel.move_mount(self._root, "/")
        for mount in rest:
            try:
                self._add(mount)
            except OSError as error:
                raise refusal(mount, error) from None
        for tree in self._sealed:
            kernel.restrict(tree, RDONLY, recursive=False)
        kernel.pivot_root(self._root)

    def _add(self, mount: Mount) -> None:
        head, _, name = mount.dest.rpartition("/")
        folder, ours = self._folder(head or "/")
        if isinstance(mount, Symlink):
            os.symlink(mount.target, name, dir_fd=folder)
        elif isinstance(mount, File) and ours:
            with open(os.open(name, os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=folder), "wb") as file:
                file.write(os.fsencode(mount.content))
        else:
            tree = self._source(mount)
            if ours:
                _make_point(folder, name, os.path.isdir(tree))
            point = openat2(self._root, mount.dest, os.O_PATH, RESOLVE_IN_ROOT)
            kernel.move_mount_onto(tree, point)
            os.close(point)
            if isinstance(mount, Dev):
                self._fill_dev(tree)
            if tree not in self._sealed:
                os.close(tree)
        os.close(folder)

    def _folder(self, path: str) -> tuple[int, bool]:
        """A folder of the new root, and whether it is on a tmpfs of ours. There it is made."""
        try:
            fd = openat2(self._root, path, os.O_PATH | os.O_DIRECTORY, RESOLVE_IN_ROOT)
        except FileNotFoundError:
            head, _, name = path.rpartition("/")
            above, ours = self._folder(head or "/")
            if not ours:
                raise
            os.mkdir(name, 0o755, dir_fd=above)
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=above)
            os.close(above)
        return fd, os.fstat(fd).st_dev in self._ours

    def _source(self, mount: Mount) -> int:
        if isinstance(mount, Proc | Sys):
            return self._given["proc" if isinstance(mount, Proc) else "sysfs"]
        if isinstance(mount, Tmpfs):
            return self._tmpfs(False, mode=f"{mount.mode:o}")
        if isinstance(mount, Empty):
            return self._tmpfs(True, mode="755")
        if isinstance(mount, Dev):
            writable = self._plan and self._plan["image"]  # A syslog daemon makes /dev/log.
            return self._tmpfs(not writable, mode="755", size=_DEV_SIZE)
        if isinstance(mount, File):
            if not self._files:
                make_bench(self._spare)
            self._files += 1
        if isinstance(mount, Device):
            return detached(mount, "", NOSUID)
        if self._plan and self._plan["setuid"] and mount.dest == "/" and in_root_tree(mount):
            return detached(mount, "", NODEV)
        return detached(mount, f"{self._spare}/{self._files}")

    def _tmpfs(self, sealed: bool, **options: str) -> int:
        tree = kernel.new_filesystem("tmpfs", NOSUID | NODEV, **options)
        self._ours.add(os.fstat(tree).st_dev)
        if sealed:
            self._sealed.append(tree)
        return tree

    def _fill_dev(self, dev: int) -> None:
        # Nothing else has had this tmpfs yet, so paths in it are as safe as descriptors.
        os.fchdir(dev)
        for name in _DEVICES:
            os.mknod(name)
            with Fd(self._source(Device(f"/dev/{name}", name))) as device:
                kernel.move_mount(device, name)
        for name, target in _LINKS.items():
            os.symlink(target, name)
        options = {"ptmxmode": "0666", "mode": "620"}
        if self._plan and not self._plan["single_uid_map"]:
            options["gid"] = _TTY_GROUP
        inside = {"pts": kernel.new_filesystem("devpts", NOSUID | NOEXEC, **options)}
        if "mqueue" in self._given:
            inside["mqueue"] = self._given["mqueue"]
        for name, tree in inside.items():
            os.mkdir(name, 0o755)
            kernel.move_mount(tree, name)


def _make_point(folder: int, name: str, is_folder: bool) -> None:
    try:
        if is_folder:
            os.mkdir(name, 0o755, dir_fd=folder)
        else:
            os.mknod(name, dir_fd=folder)
    except FileExistsError:
        pass
