"""What a sandbox's detached commands wrote, in two files of bounded size.

After `_MAGIC`, each piece is its stream, its time in nanoseconds and its length, and then its data.
"""

from __future__ import annotations

import os
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import BinaryIO, Literal, NamedTuple

from pinfold.protocol import frames

MAX_LOG_FILE = 8 << 20
_MAGIC = b"pinfold log 1\n"
_HEAD = struct.Struct("<BQI")
_POLL = 0.02


class Piece(NamedTuple):
    stream: Literal["stdout", "stderr"]
    data: bytes
    time: float


class Writer:
    """Output that cannot be stored is dropped, so a full disk holds no command up."""

    def __init__(self, folder: str, file_bytes: int = MAX_LOG_FILE) -> None:
        self._path, self._file_bytes = f"{folder}/log", file_bytes
        self._lock = threading.Lock()
        self._size: int | None = None

    def write(self, stream: int, data: bytes) -> None:
        if not self._file_bytes:
            return
        with self._lock, suppress(OSError):
            size, self._size = self._size, None
            size = self._whole() if size is None else size
            if size + _HEAD.size + len(data) > self._file_bytes:
                os.replace(self._path, self._path + ".1")
                size = 0
            piece = _MAGIC * (not size) + _HEAD.pack(stream, time.time_ns(), len(data)) + data
            with open(self._path, "ab") as file:
                file.write(piece)
            self._size = size + len(piece)

    def _whole(self) -> int:
        """Cut off what a crash or a full disk left of a piece."""
        with open(self._path, "a+b") as file:
            file.seek(0)
            for _ in _pieces(file):
                pass
            return file.truncate(file.tell())


def _pieces(file: BinaryIO) -> Iterator[Piece]:
    """It leaves the file at the end of the last whole piece."""
    if not file.tell() and file.read(len(_MAGIC)) != _MAGIC:
        file.seek(0)
        return
    while True:
        start, head = file.tell(), file.read(_HEAD.size)
        stream, when, size = _HEAD.unpack(head) if len(head) == _HEAD.size else (0, 0, 0)
        sound = stream in (frames.STDOUT, frames.STDERR) and size <= frames.MAX_FRAME
        if not sound or len(data := file.read(size)) < size:
            file.seek(start)
            return
        yield Piece("stdout" if stream == frames.STDOUT else "stderr", data, when / 1e9)


def read(folder: str, going_on: Callable[[], bool] = lambda: False) -> Iterator[Piece]:
    """All that is kept, and then whatever comes while `going_on`."""
    with ExitStack() as stack:
        files: dict[int, BinaryIO] = {}  # By inode, oldest first.
        while True:
            more = going_on()
            now: dict[int, BinaryIO] = {}
            for name in ("log", "log.1"):  # In this order, a rotation in between loses nothing.
                with suppress(FileNotFoundError):
                    file = open(f"{folder}/{name}", "rb")  # noqa: SIM115
                    inode = os.fstat(file.fileno()).st_ino
                    if inode in files or inode in now:
                        file.close()
                    else:
                        stack.enter_context(file)
                    now.setdefault(inode, files.get(inode, file))
            files |= dict(reversed(now.items()))
            for inode, each in list(files.items()):
                yield from _pieces(each)
                if inode not in now:
                    files.pop(inode).close()
            if not more:
                return
            time.sleep(_POLL)
