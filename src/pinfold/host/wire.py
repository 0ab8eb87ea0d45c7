"""Messages between a caller and its own keeper.

Both ends are the same user, which is why `marshal` will do. Nothing that a sandbox can write to is
ever read here.

They are also the same code, except when a server takes sandboxes over from a retired keeper.
`VERSION` covers what passes then: the framing, errors, the requests "kept", "take_over" and "held",
and a lease's "keep", "thaw", "stop" and "remove". The greeting and SIGTERM never change.
"""

from __future__ import annotations

import _socket
import marshal
import os

from pinfold.kernel.libc import words
from pinfold.spec import errors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

VERSION = 1
_MAX_FDS = 250


def send(sock: _socket.socket, message: Any, fds: Sequence[int] = ()) -> None:
    body = marshal.dumps(message, 4)  # Every Python that we support reads it.
    data = words(8, len(body)) + body
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, words(4, *fds))] if fds else []
    sent = sock.sendmsg([data], rights, _socket.MSG_NOSIGNAL)
    if sent < len(data):
        sock.sendall(data[sent:], _socket.MSG_NOSIGNAL)


def receive(sock: _socket.socket) -> tuple[Any, list[int]]:
    """The next message and its descriptors. EOFError when the other end has gone.

    OSError if there was no room for its descriptors. The message is lost, but not the next.
    """
    try:
        head, rights, flags, _ = sock.recvmsg(
            8, _socket.CMSG_SPACE(4 * _MAX_FDS), _socket.MSG_CMSG_CLOEXEC
        )
        size = int.from_bytes(head, "little")
        body = b""
        while len(body) < size and (more := sock.recv(size - len(body), _socket.MSG_WAITALL)):
            body += more
    except ConnectionError:
        raise EOFError from None
    fds = [fd for _, _, data in rights for fd in memoryview(data).cast("i")]
    if not head or len(body) < size:
        raise EOFError
    if flags & _socket.MSG_CTRUNC:
        for fd in fds:
            os.close(fd)
        raise no_room()
    return marshal.loads(body), fds


def no_room() -> OSError:
    return OSError(24, os.strerror(24))  # EMFILE.


def hang_up(sock: _socket.socket) -> None:
    """Close it so that the other end knows, though a forked process may hold a copy."""
    try:
        sock.shutdown(_socket.SHUT_RDWR)
    except OSError:
        pass  # It is closed already.
    sock.close()


def send_failure(sock: _socket.socket, error: BaseException) -> None:
    error = errors.out_of_descriptors(error) or error
    try:
        if isinstance(error, errors.PinfoldError):
            known = next(c for c in type(error).__mro__ if c.__module__ == errors.__name__)
            send(sock, ("error", known.__name__, str(error), error.code))
        elif isinstance(error, OSError) and error.errno:
            name = error.filename if isinstance(error.filename, str | bytes) else None
            send(sock, ("oserror", error.errno, error.strerror or os.strerror(error.errno), name))
        else:
            import traceback

            text = "".join(traceback.format_exception(error))
            send(sock, ("error", "PinfoldError", f"the keeper failed:\n{text}", "internal"))
    except OSError:
        pass  # The caller has gone, and nobody is left to tell.


def result(sock: _socket.socket, sender: str = "the keeper process") -> tuple[Any, list[int]]:
    """The value that the keeper sent, or its failure, raised here."""
    try:
        (kind, *rest), fds = receive(sock)
    except EOFError:
        raise errors.StateError(f"{sender} ended unexpectedly", "sandbox_lost") from None
    if kind == "error":
        raise getattr(errors, rest[0])(rest[1], rest[2])
    if kind == "oserror":
        raise OSError(*rest)
    return rest[0], fds
