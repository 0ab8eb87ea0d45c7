"""Requests that look at files."""

from __future__ import annotations

import errno
import os
import stat

from pinfold.execd.root import refusal
from pinfold.protocol import Refusal, frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from pinfold.execd.context import Context
    from pinfold.execd.link import Responder
    from pinfold.protocol import ops

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
_PAGE_BYTES = 96 * 1024
_FAR_FUTURE = 2**63 - 1


class Naming:
    """Within `with`, a failed system call becomes a refusal that names `path`."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, OSError):
            raise refusal(error, self._path) from None


def entry(name: str, info: os.stat_result, target: str | None = None) -> list[object]:
    """What is said of a file, in the same form wherever it is said."""
    kind = _KINDS.get(stat.S_IFMT(info.st_mode), "other")
    changed = max(-_FAR_FUTURE, min(info.st_mtime_ns, _FAR_FUTURE))
    mode = stat.S_IMODE(info.st_mode)
    return [name, kind, info.st_size, mode, changed, info.st_uid, info.st_gid, target]


def base_name(path: str) -> str:
    return os.path.basename(path.rstrip("/")) or "/"


def describe(context: Context, stream: Responder[ops.Described], fields: ops.Stat) -> None:
    path, flags = fields["path"], os.O_PATH | (0 if fields["follow"] else os.O_NOFOLLOW)
    with context.user(fields), Naming(path), context.root(fields).open(path, flags) as fd:
        info = os.fstat(fd)
        target = os.readlink("", dir_fd=fd) if stat.S_ISLNK(info.st_mode) else None
    stream.finish({"entry": entry(base_name(path), info, target)})


def listing(context: Context, stream: Responder[ops.Total], fields: ops.List) -> None:
    with context.user(fields), Naming(fields["path"]):
        fd = context.root(fields).open(fields["path"], os.O_RDONLY | os.O_DIRECTORY)
        stream.on_close = lambda: os.close(fd)
        names = sorted(os.listdir(fd), key=os.fsencode)
    end = None if fields["limit"] is None else fields["offset"] + fields["limit"]
    stream.produce(_pages(fd, names[fields["offset"] : end]), {"total": len(names)})


def _pages(folder: int, names: list[str]) -> Iterator[ops.Page]:
    page, size = [], 0
    for name in names:
        try:
            info = os.lstat(name, dir_fd=folder)
            target = os.readlink(name, dir_fd=folder) if stat.S_ISLNK(info.st_mode) else None
        except (FileNotFoundError, ProcessLookupError):
            continue
        except OSError as error:
            if error.errno != errno.EPERM:
                raise refusal(error, name) from None
            # gVisor gives only the name of a socket or a FIFO of the host's.
            info, target = os.stat_result((0,) * 10, {"st_mtime_ns": 0}), None
        page.append(entry(name, info, target))
        size += 80 + 4 * (len(name) + len(target or ""))
        if size > _PAGE_BYTES:
            yield {"entries": page}
            page, size = [], 0
    yield {"entries": page}


def read(context: Context, stream: Responder[ops.Described], fields: ops.Read) -> None:
    path, offset, length = fields["path"], fields["offset"], fields["length"]
    with context.user(fields), Naming(path):
        # Not blocking, because the path may be a FIFO with no writer.
        fd = context.root(fields).open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        stream.on_close = lambda: os.close(fd)
        info = os.fstat(fd)
        require_file(info, path)
    if offset > info.st_size:
        raise Refusal(
            "invalid_argument", f"{path}: offset {offset} is past its {info.st_size} bytes"
        )
    # A file that is growing is read as far as it went. Those in /proc claim to be empty.
    left = info.st_size - offset if info.st_size else 64 << 20
    left = left if length is None else min(left, length)
    if info.st_size and fields["most"] is not None and left > fields["most"]:
        raise Refusal(
            "too_large",
            f"{path}: {left} bytes are over the {fields['most']} that one read may collect. "
            "Stream it, or read it in ranges.",
        )
    stream.produce(_chunks(fd, offset, left, path), {"entry": entry(base_name(path), info)})


def require_file(info: os.stat_result, path: str) -> None:
    if stat.S_ISDIR(info.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(info.st_mode):
        raise Refusal("not_a_file", f"{path}: is a device, a socket or a FIFO")


def _chunks(fd: int, offset: int, left: int, path: str) -> Iterator[bytes]:
    while left > 0:
        with Naming(path):
            data = os.pread(fd, min(left, frames.MAX_DATA), offset)
        if not data:
            return
        offset += len(data)
        left -= len(data)
        yield b"\1" + data
