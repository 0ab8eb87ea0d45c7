"""A stopped sandbox's saved processes: a checkpoint in its record's `base`, until they go on.

A checkpoint fits the files only as they were then. So it leaves the record, durably, before its
processes can change any.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from pinfold.backends.local.origin import MEMORY, without_memory
from pinfold.backends.named import store
from pinfold.keeper import scratch
from pinfold.kernel.paths import sync_directory
from pinfold.rootfs import layers
from pinfold.spec.errors import HostError, InvalidError, StateError

if TYPE_CHECKING:
    from pinfold.backends.local.handle import LocalHandle
    from pinfold.backends.named.loaded import Loaded


def _files(loaded: Loaded) -> str:
    return f"{loaded.folder}/{loaded.stored['files']}"


def require_possible(loaded: Loaded) -> None:
    if loaded.stored["auto_remove"] or loaded.stored["extensions"]:
        what = "is removed when it stops, or has Docker's socket, or is a container"
        raise InvalidError(f"a sandbox that {what} cannot hibernate", "live_unsupported")


def save(loaded: Loaded, handle: LocalHandle) -> None:
    """On success its processes have ended. On an error they run on."""
    instance, live = handle.instance, handle.live(True)
    assert live
    with scratch.temporary() as drafts, instance.still():
        keep(loaded, [live.publish(drafts, live.write(drafts))])
        instance.stop(f"sandbox {loaded.name} was hibernated", "sandbox_stopped")


def keep(loaded: Loaded, memory: list[str]) -> None:
    base = loaded.stored["base"]
    with store.storing():
        layers.pin(loaded.state, _files(loaded), memory)
        layers.make_durable(loaded.state, memory)  # That takes the sandbox's own files along.
        sync_directory(f"{_files(loaded)}/pins")
    loaded.save(base={**base, "trees": {**base["trees"], MEMORY: memory}})


def drop(loaded: Loaded) -> None:
    with waking(loaded):
        pass


@contextmanager
def waking(loaded: Loaded) -> Iterator[None]:
    """If the block fails, the sandbox is still hibernated."""
    loaded.save(base=without_memory(base := loaded.stored["base"]))
    try:
        yield
    except BaseException as error:
        loaded.save(base=base)
        if isinstance(error, StateError) and error.code == "checkpoint_unusable":
            way = f"`pinfold stop {loaded.name}` drops them, and keeps the files"
            raise StateError(f"{str(error).rpartition('. ')[0]}. {way}.", error.code) from None
        raise
    with suppress(OSError, HostError), scratch.temporary() as trash:
        os.mkdir(f"{trash}/pins")
        for layer in base["trees"][MEMORY]:
            os.rename(f"{_files(loaded)}/pins/{layer}", f"{trash}/pins/{layer}")
