"""Folders that the keeper removes, with the layers that they pin, if this process is killed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from pinfold.host.keeper_client import discard_soon, enter, keeper
from pinfold.spec.errors import HostError, PinfoldError


def new() -> str:
    path = f"{keeper().folder}/{os.urandom(8).hex()}"
    try:
        os.mkdir(path, 0o700)
    except OSError as error:
        raise HostError(f"cannot make {path}: {error.strerror}", "state_unusable") from None
    return path


def discard(path: str) -> None:
    try:
        os.rmdir(path)
    except FileNotFoundError:
        pass
    except OSError:
        from pinfold.keeper import cleanup  # The keeper has it loaded, so its job imports nothing.

        try:
            enter(cleanup.discard, path)
        except (PinfoldError, OSError):
            discard_soon(path)


@contextmanager
def temporary() -> Iterator[str]:
    path = new()
    try:
        yield path
    finally:
        discard(path)
