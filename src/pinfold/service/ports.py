"""HTTP and WebSocket to a port of a sandbox, for an ASGI server.

The program on that port is not trusted. It never sees the API's credentials, and a page that it
serves under the API's own host name gets none of that origin's rights.
"""

from __future__ import annotations

import asyncio
import re
import socket
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import h11
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from pinfold.client.sandbox import AsyncSandbox
from pinfold.service.tasks import race
from pinfold.service.tenants.fairness import pace
from pinfold.spec.errors import InvalidError, StateError

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

MAX_CONNECTIONS = 512
MAX_HEAD = 128 * 1024
MAX_MESSAGE = 16 << 20
_CHUNK = 256 * 1024
_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade expect".split()
)
_OURS = re.compile(
    rb"open-?sandbox-.*|x-execd-.*|x-api-key|x-access-token|x-forwarded-.*|forwarded"
)
# Each of these speaks for a whole host, and not for one page.
_HOST_WIDE = frozenset(
    b"set-cookie set-cookie2 clear-site-data service-worker-allowed strict-transport-security "
    b"alt-svc nel report-to www-authenticate access-control-allow-credentials".split()
)
# Without allow-same-origin, the page gets an origin of its own that matches no other.
_OPAQUE = b"sandbox allow-scripts allow-forms allow-popups allow-modals allow-downloads"


class ConnectionLimit:
    """Within `with`, one more visitor is at a sandbox's ports. They need show no key to come."""

    def __init__(self) -> None:
        self._count = 0

    def __enter__(self) -> None:
        if self._count >= MAX_CONNECTIONS:
            message = f"a sandbox's ports take at most {MAX_CONNECTIONS} connections at once"
            raise StateError(message, "too_many_requests")
        self._count += 1

    def __exit__(self, *_: object) -> None:
        self._count -= 1


class ProxyRequest(NamedTuple):
    """A request for the program on a port.

    `prefix` is the path that leads to it on the API's own host, and is empty when the port has a
    host name to itself. `is_secret` knows the API's credentials by their value.
    """

    box: AsyncSandbox
    port: int
    prefix: bytes
    is_secret: Callable[[str], bool]


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    lowered = [(name.lower(), value) for name, value in headers]
    listed = b",".join(value for name, value in lowered if name == b"connection")
    hop = _HOP | {name.strip() for name in listed.lower().split(b",")}
    return [(name, value) for name, value in lowered if name not in hop]


def target_of(scope: Message, prefix: bytes = b"") -> bytes:
    """The request's path below `prefix`, with its query."""
    path: bytes = scope["raw_path"][len(prefix) :] or b"/"
    query: bytes = scope["query_string"]
    return path + b"?" + query if query else path


def forwarded(scope: Message) -> Headers:
    """The headers that say how the visitor came, and from where."""
    headers = [(b"x-forwarded-proto", b"https" if scope["scheme"] in ("https", "wss") else b"http")]
    if scope.get("client"):
        headers.append((b"x-forwarded-for", scope["client"][0].encode()))
    return headers


def _inward(proxied: ProxyRequest, scope: Message) -> Headers:
    headers = [(b"host", b"localhost:%d" % proxied.port)]  # Development servers refuse other names.
    for name, value in end_to_end(scope["headers"]):
        if name == b"host":
            headers.append((b"x-forwarded-host", value))
            if not proxied.prefix:  # The program checks Origin by it, and builds links from it.
                headers[0] = (b"host", value)
        elif name == b"authorization" and proxied.is_secret(value.decode("latin-1").split(" ")[-1]):
            continue
        elif name == b"x-api-key" and not proxied.is_secret(value.decode("latin-1")):
            headers.append((name, value))  # The program's own.
        elif not _OURS.fullmatch(name) and not (proxied.prefix and name == b"cookie"):
            headers.append((name, value))
    headers += forwarded(scope)
    return [*headers, (b"x-forwarded-prefix", proxied.prefix)] if proxied.prefix else headers


def _outward(proxied: ProxyRequest, received: Headers) -> Headers:
    chunked = any(name == b"transfer-encoding" for name, _ in received)
    headers = []
    for name, value in end_to_end(received):
        if name in (b"date", b"server") or (chunked and name == b"content-length"):
            continue
        if proxied.prefix and name in _HOST_WIDE:
            continue
        if name == b"set-cookie":  # With a Domain, it would reach other sandboxes and the API.
            value = re.sub(rb"(?i);\s*domain\s*=[^;]*", b"", value)
        if proxied.prefix and name == b"location":
            value = re.sub(rb"^http://localhost:%d(?=/)" % proxied.port, b"", value)
            if re.match(rb"/(?!/)", value) and not value.startswith(proxied.prefix + b"/"):
                value = proxied.prefix + value
        headers.append((name, value))
    return [*headers, (b"content-security-policy", _OPAQUE)] if proxied.prefix else headers


def _bad_answer(proxied: ProxyRequest, kind: str) -> StateError:
    message = f"the program on port {proxied.port} did not give a whole {kind} answer"
    return StateError(message, "port_unreachable")


def request_for(scope: Message, target: bytes, headers: Headers) -> h11.Request:
    if any(name == b"transfer-encoding" for name, _ in scope["headers"]):
        headers = [*headers, (b"transfer-encoding", b"chunked")]
    try:
        return h11.Request(method=scope["method"], target=target, headers=headers)
    except h11.LocalProtocolError:
        raise InvalidError("the request's path or one of its headers is malformed") from None


async def pump_request(
    http: h11.Connection, receive: Receive, write: Callable[[bytes], Awaitable[None]], head: bytes
) -> None:
    """`head` goes with the body's first piece. It ends when the caller goes away."""
    with suppress(OSError, RuntimeError, h11.LocalProtocolError):  # The answer says why it failed.
        while (message := await receive())["type"] == "http.request":
            data = head + (http.send(h11.Data(message["body"])) if message.get("body") else b"")
            if not message.get("more_body"):
                data += http.send(h11.EndOfMessage())
            if data:
                await write(data)
            head = b""
    while (await receive())["type"] != "http.disconnect":
        pass


async def pump_response(
    http: h11.Connection,
    read: Callable[[int], Awaitable[bytes]],
    send: Send,
    edit: Callable[[Headers], Headers],
) -> None:
    """Raises OSError or h11's ProtocolError unless a whole answer comes."""
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            http.receive_data(await read(_CHUNK))
        elif isinstance(event, h11.Response) and event.status_code < 600:
            start = {"status": event.status_code, "headers": edit(list(event.headers))}
            await send({"type": "http.response.start", **start})
        elif isinstance(event, h11.Data):
            await send({"type": "http.response.body", "body": bytes(event.data), "more_body": True})
        elif not isinstance(event, h11.InformationalResponse):
            raise ConnectionResetError
        await pace()
    await send({"type": "http.response.body"})


async def forward_http(proxied: ProxyRequest, scope: Message, receive: Receive, send: Send) -> None:
    """Both bodies stream, and at once, since a program may answer before it has read all."""
    headers = [*_inward(proxied, scope), (b"connection", b"close")]
    http, loop = h11.Connection(h11.CLIENT, MAX_HEAD), asyncio.get_running_loop()
    head = http.send(request_for(scope, target_of(scope, proxied.prefix), headers))
    with await proxied.box.connect(proxied.port) as sock:
        sock.setblocking(False)
        read, write = partial(loop.sock_recv, sock), partial(loop.sock_sendall, sock)

        async def ask() -> None:
            with suppress(OSError):
                await write(head)
            await pump_request(http, receive, write, b"")

        try:
            await race(ask(), pump_response(http, read, send, partial(_outward, proxied)))
        except (OSError, h11.ProtocolError):
            raise _bad_answer(proxied, "HTTP") from None


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """Following one would let the sandbox choose where the server connects."""
        return exc


async def open_websocket(
    sock: socket.socket, scope: Message, target: bytes, headers: Headers, **more: Any
) -> ClientConnection:
    """Make the visitor's handshake again, over `sock`, and with TLS if `more` has `ssl`."""
    try:
        texts = [(name.decode(), value.decode("latin-1")) for name, value in headers]
        host = next(value for name, value in texts if name == "host")
        others = [h for h in texts if h[0] != "host" and not h[0].startswith("sec-websocket-")]
        return await _Connect(
            f"{'wss' if 'ssl' in more else 'ws'}://{host}{target.decode('latin-1')}",
            sock=sock,
            additional_headers=others,
            subprotocols=scope.get("subprotocols") or None,
            user_agent_header=None,
            compression=None,
            proxy=None,
            ping_interval=None,
            close_timeout=1,
            max_size=MAX_MESSAGE,
            max_queue=2,
            **more,
        )
    except BaseException:
        sock.close()
        raise


async def refuse_websocket(send: Send, status: int, headers: Headers, body: bytes) -> None:
    await send({"type": "websocket.http.response.start", "status": status, "headers": headers})
    await send({"type": "websocket.http.response.body", "body": body})


def _sendable(code: int | None) -> int:
    """Some close codes only describe what happened, and may not be sent."""
    return 1000 if code in (None, 1005) else 1011 if code in (1006, 1015) else int(code or 0)


async def forward_websocket(
    proxied: ProxyRequest, scope: Message, receive: Receive, send: Send
) -> None:
    await receive()
    target, headers = target_of(scope, proxied.prefix), _inward(proxied, scope)
    try:
        sock = await proxied.box.connect(proxied.port)
        inner = await open_websocket(sock, scope, target, headers, open_timeout=60)
    except InvalidStatus as refusal:
        status = refusal.response.status_code
        return await refuse_websocket(send, status if 400 <= status < 600 else 502, [], b"")
    except (OSError, ValueError, WebSocketException):
        raise _bad_answer(proxied, "WebSocket") from None
    return await carry_websocket(inner, receive, send)


async def carry_websocket(inner: ClientConnection, receive: Receive, send: Send) -> None:
    """Accept the visitor, and pass messages both ways until one side closes."""

    async def inward() -> None:
        while (message := await receive())["type"] == "websocket.receive":
            with suppress(ConnectionClosed):  # The other direction passes that on.
                text = message.get("text")
                await inner.send(message["bytes"] if text is None else text)
        await inner.close(_sendable(message.get("code")), message.get("reason") or "")

    async def outward() -> None:
        with suppress(ConnectionClosed):
            async for data in inner:
                await send(
                    {"type": "websocket.send", "text" if type(data) is str else "bytes": data}
                )
        ending = {"code": _sendable(inner.close_code), "reason": inner.close_reason or ""}
        with suppress(RuntimeError):  # The visitor closed first.
            await send({"type": "websocket.close", **ending})

    async with inner:
        with suppress(OSError):
            await send({"type": "websocket.accept", "subprotocol": inner.subprotocol})
            await race(inward(), outward())
