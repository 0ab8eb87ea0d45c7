"""`Runtime` starts a plan, and `Machine` is what then runs. Everything here may block."""

from __future__ import annotations

import _socket
import os
import select
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pinfold.host import wire
from pinfold.host.cgroups.group import Cgroup
from pinfold.host.keeper_client import KeeperClient, enter, keeper
from pinfold.keeper import scratch as scratches
from pinfold.kernel.atfork import no_fork
from pinfold.kernel.pidfd import Pidfd
from pinfold.protocol import ops
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, printable
from pinfold.spec.runtimes import RUNTIMES, can
from pinfold.spec.sandbox import RuntimeName, Spec

if TYPE_CHECKING:
    from pinfold.host.cgroups.group import Usage
    from pinfold.host.doctor import Finding
    from pinfold.rootfs.plan import Plan

_SIGCONT, _SIGSTOP = 18, 19


class Held(NamedTuple):
    """What the keeper holds for a sandbox, whatever its runtime."""

    lease: _socket.socket
    socket: _socket.socket
    scratch: str
    pid: int = 0
    cgroup: Cgroup = Cgroup(0, {})
    pidfd: Pidfd | None = None


class Machine:
    """A sandbox's processes and its scratch folder, from launch until `remove`.

    As it stands, execd is the host's process `pid`. A runtime for which more is true extends it.
    Only one thread at a time may call `thaw`, `stop`, `keep` or `remove`.

    Attributes:
        socket: execd's SEQPACKET socket, which whoever talks to execd takes over.
        pid: The host's id of the sandbox's first process, once `confirm` returns. It is for
            showing: another process may have it by now.
        scaffold: For each tree, the paths that the launcher made in it.
        notices: What the plan asked for and the launcher could not give, to warn of.
        state: JSON data that the runtime needs in order to take the sandbox over.
    """

    def __init__(self, held: Held, state: dict[str, Any]) -> None:
        self._lease, self.socket, self.scratch, self.pid, self.cgroup, self._pidfd = held
        self.state = state
        self.scaffold: dict[str, list[str]] = {}
        self.notices: list[str] = []
        self.removed = self._released = False
        self._execd: list[Pidfd] = []
        self._taken_over = held.pidfd is not None

    @classmethod
    def launch(cls, plan: Plan, order: Mapping[str, Any], state: dict[str, Any]) -> Self:
        """Have the keeper run `order["launcher"]`. Returns once the sandbox's files are ready."""
        ask = keeper().ask
        with no_fork:
            ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
            with closing(theirs):
                for end in (ours, theirs):
                    end.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, 1 << 20)
                lease = ask(("launch", plan, order), [theirs.fileno()])
        self = cls(Held(lease, ours, plan["scratch"]), state)
        try:
            if (report := wire.result(lease)[0]) is None:  # The keeper's word: there is no PID 1.
                raise StateError("the process that was starting it was killed", "sandbox_lost")
        except BaseException:
            ours.close()
            self.remove()
            raise
        self.scaffold, cgroup, self.notices = report
        self.cgroup = Cgroup.from_state(cgroup)
        return self

    def setup(self, fields: ops.Setup) -> tuple[ops.Setup, dict[str, str]]:
        """What execd is told first, and the cgroup's files that tell it why a command failed."""
        return fields, self.cgroup.counter_files()

    def require_keeper(self) -> None:
        """If the keeper is killed during a start, execd's socket may stay open and silent."""
        (hung_up := select.poll()).register(self._lease, select.POLLRDHUP)
        if hung_up.poll(0):
            raise StateError("the keeper process ended unexpectedly", "sandbox_lost")

    def confirm(self) -> None:
        """Check a sandbox whose execd has answered, before it is given any command."""
        self.pid = wire.result(self._lease)[0]

    def _first_process(self) -> Pidfd:
        """It comes from the keeper when it is first needed, as most sandboxes never need it."""
        if (found := self._pidfd) is None and not self._released:
            with closing(keeper().ask(("pidfd", self.scratch))) as sock:
                found = self._pidfd = next(map(Pidfd, wire.result(sock)[1]), None)
        if found is None:
            raise StateError("the sandbox has ended")
        return found

    def enter(self, function: Callable[..., Any], /, *args: object) -> tuple[Any, list[int]]:
        """As the keeper's `enter`. The function first gets the pidfd of a process of the host that
        is in the sandbox's network namespace."""
        first = self._first_process()
        return enter(function, *args, fds=[first.fd])

    def usage(self) -> Usage:
        """What the host can count. The rest is None, and is for execd to say."""
        return self.cgroup.usage()

    @property
    def freezes_all(self) -> bool:
        """If not, `freeze` stops only execd, which must first have stopped the rest."""
        return self.cgroup.can_freeze

    def freeze(self) -> None:
        return self.cgroup.freeze() if self.freezes_all else self._signal_execd(_SIGSTOP)

    def thaw(self) -> None:
        """It needs no new descriptor, or a lack of them could leave the sandbox frozen."""
        if self.freezes_all:
            try:
                self.cgroup.thaw()
            except OSError:
                self._ask(("thaw",))
        elif self._execd or self._taken_over:
            self._signal_execd(_SIGCONT)

    def _signal_execd(self, number: int) -> None:
        try:
            self._execd = self._execd or self._find_execd()
            for process in self._execd:
                process.signal(number)
        except ProcessLookupError:
            raise StateError("the sandbox has ended", "sandbox_lost") from None

    def _find_execd(self) -> list[Pidfd]:
        return [self._first_process()]

    def require_checkpoints(self) -> None:
        """Raise, with the way to get a sandbox that can, unless `checkpoint` can be called."""
        able = next(name for name in RUNTIMES if can(name, "checkpoints"))
        raise InvalidError(
            f"this sandbox's runtime cannot save memory. Start it with the runtime {able}; "
            "`pinfold doctor` says what that needs",
            "live_unsupported",
        )

    def checkpoint(self, folder: str) -> dict[str, Any]:
        """Write the memory of a frozen sandbox. Gives JSON data for `why_not_resumable`."""
        raise NotImplementedError

    def why_ended(self) -> PinfoldError:
        """For when execd's socket has closed unasked."""
        try:
            with open(f"{self.scratch}/log", "rb") as file:
                said = printable(os.fsdecode(file.read(4000)).strip())
        except OSError:
            said = ""
        return StateError(said or "the sandbox ended unexpectedly", "sandbox_lost")

    def stop(self) -> None:
        """End every process, and keep the files."""
        self._ask(("stop",))

    def keep(self, key: str, manifest: bytes, locks: Sequence[int]) -> None:
        """Let it outlive this process, with `locks` held, until `take_over` asks for `key`."""
        self._ask(("keep", key, manifest), [self.socket.fileno(), *locks])

    def _ask(self, request: tuple[object, ...], fds: Sequence[int] = ()) -> None:
        with suppress(ConnectionError):  # Reading the answer reports it.
            wire.send(self._lease, request, fds)
        wire.result(self._lease)

    def remove(self, wait: bool = True) -> list[str]:
        """End it, and make the user's folders safe. Gives what the user should be told.

        Without `wait`, the keeper may still be deleting Pinfold's own files.
        """
        notices: list[str] = []
        if self.removed:
            return notices
        self.removed = True
        try:
            wire.send(self._lease, ("remove",))
            while not isinstance(answer := wire.result(self._lease)[0], list):
                pass  # Reports from a launch that was called off.
            notices += answer
            if wait:
                wire.result(self._lease)
                self._lease.recv(1)
        except (StateError, ConnectionError):  # The keeper was killed.
            self.cgroup.remove()
            scratches.discard(self.scratch)
        except PinfoldError as error:
            notices.append(f"cleaning up after the sandbox failed: {error}")
        finally:
            self.release()
        return notices

    def release(self) -> None:
        """Leave it to the keeper, which removes it unless it is kept. This never blocks."""
        self._released, self._pidfd, self._execd = True, None, []
        wire.hang_up(self._lease)


def take_over(holder: KeeperClient, key: str) -> tuple[Held, bytes]:
    """A sandbox that an earlier process had kept, and its manifest."""
    lease = holder.ask(("take_over", key))
    (manifest, scratch, pid, cgroup), (fd, *pidfds) = wire.result(lease)
    sock, pidfd = _socket.socket(fileno=fd), next(map(Pidfd, pidfds), None)
    return Held(lease, sock, scratch, pid, Cgroup.from_state(cgroup), pidfd), manifest


class Runtime(ABC):
    """One way to run a plan. `machine` is the class of what it starts."""

    machine: type[Machine] = Machine

    def __init__(self, name: RuntimeName) -> None:
        self.name = name

    @abstractmethod
    def require(self) -> None:
        """Raise HostError, with the fix, if a program that it needs is not installed."""

    @abstractmethod
    def examine(self, trial: Callable[[str], Finding]) -> Finding:
        """Its line in `pinfold doctor`.

        `trial` runs a command in it, and gives a finding of that name.
        """

    def prepare(self, spec: Spec) -> None:  # noqa: B027
        """Begin, without waiting, what a first sandbox like this would otherwise wait for."""

    @abstractmethod
    def start(self, plan: Plan) -> Machine:
        """Launch `plan`, which it does not change, or refuse what it cannot do by name."""

    def why_not_resumable(self, made_by: Mapping[str, Any]) -> str | None:
        """`made_by` is what `Machine.checkpoint` gave."""
        return f"the runtime {self.name} cannot resume processes"


def runtime_named(name: RuntimeName) -> Runtime:
    __import__(module := f"pinfold.runtimes.{RUNTIMES[name][0]}.runtime")
    found: Runtime = sys.modules[module].RUNTIME(name)
    return found
