"""One sandbox's listeners and live connections. Everything here runs on the shared loop."""

from __future__ import annotations

import asyncio
import functools
import logging
import socket
from collections.abc import Awaitable, Callable

from pinfold.network import tunnel
from pinfold.network.connection import GatewayConnection
from pinfold.network.enforcer import Enforcer, Target
from pinfold.network.inject import bindings_for
from pinfold.network.loop import Listener, stop
from pinfold.network.refusal import GatewayError
from pinfold.network.streams import IdleTimer
from pinfold.network.synthetic_addresses import SyntheticAddresses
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
        self._synthetic = SyntheticAddresses()
        self._ipv6 = False
        self._listeners: list[Listener] = []
        self._datagrams: list[socket.socket] = []
        self._connections: dict[asyncio.Task[None], GatewayConnection] = {}
        self._queries: set[asyncio.Task[None]] = set()

    async def open(self, sockets: list[tuple[str, socket.socket]], ipv6: bool) -> None:
        self._ipv6 = ipv6
        for rule in self._enforcer.policy.trusted + self._enforcer.policy.rules:
            if rule.action == "allow" and rule.addresses is None and rule.host[0] != "*":
                self._synthetic.addresses(rule.host)
        handlers: dict[str, tuple[str, Handler]] = {
            "proxy": ("proxy", tunnel.serve_proxy),
            "redirect": ("direct", self._serve_redirected),
            "dns-tcp": ("dns", self._serve_queries),
        }
        for role, sock in sockets:
            if role == "dns":
                sock.setblocking(False)
                asyncio.get_running_loop().add_reader(sock.fileno(), self._read_query, sock)
                self._datagrams.append(sock)
            else:
                accept = functools.partial(self._accept, *handlers[role])
                self._listeners.append(Listener(sock, accept))

    async def set_policy(
        self, policy: Policy, wanted: set[Endpoint], fresh: dict[Endpoint, socket.socket]
    ) -> None:
        self._enforcer.policy = policy
        for endpoint in self.mirrors.keys() - wanted:
            self.mirrors.pop(endpoint).close()
        for endpoint, sock in fresh.items():
            accept = functools.partial(self._accept, "direct", self._serve_mirrored)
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
                if connection.opaque_tls
                and bindings_for(
                    vault, "https", connection.target.host, connection.target.port or 0
                )
            )
        )

    async def close(self) -> None:
        """Drop everything in the sandbox's namespace. It can be opened again on another."""
        for listener in (*self._listeners, *self.mirrors.values()):
            listener.close()
        for sock in self._datagrams:
            asyncio.get_running_loop().remove_reader(sock.fileno())
            sock.close()
        self._listeners, self._datagrams, self.mirrors = [], [], {}
        await stop(*self._connections, *self._queries)

    def _accept(self, via: str, handler: Handler, sock: socket.socket) -> None:
        connection = GatewayConnection(self._enforcer, sock, via)
        if len(self._connections) >= self._capacity:
            self._enforcer.record(Target("", None, via), Verdict(False, "too_many_connections"))
            connection.close(reset=True)
            return
        task = asyncio.create_task(self._serve(connection, handler))
        timer = IdleTimer(connection.client, self._enforcer.limits.idle_seconds, task.cancel)
        self._connections[task] = connection

        # Not in the task's own `finally`, which never runs if it is cancelled before it starts.
        def ended(_: object) -> None:
            timer.cancel()
            self._connections.pop(task).close(reset=True)

        task.add_done_callback(ended)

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

    async def _serve_redirected(self, connection: GatewayConnection) -> None:
        sock = connection.client.sock
        if sock.family == socket.AF_INET:
            original = sock.getsockopt(socket.IPPROTO_IP, SO_ORIGINAL_DST, 16)
            packed = original[4:8]
        else:
            original = sock.getsockopt(socket.IPPROTO_IPV6, SO_ORIGINAL_DST, 28)
            packed = original[8:24]
        address = as_address(socket.inet_ntop(sock.family, packed))
        # Loopback is never redirected, so that is a client that dialled this very listener.
        if address is not None and not address.is_loopback:
            connection.aim(self._synthetic.host(address), int.from_bytes(original[2:4]))
            await tunnel.serve_direct(connection)

    async def _serve_mirrored(self, connection: GatewayConnection) -> None:
        connection.aim(*connection.client.sock.getsockname()[:2])
        await tunnel.serve_direct(connection)

    async def _answer(self, packet: bytes, *, udp: bool) -> bytes | None:
        from pinfold.network import dns  # Clients of the proxy need not wait for dnspython.

        return await dns.answer(self._enforcer, self._synthetic, packet, ipv6=self._ipv6, udp=udp)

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
                try:
                    sock.sendto(reply, sender)
                except OSError:
                    pass  # Like any datagram, it may be lost, and the client asks again.

        try:
            received = sock.recvfrom(MAX_QUERY_BYTES)
        except OSError:
            return
        if len(self._queries) < MAX_QUERIES:
            task = asyncio.create_task(respond(*received))
            self._queries.add(task)
            task.add_done_callback(self._queries.discard)
