"""Requests to whoever serves a sandbox, and starting a daemon if nobody does.

Each request has a connection of its own, and is `(VERSION, id, verb, arguments)`. It is answered
with `(value, notices)` or with an error, in the framing of `host.wire`. A later release may ask a
daemon that is still running, so a verb keeps its meaning for as long as `VERSION` stays.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import fcntl
import os
import sys
import time
import warnings

from pinfold.backends.named import locations
from pinfold.concurrency.cancellation import Cancellable
from pinfold.host import staged_python, wire
from pinfold.kernel.atfork import FileLock, no_fork
from pinfold.kernel.paths import Fd
from pinfold.kernel.spawn import posix_spawn
from pinfold.spec.errors import HostError, PinfoldWarning, StateError, raise_if_exhausted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

VERSION = 1
ELSEWHERE = "sandbox_busy"  # Another process has its lock. Nothing was done.
TOLD = "!"  # On a channel, before an op's name: the request is as for `Channel.tell`.
LISTENER_FD = 3
_PATIENCE = 60
_BOOT = "import sys; sys.path += sys.argv[2:]; from pinfold.backends.named.boot import main; main()"
# A daemon has no others, so that no caller's secrets stay in it.
_DECIDING = ("HOME", "XDG_CONFIG_HOME", "PINFOLD_CGROUP", "PINFOLD_RUNSC")
_HELPFUL = ("PATH", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS", "LANG", "LC_ALL", "LC_CTYPE")


def _environment(names: Sequence[str]) -> dict[str, str]:
    files = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
    return {name: os.environ[name] for name in (*names, *files) if name in os.environ}


def build() -> str:
    """It changes when Pinfold or Python is installed anew."""
    return staged_python.stamp([f"{staged_python.SOURCE}/__init__.py"])


def daemon_address(state: str) -> str:
    """Callers share a daemon only if it would give their sandboxes what they have themselves.

    So one in a network namespace with no route out never gets a gateway that has a route.
    """
    from _blake2 import blake2s

    spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt", "user", "pid")]
    with open("/proc/self/status", "rb") as file:
        kept = (b"Umask", b"Gid", b"Groups", b"NoNewPrivs", b"Seccomp", b"Cpus_allowed:")
        process = [line for line in file if line.startswith(kept)]
    facts = repr([VERSION, build(), sys.executable, spaces, process, _environment(_DECIDING)])
    return f"{state}/daemons/{blake2s(facts.encode(), digest_size=8).hexdigest()}"


def daemon(state: str) -> _socket.socket:
    """A connection to the caller's daemon, which is started if need be."""
    if sock := locations.connect(address := daemon_address(state)):
        return sock
    try:
        os.makedirs(f"{state}/daemons", 0o700, exist_ok=True)
        with FileLock(f"{state}/daemons", fcntl.LOCK_EX), no_fork:
            if sock := locations.connect(address):
                return sock
            if os.path.lexists(address):
                os.unlink(address)
            listener = locations.listen(address)
            try:
                sock = locations.connect(address)
                _spawn(state, address, listener)
            finally:
                listener.close()
    except OSError as error:
        raise_if_exhausted(error)
        message = f"cannot start the daemon in {state}: {error.strerror}"
        raise HostError(message, "state_unusable") from None
    assert sock
    return sock


def _spawn(state: str, address: str, listener: _socket.socket) -> None:
    # Not the current directory or the script's, which a sandbox may be able to write.
    entries = sys.path if sys.flags.safe_path else sys.path[1:]
    search = [path for path in entries if path.startswith("/") and path.endswith("-packages")]
    flags = "-ISB" if sys.dont_write_bytecode else "-IS"
    argv = [sys.executable, flags, "-c", _BOOT, address, os.path.dirname(staged_python.SOURCE)]
    with Fd(fcntl.fcntl(listener, fcntl.F_DUPFD_CLOEXEC, LISTENER_FD + 1)) as copy:
        pid = posix_spawn(
            argv[0],
            argv + search,
            _environment(_DECIDING + _HELPFUL) | {"PINFOLD_HOME": state},
            file_actions=[
                (os.POSIX_SPAWN_DUP2, copy, LISTENER_FD),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0),
                (os.POSIX_SPAWN_DUP2, 0, 1),
                (os.POSIX_SPAWN_DUP2, 0, 2),
            ],
            setsid=True,
            setsigmask=(),
            setsigdef=(_signal.SIGCHLD, _signal.SIGTERM, _signal.SIGINT),
        )
    _thread.start_new_thread(_reap, (pid,))


def _reap(pid: int) -> None:
    try:
        os.waitpid(pid, 0)
    except ChildProcessError:
        pass  # The program reaps for itself.


def send(
    sock: _socket.socket, id: str, verb: str, arguments: dict[str, Any], fds: Sequence[int] = ()
) -> None:
    try:
        wire.send(sock, (VERSION, id, verb, arguments), fds)
    except ConnectionError:
        pass  # Reading the answer reports it.


def answer(sock: _socket.socket) -> tuple[Any, list[int]]:
    with Cancellable(lambda: sock.shutdown(_socket.SHUT_RDWR)):
        (value, notices), fds = wire.result(sock, "the process that held the sandbox")
    for notice in notices:
        warnings.warn(notice, PinfoldWarning, stacklevel=2)
    return value, fds


def begin(
    state: str, folder: str, verb: str, arguments: dict[str, Any], wake: bool = True
) -> tuple[_socket.socket, Any, list[int]]:
    """The connection, which is still open, and the answer.

    Without `wake`, a sandbox that nobody serves gives "sandbox_stopped".
    """
    deadline, id, deaths = time.monotonic() + _PATIENCE, locations.id_of(folder), 0
    while True:
        if (sock := locations.connect(f"{folder}/socket")) is None:
            if not wake or locations.is_plain(folder):
                raise StateError("the sandbox is not running", "sandbox_stopped")
            sock = daemon(state)
        accepted = False
        try:
            send(sock, id, verb, arguments)
            accepted = answer(sock)[0]  # A daemon that is about to exit accepts nothing.
            return sock, *answer(sock)
        except BaseException as error:
            wire.hang_up(sock)
            if accepted or not isinstance(error, StateError) or time.monotonic() > deadline:
                raise
            deaths += error.code == "sandbox_lost"
            if error.code not in (ELSEWHERE, "sandbox_lost") or deaths > 3:
                raise
        time.sleep(0.005)
