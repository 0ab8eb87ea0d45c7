"""The one background thread that serves every gateway and published port of this process."""

from __future__ import annotations

import asyncio
import os
import selectors
import socket
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_THREAD = "pinfold-egress"
_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
# A forked child shares its parent's epoll set, and collecting the loop would edit that set.
_inherited: list[asyncio.AbstractEventLoop | None] = []


def _forget() -> None:
    global _lock, _loop
    _inherited.append(_loop)
    _lock, _loop = threading.Lock(), None


os.register_at_fork(after_in_child=_forget)


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the shared thread, from any other, and wait for it."""
    global _loop
    with _lock:
        if _loop is None:
            try:
                selector = selectors.DefaultSelector()
                for end in socket.socketpair():  # A loop that fails half made complains of it.
                    end.close()
                _loop = asyncio.SelectorEventLoop(selector)
            except OSError:
                work.close()
                raise
            threading.Thread(target=_loop.run_forever, name=_THREAD, daemon=True).start()
        loop = _loop
    return asyncio.run_coroutine_threadsafe(work, loop).result()


def run_to_close(work: Coroutine[Any, Any, None]) -> None:
    """`run` for a finalizer, which may be called on the shared thread, or after it has stopped."""
    if sys.is_finalizing():
        work.close()
    elif _loop is not None and threading.current_thread().name == _THREAD:
        asyncio.run_coroutine_threadsafe(work, _loop)
    else:
        run(work)


async def in_thread(function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a stuck call delays neither other sandboxes nor our exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="pinfold-egress-call", daemon=True).start()
    return await asyncio.wrap_future(future)


async def stop(*tasks: asyncio.Task[Any]) -> None:
    """Cancel tasks and wait until they have let go of their sockets."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Listener:
    """Owns a listening socket, and hands each connection to `accepted`. Use it on the loop."""

    def __init__(self, sock: socket.socket, accepted: Callable[[socket.socket], None]) -> None:
        self._sock, self._accepted = sock, accepted
        self._loop = asyncio.get_running_loop()
        sock.setblocking(False)
        self._watch()

    def _watch(self) -> None:
        if self._sock.fileno() >= 0:
            self._loop.add_reader(self._sock.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._sock.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            # Out of descriptors. The socket stays readable, so trying again at once would spin.
            self._loop.remove_reader(self._sock.fileno())
            self._loop.call_later(0.1, self._watch)
            return
        self._accepted(connection)

    def close(self) -> None:
        self._loop.remove_reader(self._sock.fileno())
        with suppress(OSError):
            # A forked child may hold a copy, which would keep the port after a mere close.
            self._sock.shutdown(socket.SHUT_RDWR)
        self._sock.close()
