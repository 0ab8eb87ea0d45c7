"""What there is on this machine: named sandboxes, and plain runs while they last."""

from __future__ import annotations

import marshal
from contextlib import suppress

from pinfold.backends.named import locations, store
from pinfold.backends.named.store import Info
from pinfold.spec.errors import StateError
from pinfold.spec.states import State


def describe(folder: str) -> Info:
    if not locations.is_plain(folder):
        return store.describe(folder)
    try:
        with open(f"{folder}/about.1", "rb") as file:
            stored, status = marshal.load(file)
    except (FileNotFoundError, EOFError):
        raise locations.not_found(locations.id_of(folder)) from None
    return Info(stored["id"], None, State.RUNNING, store.defaults() | stored, status)


def every(state: str) -> list[Info]:
    """Oldest first."""
    found = store.every(state)
    for folder in locations.plain(state):
        with suppress(StateError):  # It has just ended.
            found.append(describe(folder))
    return sorted(found, key=lambda info: info.stored["created"])
