"""Holds back a sandbox's `connect` until its target has answered the gateway's.

A listener would complete the handshake by itself, and a closed port would look open. So nftables
drops each SYN and logs it to us. Once the target is dialled, we either answer with a reset, or
send the SYN again with a mark that lets it through to the listener.

It is no barrier: a connection that arrives without having been held is judged like any other.
"""

from __future__ import annotations

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from pinfold.kernel import nftables
from pinfold.network import syn as packets
from pinfold.network.connection import GatewayConnection
from pinfold.network.streams import Tcp
from pinfold.network.syn import Syn

# A client that has given up never completes its handshake.
ARRIVAL_SECONDS = 2

Place = tuple[bytes, int]


class Handshakes:
    """Owns the log's socket, and a raw socket for each family. Use it on the shared loop."""

    def __init__(
        self, log: socket.socket, raw: list[socket.socket], held: Callable[[Syn], None]
    ) -> None:
        self._log, self._held = log, held
        self._raw: dict[int, socket.socket] = {sock.family: sock for sock in raw}
        # By destination alone: the redirect may change a source port, and any of them will do.
        self._waiting: dict[Place, deque[tuple[GatewayConnection, asyncio.Event]]] = {}
        for sock in (log, *raw):
            sock.setblocking(False)
        asyncio.get_running_loop().add_reader(log.fileno(), self._read)

    def _read(self) -> None:
        try:
            message = self._log.recv(8192)
        except OSError:
            return  # After an overflow, the clients that it hit send their SYNs again.
        if syn := packets.parse(nftables.logged_packet(message)):
            self._held(syn)

    def _send(self, family: int, packet: bytes, to: bytes) -> None:
        with suppress(OSError, KeyError):  # Like any packet, it may be lost.
            self._raw[family].sendto(packet, (socket.inet_ntop(family, to), 0))

    def refuse(self, syn: Syn) -> None:
        self._send(syn.family, syn.reset(), syn.source)

    def release(self, syn: Syn) -> None:
        self._send(syn.family, syn.again(), syn.destination)

    async def complete(self, syn: Syn, connection: GatewayConnection) -> None:
        """Release the SYN, and wait until `connection` has its client."""
        place, entry = (syn.destination, syn.port), (connection, asyncio.Event())
        queue = self._waiting.setdefault(place, deque())
        queue.append(entry)
        try:
            self.release(syn)
            async with asyncio.timeout(ARRIVAL_SECONDS):
                await entry[1].wait()
        finally:
            if not entry[1].is_set():
                self._take(place, entry)

    def _take(self, place: Place, entry: tuple[GatewayConnection, asyncio.Event]) -> None:
        self._waiting[place].remove(entry)
        if not self._waiting[place]:
            del self._waiting[place]

    def arrived(self, place: Place, sock: socket.socket) -> bool:
        """Give an accepted socket to a connection that waits for one. False if none does."""
        if place not in self._waiting:
            return False
        # The latest, as an earlier one's client may have gone, and its target grown impatient.
        connection, event = entry = self._waiting[place][-1]
        self._take(place, entry)
        connection.client = Tcp(sock)
        event.set()
        return True

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._log.fileno())
        for sock in (self._log, *self._raw.values()):
            sock.close()
