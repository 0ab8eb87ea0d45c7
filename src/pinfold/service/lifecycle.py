"""Starting, ending and recovering sandboxes, for callers who have already been checked.

A sandbox is in `live` from the moment it is admitted until all that it took has been given back,
so quotas count it throughout. It ends through `end` alone, and only once.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial

from pinfold.sandbox import hosted
from pinfold.sandbox.hosted import HostedSandbox
from pinfold.sandbox.values import Result
from pinfold.service import naps, programs
from pinfold.service.fairness import Shares
from pinfold.service.live import Live
from pinfold.service.model import Record
from pinfold.service.node import Node
from pinfold.service.states import State
from pinfold.service.store import Guard, Store
from pinfold.service.tasks import Tasks, explained, log
from pinfold.spec.errors import PinfoldError

Start = Callable[[Live], Awaitable[HostedSandbox]]

_KEPT_OUTPUT = 16 * 1024
_LOST = "its processes are gone: the machine restarted, or they were killed from outside"


class Lifecycle:
    def __init__(
        self, store: Store, node: Node, token: Callable[[str], str], shares: Shares
    ) -> None:
        self.live: dict[str, Live] = {}
        self._rows = store.sandboxes
        self._here = store.node
        self._node = node
        self._token = token
        self._shares = shares
        self._endings = Tasks()
        self._released: set[str] = set()
        self._entering: set[str] = set()
        self._unsaved: dict[str, Live] = {}  # They have ended, and the store may not know.

    def _enter(self, record: Record) -> Live:
        self.live[record.id] = self._manage(record)
        return self.live[record.id]

    def _manage(self, record: Record) -> Live:
        return Live(record, self._token(record.id), self._rows, self._shares.of(record.tenant))

    async def begin(self, record: Record, start: Start, guard: Guard | None) -> Live:
        """It counts from before this first waits, and takes nothing until it has a record."""
        live = self._enter(record)
        live.tell("lifecycle", State.PENDING)
        self._entering.add(live.id)
        try:
            await self._rows.add(live.record, guard)
        except BaseException:
            if not live.ending:
                del self.live[live.id]
            raise
        finally:
            self._entering.discard(live.id)
        if not live.ending:
            self.provision(live, start)
        return live

    def provision(self, live: Live, start: Start) -> None:
        """Take it from Pending to Running, or else to Failed."""
        live.tasks.spawn(self._provision(live, start))

    async def _provision(self, live: Live, start: Start) -> None:
        try:
            live.started = await start(live)
            await programs.begin(live)
            await live.save()
            # The time that a pull or a hook took is not taken out of its life.
            timeout, expires = live.record.order.timeout, live.record.expires
            if timeout and expires and live.record.reason != "rolling_back":
                expires = max(expires, time.time() + timeout)
            await live.move(State.RUNNING, expires=expires)
        except Exception as error:
            live.failure = explained(error)
            self.end(live, State.FAILED, live.failure.code, str(live.failure))
        else:
            programs.watch(live, partial(self._exited, live))

    def _exited(self, live: Live, result: Result) -> None:
        state = State.TERMINATED if result.ok else State.FAILED
        reason = "out_of_memory" if result.cause == "out_of_memory" else "entrypoint_exited"
        self.end(live, state, reason, f"the entrypoint {programs.outcome(result)}")

    def end(self, live: Live, state: State, reason: str, message: str) -> Awaitable[None]:
        """It ends whether or not the result is awaited. The first reason given stands."""
        if live.ending is None:
            live.ending = self._endings.spawn(self._end(live, state, reason, message))
        return asyncio.shield(live.ending)

    async def _end(self, live: Live, state: State, reason: str, message: str) -> None:
        await live.tasks.cancel()
        async with live.lock:
            try:
                try:
                    if state is State.TERMINATED and live.record.state is not State.STOPPING:
                        await live.move(State.STOPPING, reason, message)
                finally:
                    await self._release(live)
            except Exception:
                log.exception("clearing up after a sandbox failed", extra={"sandbox": live.id})
            output = live.output[-_KEPT_OUTPUT:].decode("utf-8", "replace")
            del self.live[live.id]
            self._released.discard(live.id)
            hidden = reason == "user_delete"
            self._unsaved[live.id] = live
            await live.move(state, reason, message, output="" if hidden else output, hidden=hidden)
            if not live.unsaved:
                self._unsaved.pop(live.id, None)

    async def _release(self, live: Live) -> None:
        await live.detach_all()
        if live.started:
            await live.started.close()
        if live.record.order.mounts:
            self._released.add(live.id)
            family = {o.id for o in self.live.values() if o.record.family == live.record.family}
            await self._node.release(live.record, last_of_family=family <= self._released)

    def inspect(self, live: Live) -> None:
        """End it if it is due to, or has died."""
        if live.lost:
            self.end(live, State.FAILED, "sandbox_lost", _LOST)
        elif (live.record.expires or math.inf) <= time.time() and not naps.spare(live):
            self.end(live, State.TERMINATED, "ttl_expiry", "it reached its time of expiry")

    async def recover(self) -> None:
        """Bring the records and what the keeper holds into agreement."""
        kept = await hosted.recover()
        for record in await self._rows.unended(node=self._here):
            live = self._enter(record)
            if record.id in kept:
                live.take_over(*kept.pop(record.id))
        for box, _ in kept.values():
            await box.close()
        await asyncio.gather(*map(self._resume_care, list(self.live.values())))
        await self._node.keep_only([live.record for live in self.live.values()])

    async def _resume_care(self, live: Live) -> None:
        record = live.record
        if record.state is State.STOPPING:
            return await self.end(live, State.TERMINATED, record.reason, record.message)
        if record.state is State.PENDING and (record.reason or not live.started):
            message = "the server stopped while it was starting"
            return await self.end(live, State.FAILED, "server_restarted", message)
        if not (live.started and live.started.alive):
            return await self.end(live, State.FAILED, "sandbox_lost", _LOST)
        try:
            if record.state in (State.PAUSING, State.RESUMING):
                # Either may have been cut off halfway, and after both steps it is known to be so.
                await live.box.pause()
                if record.state is State.RESUMING:
                    await live.box.resume()
        except PinfoldError as error:
            return await self.end(live, State.FAILED, error.code, str(error))
        live.tell("lifecycle", "taken over by a restarted server")
        if record.state not in (State.RUNNING, State.PAUSED):
            await live.move(State.PAUSED if live.box.paused else State.RUNNING)
        programs.watch(live, partial(self._exited, live))
        return self.inspect(live)

    async def stored(self, tenant: str | None, id: str) -> Record:
        """The record of one that is not live, even if the store failed as it ended."""
        await self._save_end(id)
        return await self._rows.get(tenant, id)

    async def _save_end(self, id: str) -> None:
        if (gone := self._unsaved.get(id)) and gone.record.ended:
            await self._rows.update(gone.record)
            self._unsaved.pop(id, None)

    async def settle(self) -> None:
        """After the store has failed, or has been out of reach: make it and the truth agree."""
        for id in list(self._unsaved):
            await self._save_end(id)
        known, stored = set(self.live), self.live.keys() - self._entering
        rows = {record.id: record for record in await self._rows.unended(node=self._here)}
        for id in stored:
            if (live := self.live.get(id)) is None:
                continue
            if id not in rows:
                self.end(live, State.FAILED, "node_lost", "its node had been given up for lost")
            elif rows[id].model_dump_json() != live.record.model_dump_json():
                await live.update()
        # A create was told that it had failed, but its record had been added.
        for id in rows.keys() - known - self.live.keys() - self._unsaved.keys():
            message = "the database failed while it was starting"
            await self._manage(rows[id]).move(State.FAILED, "server_restarted", message)

    async def write_off(self, reason: str, message: str) -> None:
        """End the records of sandboxes whose processes are known to be gone."""
        for live in list(map(self._enter, await self._rows.unended(node=self._here))):
            await self.end(live, State.TERMINATED, reason, message)
        await self._node.keep_only([])

    async def close(self) -> None:
        """Stop looking after the sandboxes, which run on."""
        for live in list(self.live.values()):
            await (asyncio.wait([live.ending]) if live.ending else live.tasks.cancel())
