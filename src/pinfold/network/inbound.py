"""The way in: connections from the host to a sandbox's loopback. It needs no gateway."""

from __future__ import annotations

import errno
import os
import socket
import threading
from typing import TYPE_CHECKING

from pinfold.network import netns
from pinfold.protocol import OWN_ADDRESS, link
from pinfold.spec.checks import check_port
from pinfold.spec.errors import StateError

if TYPE_CHECKING:
    from pinfold.network.netns import Enter
    from pinfold.network.port_forward import PortForward

# Entering the namespace costs a fork, so each visit brings back sockets for later.
BATCH = 8
CONNECT_SECONDS = 30


class Inbound:
    """Safe from any thread. `enter` is None for a sandbox that shares the host's network."""

    def __init__(self, enter: Enter | None) -> None:
        self._lock = threading.Lock()
        self._owner: int | None = os.getpid()
        self._spare: dict[int, list[socket.socket]] = {}
        self._published: list[PortForward] = []
        self.attach(enter)

    def attach(self, enter: Enter | None) -> None:
        """Lead to another sandbox from now on. Published ports stay open."""
        with self._lock:
            self._enter, self._linked = enter, False
            self._drop_spares()

    def _drop_spares(self) -> None:
        while self._spare:
            for sock in self._spare.popitem()[1]:
                sock.close()

    def _require_open(self) -> None:
        if self._owner != os.getpid():
            raise StateError("the sandbox is closed, or belongs to another process")

    def _socket(self, family: int) -> socket.socket:
        with self._lock:
            self._require_open()
            if self._enter is None:
                return socket.socket(family)
            if not self._spare.get(family):
                self._linked, fds = self._enter(netns.sockets, int(family), BATCH)
                self._spare[family] = [socket.socket(fileno=fd) for fd in fds]
            return self._spare[family].pop()

    def connect(self, port: int, timeout: float = CONNECT_SECONDS) -> socket.socket:
        """A blocking socket, connected to whatever listens on that port inside."""
        check_port(port)
        # A server that binds "localhost" may have taken either address.
        for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
            sock = None
            try:
                sock = self._socket(family)
                sock.settimeout(timeout)
                sock.connect((OWN_ADDRESS, link.RELAY_PORT) if self._linked else (address, port))
                if self._linked:
                    sock.sendall(link.request(address, port))
                    if sock.recv(1) != link.CONNECTED:
                        raise ConnectionRefusedError(errno.ECONNREFUSED, "")
                sock.settimeout(None)
                return sock
            except OSError as error:
                if sock is not None:
                    sock.close()
                if family == socket.AF_INET and error.errno != errno.ECONNREFUSED:
                    message = f"cannot connect to port {port} in the sandbox: {error}"
                    raise StateError(message, "port_unreachable") from None
        raise StateError(f"nothing listens on port {port} in the sandbox", "port_not_listening")

    def publish(self, port: int, host_port: int | None = None, host: str = "127.0.0.1") -> int:
        """Relay `host_port` (the same number by default, any free one for 0), and return it."""
        from pinfold.network.port_forward import PortForward  # `connect` alone needs no asyncio.

        check_port(port)
        host_port = port if host_port is None else host_port
        check_port(host_port, 0)
        with self._lock:
            self._require_open()
            if self._enter is None and host_port == port:
                return port  # It is the host's port already, and taking it would lock them out.
            self._published.append(PortForward(lambda: self.connect(port), host, host_port))
            return self._published[-1].port

    def unpublish(self, host_port: int, host: str = "127.0.0.1") -> None:
        with self._lock:
            gone = [each for each in self._published if (each.port, each.host) == (host_port, host)]
            self._published = [each for each in self._published if each not in gone]
        for each in gone:
            each.close()

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        with self._lock:
            self._owner = None
            self._drop_spares()
            published, self._published = self._published, []
        for each in published:
            each.close()
