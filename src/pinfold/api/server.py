"""The server's process: its socket, its signals, and how another process stops it."""

from __future__ import annotations

import asyncio
import fcntl
import gc
import logging
import os
import resource
import select
import signal
import socket
import ssl
import struct
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

import uvloop

from pinfold.api import logs, roles
from pinfold.backends.local import hosting
from pinfold.host.state import write_whole
from pinfold.kernel.process import pidfd_open, pidfd_send_signal
from pinfold.runtimes.base import runtime_named
from pinfold.service.core import Service, open_store, record_stop, server_folder
from pinfold.service.settings import ServerSettings
from pinfold.service.tenants.keys import Keys
from pinfold.service.tenants.tokens import Signer
from pinfold.spec.errors import HostError, InvalidError, printable
from pinfold.spec.network import format_endpoint
from pinfold.spec.sandbox import check_runtime

log = logging.getLogger("pinfold.server")

_STOP_SECONDS = 30
# A thread that computes, as for a diff, keeps the GIL this long after each system call of the loop.
_SWITCH_SECONDS = 0.0005
_FLOCK = "hhqqi4x"  # struct flock


def serve(settings: ServerSettings, say: Callable[[str], None]) -> None:
    """Run until SIGTERM or SIGINT. A replica writes no file and starts no process."""
    _check_tls(settings)
    keys = Keys(settings, "" if settings.role else server_folder())
    with ExitStack() as stack:
        listeners = [stack.enter_context(_listen(settings.host, settings.port))]
        if settings.role == "node":
            listeners.append(stack.enter_context(_listen(settings.host, settings.peer_port)))
        if settings.role != "api":
            runtime_named(check_runtime(settings.runtime)).require()
            hosting.begin()
            lock = stack.enter_context(open(f"{server_folder()}/lock", "w"))
            fcntl.lockf(lock, fcntl.LOCK_EX)  # The kernel tells `stop` who holds this kind.
        # After the keeper has started, so that sandboxes do not inherit it.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        stack.enter_context(logs.to_stderr(settings.log_level))
        store = stack.enter_context(closing(open_store(settings)))
        signer = Signer(asyncio.run(store.secret()))
        uvloop.run(_run(Service(settings, keys, signer, store), listeners, say))


async def _run(
    service: Service, listeners: list[socket.socket], say: Callable[[str], None]
) -> None:
    settings = service.settings
    places = [format_endpoint(*listener.getsockname()[:2]) for listener in listeners]
    url = f"{'https' if settings.tls_cert else 'http'}://{places[0]}"
    async with service.running():
        role = roles.ROLES[settings.role](service, listeners)
        facts = {"url": url, "key_file": service.keys.own_file, "pid": os.getpid()}
        log.info("listening", extra=facts | {"sandboxes": len(service.lifecycle.managed)})
        if settings.role is None:
            _publish(url)
        if settings.role == "node":
            say(f"the node {service.store.node} takes replicas' requests on {places[1]}")
        say(f"serving on {url}")
        if settings.role != "node":
            say(f"the console is at {url}/console")
        if service.keys.own_file:
            say(f"the API key is in {printable(service.keys.own_file)}")
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.freeze()  # Or every full collection would walk all of the frameworks' objects.
        await role.serve()
        if settings.role is None:
            _unpublish()
        if running := len(service.lifecycle.managed):
            say(f"sandboxes running: {running}. They stay until `pinfold serve --stop`.")


def _publish(url: str) -> None:
    """Tell this user's commands where the server is."""
    local = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    write_whole(f"{server_folder()}/url", f"{local}\n".encode())


def _unpublish() -> None:
    with suppress(FileNotFoundError):
        os.unlink(f"{server_folder()}/url")


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, ValueError) as error:
        why = os.strerror(n) if (n := getattr(error, "errno", 0) or 0) > 0 else "no such address"
        place = printable(format_endpoint(host, port))
        message = f"cannot listen on {place}: {why}. Give another --host or --port."
        raise HostError(message, "cannot_listen") from None


def _check_tls(settings: ServerSettings) -> None:
    if settings.tls_cert:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            wrong = "they are not a PEM certificate and its unencrypted key"
            why = wrong if isinstance(error, ssl.SSLError) else error.strerror
            files = printable(f"{settings.tls_cert} and {settings.tls_key}")
            raise InvalidError(f"cannot use {files}: {why}", "config_invalid") from None


def stop() -> bool:
    """End the server, the keeper and every sandbox. False if none of them was running."""
    served = _end_server()
    kept = hosting.stop()
    _unpublish()
    asyncio.run(record_stop())
    return served or kept


def _end_server() -> bool:
    with open(f"{server_folder()}/lock", "a") as lock:
        asked = struct.pack(_FLOCK, fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        kind, *_, pid = struct.unpack(_FLOCK, fcntl.fcntl(lock, fcntl.F_GETLK, asked))
    if kind == fcntl.F_UNLCK:
        return False
    if pid <= 0:
        raise HostError("the server runs in another container; stop it there", "server_running")
    with suppress(ProcessLookupError), open(pidfd_open(pid), "rb") as process:
        for number in (signal.SIGINT, signal.SIGKILL):  # With SIGTERM, a node would drain.
            pidfd_send_signal(process.fileno(), number)
            if select.select([process], [], [], _STOP_SECONDS)[0]:
                break
    return True
