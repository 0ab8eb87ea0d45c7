"""Reading compressed files, with a digest and a ceiling on what comes out."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterator
from typing import BinaryIO, Protocol

from pinfold.images import limits
from pinfold.spec.errors import ImageError

CHUNK = 1 << 20


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def compression(start: bytes) -> str:
    """Judged by content: registries hold many layers whose media type says otherwise."""
    if start[:3] == b"\x1f\x8b\x08":
        return "gzip"
    skippable = start[1:4] == b"\x2a\x4d\x18" and start[0] >> 4 == 5
    if start[:4] == b"\x28\xb5\x2f\xfd" or skippable:
        return "zstd"
    if start[:6] == b"\xfd7zXZ\0":
        return "xz"
    return "bzip2" if start[:3] == b"BZh" and start[4:10] == b"1AY&SY" else ""


def compression_of(path: str) -> str:
    with open(path, "rb") as file:
        return compression(file.read(10))


def _decoder(file: BinaryIO, how: str) -> tuple[Readable, tuple[type[Exception], ...]]:
    if how == "gzip":
        import gzip
        import zlib

        return gzip.GzipFile(fileobj=file), (zlib.error,)
    if how == "zstd":
        import zstandard

        reader = zstandard.ZstdDecompressor().stream_reader(
            file, read_across_frames=True, closefd=False
        )
        return reader, (zstandard.ZstdError,)
    if how == "xz":
        import lzma

        return lzma.LZMAFile(file), (lzma.LZMAError,)
    if how == "bzip2":
        import bz2

        return bz2.BZ2File(file), ()
    return file, ()


class Decompressed:
    """The plain content of a seekable file. `read` comes short only at the end."""

    def __init__(self, file: BinaryIO, limit: int, hashed: bool = True) -> None:
        self._hashed = hashed
        self.compression = compression(file.read(10))
        file.seek(0)
        self._source, errors = _decoder(file, self.compression)
        self._errors: tuple[type[Exception], ...] = (EOFError, OSError, *errors)
        self._limit = limit
        self._hash = hashlib.sha256()
        self._buffer = io.BytesIO()
        self._size = 0

    def read(self, size: int, /) -> bytes:
        data = self._buffer.read(size)
        while len(data) < size and self._refill():
            data += self._buffer.read(size - len(data))
        return data

    def finish(self) -> str:
        """Read what is left, and give the digest of it all."""
        while self._refill():
            pass
        return "sha256:" + self._hash.hexdigest()

    def _refill(self) -> bool:
        try:
            chunk = self._source.read(CHUNK)
        except self._errors as error:
            if getattr(error, "errno", None):  # The disk's fault, not the content's.
                raise
            message = f"its {self.compression} data is damaged or cut short"
            raise ImageError(message, "layer_corrupt") from error
        self._size += len(chunk)
        if self._size > self._limit:
            raise limits.too_large(self._limit)
        if self._hashed:
            self._hash.update(chunk)
        self._buffer = io.BytesIO(chunk)
        return bool(chunk)


def chunks_of(stream: Readable) -> Iterator[bytes]:
    return iter(lambda: stream.read(CHUNK), b"")


def file_digest(path: str) -> str:
    with open(path, "rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
