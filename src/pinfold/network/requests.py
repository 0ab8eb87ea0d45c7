"""Where an HTTP request is going, if that is beyond doubt. No I/O.

h11 accepts several requests that two servers could read in two ways. They are refused here.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import h11

from pinfold.network.refusal import malformed, oversized
from pinfold.network.sniff import MAX_HEAD
from pinfold.spec.errors import InvalidError
from pinfold.spec.network import SCHEME_PORTS, parse_endpoint, split_url


class Destination(NamedTuple):
    """What the request says. `scheme` is None unless it gave a whole URL."""

    scheme: str | None
    host: str | None
    port: int | None
    path: bytes


def header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> bytes | None:
    values = [value for each, value in headers if each.lower() == name]
    return b", ".join(values) if values else None


def _endpoint(text: str) -> tuple[str, int | None]:
    try:
        return parse_endpoint(text)
    except InvalidError:
        raise malformed("its host is not a plain name or address") from None


def destination(request: h11.Request) -> Destination:
    if len(request.target) + sum(len(n) + len(v) + 4 for n, v in request.headers) > MAX_HEAD:
        raise oversized("The request's head", MAX_HEAD)
    if request.http_version not in (b"1.0", b"1.1"):
        raise malformed("it is not HTTP/1.0 or HTTP/1.1")
    if header(request.headers, b"transfer-encoding") is not None and (
        header(request.headers, b"content-length") is not None or request.http_version == b"1.0"
    ):
        raise malformed("its length is given in two ways")
    named = header(request.headers, b"host")
    host, port = (None, None) if named is None else _endpoint(named.decode("latin-1"))
    target = request.target.decode("latin-1")
    if request.method == b"CONNECT":
        scheme, path = None, ""
        stated, stated_port = _endpoint(target)
        if stated_port is None:
            raise malformed("CONNECT needs a port")
        if header(request.headers, b"transfer-encoding") or int(
            header(request.headers, b"content-length") or 0
        ):
            raise malformed("CONNECT has no body")
    elif url := split_url(target):
        scheme, authority, path = url
        if scheme not in SCHEME_PORTS:
            raise malformed("its URL is not http or https")
        stated, stated_port = _endpoint(authority)
        stated_port = stated_port or SCHEME_PORTS[scheme]
        path = path if path.startswith("/") else "/" + path
    elif target.startswith("/") or (target == "*" and request.method == b"OPTIONS"):
        return Destination(None, host, port, request.target)
    else:
        raise malformed("its target is neither a path nor a URL")
    if host not in (None, stated) or port not in (None, stated_port):
        raise malformed("its target and its Host header disagree")
    return Destination(scheme, stated, stated_port, path.encode("latin-1"))
