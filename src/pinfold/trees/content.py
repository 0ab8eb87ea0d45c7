"""Copying and comparing what files hold. The cost follows their data, not their holes."""

from __future__ import annotations

import errno
import os

from pinfold.trees.failures import Suppress

_CHUNK = 1 << 20
_NO_FAST_COPY = (errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


def _extents(fd: int, info: os.stat_result) -> Iterator[tuple[int, int]]:
    """The ranges that hold data. They end at the size in `info`, however the file grows."""
    if info.st_blocks * 512 >= info.st_size:
        yield 0, info.st_size
        return
    end = 0
    while end < info.st_size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
            end = max(os.lseek(fd, start, os.SEEK_HOLE), start + 1)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        yield start, min(end, info.st_size)


def _fast_copy(source: int, target: int, size: int, offset: int) -> int:
    """A reflink, where the filesystem has them."""
    if not hasattr(os, "copy_file_range"):  # A Python built on an old system, as conda's is.
        raise OSError(errno.ENOSYS, "copy_file_range")
    return os.copy_file_range(source, target, size, offset, offset)


def copy_content(source: int, info: os.stat_result, target: int) -> int:
    """Fill the empty file `target`. Gives the number of bytes copied."""
    copied = 0
    for offset, end in _extents(source, info):
        while offset < end:
            try:
                done = _fast_copy(source, target, end - offset, offset)
            except OSError as error:
                if error.errno not in _NO_FAST_COPY:
                    raise
                data = os.pread(source, min(_CHUNK, end - offset), offset)
                done = os.pwrite(target, data, offset)
            if not done:
                break
            offset += done
            copied += done
    if copied != info.st_size:
        os.ftruncate(target, info.st_size)
    return copied


def same_content(one: int, other: int) -> bool:
    infos = os.fstat(one), os.fstat(other)
    if infos[0].st_size != infos[1].st_size:
        return False
    for fd, info in zip((one, other), infos, strict=True):
        covered = 0
        for start, end in _extents(fd, info):
            for offset in range(start, end, _CHUNK):
                size = min(_CHUNK, end - offset)
                if os.pread(one, size, offset) != os.pread(other, size, offset):
                    return False
            covered += end - start
        if covered == info.st_size:
            break
    return True


def read_attributes(fd: int) -> dict[str, bytes]:
    """A file's extended attributes, less the overlay's own."""
    found = {}
    keys = []
    with Suppress(errno.ENOTSUP):
        keys = os.listxattr(fd)
    for key in keys:
        if not key.startswith(("user.overlay.", "trusted.overlay.")):
            # The last two: capabilities that were set for another user namespace.
            with Suppress(errno.ENODATA, errno.EOVERFLOW, errno.EINVAL):
                found[key] = os.getxattr(fd, key)
    return found


def write_attributes(fd: int, attributes: dict[str, bytes]) -> None:
    """Set those that this filesystem and this namespace can hold."""
    # "user." goes before "system.": an ACL sets the mode, which may take away our right to write.
    for key in sorted(attributes, reverse=True):
        with Suppress(errno.ENOTSUP, errno.EPERM, errno.EACCES, errno.EINVAL):
            os.setxattr(fd, key, attributes[key])
