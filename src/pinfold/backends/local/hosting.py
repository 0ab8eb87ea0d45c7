"""Sandboxes under a server: they run strangers' code, and outlive the process that started them."""

from __future__ import annotations

import fcntl
import os
import select
import signal
from collections.abc import Sequence
from typing import Any

from pinfold.backends.local.backend import LocalBackend
from pinfold.backends.local.handle import LocalHandle
from pinfold.backends.local.instance import warn
from pinfold.host import keeper_client, lasting
from pinfold.host.state import state_dir
from pinfold.kernel import process
from pinfold.kernel.paths import Fd
from pinfold.rootfs.plan import Extras
from pinfold.spec import stored
from pinfold.spec.errors import StateError, printable
from pinfold.spec.sandbox import make_spec


def _lock(state: str) -> int:
    fd = os.open(f"{state}/keeper.lock", os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        raise StateError(
            f"a server is already using {state}. Stop it, or set another PINFOLD_HOME.",
            "server_running",
        ) from None
    return fd


def begin() -> None:
    """Make this process the state directory's one server, for as long as it lives."""
    state = state_dir()
    _lock(state)
    keeper_client.use(state, lasting.find_or_start)


def stop() -> bool:
    """End the lasting keepers and their sandboxes, once no server runs. False if there is none."""
    state = state_dir()
    with Fd(_lock(state)):
        found = None
        for found in lasting.every(state):
            # Any version of it ends this way. While we are connected, the id is still its own.
            with open(process.pidfd_open(found.pid), "rb") as keeper:
                process.pidfd_send_signal(keeper.fileno(), signal.SIGTERM)
                select.select([keeper], [], [])
        lasting.forget_ended(state)
        return found is not None


def create(
    *,
    binds: Sequence[tuple[str, str, bool]] = (),
    intercept: bool = False,
    own_home: str | None = None,
    **settings: Any,
) -> LocalHandle:
    """`binds` are volumes: a real host path, its place inside, and whether it is writable."""
    extras = Extras(binds=tuple(binds), hosted=True, home=own_home)
    spec, snapshot = make_spec(**settings), settings.get("snapshot")
    return LocalBackend().create(spec, snapshot, extras=extras, intercept=intercept)


def settings_now(handle: LocalHandle) -> dict[str, Any]:
    """JSON data for `revive`, with the values of its secrets."""
    spec = handle.spec_now()._replace(image=None)
    revision = handle.gateway.vault_revision if handle.gateway else 0
    return stored.settings_of(spec) | {"vault_revision": revision}


def revive(
    settings: dict[str, Any],
    snapshot: str,
    binds: Sequence[tuple[str, str, bool]],
    intercept: bool,
    own_home: str | None,
) -> LocalHandle:
    spec = stored.spec_from(**{k: v for k, v in settings.items() if k != "vault_revision"})
    return LocalHandle(spec, snapshot, Extras(binds=binds, hosted=True, home=own_home), intercept)


def recover() -> dict[str, LocalHandle]:
    """What earlier servers kept. Close those whose state is `stopped`."""
    backend, found = LocalBackend(), {}
    for id, _ in backend.list():
        try:
            found[id] = backend.open(id)
        except Exception as error:  # Whatever is wrong with one must not cost the others.
            warn([f"the sandbox {printable(id)} cannot be taken over: {error}"])
    return found
