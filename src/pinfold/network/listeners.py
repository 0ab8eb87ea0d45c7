"""One sandbox's listeners and live connections. Everything here runs on the shared loop."""

from __future__ import annotations

import asyncio
import functools
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from pinfold.network import tunnel
from pinfold.network.connection import GatewayConnection
from pinfold.network.enforcer import Enforcer, Target
from pinfold.network.handshakes import Handshakes
from pinfold.network.local import MakeSockets
from pinfold.network.loop import Listener, stop
from pinfold.network.refusal import GatewayError
from pinfold.network.streams import IdleTimer
from pinfold.network.syn import Syn
from pinfold.network.verdict import Verdict
from pinfold.spec.network import Policy, as_address
from pinfold.spec.secrets import Vault

MAX_QUERIES = 256
MAX_QUERY_BYTES = 4096
SO_ORIGINAL_DST = 80

Endpoint = tuple[str, int]
Handler = Callable[[GatewayConnection], Awaitable[None]]


class Listeners:
    def __init__(self, enforcer: Enforcer) -> None:
        self.mirrors: dict[Endpoint, Listener] = {}
        self._enforcer = enforcer
        self._capacity = enforcer.limits.usable_connections()
        self._handshakes: Handshakes | None = None
        self._held: set[bytes] = set()
        self._ipv6 = False
        self._listeners: list[Listener] = []
        self._datagrams: list[socket.socket] = []
        self._connections: dict[asyncio.Task[None], GatewayConnection] = {}
        self._queries: set[asyncio.Task[None]] = set()

    @property
    def has_connections(self) -> bool:
        return bool(self._connections)

    async def open(
        self, sockets: list[tuple[str, socket.socket]], ipv6: bool, resumed: bool, make: MakeSockets
    ) -> None:
        self._ipv6, self._enforcer.resumed = ipv6, resumed
        self._enforcer.local.attach(make)
        for rule in self._enforcer.policy.trusted + self._enforcer.policy.rules:
            if rule.action == "allow" and rule.addresses is None and rule.host[0] != "*":
                self._enforcer.synthetic.addresses(rule.host)
        handlers: dict[str, Callable[[socket.socket], None]] = {
            "proxy": functools.partial(self._accept, "proxy", tunnel.serve_proxy),
            "redirect": self._accept_redirected,
            "dns-tcp": functools.partial(self._accept, "dns", self._serve_queries),
        }
        for role, sock in sockets:
            if role == "dns":
                sock.setblocking(False)
                asyncio.get_running_loop().add_reader(sock.fileno(), self._read_query, sock)
                self._datagrams.append(sock)
            elif role == "log":
                raw = [each for role, each in sockets if role == "raw"]
                self._handshakes = Handshakes(sock, raw, self._hold)
            elif role != "raw":
                self._listeners.append(Listener(sock, handlers[role]))

    async def set_policy(
        self, policy: Policy, wanted: set[Endpoint], fresh: dict[Endpoint, socket.socket]
    ) -> None:
        self._enforcer.policy = policy
        for endpoint in self.mirrors.keys() - wanted:
            self.mirrors.pop(endpoint).close()
        for endpoint, sock in fresh.items():
            accept = functools.partial(self._accept_direct, *endpoint)
            self.mirrors[endpoint] = Listener(sock, accept)
        revoked = {
            task: connection
            for task, connection in self._connections.items()
            if not connection.still_allowed()
        }
        for connection in revoked.values():
            self._enforcer.record(connection.target, Verdict(False, "revoked"))
        await stop(*revoked)

    async def set_vault(self, vault: Vault) -> None:
        self._enforcer.vault = vault
        # A client that kept a connection to a newly bound host would never get its credential.
        await stop(
            *(
                task
                for task, connection in self._connections.items()
                if connection.opaque_scheme and connection.is_bound(connection.opaque_scheme)
            )
        )

    async def close(self) -> None:
        """Drop everything in the sandbox's namespace. It can be opened again on another."""
        for listener in (*self._listeners, *self.mirrors.values()):
            listener.close()
        for sock in self._datagrams:
            asyncio.get_running_loop().remove_reader(sock.fileno())
            sock.close()
        if self._handshakes:
            self._handshakes.close()
        self._enforcer.local.attach(None)
        self._listeners, self._datagrams, self.mirrors, self._handshakes = [], [], {}, None
        await stop(*self._connections, *self._queries)

    def _accept(self, via: str, handler: Handler, sock: socket.socket) -> None:
        connection = GatewayConnection(self._enforcer, sock, via)
        if len(self._connections) >= self._capacity:
            self._enforcer.record(Target("", None, via), Verdict(False, "too_many_connections"))
            connection.close(reset=True)
        else:
            self._start(connection, handler)

    def _start(self, connection: GatewayConnection, handler: Handler) -> asyncio.Task[None]:
        task = asyncio.create_task(self._serve(connection, handler))
        timer = IdleTimer(connection.active, self._enforcer.limits.idle_seconds, task.cancel)
        self._connections[task] = connection

        # Not in the task's own `finally`, which never runs if it is cancelled before it starts.
        def ended(_: object) -> None:
            timer.cancel()
            self._connections.pop(task).close(reset=True)

        task.add_done_callback(ended)
        return task

    async def _serve(self, connection: GatewayConnection, handler: Handler) -> None:
        try:
            await handler(connection)
            connection.close(reset=False)
        except GatewayError as refusal:
            connection.note(refusal)
        except OSError:
            pass
        except Exception as error:
            # Only the class: the text of an exception can quote a request, with its secret.
            logging.getLogger(__name__).error("a connection failed: %s", type(error).__name__)

    def _hold(self, syn: Syn) -> None:
        """Dial the target of a SYN that is held back, and then answer it."""
        handshakes, identity = self._handshakes, syn.identity
        if handshakes is None or identity in self._held:
            return
        host = socket.inet_ntop(syn.family, syn.destination)
        # A port that is no longer mirrored is the sandbox's own again.
        own = self._enforcer.local.addresses(host) and (host, syn.port) not in self.mirrors
        if own or len(self._connections) >= self._capacity:
            handshakes.release(syn)
            return

        async def serve(connection: GatewayConnection) -> None:
            await connection.aim_at(host, syn.port)
            refusal = await tunnel.open_target(connection)
            # A denial is accepted all the same, so that a client of HTTP can be told why.
            if refusal and refusal.code == "network_target_unreachable":
                handshakes.refuse(syn)
            else:
                await handshakes.complete(syn, connection)
                await tunnel.serve_direct(connection, refusal)

        self._held.add(identity)
        task = self._start(GatewayConnection(self._enforcer, None, "direct"), serve)
        task.add_done_callback(lambda _: self._held.discard(identity))

    def _accept_redirected(self, sock: socket.socket) -> None:
        try:
            if sock.family == socket.AF_INET:
                original = sock.getsockopt(socket.IPPROTO_IP, SO_ORIGINAL_DST, 16)
                packed = original[4:8]
            else:
                original = sock.getsockopt(socket.IPPROTO_IPV6, SO_ORIGINAL_DST, 28)
                packed = original[8:24]
        except OSError:
            sock.close()
            return
        host = socket.inet_ntop(sock.family, packed)
        # Loopback is never redirected, so that is a client that dialled this very listener.
        if (address := as_address(host)) is None or address.is_loopback:
            sock.close()
        else:
            self._accept_direct(host, int.from_bytes(original[2:4]), sock)

    def _accept_direct(self, host: str, port: int, sock: socket.socket) -> None:
        async def serve(connection: GatewayConnection) -> None:
            await connection.aim_at(host, port)
            await tunnel.serve_direct(connection, await tunnel.open_target(connection))

        place = socket.inet_pton(sock.family, host), port
        if not (self._handshakes and self._handshakes.arrived(place, sock)):
            self._accept("direct", serve, sock)

    async def _answer(self, packet: bytes, *, udp: bool) -> bytes | None:
        from pinfold.network import dns  # Clients of the proxy need not wait for dnspython.

        return await dns.answer(self._enforcer, packet, ipv6=self._ipv6, udp=udp)

    async def _serve_queries(self, connection: GatewayConnection) -> None:
        data = b""
        while more := await connection.client.recv():
            data += more
            while len(data) >= (end := 2 + int.from_bytes(data[:2])):
                if end > MAX_QUERY_BYTES or not (
                    reply := await self._answer(data[2:end], udp=False)
                ):
                    return
                await connection.client.send(len(reply).to_bytes(2) + reply)
                await asyncio.sleep(0)
                data = data[end:]

    def _read_query(self, sock: socket.socket) -> None:
        async def respond(packet: bytes, sender: tuple[str, int]) -> None:
            if reply := await self._answer(packet, udp=True):
                # Like any datagram, it may be lost, and the client asks again.
                with suppress(OSError):
                    sock.sendto(reply, sender)

        try:
            received = sock.recvfrom(MAX_QUERY_BYTES)
        except OSError:
            return
        if len(self._queries) < MAX_QUERIES:
            task = asyncio.create_task(respond(*received))
            self._queries.add(task)
            task.add_done_callback(self._queries.discard)
