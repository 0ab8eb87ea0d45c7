"""Requests that change files. Each is on disk before it is answered."""

from __future__ import annotations

import errno
import os
import stat

from pinfold.execd import existing, renames
from pinfold.execd.files import Naming, base_name, entry, require_file
from pinfold.execd.root import Root, staged_name
from pinfold.kernel.paths import RENAME_NOREPLACE, RESOLVE_BENEATH, Fd, rename
from pinfold.kernel.rewrite import overwrite, sync
from pinfold.protocol import Refusal, frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.execd.context import Context
    from pinfold.execd.link import Responder
    from pinfold.protocol import ops

_WRITEBACK_EVERY = 8 << 20
_MAX_DEPTH = 4096


def _sync_folder(folder: int) -> None:
    try:
        fd = Fd(os.open(".", os.O_RDONLY, dir_fd=folder))
    except PermissionError:  # A folder may be writable and not readable.
        return
    with fd:
        sync(fd)


def _sync_made(root: Root, made: list[str]) -> None:
    while made:
        with root.parent(made.pop()) as (folder, _):
            _sync_folder(folder)


class Write:
    """New content gathers in a file of its own, so nothing changes until all of it has come."""

    def __init__(
        self, context: Context, stream: Responder[ops.Described], fields: ops.Create
    ) -> None:
        self._stream, self._path, self._mode = stream, fields["path"], fields["mode"]
        self._root, self._user = context.root(fields), context.user(fields)
        self._chmod = context.chmod
        self._made: list[str] = []
        self._folder = self._fd = -1
        self._staged: str | None = None
        self._unsynced = 0
        self._beside = True  # The content is in the file's own directory.
        stream.on_data, stream.on_end, stream.on_close = self._append, self._commit, self._release
        with self._user, Naming(self._path):
            if self._path.endswith("/"):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            self._root.make_folders(os.path.dirname(self._path), self._made)
            self._folder, self._name = self._root.parent(self._root.follow(self._path))
            old = self._existing()
            try:
                self._stage(0o600 if old else 0o666)
            except OSError as error:
                if not old or error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                self._fd, self._beside = existing.spare_file(), False

    def _stage(self, mode: int) -> None:
        try:
            # Without a name, it leaves nothing behind even if the sandbox is killed.
            self._fd = os.open(".", os.O_TMPFILE | os.O_RDWR, mode, dir_fd=self._folder)
        except OSError:
            name, flags = staged_name(), os.O_RDWR | os.O_CREAT | os.O_EXCL
            self._fd, self._staged = os.open(name, flags, mode, dir_fd=self._folder), name

    def _existing(self) -> os.stat_result | None:
        try:
            info = os.lstat(self._name, dir_fd=self._folder)
        except FileNotFoundError:
            return None
        require_file(info, self._path)
        existing.require_writable(self._folder, self._name)
        return info

    def _append(self, data: bytes) -> None:
        with Naming(self._path):
            view = memoryview(data)
            while view:
                view = view[os.write(self._fd, view) :]
            self._unsynced += len(data)
            if self._unsynced >= _WRITEBACK_EVERY:
                # Starts the writing now, so that the last fsync does not hold up other requests.
                os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_DONTNEED)
                self._unsynced = 0
        self._stream.consumed(data)

    def _commit(self) -> None:
        with self._user, Naming(self._path):
            old = self._existing()
            info = os.fstat(self._fd) if self._beside and self._rename(old) else self._overwrite()
            _sync_made(self._root, self._made)
        self._unstage()
        self._stream.finish({"entry": entry(base_name(self._path), info)})

    def _rename(self, old: os.stat_result | None) -> bool:
        """Take the path's place in one step. False if the file there cannot be replaced."""
        fd, folder = self._fd, self._folder
        if old:
            mode = old.st_mode & 0o1777 if self._mode is None else self._mode
            if not existing.can_replace(self._root, folder, self._name, fd, mode):
                return False
        elif self._mode is not None:
            self._chmod(fd, self._mode)
        os.fsync(fd)
        try:
            if self._staged is None:
                name = staged_name()
                os.link(f"/proc/self/fd/{fd}", name, dst_dir_fd=folder, follow_symlinks=True)
                self._staged = name
            rename(folder, self._staged, folder, self._name, 0)
        except OSError as error:
            if old and error.errno in existing.CANNOT_RENAME:
                return False
            raise
        self._staged = None
        _sync_folder(folder)
        return True

    def _overwrite(self) -> os.stat_result:
        with existing.open_in_place(self._folder, self._name) as fd:
            # First, as only the owner may, and a refusal must leave the content alone.
            if self._mode is not None and self._mode != os.fstat(fd).st_mode & 0o777:
                self._chmod(fd, self._mode)
            overwrite(fd, self._fd, os.fstat(self._fd).st_size)
            return os.fstat(fd)

    def _unstage(self) -> None:
        name, self._staged = self._staged, None
        try:
            if name:
                os.unlink(name, dir_fd=self._folder)
        except OSError:
            pass

    def _release(self) -> None:
        self._unstage()
        for fd in (self._fd, self._folder):
            if fd >= 0:
                os.close(fd)
        self._root.unmake(self._made)


def make_folder(context: Context, stream: Responder[ops.Empty], fields: ops.Create) -> None:
    root, path = context.root(fields), fields["path"]
    made: list[str] = []
    with context.user(fields), Naming(path):
        try:
            root.make_folders(path, made)
            if made and fields["mode"] is not None:
                with root.open(path, os.O_RDONLY | os.O_DIRECTORY) as fd:
                    # As with mkdir -m, it stays setgid if its parent made it so.
                    context.chmod(fd, fields["mode"] | os.fstat(fd).st_mode & stat.S_ISGID)
            _sync_made(root, made)
        finally:
            root.unmake(made)
    stream.finish({})


def change_mode(context: Context, stream: Responder[ops.Empty], fields: ops.Chmod) -> None:
    root, path = context.root(fields), fields["path"]
    with context.user(fields), Naming(path), root.open(path, os.O_PATH) as fd:
        context.chmod(fd, fields["mode"])
    stream.finish({})


def change_owner(context: Context, stream: Responder[ops.Empty], fields: ops.Chown) -> None:
    uid = -1 if fields["owner"] is None else context.account_of(fields["owner"])[0]
    gid = -1 if fields["group"] is None else context.account_of("0:" + fields["group"])[1]
    root, path = context.root(fields), fields["path"]
    with context.user(fields), Naming(path), root.open(path, os.O_PATH) as fd:
        try:
            os.chown(f"/proc/self/fd/{fd}", uid, gid)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            reason = f"this sandbox has only uid {context.account[0]}"
            raise Refusal("unknown_user", f"{path}: {reason}") from None
    stream.finish({})


def move(context: Context, stream: Responder[ops.Empty], fields: ops.Move) -> None:
    root, source, target = context.root(fields), fields["path"], fields["target"]
    made: list[str] = []
    with context.user(fields), Naming(f"{source} to {target}"):
        try:
            with root.parent(source) as old:
                root.make_folders(os.path.dirname(target.rstrip("/")), made)
                with root.parent(target) as new:
                    renames.move(context, old, new, 0 if fields["overwrite"] else RENAME_NOREPLACE)
                    for folder, _ in (old, new):
                        _sync_folder(folder)
            _sync_made(root, made)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            reason = "the kernel cannot rename across mounts; run mv, which copies"
            raise Refusal("cross_device", f"{source} to {target}: {reason}") from None
        finally:
            root.unmake(made)
    stream.finish({})


def remove(context: Context, stream: Responder[ops.Empty], fields: ops.OfTree) -> None:
    root, path = context.root(fields), fields["path"]
    with context.user(fields), Naming(path), root.parent(path) as (folder, name):
        if not stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
            os.unlink(name, dir_fd=folder)
        elif fields["recursive"]:
            _remove_tree(context.whole, folder, name)
        else:
            os.rmdir(name, dir_fd=folder)
        _sync_folder(folder)
    stream.finish({})


def _remove_tree(root: Root, top: int, name: str) -> None:
    levels = [(top, [name])]
    try:
        while levels[0][1]:
            folder, names = levels[-1]
            if not names:
                os.close(levels.pop()[0])
                os.rmdir(levels[-1][1].pop(), dir_fd=levels[-1][0])
                continue
            try:
                os.unlink(names[-1], dir_fd=folder)
                names.pop()
            except FileNotFoundError:
                names.pop()
            except IsADirectoryError:
                if len(levels) > _MAX_DEPTH:
                    reason = f"{name} is over {_MAX_DEPTH} directories deep"
                    raise Refusal("too_large", reason) from None
                flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
                levels.append((root.openat(folder, names[-1], flags, RESOLVE_BENEATH), []))
                levels[-1][1].extend(os.listdir(levels[-1][0]))
    finally:
        for folder, _ in levels[1:]:
            os.close(folder)


def patch(context: Context, stream: Responder[ops.Patched], fields: ops.Scope) -> None:
    from pinfold.execd.patch import apply_patch

    diff = bytearray()

    def gather(data: bytes) -> None:
        diff.extend(data)
        if len(diff) > frames.MAX_DIFF:
            raise Refusal("too_large", f"the diff is over the {frames.MAX_DIFF} byte limit")
        stream.consumed(data)

    def apply() -> None:
        with context.user(fields):
            changes = apply_patch(context.workspace, bytes(diff))
        diff.clear()
        stream.finish({"changes": changes})

    stream.on_data, stream.on_end = gather, apply
