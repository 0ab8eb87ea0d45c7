"""Serving a Unix socket that lies inside a sandbox."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from pinfold.backends.channel import R, Stream, violation
from pinfold.concurrency.waiting import drive
from pinfold.protocol import ops
from pinfold.spec.errors import InvalidError, PinfoldError
from pinfold.spec.runtimes import can

if TYPE_CHECKING:
    from pinfold.spec.runtimes import RuntimeName

_PATIENCE = 60


class _Channel(Protocol):
    def open(
        self, request: ops.Request[R], action: int = 0, fds: Sequence[int] = ()
    ) -> Stream[R]: ...


def require_sockets(runtime: RuntimeName, setting: str) -> None:
    if can(runtime, "own_kernel"):
        raise InvalidError(f"{setting} cannot go with {runtime}, whose sockets the host cannot use")


def listen_inside(channel: _Channel, path: str) -> tuple[socket.socket, Stream[ops.Empty]]:
    """A listener at `path`, which is there until the stream is called off."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        stream = channel.open(ops.LISTEN({"path": path}), fds=[theirs.fileno()])
        if drive(stream.next(_PATIENCE)) is None:
            drive(stream.result())  # It says why.
        ours.setblocking(False)
        fds: list[int] = []
        with suppress(OSError):
            fds = socket.recv_fds(ours, 1, 1)[1]
            os.set_inheritable(fds[0] if fds else -1, False)
            listener = socket.socket(fileno=fds[0])
            fds = [listener.detach()]
            if (listener.family, listener.type) == (socket.AF_UNIX, socket.SOCK_STREAM):
                return socket.socket(fileno=fds[0]), stream
    for fd in fds:
        os.close(fd)
    stream.cancel()
    raise violation("it gave no socket")


class Acceptor:
    """Each connection gets a thread, and one beyond `most` is closed. It owns the listener."""

    def __init__(
        self, listener: socket.socket, serve: Callable[[socket.socket], object], most: int
    ) -> None:
        self._listener, self._serve, self._most = listener, serve, most
        self._open: set[socket.socket] = set()
        self._closed = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with self._listener:
            while not self._closed.is_set():
                try:
                    sock = self._listener.accept()[0]
                except OSError:  # No descriptor is left, or the sandbox has spoiled its socket.
                    self._closed.wait(0.1)
                    continue
                if len(self._open) >= self._most or self._closed.is_set():
                    sock.close()
                    self._closed.wait(0.01)
                    continue
                self._open.add(sock)
                try:
                    threading.Thread(target=self._run, args=[sock], daemon=True).start()
                except RuntimeError:  # There is no thread to be had, for now.
                    self._open.discard(sock)
                    sock.close()

    def _run(self, sock: socket.socket) -> None:
        try:
            with suppress(OSError, PinfoldError):
                self._serve(sock)
        finally:
            self._open.discard(sock)
            sock.close()

    def close(self) -> None:
        self._closed.set()
        for sock in [self._listener, *self._open]:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)


def splice(one: socket.socket, other: socket.socket) -> None:
    """Copy both ways until both have ended."""

    def copy(source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    back = threading.Thread(target=copy, args=(other, one), daemon=True)
    back.start()
    copy(one, other)
    back.join()
