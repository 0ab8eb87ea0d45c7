"""The daemon: it holds the named sandboxes that run, with their gateways and secrets.

A client starts it when nobody serves a sandbox, and it exits soon after the last one has stopped.
It has an ordinary keeper, so if it is killed, its sandboxes stop as any caller's do.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import fcntl
import os
import select
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pinfold.backends.named import background, locations, notices, rpc, upgrades
from pinfold.backends.named.resident import STOP_SECONDS, Resident
from pinfold.backends.named.served import serve
from pinfold.host.state import state_dir
from pinfold.kernel.atfork import FileLock
from pinfold.spec.errors import PinfoldError, StateError

LINGER_SECONDS = 2  # So that a script's next command finds it.


class Daemon:
    def __init__(self, listener: _socket.socket, address: str) -> None:
        self._listener, self._address = listener, address
        self._state = state_dir()
        self._lock = threading.Lock()
        self._residents: dict[str, Resident] = {}
        self._users: dict[str, int] = {}
        self._connections = 0
        self._ending = False
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    @contextmanager
    def using(self, id: str) -> Iterator[Resident]:
        """A sandbox stays loaded while it is used or runs."""
        with self._lock:
            if self._ending:
                raise StateError("the daemon is exiting", rpc.ELSEWHERE)
            if not locations.is_id(id):
                raise locations.not_found(id)
            if id not in self._residents:
                self._residents[id] = Resident(self._state, id, self._address, self.using)
            self._users[id] = self._users.get(id, 0) + 1
            resident = self._residents[id]
        try:
            yield resident
        finally:
            with self._lock:
                self._users[id] -= 1
                if not (self._users[id] or resident.is_launched):
                    del self._users[id]
                    self._residents.pop(id).unload()
                    self._nudge()

    def _nudge(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._wake, b"\0")

    def _serve(self, sock: _socket.socket) -> None:
        try:
            serve(sock, self.using)
        finally:
            with self._lock:
                self._connections -= 1
            self._nudge()

    def _accept(self) -> None:
        try:
            sock = _socket.socket(fileno=self._listener._accept()[0])  # type: ignore[attr-defined]
        except OSError:  # No descriptor is left, for now.
            select.select([], [], [], 0.05)
            return
        with self._lock:
            self._connections += 1
        try:
            threading.Thread(target=self._serve, args=(sock,), daemon=True).start()
        except RuntimeError:
            sock.close()
            with self._lock:
                self._connections -= 1

    def run(self) -> None:
        _signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGTERM, lambda *_: None)
        while True:
            idle = not (self._residents or self._connections)
            patience = LINGER_SECONDS if idle else None
            ready = select.select([self._listener.fileno(), self._woken], [], [], patience)[0]
            if not ready or (
                self._woken in ready and _signal.SIGTERM in os.read(self._woken, 4096)
            ):
                return self._end()
            if self._listener.fileno() in ready:
                self._accept()

    def _end(self) -> None:
        with self._lock:
            self._ending = True
        with suppress(OSError), FileLock(os.path.dirname(self._address), fcntl.LOCK_EX):
            os.unlink(self._address)
        self._listener.close()
        threads = [threading.Thread(target=_stop, args=[r]) for r in [*self._residents.values()]]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        background.finish(STOP_SECONDS)


def _stop(resident: Resident) -> None:
    with suppress(PinfoldError, OSError):
        resident.end_run(STOP_SECONDS)


def run(listener: int, address: str) -> None:
    notices.divert_warnings()
    upgrades.watch()
    Daemon(_socket.socket(fileno=listener), address).run()
