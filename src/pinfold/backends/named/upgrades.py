"""A daemon may outlive the release that is installed, whose modules it must then not import.

Callers of the new release start their own daemon. The old one goes on with the sandboxes that it
has: it loads early all that it needs to serve and to stop them, and refuses the rest.
"""

from __future__ import annotations

import sys
import threading
from contextlib import suppress
from importlib import import_module

from pinfold.backends.named import rpc
from pinfold.spec.errors import StateError

_QUIET_SECONDS = 1  # A brief command is over by then, and has not paid for this.
_NEEDED = "local.network local.usage named.detached named.settings"
_OF_THE_GATEWAY = "dns http2 port_forward"
# These run jobs in the keeper, which imports their code for each one.
_ON_FILES: tuple[str, ...]
_ON_FILES = ("changes", "patch", "diff", "snapshot", "capture", "rollback", "review", "call")
_ON_FILES += ("hibernate",)
_started_as: list[str] = []


def watch() -> None:
    _started_as.append(rpc.build())
    timer = threading.Timer(_QUIET_SECONDS, _load)
    timer.daemon = True  # It only imports.
    timer.start()


def _load() -> None:
    for name in _NEEDED.split():
        import_module(f"pinfold.backends.{name}")
    if "pinfold.network.gateway" in sys.modules:
        for name in _OF_THE_GATEWAY.split():
            import_module(f"pinfold.network.{name}")


def is_outdated() -> bool:
    with suppress(OSError):
        return _started_as not in ([], [rpc.build()])
    return True


def check(verb: str) -> None:
    if verb in _ON_FILES and is_outdated():
        message = "Pinfold has been upgraded since the sandbox started; stop it, and try again"
        raise StateError(message, "keeper_outdated")
