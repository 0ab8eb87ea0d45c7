"""Passing one request on to a node, and its answer back, as they come.

The node is ours, so nothing is filtered: it treats the request as if it had come straight to it.
"""

from __future__ import annotations

from urllib.parse import unquote

import h11
from websockets.exceptions import InvalidStatus, WebSocketException

from pinfold.service import ports
from pinfold.service.cluster.peers import Peer
from pinfold.service.cluster.replica import unreachable
from pinfold.service.ports import Headers, Message, Receive, Send
from pinfold.service.routing import Declined
from pinfold.service.tasks import race

PLACED, DECLINED = b"pinfold-placed", b"pinfold-declined"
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
    request = ports.request_for(scope, _target(scope), _headers(scope, more))
    try:
        reader, writer, http = connection = await peer.take()
    except OSError:
        raise NotSent from None

    async def write(data: bytes) -> None:
        writer.write(data)
        await writer.drain()

    def judge(headers: Headers) -> Headers:
        if PLACED in dict(more) and DECLINED in (found := dict(headers)):
            raise Declined(unquote(found[DECLINED]))
        return ports.end_to_end(headers)

    try:
        asking = ports.pump_request(http, receive, write, http.send(request))
        await race(asking, ports.pump_response(http, reader.read, send, judge))
    except (OSError, h11.ProtocolError):
        raise unreachable(f"the node {peer.name} did not give a whole answer") from None
    finally:
        peer.give_back(connection)  # That aborts one whose caller has gone, which the node sees.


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
