"""Finding a sandbox's directory and its socket. Re-entering starts here, so it imports little."""

from __future__ import annotations

import _socket
import os

from pinfold.kernel.paths import Fd
from pinfold.spec.checks import is_name, shown
from pinfold.spec.errors import StateError, raise_if_exhausted

PLAIN = "plain-"  # A plain `pinfold run` has a directory of this name and its id, in its keeper's.


def folder(state: str, id: str) -> str:
    return f"{state}/sandboxes/{id}"


def names(state: str) -> str:
    return f"{state}/sandboxes/names"


def id_of(folder: str) -> str:
    return os.path.basename(folder).removeprefix(PLAIN)


def is_plain(folder: str) -> bool:
    return os.path.basename(folder).startswith(PLAIN)


def is_id(text: str) -> bool:
    return 0 < len(text) <= 64 and not text.strip("0123456789abcdef")


def listdir(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return []


def exists(folder: str) -> bool:
    return os.path.exists(f"{folder}/sandbox.json")


def stored(state: str) -> list[str]:
    found = (folder(state, id) for id in listdir(f"{state}/sandboxes") if is_id(id))
    return [*filter(exists, found)]


def plain(state: str) -> list[str]:
    keepers = [f"{state}/run/{name}" for name in listdir(f"{state}/run")]
    found = (f"{keeper}/{name}" for keeper in keepers for name in listdir(keeper))
    return [each for each in found if is_plain(each) and is_served(each)]


def named(state: str, name: str) -> str | None:
    if not is_name(name):
        return None
    try:
        found = folder(state, os.path.basename(os.readlink(f"{names(state)}/{name}")))
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found if exists(found) else None


def not_found(ref: str) -> StateError:
    message = f"there is no sandbox {shown(ref)}; `pinfold ps -a` lists them"
    return StateError(message, "sandbox_not_found")


def matching(state: str, ref: str) -> list[str]:
    """The sandbox of that name, or else each one whose id starts with `ref`."""
    if found := named(state, ref):
        return [found]
    if not is_id(ref := ref.lower()):
        return []
    if exists(folder(state, ref)):
        return [folder(state, ref)]
    return [each for each in stored(state) + plain(state) if id_of(each).startswith(ref)]


def find(state: str, ref: str) -> str:
    if len(found := matching(state, ref)) > 1:
        message = f"more than one sandbox's id starts with {shown(ref)}; `pinfold ps -a` lists them"
        raise StateError(message, "sandbox_not_found")
    if not found:
        raise not_found(ref)
    return found[0]


def _at(path: str, action: str, sock: _socket.socket) -> None:
    head, name = os.path.split(path)
    with Fd(os.open(head, os.O_PATH)) as fd:  # A socket's path has only 107 bytes.
        getattr(sock, action)(f"/proc/self/fd/{fd}/{name}")


def listen(path: str) -> _socket.socket:
    sock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        sock.setblocking(True)
        _at(path, "bind", sock)
        sock.listen(4096)
    except BaseException:
        sock.close()
        raise
    return sock


def connect(path: str, blocking: bool = True) -> _socket.socket | None:
    """None if nobody listens there."""
    sock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        sock.setblocking(blocking)
        _at(path, "connect", sock)
    except BlockingIOError:
        pass  # Its queue is full.
    except BaseException as error:
        sock.close()
        if not isinstance(error, ConnectionError | FileNotFoundError):
            raise_if_exhausted(error)
            raise
        return None
    return sock


def is_served(folder: str) -> bool:
    if sock := connect(f"{folder}/socket", blocking=False):
        sock.close()
    return sock is not None
