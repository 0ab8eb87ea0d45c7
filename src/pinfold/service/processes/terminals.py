"""Terminals that outlive a viewer's connection. Each has one viewer at a time."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping

from pinfold.client.processes import AsyncProcess
from pinfold.client.sandbox import AsyncSandbox
from pinfold.service.processes import table
from pinfold.service.processes.commands import find_process, name_of
from pinfold.service.tenants.fairness import meter, pace_output
from pinfold.service.tenants.tail import Tail
from pinfold.spec.errors import PinfoldError, StateError, printable
from pinfold.spec.values import Output, Result

MAX_TERMINALS = 256
SCROLLBACK = 1 << 20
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
        self,
        box: AsyncSandbox,
        id: str,
        command: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.id = id
        self.process: AsyncProcess | None = None
        self.outcome: Result | PinfoldError | None = None
        self.scrollback = Tail(SCROLLBACK, meter.get().share.tails)
        self.viewer: Viewer | None = None
        self._box, self._command, self._cwd, self._env = box, command, cwd, env
        self._starting = asyncio.Lock()
        self._pump: asyncio.Task[None] | None = None

    async def view(self, since: int = 0, *, take_over: bool = False, pipes: bool = False) -> Viewer:
        """With `pipes`, a program that starts now gets those in place of a terminal."""
        async with self._starting:
            if self.viewer and not take_over:
                raise StateError("this terminal has a viewer; take it over", "already_connected")
            if self.process is None:
                self.follow(await self._start(pipes))
            if self.viewer:
                self.viewer.replaced = True
                self.viewer.close()
            offset = min(max(since, self.scrollback.start), self.scrollback.end)
            self.viewer = Viewer(offset, self.scrollback.since(offset))
            if self.outcome:
                self.viewer.close()
            return self.viewer

    async def _start(self, pipes: bool) -> AsyncProcess:
        box, cwd, env, id = self._box, self._cwd, self._env, int(self.id, 16)
        meter.get().share.require_room()
        if pipes:
            return await box.start(
                self._command or 'exec "$0"', cwd=cwd, env=env, stdin=True, id=id
            )
        return await box.terminal(self._command, cwd=cwd, env=env, id=id)

    def leave(self, viewer: Viewer) -> None:
        viewer.close()
        if self.viewer is viewer:
            self.viewer = None

    def follow(self, process: AsyncProcess) -> None:
        self.process = process
        self._pump = asyncio.create_task(self._relay(process))

    async def _relay(self, process: AsyncProcess) -> None:
        try:
            async for piece in process:
                await pace_output(len(piece.data))
                self.scrollback.add(piece.data)
                if self.viewer:
                    await self.viewer.show(piece)
            self.outcome = await process.wait()
        except PinfoldError as error:
            self.outcome = error
        self.scrollback.finish()
        if self.viewer:
            self.viewer.close()


class Terminals:
    """Those of one sandbox. A terminal's id is its process's, so a later server finds it too."""

    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        self._terminals: dict[str, TerminalSession] = {}

    def create(
        self,
        command: str | None = None,
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> TerminalSession:
        if len(self._terminals) >= MAX_TERMINALS:
            ended = next((id for id, each in self._terminals.items() if each.outcome), None)
            if ended is None:
                message = f"a sandbox has at most {MAX_TERMINALS} terminals; delete some"
                raise StateError(message, "too_many_requests")
            self._terminals.pop(ended).scrollback.close()
        id = name_of(table.fresh(table.TERMINAL))
        self._terminals[id] = TerminalSession(self._box, id, command, cwd, env)
        return self._terminals[id]

    async def find(self, id: str) -> TerminalSession:
        if id not in self._terminals and (process := await self._still_running(id)):
            terminal = self._terminals.setdefault(id, TerminalSession(self._box, id))
            if terminal.process is None:
                terminal.follow(process)
        if id not in self._terminals:
            raise StateError(f"there is no terminal '{printable(id, 80)}'", "terminal_not_found")
        return self._terminals[id]

    async def _still_running(self, id: str) -> AsyncProcess | None:
        ids = (info.id for info in await self._box.processes())
        running = {name_of(each) for each in ids if table.kind_of(each) == table.TERMINAL}
        return await find_process(self._box, id) if id in running else None

    async def delete(self, id: str) -> None:
        terminal = await self.find(id)
        if terminal.process:
            await terminal.process.kill()
        self._terminals.pop(id, None)
        terminal.scrollback.close()

    async def aclose(self) -> None:
        for terminal in self._terminals.values():
            terminal.scrollback.close()
