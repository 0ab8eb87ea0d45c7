"""TCP connections to a remote sandbox's ports, each over a WebSocket of its own."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection

from pinfold.spec.errors import HostError, PinfoldError

_CHUNK = 256 * 1024


def _spawn(work: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=args, name="pinfold-tunnel", daemon=True)
    thread.start()
    return thread


def _relay(near: socket.socket, far: ClientConnection) -> None:
    """An empty message ends one direction."""

    def outward() -> None:
        try:
            while data := near.recv(_CHUNK):
                far.send(data)
            far.send(b"")
        except (OSError, WebSocketException):
            far.close()

    with near, far:
        sender = _spawn(outward)
        try:
            while data := far.recv(decode=False):
                near.sendall(data)
            near.shutdown(socket.SHUT_WR)
        except (OSError, WebSocketException):
            with suppress(OSError):
                near.shutdown(socket.SHUT_RDWR)
        sender.join()


def as_socket(far: ClientConnection) -> socket.socket:
    ours, theirs = socket.socketpair()
    _spawn(_relay, ours, far)
    return theirs


class Published:
    """A port of this machine's loopback that leads wherever `dial` does."""

    def __init__(self, dial: Callable[[], ClientConnection], port: int) -> None:
        try:
            self._listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            message = f"cannot publish on port {port}: {os.strerror(error.errno or 0)}"
            raise HostError(f"{message}; choose another host port", "port_unavailable") from None
        self.port: int = self._listener.getsockname()[1]
        self._dial = dial
        _spawn(self._accept)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                _spawn(self._serve, self._listener.accept()[0])

    def _serve(self, near: socket.socket) -> None:
        with near, suppress(PinfoldError):
            _relay(near, self._dial())

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # On Linux, closing does not wake accept.
        self._listener.close()
