"""From a connection to the routes, and from errors to Docker's answers."""

from __future__ import annotations

import _socket
import re
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import h11

from pinfold.api.docker import lifecycle
from pinfold.api.docker.engine import Call, Engine, Handler, SocketPolicy, routes, users_engine
from pinfold.api.docker.http import API_VERSION, OLDEST_API, ApiError, bad, new_connection
from pinfold.backends.local.unix_sockets import Acceptor
from pinfold.backends.named import settings
from pinfold.host import wire
from pinfold.host.state import state_dir
from pinfold.images.endpoints import Route
from pinfold.spec.errors import InvalidError, PinfoldError, printable

if TYPE_CHECKING:
    from pinfold.api.docker.engine import Using

MAX_DOCKER_CONNECTIONS = 1024
_PARTS = "system containers creating streams archives usage images building networks volumes"
_STATUSES = {
    404: ("sandbox_not_found", "image_not_found", "network_not_found"),
    409: ("sandbox_running", "sandbox_stopped", "sandbox_paused", "sandbox_busy", "image_in_use"),
    401: ("registry_auth",),
    400: ("image_name_invalid", "image_name_reserved", "image_ambiguous", "layer_corrupt"),
}


@cache
def _table() -> list[tuple[re.Pattern[str], Handler, tuple[str, ...]]]:
    for part in _PARTS.split():
        import_module(f"{__package__}.{part}")
    return [
        (re.compile(key.replace("{}", "([^/]+)").replace("{*}", "(.+)") + "/?"), *routes[key])
        for key in sorted(routes, key=lambda key: "{" in key)
    ]


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def _dispatch(call: Call) -> None:
    prefix = re.match(r"/v([0-9]{1,3}\.[0-9]{1,3})(?=/)", call.path)
    call.version = _numbers(version := prefix[1] if prefix else API_VERSION)
    if call.version > _numbers(API_VERSION):
        raise bad(
            f"client version {version} is too new. Maximum supported API version is {API_VERSION}"
        )
    if call.version < _numbers(OLDEST_API):
        raise bad(
            f"client version {version} is too old. Minimum supported API version is {OLDEST_API}"
        )
    asked = f"{call.method} {call.path[prefix.end() if prefix else 0 :]}"
    for pattern, handler, parameters in _table():
        if found := pattern.fullmatch(asked):
            call.require_only(parameters)
            value = handler(call, *found.groups())
            if not call.is_begun:
                call.answer(204 if value is None else 200, value)
            return
    message = f"page not found: Pinfold does not serve {printable(asked, 200)}"
    raise ApiError(404, "not_found", message)


def _status(error: Exception) -> int:
    if isinstance(error, ApiError):
        return error.status
    code = getattr(error, "code", "")
    usual = 400 if isinstance(error, InvalidError) else 500
    return next((status for status, codes in _STATUSES.items() if code in codes), usual)


def _answer(call: Call) -> bool:
    """Whether the connection can take another request."""
    try:
        if not call.receive():
            return False
        _dispatch(call)
    except h11.RemoteProtocolError as error:
        if not call.is_begun:
            call.answer(error.error_status_hint, {"message": "this is not valid HTTP"})
        return False
    except ConnectionError:
        return False
    except Exception as error:
        expected = isinstance(error, PinfoldError)
        message = str(error) if expected else f"this is a fault in Pinfold: {error!r}"
        if not call.is_begun:
            call.answer(_status(error), {"message": message})
        elif call.is_telling:
            call.tell({"errorDetail": {"message": message}, "error": message})
        else:
            return False  # Cut short, it cannot be taken for whole.
    return call.finish()


def listen(listener: socket.socket, engine: Engine, terms: Callable[[], SocketPolicy]) -> Acceptor:
    def serve(sock: socket.socket) -> None:
        connection = new_connection()
        with suppress(h11.ProtocolError):
            while True:
                call = Call(sock, connection)
                call.engine, call.find_terms = engine, terms
                if not _answer(call):
                    break
        sock.shutdown(socket.SHUT_RDWR)  # A thread may be waiting for its input.

    _table()
    return Acceptor(listener, serve, MAX_DOCKER_CONNECTIONS)


def serve_user(
    sock: _socket.socket,
    fds: list[int],
    using: Using,
    imposed: dict[str, Any],
    secrets: dict[str, str],
    environ: dict[str, str],
    path: str,
) -> None:
    """The daemon's service for `pinfold docker`. It lasts as long as the connection."""
    terms = SocketPolicy(settings.to_spec(imposed, secrets), Route(environ), path)
    engine = users_engine(state_dir(), using)
    with closing(listen(socket.socket(fileno=fds[0]), engine, lambda: terms)):
        lifecycle.recover(engine, terms)
        wire.send(sock, ("ok", (True, [])))
        wire.receive(sock)
