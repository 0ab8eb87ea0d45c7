"""The processes that the server has started in one sandbox. Commands, jobs and terminals view it.

execd is the record of what ran. An entry only adds to that, so a process that this server has
forgotten, or that an earlier server started, is found again by attaching to it. For that, its kind
is written in its id's top byte, which no other module reads. The library's own ids begin at 0x80.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from pinfold.client.processes import AsyncProcess
from pinfold.client.sandbox import AsyncSandbox
from pinfold.service.tasks import Tasks
from pinfold.service.tenants.fairness import meter, pace_output
from pinfold.service.tenants.tail import Tail, Tails
from pinfold.spec.errors import PinfoldError, suppress_code
from pinfold.spec.values import Output, ProcessInfo, Result

MAX_REMEMBERED = 4096
MAX_LOG = 16 << 20
MAX_LOGS = 32 << 20  # For one sandbox.
SCROLLBACK = 1 << 20


class Kind(IntEnum):
    COMMAND = 0  # Any id that has no other kind's mark.
    JOB = 0x08
    TERMINAL = 0x10

    def new_id(self) -> int:
        return self << 56 | int.from_bytes(os.urandom(7))

    @classmethod
    def of(cls, id: int) -> Kind:
        return cls(id >> 56) if id >> 56 in (cls.JOB, cls.TERMINAL) else cls.COMMAND


def id_for_key(key: str | None) -> int | None:
    """The action id of an idempotency key. It is the same on every server, so execd can judge."""
    if key is None:
        return None
    digest = hashlib.sha256(key.encode("utf-8", "replace")).digest()
    return 0x20 << 56 | int.from_bytes(digest[:8]) >> 3


class Launch(NamedTuple):
    """What clients are told of how a process was started. A later server knows only its text."""

    argv: tuple[str, ...]
    env: Mapping[str, str] = {}
    cwd: str | None = None
    tag: str | None = None


class TrackedProcess:
    def __init__(self, process: AsyncProcess, launch: Launch, logs: Tails) -> None:
        self.id, self.kind = f"{process.id:016x}", Kind.of(process.id)
        self.process, self.launch = process, launch
        self.finished: float | None = None
        self.result: Result | None = None
        self.failure: PinfoldError | None = None  # Why a follower got no result.
        self.settled = asyncio.Event()  # It has ended, or nobody is reading it any more.
        tenants = meter.get().share.tails
        terminal = self.kind is Kind.TERMINAL
        self.log = Tail(SCROLLBACK, tenants) if terminal else Tail(MAX_LOG, logs, tenants)

    async def output(self) -> AsyncGenerator[Output, None]:
        """Its output, for one reader. Afterwards it has a `result`."""
        try:
            async for piece in self.process:
                await pace_output(len(piece.data))
                yield piece
            self.result = await self.process.wait()
            self.finished = min(time.time(), self.process.info.started + self.result.duration)
        finally:
            self.process.detach()
            self.settled.set()


class ProcessTable:
    def __init__(self, box: AsyncSandbox) -> None:
        self.box = box
        self.entries: dict[str, TrackedProcess] = {}
        self._logs = Tails(MAX_LOGS)
        self._followers = Tasks()  # They end with the sandbox's connection, and so learn why.

    async def start(
        self, command: Any, launch: Launch, terminal: tuple[int, int] | None = None, **how: Any
    ) -> TrackedProcess:
        """`terminal` is columns and rows. A known id starts nothing, and gives another reader."""
        meter.get().share.require_room()
        if terminal:
            process = await self.box.terminal(command, cols=terminal[0], rows=terminal[1], **how)
        else:
            process = await self.box.start(command, **how)
        return self.track(process, launch)

    def track(self, process: AsyncProcess, launch: Launch) -> TrackedProcess:
        """It is entered, unless the table has an entry for it that is still current."""
        entry = TrackedProcess(process, launch, self._logs)
        if not self.current(entry.id):
            self.forget(entry.id)
            self.entries[entry.id] = entry
        if entry.kind is Kind.COMMAND and len(self.entries) > MAX_REMEMBERED:
            commands = (each for each in self.entries.values() if each.kind is Kind.COMMAND)
            self.forget(next((each for each in commands if each.settled.is_set()), entry).id)
        return entry

    def current(self, id: str) -> TrackedProcess | None:
        """The entry, if it has a result or a reader who will get one."""
        known = self.entries.get(id)
        return known if known and (known.result or not known.settled.is_set()) else None

    def forget(self, id: str) -> None:
        if entry := self.entries.pop(id, None):
            entry.log.close()

    def follow(
        self, entry: TrackedProcess, show: Callable[[Output | None], Awaitable[None]] | None = None
    ) -> None:
        """Read its output into its log. `show` gets each piece too, and None at the end."""

        async def gather() -> None:
            try:
                async for piece in entry.output():
                    entry.log.add(piece.data)
                    if show:
                        await show(piece)
            except PinfoldError as error:
                entry.failure = error
            entry.log.finish()
            if show:
                await show(None)

        self._followers.spawn(gather())

    async def running(self, *kinds: Kind) -> dict[str, ProcessInfo]:
        found = await self.box.processes()
        return {f"{info.id:016x}": info for info in found if Kind.of(info.id) in kinds}

    async def attach(self, id: str) -> TrackedProcess | None:
        """A new reader of any process that execd remembers."""
        if re.fullmatch(r"[0-9a-f]{16}", id) and int(id, 16):
            with suppress_code("no_such_process"):
                process = await self.box.attach(int(id, 16))
                return self.track(process, self.launch_of(id, process.info))
        return None

    def launch_of(self, id: str, info: ProcessInfo) -> Launch:
        return self.entries[id].launch if id in self.entries else Launch((info.command,))

    async def aclose(self) -> None:
        for id in list(self.entries):
            self.forget(id)
