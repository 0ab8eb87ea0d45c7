"""Commands that one request starts and others ask about.

execd is the record of what ran. What is held here only adds to it, so a command that this server
has forgotten, or that an earlier server started, is found again by attaching to it.
"""

from __future__ import annotations

import asyncio
import re
import signal
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress

from pinfold.client.processes import AsyncProcess
from pinfold.client.sandbox import AsyncSandbox
from pinfold.service.processes.table import id_for_key
from pinfold.service.tasks import Tasks
from pinfold.service.tenants.fairness import meter, pace_output
from pinfold.service.tenants.tail import Tail, Tails
from pinfold.spec.errors import PinfoldError, StateError, printable
from pinfold.spec.values import Output, Result

MAX_REMEMBERED = 4096
MAX_LOG = 16 << 20
MAX_LOGS = 32 << 20  # For one sandbox.
MAX_TEXT = 4096
_GRACE = 3


def name_of(process: int) -> str:
    return f"{process:016x}"


async def find_process(box: AsyncSandbox, name: str) -> AsyncProcess | None:
    if not re.fullmatch(r"[0-9a-f]{16}", name) or not int(name, 16):
        return None
    try:
        return await box.attach(int(name, 16))
    except StateError as error:
        if error.code != "no_such_process":
            raise
    return None


class Command:
    def __init__(self, process: AsyncProcess, text: str, log: Tail) -> None:
        self.id = name_of(process.id)
        self.text = text[:MAX_TEXT]
        self.started: float = process.info.started
        self.finished: float | None = None
        self.result: Result | None = None
        self.log = log
        self.settled = asyncio.Event()  # It has ended, or nobody is reading it any more.
        self.process = process

    async def output(self) -> AsyncGenerator[Output, None]:
        """Its output, for one reader. Afterwards it has a `result`."""
        try:
            async for piece in self.process:
                await pace_output(len(piece.data))
                yield piece
            self.result = await self.process.wait()
            self.finished = min(time.time(), self.started + self.result.duration)
        finally:
            self.process.detach()
            self.settled.set()

    async def interrupt(self) -> None:
        """Ask it to end, and then kill whatever is left of it."""
        try:
            await self.process.signal(signal.SIGTERM)
        except StateError as error:
            if error.code not in ("process_ended", "no_such_process"):
                raise
        with suppress(TimeoutError):
            await asyncio.wait_for(self.settled.wait(), _GRACE)
        await self.process.kill()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.settled.wait(), _GRACE)


class Commands:
    """Those of one sandbox."""

    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        self._known: dict[str, Command] = {}
        self._logs = Tails(MAX_LOGS)
        self._followers = Tasks()

    async def start(
        self,
        command: str | Sequence[str],
        *,
        text: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        user: str | None = None,
        key: str | None = None,
        background: bool = False,
    ) -> Command:
        """Unless it is in the background, the caller reads its `output`.

        With a `key` that was used before, nothing starts, and this is the earlier command.
        """
        meter.get().share.require_room()
        process = await self._box.start(
            command, cwd=cwd, env=env, timeout=timeout, user=user, id=id_for_key(key)
        )
        started = self._command(
            process, text or (command if isinstance(command, str) else " ".join(command))
        )
        if (earlier := self._current(started.id)) is None:
            self._remember(started)
            if background:
                self._follow(started)
        elif background:
            process.detach()
            return earlier
        return started

    def _command(self, process: AsyncProcess, text: str) -> Command:
        return Command(process, text, Tail(MAX_LOG, self._logs, meter.get().share.tails))

    def _current(self, id: str) -> Command | None:
        known = self._known.get(id)
        return known if known and (known.result or not known.settled.is_set()) else None

    def _remember(self, command: Command) -> None:
        if earlier := self._known.get(command.id):
            earlier.log.close()
        self._known[command.id] = command
        if len(self._known) > MAX_REMEMBERED:
            oldest = next((c for c in self._known.values() if c.settled.is_set()), command)
            del self._known[oldest.id]
            oldest.log.close()

    def _follow(self, command: Command) -> None:
        async def gather() -> None:
            with suppress(PinfoldError):  # The next request about it meets the same error.
                async for piece in command.output():
                    command.log.add(piece.data)
            command.log.finish()

        self._followers.spawn(gather())

    async def find(self, id: str) -> Command:
        if known := self._current(id):
            return known
        if (process := await find_process(self._box, id)) is None:
            raise StateError(f"there is no command '{printable(id, 80)}'", "command_not_found")
        running = any(info.id == process.id for info in await self._box.processes())
        if (found := self._current(id)) is None:
            found = self._command(process, process.info.command)
            self._remember(found)
            self._follow(found)
        else:  # Another request found it meanwhile.
            process.detach()
        if not running:
            await found.settled.wait()
        return found

    async def aclose(self) -> None:
        await self._followers.cancel()
        self._logs.clear()
