"""Commands that one request starts and others ask about."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pinfold.backends.channel import Channel, within
from pinfold.service.processes.table import Kind, Launch, ProcessTable, TrackedProcess, id_for_key
from pinfold.spec.errors import StateError, printable, suppress_code

MAX_TEXT = 4096
_GRACE = 3


async def interrupt(command: TrackedProcess, channel: Channel) -> None:
    """Ask it to end, and then kill whatever is left of it."""

    async def settled(seconds: float | None) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(command.settled.wait(), seconds)
        return command.settled.is_set()

    with suppress_code("process_ended", "no_such_process"):
        await command.process.signal(signal.SIGTERM)
    await within(channel, _GRACE, settled)
    await command.process.kill()
    await within(channel, _GRACE, settled)


class Commands:
    def __init__(self, table: ProcessTable) -> None:
        self._table = table

    async def start(
        self,
        command: str | Sequence[str],
        *,
        text: str | None = None,
        key: str | None = None,
        background: bool = False,
        **how: Any,
    ) -> TrackedProcess:
        """Unless it is in the background, the caller reads its `output`.

        With a `key` that was used before, nothing starts, and this is the earlier command.
        """
        text = text or (command if isinstance(command, str) else " ".join(command))
        launch = Launch((text[:MAX_TEXT],))
        started = await self._table.start(command, launch, id=id_for_key(key), **how)
        return self._followed(started) if background else started

    def _followed(self, reader: TrackedProcess) -> TrackedProcess:
        entry = self._table.entries.get(reader.id, reader)
        if entry is reader:
            self._table.follow(entry)
        else:  # An earlier request has seen to it.
            reader.process.detach()
        return entry

    async def find(self, id: str) -> TrackedProcess:
        if known := self._table.current(id):
            return known
        if (reader := await self._table.attach(id)) is None:
            raise StateError(f"there is no command '{printable(id, 80)}'", "command_not_found")
        found = self._followed(reader)
        if id not in await self._table.running(*Kind):
            await found.settled.wait()
        return found
