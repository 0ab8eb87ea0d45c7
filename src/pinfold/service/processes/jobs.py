"""Commands and terminals that clients know by their pid, and that run on when a client leaves.

execd serves each reader by itself, so nothing is logged here.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Mapping
from typing import Any

from pinfold.client.processes import FROM_NOW, AsyncProcess, attach
from pinfold.client.sandbox import handle_of
from pinfold.service.processes.table import Kind, Launch, ProcessTable
from pinfold.spec.errors import StateError
from pinfold.spec.values import ProcessInfo

MAX_ENDED = 1024
_ENDED_SECONDS = 30
_SLACK = 64  # Starts after which the jobs that have ended are forgotten.


class Jobs:
    """A job is named by its pid or by its tag."""

    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self._unpruned = 0
        self._has_bash = False
        self._ended: dict[str, tuple[float, int | None, str | None]] = {}  # When it was noticed.

    async def start(
        self,
        launch: Launch,
        stdin: bool,
        terminal: tuple[int, int] | None,
        usual: Mapping[str, str] = {},
        **how: Any,
    ) -> AsyncProcess:
        """The caller reads the process, or detaches from it."""
        self._unpruned += 1
        if self._unpruned > _SLACK:
            await self.running()
        how |= {"cwd": launch.cwd, "env": {**usual, **launch.env}} | (
            {} if terminal else {"stdin": stdin}
        )
        argv = await self._runnable(launch.argv)
        job = await self._table.start(argv, launch, terminal, id=Kind.JOB.new_id(), **how)
        job.settled.set()  # Its reader is not one of the table's.
        return job.process

    async def _runnable(self, argv: tuple[str, ...]) -> tuple[str, ...]:
        """Clients take bash for granted, and small images have only sh."""
        if argv[0] == "/bin/bash" and not self._has_bash:
            self._has_bash = await self._table.box.rootfs.exists("/bin/bash")
            if not self._has_bash:
                return ("/bin/sh", *argv[1:])
        return argv

    async def running(self) -> list[tuple[ProcessInfo, Launch]]:
        table, self._unpruned = self._table, 0
        # Before asking, as one that starts meanwhile is not in the answer.
        known = {id for id, entry in table.entries.items() if entry.kind is Kind.JOB}
        found = await table.running(Kind.JOB)
        now = time.monotonic()
        for entry in filter(None, map(table.entries.get, known - found.keys())):
            self._ended[entry.id] = now, entry.process.pid, entry.launch.tag
            table.forget(entry.id)
        while self._ended and (
            len(self._ended) > MAX_ENDED
            or next(iter(self._ended.values()))[0] < now - _ENDED_SECONDS
        ):
            del self._ended[next(iter(self._ended))]
        return [(info, table.launch_of(id, info)) for id, info in found.items()]

    async def follow(self, name: int | str, ended_ok: bool = False) -> AsyncProcess:
        """A running job, or one that has just ended, with what it writes from now on."""
        for info, launch in await self.running():
            if name in (info.pid, launch.tag):
                process = await attach(handle_of(self._table.box).channel(), info.id, FROM_NOW)
                self._table.track(process, launch).settled.set()
                return process
        for id, (_, *names) in reversed(self._ended.items()) if ended_ok else ():
            if name in names:
                return await attach(handle_of(self._table.box).channel(), int(id, 16), FROM_NOW)
        kind = "pid" if isinstance(name, int) else "tag"
        raise StateError(f"no command with that {kind} is running", "no_such_process")

    async def handle(self, name: int | str) -> AsyncProcess:
        """For writing to a job, which may have ended, and not for reading."""
        for entry in reversed(self._table.entries.values()):
            if entry.kind is Kind.JOB and entry.process.pid == name:
                return entry.process
        process = await self.follow(name)
        process.detach()
        return process

    async def signal(self, name: int | str, number: int) -> None:
        """SIGKILL also ends whatever the job started."""
        process = await self.follow(name)
        process.detach()
        await (process.kill() if number == signal.SIGKILL else process.signal(number))
