"""Bringing a stack's changes into the user's real folder."""

from __future__ import annotations

import errno
import os
import stat

from pinfold.kernel.paths import Fd, syncfs
from pinfold.kernel.rewrite import ACL, OVERFLOW_ID, inherit, overwrite, without_acl
from pinfold.spec.errors import FileError, printable
from pinfold.trees.content import copy_content, read_attributes, write_attributes
from pinfold.trees.failures import GONE, failure
from pinfold.trees.index import Index, id_view, stamp
from pinfold.trees.layer import FEW
from pinfold.trees.stack import Forest, StackEntry, lookup, names_in
from pinfold.trees.tree import DiskTree, join, lineage, split

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


def apply(
    stack: list[str],
    target: str,
    changes: list[tuple[str, str]],
    *,
    protected: Iterable[str] = (),
    expected_index: str | None = None,
) -> list[str]:
    """Make the paths of `changes` in the plain folder `target` what they are in `stack`.

    Their kinds are not used, so the list may have been made in either direction. Gives the paths
    that were left alone: protected ones, devices, and folders that still hold something.

    With `expected_index`, a path that changed in `target` since is refused with the code
    "conflict" before anything is written. After that, each entry is atomic but the whole is not.
    The exception is a file whose owner or ACL we cannot give to another: it is written in place.
    """
    job = None
    try:
        with Forest() as forest:
            tree = forest.tree(target, overlay=False)
            job = _Apply(tree, forest.stack(stack), {path for path, _ in changes})
            job.leave_alone(protected)
            job.check(Index.load(expected_index) if expected_index else None)
            job.run()
            return sorted(job.skipped)
    except OSError as error:
        raise failure(error, "update", os.path.join(target, job.current if job else "")) from None


def _is_folder(node: StackEntry | None) -> bool:
    return bool(node and node.layers)


class _Apply:
    def __init__(self, target: DiskTree, layers: list[DiskTree], paths: set[str]) -> None:
        self._target = target
        self._paths = paths
        # The stack may include the target, so all of it is read before any of it changes.
        self._have = lookup([target], paths)
        target.repay()
        self._want = lookup(layers, paths)
        self._few = len(paths) <= FEW
        self._placed: dict[tuple[int, int], str] = {}  # Where each inode of the stack has gone.
        self.skipped: set[str] = set()
        self.current = ""

    def leave_alone(self, protected: Iterable[str]) -> None:
        # Case is folded because the workspace's filesystem may fold it.
        kept = {os.path.normpath(path).strip("/").casefold() for path in protected}
        above = {folder for path in kept for folder in lineage(path)}
        for path in self._paths:
            want = self._want.get(path)
            # A link or a file in place of a folder above would swap what is protected as a whole.
            undermines = path.casefold() in above and not _is_folder(want)
            if undermines and want is None:
                undermines = not _is_folder(self._have.get(path))
            device = want and (stat.S_ISCHR(want.info.st_mode) or stat.S_ISBLK(want.info.st_mode))
            if undermines or device or "." in kept or kept.intersection(lineage(path.casefold())):
                self.skipped.add(path)
        self.skipped.update([p for p in self._paths if self.skipped.intersection(lineage(p))])
        self._paths -= self.skipped

    def check(self, index: Index | None) -> None:
        conflicts = set()
        for path in self._paths & self._want.keys():
            for folder in lineage(split(path)[0]):
                if _is_folder(self._have.get(folder)) or folder in self._paths:
                    break
                if folder in self._have:
                    conflicts.add(folder)
                self._paths.add(folder)
        if index:
            for path in self._paths:
                conflicts.update(self._drifted(path, index))
        if conflicts:
            names = ", ".join(printable(path, 200) for path in sorted(conflicts)[:20])
            more = f" and {len(conflicts) - 20} more" if len(conflicts) > 20 else ""
            raise FileError(
                f"nothing was applied: {self._target.path} has changed meanwhile at {names}{more}",
                "conflict",
            )

    def _drifted(self, path: str, index: Index) -> list[str]:
        """What the host changed that applying `path` would destroy."""
        have = self._have.get(path)
        if have is None:
            return [path] if index.get(path) else []
        if not index.unchanged(self._target, path, stamp(have.info)):
            return [path]
        if not have.layers or _is_folder(self._want.get(path)):
            return []
        with self._target.folder(path) as fd:
            inside = [join(path, name) for name in self._target.entries(fd, path)]
        return [child for child in inside if index.get(child) is None]

    def run(self) -> None:
        order = sorted(self._paths)
        for path in reversed(order):
            have, want = self._have.get(path), self._want.get(path)
            if have and (want is None or _is_folder(have) != _is_folder(want)):
                self.current = path
                self._remove(path, have)
        placed = [path for path in order if path in self._want and path not in self.skipped]
        for path in placed:
            self.current = path
            if self._want[path].tree is not self._target:
                self._place(path, self._want[path])
        # Folders get their modes last and from the inside out, since a mode may shut us out.
        for path in reversed(placed):
            if self._want[path].layers:
                self.current = path
                with self._target.folder(path) as fd:
                    os.fchmod(fd, stat.S_IMODE(self._want[path].info.st_mode))
                self._target.loans.pop(path, None)
        self.current = ""
        if order and not self._few:
            with self._target.folder("") as fd:
                syncfs(fd)

    def _remove(self, path: str, have: StackEntry) -> None:
        folder, name = split(path)
        try:
            if have.layers:
                self._remove_unlisted(path)
            with self._target.folder(folder, 0o700) as fd:
                (os.rmdir if have.layers else os.unlink)(name, dir_fd=fd)
                if self._few:
                    os.fsync(fd)
            self._target.loans.pop(path, None)
            del self._have[path]
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EBUSY):
                self.skipped.add(path)
            elif error.errno not in GONE:
                raise

    def _remove_unlisted(self, path: str) -> None:
        """Sockets and forged whiteouts are in no list of changes, but would keep a folder alive."""
        names = names_in([self._target], path)
        with self._target.folder(path, 0o700) as fd:
            if not self._target.entries(fd, path, names):
                for name in names:
                    os.unlink(name, dir_fd=fd)

    def _place(self, path: str, want: StackEntry) -> None:
        folder, name = split(path)
        if want.layers and _is_folder(self._have.get(path)):
            return
        with self._target.folder(folder, 0o700) as fd:
            if want.layers:
                os.mkdir(name, 0o700, dir_fd=fd)
                os.chown(name, *self._owner(path, fd), dir_fd=fd, follow_symlinks=False)
            else:
                staged = ".pinfold-" + os.urandom(12).hex()
                try:
                    if self._link(want, fd, staged) or self._stage(path, want, fd, staged):
                        os.rename(staged, name, src_dir_fd=fd, dst_dir_fd=fd)
                finally:
                    if os.access(staged, os.F_OK, dir_fd=fd, follow_symlinks=False):
                        os.unlink(staged, dir_fd=fd)
                if want.info.st_nlink > 1:
                    self._placed[want.info.st_dev, want.info.st_ino] = path
            if self._few:
                os.fsync(fd)

    def _link(self, want: StackEntry, folder: int, staged: str) -> bool:
        """Names that share a file in the stack share one in the target."""
        if (twin := self._placed.get((want.info.st_dev, want.info.st_ino))) is None:
            return False
        above, name = split(twin)
        try:
            with self._target.folder(above) as fd:
                os.link(name, staged, src_dir_fd=fd, dst_dir_fd=folder, follow_symlinks=False)
        except OSError:  # Another mount, or a file system without links.
            return False
        return True

    def _owner(self, path: str, folder: int) -> tuple[int, int]:
        """That of the entry being replaced, or else the target's; as far as we can give it."""
        if os.geteuid() != 0:
            return -1, -1
        infos = [self._have[path].info] if path in self._have else []
        infos.append(self._target.info)
        uid = next((info.st_uid for info in infos if _is_mapped(info.st_uid)), -1)
        if os.fstat(folder).st_mode & stat.S_ISGID:
            infos.pop()  # A new entry has the directory's group already.
        return uid, next((info.st_gid for info in infos if _is_mapped(info.st_gid)), -1)

    def _stage(self, path: str, want: StackEntry, folder: int, staged: str) -> bool:
        """False if the file has been written in place instead."""
        mode = want.info.st_mode & 0o1777
        times = (want.info.st_atime_ns, want.info.st_mtime_ns)
        if stat.S_ISLNK(want.info.st_mode):
            os.symlink(want.tree.readlink(path), staged, dir_fd=folder)
            os.chown(staged, *self._owner(path, folder), dir_fd=folder, follow_symlinks=False)
            os.utime(staged, ns=times, dir_fd=folder, follow_symlinks=False)
        elif stat.S_ISFIFO(want.info.st_mode):
            os.mkfifo(staged, 0o600, dir_fd=folder)
            with Fd(os.open(staged, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)) as handle:
                if stat.S_ISFIFO(os.fstat(handle).st_mode):
                    os.chown(f"/proc/self/fd/{handle}", *self._owner(path, folder))
                    os.chmod(f"/proc/self/fd/{handle}", mode)
        else:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with (
                want.tree.open_file(path) as source,
                Fd(os.open(staged, flags, 0o600, dir_fd=folder)) as new,
            ):
                copy_content(source, os.fstat(source), new)
                # Capabilities, labels and ACLs would grant things on the host.
                found = read_attributes(source)
                attributes = {k: v for k, v in found.items() if k.startswith("user.")}
                write_attributes(new, attributes)
                if not self._describe(path, folder, new, mode, found.get(ACL)) and _write_in_place(
                    folder, split(path)[1], source, mode, attributes
                ):
                    return False
                os.utime(new, ns=times)
                if self._few:
                    os.fsync(new)
        return True

    def _describe(self, path: str, folder: int, new: int, mode: int, acl: bytes | None) -> bool:
        """Give a file its mode, and what the one that it replaces has. False if it cannot be."""
        have, whole = self._have.get(path), True
        if have and stat.S_ISREG(have.info.st_mode):
            with Fd(os.open(split(path)[1], os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)) as old:
                whole = inherit(old, new, mode, skip=("user.",))
            whole = whole and _is_mapped(have.info.st_uid) and _is_mapped(have.info.st_gid)
            mode = stat.S_IMODE(os.fstat(new).st_mode)
        os.fchown(new, *self._owner(path, folder))
        os.fchmod(new, without_acl(mode, acl) if acl and ACL not in read_attributes(new) else mode)
        return whole


def _write_in_place(
    folder: int, name: str, source: int, mode: int, attributes: dict[str, bytes]
) -> bool:
    """False if we may not, or if it would show under another name, which nobody has reviewed."""
    try:
        opened = Fd(os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder))
    except OSError:
        return False
    with opened as fd:
        info = os.fstat(fd)
        if not stat.S_ISREG(info.st_mode) or info.st_nlink > 1:
            return False
        if stat.S_IMODE(info.st_mode) != mode:
            try:
                os.fchmod(fd, mode)
            except PermissionError:
                return False
        overwrite(fd, source, os.fstat(source).st_size)
        write_attributes(fd, attributes)
    return True


def _is_mapped(number: int) -> bool:
    return number != OVERFLOW_ID or id_view().split()[2] == b"4294967295"
