"""The kernel's small text files. These skip `open()`, whose buffering costs more than the I/O."""

from __future__ import annotations

import errno
import os

# ENODEV: the cgroup was removed between the open and the read.
GONE = (errno.ENOENT, errno.ENODEV, errno.ESRCH)


def read(path: str) -> str:
    """The file's text, or nothing when it is not there."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
        try:
            chunks = []
            while chunk := os.read(fd, 65536):
                chunks.append(chunk)
        finally:
            os.close(fd)
    except OSError as error:
        if error.errno in GONE:
            return ""
        raise
    return os.fsdecode(b"".join(chunks))


def write(path: str, value: object) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CLOEXEC)
    try:
        os.write(fd, str(value).encode())
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(fd)


def write_if_there(path: str, value: object) -> bool:
    try:
        write(path, value)
    except OSError as error:
        if error.errno in GONE:
            return False
        raise
    return True


def number(path: str, key: str | None = None) -> int | None:
    """The file's one number, or the number after `key` in a file of such pairs."""
    words = read(path).split()
    if key is None:
        return int(words[0]) if words else None
    return int(words[words.index(key) + 1]) if key in words else None


def members(folder: str) -> list[int]:
    """The processes directly in a cgroup. One in a PID namespace that we cannot see is 0."""
    return [int(pid) for pid in read(f"{folder}/cgroup.procs").split()]
