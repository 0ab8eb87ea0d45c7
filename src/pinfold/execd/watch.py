"""Watching a file or a folder, through inotify."""

from __future__ import annotations

import os

from pinfold.execd.files import Naming, base_name
from pinfold.execd.loop import READ
from pinfold.execd.root import is_staged
from pinfold.kernel.libc import syscall
from pinfold.kernel.paths import RESOLVE_BENEATH, RESOLVE_NO_SYMLINKS, Fd
from pinfold.protocol import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.execd.context import Context
    from pinfold.execd.link import Responder
    from pinfold.protocol import ops

_IN_MODIFY, _IN_ATTRIB, _IN_MOVED_FROM, _IN_MOVED_TO = 0x2, 0x4, 0x40, 0x80
_IN_CREATE, _IN_DELETE, _IN_DELETE_SELF, _IN_MOVE_SELF = 0x100, 0x200, 0x400, 0x800
_IN_Q_OVERFLOW, _IN_IGNORED, _IN_EXCL_UNLINK, _IN_ISDIR = 0x4000, 0x8000, 0x4000000, 0x40000000
_KINDS = (
    (_IN_CREATE | _IN_MOVED_TO, "added"),
    (_IN_MODIFY | _IN_ATTRIB, "changed"),
    (_IN_DELETE | _IN_MOVED_FROM | _IN_DELETE_SELF, "removed"),
)
_MASK = sum(mask for mask, _ in _KINDS) | _IN_MOVE_SELF | _IN_EXCL_UNLINK


class Watch:
    def __init__(self, context: Context, stream: Responder[ops.Empty], fields: ops.OfTree) -> None:
        self._loop, self._stream, self._user = context.loop, stream, context.user(fields)
        self._path, self._recursive = fields["path"], fields["recursive"]
        self._folders: dict[int, str] = {}
        self._only: str | None = None
        self._inotify = -1
        self._overflowed = False
        stream.on_close, stream.on_credit = self._close, self._listen
        self._root = root = context.root(fields)
        with self._user, Naming(self._path):
            try:
                top = root.open(self._path, os.O_PATH | os.O_DIRECTORY)
            except NotADirectoryError:
                # A file is watched through its folder, since saving it often replaces it.
                os.close(root.open(self._path, os.O_PATH))
                top, self._only = root.parent(root.follow(self._path))
                self._recursive = False
            # Not kept open: the kernel reports a folder's removal only once nobody holds it.
            with top:
                self._inotify = _new_inotify()
                self._add(top, "", announce=False)
        stream.send({})
        self._listen()

    def _add_new(self, path: str) -> None:
        with self._user:
            try:
                top = self._root.open(self._path, os.O_PATH | os.O_DIRECTORY)
            except (FileNotFoundError, NotADirectoryError):
                return  # The event that says so is on its way.
            with top:
                self._add(top, path, announce=True)

    def _add(self, top: int, first: str, announce: bool) -> None:
        """Watch a folder. What came into a new one before its watch did is announced here."""
        folders = [first]
        for path in folders:
            try:
                flags, resolve = os.O_RDONLY | os.O_DIRECTORY, RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS
                fd = self._root.openat(top, path or ".", flags, resolve)
            except OSError:
                if not path:
                    raise
                continue
            with Fd(fd):
                self._folders[self._add_watch(fd)] = path
                with os.scandir(fd) as scan:
                    for found in scan if self._recursive else ():
                        if is_staged(found.name):
                            continue
                        inner = os.path.join(path, found.name)
                        if announce and self._stream.credit > 0:
                            self._stream.send({"path": inner, "kind": "added"})
                        elif announce:
                            self._overflowed = True
                        if found.is_dir(follow_symlinks=False):
                            folders.append(inner)

    def _add_watch(self, fd: int) -> int:
        try:
            return syscall("inotify_add_watch", self._inotify, b"/proc/self/fd/%d" % fd, _MASK)
        except OSError as error:
            reason = f"{error.strerror}; see the fs.inotify.max_user_watches setting"
            raise Refusal(
                "too_large", f"{self._path}: cannot watch every directory: {reason}"
            ) from None

    def _listen(self) -> None:
        self._loop.watch(self._inotify, READ, lambda _: self._stream.attempt(self._read))
        self._stream.attempt(self._read)

    def _read(self) -> None:
        if self._stream.credit <= 0:  # The kernel queues events, and says so if it drops any.
            return self._loop.unwatch(self._inotify)
        if self._overflowed:
            self._overflowed = False
            return self._stream.send({"path": "", "kind": "overflow"})
        try:
            data = os.read(self._inotify, 272)  # Room for one event of any size, and few more.
        except BlockingIOError:
            return None
        while data and self._stream.open:
            watch, mask, _, size = memoryview(data[:16]).cast("i")
            self._report(watch, mask, os.fsdecode(data[16 : 16 + size].rstrip(b"\0")))
            data = data[16 + size :]
        return None

    def _report(self, watch: int, mask: int, name: str) -> None:
        if mask & _IN_Q_OVERFLOW:
            self._overflowed = True
        elif mask & _IN_IGNORED:
            if self._folders.pop(watch, None) == "":
                self._stream.finish({})
        elif mask & _IN_MOVE_SELF and self._folders.get(watch) == "":
            self._stream.finish({})
        elif watch in self._folders and name and not is_staged(name):
            if self._only not in (None, name):
                return
            path = os.path.join(self._folders[watch], name)
            if name[0] == "#" and mask == _IN_ATTRIB and not self._exists(path):
                return  # What the kernel calls a file with no name, such as that of a `write`.
            kind = next(kind for bits, kind in _KINDS if mask & bits)
            self._stream.send({"path": base_name(self._path) if self._only else path, "kind": kind})
            if self._recursive and mask & _IN_ISDIR and kind == "added":
                self._add_new(path)
            elif mask & _IN_ISDIR and mask & _IN_MOVED_FROM:
                self._forget(path)
        if self._overflowed and self._stream.credit > 0:
            self._overflowed = False
            self._stream.send({"path": "", "kind": "overflow"})

    def _exists(self, path: str) -> bool:
        try:
            os.close(self._root.open(f"{self._path}/{path}", os.O_PATH | os.O_NOFOLLOW))
        except (OSError, Refusal):
            return False
        return True

    def _forget(self, top: str) -> None:
        for watch, path in list(self._folders.items()):
            if path == top or path.startswith(top + "/"):
                del self._folders[watch]
                try:
                    syscall("inotify_rm_watch", self._inotify, watch)
                except OSError:
                    pass

    def _close(self) -> None:
        self._loop.unwatch(self._inotify)
        if self._inotify >= 0:
            os.close(self._inotify)


def _new_inotify() -> int:
    try:
        return syscall("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
    except OSError as error:
        reason = f"{error.strerror}; see the fs.inotify.max_user_instances setting"
        raise Refusal("too_many_requests", f"cannot start another watch: {reason}") from None
