"""A network on a server."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from pinfold.backends.remote.handle import delete
from pinfold.backends.remote.transport import Transport, path_of
from pinfold.spec.errors import InvalidError, StateError
from pinfold.spec.joins import NOT_STARTED, Member


class RemoteNetworkHandle:
    """`obtain` makes or finds it, and gives its row."""

    def __init__(self, transport: Transport, obtain: Callable[[], dict[str, Any]]) -> None:
        self.id = self.subnet = ""
        self._transport, self._obtain = transport, obtain
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._closed = False

    def _require_open(self) -> None:
        if self._closed:
            raise StateError("the network is closed", "network_not_found")

    @property
    def _path(self) -> str:
        return "/pinfold" + path_of("networks", self.id)

    def start(self) -> None:
        with self._lock:
            self._require_open()
            if not self.id:
                row = self._obtain()
                self.id, self.subnet = row["id"], row["subnet"]

    def members(self) -> list[Member]:
        self._require_open()
        if not self.id:
            raise InvalidError(NOT_STARTED, "network_not_started")
        rows = self._transport.call("GET", self._path)["members"]
        return [Member(row["sandboxId"], row["address"], tuple(row["names"])) for row in rows]

    def close(self) -> None:
        if self._process == os.getpid():  # A forked child may use it, but it stays its parent's.
            with self._lock:
                if self.id and not self._closed:
                    delete(self._transport, self._path)
                self._closed = True
