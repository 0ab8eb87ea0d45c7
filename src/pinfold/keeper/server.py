"""The keeper: a small process that owns what would otherwise outlive a killed caller.

It starts sandboxes and tears them down, and runs jobs that need other namespaces. It has one
thread, so it can fork safely, and a child's parent-death signal means what it says. Slow work
is done in a child, so one sandbox never holds up another.

When its caller ends, however it ends, the keeper ends every sandbox and removes its own folder.
If the keeper itself is killed, the sandboxes die with it, and the next keeper sweeps up.

A server's keeper is *lasting*: it listens for the next server, and ends only when it has neither a
server nor a sandbox that it was told to keep. See lasting.py.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import fcntl
import gc
import os
import sys

from pinfold.host import wire
from pinfold.host.cgroups.discovery import find_parent
from pinfold.host.cgroups.parent import Parent
from pinfold.host.ids import Ids, become_root
from pinfold.keeper import cleanup
from pinfold.keeper.box import Box
from pinfold.keeper.supervisor import Launch, Supervisor
from pinfold.kernel import process
from pinfold.spec.errors import StateError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CONTROL_FD = 3
_LOCK_FD = 4
# Loaded here on first use, as loading it in each child would take longer than the work.
_SHARED = ("pinfold.network.netns",)
_RESERVED = {"launch": 64, "call": 8}


class KeeperServer:
    def __init__(self, folder: str, caller: int, label: str) -> None:
        self._folder, self._caller = folder, caller
        self._label = label  # Only a lasting keeper has one.
        self._loop = Supervisor()
        self._ids = self._loop.ids
        self._boxes: set[Box] = set()
        self._jobs: set[int] = set()
        self._copies: set[str] = set()
        self._parent: Parent | None = None
        self._given = _socket.socket(fileno=_CONTROL_FD)  # To the caller, or listening for one.
        self._given.setblocking(True)
        self._loop.private.add(self._given)
        self._control: _socket.socket | None = None if label else self._given
        self._ending = False

    def serve(self) -> None:
        wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for number in (_signal.SIGCHLD, _signal.SIGTERM):
            _signal.signal(number, lambda *_: None)
        self._loop.watch(wake, lambda: self._signalled(os.read(wake, 65536)))
        self._loop.watch(_CONTROL_FD, self._welcome if self._label else self._accept)
        if not self._label:
            self._watch_caller()
        if abandoned := cleanup.claim_abandoned(os.path.dirname(self._folder)):
            self._loop.fork(lambda: cleanup.sweep(abandoned, self._ids), None, lambda: None)
        while not self._ending or self._boxes or self._loop.children:
            self._loop.step()
        cleanup.sweep([self._folder], self._ids)

    def _welcome(self) -> None:
        sock = _socket.socket(fileno=self._given._accept()[0])  # type: ignore[attr-defined]
        peer = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        pid, uid, _ = memoryview(peer).cast("I")
        if uid != os.geteuid():
            sock.close()
            return
        self._forget_caller()
        self._caller, self._control = pid, sock
        self._loop.private.add(sock)
        self._loop.watch(sock.fileno(), self._accept)
        # What the last server was in the middle of. Listed now, before the next makes its own.
        names = {f"{self._folder}/{name}" for name in os.listdir(self._folder)}
        if strays := names - {box.scratch for box in self._boxes}:
            self._loop.fork(lambda: cleanup.remove_each(strays, self._ids), None, lambda: None)
        try:
            wire.send(sock, (self._label, self._folder, os.getpid()))
        except ConnectionError:
            pass

    def _forget_caller(self) -> None:
        if self._control:
            self._loop.unwatch(self._control.fileno())
            self._loop.private.remove(self._control)
            self._control.close()
            self._control = None
        for pid in self._jobs:
            os.kill(pid, _signal.SIGKILL)

    def _forget(self, box: Box) -> None:
        self._boxes.remove(box)
        if not (self._boxes or self._control):
            self._end()

    def _watch_caller(self) -> None:
        # The socket alone would not do: a process that the caller forked may hold it open.
        def gone() -> None:
            self._loop.unwatch(pidfd)
            self._end()

        try:
            pidfd = process.pidfd_open(self._caller)
        except ProcessLookupError:
            return self._end()
        return self._loop.watch(pidfd, gone)

    def _signalled(self, numbers: bytes) -> None:
        if _signal.SIGTERM in numbers:
            self._end()
        self._loop.reap()

    def _end(self) -> None:
        self._ending = True
        self._forget_caller()
        if self._given.fileno() >= 0:
            self._loop.unwatch(_CONTROL_FD)
            self._given.close()
        for box in list(self._boxes):
            box.stop(remove=True)
        for sock in self._loop.lifelines:
            sock.shutdown(_socket.SHUT_RDWR)  # Our children hold copies of it.

    def _accept(self) -> None:
        assert self._control
        try:
            abandoned, passed = wire.receive(self._control)
        except EOFError:
            return self._forget_caller() if any(box.key for box in self._boxes) else self._end()
        except OSError:  # The caller sees its socket close.
            return None
        if abandoned:  # A scratch folder, from a caller with no descriptor to ask on.
            return self._discard(abandoned)
        sock = _socket.socket(fileno=passed[0])
        sock.setblocking(True)
        fds: list[int] = []
        try:
            (verb, *arguments), fds = wire.receive(sock)
            # The last few are kept for running sandboxes, and for children, which inherit ours.
            most = self._loop.files[1] - min(self._loop.files[1] // 4, _RESERVED.get(verb, 0))
            if max([*passed, *fds]) >= most:
                raise wire.no_room()
            if verb == "launch":
                self._launch(Launch(self._loop, sock, arguments[0], arguments[1], fds[0]))
            elif verb == "prepare":
                self._cgroups()  # Finding them may move us, and must do so before we have a child.
                __import__(arguments[0], fromlist=["prepare"]).prepare(self._loop, *arguments[1:])
                sock.close()
            elif verb == "kept":
                wire.send(sock, ("ok", [box.key for box in self._boxes if box.key]))
                sock.close()
            elif verb == "take_over":
                next(box for box in self._boxes if box.key == arguments[0]).hand_over(sock)
            elif verb == "held":
                box = next(box for box in self._boxes if box.key == arguments[0])
                wire.send(sock, ("ok", None), box.held()[-arguments[1] :])
                sock.close()
            elif verb == "pidfd":
                boxes = (box for box in self._boxes if box.scratch == arguments[0])
                wire.send(sock, ("ok", None), [fd for box in boxes for fd in box.pidfds()])
                sock.close()
            else:
                role, module, name, args, options, search = arguments
                self._call(sock, role, module, name, ((*fds, *args), options), search)
        except Exception as error:
            wire.send_failure(sock, error)
            sock.close()
        finally:
            for fd in fds:
                os.close(fd)
        return None

    def _discard(self, scratch: str) -> None:
        try:
            self._loop.fork(lambda: cleanup.remove_each([scratch], self._ids), None, lambda: None)
        except OSError:
            pass  # The last sweep will do it.

    def _launch(self, launch: Launch) -> None:
        if os.path.dirname(launch.plan["scratch"]) != self._folder:
            # That folder is being swept, and the record of what to undo would go with it.
            raise StateError("the keeper process ended meanwhile; try again", "sandbox_lost")
        # The lock keeps a staged copy from being pruned. A sandbox may outlast its caller.
        for copy in (launch.plan["python"], launch.plan["etc"]):
            if copy and copy not in self._copies:
                fcntl.flock(os.open(copy, os.O_RDONLY), fcntl.LOCK_SH)
                self._copies.add(copy)
        self._boxes.add(Box(launch, self._cgroups(), self._forget))

    def _cgroups(self) -> Parent:
        self._parent = self._parent or find_parent(self._caller)
        return self._parent

    def _call(
        self, sock: _socket.socket, role: str, module: str, name: str, call: Any, search: list[str]
    ) -> None:
        userns = self._ids.for_owner() if role == "owner" else None
        if module in _SHARED:
            __import__(module)

        def work() -> None:
            process.prctl(process.PR_SET_PDEATHSIG, _signal.SIGKILL)
            gc.set_threshold(100_000)  # A tree's index is a tuple for each file, and no garbage.
            sys.path += search
            __import__(module)  # While its bytecode can still be stored.
            if userns is not None:
                become_root(userns)
                process.prctl(process.PR_SET_PDEATHSIG, _signal.SIGKILL)  # New ids clear it.
            value = getattr(sys.modules[module], name)(*call[0], **call[1])
            value, fds = value if userns is None else (value, ())
            wire.send(sock, ("ok", value), fds)

        def called_off() -> None:
            self._loop.unwatch(sock.fileno())
            os.kill(pid, _signal.SIGKILL)

        def done() -> None:
            self._jobs.remove(pid)
            self._loop.unwatch(sock.fileno())
            wire.hang_up(sock)

        pid = self._loop.fork(work, sock, done)
        self._jobs.add(pid)
        self._loop.watch(sock.fileno(), called_off)


def main() -> None:
    process.close_all_but([_CONTROL_FD, _LOCK_FD])
    os.set_inheritable(_CONTROL_FD, False)
    holder = _socket.socket(fileno=_LOCK_FD)
    holder.setblocking(True)
    try:
        wire.receive(holder)  # The lock on our folder, which stays open.
    except EOFError:  # The caller was killed first.
        cleanup.sweep([sys.argv[2]], Ids())
        os._exit(0)
    holder.close()
    os.chdir("/")
    process.prctl(process.PR_SET_NAME, b"pinfold-keeper")
    process.prctl(process.PR_SET_CHILD_SUBREAPER, 1)
    gc.freeze()  # Or a collection in a child would copy every page that it visits.
    gc.enable()
    KeeperServer(sys.argv[2], int(sys.argv[3]), sys.argv[4]).serve()
    os._exit(0)
