"""A sandbox that has not ended, with everything that the server holds for it in memory."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, TypeVar, cast

from pinfold.backends.local.handle import LocalHandle
from pinfold.client.sandbox import AsyncSandbox, handle_of, sandbox_over
from pinfold.concurrency.waiting import offload
from pinfold.service.processes.table import ProcessTable
from pinfold.service.records.model import Event, SandboxRecord
from pinfold.service.records.states import ENDED, Status, check_move
from pinfold.service.records.store import Rows
from pinfold.service.tasks import Tasks, log
from pinfold.service.tenants.fairness import TenantShare
from pinfold.spec.errors import PinfoldError, StateError, printable

T = TypeVar("T")

MAX_EVENTS = 50
MAX_OUTPUT = 256 * 1024
_NOTE_FORMAT = 1


def read_note(note: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        match json.loads(note):
            case {"format": format, "notes": dict(notes)} if format == _NOTE_FORMAT:
                return notes
    return None


class ManagedSandbox:
    """`record` is the truth, and the store follows it."""

    def __init__(
        self, record: SandboxRecord, token: str, rows: Rows[SandboxRecord], share: TenantShare
    ) -> None:
        self.id = record.id
        self.token = token
        self.record = record
        self.share = share
        self.notes: dict[str, Any] = {}
        self.output = bytearray()  # The end of what the entrypoint and the hooks wrote.
        self.started: AsyncSandbox | None = None
        self.failure: PinfoldError | None = None  # Why it did not start.
        self.unsaved = False
        self.ending: asyncio.Task[None] | None = None
        self.lock = asyncio.Lock()  # For pausing, resuming, forking and taking snapshots.
        self.tasks = Tasks()  # Cancelled when it ends or is rolled back.
        self.used = time.time()
        self.minds_idleness = bool(record.request.auto_pause.after_idle)
        self.went_on = False  # Its processes are those of a live fork or rollback.
        self.waking = False
        self.disowned = False  # Its record has ended, or is another node's.
        self.stays_until = 0.0  # It does not hibernate by itself before then.
        self._callers: set[asyncio.Task[Any]] = set()  # Only if it minds idleness.
        self._rows = rows
        self._moved = asyncio.Event()
        self._attached: dict[object, Any] = {}

    @property
    def box(self) -> AsyncSandbox:
        if self.started is None and self.record.state is Status.PAUSED:
            raise StateError("the sandbox is hibernated; resume it first", "sandbox_paused")
        if self.started is None:
            raise StateError("the sandbox is still starting", "sandbox_pending")
        return self.started

    @property
    def handle(self) -> LocalHandle:
        return cast(LocalHandle, handle_of(self.box))

    @property
    def lost(self) -> bool:
        """Its processes are gone, and not by our doing."""
        there = self.record.state in (Status.RUNNING, Status.PAUSED) and not self.record.hibernated
        return there and self.started is not None and not self.handle.alive

    def attached(self, key: object, factory: Callable[[], T]) -> T:
        """An edge's own state, made once. Its `aclose`, if any, is awaited at the end."""
        if key not in self._attached:
            self._attached[key] = factory()
        found: T = self._attached[key]
        return found

    def part(self, kind: Callable[[AsyncSandbox], T]) -> T:
        """The sandbox's one `kind(box)`, which lasts until it ends or is rolled back."""
        return self.attached(kind, lambda: kind(self.box))

    def view(self, kind: Callable[[ProcessTable], T]) -> T:
        """As `part`, for a view of the sandbox's processes."""
        return self.attached(kind, lambda: kind(self.part(ProcessTable)))

    async def detach_all(self) -> None:
        while self._attached:
            if close := getattr(self._attached.popitem()[1], "aclose", None):
                try:
                    await close()
                except Exception:
                    log.exception("closing a part of a sandbox failed", extra={"sandbox": self.id})

    async def save(self) -> None:
        """Let the sandbox, with its notes, policy and vault as they are now, survive the server."""
        note = json.dumps({"format": _NOTE_FORMAT, "notes": self.notes})
        await offload(lambda: self.handle.keep(self.id, note.encode()))

    def take_over(self, handle: LocalHandle) -> bool:
        """False if its note is damaged, or is a later release's."""
        if (notes := read_note(handle.note or b"")) is not None:
            self.started, self.notes = sandbox_over(handle), notes
        return notes is not None

    def touch(self) -> None:
        """Someone used it, which puts off its expiry if it was made that way."""
        if self.minds_idleness and (task := asyncio.current_task()):
            if task not in self._callers:
                task.add_done_callback(self._left)
            self._callers.add(task)
        seconds, expires = self.record.request.renew_on_access, self.record.expires
        # Not more than once a second, as each renewal is a write.
        if seconds and expires and not self.ending and time.time() + seconds > expires + 1:
            self.record = self.record.but(expires=time.time() + seconds)
            self.tasks.spawn(self.write_behind())

    def _left(self, task: asyncio.Task[Any]) -> None:
        self._callers.discard(task)
        self.used = time.time()

    @property
    def idle_seconds(self) -> float:
        """Since it was resumed, or the last request to it ended."""
        return 0 if self._callers else time.time() - max(self.used, self.record.changed)

    def write(self, data: bytes) -> None:
        self.output += data
        del self.output[:-MAX_OUTPUT]

    def tell(self, scope: Literal["lifecycle", "process"], text: str) -> None:
        """Add to its events, which are stored with the next update."""
        event = Event(time=time.time(), scope=scope, text=printable(text, 500))
        events = (*self.record.events, event)[-MAX_EVENTS:]
        self.record = self.record.but(events=events)

    async def update(self, **changes: object) -> None:
        """If they cannot be stored, they are undone."""
        before = {name: getattr(self.record, name) for name in changes}
        self.record = self.record.but(**changes)
        try:
            self.disowned = not await self._rows.update_own(self.record)
        except PinfoldError:
            self.record = self.record.but(**before)
            raise

    async def write_behind(self) -> None:
        """What has happened has happened. If the store fails, `Lifecycle.settle` catches it up."""
        self.unsaved = True
        with suppress(PinfoldError):
            self.disowned = not await self._rows.update_own(self.record)
            self.unsaved = False

    async def move(
        self, state: Status, reason: str = "", message: str = "", **more: object
    ) -> None:
        check_move(self.record.state, state)
        self.tell("lifecycle", ": ".join(filter(None, (state, reason, message))))
        log.info("sandbox", extra={"sandbox": self.id, "state": state, "reason": reason})
        now = time.time()
        more |= {"state": state, "reason": reason, "message": message, "changed": now}
        self.record = self.record.but(**more, ended=now if state in ENDED else None)
        try:
            await self.write_behind()
        finally:
            moved, self._moved = self._moved, asyncio.Event()
            moved.set()

    async def outlast(self, *states: Status, seconds: float | None = None) -> None:
        """Wait until it is in none of `states`, or until `seconds` have passed."""
        if self.record.state not in states:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.record.state in states:
                    await self._moved.wait()
