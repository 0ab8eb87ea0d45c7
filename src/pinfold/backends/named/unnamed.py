"""Lets other commands reach a plain `pinfold run`. Few ever do, so it imports little."""

from __future__ import annotations

import _socket
import _thread
import marshal
import os
import time
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING

from pinfold.backends.named import locations
from pinfold.host import wire

if TYPE_CHECKING:
    from pinfold.backends.local.handle import LocalHandle


class ControlSocket:
    """Its directory is in the keeper's, and so goes even if this process is killed."""

    def __init__(self, handle: LocalHandle, command: list[str]) -> None:
        instance, now = handle.instance, time.time()
        self._handle = handle
        self._folder = f"{os.path.dirname(instance.scratch)}/{locations.PLAIN}{handle.id}"
        self._listener: _socket.socket | None = None
        stored = {
            "id": handle.id,
            "created": now,
            "settings": {"image": handle.spec.image, "workspace": instance.layout.source},
            "entrypoint": {"command": command[:1]},  # Its arguments may be secret.
        }
        with suppress(OSError, RuntimeError):  # The command matters more than being found.
            os.mkdir(self._folder, 0o700)
            with open(f"{self._folder}/about.1", "wb") as file:
                marshal.dump((stored, {"started": now, "pid": instance.machine.pid}), file, 4)
            self._listener = locations.listen(f"{self._folder}/socket")
            _thread.start_new_thread(self._accept, ())

    def _accept(self) -> None:
        with suppress(OSError, RuntimeError):
            while True:
                fd = self._listener._accept()[0]  # type: ignore[union-attr]
                _thread.start_new_thread(self._serve, (_socket.socket(fileno=fd),))

    def _serve(self, sock: _socket.socket) -> None:
        with suppress(OSError):
            if not sock.recv(1, _socket.MSG_PEEK):  # It only looked whether anybody listens.
                return sock.close()
        from pinfold.backends.named.served import Served, serve

        return serve(sock, lambda _: nullcontext(Served(self._handle)))

    def close(self) -> None:
        if self._listener:
            wire.hang_up(self._listener)
        with suppress(OSError):
            for name in os.listdir(self._folder):
                os.unlink(f"{self._folder}/{name}")
            os.rmdir(self._folder)
