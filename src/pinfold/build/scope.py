"""Whom a build is for, and how builds at one time share their work."""

from __future__ import annotations

import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple

from pinfold.backends.local.handle import LocalHandle
from pinfold.backends.local.origin import image_store
from pinfold.concurrency import cancellation
from pinfold.host.state import state_dir
from pinfold.images import reference
from pinfold.images.model import Progress
from pinfold.kernel.atfork import FileLock
from pinfold.rootfs.plan import Extras
from pinfold.spec.errors import suppress_code
from pinfold.spec.images import BuildRequest

_LOOK_AGAIN = 0.02


class BuildScope(NamedTuple):
    """The default is the user themselves.

    Builds of different `scope` share no cached step and no cache mount. `resolve` gives the stored
    image for a name in FROM or --from.
    """

    scope: str = ""
    resolve: Callable[[str, BuildRequest, Progress | None], str] | None = None
    extras: Extras | None = None  # For the sandbox of each RUN, as is the next.
    watch: Callable[[LocalHandle], AbstractContextManager[object]] = nullcontext


def stored(name: str, request: BuildRequest, progress: Progress | None) -> str:
    """The id of the user's image with this name, which is pulled if need be."""
    store = image_store(state_dir())
    if reference.id_prefix(name):
        return store.get(name).id
    wanted = reference.parse(name)
    logins = {reference.canonical_registry(host): pair for host, pair in request.logins.items()}
    with turn(hashlib.sha256(f"pull {wanted.full}".encode()).hexdigest()):
        with suppress_code("image_not_found"):
            if not request.pull:
                return store.get(name).id
        return store.pull(name, progress, login=logins.get(wanted.registry)).id


@contextmanager
def turn(key: str, shared: bool = False) -> Iterator[None]:
    """Wait until no other thread or process has `key`. The wait can be cancelled."""
    os.makedirs(folder := f"{state_dir()}/build/locks", 0o700, exist_ok=True)
    path, how = f"{folder}/{key}", (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB
    with ExitStack() as held:
        while True:
            try:
                fd = held.enter_context(FileLock(path, how, os.O_RDWR | os.O_CREAT))
            except BlockingIOError:
                cancellation.check()
                time.sleep(_LOOK_AGAIN)
                continue
            if os.fstat(fd).st_nlink:  # Otherwise its last holder has removed it.
                break
            held.close()
        if not shared:
            held.callback(os.unlink, path)
        yield
