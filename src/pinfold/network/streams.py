"""Byte streams on the shared loop: TCP, TLS over any stream, and the relay between two.

Nothing is read until the last chunk has been written, so a direction holds one chunk at most.
"""

from __future__ import annotations

import asyncio
import errno
import os
import socket
import ssl
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from pinfold.kernel import libc
from pinfold.network.loop import stop

CHUNK = 256 * 1024
# Only the loop's thread reads, and it copies the bytes out before it yields.
_scratch = memoryview(bytearray(CHUNK))


class ByteStream(ABC):
    _returned = b""

    async def recv(self) -> bytes:
        """The next bytes, or none at the end. Cancelling this loses nothing."""
        data, self._returned = self._returned, b""
        return data or await self._read()

    def unread(self, data: bytes) -> None:
        self._returned = data + self._returned

    @abstractmethod
    async def _read(self) -> bytes: ...

    @abstractmethod
    async def send(self, data: bytes) -> None: ...

    @abstractmethod
    async def finish(self) -> None:
        """Say that no more will be sent. Reading goes on."""

    @abstractmethod
    def _read_now(self) -> bytes | None:
        """`_read`, or None if that would wait."""

    def poll(self) -> bytes | None:
        data, self._returned = self._returned, b""
        return data or self._read_now()

    @abstractmethod
    def quiet(self) -> bool:
        """Whether the peer has neither said anything more nor hung up."""

    @abstractmethod
    def close(self, *, reset: bool = False) -> None: ...


class Tcp(ByteStream):
    _has_had_turn = False  # Its last read did not wait.

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.active = time.monotonic()
        self._loop = asyncio.get_running_loop()
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def _ready(self, *, writing: bool) -> None:
        loop, fd = self._loop, self.sock.fileno()
        ready = loop.create_future()
        watch = loop.add_writer if writing else loop.add_reader
        watch(fd, lambda: None if ready.done() else ready.set_result(None))
        try:
            await ready
        finally:
            # After `close`, the number may already belong to another connection.
            if self.sock.fileno() == fd:
                (loop.remove_writer if writing else loop.remove_reader)(fd)

    async def connect(self, address: str, port: int) -> None:
        number = self.sock.connect_ex((address, port))
        if number == errno.EINPROGRESS:
            try:
                self.sock.getpeername()  # A target on this machine has answered already.
            except OSError:
                await self._ready(writing=True)
            number = self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if number:
            raise OSError(number, os.strerror(number))

    async def _read(self) -> bytes:
        # A sender that never pauses must not keep the thread from the other sandboxes.
        if self._has_had_turn:
            await asyncio.sleep(0)
        self._has_had_turn = True
        while (data := self._read_now()) is None:
            await self._ready(writing=False)
            self._has_had_turn = False
        return data

    def _read_now(self) -> bytes | None:
        try:
            size = self.sock.recv_into(_scratch)
        except BlockingIOError:
            return None
        self.active = time.monotonic()
        return bytes(_scratch[:size])

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.sock.send(rest, socket.MSG_NOSIGNAL) :]
                self.active = time.monotonic()
            except BlockingIOError:
                await self._ready(writing=True)

    async def finish(self) -> None:
        with suppress(OSError):  # The peer has gone, which the reading side reports.
            self.sock.shutdown(socket.SHUT_WR)

    def quiet(self) -> bool:
        try:
            self.sock.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError) and not self._returned
        return False

    def close(self, *, reset: bool = False) -> None:
        if (fd := self.sock.fileno()) < 0:
            return
        self._loop.remove_reader(fd)
        self._loop.remove_writer(fd)
        with suppress(OSError):  # Closing alone would do nothing while a forked child holds a copy.
            if reset:
                self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                libc.call("connect", fd, bytes(16), 16)  # To AF_UNSPEC, which disconnects.
            else:
                self.sock.shutdown(socket.SHUT_WR)
        self.sock.close()


class Tls(ByteStream):
    """The client's side if `server_name` is given, otherwise the server's."""

    def __init__(self, below: ByteStream, context: ssl.SSLContext, server_name: str | None) -> None:
        self._below = below
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)
        self._sending = asyncio.Lock()

    async def handshake(self) -> Tls:
        while True:
            try:
                self._tls.do_handshake()
                return self
            except ssl.SSLWantReadError:
                pass
            finally:
                await self._flush()
            if not (data := await self._below.recv()):
                raise ConnectionResetError("the peer hung up during the TLS handshake")
            self._incoming.write(data)

    async def _flush(self) -> None:
        async with self._sending:
            await self._below.send(self._outgoing.read())

    @property
    def protocol(self) -> str | None:
        """What was agreed by ALPN."""
        return self._tls.selected_alpn_protocol()

    def _decrypt(self) -> bytes | None:
        pieces = []
        try:
            while piece := self._tls.read(16384):
                pieces.append(piece)
        except ssl.SSLZeroReturnError:
            pass
        except ssl.SSLWantReadError:
            return b"".join(pieces) or None
        return b"".join(pieces)

    async def _read(self) -> bytes:
        while (plain := self._decrypt()) is None:
            # Many peers hang up with no close_notify. HTTP's framing shows what was cut short.
            if not (data := await self._below.recv()):
                return b""
            self._incoming.write(data)
        return plain

    def _read_now(self) -> bytes | None:
        if (plain := self._decrypt()) is not None:
            return plain
        if not (data := self._below.poll()):
            return data
        self._incoming.write(data)
        return self._decrypt()

    async def send(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            await self._flush()

    async def finish(self) -> None:
        # It wants the peer's close_notify, which we need not wait for.
        with suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()
        await self._below.finish()

    def quiet(self) -> bool:
        try:  # Session tickets follow a handshake, and are not the peer saying something.
            data = self.poll()
        except OSError:
            return False
        self.unread(data or b"")
        return data is None

    def close(self, *, reset: bool = False) -> None:
        self._below.close(reset=reset)


async def pump(
    source: ByteStream, sink: ByteStream, edit: Callable[[bytes], bytes] = bytes
) -> None:
    while data := await source.recv():
        await sink.send(edit(data))
    await sink.finish()


async def relay(
    near: ByteStream, far: ByteStream, edit_replies: Callable[[bytes], bytes] = bytes
) -> None:
    """Copy both ways until both have ended, passing on a half-close."""
    replies = asyncio.create_task(pump(far, near, edit_replies))
    requests = asyncio.create_task(pump(near, far))
    try:
        await asyncio.wait((replies, requests), return_when=asyncio.FIRST_EXCEPTION)
        # A server may answer and hang up before it has read everything. Deliver that answer.
        if not replies.done() and isinstance(requests.exception(), BrokenPipeError):
            await replies
        for task in (replies, requests):
            if task.done():
                task.result()
    finally:
        await stop(replies, requests)


class IdleTimer:
    """Calls `expire` once `active`, the time of the latest traffic, is `seconds` ago."""

    def __init__(
        self, active: Callable[[], float], seconds: float, expire: Callable[[], object]
    ) -> None:
        self._active, self._seconds, self._expire = active, seconds, expire
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check)

    def _check(self) -> None:
        left = self._active() + self._seconds - time.monotonic()
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._check)
        else:
            self._expire()

    def cancel(self) -> None:
        self._timer.cancel()
