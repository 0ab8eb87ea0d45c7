"""Removing what killed processes left in the state directory, beside any that still use it.

Whatever is in use is locked or pinned, and so is passed over. Nothing here makes a file or starts
a keeper, so it also works on a full disk. It forks, and is for a process with one thread.
"""

from __future__ import annotations

import _socket
import fcntl
import glob
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from pinfold.host import wire
from pinfold.host.ids import Ids
from pinfold.host.state import state_dir
from pinfold.images.layout import listdir
from pinfold.images.store import ImageStore
from pinfold.keeper import cleanup
from pinfold.kernel.atfork import FileLock
from pinfold.rootfs import layers
from pinfold.spec.errors import PinfoldError, printable
from pinfold.trees.remove import remove_tree

T = TypeVar("T")


@dataclass
class Cleared:
    """`notices` are those that closing the sandboxes would have given."""

    folders: int = 0
    layers: int = 0
    holds: int = 0
    image_bytes: int = 0
    notices: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def _apart(work: Callable[[], T]) -> T:
    """Do `work` in a child, since it may enter a namespace."""
    ours, theirs = _socket.socketpair()
    if (pid := os.fork()) == 0:
        try:
            wire.send(theirs, ("ok", work()))
        except BaseException as error:
            wire.send_failure(theirs, error)
        finally:
            os._exit(0)
    theirs.close()
    try:
        value: T = wire.result(ours)[0]
        return value
    finally:
        ours.close()
        os.waitpid(pid, 0)


class _Sweeper:
    """It is also the image store's `Owner`."""

    def __init__(self, state: str) -> None:
        self._state = state
        self._ids = Ids()
        self.key, self.ids = self._ids.key, self._ids.count
        self.cleared = Cleared()

    def __call__(self, function: Callable[..., T], /, *args: object) -> T:
        def work() -> T:
            cleanup.become_owner(self._ids)
            return function(*args)

        return _apart(work)

    @contextmanager
    def trying(self) -> Iterator[None]:
        """One thing that cannot be removed must not keep the rest."""
        try:
            yield
        except (PinfoldError, OSError) as error:
            self.cleared.problems.append(printable(str(error)))

    def sandboxes(self) -> None:
        run = f"{self._state}/run"
        for keeper in cleanup.claim_abandoned(run) if os.path.isdir(run) else ():
            for name in listdir(keeper):
                with self.trying():
                    self._sandbox(f"{keeper}/{name}")
            with self.trying(), suppress(FileNotFoundError):
                os.rmdir(keeper)

    def _sandbox(self, scratch: str) -> None:
        self.cleared.notices += _apart(lambda: cleanup.remove(scratch, self._ids))
        self.cleared.folders += not os.path.lexists(scratch)

    def snapshots(self) -> None:
        """A snapshot arrives with its record, which is the first part of it to be deleted."""
        for name in listdir(f"{self._state}/snapshots"):
            folder = f"{self._state}/snapshots/{name}"
            if re.fullmatch("[0-9a-f]{16}", name) and set(listdir(folder)) <= {"pins"}:
                remove_tree(folder)
                self.cleared.folders += 1

    def named(self) -> None:
        """A named sandbox also arrives with its record. A rollback may have left its old files."""
        top = f"{self._state}/sandboxes"
        for name in listdir(top):
            if re.fullmatch("[0-9a-f]{1,64}", name):
                with (
                    self.trying(),
                    suppress(BlockingIOError, FileNotFoundError),
                    ExitStack() as held,
                ):
                    with FileLock(top, fcntl.LOCK_EX):  # A new one is locked within this.
                        held.enter_context(FileLock(f"{top}/{name}", fcntl.LOCK_EX | fcntl.LOCK_NB))
                    self._named(f"{top}/{name}")
        if os.path.isdir(names := f"{top}/names"):
            with FileLock(names, fcntl.LOCK_EX):
                for name in listdir(names):
                    if not os.path.exists(f"{names}/{name}/sandbox.json"):
                        os.unlink(f"{names}/{name}")

    def _named(self, folder: str) -> None:
        unused = [folder]
        if os.path.lexists(record := f"{folder}/sandbox.json"):
            try:
                with open(record, "rb") as file:
                    stored = json.load(file)
                used = stored["format"] == 1 and stored["files"]
            except (ValueError, LookupError, TypeError):
                return
            others = [name for name in listdir(folder) if name.startswith("files-")]
            unused = [f"{folder}/{name}" for name in others if used in others and name != used]
        for path in unused:
            self(remove_tree, path)
            self.cleared.folders += 1

    def layers(self) -> None:
        if before := listdir(f"{self._state}/layers"):
            self(layers.collect, self._state, before)
            self.cleared.layers = len(set(before) - set(listdir(f"{self._state}/layers")))

    def images(self) -> None:
        if not listdir(f"{self._state}/images"):
            return
        store = ImageStore(f"{self._state}/images", self)
        # In the order of a snapshot's making: its hold, its draft, and then its place.
        holds = [name for name in store.holds() if name.startswith("snapshot:")]
        wanted = {*self._drafted(), *listdir(f"{self._state}/snapshots")}
        for name in holds:
            if name.removeprefix("snapshot:") not in wanted:
                store.release(name)
                self.cleared.holds += 1
        for name in [name for name in store.holds() if name.startswith("sandbox:")]:
            if not os.path.exists(f"{self._state}/sandboxes/{name.removeprefix('sandbox:')}"):
                store.release(name)
                self.cleared.holds += 1
        self.cleared.image_bytes += remove_exports(store, self._state)
        self.cleared.image_bytes += store.tidy()

    def _drafted(self) -> Iterator[str]:
        for path in glob.glob(f"{glob.escape(self._state)}/run/*/*/snapshot.json"):
            with suppress(FileNotFoundError), open(path, "rb") as file:
                yield json.load(file)["id"]

    def runtimes(self) -> None:
        """A copy of Python that is half made or half removed. Staging locks their folder."""
        parent = f"{self._state}/runtime"
        if names := [name for name in listdir(parent) if name.startswith(("new-", "old-"))]:
            with suppress(BlockingIOError), FileLock(parent, fcntl.LOCK_EX | fcntl.LOCK_NB):
                for name in names:
                    remove_tree(f"{parent}/{name}")
                    self.cleared.folders += 1


def remove_exports(store: ImageStore, state: str) -> int:
    """The images that snapshots' exports made and could not remove. Gives the bytes freed."""
    freed = 0
    for name in [name for image in store.list() for name in image.names]:
        kind, _, folder = name.partition(":")
        if kind == "snapshot-export" and not any(
            os.path.exists(f"{state}/run/{keeper}/{folder}") for keeper in listdir(f"{state}/run")
        ):
            with suppress(PinfoldError):  # Its export has just ended, and removed it.
                freed += store.remove(name, force=True).freed
    return freed


def clear() -> Cleared:
    sweeper = _Sweeper(state_dir())
    # Each releases things that the next may then remove.
    first = sweeper.sandboxes, sweeper.named, sweeper.snapshots
    for step in (*first, sweeper.layers, sweeper.images, sweeper.runtimes):
        with sweeper.trying():
            step()
    return sweeper.cleared
