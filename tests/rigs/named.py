"""Clearing named sandboxes away, and finding the processes that hold them."""

import os
import select
import signal
from contextlib import suppress
from pathlib import Path

from pinfold import StateError
from pinfold.backends.named import locations
from pinfold.backends.named.backend import NamedBackend
from pinfold.host.state import state_dir
from pinfold.kernel.process import pidfd_open, pidfd_send_signal


def holder_of(path):
    """The daemon that serves this socket, which is its own or a sandbox's."""
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            words = (entry / "cmdline").read_bytes().split(b"\0")
            if b"-c" in words and os.path.samefile(words[words.index(b"-c") + 2], path):
                return int(entry.name)
        except (OSError, IndexError):
            continue
    return None


def end(pid, number=signal.SIGTERM):
    with open(pidfd_open(pid), "rb") as process:
        pidfd_send_signal(process.fileno(), number)
        assert select.select([process], [], [], 60)[0]


def end_daemons(state):
    for address in Path(state).glob("daemons/*"):
        if pid := holder_of(address):
            end(pid)


def remove_all(daemons=True):
    """No named sandbox of this state directory is left, and no daemon."""
    backend = NamedBackend()
    for folder in locations.stored(backend.state):
        with suppress(StateError):  # It has gone with its owner, or by itself.
            backend.open(locations.id_of(folder)).remove(force=True)
    assert locations.stored(backend.state) == []
    if daemons:
        end_daemons(state_dir())
