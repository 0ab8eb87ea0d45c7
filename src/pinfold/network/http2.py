"""HTTP/2 passed on stream by stream, so that each request is judged and can get a credential.

One connection from the sandbox is served by one to the server, and ends with it.
"""

from __future__ import annotations

import asyncio
import contextlib
import zlib

import h2.exceptions
import h11
from h2.errors import ErrorCodes

from pinfold.network.connection import LINGER_SECONDS, GatewayConnection
from pinfold.network.exchange import Exchange
from pinfold.network.http2_peer import MAX_STREAMS, Http2Peer, Http2Stream, Part, ViolationError
from pinfold.network.inject import Headers
from pinfold.network.loop import stop
from pinfold.network.mask import Mask
from pinfold.network.refusal import GatewayError, malformed
from pinfold.network.requests import Destination, destination, header
from pinfold.network.streams import ByteStream
from pinfold.network.verdict import Verdict

MAX_BUFFERED = 128 * 1024 * 1024
_STREAM_COST = 16 * 1024  # Its tasks and state, here and in h2.


class _ResetError(Exception):
    """One stream ends, with the code that both of its peers are given."""

    def __init__(self, code: int) -> None:
        self.code = code


def read_request(headers: Headers, scheme: str) -> tuple[bytes, Destination]:
    """Its method and destination, if it would also pass as HTTP/1.1, which it may become."""
    pseudo = {name: value for name, value in headers if name.startswith(b":")}
    fields = [pair for pair in headers if not pair[0].startswith(b":")]
    method, path = pseudo.get(b":method", b""), pseudo.get(b":path", b"")
    if method == b"CONNECT" or pseudo.get(b":scheme") != scheme.encode():
        raise malformed("it treats its target as a proxy")
    if not path.startswith(b"/") and path != b"*":
        raise malformed("its target is not a path")
    hosts = {value for name, value in headers if name in (b":authority", b"host")}
    fields = [pair for pair in fields if pair[0] != b"host"] + [(b"host", each) for each in hosts]
    try:
        return method, destination(h11.Request(method=method, target=path, headers=fields))
    except (h11.LocalProtocolError, ValueError):
        raise malformed("it is not valid HTTP") from None


class Http2Forwarder:
    """`scheme` is already spoken on both streams."""

    def __init__(
        self, connection: GatewayConnection, client: ByteStream, server: ByteStream, scheme: str
    ) -> None:
        self._connection, self._enforcer, self._scheme = connection, connection.enforcer, scheme
        self._charged = 0
        self._near = client
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._draining = self._over = False
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._client = Http2Peer(client, self._charge, is_server=False)
        self._server = Http2Peer(server, self._charge, is_server=True)

    def _charge(self, size: int) -> None:
        """The limit is on all of a sandbox's connections together."""
        if self._over:
            return
        self._charged += size
        self._enforcer.buffered += size
        if size > 0 and self._enforcer.buffered > MAX_BUFFERED:
            self._fail(ViolationError(ErrorCodes.ENHANCE_YOUR_CALM))

    def _fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_exception(error)

    async def run(self) -> None:
        client, server = self._client, self._server
        replies = asyncio.create_task(client.write())
        ends = [
            asyncio.create_task(client.read(self._open, self._cancel, lambda _: None)),
            asyncio.create_task(self._hear_server()),
        ]
        requests = asyncio.create_task(self._tell_server())
        try:
            watched: list[asyncio.Future[None]] = [self._failure, replies, *ends]
            await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
            error = next(filter(None, [each.exception() for each in watched if each.done()]), None)
            self._failure.cancel()
            await stop(*ends, *self._tasks.values())
            if error and not isinstance(error, ViolationError):
                raise error
            client.go_away(error.code if isinstance(error, ViolationError) else ErrorCodes.NO_ERROR)
            client.finish()
            server.finish()
            if isinstance(error, ViolationError):
                large = error.code == ErrorCodes.ENHANCE_YOUR_CALM
                reason = "network_request_too_large" if large else "network_request_invalid"
                self._enforcer.record(self._connection.target, Verdict(False, reason))
            async with asyncio.timeout(LINGER_SECONDS if error else None):
                await replies
        finally:
            self._charge(-self._charged)
            self._over = True
            await stop(replies, requests, *ends, *self._tasks.values())
        await self._connection.say_goodbye(self._near)

    async def _tell_server(self) -> None:
        with contextlib.suppress(OSError):  # It may have answered before it hung up.
            await self._server.write()
        self._server.finish()

    async def _hear_server(self) -> None:
        """Returns once the server has gone, and what it had sent is passed on."""
        with contextlib.suppress(OSError):  # Or it broke the protocol.
            await self._server.read(lambda _: None, lambda _: None, self._drain)
        self._server.finish()
        self._drain(2**31)
        for stream in self._server.streams.values():
            code = ErrorCodes.NO_ERROR if stream.ended else ErrorCodes.INTERNAL_ERROR
            stream.put(Part(reset=code, last=True))
        while self._tasks:
            await asyncio.wait(self._tasks.values())

    def _drain(self, last: int) -> None:
        """The server takes no more streams. A client repeats one that is refused elsewhere."""
        if not self._draining:
            self._draining = True
            self._client.go_away(ErrorCodes.NO_ERROR)
            self._server.notify()
        for number, stream in self._server.streams.items():
            if number > last and not stream.ended:
                stream.put(Part(reset=ErrorCodes.REFUSED_STREAM, last=True))

    def _open(self, near: Http2Stream) -> None:
        if self._draining or len(self._tasks) >= 2 * MAX_STREAMS:
            near.close(ErrorCodes.REFUSED_STREAM)
            return
        task = self._tasks[near.number] = asyncio.create_task(self._serve(near))
        self._charge(_STREAM_COST)

        # Not in the task's own `finally`, which never runs if it is cancelled before it starts.
        def ended(_: object) -> None:
            del self._tasks[near.number]
            self._charge(-_STREAM_COST)
            if not task.cancelled() and (error := task.exception()):
                self._fail(error)
            near.close(ErrorCodes.CANCEL)

        task.add_done_callback(ended)

    def _cancel(self, number: int) -> None:
        if task := self._tasks.get(number):
            task.cancel()

    async def _serve(self, near: Http2Stream) -> None:
        head, exchange = await near.take(), None
        assert head.headers is not None
        self._charge(cost := 2 * head.cost)
        try:
            try:
                method, where = read_request(head.headers, self._scheme)
                self._connection.claim(where.host or "", final=True)
                exchange = Exchange(self._connection, self._scheme, method, where)
                parts = await self._prepare(near, head, exchange)
            except GatewayError as refusal:
                await self._refuse(near, refusal, header(head.headers, b":method") != b"HEAD")
            else:
                await self._pass_on(near, parts, exchange)
            near.close(ErrorCodes.NO_ERROR)
        except _ResetError as error:
            near.close(error.code)
        except (GatewayError, zlib.error, h2.exceptions.H2Error):
            near.close(ErrorCodes.INTERNAL_ERROR)
        finally:
            self._charge(-cost)
            if exchange:
                exchange.close()

    async def _refuse(self, near: Http2Stream, refusal: GatewayError, with_body: bool) -> None:
        self._connection.note(refusal)
        body = refusal.body()
        headers = [(b":status", b"%d" % refusal.status), (b"content-length", b"%d" % len(body))]
        headers.append((b"content-type", b"application/json; charset=utf-8"))
        near.send_headers(headers, last=not with_body)
        if with_body:
            await near.send(body, last=True)

    async def _prepare(self, near: Http2Stream, head: Part, exchange: Exchange) -> list[Part]:
        """The start of the request as the server gets it. With a body to edit, all of it."""
        given, injection = head.headers or [], exchange.injection
        pseudo = [
            (name, injection.target(value) if name == b":path" else value)
            for name, value in given
            if name.startswith(b":")
        ]
        fields = injection.headers([pair for pair in given if not pair[0].startswith(b":")])
        rest = []
        if exchange.edits_body(given) and not head.last:
            if (header(given, b"expect") or b"").lower() == b"100-continue":
                near.send_headers([(b":status", b"100")], last=False)
            part = head
            while not part.last:
                exchange.gather((part := await near.take()).data)
            fields, body = exchange.edit_body(fields)
            rest = [Part(data=body, last=part.headers is None), *([part] if part.headers else [])]
        exchange.record()
        return [Part(pseudo + fields, last=head.last), *rest]

    async def _pass_on(self, near: Http2Stream, parts: list[Part], exchange: Exchange) -> None:
        server = self._server
        self._charge(cost := parts[0].cost)  # Credentials can make a small head large.
        far = upload = None
        try:
            while not self._draining and not (
                server.greeted
                and server.h2.open_outbound_streams
                < min(server.h2.remote_settings.max_concurrent_streams, MAX_STREAMS)
            ):
                await server.changed()
            if self._draining:
                raise _ResetError(ErrorCodes.REFUSED_STREAM)
            far = Http2Stream(server, server.h2.get_next_available_stream_id())
            server.streams[far.number] = far
            far.send_headers(parts[0].headers or [], last=parts[0].last)
            upload = asyncio.create_task(_upload(near, far, parts))
            await _download(far, near, exchange)
            if not upload.done():  # The server may still want the rest, or reset the stream.
                reset = asyncio.create_task(far.take())
                try:
                    await asyncio.wait((upload, reset), return_when=asyncio.FIRST_COMPLETED)
                finally:
                    await stop(reset)
        finally:
            self._charge(-cost)
            if far:
                far.close(ErrorCodes.CANCEL)
            if upload:
                await stop(upload)


async def _upload(near: Http2Stream, far: Http2Stream, parts: list[Part]) -> None:
    part, later = parts[0], parts[1:]
    try:
        while not part.last:
            part = later.pop(0) if later else await near.take()
            if part.headers is not None:
                far.send_headers(part.headers, last=True)
            elif part.reset is None:
                await far.send(part.data, last=part.last)
    except h2.exceptions.H2Error:
        far.put(Part(reset=ErrorCodes.PROTOCOL_ERROR, last=True))


async def _download(far: Http2Stream, near: Http2Stream, exchange: Exchange) -> None:
    plain, mask = Mask(exchange.needles), None
    while (part := await far.take()).reset is None:
        headers = plain.headers(part.headers or [])
        if mask is None:
            status = header(part.headers or [], b":status") or b""
            if len(status) != 3 or not status.isdigit():
                raise _ResetError(ErrorCodes.PROTOCOL_ERROR)
            if int(status) >= 200:
                mask = exchange.reply_mask(int(status), part.headers or [])
                if mask.repacks:
                    headers = [pair for pair in headers if pair[0] != b"content-length"]
            near.send_headers(headers, last=part.last)
        else:
            for piece in mask.feed(part.data):
                await near.send(piece)
                if mask.repacks:
                    await asyncio.sleep(0)  # A small body can unpack to gigabytes.
            if part.last:
                await near.send(mask.end(), last=not headers)
                if headers:
                    near.send_headers(headers, last=True)
        if part.last:
            return
    raise _ResetError(part.reset)
