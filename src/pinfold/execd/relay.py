"""Joins the loopback of a sandbox's own network stack to the gateway's end of its link."""

from __future__ import annotations

import _socket
import errno
import select

from pinfold.execd.loop import READ, WRITE, Loop
from pinfold.kernel.libc import words
from pinfold.protocol import OWN_ADDRESS, Refusal, link

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Endpoint = tuple[str, int]

_CHUNK = 256 * 1024


def _new(address: str) -> _socket.socket:
    family = _socket.AF_INET6 if ":" in address else _socket.AF_INET
    made = _socket.socket(family, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
    made.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
    return made


class Relay:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._listeners: dict[Endpoint, _socket.socket] = {}
        self._targets: dict[Endpoint, int] = {}
        self._inward = self._listen((OWN_ADDRESS, link.RELAY_PORT), self._read_request)

    def _listen(
        self, at: Endpoint, serve: Callable[[_socket.socket, Endpoint], None]
    ) -> _socket.socket:
        listener = _new(at[0])

        def accept(_: int) -> None:
            try:
                fd, peer = listener._accept()  # type: ignore[attr-defined]
            except BlockingIOError:
                return None
            except OSError:  # No descriptor is free, and the listener stays ready meanwhile.
                self._loop.unwatch(listener.fileno())
                return self._loop.later(0.1, again)
            client = _socket.socket(fileno=fd)
            client.setblocking(False)
            client.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
            return serve(client, peer)

        def again() -> None:
            if listener.fileno() >= 0:
                self._loop.watch(listener.fileno(), READ, accept)

        try:
            listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            listener.bind(at)
            listener.listen(1024)
        except OSError as error:
            listener.close()
            message = f"cannot listen on port {at[1]} of {at[0]} in the sandbox: {error.strerror}"
            raise Refusal("network_port_unavailable", message) from None
        again()
        return listener

    def _close(self, sock: _socket.socket) -> None:
        self._loop.unwatch(sock.fileno())
        sock.close()

    def route(self, targets: dict[Endpoint, int]) -> None:
        """From now on, these endpoints lead to those ports of the gateway. All change, or none."""
        try:
            for at in targets.keys() - self._listeners.keys():
                self._listeners[at] = self._listen(at, self._outward(at))
            self._targets = targets
        finally:
            for at in self._listeners.keys() - self._targets.keys():
                self._close(self._listeners.pop(at))

    def _outward(self, at: Endpoint) -> Callable[[_socket.socket, Endpoint], None]:
        return lambda client, _: self._dial(client, (link.GATEWAY_ADDRESS, self._targets[at]))

    def _read_request(self, client: _socket.socket, peer: Endpoint) -> None:
        def read(_: int) -> None:
            try:
                address, port = client.recv(link.REQUEST_BYTES).decode().split()
                target = address, int(port)
            except BlockingIOError:
                return None
            except (OSError, ValueError):
                return self._close(client)
            self._loop.unwatch(client.fileno())
            return self._dial(client, target, answers=True)

        if peer[0] == link.GATEWAY_ADDRESS:
            self._loop.watch(client.fileno(), READ, read)
        else:  # A member of one of its networks, for whom loopback is closed.
            client.close()

    def _dial(self, client: _socket.socket, target: Endpoint, answers: bool = False) -> None:
        def settle(server: _socket.socket | None) -> None:
            try:
                client.send((link.CONNECTED if server else link.REFUSED) * answers)
            except OSError:
                pass  # Reading from it tells the same.
            if server:
                _Pipe(self._loop, client, server)
            elif answers:
                client.close()
            else:
                _reset(client)

        def connected(_: int = 0) -> None:
            outcome = server.connect_ex(target)
            if outcome in (errno.EINPROGRESS, errno.EALREADY):
                return self._loop.watch(server.fileno(), WRITE, connected)
            if outcome in (0, errno.EISCONN):
                return settle(server)
            self._close(server)
            return settle(None)

        try:
            server = _new(target[0])
            connected()
        except (OSError, OverflowError, TypeError):
            settle(None)


def _reset(sock: _socket.socket) -> None:
    try:
        sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_LINGER, words(4, 1, 0))
    finally:
        sock.close()


class _Pipe:
    """Carries bytes both ways until both ends have finished. If one fails, the other is reset."""

    def __init__(self, loop: Loop, *ends: _socket.socket) -> None:
        self._loop, self._ends = loop, ends
        self._unsent = [memoryview(b""), memoryview(b"")]  # Each is what came from that end.
        self._reading = [True, True]
        self._watched = [-1, -1]
        self._step(0)

    def _step(self, events: int) -> None:
        try:
            for side in (0, 1):
                self._carry(side)
            failed = bool(events & select.EPOLLERR)
        except OSError:
            failed = True
        over = failed or not any(self._reading)
        for side, end in enumerate(self._ends):
            wanted = READ * (self._reading[side] and not self._unsent[side])
            wanted = 0 if over else wanted | WRITE * bool(self._unsent[1 - side])
            if not wanted:
                self._loop.unwatch(end.fileno())
            elif wanted != self._watched[side]:
                self._loop.watch(end.fileno(), wanted, self._step)
            self._watched[side] = wanted
            if over:
                _reset(end) if failed else end.close()

    def _carry(self, side: int) -> None:
        source, sink = self._ends[side], self._ends[1 - side]
        try:
            if self._reading[side] and not self._unsent[side]:
                self._unsent[side] = memoryview(source.recv(_CHUNK))
                if not self._unsent[side]:
                    self._reading[side] = False
                    sink.shutdown(_socket.SHUT_WR)
            if self._unsent[side]:
                self._unsent[side] = self._unsent[side][sink.send(self._unsent[side]) :]
        except BlockingIOError:
            pass
