"""Reaching a registry as a sandbox would: through its gateway, or on its own loopback."""

from __future__ import annotations

import os
import socket
import threading
from contextlib import ExitStack, closing

from pinfold.backends.local.handle import LocalHandle
from pinfold.backends.local.unix_sockets import Acceptor, splice
from pinfold.images.endpoints import is_loopback
from pinfold.keeper import scratch
from pinfold.kernel.paths import Fd
from pinfold.network.netns import PROXY_PORT
from pinfold.spec.errors import ImageError, PinfoldError, printable
from pinfold.spec.network import format_endpoint

MAX_TUNNELS = 64  # The oldest makes way.
_CONNECTIONS, _PATIENCE, _LONGEST_ANSWER = 64, 60, 4096


class Tunnels:
    def __init__(self, handle: LocalHandle) -> None:
        self._handle, self._lock, self._held = handle, threading.Lock(), ExitStack()
        self._folder: int | None = None
        self._open: dict[tuple[str, int], tuple[str, Acceptor]] = {}

    def _dial(self, host: str, port: int) -> socket.socket:
        if is_loopback(host):
            return self._handle.connect(port)
        with ExitStack() as failing:
            sock, answer = failing.enter_context(self._handle.connect(PROXY_PORT)), b""
            sock.settimeout(_PATIENCE)
            place = format_endpoint(host, port)
            sock.sendall(f"CONNECT {place} HTTP/1.1\r\nHost: {place}\r\n\r\n".encode())
            while not answer.endswith(b"\r\n\r\n") and len(answer) < _LONGEST_ANSWER:
                if not (byte := sock.recv(1)):
                    break
                answer += byte
            if answer[9:12] != b"200":
                why = printable(sock.recv(_LONGEST_ANSWER).decode(errors="replace").strip(), 300)
                raise ImageError(f"the sandbox cannot reach {place}: {why}", "registry_refused")
            sock.settimeout(None)
            failing.pop_all()
        return sock

    def to(self, host: str, port: int) -> str:
        """The path of a Unix socket that leads there. It raises if the way is closed."""
        try:
            self._dial(host, port).close()
        except ImageError:
            raise
        except (OSError, PinfoldError) as error:
            raise ImageError(
                f"the sandbox cannot reach {host}: {error}", "registry_unreachable"
            ) from None

        def relay(sock: socket.socket) -> None:
            with closing(self._dial(host, port)) as onward:
                splice(sock, onward)

        with self._lock:
            if self._folder is None:
                folder = self._held.enter_context(scratch.temporary())
                self._folder = int(self._held.enter_context(Fd(os.open(folder, os.O_PATH))))
            if (host, port) not in self._open:
                if len(self._open) >= MAX_TUNNELS:
                    self._drop(next(iter(self._open)))
                path = f"/proc/self/fd/{self._folder}/{os.urandom(8).hex()}"
                listener = socket.create_server(path, family=socket.AF_UNIX)
                self._open[host, port] = path, Acceptor(listener, relay, _CONNECTIONS)
            return self._open[host, port][0]

    def _drop(self, key: tuple[str, int]) -> None:
        path, acceptor = self._open.pop(key)
        acceptor.close()
        os.unlink(path)

    def close(self) -> None:
        with self._lock:
            for key in [*self._open]:
                self._drop(key)
            self._held.close()
            self._folder = None
