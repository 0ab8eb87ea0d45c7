"""A client that is attached to a process: its output in frames, and its input."""

from __future__ import annotations

import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from pinfold.api.docker.http import Exchange
from pinfold.backends.local.channel import LocalChannel
from pinfold.concurrency.waiting import drive
from pinfold.protocol import ops
from pinfold.spec.errors import PinfoldError

R = TypeVar("R")
LOOK_AGAIN = 0.5  # How soon a request that only waits notices that its client has gone.
_BACKLOG = 64


def stream_kind(terminal: bool) -> str:
    return f"application/vnd.docker.{'raw' if terminal else 'multiplexed'}-stream"


def framed(stream: int, data: bytes, terminal: bool) -> bytes:
    return data if terminal else struct.pack(">BxxxI", stream, len(data)) + data


def ask(channel: LocalChannel, request: ops.Request[R]) -> R:
    with channel.open(request) as stream:
        return drive(stream.result())


class Reader:
    """Output on its way to a client. A client that does not read holds the process up."""

    def __init__(self, streams: set[int], terminal: bool) -> None:
        self._streams, self._terminal = streams, terminal
        self._changed = threading.Condition()
        self._queue: deque[bytes] = deque()
        self._hurried = self._ended = False

    def put(self, stream: int, data: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._queue) < _BACKLOG or self._hurried)
            if stream in self._streams and not self._ended:
                self._queue.append(framed(stream, data, self._terminal))
                self._changed.notify_all()

    def hurry(self, ended: bool = False) -> None:
        """The process is being ended, so little more can come, and none of that may wait."""
        with self._changed:
            self._hurried, self._ended = True, self._ended or ended
            self._changed.notify_all()

    def deliver(self, exchange: Exchange, is_over: Callable[[], bool]) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._queue or self._ended, LOOK_AGAIN)
                    data, ended = b"".join(self._queue), self._ended
                    self._queue.clear()
                    self._changed.notify_all()
                if data:
                    exchange.write(data)
                if ended or is_over() or exchange.is_gone:
                    return
        finally:
            self.hurry(ended=True)


def feed(
    exchange: Exchange,
    process: Callable[[], tuple[LocalChannel, bytes]],
    closes: bool,
    escape: bytes = b"",
    escaped: Callable[[], object] = int,
) -> None:
    """Pass the client's input on, from a new thread. `process` waits until there is one.

    Nothing joins the thread, since what a client sent before it went must still arrive. It ends
    with that input, or with the process.
    """

    def run() -> None:
        with suppress(OSError, PinfoldError):
            channel, id = process()
            held = b""
            while True:
                data = held + (new := exchange.read_raw())
                if escape and data == escape:
                    escaped()
                    return
                held = data if new and escape.startswith(data) else b""
                if not held and (data or closes):
                    fields: ops.Input = {"process": id, "close": closes and not new}
                    with channel.open(ops.INPUT(fields)) as stream:
                        drive(stream.write(data))
                        stream.end_input()
                        drive(stream.result())
                if not new:
                    return

    threading.Thread(target=run, daemon=True).start()
