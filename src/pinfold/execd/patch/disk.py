"""The one module that touches files. It remembers how to take back each change.

Folders are opened anew for each call, so a diff of any width holds only a few descriptors.
"""

from __future__ import annotations

import errno
import os
import stat

from pinfold.execd import existing
from pinfold.execd.patch.model import MAX_FILE_BYTES, conflict
from pinfold.execd.root import Root, staged_name
from pinfold.kernel.paths import RENAME_EXCHANGE, RENAME_NOREPLACE, Fd, chmod, rename
from pinfold.kernel.rewrite import inherit, overwrite, sync
from pinfold.protocol import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container


class Disk:
    def __init__(self, root: Root) -> None:
        self._root = root
        self.subject = "."  # The path that a failed call is reported for.
        self._undo: list[Callable[[], object]] = []
        self._litter: list[str] = []  # Old versions, to remove once the diff is in.
        self._changed_folders: set[str] = set()
        self._spare = -1  # Holds both versions of each file that is written in place.

    def lstat(self, path: str) -> os.stat_result | None:
        try:
            with self._root.parent(path) as (folder, name):
                return os.lstat(name, dir_fd=folder)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def folder_info(self, path: str) -> os.stat_result | None:
        try:
            fd = self._root.open(path, os.O_PATH | os.O_DIRECTORY)
        except FileNotFoundError:
            return None
        with fd:
            return os.fstat(fd)

    def follow(self, path: str) -> tuple[str, os.stat_result]:
        """The path and status of what the link `path` leads to."""
        with self._root.parent(path := self._root.follow(path)) as (folder, name):
            return path, os.lstat(name, dir_fd=folder)

    def _walk(self, top: str, known: Container[str] | None) -> tuple[list[str], list[str]]:
        files, folders = [], [top]
        for folder in folders:
            with self._root.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW) as fd:
                for name in os.listdir(fd):
                    if stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode):
                        folders.append(f"{folder}/{name}")
                        continue
                    files.append(f"{folder}/{name}")
                    if known is not None and files[-1] not in known:
                        return files, folders
        return files, folders

    def files_under(self, path: str, known: Container[str]) -> list[str]:
        """The files beneath a folder, up to and including the first that is not `known`."""
        return self._walk(path, known)[0]

    def read(self, path: str, info: os.stat_result) -> bytes:
        if stat.S_ISLNK(info.st_mode):
            with self._root.parent(path) as (folder, name):
                return os.fsencode(os.readlink(name, dir_fd=folder))
        with open(self._root.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            now = os.fstat(file.fileno())
            if not stat.S_ISREG(now.st_mode):
                raise conflict(path, "is not a file")
            if now.st_size > MAX_FILE_BYTES:
                raise Refusal("patch_invalid", f"{path}: is over {MAX_FILE_BYTES} bytes")
            return file.read(now.st_size)

    def link(self, source: str, staged: str) -> bool:
        """Stage a file that only moves, whatever its size. False if it must be copied."""
        with self._root.parent(source) as old, self._root.parent(staged) as new:
            try:
                os.link(old[1], new[1], src_dir_fd=old[0], dst_dir_fd=new[0], follow_symlinks=False)
            except OSError:
                return False
        self._undo.append(lambda: self._remove(staged))
        return True

    def write_link(self, staged: str, target: bytes, like: os.stat_result | None) -> None:
        with self._root.parent(staged) as (folder, name):
            os.symlink(target, name, dir_fd=folder)
            self._undo.append(lambda: self._remove(staged))
            if like:
                _try(os.chown, name, like.st_uid, like.st_gid, dir_fd=folder, follow_symlinks=False)

    def _new_file(self, staged: str, content: bytes, mode: int) -> int:
        with self._root.parent(staged) as (folder, name):
            fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
        self._undo.append(lambda: self._remove(staged))
        try:
            with open(fd, "wb", closefd=False) as file:
                file.write(content)
        except OSError:
            os.close(fd)
            raise
        return fd

    def write(self, staged: str, content: bytes, mode: int, like: str | None) -> None:
        """Stage a new file: as much `like` another as it can be, or else under the umask."""
        with open(self._new_file(staged, content, 0o600 if like else mode), "wb") as file:
            if like:
                with self._root.open(like, os.O_PATH | os.O_NOFOLLOW) as old:
                    inherit(old, file.fileno(), mode)
            os.fsync(file)

    def require_writable(self, path: str) -> None:
        with self._root.parent(path) as entry:
            existing.require_writable(*entry)

    def write_version(self, staged: str, content: bytes, mode: int, path: str) -> bool:
        """Stage a new version of `path`. False if that has to be written in place instead."""
        try:
            fd = self._new_file(staged, content, 0o600)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            return False
        with open(fd, "wb"), self._root.parent(path) as entry:
            if existing.can_replace(self._root, *entry, fd, mode):
                os.fsync(fd)
                return True
        self._undo.pop()()
        return False

    def prepare_in_place(self, path: str, old: bytes, new: bytes, mode: int) -> Callable[[], None]:
        """Put both versions aside, and give the step that changes `path` from one to the other."""
        if self._spare < 0:
            self._spare = existing.spare_file()
        with open(self._spare, "ab", closefd=False) as spare:
            start = spare.tell()
            spare.writelines((old, new))
        differs, sizes = old != new, (len(old), len(new))

        def put(size: int, start: int) -> None:
            with self._root.parent(path) as entry, existing.open_in_place(*entry) as fd:
                overwrite(fd, self._spare, size, start)

        def step() -> None:
            if differs:
                self._undo.append(lambda: put(sizes[0], start))
                put(sizes[1], start + sizes[0])
            if (before := self._chmod(path, mode)) != mode:
                self._undo.append(lambda: self._chmod(path, before))

        return step

    def _chmod(self, path: str, mode: int) -> int:
        """Gives the mode that it had."""
        with self._root.open(path, os.O_PATH | os.O_NOFOLLOW) as fd:
            if (before := os.fstat(fd).st_mode & 0o777) != mode:
                chmod(fd, mode)
            return before

    def _rename(self, source: str, target: str, flags: int) -> None:
        with self._root.parent(source) as old, self._root.parent(target) as new:
            rename(*old, *new, flags)

    def _move(self, source: str, target: str, flags: int = RENAME_NOREPLACE) -> None:
        self._rename(source, target, flags)
        self._undo.append(lambda: self._rename(target, source, flags))
        self._changed_folders.add(os.path.dirname(target))

    def replace(self, staged: str, path: str) -> None:
        try:
            self._move(staged, path, RENAME_EXCHANGE)
            self._litter.append(staged)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self.set_aside(path)
            self._move(staged, path)

    def set_aside(self, path: str, beside: str = "") -> None:
        """Give it a spare name, in its own folder or in that of `beside`."""
        aside = os.path.join(os.path.dirname(beside or path), staged_name())
        self._move(path, aside)
        self._litter.append(aside)

    def set_folder_aside(self, path: str) -> None:
        """Clear away a folder whose files have all been set aside, for a file to take its name."""
        files, folders = self._walk(path, None)
        if set(files) - set(self._litter):
            raise conflict(path, "changed while the diff was being applied")
        # An overlay cannot rename a folder of a lower layer, so it is taken apart instead.
        for file in files:
            self.set_aside(file, beside=path)
        for folder in reversed(folders):
            self._remove_folder(folder)

    def _remove_folder(self, path: str) -> None:
        with self._root.parent(path) as (folder, name):
            info = os.lstat(name, dir_fd=folder)
            os.rmdir(name, dir_fd=folder)

        def restore() -> None:
            self._root.make_folders(path, [], 0o700)
            with self._root.parent(path) as (folder, name):
                flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
                with Fd(os.open(name, flags, dir_fd=folder)) as fd:
                    chmod(fd, info.st_mode)  # It may be setgid. See `Context.chmod`.
                os.chown(name, info.st_uid, info.st_gid, dir_fd=folder, follow_symlinks=False)

        self._undo.append(restore)

    def create(self, staged: str, path: str) -> None:
        made: list[str] = []
        self._undo.append(lambda: self._root.unmake(made))
        self._root.make_folders(os.path.dirname(path), made)
        self._changed_folders.update(os.path.dirname(folder) for folder in made)
        self._move(staged, path)

    def sync(self) -> None:
        for path in self._changed_folders:
            try:
                fd = self._root.open(path or ".", os.O_RDONLY | os.O_DIRECTORY)
            except (PermissionError, FileNotFoundError, NotADirectoryError):
                continue  # It cannot be read, or the diff has put a file in its place.
            with fd:
                sync(fd)

    def _remove(self, path: str) -> None:
        with self._root.parent(path) as (folder, name):
            os.unlink(name, dir_fd=folder)

    def roll_back(self) -> None:
        while self._undo:
            _try(self._undo.pop())

    def discard(self) -> None:
        """The diff is in: drop the old versions."""
        for path in self._litter:
            _try(self._remove, path)
        _try(self.sync)

    def close(self) -> None:
        if self._spare >= 0:
            os.close(self._spare)


def _try(function: Callable[..., object], *args: object, **options: object) -> None:
    """Do something whose failure must not stop what follows."""
    try:
        function(*args, **options)
    except (OSError, Refusal):
        pass
