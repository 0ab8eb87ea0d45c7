"""The host's end of one bridge (share/notebook/bridge.py), and so of one kernel.

The bridge applies the timeout and the output limit, as only it can do so gently. A cell can take
the bridge over, so both are applied again here, by killing it.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from pinfold.backends.channel import Channel, Stream
from pinfold.client import processes
from pinfold.client.notebook import messages
from pinfold.concurrency.waiting import Expired
from pinfold.protocol import STAGED_PATH, frames, ops
from pinfold.spec.errors import HostError, InvalidError, PinfoldError, StateError, printable

MAIN = f"{STAGED_PATH}/share/notebook/main.py"
NO_SUCH_PYTHON = (86, 126, 127)  # The first is main.py's, for a Python that lacks a package.
START_TIMEOUT = 120
_KILLED = 128 + 9
_SLACK = 1 << 20  # What a bridge may say for itself, beyond a cell's output.


class Settings(NamedTuple):
    id: str
    language: str
    user: str | None = None
    cwd: str | None = None
    env: dict[str, str] | None = None


class GoneError(Exception):
    """The bridge has ended, or had to be ended. `cause` is a command's or a cell's."""

    def __init__(self, cause: str, exit_code: int | None = None) -> None:
        self.cause, self.exit_code = cause, exit_code


class Pythons(NamedTuple):
    """Where a sandbox may have a Python."""

    host_root: bool = False  # It has this machine's root, and so this Python.
    tools: bool = True

    def candidates(self) -> list[str]:
        """main.py looks further, if the first that exists lacks what it needs."""
        own = [sys.executable] if self.host_root else []
        return [*own, "python3", "python", "/opt/conda/bin/python3"]

    def lacking(self, package: str = "ipykernel") -> HostError:
        fix = f"add `RUN pip install {package}` to the image, or build deploy/code-interpreter"
        if self.host_root:
            from pinfold.spec.extras import extra_command, install_command

            run = extra_command("notebook") if package == "ipykernel" else install_command(package)
            fix = f"run `{run}`" + ("" if self.tools else ", and do not hide the tools")
        return HostError(f"no Python in the sandbox has {package}: {fix}", "kernel_unavailable")


class Kernel:
    def __init__(self, channel: Channel, process: int) -> None:
        self.channel = channel
        self.process = process.to_bytes(8)
        self.about: dict[str, Any] = {}
        self.killed = False
        self._cell_reader: Stream[ops.Exit] | None = None

    @classmethod
    async def start(cls, channel: Channel, pythons: Pythons, settings: Settings) -> Kernel:
        named = {"id": settings.id, "language": settings.language, "user": settings.user}
        for python in pythons.candidates():
            command = [python, MAIN, "kernel", json.dumps(named)]
            fields = processes.command_fields(
                command, settings.cwd, settings.env, None, settings.user
            )
            fields |= {"stdio": ["pipe"] * 3, "clock": True}
            action = channel.new_action()
            kernel = cls(channel, action)
            try:
                stream = channel.open(ops.EXEC(fields), action)
                with Exchange(kernel, stream) as exchange:
                    await exchange.describe(settings)
                return kernel
            except GoneError as gone:
                if exchange.last_words or gone.exit_code not in NO_SUCH_PYTHON:
                    raise exchange.not_started(settings.language, gone) from None
                if gone.exit_code == NO_SUCH_PYTHON[0]:
                    break
            except BaseException:
                kernel.kill()
                raise
        raise pythons.lacking()

    @classmethod
    async def discover(cls, channel: Channel) -> dict[str, tuple[Settings, Kernel]]:
        """Those that are running, whoever started them: an earlier server, or another client."""
        found = {}
        for info in await processes.running(channel):
            python, ours, rest = info.command.partition(f" {MAIN} kernel ")
            named = messages.decode(rest.encode("utf-8", "replace")) if ours else None
            if named and os.path.basename(python).startswith("python"):
                id, user = str(named.get("id")), named.get("user")
                settings = Settings(id, str(named.get("language")), user and str(user))
                found[id] = settings, cls(channel, info.id)
        return found

    def _attach(self) -> Stream[ops.Exit]:
        """Only while it reads, since an idle reader would hold up the others."""
        return self.channel.open(ops.ATTACH({"process": self.process, "start": 0}))

    def exchange(self) -> Exchange:
        return Exchange(self, self._attach())

    def cell_exchange(self) -> Exchange:
        """One at a time. An exception from a signal handler may have left the last one attached."""
        if self._cell_reader:
            self._cell_reader.cancel()
        self._cell_reader = self._attach()
        return Exchange(self, self._cell_reader)

    def open_input(self) -> Stream[ops.Empty]:
        return self.channel.open(ops.INPUT({"process": self.process, "close": False}))

    def tell(self, op: str, tag: str = "") -> None:
        stream = self.open_input()
        stream.put(_line({"op": op, "tag": tag}))
        stream.end_input()

    def kill(self) -> Stream[ops.Empty] | None:
        """Kill it and all that it started. The stream ends when they are gone."""
        self.killed = True
        if self.channel.failure:
            return None
        return self.channel.tell(ops.END({"process": self.process}))


def _line(request: dict[str, Any]) -> bytes:
    # The first newline ends whatever a cancelled call left half written.
    return b"\n%b\n" % json.dumps(request).encode()


class Exchange:
    """One request and its answers. Waiting raises `Expired`, past what `allow` gave."""

    def __init__(self, kernel: Kernel, stream: Stream[ops.Exit]) -> None:
        self.tag = os.urandom(4).hex()
        self.last_words: dict[str, Any] = {}
        self._kernel = kernel
        self._stream = stream
        self._lines: deque[bytes] = deque()
        self._partial = bytearray()
        self._complaints = b""
        self.allow(None)

    def __enter__(self) -> Exchange:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.cancel()

    def allow(self, seconds: float | None, output: int | None = None) -> None:
        """Without a limit on `output`, what comes is other cells', and long lines are dropped."""
        self._patience, self._since = seconds, time.monotonic()
        self._room = None if output is None else output + _SLACK

    async def send(self, request: dict[str, Any]) -> None:
        data, stream = _line(request | {"tag": self.tag}), self._kernel.open_input()
        try:
            for at in range(0, len(data), frames.MAX_DATA):
                await self._wait(stream, lambda: stream.can_write() or stream.ended)
                stream.put(data[at : at + frames.MAX_DATA])
        finally:
            stream.end_input()

    async def describe(self, settings: Settings) -> None:
        """Wait until the kernel is up. The bridge keeps the first settings that it is given."""
        self.allow(START_TIMEOUT)
        try:
            kept = {"cwd": settings.cwd, "env": settings.env}
            await self.send({"op": "describe", "settings": kept})
            self._kernel.about = messages.decode(await self.until("ready")) or {}
        except Expired:
            self._kernel.kill()
            raise GoneError("timeout") from None

    async def until(self, wanted: str) -> bytes:
        while (answer := await self.read())[0] != wanted:
            pass
        return answer[1]

    async def read(self) -> tuple[str, bytes]:
        """The kind and content of the next answer."""
        while True:
            while self._lines:
                tag, _, rest = self._lines.popleft().partition(b" ")
                kind, _, content = rest.partition(b" ")
                if tag == self.tag.encode():
                    return kind[:40].decode("ascii", "replace"), content
                if tag == b"*" and len(content) < _SLACK:
                    self.last_words = messages.decode(content) or {}
            await self._fill()

    async def _wait(self, stream: Stream[Any], ready: Callable[[], object]) -> None:
        while True:
            left = self._patience and self._since + self._patience - time.monotonic()
            # Late output is still taken where its size is bounded: the reader may be the slow one.
            late = self._room is None and left is not None and left <= 0
            if not late and await stream.bell.until(ready, left):
                return
            if not self._kernel.channel.was_paused_since(self._since):
                raise Expired
            self._since = time.monotonic()

    async def _fill(self) -> None:
        stream = self._stream
        await self._wait(stream, lambda: stream.has_item() or stream.ended)
        ended = stream.ended
        item = stream.take()
        if item is None and ended:
            raise await self._why_gone()
        if not isinstance(item, bytes):
            return
        if self._room is not None:
            self._room -= len(item)
            if self._room < 0:
                self._kernel.kill()
                raise GoneError("output_limit")
        elif len(self._partial) > 4 * _SLACK:
            self._partial.clear()
        if item[:1] != bytes([frames.STDOUT]):
            self._complaints = (self._complaints + item[1:])[-4000:]
            return
        first, *more = item[1:].split(b"\n")
        self._partial += first
        if more:
            self._lines += [bytes(self._partial), *more[:-1]]
            self._partial = bytearray(more[-1])

    async def _why_gone(self) -> GoneError:
        killed = self._kernel.killed
        try:
            result = await self._stream.result()
        except StateError as error:
            if error.code != "no_such_process":
                raise  # The kernel may be sound: a server refuses in this way during a pause.
            result = None
        self._kernel.kill()  # If it was the bridge that died, the kernel is still there.
        if result is None:
            return GoneError("exited")
        cause, code = result["cause"], result["exit_code"]
        if cause == "out_of_memory" and code != _KILLED:
            cause = "exited"  # execd blames any limit that was hit in the kernel's whole life.
        return GoneError("killed" if killed else cause, code)

    def not_started(self, language: str, gone: GoneError) -> PinfoldError:
        if isinstance(present := self.last_words.get("languages"), list):
            listed = printable(", ".join(map(str, present)))
            message = f"the sandbox has no kernel for {printable(language)}; it has {listed}"
            return InvalidError(message, "unknown_language")
        said = str(self.last_words.get("log") or self._complaints.decode("utf-8", "replace"))
        why = f"exit status {gone.exit_code}"
        if gone.cause not in ("exited", "signalled"):
            why = gone.cause.replace("_", " ")
        message = f"the {printable(language)} kernel did not start ({why})"
        detail = printable(said.strip()[-1000:])
        return StateError(f"{message}: {detail}" if detail else message, "kernel_failed")
