"""Snapshots that are kept in the state directory until someone deletes them."""

from __future__ import annotations

import errno
import json
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from pinfold.host.state import state_dir, write_whole
from pinfold.spec.checks import (
    FILES_ONLY,
    StrPath,
    check_path,
    check_snapshot_ref,
    check_text,
    shown,
)
from pinfold.spec.errors import (
    ExplainingExhaustion,
    FileError,
    HostError,
    ImageError,
    InvalidError,
    PinfoldWarning,
    both,
    printable,
    raise_if_exhausted,
)
from pinfold.spec.sandbox import require_linux

if sys.platform == "linux":  # Elsewhere, `pinfold.Snapshot` can still be imported.
    from pinfold.backends.local import origin
    from pinfold.backends.local.keeper_jobs import nest
    from pinfold.host.keeper_client import owner
    from pinfold.keeper import scratch
    from pinfold.kernel.paths import sync_directory

if TYPE_CHECKING:
    from pinfold.backends.local.checkpoints import Live
    from pinfold.backends.local.history import History
    from pinfold.backends.local.origin import Record, Stored

FORMAT = 1
_ID = r"[0-9a-f]{16}"
_FIRST_NAMES = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}"  # All that the first release allowed.


@contextmanager
def _explained() -> Iterator[None]:
    with ExplainingExhaustion():
        yield


class Snapshot:
    """A local sandbox's files at one moment, stored until it is deleted.

    Args:
        ref: A stored snapshot's id or name. A name that was used again means the newest.

    Raises:
        ImageError: There is no such snapshot, or it cannot be read.
        InvalidError: The reference is empty, or is not a string.
        HostError: This machine does not run Linux.

    Attributes:
        id: Its unique id.
        name: The name that it was given, if any.
        created: When it was taken, in seconds since the epoch.
        image: The id of the image beneath it, or None for the host's root.
        live: Whether it also holds processes, with their memory.
    """

    @_explained()
    def __init__(self, ref: str) -> None:
        require_linux("a snapshot on this machine")
        self._state, ref = state_dir(), check_snapshot_ref(ref)
        found = _load(self._state, ref) if re.fullmatch(_ID, ref) else None
        found = found or next((r for r in _records(self._state) if r["name"] == ref), None)
        if found is None:
            message = f"there is no snapshot {shown(ref)}; `pinfold snapshot ls` lists them"
            former = ImageError if re.fullmatch(_FIRST_NAMES, ref) else InvalidError
            raise both(ImageError, former, message, "snapshot_not_found")
        self._record = found
        self.id: str = found["id"]
        self.name: str | None = found["name"]
        self.created: float = found["created"]
        self.image: str | None = found["image"]
        self.live: bool = origin.is_live(found)

    def __repr__(self) -> str:
        return f"Snapshot({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    @classmethod
    @_explained()
    def all(cls) -> list[Snapshot]:
        """List the stored snapshots. One that cannot be read is left out, with a warning.

        Returns:
            The snapshots, newest first.

        Raises:
            HostError: This machine does not run Linux, or its state directory is unusable.
        """
        require_linux("a snapshot on this machine")
        found = []
        for record in _records(state_dir()):
            with suppress(ImageError):  # Deleted meanwhile.
                found.append(cls(record["id"]))
        return found

    @_explained()
    def delete(self) -> None:
        """Delete it. Sandboxes and snapshots that were made from it are not affected.

        Calling it again is fine.

        Raises:
            ImageError: The image store could not release its image.
        """
        folder = f"{self._state}/snapshots/{self.id}"
        with suppress(FileNotFoundError):
            os.unlink(f"{folder}/snapshot.json")  # This deletes it, and needs no room on the disk.
        # Without room even for the trash, `pinfold gc` takes the rest.
        with suppress(OSError, HostError), scratch.temporary() as trash:
            os.rename(folder, trash)
        if self.image:  # Last, so that no snapshot is ever left without its image.
            origin.image_store(self._state).release(f"snapshot:{self.id}")

    @_explained()
    def to_image(self, name: str) -> str:
        """Store it as an OCI image, with its workspace where it was inside the sandbox.

        Args:
            name: The image's name, such as `app:ready`.

        Returns:
            The image's id.

        Raises:
            InvalidError: The name is no image's name.
            ImageError: Its files are gone, or the image cannot be stored.
        """
        record, store = self._record, origin.image_store(self._state)
        check_text("name", name)
        with scratch.temporary() as work, ExitStack() as leased:
            origin.pin(record, self._state, work)
            stack = origin.stack(record, self._state, "root")
            if workspace := origin.stack(record, self._state, "workspace"):
                lease = leased.enter_context(store.acquire(self.image)) if self.image else None
                below = [*(lease.layers if lease else ()), *stack]
                owner(nest, workspace, f"{work}/workspace", record["workspace"], below)
                stack.append(f"{work}/workspace")
            config = {"User": record["user"]} if record["user"] else {}
            return store.commit(self.image, stack, config, name, "pinfold snapshot").id

    @_explained()
    def export(self, target: StrPath | BinaryIO, name: str | None = None) -> None:
        """Write it as a tar of an OCI layout, which `docker load` also reads.

        No stored image is affected.

        Args:
            target: The path to write, or a file that is open for writing bytes.
            name: The image's name in the archive. The default is `snapshot:ID`.

        Raises:
            InvalidError: The name is wrong, or the target cannot be written.
            ImageError: Its files are gone, or its image cannot be read.
        """
        from pinfold.backends.local.leftovers import remove_exports
        from pinfold.images.reference import parse_tag

        path = check_path("target", target) if isinstance(target, str | os.PathLike) else target
        name = f"snapshot:{self.id}" if name is None else check_text("name", name)
        parse_tag(name)
        store = origin.image_store(self._state)
        remove_exports(store, self._state)
        with scratch.temporary() as work:  # Once this is gone, `pinfold gc` may take the name.
            self.to_image(own := f"snapshot-export:{os.path.basename(work)}")
            try:
                store.export(own, path, name=name)
            finally:
                store.remove(own, force=True)


class Unstored(NamedTuple):
    """Stands for a snapshot where Pinfold itself has a record to start from."""

    record: Record
    holder: str | None = None  # A scratch folder that pins its layers, which the keeper removes.

    def delete(self) -> None:
        if self.holder:
            scratch.discard(self.holder)


def record_of(snapshot: object) -> Record:
    if isinstance(snapshot, Unstored):
        return snapshot.record
    found, files_only = look_up(snapshot)
    return origin.without_memory(found._record) if files_only else found._record


def look_up(snapshot: object) -> tuple[Snapshot, bool]:
    """The snapshot, and whether only its files are meant."""
    if isinstance(snapshot, Snapshot):
        return snapshot, False
    try:
        return Snapshot(snapshot), False  # type: ignore[arg-type]
    except ImageError:
        if not (isinstance(snapshot, str) and snapshot[1:].endswith(FILES_ONLY)):
            raise
    return Snapshot(snapshot.removesuffix(FILES_ONLY)), True


def take(history: History, state: str, name: str | None, live: Live | None) -> Snapshot:
    with scratch.temporary() as draft:
        with _storing():
            record = history.capture(draft, True, live)
        return _publish_new(record, name, state, draft)


def copy_of(snapshot: str, name: str) -> Snapshot:
    with scratch.temporary() as draft:
        origin.pin(record := record_of(snapshot), state := state_dir(), draft)
        return _publish_new(record, name, state, draft)


def _publish_new(record: Record, name: str | None, state: str, draft: str) -> Snapshot:
    id, now = os.urandom(8).hex(), time.time()
    publish({**record, "format": FORMAT, "id": id, "name": name, "created": now}, state, draft)
    with _undoing(f"{state}/snapshots/{id}", draft):
        return Snapshot(id)


def publish(record: Stored, state: str, draft: str) -> None:
    """Make a snapshot of the folder `draft`, which pins its layers. The caller leases its image."""
    id = record["id"]
    with _storing():
        write_whole(f"{draft}/snapshot.json", json.dumps(record, indent=1).encode())
        if record["image"]:  # First, so that no snapshot is ever without its image.
            origin.image_store(state).hold(f"snapshot:{id}", record["image"])
        os.makedirs(f"{state}/snapshots", 0o700, exist_ok=True)
        os.rename(draft, f"{state}/snapshots/{id}")
        with _undoing(f"{state}/snapshots/{id}", draft):
            for folder in (f"{id}/pins", id, ""):
                sync_directory(f"{state}/snapshots/{folder}")


@contextmanager
def _undoing(published: str, draft: str) -> Iterator[None]:
    """A call that fails leaves no snapshot. `pinfold gc` releases its image."""
    try:
        yield
    except Exception:
        os.rename(published, draft)
        raise


@contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        code = "disk_full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "io_error"
        raise FileError(f"cannot store the snapshot: {error.strerror}", code) from None


def _load(state: str, id: str) -> Stored | None:
    path = f"{state}/snapshots/{id}/snapshot.json"
    try:
        with open(path, "rb") as file:
            record: Stored = json.load(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        raise_if_exhausted(error)
        raise ImageError(f"cannot read {printable(path)}: {error}", "snapshot_corrupt") from None
    if (found := record.get("format") if isinstance(record, dict) else None) != FORMAT:
        message = f"snapshot {id} has format {shown(found)}, and this Pinfold reads {FORMAT}"
        if isinstance(found, int) and found > FORMAT:
            raise ImageError(f"{message}; upgrade Pinfold", "store_too_new")
        raise ImageError(message, "snapshot_corrupt")
    return record


def _records(state: str) -> list[Stored]:
    ids = os.listdir(f"{state}/snapshots") if os.path.isdir(f"{state}/snapshots") else []
    records: list[Stored] = []
    for id in ids:
        try:
            records += filter(None, [_load(state, id)])
        except ImageError as error:  # One that cannot be read must not hide the others.
            warnings.warn(f"a snapshot is left out: {error}", PinfoldWarning, stacklevel=2)
    return sorted(records, key=lambda record: record["created"], reverse=True)
