"""Writing a new layer. It is ours until it is finished, so its own paths are trusted."""

from __future__ import annotations

import errno
import os
import stat

from pinfold.kernel.paths import Fd, syncfs
from pinfold.spec.errors import FileError
from pinfold.trees import stubs
from pinfold.trees.content import copy_content, read_attributes, write_attributes
from pinfold.trees.failures import Suppress
from pinfold.trees.remove import remove_tree
from pinfold.trees.tree import DiskTree, is_whiteout, make_opaque, open_file, read_link

Ids = tuple[int, int]

# Up to this many fsyncs cost less than one syncfs, which writes everyone else's data as well.
FEW = 48
_FOLDER = os.O_RDONLY | os.O_DIRECTORY


class LayerWriter:
    """Leaves a whole layer at `path`, or after an exception, nothing."""

    def __init__(
        self, path: str, durable: bool, swap: Ids | None = None, owner: Ids | None = None
    ) -> None:
        self._path = path
        self._swap = swap
        self._owner = owner
        self.stored = 0
        self._folders: list[tuple[str, os.stat_result, dict[str, bytes]]] = []
        self._durable = durable
        self._unsynced: list[int] | None = [] if durable else None  # None once there are too many.
        try:
            os.mkdir(path, 0o700)
        except FileExistsError:
            if os.listdir(path):
                raise FileError(f"the layer {path} exists already", "already_exists") from None
        self.fd = os.open(path, _FOLDER)

    def __enter__(self) -> LayerWriter:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for fd in (self.fd, *(self._unsynced or ())):
            os.close(fd)
        if kind is not None:
            remove_tree(self._path)

    def _ids(self, info: os.stat_result) -> Ids:
        if self._owner:
            return self._owner
        if not self._swap:
            return info.st_uid, info.st_gid
        uid, gid = self._swap
        return (
            {uid: 0, 0: uid}.get(info.st_uid, info.st_uid),
            {gid: 0, 0: gid}.get(info.st_gid, info.st_gid),
        )

    def _own(self, name: str | int, info: os.stat_result, folder: int | None = None) -> None:
        with Suppress(errno.EINVAL):  # With one id mapped, all files are that one's.
            os.chown(name, *self._ids(info), dir_fd=folder, follow_symlinks=folder is None)

    def _describe(self, fd: int, info: os.stat_result, attributes: dict[str, bytes]) -> None:
        # chown comes first because it clears setuid and file capabilities.
        self._own(fd, info)
        write_attributes(fd, attributes)
        os.fchmod(fd, stat.S_IMODE(info.st_mode))
        os.utime(fd, ns=(info.st_atime_ns, info.st_mtime_ns))
        if self._unsynced is not None:
            self._unsynced.append(os.dup(fd))
            if len(self._unsynced) > FEW:
                many, self._unsynced = self._unsynced, None
                for each in many:
                    os.close(each)

    def folder(self, path: str, info: os.stat_result, source: int, opaque: bool) -> Fd:
        """Make and open a folder. It gets the mode, times and attributes of `source` at the end."""
        self._folders.append((path or ".", info, read_attributes(source)))
        if path:
            os.mkdir(path, 0o700, dir_fd=self.fd)
        if opaque:
            with Fd(os.open(path, _FOLDER, dir_fd=self.fd)) as fd:
                make_opaque(fd)
        return Fd(os.open(path or ".", _FOLDER, dir_fd=self.fd))

    def link(self, source: int, source_name: str, folder: int, name: str) -> bool:
        """Hard-link an entry of a stored layer. False if it has to be copied instead."""
        try:
            os.link(source_name, name, src_dir_fd=source, dst_dir_fd=folder, follow_symlinks=False)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
                raise
            return False
        return True

    def copy(
        self,
        source: int,
        name: str,
        info: os.stat_result,
        folder: int,
        content: bytes | None = None,
        *,
        tree: DiskTree | None = None,
        as_stub: bool = False,
    ) -> None:
        """Copy an entry that is not a folder from the open folder `source`.

        `content` takes the place of a regular file's own. If `tree`, which `source` is in, holds
        stubs, the copy gets the real content, or with `as_stub` the same object.
        """
        if stat.S_ISREG(info.st_mode):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with (
                open_file(source, name) as old,
                Fd(os.open(name, flags, 0o600, dir_fd=folder)) as new,
            ):
                info = os.fstat(old)
                if tree and tree.objects and (stored := stubs.object_name(old)):
                    if as_stub:
                        stubs.make_stub(new, info.st_size, stored)
                    else:
                        with stubs.open_object(tree.objects, stored) as data:
                            self.stored += copy_content(data, os.fstat(data), new)
                elif content is None:
                    self.stored += copy_content(old, info, new)
                else:
                    with open(new, "wb", closefd=False) as file:
                        self.stored += file.write(content)
                self._describe(new, info, read_attributes(old))
            return
        if stat.S_ISLNK(info.st_mode):
            os.symlink(read_link(source, name), name, dir_fd=folder)
        else:
            try:
                os.mknod(name, stat.S_IFMT(info.st_mode), info.st_rdev, dir_fd=folder)
            except PermissionError:
                if stat.S_ISFIFO(info.st_mode) or is_whiteout(info):
                    raise
                return  # A user namespace can neither make a device nor use one.
        self._own(name, info, folder)
        if not stat.S_ISLNK(info.st_mode):
            os.chmod(name, stat.S_IMODE(info.st_mode), dir_fd=folder)
        times = (info.st_atime_ns, info.st_mtime_ns)
        os.utime(name, ns=times, dir_fd=folder, follow_symlinks=False)

    def finish(self) -> None:
        for path, info, attributes in reversed(self._folders):
            with Fd(os.open(path, _FOLDER, dir_fd=self.fd)) as fd:
                self._describe(fd, info, attributes)
        if self._unsynced is not None:
            for fd in self._unsynced:
                os.fsync(fd)
            with Fd(os.open(os.path.dirname(os.path.normpath(self._path)), _FOLDER)) as parent:
                os.fsync(parent)
        elif self._durable:
            syncfs(self.fd)
