"""The store on disk: its folders, records and locks.

    blobs/HEX               manifests, configs and compressed layers, by sha256
    partial/HEX             downloads that can be resumed
    objects/                files' contents; see `objects`. `unswept` says that some may be unused
    recipes/HEX/            each layer in terms of objects, by its diff id; see `recipes`
    images/HEX              one record for each image; never rewritten; a lease is a lock on it,
                            and its time is that of the last
    names/ holds/ cache/    pointers from a key to an image id
    pulled/                 the same, for the names that a registry or a shared store can give again
    trees/KEY/CHAIN/fs      a layer unpacked onto its parents, for one id mapping
    ready/KEY/HEX           every tree of this image is there, and on disk
    sharing, links/         see `sharing`. With stubs, KEY has a suffix: see `trees.stubs`
    work/RANDOM/            one operation's scratch space and pins, locked while it runs
    locks/ trash/

Whatever is outside partial/, work/ and trash/ is complete: it arrives by rename, after all that
it refers to, and leaves before any of that. Pointers, records and pins change only under the
store's lock, which is never held across a download or an unpacking.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from pinfold.kernel.atfork import close_private, open_private
from pinfold.kernel.paths import sync_directory
from pinfold.spec.errors import ImageError, printable
from pinfold.trees.stubs import MARK

FORMAT = 1
_FOLDERS = (
    "blobs partial objects recipes images names holds cache trees ready work locks trash pulled"
)
_PLAIN_KEY = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.:@/-]{0,200}")


def _lock_present(path: str, how: int, flags: int = os.O_RDONLY) -> int | None:
    """A locked descriptor, or None if the last holder deleted the file while we waited."""
    fd = open_private(path, flags)
    try:
        fcntl.flock(fd, how)
        if os.fstat(fd).st_nlink:
            return fd
    except BaseException:
        close_private(fd)
        raise
    close_private(fd)
    return None


@contextmanager
def lock(path: str, create: bool = False) -> Iterator[None]:
    """An exclusive flock on a folder, or with `create` on a file that lasts only as long."""
    flags = os.O_RDWR | os.O_CREAT if create else os.O_RDONLY
    while (fd := _lock_present(path, fcntl.LOCK_EX, flags)) is None:
        pass
    try:
        yield
    finally:
        try:
            if create:
                unlink(path)
        finally:
            close_private(fd)


@contextmanager
def explained(doing: str, root: str) -> Iterator[None]:
    """Turns an OSError into an ImageError that says what was being done."""
    try:
        yield
    except OSError as error:
        start = f"cannot {printable(doing)}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise ImageError(
                f"{start}: the disk that holds {printable(root)} is full; "
                "free some space (`pinfold image prune` may help) and try again",
                "disk_full",
            ) from error
        named = isinstance(error.filename, str | bytes)
        where = f" ({printable(os.fsdecode(error.filename))})" if named else ""
        raise ImageError(f"{start}: {error.strerror or error}{where}", "image_io") from error


def unlink(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def listdir(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except FileNotFoundError:
        return []


def read_bytes(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def read_record(path: str, newest: int = FORMAT) -> dict[str, Any] | None:
    try:
        record = json.loads(read_bytes(path))
    except FileNotFoundError:
        return None
    except ValueError:
        record = None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise ImageError(f"{path} is damaged; delete it and try again", "store_damaged")
    if record["format"] > newest:
        raise ImageError(
            f"{path} has format {record['format']}, and this Pinfold reads up to {newest}; "
            "upgrade Pinfold, or use another PINFOLD_HOME",
            "store_too_new",
        )
    return record


def file_name(key: str) -> str:
    if _PLAIN_KEY.fullmatch(key):
        return key.replace("/", "%")
    import hashlib

    return "=" + hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def hex_of(digest: str) -> str:
    return digest.removeprefix("sha256:")


def recipe_name(diff_id: str) -> str:
    """Cut short, so that it is never a blob's or a tree's name too."""
    return hex_of(diff_id)[:56]


class StoreLayout:
    def __init__(self, root: str) -> None:
        self.root = os.path.abspath(root)

    def create(self) -> None:
        # Closed to other users: trees hold setuid programs, and images may be private.
        os.makedirs(self.root, 0o700, exist_ok=True)
        for name in _FOLDERS.split():
            os.makedirs(f"{self.root}/{name}", 0o700, exist_ok=True)

    def locked(self) -> AbstractContextManager[None]:
        if not os.path.isdir(f"{self.root}/pulled"):
            self.create()
        return lock(self.root)

    def turn(self, key: str) -> AbstractContextManager[None]:
        """Lets one process do a slow job while others that want the same result wait for it."""
        return lock(f"{self.root}/locks/{file_name(key)}", create=True)

    def blob(self, digest: str) -> str:
        return f"{self.root}/blobs/{hex_of(digest)}"

    def image(self, image_id: str) -> str:
        return f"{self.root}/images/{hex_of(image_id)}"

    def image_starting_with(self, digits: str) -> str | None:
        """All the digits of its id."""
        matches = [name for name in listdir(f"{self.root}/images") if name.startswith(digits)]
        if len(matches) > 1:
            raise ImageError(f"several images start with {digits}", "image_ambiguous")
        return matches[0] if matches else None

    def recipe(self, diff_id: str) -> str:
        return f"{self.root}/recipes/{recipe_name(diff_id)}"

    def ready(self, key: str, image_id: str, stubs: bool = False) -> str:
        return f"{self.root}/ready/{key}{MARK * stubs}/{hex_of(image_id)}"

    def write_record(self, path: str, **fields: object) -> None:
        """Needs the store's lock, which also guards the one temporary name."""
        temporary = f"{self.root}/record.new"
        try:
            with open(temporary, "wb") as file:
                file.write(json.dumps({"format": FORMAT, **fields}).encode())
                file.flush()
                os.fsync(file.fileno())
            os.rename(temporary, path)
        except BaseException:
            unlink(temporary)
            raise
        sync_directory(os.path.dirname(path))

    def pointer(self, kind: str, key: str) -> str | None:
        record = read_record(f"{self.root}/{kind}/{file_name(key)}")
        return record["image"] if record else None

    def pointers(self, kind: str) -> dict[str, str]:
        folder = f"{self.root}/{kind}"
        records = (read_record(f"{folder}/{name}") for name in listdir(folder))
        return {record["key"]: record["image"] for record in records if record}

    def point(self, kind: str, key: str, image_id: str) -> None:
        if self.pointer(kind, key) != image_id:
            self.write_record(f"{self.root}/{kind}/{file_name(key)}", key=key, image=image_id)

    def unpoint(self, kind: str, key: str) -> None:
        unlink(f"{self.root}/{kind}/{file_name(key)}")

    def share(self, image_id: str) -> int | None:
        """A descriptor that keeps the image from removal, or None if it is not there."""
        try:
            return _lock_present(self.image(image_id), fcntl.LOCK_SH)
        except FileNotFoundError:
            return None
