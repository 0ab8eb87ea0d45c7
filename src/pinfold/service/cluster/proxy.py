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
    return headers + ports.forwarded(scope) + more


async def pass_http(
    peer: Peer, scope: Message, receive: Receive, send: Send, more: Headers
) -> None:
    """Raises Declined if `more` has PLACED and the node declines."""
    request = ports.request_for(scope, ports.target_of(scope), _headers(scope, more))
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
    target, headers = ports.target_of(scope), _headers(scope, more)
    try:
        sock = await peer.dial()
    except OSError:
        raise NotSent from None
    try:
        # With no timeout, as the node answers once the sandbox has started.
        inner = await ports.open_websocket(
            sock, scope, target, headers, ssl=peer.tls, server_hostname="node", open_timeout=None
        )
    except InvalidStatus as refusal:
        answer = refusal.response
        said = [(n.encode(), v.encode("latin-1")) for n, v in answer.headers.raw_items()]
        status, body = answer.status_code, bytes(answer.body)
        await ports.refuse_websocket(send, status, ports.end_to_end(said), body)
        return
    except (OSError, ValueError, WebSocketException):
        raise unreachable(f"the node {peer.name} did not give a whole answer") from None
    peer.busy.add(inner.transport)
    try:
        await receive()
        await ports.carry_websocket(inner, receive, send)
    finally:
        peer.busy.discard(inner.transport)
