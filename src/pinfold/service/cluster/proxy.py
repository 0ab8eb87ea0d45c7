"""Passing one request on to a node, and its answer back, as they come.

The node is ours, so nothing is filtered: it treats the request as if it had come straight to it.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from urllib.parse import unquote

import h11
from websockets.exceptions import InvalidStatus, WebSocketException

from pinfold.service import ports
from pinfold.service.cluster.peers import Peer, PeerConnection
from pinfold.service.cluster.replica import unreachable
from pinfold.service.ports import Headers, Message, Receive, Send
from pinfold.service.routing import Declined
from pinfold.service.tenants.fairness import pace
from pinfold.spec.errors import InvalidError

PLACED, DECLINED = b"pinfold-placed", b"pinfold-declined"
_CHUNK = 256 * 1024
_SET_HERE = (PLACED, b"x-forwarded-for", b"x-forwarded-proto", b"x-request-id")


class NotSent(Exception):
    """The node could not be reached, so it has done nothing."""


def _headers(scope: Message, more: Headers) -> Headers:
    headers = [h for h in ports.end_to_end(scope["headers"]) if h[0] not in _SET_HERE]
    if not any(name == b"host" for name, _ in headers):
        headers.append((b"host", b"localhost"))
    secure = scope["scheme"] in ("https", "wss")
    headers.append((b"x-forwarded-proto", b"https" if secure else b"http"))
    if scope.get("client"):
        headers.append((b"x-forwarded-for", scope["client"][0].encode()))
    return headers + more


def _target(scope: Message) -> bytes:
    return bytes(
        scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    )


async def pass_http(
    peer: Peer, scope: Message, receive: Receive, send: Send, more: Headers
) -> None:
    """Raises Declined if `more` has PLACED and the node declines."""
    headers = _headers(scope, more)
    if any(name == b"transfer-encoding" for name, _ in scope["headers"]):
        headers.append((b"transfer-encoding", b"chunked"))
    try:
        request = h11.Request(method=scope["method"], target=_target(scope), headers=headers)
    except h11.LocalProtocolError:
        raise InvalidError("the request's path or one of its headers is malformed") from None
    try:
        line = await peer.take()
    except OSError:
        raise NotSent from None
    placed = any(name == PLACED for name, _ in more)
    asking = asyncio.create_task(_ask(line, request, receive))
    try:
        await _answer(line, send, placed)
    except (OSError, h11.ProtocolError):
        if not asking.done():  # Otherwise it is the caller who has gone.
            raise unreachable(f"the node {peer.name} did not give a whole answer") from None
    finally:
        asking.cancel()
        peer.give_back(line)


async def _ask(line: PeerConnection, request: h11.Request, receive: Receive) -> None:
    """Ends when the caller goes away, which the node then sees too."""
    data = line.http.send(request)
    with suppress(OSError, RuntimeError, h11.LocalProtocolError):  # Its answer says why it closed.
        more = any(name in (b"content-length", b"transfer-encoding") for name, _ in request.headers)
        if not more:
            line.writer.write(data + line.http.send(h11.EndOfMessage()))
        while more:
            if (message := await receive())["type"] != "http.request":
                return line.writer.transport.abort()
            if message.get("body"):
                data += line.http.send(h11.Data(message["body"]))
            if not (more := bool(message.get("more_body"))):
                data += line.http.send(h11.EndOfMessage())
            line.writer.write(data)
            data = b""
            await line.writer.drain()
    while (await receive())["type"] != "http.disconnect":
        pass
    if line.http.their_state is not h11.DONE:
        line.writer.transport.abort()
    return None


async def _answer(line: PeerConnection, send: Send, placed: bool) -> None:
    declined = None
    while not isinstance(event := line.http.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            line.http.receive_data(await line.reader.read(_CHUNK))
        elif isinstance(event, h11.Response):
            headers = ports.end_to_end(event.headers)
            declined = dict(headers).get(DECLINED) if placed else None
            if declined is None:
                start = {"status": event.status_code, "headers": headers}
                await send({"type": "http.response.start", **start})
        elif isinstance(event, h11.Data):
            await send({"type": "http.response.body", "body": bytes(event.data), "more_body": True})
        elif not isinstance(event, h11.InformationalResponse):
            raise ConnectionResetError
        await pace()
    if declined is not None:
        raise Declined(unquote(declined))
    await send({"type": "http.response.body"})


async def pass_websocket(
    peer: Peer, scope: Message, receive: Receive, send: Send, more: Headers
) -> None:
    headers = [(name.decode(), value.decode("latin-1")) for name, value in _headers(scope, more)]
    host = next(value for name, value in headers if name == "host")
    try:
        sock = await peer.dial()
    except OSError:
        raise NotSent from None
    try:
        inner = await ports.open_websocket(
            f"wss://{host}{_target(scope).decode('latin-1')}",
            sock,
            [header for header in headers if header[0] != "host"],
            scope,
            ssl=peer.tls,
            server_hostname="node",
            open_timeout=None,  # The node answers once the sandbox has started.
        )
    except InvalidStatus as refusal:
        answer = refusal.response
        said = [(n.encode(), v.encode("latin-1")) for n, v in answer.headers.raw_items()]
        start = {"status": answer.status_code, "headers": ports.end_to_end(said)}
        await send({"type": "websocket.http.response.start", **start})
        await send({"type": "websocket.http.response.body", "body": bytes(answer.body)})
        return
    except (OSError, ValueError, WebSocketException):
        raise unreachable(f"the node {peer.name} did not give a whole answer") from None
    peer.busy.add(inner.transport)
    try:
        await receive()
        await ports.carry_websocket(inner, receive, send)
    finally:
        peer.busy.discard(inner.transport)
