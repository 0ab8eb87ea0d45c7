"""Removing a named sandbox. If nobody serves it, that needs no daemon and no room on the disk."""

from __future__ import annotations

import fcntl
import time
from collections.abc import Callable

from pinfold.backends.named import locations, store
from pinfold.kernel.atfork import FileLock
from pinfold.spec.errors import StateError, suppress_code

_PATIENCE = 60


def remove(state: str, folder: str, ask_its_holder: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with suppress_code("sandbox_stopped", "sandbox_lost", "sandbox_not_found"):
            ask_its_holder()
        if locations.is_plain(folder) or not locations.exists(folder):
            return None
        try:
            with FileLock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                from pinfold.backends.named.launching import await_clean_up

                await_clean_up(store.read_status(folder).get("scratch"))
                return store.remove(state, folder)
        except FileNotFoundError:
            return None
        except BlockingIOError:
            time.sleep(0.005)
    raise StateError("another process has the sandbox, and does not answer", "sandbox_busy")
