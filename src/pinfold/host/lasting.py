"""A server's keeper, which outlives the server, and may outlive the release that is installed.

It runs from its own copy of the package, so an upgrade cannot change what it imports. It gets
plans and jobs only from a server of the same build. Any other server *retires* it and starts
another. A retired keeper holds the sandboxes that it has, and ends with the last of them. So only
the few messages that `wire.VERSION` covers pass between releases.
"""

from __future__ import annotations

import _socket
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from pinfold import __version__, protocol
from pinfold.host import staged_python, wire
from pinfold.host.keeper_client import KeeperClient, new_folder, spawn
from pinfold.kernel.paths import Fd
from pinfold.spec.errors import HostError

_CURRENT = "keeper.sock"


@contextmanager
def _address(state: str, name: str) -> Iterator[str]:
    with Fd(os.open(state, os.O_PATH)) as folder:
        yield f"/proc/self/fd/{folder}/{name}"  # A socket's path has only 107 bytes.


def _greet(state: str, name: str) -> KeeperClient | None:
    sock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    sock.setblocking(True)
    try:
        with _address(state, name) as address:
            sock.connect(address)
        (label, folder, pid), _ = wire.receive(sock)
    except (OSError, EOFError):
        sock.close()
        return None
    return KeeperClient(sock, folder, pid, label)


def retired(state: str) -> Iterator[KeeperClient]:
    """Each retired keeper that still runs. It is connected until the next is asked for."""
    for path in Path(state).glob("keepers/*/socket"):
        if found := _greet(state, str(path.relative_to(state))):
            with closing(found):
                yield found


def every(state: str) -> Iterator[KeeperClient]:
    """As `retired`, and the current one too. Connecting drops its server, so none may run."""
    yield from retired(state)
    if found := _greet(state, _CURRENT):
        with closing(found):
            yield found


def forget_ended(state: str) -> None:
    """Remove the socket of the current keeper, which has ended, and the copies that none uses."""
    Path(state, _CURRENT).unlink(missing_ok=True)
    for copy in Path(state).glob("keepers/*"):
        if not os.path.exists(f"{state}/run/{copy.name}"):
            shutil.rmtree(copy, ignore_errors=True)


def find_or_start(state: str) -> KeeperClient:
    """The keeper of the build that is installed. A refusal changes nothing."""
    spoken = f"protocol {wire.VERSION}.{protocol.VERSION}"
    build = staged_python.stamp(map(str, sorted(Path(staged_python.SOURCE).rglob("*.py"))))
    label = f"{__version__} ({spoken}, build {build})"
    with ExitStack() as stack:
        if current := _greet(state, _CURRENT):
            stack.callback(current.close)
        for found in [*retired(state), *filter(None, [current])]:
            if f"({spoken}," not in found.label:
                raise HostError(
                    f"the sandboxes here were started by Pinfold {found.label}, and this is "
                    f"{label}, which cannot take them over. Serve them with that version until "
                    "they have ended, or end them with `pinfold serve --stop`.",
                    "keeper_outdated",
                )
        if current and current.label == label:
            stack.pop_all()
            return current
        return _start(state, label, current)


def _start(state: str, label: str, current: KeeperClient | None) -> KeeperClient:
    folder = new_folder(state)
    copy = f"{state}/keepers/{os.path.basename(folder)}"
    with closing(_socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)) as listener:
        try:
            if current:
                aside = f"{state}/keepers/{os.path.basename(current.folder)}/socket"
                os.renames(f"{state}/{_CURRENT}", aside)
            forget_ended(state)
            os.makedirs(copy, 0o700)
            shutil.copytree(staged_python.SOURCE, f"{copy}/pinfold")
            with _address(state, _CURRENT) as address:
                listener.bind(address)
        except OSError as error:
            why = error.strerror or "copying the package failed"
            raise HostError(f"cannot write in {state}: {why}", "state_unusable") from None
        listener.listen(4)
        spawn(folder, listener, copy, label)
    if started := _greet(state, _CURRENT):
        return started
    raise HostError("the keeper ended as it started", "launch_failed")
