"""Requests to a server, whose refusals come back as the library's own errors."""

from __future__ import annotations

import json
import os
import re
import ssl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, urlsplit

import httpx2
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect
from websockets.typing import Subprotocol

from pinfold.protocol import frames
from pinfold.spec import errors
from pinfold.spec.checks import check_text
from pinfold.spec.errors import CLASS_HEADER, InvalidError, PinfoldError, StateError, printable

_USUAL_URL = "http://127.0.0.1:8080"
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_CONNECT_SECONDS = 30


def _local(name: str) -> str | None:
    """What the server on this machine has left for its own user."""
    from pinfold.host.state import state_path

    try:
        with open(f"{state_path()}/server/{name}", encoding="utf-8-sig") as file:
            lines = [line.strip() for line in file]
    except (OSError, UnicodeError):
        return None
    return next((line for line in lines if line and not line.startswith("#")), None)


def path_of(kind: str, id: object) -> str:
    escaped = quote(check_text("an id", id), safe="", errors="replace").replace(".", "%2E")
    return f"/{kind}/{escaped}"


def refusal(
    status: int, body: bytes | bytearray, named: str | None = None, lines: bool = False
) -> PinfoldError:
    """With `lines`, the message may have several, as that of a failed build does."""
    try:
        plain = re.fullmatch(r"(?P<code>[A-Z_]+): (?P<message>.*)\n", body.decode())
        found = plain or json.loads(body)  # The vault's routes answer in text.
        code, message = str(found["code"]).lower(), str(found["message"])
    except (ValueError, TypeError, KeyError):
        return StateError(f"the server answered {status}, and not as Pinfold does", "server_error")
    # The first release named no class. Its client guessed this one, which programs still catch.
    former: type[PinfoldError] = StateError
    if code.startswith(("image_", "snapshot_", "registry_")):
        former = errors.ImageError
    elif status in (400, 401, 403, 413, 422):
        former = InvalidError
    elif status >= 500 and not code.startswith(("port_", "sandbox_")):
        former = PinfoldError
    kind = next((k for k in PinfoldError.__subclasses__() if k.__name__ == named), former)
    message = "\n".join(map(printable, message.split("\n", 100) if lines else [message]))
    return errors.both(kind, former, message, printable(code, 80))


class Transport:
    def __init__(self, url: str | None, key: str | None) -> None:
        own = _local("url") or _USUAL_URL
        url = (url or os.environ.get("PINFOLD_URL") or own).strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.username or parts.query or parts.fragment or not url.isprintable():
            raise InvalidError("a server's address looks like http://127.0.0.1:8080")
        self.url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
        self._direct = parts.hostname in _LOOPBACK
        # The stored key goes to no other server, even one on this machine.
        is_own = self.url == own or (self._direct and parts.port == urlsplit(own).port)
        key = key or os.environ.get("PINFOLD_API_KEY") or (_local("api-key") if is_own else None)
        if not key:
            message = (
                f"there is no API key for {self.url}. Set PINFOLD_URL and PINFOLD_API_KEY, "
                "or start a server here with `pinfold serve`."
            )
            raise InvalidError(message, "unauthorized")
        if not re.fullmatch(r"[!-~]+", key.strip()):
            raise InvalidError("an API key has only visible ASCII characters", "unauthorized")
        self._headers = {"OPEN-SANDBOX-API-KEY": key.strip()}
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        if self._tls:
            self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # It refuses `openssl req -x509`'s.
        self._http, self._process = self._client(), os.getpid()

    def _client(self) -> httpx2.Client:
        return httpx2.Client(
            base_url=f"{self.url}/v1",
            headers=self._headers,
            verify=self._tls or True,
            trust_env=not self._direct,
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
        )

    def unreachable(self, error: object) -> StateError:
        said, hint = printable(str(error)).rstrip("."), "Is `pinfold serve` running?"
        if "CERTIFICATE_VERIFY_FAILED" in said:
            hint = "If a private CA signed its certificate, set SSL_CERT_FILE to that CA's."
        elif isinstance(error, httpx2.RemoteProtocolError | httpx2.ReadError) and not self._tls:
            hint += " If it has TLS, its address starts with https://."
        return StateError(f"no answer from {self.url}: {said}. {hint}", "server_unreachable")

    @contextmanager
    def stream(
        self, method: str, path: str, content: str | Iterable[bytes] | None = None, **query: Any
    ) -> Iterator[httpx2.Response]:
        """Text is JSON. The reply is a good one, whose body has not been read."""
        if self._process != os.getpid():  # A forked child must not speak on its parent's sockets.
            self._http, self._process = self._client(), os.getpid()
        try:
            with self._http.stream(
                method,
                path,
                content=content,
                headers={"Content-Type": "application/json"} if isinstance(content, str) else None,
                params={name: value for name, value in query.items() if value is not None},
            ) as reply:
                if reply.status_code >= 300:
                    raise refusal(reply.status_code, reply.read(), reply.headers.get(CLASS_HEADER))
                yield reply
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise self.unreachable(error) from None

    def request(self, method: str, path: str, body: object = None, **query: Any) -> bytes:
        with self.stream(
            method, path, None if body is None else json.dumps(body), **query
        ) as reply:
            return reply.read()

    def call(self, method: str, path: str, body: object = None, **query: Any) -> Any:
        content = self.request(method, path, body, **query)
        try:
            return json.loads(content or "null")
        except ValueError:
            raise refusal(200, b"") from None

    def websocket(self, path: str, subprotocol: str | None = None) -> ClientConnection:
        try:
            return connect(
                f"ws{self.url.removeprefix('http')}/v1{path}",
                ssl=self._tls,
                additional_headers=self._headers,
                subprotocols=[Subprotocol(subprotocol)] if subprotocol else None,
                compression=None,
                proxy=None if self._direct else True,
                open_timeout=None,
                ping_timeout=None,  # A reader that is behind holds back the answer to a ping.
                close_timeout=1,
                max_size=2 * frames.MAX_MESSAGE,
            )
        except InvalidStatus as error:
            reply = error.response
            raise refusal(reply.status_code, reply.body, reply.headers.get(CLASS_HEADER)) from None
        except (OSError, WebSocketException) as error:
            raise self.unreachable(error) from None

    def close(self) -> None:
        self._http.close()
