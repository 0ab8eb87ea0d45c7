"""The keeper's child that runs a sandbox's mirrors, so that they outlive a killed caller.

It listens on a socket in the sandbox's scratch folder. Whoever connects gets the new notices once
everything is in step, and may ask it to end.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import select
import time

from pinfold.kernel import process
from pinfold.kernel.libc import syscall
from pinfold.kernel.paths import Fd
from pinfold.rootfs.git.discovery import Guard
from pinfold.rootfs.git.mirror import Mirror

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

SYNC, END = b"s", b"e"
_SOCKET = "watcher"
_EVENTS = 0x8 | 0x40 | 0x80 | 0x100 | 0x200  # Written, moved from and to, created, deleted.
_POLL_SECONDS = 0.05  # For a file that is locked, and for all when inotify has no room.
_BURST_SECONDS = 1.0  # After so much work without rest, it takes a quarter of a CPU at most.
_MOST_NOTICES = 50


def few(notices: list[str]) -> list[str]:
    """As many as fit a message. A sandbox can provoke any number."""
    kept = [os.fsdecode(os.fsencode(notice)[:2000]) for notice in notices[:_MOST_NOTICES]]
    more = len(notices) - len(kept)
    return kept + [f"there are {more} more warnings about git's files"] * bool(more)


def _reach(folder: str, act: Callable[[str], None]) -> None:
    """A socket's path may be no longer than 107 bytes."""
    with Fd(os.open(folder, os.O_PATH)) as fd:
        act(f"/proc/self/fd/{fd}/{_SOCKET}")


def ask(folder: str, request: bytes, patience: float | None = None) -> list[str] | None:
    """The watcher's new notices, or None if it has gone. Raises TimeoutError if it is slow."""
    sock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        sock.settimeout(patience)
        _reach(folder, sock.connect)
        sock.send(request)
        answer = sock.recv(1 << 18)
    except (ConnectionError, FileNotFoundError):
        return None
    finally:
        sock.close()
    return marshal.loads(answer) if answer else None


def start(folder: str, mirrors: list[str], become_owner: Callable[[], None], staged: bool) -> int:
    """Fork the watcher. It ends when it is asked to, or with this process.

    Gives a pipe that closes when it ends, and has a byte if the sandbox must be stopped.
    """
    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    keeper = process.pidfd_open(os.getpid())
    pipe, alarm = os.pipe()
    try:
        if os.path.lexists(f"{folder}/{_SOCKET}"):  # That of one that was killed.
            os.unlink(f"{folder}/{_SOCKET}")
        _reach(folder, listener.bind)
        listener.listen(64)
        if os.fork() == 0:
            try:
                _signal.set_wakeup_fd(-1)
                _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
                _signal.signal(_signal.SIGTERM, _signal.SIG_IGN)  # The keeper ends it in order.
                if staged:
                    become_owner()
                process.close_all_but([listener.fileno(), keeper, alarm])
                process.prctl(process.PR_SET_NAME, b"pinfold-git")
                _Watcher(mirrors, alarm).serve(listener, keeper)
            finally:
                os._exit(0)
    except OSError:
        os.close(pipe)
        raise
    finally:
        listener.close()
        os.close(keeper)
        os.close(alarm)
    return pipe


class _Watcher:
    def __init__(self, folders: list[str], alarm: int) -> None:
        self._mirrors = [Mirror(folder) for folder in folders]
        self._guard = Guard([mirror.host for mirror in self._mirrors], alarm)
        self._due = set(self._mirrors)
        self._unwatched: set[Mirror] = set()
        self._watches: dict[int, Mirror] = {}
        try:
            self._inotify = syscall("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        except OSError:
            self._inotify = -1
        for mirror in self._mirrors:
            mirror.host.on_folder = mirror.inside.on_folder = self._watcher_for(mirror)

    def _watcher_for(self, mirror: Mirror) -> Callable[[int], None]:
        def watch(fd: int) -> None:
            try:
                path = b"/proc/self/fd/%d" % fd
                self._watches[syscall("inotify_add_watch", self._inotify, path, _EVENTS)] = mirror
            except OSError:
                self._unwatched.add(mirror)

        return watch

    def _read_events(self) -> None:
        try:
            events = os.read(self._inotify, 1 << 20)
        except OSError:
            return
        at = 0
        while at < len(events):
            watch, mask, _, length = memoryview(events)[at : at + 16].cast("i")
            if watch < 0:  # Some were lost.
                self._due.update(self._mirrors)
            elif mirror := self._watches.get(watch):
                self._due.add(mirror)
            if mask & 0x8000:  # The directory is gone.
                self._watches.pop(watch, None)
            at += 16 + length

    def _sync(self) -> None:
        self._read_events()
        self._due = {mirror for mirror in self._due | self._unwatched if mirror.sync()}

    def serve(self, listener: _socket.socket, keeper: int) -> None:
        poll = select.poll()
        for fd in (listener.fileno(), keeper, *[self._inotify] * (self._inotify >= 0)):
            poll.register(fd, select.POLLIN)
        debt = 0.0
        while True:
            started = time.monotonic()
            self._sync()
            worked = time.monotonic() - started
            if (debt := debt + worked) > _BURST_SECONDS:
                time.sleep(min(3 * worked, 1))
            waits = _POLL_SECONDS * 1000 if self._due or self._unwatched else None
            ready = dict(poll.poll(waits))
            debt = max(
                0.0, min(debt, 2 * _BURST_SECONDS) - (time.monotonic() - started - worked) / 3
            )
            if keeper in ready:
                return self._sync()
            if listener.fileno() in ready and self._answer(listener) == END:
                return None

    def _answer(self, listener: _socket.socket) -> bytes:
        sock = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
        request = b""
        try:
            sock.settimeout(1)
            request = sock.recv(1)
            self._sync()
            news = [notice for mirror in self._mirrors for notice in mirror.news()]
            sock.send(marshal.dumps(few(self._guard.news() + news)))
        except OSError:
            return request
        else:
            for mirror in self._mirrors:
                mirror.mark_told()
            return request
        finally:
            sock.close()
