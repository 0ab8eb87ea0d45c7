"""A layer's recipe: its tar with the files' contents left out, and the names of those contents.

It has no owners on disk, so it serves any id mapping, and it gives back the very tar that it was
made of. It is a directory:

    headers     the tar less the contents, in zstd. A sparse file's stays in
    names       an object's name for each content that was left out, a line each
    info        `bytes` of content; and `store`, which has the objects: "" for this store, a shared
                store's path, or null if only the layer's unpacked trees have the contents
"""

from __future__ import annotations

import gzip
import hashlib
import json
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, NamedTuple, cast

import zstandard

from pinfold.images import objects
from pinfold.images.layout import hex_of, read_bytes, read_record
from pinfold.images.objects import damaged
from pinfold.images.streams import Decompressed, Readable, chunks_of
from pinfold.images.tar import Reader, TarEntry, corrupt

FORMAT = 1


class Recipe(NamedTuple):
    folder: str
    store: str | None
    size: int

    @classmethod
    def at(cls, folder: str) -> Recipe | None:
        info = read_record(f"{folder}/info", FORMAT)
        return cls(folder, info["store"], info["bytes"]) if info else None


def write_info(folder: str, store: str | None, size: int) -> None:
    with open(f"{folder}/info", "w") as file:
        json.dump({"format": FORMAT, "store": store, "bytes": size}, file)


def is_object(entry: TarEntry) -> bool:
    return entry.size > 0 and entry.extents == [(0, entry.size)]


def check_diff_id(stream: Decompressed, diff_id: str) -> None:
    if stream.finish() != diff_id:
        raise corrupt("its content is not what the image's config says")


class _Copying:
    """What is read also goes to `write`, unless that is None."""

    def __init__(self, source: Readable, write: Callable[[bytes], object]) -> None:
        self._source = source
        self.write: Callable[[bytes], object] | None = write

    def read(self, size: int, /) -> bytes:
        data = self._source.read(size)
        if self.write:
            self.write(data)
        return data


class _Arriving:
    """A blob that may still be downloading, which is then at `partial`. It is verified too."""

    def __init__(self, blob: str, partial: str, size: int) -> None:
        self._paths, self._size, self._at = (blob, partial), size, 0
        self._fd: int | None = None
        self.hash = hashlib.sha256()

    def seek(self, _: int) -> None:
        self._at, self.hash = 0, hashlib.sha256()

    def read(self, size: int) -> bytes:
        wanted, data = min(size, self._size - self._at), b""
        while wanted and len(data := self._read(wanted)) < min(wanted, 10):
            time.sleep(0.005)
        self._at += len(data)
        self.hash.update(data)
        return data

    def _read(self, size: int) -> bytes:
        if self._fd is not None and not os.fstat(self._fd).st_nlink:  # It has been begun anew.
            os.close(self._fd)
            self._fd = None
        for path in self._paths:
            with suppress(FileNotFoundError):
                self._fd = os.open(path, os.O_RDONLY) if self._fd is None else self._fd
        return b"" if self._fd is None else os.pread(self._fd, size, self._at)


def split(
    tar: str,
    arriving: tuple[str, int] | None,
    diff_id: str,
    draft: str,
    store: str | None,
    limit: int,
) -> None:
    """A job: make the recipe of a tar at `draft`, and put its contents in `store`'s objects.

    `arriving` is the partial download and the whole size, if `tar` is a blob that is on its way.
    """
    os.umask(0o022)
    put = objects.Objects(f"{store}/objects", f"{draft}/object").put if store else objects.hash_only
    size = 0
    with ExitStack() as files:
        source = _Arriving(tar, *arriving) if arriving else files.enter_context(open(tar, "rb"))
        stream = Decompressed(cast(BinaryIO, source), limit)
        names = files.enter_context(open(f"{draft}/names", "wb"))
        write = files.enter_context(zstandard.open(f"{draft}/headers", "wb")).write
        reader = Reader(copying := _Copying(stream, write))
        for entry in filter(is_object, reader):
            copying.write, size = None, size + entry.size
            names.write(put(reader.content(entry.size), entry.size) + b"\n")
            copying.write = write
        for _ in chunks_of(copying):
            pass
        check_diff_id(stream, diff_id)
        if isinstance(source, _Arriving) and source.hash.hexdigest() != os.path.basename(tar):
            raise corrupt("it changed while it was being read")
    write_info(draft, store and "", size)


def names_in(folder: str) -> list[bytes]:
    return read_bytes(f"{folder}/names").split()


@contextmanager
def reading(
    folder: str, write: Callable[[bytes], object] | None = None
) -> Iterator[tuple[Reader, Iterator[tuple[TarEntry, bytes | None]]]]:
    """Each entry with its object's name. `write` gets the headers as they are read."""
    text = read_bytes(f"{folder}/names")
    if re.sub(objects.NAME + rb"\n", b"", text):
        raise damaged(folder)
    names = iter(text.split())

    def entries() -> Iterator[tuple[TarEntry, bytes | None]]:
        for entry in reader:
            if name := is_object(entry) and next(names, b""):
                reader.absent()
            elif name == b"":
                raise damaged(folder)
            yield entry, name or None
        for _ in chunks_of(stream):
            pass

    with open(f"{folder}/headers", "rb") as file:
        plain = Decompressed(file, 1 << 62, hashed=False)
        reader = Reader(stream := _Copying(plain, write) if write else plain)
        yield reader, entries()


def _contents_of(trees: list[str]) -> dict[bytes, bytes]:
    """The path of each content in these unpacked trees."""
    folders = (row for tree in trees for row in os.walk(os.fsencode(tree)))
    paths = (os.path.join(folder, name) for folder, _, names in folders for name in names)
    return {objects.hash_file(path): path for path in paths if stat.S_ISREG(os.lstat(path).st_mode)}


def join(
    folder: str, diff_id: str, store: str | None, trees: list[str], output: str | None
) -> None:
    """A job: write a recipe's layer again, in gzip, or with no `output` only check that it can be.

    The contents are among the objects of `store`, or else in `trees`.
    """
    digest, what = hashlib.sha256(), f"the stored layer {hex_of(diff_id)[:12]}"
    found = {} if store else _contents_of(trees)
    with ExitStack() as files:
        file = files.enter_context(open(output, "wb")) if output else None
        packed = files.enter_context(gzip.GzipFile("", "wb", 1, file, 0)) if file else None

        def write(data: bytes) -> None:
            digest.update(data)
            if packed:
                packed.write(data)

        for _, name in files.enter_context(reading(folder, write))[1]:
            if name:
                path = os.fsencode(f"{store}/objects/") + name if store else found.get(name, b"")
                if not os.path.exists(path):
                    raise damaged(what)
                with open(path, "rb") as content:
                    for chunk in chunks_of(content):
                        write(chunk)
    if digest.hexdigest() != hex_of(diff_id):
        raise damaged(what)
