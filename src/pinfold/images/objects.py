"""Files' contents, each stored once under a name made of its digest. Objects have no owner.

A name is short, so that a stub's attributes fit in its inode on ext4, and take no block. It need
not resist collisions: an object that is there already is compared, and so also repaired.
"""

from __future__ import annotations

import base64
import filecmp
import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress

from pinfold.images.layout import listdir
from pinfold.images.streams import CHUNK
from pinfold.kernel.paths import Fd
from pinfold.spec.errors import ImageError

NAME = rb"[\w-]/[\w-]{21}"


def damaged(what: str) -> ImageError:
    message = f"{what} is damaged or missing; remove the image, then pull or import it again"
    return ImageError(message, "store_damaged")


def name_of(digest: bytes) -> bytes:
    text = base64.urlsafe_b64encode(digest)
    return text[:1] + b"/" + text[1:22]


def hash_only(chunks: Iterable[bytes], _: int) -> bytes:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return name_of(digest.digest())


def hash_file(path: str | bytes) -> bytes:
    with open(path, "rb") as file:
        return name_of(hashlib.file_digest(file, "sha256").digest())


def make_folder(path: str | bytes, like: str | bytes) -> None:
    """In a shared store, whoever may write in `like` may write in it, and all may read it."""
    with suppress(FileExistsError):
        os.mkdir(path)
        os.chmod(path, os.stat(like).st_mode & 0o3777 | 0o555)


class Objects:
    """`spare` is a path of the caller's own, on the same file system."""

    def __init__(self, folder: str, spare: str) -> None:
        self._folder, self._spare = os.fsencode(folder) + b"/", spare

    def put(self, chunks: Iterable[bytes], size: int) -> bytes:
        if size > CHUNK:
            return self._place(self._write(chunks))
        data = b"".join(chunks)
        name = name_of(hashlib.sha256(data).digest())
        try:
            fd = Fd(os.open(self._folder + name, os.O_RDONLY))
        except FileNotFoundError:
            self._write([data], False)
            return self._rename(name)
        with fd:
            same = os.read(fd, size + 1) == data
        return name if same else self._place(self._write([data]))

    def _write(self, chunks: Iterable[bytes], named: bool = True) -> bytes:
        digest = hashlib.sha256()
        with Fd(os.open(self._spare, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444)) as fd:
            for chunk in chunks:
                if named:
                    digest.update(chunk)
                while chunk:
                    chunk = chunk[os.write(fd, chunk) :]
        return name_of(digest.digest())

    def _place(self, name: bytes) -> bytes:
        if os.path.exists(path := self._folder + name):
            filecmp.clear_cache()
            if filecmp.cmp(os.fsdecode(path), self._spare, shallow=False):
                os.unlink(self._spare)
                return name
            if hash_file(path) == name:
                raise ImageError("two different files have one digest", "layer_corrupt")
        return self._rename(name)

    def _rename(self, name: bytes) -> bytes:
        try:
            os.rename(self._spare, self._folder + name)
        except FileNotFoundError:
            make_folder(self._folder + name[:1], self._folder)
            os.rename(self._spare, self._folder + name)
        return name


def stored(folder: str) -> set[bytes]:
    return {os.fsencode(f"{a}/{b}") for a in listdir(folder) for b in listdir(f"{folder}/{a}")}


def remove(folder: str, names: Iterable[bytes]) -> int:
    freed = 0
    for name in names:
        freed += os.lstat(path := os.fsencode(folder) + b"/" + name).st_blocks * 512
        os.unlink(path)
    return freed
