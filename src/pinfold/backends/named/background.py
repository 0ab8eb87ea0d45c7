"""The daemon's threads that no request waits for. The daemon does, before it exits."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING

from pinfold.spec.errors import PinfoldError

if TYPE_CHECKING:
    from pinfold.backends.named.loaded import Loaded

ending = threading.Event()  # Work that sleeps waits on this.
_threads: set[threading.Thread] = set()


def start(
    work: Callable[[], object], using: Callable[[str], AbstractContextManager[Loaded]], id: str
) -> None:
    """The daemon has no log, so a fault goes into the status of the sandbox with this id."""

    def run() -> None:
        try:
            with suppress(PinfoldError, OSError):  # It has gone, or its status says why.
                work()
        except Exception as error:
            with suppress(PinfoldError, OSError), using(id) as sandbox:
                sandbox.note(error=f"this is a fault in Pinfold: {error!r}")
        finally:
            _threads.discard(thread)

    _threads.add(thread := threading.Thread(target=run, daemon=True))
    try:
        thread.start()
    except RuntimeError:
        _threads.discard(thread)
        raise


def finish(seconds: float) -> None:
    ending.set()
    deadline = time.monotonic() + seconds
    while _threads and time.monotonic() < deadline:  # One may start another.
        time.sleep(0.005)
