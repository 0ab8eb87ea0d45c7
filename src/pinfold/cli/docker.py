"""`pinfold docker`: a socket for Docker's clients, which the daemon serves while this runs."""

from __future__ import annotations

import _socket
import os
import signal
import socket
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import click

from pinfold.api.docker import client_env
from pinfold.cli.flags import given, run_option
from pinfold.cli.messages import say
from pinfold.spec.errors import HostError, InvalidError, StateError, printable
from pinfold.spec.sandbox import make_spec, require_linux

_IMPOSED = """
    network allow allow-subdomains deny allow-private secret audit runtime memory cpus pids disk
"""
MAX_SOCKET_PATH = 107  # The kernel's.
_SERVICE = "pinfold.api.docker.server:serve_user"
_FOR_OTHER_ENGINES = ("DOCKER_CONTEXT", "DOCKER_TLS_VERIFY", "DOCKER_TLS", "DOCKER_CERT_PATH")


@click.command(
    params=[*map(run_option, _IMPOSED.split())], context_settings={"allow_interspersed_args": False}
)
@click.option(
    "--socket",
    "path",
    type=click.Path(),
    metavar="PATH",
    help="Serve Docker's API on this socket until stopped.",
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def docker(path: str | None, command: tuple[str, ...], **flags: Any) -> None:
    """Run a Docker client against Pinfold, with no Docker engine.

    The flags are imposed on every container and build. By default, those reach the internet, but
    no private address. Containers outlive the command.

    \b
    Examples:
      pinfold docker -- docker compose up --wait
      pinfold docker --allow example.com --memory 2G -- pytest
    """
    if not (path or command):
        raise click.UsageError("give a COMMAND, or --socket")
    require_linux()
    from pinfold.backends.named import settings as stored
    from pinfold.cli import settings as read

    arguments = read.as_arguments(given(flags))
    if not arguments.keys() & {"network", "allow", "allow_subdomains"}:
        arguments["network"] = "open"
    if (spec := make_spec(**arguments)).network and spec.network.mode == "host":
        raise InvalidError("containers cannot have the host's network")
    stored.require_reachable(spec, spec.vault)
    with ExitStack() as held:
        if not path:
            fits = len(os.fsencode(tempfile.gettempdir())) < MAX_SOCKET_PATH - 30
            folder = tempfile.TemporaryDirectory(prefix="pinfold-", dir=None if fits else "/tmp")
            path = f"{held.enter_context(folder)}/docker.sock"
        path = os.path.abspath(path)
        daemon = held.enter_context(_served(path, *stored.to_store(spec)))
        status = _run(command, path) if command else _wait(daemon, path)
    raise SystemExit(status)


def _listener(path: str) -> socket.socket:
    from pinfold.backends.named import locations

    if len(os.fsencode(path)) > MAX_SOCKET_PATH:
        raise InvalidError(f"a socket's path has at most {MAX_SOCKET_PATH} bytes")
    with suppress(FileNotFoundError):
        if other := locations.connect(path):
            other.close()
            raise HostError(f"something already serves {printable(path)}")
        if stat.S_ISSOCK(os.lstat(path).st_mode):
            os.unlink(path)
    former = os.umask(0o177)
    try:
        return socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise HostError(
            f"cannot serve {printable(path)}: {os.strerror(error.errno or 0)}"
        ) from None
    finally:
        os.umask(former)


@contextmanager
def _served(
    path: str, imposed: dict[str, Any], secrets: dict[str, str]
) -> Iterator[_socket.socket]:
    from pinfold.backends.named import rpc
    from pinfold.host import wire
    from pinfold.host.state import state_dir

    arguments = {"function": _SERVICE, "path": path, "imposed": imposed, "secrets": secrets}
    arguments["environ"] = dict(os.environ)
    with ExitStack() as held:
        with _listener(path) as listener:
            held.callback(os.unlink, path)
            for last in (False, True):
                held.callback(wire.hang_up, daemon := rpc.daemon(state_dir()))
                rpc.send(daemon, "", "service", arguments, [listener.fileno()])
                try:
                    rpc.answer(daemon)
                    break
                except StateError as error:  # It may have been about to exit.
                    if last or error.code != "sandbox_lost":
                        raise
        yield daemon


def _run(command: tuple[str, ...], path: str) -> int:
    env = {name: value for name, value in os.environ.items() if name not in _FOR_OTHER_ENGINES}
    env |= client_env(path)
    try:
        process = subprocess.Popen(command, env=env, close_fds=False)
    except OSError as error:
        say(f"cannot run {printable(command[0])}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    for number in (signal.SIGINT, signal.SIGQUIT):  # The terminal sends these to the command too.
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: process.send_signal(number))
    status = process.wait()
    return status if status >= 0 else 128 - status


def _wait(daemon: _socket.socket, path: str) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        say(f"serving; use DOCKER_HOST=unix://{printable(path)}")
        daemon.recv(1)
    except KeyboardInterrupt:
        return 0
    raise StateError("the daemon has ended, and the containers with it", "sandbox_lost")
