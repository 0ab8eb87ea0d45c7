"""The layers of snapshots. Each is stored once, and lasts while a snapshot or a sandbox pins it.

A layer is `layers/ID/fs`, beside the file `layers/ID/pin`. Whoever needs it holds a hard link to
that file in a `pins` folder of its own. So the link count is the number of users, and removing a
snapshot's or a dead sandbox's folder releases its layers with nothing else to keep in step.
"""

from __future__ import annotations

import fcntl
import os

from pinfold.kernel.atfork import FileLock
from pinfold.kernel.paths import syncfs
from pinfold.trees.failures import failure
from pinfold.trees.remove import remove_tree


def _locked(state: str, how: int) -> FileLock:
    os.makedirs(f"{state}/layers", 0o700, exist_ok=True)
    return FileLock(f"{state}/layers", how)


class _Storing:
    """Gives a failure its public form. A missing layer is left for the caller to explain."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            raise failure(error, "store", "a snapshot's layer") from None


def path(state: str, layer: str) -> str:
    return f"{state}/layers/{layer}/fs"


def new(holder: str) -> str:
    """An id for a layer that is to be written at `draft(holder, id)`, and then published."""
    layer = os.urandom(8).hex()
    with _Storing():
        os.mkdir(f"{holder}/{layer}")
    return layer


def draft(holder: str, layer: str) -> str:
    return f"{holder}/{layer}/fs"


def publish(state: str, holder: str, layer: str) -> None:
    with _Storing(), _locked(state, fcntl.LOCK_SH):
        os.makedirs(f"{holder}/pins", exist_ok=True)
        os.mknod(f"{holder}/{layer}/pin")
        os.link(f"{holder}/{layer}/pin", f"{holder}/pins/{layer}")
        os.rename(f"{holder}/{layer}", f"{state}/layers/{layer}")


def pin(state: str, holder: str, layers: list[str]) -> None:
    """Raises FileNotFoundError for a layer that has already been collected."""
    with _Storing(), _locked(state, fcntl.LOCK_SH):
        os.makedirs(f"{holder}/pins", exist_ok=True)
        for layer in layers:
            try:
                os.link(f"{state}/layers/{layer}/pin", f"{holder}/pins/{layer}")
            except FileExistsError:
                pass


def pinned(holder: str) -> list[str]:
    try:
        return os.listdir(f"{holder}/pins")
    except (FileNotFoundError, NotADirectoryError):
        return []


def collect(state: str, layers: list[str]) -> None:
    """Remove those of `layers` that nobody pins. Run it as the owner of stored trees."""
    unused = []
    with _locked(state, fcntl.LOCK_EX) as store:
        for layer in layers:
            try:
                if os.stat(f"{layer}/pin", dir_fd=store).st_nlink > 1:
                    continue
                os.unlink(f"{layer}/pin", dir_fd=store)  # From here on, nobody can pin it.
            except FileNotFoundError:
                pass
            unused.append(layer)
    for layer in unused:
        remove_tree(f"{state}/layers/{layer}")


def make_durable(state: str, layers: list[str]) -> None:
    """Put on disk those of `layers` that were made for a fork, which need not outlive a crash."""
    pending = [layer for layer in layers if not os.path.exists(f"{state}/layers/{layer}/synced")]
    with _locked(state, fcntl.LOCK_UN) as store:
        if pending:
            syncfs(store)
        for layer in pending:
            os.close(os.open(f"{layer}/synced", os.O_CREAT, 0o600, dir_fd=store))
