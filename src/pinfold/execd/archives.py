"""Whole trees in and out, with their links, owners and times. The host speaks tar for us."""

from __future__ import annotations

import errno
import os
import stat

from pinfold.execd.files import Naming
from pinfold.execd.root import Root
from pinfold.kernel.paths import Fd
from pinfold.protocol import Refusal, frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from pinfold.execd.context import Context
    from pinfold.execd.link import Responder
    from pinfold.protocol import ops

MAX_ARCHIVE_DEPTH = 500
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
_KINDS[stat.S_IFIFO] = "fifo"


def pack(context: Context, stream: Responder[ops.Empty], fields: ops.Pack) -> None:
    with Naming(fields["path"]):
        with context.whole.open(fields["path"], os.O_PATH | os.O_NOFOLLOW) as fd:
            info = os.fstat(fd)
        if stat.S_ISDIR(info.st_mode):
            folder, name = context.whole.open(fields["path"], os.O_PATH), "."
        else:
            folder, name = context.whole.parent(fields["path"])
    walk = _Walk(info.st_dev if fields["one_filesystem"] else None).members(folder, name, "", 0)

    def close() -> None:
        walk.close()  # type: ignore[attr-defined]
        os.close(folder)

    stream.on_close = close
    stream.produce(walk, {})


class _Walk:
    def __init__(self, device: int | None) -> None:
        self._device = device
        self._linked: dict[tuple[int, int], str] = {}

    def members(self, folder: int, name: str, path: str, depth: int) -> Iterator[Any]:
        """Each `Member`, and after a file's its content."""
        with Naming(path or name):
            try:
                info = os.lstat(name, dir_fd=folder)
            except FileNotFoundError:
                return
            if (kind := _KINDS.get(stat.S_IFMT(info.st_mode))) is None:
                return  # A socket or a device.
            target = os.readlink(name, dir_fd=folder) if kind == "symlink" else ""
            if kind == "file" and info.st_nlink > 1:
                first = self._linked.setdefault((info.st_dev, info.st_ino), path)
                kind, target = (kind, target) if first == path else ("link", first)
            size = info.st_size if kind == "file" else 0
            yield {
                "name": path,
                "kind": kind,
                "size": size,
                "mode": stat.S_IMODE(info.st_mode),
                "mtime": int(info.st_mtime),
                "uid": info.st_uid,
                "gid": info.st_gid,
                "target": target,
            }
            if size:
                with Fd(os.open(name, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)) as fd:
                    while size and (data := os.read(fd, min(size, frames.MAX_DATA))):
                        size -= len(data)
                        yield b"\1" + data
            elif kind == "directory" and self._device in (None, info.st_dev):
                if depth > MAX_ARCHIVE_DEPTH:
                    raise OSError(errno.ENAMETOOLONG, "it has too many levels of directories")
                with Fd(os.open(name, _FOLDER, dir_fd=folder)) as fd:
                    for child in sorted(os.listdir(fd)):
                        yield from self.members(fd, child, f"{path}/{child}", depth + 1)


class Unpack:
    """Each frame of data is b"m" and a `Member`, or b"d" and content for the last file."""

    def __init__(self, context: Context, stream: Responder[ops.Empty], fields: ops.Unpack) -> None:
        self._context, self._stream, self._fields = context, stream, fields
        self._root: Root = context.whole
        self._file: tuple[int, ops.Member] | None = None
        self._folders: list[ops.Member] = []
        with Naming(fields["path"]):
            os.close(self._root.open(fields["path"], os.O_PATH | os.O_DIRECTORY))
        stream.on_data, stream.on_end, stream.on_close = self._take, self._end, self._close

    def _path(self, name: str) -> str:
        return f"{self._fields['path'].rstrip('/')}/{name}"

    def _take(self, data: bytes) -> None:
        if data[:1] == b"m":
            self._finish_file()
            member: Any = frames.decode(data[1:])
            with Naming(self._path(member["name"])):
                self._add(member)
        elif self._file:
            view = memoryview(data)[1:]
            with Naming(self._path(self._file[1]["name"])):
                while view:
                    view = view[os.write(self._file[0], view) :]
        self._stream.consumed(data)

    def _add(self, member: ops.Member) -> None:
        path, kind = self._path(member["name"]), member["kind"]
        self._root.make_folders(os.path.dirname(path), [], 0o755)
        with self._root.parent(path) as (folder, name):
            kept = self._clear(folder, name, kind == "directory")
            if kind == "file":
                flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                flags |= os.O_TRUNC if kept else os.O_CREAT | os.O_EXCL
                self._file = os.open(name, flags, 0o600, dir_fd=folder), member
            elif kind == "directory":
                if not kept:
                    os.mkdir(name, 0o700, dir_fd=folder)
                self._folders.append(member)
            elif kind == "link":
                with self._root.parent(self._path(member["target"])) as (other, old):
                    os.link(old, name, src_dir_fd=other, dst_dir_fd=folder, follow_symlinks=False)
            else:
                if kind == "fifo":
                    os.mkfifo(name, member["mode"] & 0o777, dir_fd=folder)
                else:
                    os.symlink(member["target"], name, dir_fd=folder)
                self._give(member, name, dir_fd=folder, follow_symlinks=False)

    def _clear(self, folder: int, name: str, wants_folder: bool) -> bool:
        """Make way for a member. True if what is there stays: a directory, or a mounted file."""
        try:
            is_folder = stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode)
        except FileNotFoundError:
            return False
        if is_folder != wants_folder and not self._fields["replace_other_kinds"]:
            kinds = ("non-directory", "directory")
            message = f"cannot overwrite {kinds[is_folder]} {name} with {kinds[wants_folder]}"
            raise Refusal("already_exists", message)
        if is_folder and not wants_folder:
            _remove(folder, name, 0)
        elif not is_folder:
            try:
                os.unlink(name, dir_fd=folder)
            except OSError as error:
                if error.errno != errno.EBUSY or wants_folder:
                    raise
                return True
        return is_folder and wants_folder

    def _give(self, member: ops.Member, what: int | str, **how: Any) -> None:
        owner = self._context.account[:2] if self._fields["as_user"] else None
        try:
            os.chown(what, *(owner or (member["uid"], member["gid"])), **how)
        except OSError as error:
            # The sandbox has no such id, or may not give files away.
            if error.errno not in (errno.EINVAL, errno.EPERM, errno.EOVERFLOW):
                raise
        if isinstance(what, int):
            self._context.chmod(what, member["mode"])
        os.utime(what, (member["mtime"], member["mtime"]), **how)

    def _finish_file(self) -> None:
        if self._file:
            (fd, member), self._file = self._file, None
            with Fd(fd), Naming(self._path(member["name"])):
                self._give(member, fd)

    def _end(self) -> None:
        self._finish_file()
        for member in reversed(self._folders):  # Last, as each new entry changes their times.
            path = self._path(member["name"])
            with Naming(path), self._root.open(path, os.O_RDONLY | os.O_DIRECTORY) as fd:
                self._give(member, fd)
        self._stream.finish({})

    def _close(self) -> None:
        if self._file:
            os.close(self._file[0])


def _remove(folder: int, name: str, depth: int) -> None:
    if not stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
        return os.unlink(name, dir_fd=folder)
    if depth <= MAX_ARCHIVE_DEPTH:
        with Fd(os.open(name, _FOLDER, dir_fd=folder)) as fd:
            for child in os.listdir(fd):
                _remove(fd, child, depth + 1)
    return os.rmdir(name, dir_fd=folder)
