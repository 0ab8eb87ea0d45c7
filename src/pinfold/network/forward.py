"""HTTP/1.1 passed on request by request, so that each is judged and can get a credential.

h11's exceptions quote the offending header, which may hold a secret. None is ever shown.
"""

from __future__ import annotations

import asyncio
import contextlib
import zlib

import h11

from pinfold.network.connection import GatewayConnection
from pinfold.network.exchange import Exchange
from pinfold.network.loop import stop
from pinfold.network.mask import Mask
from pinfold.network.refusal import GatewayError, malformed, oversized, unreachable
from pinfold.network.requests import Destination, destination, header
from pinfold.network.settings import Proxy
from pinfold.network.sniff import MAX_HEAD
from pinfold.network.streams import ByteStream, relay
from pinfold.spec.network import format_endpoint

_FOR_THE_PROXY = (b"proxy-authorization", b"proxy-connection")


class _Peer:
    def __init__(self, stream: ByteStream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD)

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.stream.recv())
        return event

    async def send(self, event: h11.Event) -> None:
        await self.stream.send(self.http.send(event) or b"")

    def leave_http(self) -> ByteStream:
        self.stream.unread(self.http.trailing_data[0])
        return self.stream


class Forwarder:
    """With no `scheme` it is the proxy, and each request names its own target.

    Otherwise every request goes to the connection's target, over which `scheme` is already spoken.
    """

    def __init__(
        self, connection: GatewayConnection, client: ByteStream, scheme: str | None
    ) -> None:
        self._connection = connection
        self._client = _Peer(client, h11.SERVER)
        self._is_proxy, self._scheme = scheme is None, scheme or "http"
        self._server: _Peer | None = None
        self._proxy: Proxy | None = None

    async def run(self) -> bool:
        """Serve until the connection ends. True if it has become a tunnel, by CONNECT."""
        request = None
        try:
            while isinstance(request := await self._receive(), h11.Request):
                where = destination(request)
                if self._is_proxy and request.method == b"CONNECT":
                    await self._connection.aim_at(where.host or "", where.port or 0)
                    self._client.leave_http()
                    return True
                self._aim(request, where)
                server = await self._connect()
                exchange = Exchange(self._connection, self._scheme, request.method, where)
                with contextlib.closing(exchange):
                    if not await self._pass_on(request, where, server, exchange):
                        break
                request = None
        except GatewayError as refusal:
            if self._client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
                raise ConnectionAbortedError from None
            with_body = not (isinstance(request, h11.Request) and request.method == b"HEAD")
            await self._connection.refuse(self._client.stream, refusal, with_body=with_body)
        except (h11.ProtocolError, zlib.error):
            raise ConnectionAbortedError from None
        else:
            await self._connection.say_goodbye(self._client.stream)
        return False

    async def _receive(self) -> object:
        try:
            return await self._client.receive()
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise oversized("The request's head", MAX_HEAD) from None
            if self._client.http.trailing_data[1]:
                raise ConnectionAbortedError from None
            raise malformed("it is not valid HTTP") from None

    def _aim(self, request: h11.Request, where: Destination) -> None:
        connection = self._connection
        if self._is_proxy:
            if where.scheme is None or where.host is None or where.port is None:
                raise malformed("a proxy needs a whole URL")
            if where.scheme != self._scheme:
                connection.hang_up()
            self._scheme = where.scheme
            connection.aim(where.host, where.port)
        elif request.method == b"CONNECT" or where.scheme not in (None, self._scheme):
            raise malformed("it treats its target as a proxy")
        elif where.host is not None:
            connection.claim(where.host, final=self._scheme == "https")

    async def _connect(self) -> _Peer:
        connection, plain = self._connection, self._scheme == "http"
        if self._server and self._server.stream is connection.far and self._server.stream.quiet():
            return self._server
        self._proxy = connection.upstream_proxy(plain_http=plain)
        # The first request can use the connection that was made before the client spoke.
        far = connection.far if self._server is None and not (plain and self._proxy) else None
        if far is None or not far.quiet():
            far = await connection.connect(plain_http=plain)
        if not plain:
            far, self._proxy = await connection.secure(far), None
        self._server = _Peer(far, h11.CLIENT)
        return self._server

    async def _prepare(
        self, request: h11.Request, where: Destination, exchange: Exchange
    ) -> tuple[h11.Request, bytes]:
        """The request as the server gets it, and its body if that had to be read first."""
        injection = exchange.injection
        authority = format_endpoint(*self._connection.target[:2]).encode()
        headers = request.headers.raw_items()
        if self._is_proxy or self._proxy:
            headers = [pair for pair in headers if pair[0].lower() not in _FOR_THE_PROXY]
        if header(request.headers, b"host") is None:
            headers.insert(0, (b"Host", authority))
        headers, target, body = injection.headers(headers), injection.target(where.path), b""
        if exchange.edits_body(headers):
            if self._client.http.they_are_waiting_for_100_continue:
                await self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
            while isinstance(event := await self._receive(), h11.Data):
                exchange.gather(event.data)
            headers, body = exchange.edit_body(headers)
        exchange.record()
        if self._proxy:
            target = b"http://" + authority.removesuffix(b":80") + target
            headers += self._proxy.headers
            # Its error pages may quote our login.
            exchange.needles += tuple(value.split()[-1] for _, value in self._proxy.headers)
        return h11.Request(method=request.method, target=target, headers=headers), body

    async def _pass_on(
        self, request: h11.Request, where: Destination, server: _Peer, exchange: Exchange
    ) -> bool:
        """One request and its response. True if the client may send another."""
        reused = server.http.their_http_version is not None
        outgoing, body = await self._prepare(request, where, exchange)
        server.http.send(outgoing)
        # Written by hand, because h11 would move Host to the front.
        lines = [b"%s %s HTTP/1.1" % (outgoing.method, outgoing.target)]
        lines += map(b": ".join, outgoing.headers.raw_items())
        # Both at once: a server may answer, or say 100 Continue, before it has the body.
        upload = asyncio.create_task(self._upload(server, b"\r\n".join(lines) + b"\r\n\r\n", body))
        download = asyncio.create_task(self._download(server, exchange, reused))
        try:
            await asyncio.wait((upload, download), return_when=asyncio.FIRST_COMPLETED)
            if upload.done():
                upload.result()
            await download
        finally:
            await stop(upload, download)
        if self._client.http.our_state is h11.SWITCHED_PROTOCOL:
            edit = Mask(exchange.needles).at_once if exchange.needles else bytes
            await relay(self._client.leave_http(), server.leave_http(), edit)
            return False
        if set(server.http.states.values()) == {h11.DONE} and not server.http.trailing_data[0]:
            server.http.start_next_cycle()
        else:
            self._connection.hang_up()
        if set(self._client.http.states.values()) != {h11.DONE}:
            return False
        self._client.http.start_next_cycle()
        return True

    async def _upload(self, server: _Peer, data: bytes, body: bytes) -> None:
        if body:
            data += server.http.send(h11.Data(data=body)) or b""
        if self._client.http.their_state is not h11.SEND_BODY:
            data += server.http.send(h11.EndOfMessage()) or b""
        while True:
            try:
                await server.stream.send(data)
            except OSError:
                return  # The server may have answered before it hung up.
            if self._client.http.their_state is not h11.SEND_BODY:
                return
            event = await self._receive()
            if not isinstance(event, h11.Data | h11.EndOfMessage):
                raise ConnectionAbortedError
            data = server.http.send(event) or b""

    async def _response(self, server: _Peer, mask: Mask, reused: bool) -> h11.Response | None:
        """Pass on interim responses, and return the final one. None after a switch of protocol."""
        while True:
            try:
                event = await server.receive()
            except (h11.RemoteProtocolError, OSError):
                event = None
            if isinstance(event, h11.Response):
                return event
            if not isinstance(event, h11.InformationalResponse):
                # A client retries when a kept connection closes, but not when it gets a 502.
                raise ConnectionAbortedError if reused else unreachable("it sent no valid reply")
            headers, reason = mask.headers(event.headers.raw_items()), mask.whole(event.reason)
            status = event.status_code
            if self._client.http.their_http_version != b"1.0":
                await self._client.send(
                    h11.InformationalResponse(status_code=status, headers=headers, reason=reason)
                )
            if status == 101:
                return None

    async def _download(self, server: _Peer, exchange: Exchange, reused: bool) -> None:
        if (response := await self._response(server, Mask(exchange.needles), reused)) is None:
            return
        status = response.status_code
        mask = exchange.reply_mask(status, response.headers.raw_items())
        headers = mask.headers(response.headers.raw_items())
        if mask.repacks or header(response.headers, b"transfer-encoding"):
            headers = [pair for pair in headers if pair[0].lower() != b"content-length"]
        reason = mask.whole(response.reason)
        await self._client.send(h11.Response(status_code=status, headers=headers, reason=reason))
        while isinstance(event := await server.receive(), h11.Data):
            for piece in mask.feed(bytes(event.data)):
                await self._send_data(piece)
                if mask.repacks:
                    await asyncio.sleep(0)  # A small body can unpack to gigabytes.
        await self._send_data(mask.end())
        chunked = self._client.http.their_http_version != b"1.0"
        trailers = event.headers.raw_items() if isinstance(event, h11.EndOfMessage) else []
        await self._client.send(h11.EndOfMessage(headers=mask.headers(trailers if chunked else [])))

    async def _send_data(self, data: bytes) -> None:
        if data:  # An empty chunk would end the body.
            await self._client.send(h11.Data(data=data))
