"""Terminals that outlive a viewer's connection. Each has one viewer at a time."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from pinfold.service.processes.commands import MAX_TEXT
from pinfold.service.processes.table import Kind, Launch, ProcessTable, TrackedProcess
from pinfold.spec.errors import PinfoldError, StateError, printable
from pinfold.spec.values import Output, Result

MAX_TERMINALS = 256
_AHEAD = 8  # Pieces that may wait for a slow viewer, before the program has to.


class Viewer:
    """`replay` is the scrollback from `offset`. Iterating gives all that follows it."""

    def __init__(self, offset: int, replay: bytes) -> None:
        self.offset, self.replay = offset, replay
        self.replaced = False
        self._pieces: asyncio.Queue[Output | None] = asyncio.Queue()
        self._room = asyncio.Event()
        self._open = True

    async def __aiter__(self) -> AsyncIterator[Output]:
        while (piece := await self._pieces.get()) is not None:
            self._room.set()
            yield piece

    async def show(self, piece: Output) -> None:
        self._pieces.put_nowait(piece)
        while self._open and self._pieces.qsize() > _AHEAD:
            self._room.clear()
            await self._room.wait()

    def close(self) -> None:
        self._open = False
        self._pieces.put_nowait(None)
        self._room.set()


class TerminalSession:
    """Its program starts when it is first viewed. With no `command`, that is a shell."""

    def __init__(
        self, table: ProcessTable, id: str, command: str | None = None, **how: Any
    ) -> None:
        self.id = id
        self.entry: TrackedProcess | None = None
        self.viewer: Viewer | None = None
        self._table, self._command, self._how = table, command, how | {"id": int(id, 16)}
        self._starting = asyncio.Lock()

    @property
    def outcome(self) -> Result | PinfoldError | None:
        return (self.entry.result or self.entry.failure) if self.entry else None

    async def view(self, since: int = 0, *, take_over: bool = False, pipes: bool = False) -> Viewer:
        """With `pipes`, a program that starts now gets those in place of a terminal."""
        async with self._starting:
            if self.viewer and not take_over:
                raise StateError("this terminal has a viewer; take it over", "already_connected")
            log = (self.entry or self.follow(await self._start(pipes))).log
            if self.viewer:
                self.viewer.replaced = True
                self.viewer.close()
            offset = min(max(since, log.start), log.end)
            self.viewer = Viewer(offset, log.since(offset))
            if self.outcome:
                self.viewer.close()
            return self.viewer

    async def _start(self, pipes: bool) -> TrackedProcess:
        command, launch = self._command, Launch(((self._command or "")[:MAX_TEXT],))
        if pipes:
            return await self._table.start(
                command or 'exec "$0"', launch, None, stdin=True, **self._how
            )
        return await self._table.start(command, launch, (80, 24), **self._how)

    def leave(self, viewer: Viewer) -> None:
        viewer.close()
        if self.viewer is viewer:
            self.viewer = None

    def follow(self, entry: TrackedProcess) -> TrackedProcess:
        self.entry = entry
        self._table.follow(entry, self._show)
        return entry

    async def _show(self, piece: Output | None) -> None:
        if self.viewer and piece:
            await self.viewer.show(piece)
        elif self.viewer:
            self.viewer.close()


class Terminals:
    """A terminal's id is its process's, so a later server finds it too."""

    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self._terminals: dict[str, TerminalSession] = {}
        self._finding = asyncio.Lock()

    def create(self, command: str | None = None, **how: Any) -> TerminalSession:
        if len(self._terminals) >= MAX_TERMINALS:
            ended = next((id for id, each in self._terminals.items() if each.outcome), None)
            if ended is None:
                message = f"a sandbox has at most {MAX_TERMINALS} terminals; delete some"
                raise StateError(message, "too_many_requests")
            self._forget(ended)
        id = f"{Kind.TERMINAL.new_id():016x}"
        return self._terminals.setdefault(id, TerminalSession(self._table, id, command, **how))

    async def find(self, id: str) -> TerminalSession:
        async with self._finding:
            lost = id not in self._terminals and id in await self._table.running(Kind.TERMINAL)
            if lost and (entry := await self._table.attach(id)):
                self._terminals.setdefault(id, TerminalSession(self._table, id)).follow(entry)
        if id not in self._terminals:
            raise StateError(f"there is no terminal '{printable(id, 80)}'", "terminal_not_found")
        return self._terminals[id]

    async def delete(self, id: str) -> None:
        if entry := (await self.find(id)).entry:
            await entry.process.kill()
        self._forget(id)

    def _forget(self, id: str) -> None:
        self._terminals.pop(id, None)
        self._table.forget(id)
