"""Each tenant's share of the server: of its event loop, of its memory, and of its requests.

Work whose size a tenant or a sandbox chooses is done in steps, with `pace` between them. A tenant's
steps wait in one queue, which gets about `_SLICE` of each round of the event loop however many
streams the tenant has. While other tenants are calling, the queue also rests for as long as it has
worked, which leaves the GIL and the CPU to the threads and processes that their calls need.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from pinfold.concurrency.waiting import offload
from pinfold.protocol.frames import WINDOW
from pinfold.service.settings import ServerSettings, Tenant
from pinfold.service.tenants.tail import Tails
from pinfold.spec.errors import StateError

T = TypeVar("T")

ITEM = 1024  # What one message, row or file costs, in bytes of copying.
STEP = 32 * 1024
MAX_UNCOUNTED = 64 * 1024  # Any request may hold this much, even if its tenant has no room.

_SLICE = 0.0005
_LARGEST_BATCH = 8
_LATELY = 0.25
_REQUEST_SECONDS = 0.003  # About what starting a command costs, in all its later steps.
_FEW_ITEMS = 64


class TenantShare:
    def __init__(self, shares: TenantShares, tenant: str, quotas: Tenant) -> None:
        self.tenant = tenant
        self.held = 0
        self.tails = Tails(quotas.max_buffered_output // 2)
        self.computing = asyncio.Lock()
        self._shares, self._quotas = shares, quotas
        self._tokens, self._refilled = 0.0, float("-inf")
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._dealing = False
        self._batch = 1
        self._began = self._worked = self._last_start = 0.0

    def count_request(self) -> None:
        """A token bucket that holds one second's requests."""
        self._shares.note_call(self.tenant)
        if (rate := self._quotas.max_requests_per_second) is None:
            return
        now = time.monotonic()
        self._tokens = min(max(rate, 1), self._tokens + (now - self._refilled) * rate)
        self._refilled = now
        if self._tokens < 1:
            message = f"you are over your limit, max_requests_per_second = {rate:g}"
            raise StateError(message, "too_many_requests")
        self._tokens -= 1

    async def stagger(self) -> None:
        """While other tenants are calling, the requests of a burst begin one after another."""
        before, self._last_start = self._last_start, time.monotonic()
        if self._last_start - before < _REQUEST_SECONDS and self._shares.others_call(self.tenant):
            await self.turn()
            self._worked += _REQUEST_SECONDS

    def has_room(self, size: int = 0) -> bool:
        return self.held + self.tails.size + size <= self._quotas.max_buffered_output

    def require_room(self, size: int = WINDOW) -> None:
        """By default, for what one more command may write before anyone reads it."""
        if not self.has_room(size):
            most = self._quotas.max_buffered_output
            raise StateError(
                f"this would pass your quota, max_buffered_output = {most}. Read or close the "
                "replies that are open.",
                "quota_exceeded",
            )

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Count memory that is already in use, whether or not there is room for it."""
        self.held += size
        try:
            yield
        finally:
            self.held -= size

    async def turn(self, besides: float = 0) -> None:
        """Wait to do one step, which lasts until the caller next suspends.

        `besides` is seconds of work that was done for the tenant outside its steps.
        """
        self._worked += besides
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        if not self._dealing:
            self._dealing = True
            self._deal()
        await turn

    def _deal(self) -> None:
        # Callbacks run in order, so exactly these steps come between the two readings of the clock.
        loop = asyncio.get_running_loop()
        loop.call_soon(self._begin)
        for _ in range(min(self._batch, len(self._waiting))):
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
        loop.call_soon(self._end)

    def _begin(self) -> None:
        self._began = time.thread_time()

    def _end(self) -> None:
        spent = time.thread_time() - self._began
        self._batch = min(2 * self._batch, _LARGEST_BATCH) if spent < _SLICE / 2 else 1
        self._worked = self._worked + spent if self._shares.others_call(self.tenant) else 0
        if self._worked >= 2 * _SLICE:  # The loop's timers count whole milliseconds.
            asyncio.get_running_loop().call_later(self._worked, self._deal)
            self._worked = 0
        elif self._waiting:
            self._deal()
        else:
            self._dealing = False


class TenantShares:
    """The tenant "" is everyone who has not yet shown a key or a token."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._shares: dict[tuple[str, bool], TenantShare] = {}
        self._latest = ("", float("-inf"))  # Who called last, and when.
        self._before = float("-inf")  # When any other tenant last did.

    def of(self, tenant: str, *, ports: bool = False) -> TenantShare:
        """Visitors to a tenant's ports need no key, so they get a share apart from its own."""
        if (tenant, ports) not in self._shares:
            self._shares[tenant, ports] = TenantShare(self, tenant, self._settings.tenant(tenant))
        return self._shares[tenant, ports]

    def note_call(self, tenant: str) -> None:
        if tenant != self._latest[0]:
            self._before = self._latest[1]
        self._latest = tenant, time.monotonic()

    def others_call(self, tenant: str) -> bool:
        last = self._before if tenant == self._latest[0] else self._latest[1]
        return time.monotonic() - last < _LATELY


class Meter:
    """What one request takes of a share. The tasks that the request starts inherit it."""

    def __init__(self, share: TenantShare) -> None:
        self.share = share
        self.held = 0
        self._counted = False
        self._unpaced = 0

    def charge_to(self, share: TenantShare) -> None:
        self.share.held -= self.held
        self.share = share
        share.held += self.held

    def count_request(self) -> None:
        """Only once, though a request may be admitted in several places."""
        if not self._counted:
            self._counted = True
            self.share.count_request()

    def hold(self, size: int) -> bool:
        """Take memory until `release`, which the request's end calls. False if there is no room."""
        if self.held + size > MAX_UNCOUNTED and not self.share.has_room(size):
            return False
        self.held += size
        self.share.held += size
        return True

    def require(self, size: int) -> None:
        if not self.hold(size):
            self.share.require_room(size)

    def release(self, size: int) -> None:
        self.held -= size
        self.share.held -= size

    async def pace(self, size: int) -> None:
        self._unpaced += ITEM + size
        if self._unpaced >= STEP:
            self._unpaced = 0
            await self.share.turn()


meter: ContextVar[Meter] = ContextVar("meter")


async def pace(size: int = 0) -> None:
    """Call it before each item of work, with the item's bytes. A short request never waits."""
    await meter.get().pace(size)


async def pace_output(size: int) -> None:
    """As `pace`, for a piece of a process's output, behind which a window's worth can pile up."""
    current = meter.get()
    with current.share.holding(WINDOW):
        await current.pace(size)


async def compute(items: int, work: Callable[[], T]) -> T:
    """Python's work on many items, if it has no steps: on a thread, one at a time for a tenant."""
    if items <= _FEW_ITEMS:
        return work()
    async with meter.get().share.computing:
        return await offload(work)
