"""The caller's side of the keeper. A process has one keeper, which starts on first use."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import fcntl
import os
import sys

from pinfold.concurrency.cancellation import Cancellable
from pinfold.host import wire
from pinfold.host.apparmor import under_profile
from pinfold.host.ids import Ids
from pinfold.host.state import state_dir
from pinfold.kernel.atfork import FileLock, no_fork
from pinfold.kernel.spawn import posix_spawn
from pinfold.spec.errors import HostError, StateError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any, TypeVar

    T = TypeVar("T")

# The usual launcher is loaded at once, while the caller is still making its plan.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path.append(sys.argv[1]); "
    "import pinfold.runtimes.namespaces.launcher; from pinfold.keeper.server import main; main()"
)
_PACKAGES = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_FIRST_PID_NAMESPACE = 0xEFFFFFFC
_INITS = b"catatonit docker-init dumb-init podman-init s6-svscan systemd tini".split()


class KeeperClient:
    """A running keeper, and the folder that it removes when it ends. A lasting one has a label."""

    def __init__(self, control: _socket.socket, folder: str, pid: int, label: str = "") -> None:
        control.setblocking(True)
        self._control = control
        self.folder, self.pid, self.label = folder, pid, label

    def close(self) -> None:
        wire.hang_up(self._control)

    def alive(self) -> bool:
        try:
            self._control.recv(1, _socket.MSG_DONTWAIT | _socket.MSG_PEEK)
        except BlockingIOError:
            return True
        except ConnectionError:
            pass
        try:
            os.waitpid(self.pid, 0)
        except ChildProcessError:
            pass  # An earlier server started it, or the program reaps for itself.
        return False

    def discard(self, scratch: str) -> None:
        try:
            with no_fork:
                wire.send(self._control, scratch)
        except OSError:
            pass  # It has gone, and the next keeper sweeps up.

    def ask(self, request: tuple[Any, ...], fds: Sequence[int] = ()) -> _socket.socket:
        """Send a request, on a socket of its own. `wire.hang_up` calls the request off."""
        with no_fork:  # It also keeps two threads from sending at once.
            ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_STREAM)
            try:
                wire.send(self._control, None, [theirs.fileno()])
            except ConnectionError:
                pass
            finally:
                theirs.close()
        try:
            ours.setblocking(True)  # Whatever default timeout the program has set.
            wire.send(ours, request, fds)
        except ConnectionError:
            pass  # Reading the answer reports that the keeper has gone.
        except BaseException:
            wire.hang_up(ours)
            raise
        return ours


def new_folder(state: str) -> str:
    return f"{state}/run/{os.urandom(6).hex()}"


def spawn(folder: str, sock: _socket.socket, packages: str, label: str) -> int:
    """Start a keeper on `sock`, which is closed here, from the code in `packages`. Gives its id.

    Its `folder` is made second, so that there is always someone to remove it. The folder's lock
    follows on a socket of its own.
    """
    ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_STREAM)
    pid = 0
    try:
        os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
        pid = _execute(sock, theirs, [packages, folder, str(os.getpid()), label])
        _claim_folder(folder, ours)
    except OSError as error:
        if pid:
            os.kill(pid, _signal.SIGKILL)
            os.waitpid(pid, 0)
        raise HostError(
            f"cannot write in {os.path.dirname(folder)}: {error.strerror}", "state_unusable"
        ) from None
    finally:
        for end in (sock, ours, theirs):
            end.close()
    return pid


def _execute(sock: _socket.socket, holder: _socket.socket, arguments: list[str]) -> int:
    # Copies above 4, so that putting one in its place cannot overwrite the other.
    control, held = (fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 5) for fd in (sock, holder))
    flags = "-ISB" if sys.dont_write_bytecode else "-IS"
    argv = under_profile([sys.executable, flags, "-c", _BOOT, *arguments])
    try:
        return posix_spawn(
            argv[0],
            argv,
            os.environ,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, control, 3),
                (os.POSIX_SPAWN_DUP2, held, 4),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0),
                (os.POSIX_SPAWN_DUP2, 0, 1),
                (os.POSIX_SPAWN_DUP2, 0, 2),
            ],
            setsid=True,
            setsigmask=(),
            setsigdef=(_signal.SIGCHLD, _signal.SIGTERM),
        )
    except OSError as error:
        raise HostError(f"cannot start the keeper: {error.strerror}", "launch_failed") from None
    finally:
        os.close(control)
        os.close(held)


def _orphans_are_reaped() -> bool:
    """A machine's init reaps them. A container's PID 1 may be any program, such as `sleep`."""
    try:
        if os.stat("/proc/self/ns/pid").st_ino == _FIRST_PID_NAMESPACE:
            return True
        with open("/proc/1/comm", "rb") as file:
            return file.read().strip() in _INITS
    except OSError:
        return False


def dismiss() -> None:
    """Call this before exiting. If the keeper would stay a zombie, it ends now, and is reaped."""
    if _keepers and not _orphans_are_reaped():
        for found in list(_keepers.values()):
            if not found.label:
                found.close()
                try:
                    os.waitpid(found.pid, 0)
                except ChildProcessError:
                    pass  # The program reaps for itself.
        _keepers.clear()


class _AfterExitHandlers:
    """atexit lets go of its arguments once every handler has run. Those may still use sandboxes."""

    def __del__(self) -> None:
        dismiss()


def _start_embedded(state: str) -> KeeperClient:
    if not _orphans_are_reaped():
        import atexit

        atexit.register(id, _AfterExitHandlers())
    folder = new_folder(state)
    with no_fork:
        ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_STREAM)
        return KeeperClient(ours, folder, spawn(folder, theirs, _PACKAGES, ""))


def use(state: str, start: Callable[[str], KeeperClient]) -> None:
    """From now on, `start` gives this process its keeper."""
    with _starting:
        _starters[state] = start
        _keepers.pop(state, None)
    keeper()


def _claim_folder(folder: str, holder: _socket.socket) -> None:
    """Make a folder that is locked for as long as the keeper at `holder` lives."""
    # The outer lock keeps a sweep from seeing it before it is locked.
    with FileLock(os.path.dirname(folder), fcntl.LOCK_SH):
        os.mkdir(folder, 0o700)
        with FileLock(folder, fcntl.LOCK_EX) as lock:
            wire.send(holder, None, [lock])


_keepers: dict[str, KeeperClient] = {}
_starters: dict[str, Callable[[str], KeeperClient]] = {}
_starting = _thread.allocate_lock()
_ids: Ids | None = None


def _forget() -> None:
    global _starting, _ids
    _keepers.clear()
    _starters.clear()
    _starting, _ids = _thread.allocate_lock(), None


os.register_at_fork(after_in_child=_forget)


def keeper() -> KeeperClient:
    state = state_dir()
    with _starting:
        if state not in _keepers or not _keepers[state].alive():
            _keepers[state] = _starters.get(state, _start_embedded)(state)
        return _keepers[state]


def discard_soon(scratch: str) -> None:
    """Have its keeper remove a scratch folder. Unlike a request, this takes no descriptor."""
    for found in list(_keepers.values()):
        if found.folder == os.path.dirname(scratch):
            found.discard(scratch)


def ids() -> Ids:
    global _ids
    if _ids is None:
        _ids = Ids()
    return _ids


def _call(
    role: str, function: Callable[..., Any], args: object, options: object, fds: Sequence[int] = ()
) -> tuple[Any, list[int]]:
    search = [entry for entry in sys.path if entry.startswith("/")]
    request = "call", role, function.__module__, function.__name__, args, options, search
    sock = keeper().ask(request, fds)
    try:
        if role != "owner":  # Those are brief, and some clean up after work that was called off.
            return wire.result(sock)
        with Cancellable(lambda: sock.shutdown(_socket.SHUT_WR)):
            return wire.result(sock)
    except HostError as error:
        if error.code != "launch_failed":
            raise
        from pinfold.host.doctor import explain_failure

        raise explain_failure(str(error), "cannot work on stored files") from None
    except (KeyboardInterrupt, SystemExit, StateError):
        # Wait until the job is dead, or it would go on writing while the caller cleans up.
        sock.shutdown(_socket.SHUT_WR)
        try:
            while sock.recv(65536):
                pass
        except ConnectionError:
            pass
        raise
    finally:
        wire.hang_up(sock)


class _Owner:
    """See `pinfold.spec.ids.Owner`."""

    @property
    def key(self) -> str:
        return ids().key

    @property
    def ids(self) -> int:
        return ids().count

    def __call__(self, function: Callable[..., T], /, *args: object, **options: object) -> T:
        value: T = _call("owner", function, args, options)[0]
        return value


owner = _Owner()


def enter(
    function: Callable[..., tuple[T, list[int]]], /, *args: object, fds: Sequence[int] = ()
) -> tuple[T, list[int]]:
    """Call a function in a new single-threaded process, which may therefore join namespaces.

    It gets copies of `fds` before `args`. It returns plain data and a list of descriptors, which
    become this process's.
    """
    return _call("enter", function, args, {}, fds)
