"""What a Docker container has besides a sandbox's settings. The launcher does the work here."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
from contextlib import suppress

from pinfold.kernel import mounts as kernel
from pinfold.kernel.paths import AT_FDCWD, RESOLVE_IN_ROOT, RESOLVE_NO_MAGICLINKS, Fd, openat2
from pinfold.kernel.pidfd import Pidfd
from pinfold.rootfs.assembly import attach, make_bench
from pinfold.rootfs.mount import Lent, Mount, ReadOnly, System, Writable
from pinfold.spec.errors import InvalidError, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.rootfs.plan import Plan

WHOLE_VIEW = "/.pinfold-held"  # At the top, where no bind can hold its mount point.
MAX_FILL_DEPTH = 200
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def lend(pidfd: int, path: str) -> tuple[str, list[int]]:
    """A job for `Machine.enter`: a detached copy of what the sandbox sees at `path`, or why not."""
    theirs, was_root = Pidfd(pidfd).open("ns/mnt"), os.geteuid() == 0
    if was_root:
        with suppress(PermissionError):
            os.setgroups([])
    kernel.join_owner(theirs)
    kernel.setns(theirs, kernel.CLONE_NEWNS)
    if was_root:  # The host's root could pass through directories that the sandbox cannot.
        os.setresgid(0, 0, 0)
        os.setresuid(0, 0, 0)
    try:
        return "", [kernel.open_tree(openat2(AT_FDCWD, path, os.O_PATH, RESOLVE_NO_MAGICLINKS))]
    except OSError as error:
        return str(error.strerror), []


def take_lent(mounts: list[Mount]) -> dict[str, int]:
    """Open them while we still have the ids of the process that holds them."""
    return {m.source: os.open(m.source, os.O_PATH) for m in mounts if isinstance(m, Lent)}


def stage_lent(mounts: list[Mount], trees: dict[str, int], stage: str) -> None:
    """Attach each under `stage`, where it is a bind like any other."""
    for number, mount in enumerate(mounts):
        if not isinstance(mount, Lent):
            continue
        place = f"{stage}/lent{number}"
        if mount.dest == WHOLE_VIEW:
            # A folder cannot be renamed while it is a mount point anywhere in the namespace. So all
            # of the lender's mounts are here, under a cover, and guard what they guard there.
            make_bench(place)
            make_bench(attach(trees[mount.source], f"{place}/held"))
            mounts[number] = System(place, mount.dest)
        else:
            kind = Writable if mount.writable else ReadOnly
            mounts[number] = kind(attach(trees[mount.source], place), mount.dest)


def fill_volumes(mounts: list[Mount], root: str, plan: Plan) -> None:
    """An empty volume gets what the image has at its place, and that directory's owner and mode."""
    wanted = plan["container"]["fills"] if plan["container"] else ()
    for mount in mounts:
        if isinstance(mount, Writable | ReadOnly) and mount.dest in wanted:
            try:
                _fill(root, mount.dest, mount.source)
            except OSError as error:
                message = f"cannot fill the volume at {printable(mount.dest)}: {error.strerror}"
                raise InvalidError(message, "bad_mount") from None


def _fill(root: str, path: str, volume: str) -> None:
    with Fd(os.open(root, os.O_PATH)) as top, Fd(os.open(volume, _FOLDER)) as target:
        try:
            source = Fd(openat2(top, path, os.O_RDONLY | os.O_DIRECTORY, RESOLVE_IN_ROOT))
        except (FileNotFoundError, NotADirectoryError):
            return
        with source:
            with os.scandir(target) as entries:
                if next(entries, None):
                    return
            try:
                fcntl.flock(target, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return  # Another container is filling it.
            _copy_folder(source, target, 0)


def _copy_folder(source: int, target: int, depth: int) -> None:
    """A container that has the volume may be running, so no link in it is ever followed."""
    if depth > MAX_FILL_DEPTH:
        raise OSError(errno.ELOOP, f"it has more than {MAX_FILL_DEPTH} levels of directories")
    for name in os.listdir(source):
        info = os.lstat(name, dir_fd=source)
        if stat.S_ISLNK(info.st_mode):
            os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
            os.chown(name, info.st_uid, info.st_gid, dir_fd=target, follow_symlinks=False)
        elif stat.S_ISDIR(info.st_mode):
            os.mkdir(name, 0o700, dir_fd=target)
            with (
                Fd(os.open(name, _FOLDER, dir_fd=source)) as old,
                Fd(os.open(name, _FOLDER, dir_fd=target)) as new,
            ):
                _copy_folder(old, new, depth + 1)
        elif stat.S_ISREG(info.st_mode):
            with (
                Fd(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=source)) as old,
                Fd(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=target)) as new,
            ):
                while os.sendfile(new, old, None, 1 << 30):
                    pass
                _describe(new, info)
    _describe(target, os.fstat(source))


def _describe(fd: int, info: os.stat_result) -> None:
    os.fchown(fd, info.st_uid, info.st_gid)
    os.fchmod(fd, stat.S_IMODE(info.st_mode))
    os.utime(fd, ns=(info.st_atime_ns, info.st_mtime_ns))


def seal(root: str) -> None:
    """Make the root tree read-only, once its mount points are there."""
    with Fd(os.open(root, os.O_PATH)) as tree:
        kernel.restrict(tree, kernel.RDONLY, recursive=False)
