"""`hide`: an empty, read-only file or directory over each view of a path.

Linux takes a mount away when the host replaces what it is on, as most editors do to save a file.
So `Watch` notices that, and `cover` mounts another in the running sandbox.
"""

from __future__ import annotations

import errno
import os
import select
import stat
import struct
import threading
from collections.abc import Callable

from pinfold.kernel import mounts as kernel
from pinfold.kernel.libc import syscall
from pinfold.kernel.paths import AT_FDCWD, RESOLVE_NO_SYMLINKS, RESOLVE_NO_XDEV, Fd, openat2
from pinfold.kernel.pidfd import Pidfd
from pinfold.rootfs.host_root import is_system
from pinfold.rootfs.mount import (
    Anchor,
    Bind,
    Mount,
    ReadOnly,
    Subtree,
    covering,
    follow_links,
    in_order,
    outermost,
    rebase,
    within,
)
from pinfold.spec.errors import HostError, InvalidError, PinfoldError, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.rootfs.bind_mounts import BindMounts

_IN_MOVED_TO, _IN_CREATE, _IN_Q_OVERFLOW = 0x80, 0x100, 0x4000
_EVENT = struct.Struct("iIII")


def add_mounts(shares: BindMounts, git_dirs: list[str], blanks: str) -> dict[str, object]:
    """For each path of `hide`. Gives the `identity` and the views of each, by its real path."""
    make_blanks(blanks)
    reviewed = shares.source if shares.spec.review else None
    hidden: dict[str, object] = {}
    for real in outermost([*filter(None, (_check(shares, git_dirs, p) for p in shares.spec.hide))]):
        above = real
        while (above := os.path.dirname(above)) != "/":  # Or a later sandbox would not find it.
            if os.path.isdir(above) and not (reviewed and shares.in_workspace(above)):
                shares.mounts += [Anchor(above, view) for view in shares.new_views(above)]
        places = views(real, shares.mounts, reviewed)
        if exists := identity(real):
            shares.mounts[:] = [
                m for m in shares.mounts if not any(within(m.dest, v) for v in places)
            ]
            blank = f"{blanks}/{'directory' if os.path.isdir(real) else 'file'}"
            shares.mounts += [ReadOnly(blank, view) for view in places]
        if shares.in_workspace(real):
            shares.protected.append(rebase(real, shares.source or "", ""))
            hidden[real] = exists, places
    return hidden


def _check(shares: BindMounts, git_dirs: list[str], path: str) -> str:
    real, links = follow_links(path)
    links = [link for link in links if shares.in_workspace(link.dest)]
    if shares.source:  # A fork has none, and its copy was made without these.
        inside = shares.in_workspace(os.path.dirname(real))
        if not (inside or links) or real == shares.source:
            raise InvalidError(f"hide {printable(path)} is not in the workspace", "bad_mount")
        if any(within(real, top) or within(top, real) for top in git_dirs):
            raise InvalidError(f"hide {printable(path)} overlaps a git directory", "bad_mount")
    elif is_system(real) or within(real, "/etc"):
        raise InvalidError(f"hide {printable(path)} is not in a workspace", "bad_mount")
    shares.protected += [rebase(link.dest, shares.source or "", "") for link in links]
    shares.undo["links"] += [(each.dest, each.target) for each in links if not shares.spec.review]
    return real


def make_blanks(folder: str) -> None:
    os.makedirs(f"{folder}/directory", 0o755)
    os.mknod(f"{folder}/file", 0o644)
    os.chmod(f"{folder}/directory", 0o755)  # Whatever the umask is.
    os.chmod(f"{folder}/file", 0o644)


def views(path: str, mounts: list[Mount], reviewed: str | None) -> list[str]:
    """Everywhere that these mounts show the host's `path`, or a part of it."""

    def source(mount: Mount | None) -> str | None:
        if reviewed and isinstance(mount, Subtree) and mount.tree == "workspace":
            return os.path.normpath(f"{reviewed}/{mount.path}")
        return mount.source if isinstance(mount, Bind) else None

    ordered, found = in_order(mounts), list[str]()
    for mount in ordered:
        if (top := source(mount)) is None or any(within(mount.dest, view) for view in found):
            continue
        if within(top, path):
            found.append(mount.dest)
        elif (
            within(path, top) and covering(ordered, view := rebase(path, top, mount.dest)) is mount
        ):
            found.append(view)
    return found


def identity(path: str) -> list[int]:
    try:
        info = os.lstat(path)
    except OSError:
        return []
    return [info.st_ino, info.st_ctime_ns * stat.S_ISREG(info.st_mode)]


class Watch:
    """Calls `replaced(path)` on a thread of its own. `seen` has each path's `identity` so far."""

    def __init__(self, top: str, seen: dict[str, list[int]], replaced: Callable[[str], None]):
        self._top, self._paths, self._replaced = top, list(seen), replaced
        self._names: dict[tuple[int, str], set[str]] = {}
        try:
            self._inotify = syscall("inotify_init1", os.O_CLOEXEC)
        except OSError as error:
            reason = f"{error.strerror}; raise fs.inotify.max_user_instances"
            raise HostError(f"hide cannot watch the workspace: {reason}") from None
        try:
            self._watch()
            self._stop, self._stopper = os.pipe()
        except BaseException:
            os.close(self._inotify)
            raise
        missed = {path for path in seen if identity(path) not in ([], seen[path])}
        threading.Thread(target=self._run, args=[missed], name="pinfold-hide", daemon=True).start()

    def _watch(self) -> None:
        """Every directory on the way, since any of them may be replaced, or be made later."""
        for path in self._paths:
            here = path
            while here != self._top:
                here, name = os.path.split(here)
                mask = _IN_CREATE | _IN_MOVED_TO
                try:
                    number = syscall("inotify_add_watch", self._inotify, os.fsencode(here), mask)
                except (FileNotFoundError, NotADirectoryError):
                    continue
                except OSError as error:
                    message = f"hide cannot watch {printable(here)}: {error.strerror}"
                    raise HostError(message) from None
                self._names.setdefault((number, name), set()).add(path)

    def _run(self, due: set[str]) -> None:
        (poll := select.poll()).register(self._inotify, select.POLLIN)
        poll.register(self._stop, select.POLLIN)
        with Fd(self._inotify), Fd(self._stop):
            while True:
                for path in filter(os.path.lexists, due):
                    self._replaced(path)
                if self._stop in dict(poll.poll()):
                    return
                if due := self._read():
                    try:
                        self._watch()
                    except PinfoldError:
                        pass  # The directories above it are still watched.

    def _read(self) -> set[str]:
        data, at, due = os.read(self._inotify, 1 << 16), 0, set[str]()
        while at < len(data):
            number, mask, _, size = _EVENT.unpack_from(data, at)
            at += _EVENT.size + size
            name = os.fsdecode(data[at - size : at].rstrip(b"\0"))
            due.update(
                self._paths if mask & _IN_Q_OVERFLOW else self._names.get((number, name), ())
            )
        return due

    def close(self) -> None:
        if (stopper := self._stopper) >= 0:
            self._stopper = -1
            os.write(stopper, b"+")  # A forked child may have a copy, so closing is not enough.
            os.close(stopper)


def cover(pidfd: int, blanks: str, places: list[str]) -> tuple[bool, list[int]]:
    """A job for `Machine.enter`. Gives whether any of the sandbox's `places` was uncovered."""
    theirs = Pidfd(pidfd).open("ns/mnt")
    # By descriptor, as the sandbox's ids may have no way into the state directory.
    os.chdir(blanks)
    kernel.join_owner(theirs)
    kernel.unshare(kernel.CLONE_NEWNS)
    spares = [
        [kernel.open_tree(os.open(kind, os.O_PATH)) for kind in ("file", "directory")]
        for _ in places
    ]
    kernel.setns(theirs, kernel.CLONE_NEWNS)
    covered = False
    for place, pair in zip(places, spares, strict=True):
        folder, name = os.path.split(place)
        try:
            above = openat2(AT_FDCWD, folder, os.O_PATH, RESOLVE_NO_SYMLINKS)
            point = openat2(above, name, os.O_PATH | os.O_NOFOLLOW, RESOLVE_NO_XDEV)
        except OSError as error:
            if error.errno in (errno.EXDEV, errno.ENOENT):  # It is covered, or gone again.
                continue
            raise
        blank = pair[stat.S_ISDIR(os.fstat(point).st_mode)]
        kernel.restrict(blank, kernel.RDONLY | kernel.NOSUID | kernel.NODEV)
        kernel.move_mount_onto(blank, point)
        covered = True
    return covered, []
