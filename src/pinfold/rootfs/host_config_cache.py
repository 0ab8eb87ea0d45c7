"""Finds the copy that `host_config` describes, and has it made again when it is out of date."""

from __future__ import annotations

import fcntl
import marshal
import os
import time
from _blake2 import blake2s

from pinfold.rootfs.host_config import HostConfig, epoch, status
from pinfold.spec.errors import raise_if_exhausted

_INSTALLATION = blake2s(os.fsencode(__file__), digest_size=4).hexdigest()
_TRUSTED_FOR = 1.0  # Seconds. Looking at every source would be a twentieth of each create.
_current: dict[str, tuple[HostConfig, float]] = {}
_held: set[str] = set()


def current(state: str) -> HostConfig:
    """The copy for this machine as it is now, or was within the last second."""
    found, checked = _current.get(state, (None, 0.0))
    now = time.monotonic()
    if found and now - checked < _TRUSTED_FOR and _hold(found):
        return found
    index = f"{state}/runtime/etc-{_INSTALLATION}"
    found = _read(index)
    if not found or found.stamp != [epoch(), *map(status, found.sources)] or not _hold(found):
        from pinfold.rootfs.host_config_copy import refresh

        _hold(found := refresh(index))
    _current[state] = found, now
    return found


def _read(index: str) -> HostConfig | None:
    try:
        with open(index, "rb") as file:
            return HostConfig(*marshal.loads(file.read()))
    except (OSError, EOFError, ValueError, TypeError) as error:
        raise_if_exhausted(error)
        return None


def _hold(config: HostConfig) -> bool:
    """Keep the copy from being pruned, as a staged Python is kept. False if it has gone."""
    try:
        if config.folder not in _held:
            fcntl.flock(os.open(config.folder, os.O_RDONLY), fcntl.LOCK_SH)
            _held.add(config.folder)
        os.utime(config.folder)
    except FileNotFoundError:
        _held.discard(config.folder)
        return False
    return True
