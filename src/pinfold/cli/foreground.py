"""A command in a sandbox, standing in for this process: its streams, terminal and signals."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any

from pinfold.backends.channel import Stream
from pinfold.cli.messages import say
from pinfold.cli.streams import Streams
from pinfold.client import processes
from pinfold.concurrency.waiting import Expired, drive
from pinfold.protocol import ops
from pinfold.protocol.frames import STDERR
from pinfold.spec.errors import PinfoldError, printable
from pinfold.spec.runtimes import can
from pinfold.spec.values import Result

if TYPE_CHECKING:
    from pinfold.backends.local.channel import LocalChannel
    from pinfold.backends.named.channel import NamedChannel
    from pinfold.cli.terminal import HostTerminal
    from pinfold.spec.runtimes import RuntimeName

# A terminal sends the first kind to a whole job. `kill` sends the second to one process.
_TO_GROUP = (_signal.SIGINT, _signal.SIGQUIT, _signal.SIGHUP)
_TO_PROCESS = (_signal.SIGTERM, _signal.SIGUSR1, _signal.SIGUSR2, _signal.SIGALRM)
_VINTR, _VSUSP = 0, 10


class Foreground:
    """`env` has the variables of the sandbox's settings. An `outlived` one's sandbox may run on."""

    def __init__(
        self,
        channel: LocalChannel | NamedChannel,
        runtime: RuntimeName,
        env: Container[str],
        outlived: bool = False,
    ) -> None:
        self._channel, self._runtime, self._env, self._outlived = channel, runtime, env, outlived
        self._action = self._channel.new_action()
        self._name: ops.OfProcess = {"process": self._action.to_bytes(8)}
        self._streams: Streams | None = None
        self._terminal: HostTerminal | None = None
        self._before: dict[int, Any] = {}
        self._interrupted = False
        self._complaint = b""

    @property
    def lost_output(self) -> bool:
        return self._streams is not None and self._streams.lost_output

    def run(
        self,
        command: list[str],
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout: float | None = None,
        user: str | None = None,
        ssh_agent: bool = False,
    ) -> Result:
        if ssh_agent:
            from pinfold.cli.ssh_agent import forwarding, own_agent

            with forwarding(self._channel, self._runtime, own_agent()) as found:
                return self.run(command, cwd, found | (env or {}), timeout, user)
        fields = processes.command_fields(command, cwd, env, timeout, user)
        reopen = not can(self._runtime, "blocking_streams")
        streams = self._streams = Streams(reopen, self._outlived)
        fields["stdio"] = streams.stdio
        if ttys := [fd for fd, kind in enumerate(streams.stdio) if kind == "terminal"]:
            from pinfold.cli.terminal import HostTerminal

            self._terminal = HostTerminal(ttys, interactive=not streams.pipes)
            fields["terminal"] = self._terminal.request()
            if "TERM" in os.environ and "TERM" not in self._env:
                fields["env"] = {"TERM": os.environ["TERM"]} | fields.get("env", {})
        handlers = self._handlers()
        early: list[int] = []  # Kept until the command exists, so that none is lost or ends us.
        for number in handlers:
            if _signal.getsignal(number) != _signal.SIG_IGN:
                self._before[number] = _signal.signal(number, lambda got, _: early.append(got))
        try:
            if self._terminal:
                self._terminal.take()
            stream = self._channel.open(ops.EXEC(fields), self._action, streams.fds)
            for number in self._before:
                _signal.signal(number, handlers[number])
            if self._terminal:
                self._terminal.relay_keys(self._type)
            for number in early:
                handlers[number](number, None)
            return drive(self._follow(stream))
        finally:
            if self._terminal:
                self._terminal.close()
            for number, handler in self._before.items():
                _signal.signal(number, handler)
            if self._complaint:
                say(printable(os.fsdecode(self._complaint).strip().removeprefix("pinfold: ")))

    def pass_on_interrupt(self) -> None:
        """Die of the SIGINT that ended the command, if it came from outside.

        A shell leaves a loop only if its child died of the signal, and a script only if it got the
        signal too. From a raw terminal, it did not.
        """
        typed = self._terminal is not None and self._terminal.was_typed(_VINTR)
        if typed or self._interrupted:
            _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
            os.kill(0 if typed else os.getpid(), _signal.SIGINT)

    def finish(self) -> None:
        if self._streams:
            self._streams.finish()

    async def _follow(self, stream: Stream[ops.Exit]) -> Result:
        while True:
            # A shell's `fg` sends no signal to a job that is already running.
            if self._terminal and self._terminal.take():
                self._resize()
            try:
                # Python runs a handler only on this thread, and the kernel may wake another.
                item = await stream.next(0.1)
            except Expired:
                continue
            if item is None:
                return processes.Collector(0).result(await stream.result())
            if isinstance(item, bytes):
                if item[:1] == bytes([STDERR]):  # execd's reason why the command did not start.
                    self._complaint = item[1:]
                elif self._terminal:
                    self._terminal.show(item[1:])
            elif self._terminal and "stopped" in item:
                self._stop_ourselves()

    def _handlers(self) -> dict[int, Callable[[int, object], None]]:
        handlers: dict[int, Callable[[int, object], None]] = {
            **dict.fromkeys(_TO_GROUP + _TO_PROCESS, lambda number, _: self._signal(number)),
            _signal.SIGTSTP: lambda *_: self._suspend(),
            _signal.SIGCONT: lambda *_: self._continued(),
        }
        if self._terminal:
            handlers[_signal.SIGWINCH] = lambda *_: self._resize()
        return handlers

    def _tell(self, request: ops.Request[ops.Empty]) -> Stream[ops.Empty] | None:
        try:
            return self._channel.tell(request)
        except PinfoldError:
            return None  # The sandbox has gone, which `_follow` is about to find.

    def _signal(self, number: int) -> None:
        self._interrupted |= number == _signal.SIGINT
        self._tell(ops.SIGNAL({**self._name, "signal": number, "group": number not in _TO_PROCESS}))

    def _resize(self) -> None:
        if self._terminal:
            try:
                self._tell(ops.RESIZE({**self._name, **self._terminal.size()}))
            except OSError:
                pass

    def _type(self, keys: bytes) -> bool:
        async def send(stream: Stream[ops.Empty]) -> None:
            await stream.write(keys)
            stream.end_input()
            await stream.result()

        try:
            if stream := self._tell(ops.INPUT({**self._name, "close": False})):
                drive(send(stream))
        except PinfoldError:
            return False
        return stream is not None

    def _suspend(self) -> None:
        if self._terminal:
            self._signal(_signal.SIGTSTP)  # If it stops, execd says so.
        else:
            self._signal(_signal.SIGSTOP)  # It leads its session, so SIGTSTP would be dropped.
            self._stop_ourselves()

    def _stop_ourselves(self) -> None:
        # Ctrl-Z on a raw terminal reached only the command. It was meant for the whole job, of
        # which a script that runs us is a part.
        whole_job = self._terminal is not None and self._terminal.was_typed(_VSUSP)
        if self._terminal:
            self._terminal.release()
        handler = _signal.signal(_signal.SIGTSTP, _signal.SIG_DFL)
        os.kill(0 if whole_job else os.getpid(), _signal.SIGTSTP)
        _signal.signal(_signal.SIGTSTP, handler)
        self._continued()  # Also when no shell could have continued us, and we never stopped.

    def _continued(self) -> None:
        if self._terminal:
            self._terminal.release()  # After a SIGSTOP, which gave us no chance to.
            self._terminal.take()
            self._resize()
        self._signal(_signal.SIGCONT)
