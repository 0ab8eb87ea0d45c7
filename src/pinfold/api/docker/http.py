"""HTTP/1.1 on one blocking socket, with the streams and upgrades that Docker's clients expect."""

from __future__ import annotations

import array
import fcntl
import json
import select
import socket
import termios
import time
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qs, unquote

import h11

from pinfold.spec.errors import PinfoldError, printable

API_VERSION, OLDEST_API = "1.44", "1.24"
MAX_HEAD = 256 << 10
MAX_JSON = 4 << 20
MAX_QUERY_FIELDS = 1000
_FALSE = ("", "0", "no", "false", "none")
_ALWAYS = {"Api-Version": API_VERSION, "Ostype": "linux", "Docker-Experimental": "false"}


class ApiError(PinfoldError):
    """A failure with Docker's own status and words. `server` gives any other its code's status."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message, code)
        self.status = status


def bad(message: str) -> ApiError:
    return ApiError(400, "invalid_argument", message)


def parse_json(what: str, text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise bad(f"{what} is not valid JSON") from None


class Exchange:
    """One request, whose body has not been read yet, and its answer."""

    def __init__(self, sock: socket.socket, connection: h11.Connection) -> None:
        self._sock, self._connection = sock, connection
        self._unread = b""
        self._body_ended = self._unsent = False
        self.is_begun = self.is_hijacked = self.is_telling = False
        self.method = self.path = ""
        self.query: dict[str, list[str]] = {}
        self.headers: dict[str, str] = {}

    def _event(self) -> Any:
        while (event := self._connection.next_event()) is h11.NEED_DATA:
            if self._connection.they_are_waiting_for_100_continue:
                self._send(h11.InformationalResponse(status_code=100, headers=[]))
            self._connection.receive_data(self._sock.recv(1 << 18))
        return event

    def _send(self, *events: Any) -> None:
        self._sock.sendall(b"".join(self._connection.send(event) or b"" for event in events))

    def receive(self) -> bool:
        """False if the client has no more requests."""
        if not isinstance(request := self._event(), h11.Request):
            return False
        path, _, query = request.target.decode().partition("?")
        self.method, self.path = request.method.decode(), unquote(path)
        self.headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        try:
            self.query = parse_qs(query, errors="surrogateescape", max_num_fields=MAX_QUERY_FIELDS)
        except ValueError:
            raise bad(f"a query has at most {MAX_QUERY_FIELDS} fields") from None
        return True

    def text(self, name: str) -> str:
        return self.query.get(name, [""])[0]

    def flag(self, name: str, default: bool = False) -> bool:
        return self.text(name).lower() not in _FALSE if name in self.query else default

    def number(self, name: str, default: int = 0) -> int:
        text = self.text(name) or str(default)
        if not (text.isascii() and text.removeprefix("-").isdigit() and len(text) < 20):
            raise bad(f"{name} must be a whole number, not {printable(text, 40)}")
        return int(text)

    def require_only(self, known: tuple[str, ...]) -> None:
        for name in self.query.keys() - known:
            if self.text(name).lower() not in (*_FALSE, "null", "{}", "[]"):
                raise bad(f"Pinfold does not support the parameter {printable(name, 40)} here")

    def read(self, size: int) -> bytes:
        """The body's next `size` bytes, or fewer at its end."""
        pieces, have = [self._unread], len(self._unread)
        while have < size and not self._body_ended:
            if isinstance(event := self._event(), h11.Data):
                pieces.append(event.data)
                have += len(event.data)
            else:
                self._body_ended = True
        data = b"".join(pieces)
        self._unread = data[size:]
        return data[:size]

    def json(self) -> Any:
        if len(body := self.read(MAX_JSON + 1)) > MAX_JSON:
            raise ApiError(413, "too_large", f"a JSON body has at most {MAX_JSON} bytes")
        return parse_json("the body", body) if body.strip() else None

    def _head(self, status: int, headers: Mapping[str, str]) -> h11.Response:
        self.is_begun = True
        fields = [*(_ALWAYS | dict(headers)).items()]
        return h11.Response(status_code=status, headers=fields, reason=HTTPStatus(status).phrase)

    def answer(self, status: int, value: object = None, headers: Mapping[str, str] = {}) -> None:
        """Bytes are sent as text, and anything else as JSON."""
        kind = "text/plain; charset=utf-8" if isinstance(value, bytes) else "application/json"
        body = value if isinstance(value, bytes) else b"" if value is None else _line(value)
        about = {"Content-Type": kind, "Content-Length": str(len(body))}
        head = self._head(status, {} if status in (204, 304) else about | dict(headers))
        self._send(head, *[h11.Data(body)] * bool(body and self.method != "HEAD"))

    def begin(self, kind: str = "application/json", headers: Mapping[str, str] = {}) -> None:
        if not self.is_begun:
            self._send(self._head(200, {"Content-Type": kind, **headers}))

    def hijack(self, kind: str) -> None:
        """From now on the connection carries plain bytes, both ways."""
        self.read(MAX_JSON)
        self.is_begun = self.is_hijacked = self._unsent = True
        self._unread = self._connection.trailing_data[0]
        status = "101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp"
        status = status if "upgrade" in self.headers else "200 OK"
        self._sock.sendall(f"HTTP/1.1 {status}\r\nContent-Type: {kind}\r\n\r\n".encode())

    def read_raw(self) -> bytes:
        data, self._unread = self._unread, b""
        return data or self._sock.recv(1 << 16)

    def write(self, data: bytes) -> None:
        if not self.is_hijacked:
            return self._send(h11.Data(data)) if data else None
        # docker-py loses whatever it receives in one read with the head.
        queued, deadline = array.array("i", [0]), time.monotonic() + 1
        while self._unsent and time.monotonic() < deadline:
            fcntl.ioctl(self._sock, termios.TIOCOUTQ, queued)
            if not queued[0]:
                break
            time.sleep(0.0002)
        self._unsent = False
        return self._sock.sendall(data)

    def tell(self, value: object) -> None:
        """One line of a stream of JSON."""
        self.begin()
        self.is_telling = True
        self.write(_line(value))

    @property
    def is_gone(self) -> bool:
        """Whether the client has closed both directions."""
        poll = select.poll()
        poll.register(self._sock, select.POLLHUP)
        return bool(poll.poll(0))

    def finish(self) -> bool:
        """Whether the connection can take another request."""
        if self.is_hijacked:
            return False
        self._send(h11.EndOfMessage())
        while self.read(1 << 18):  # A client that is still sending would not see the answer.
            pass
        if self._connection.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return False
        self._connection.start_next_cycle()
        return True


def _line(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def new_connection() -> h11.Connection:
    return h11.Connection(h11.SERVER, MAX_HEAD)
