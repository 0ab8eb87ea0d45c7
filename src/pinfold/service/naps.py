"""Pausing and resuming, and the kind of pause that stops a sandbox's clock.

An ordinary pause leaves the time of expiry as it is. A sandbox that naps expires only after its
order's `nap.keep`, if it has one, and gets a new life when it wakes.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from pinfold.service import checks
from pinfold.service.live import Live
from pinfold.service.settings import Settings
from pinfold.service.states import State
from pinfold.spec.errors import PinfoldError

if TYPE_CHECKING:
    from pinfold.service.core import Service

_LEAST_AWAKE = 300
_REASON = "nap"


def keep_for(settings: Settings, seconds: int | None) -> int | None:
    """A server that bounds a sandbox's life bounds its naps too."""
    if seconds is not None and settings.max_timeout:
        checks.check_lifetime(settings, seconds)
    return seconds or settings.max_timeout


def _after(seconds: float | None, since: float | None = None) -> float | None:
    return None if seconds is None else (since or time.time()) + seconds


async def _freeze(live: Live) -> None:
    try:
        await live.move(State.PAUSING)
        await live.box.pause()
    except BaseException:
        await live.move(State.RUNNING)
        raise


async def pause(live: Live) -> None:
    """An ordinary pause, for one who holds it."""
    await _freeze(live)
    await live.move(State.PAUSED)


async def _fall_asleep(live: Live, keep: int | None) -> None:
    await _freeze(live)
    await live.move(State.PAUSED, _REASON, expires=_after(keep))


async def begin(service: Service, tenant: str, id: str) -> None:
    async with service.sandboxes.holding(tenant, id, State.RUNNING) as live:
        await _fall_asleep(live, keep_for(service.settings, live.record.order.nap.keep))


def is_napping(live: Live) -> bool:
    return live.record.state is State.PAUSED and live.record.reason == _REASON


def spare(live: Live) -> bool:
    """Its time is up. True if it naps instead of ending, or is on its way into or out of a nap."""

    async def nap() -> None:
        async with live.lock:
            record = live.record
            if record.expires is None or record.expires > time.time() or is_napping(live):
                return
            if record.state is State.PAUSED:
                await live.update(reason=_REASON, expires=_after(record.order.nap.keep))
            elif record.state is State.RUNNING:
                try:
                    await _fall_asleep(live, record.order.nap.keep)
                except PinfoldError as error:
                    live.tell("lifecycle", f"it could not be paused at its expiry: {error}")
                    await _change(live, on_expiry=False)

    if live.ending or not live.record.order.nap.on_expiry or is_napping(live):
        return False
    if not live.lock.locked():  # Otherwise it is looked at again soon.
        live.tasks.spawn(nap())
    return True


async def _change(live: Live, **changes: object) -> None:
    order = live.record.order
    await live.update(order=order.but(nap=order.nap.model_copy(update=changes)))


async def keep(service: Service, tenant: str, id: str, seconds: int | None) -> None:
    """Set how long it may stay paused, also for a nap that has begun."""
    seconds = keep_for(service.settings, seconds)
    async with service.sandboxes.holding(tenant, id, State.RUNNING, State.PAUSED) as live:
        await _change(live, keep=seconds)
        if is_napping(live):
            await live.update(expires=_after(seconds, live.record.changed))


async def rouse(service: Service, tenant: str, id: str, seconds: int) -> Live:
    """Have it running, for at least that long. One that never expires stays so."""
    checks.check_lifetime(service.settings, seconds)
    async with service.sandboxes.holding(tenant, id, State.RUNNING, State.PAUSED) as live:
        if live.record.state is State.PAUSED:
            await resume(live, seconds)
        until = time.time() + seconds
        if (live.record.expires or until) < until:
            await live.update(expires=until)
    return live


def expiry_once_running(live: Live, seconds: int | None = None) -> float | None:
    """After a nap it lives for `seconds`, or else for its first timeout."""
    timeout = live.record.order.timeout
    return _after(timeout and (seconds or timeout)) if is_napping(live) else live.record.expires


async def resume(live: Live, seconds: int | None = None) -> None:
    """For one who holds it."""
    before = live.record
    try:
        await live.move(State.RESUMING, expires=expiry_once_running(live, seconds))
        await live.box.resume()
    except BaseException:
        await live.move(State.PAUSED, before.reason, expires=before.expires)
        raise
    await live.move(State.RUNNING)


async def wake_on_use(service: Service, live: Live) -> None:
    """Someone who may use it has called. It resumes if it was made that way."""
    record = live.record
    if record.state is State.PAUSED and record.order.nap.wakes:
        seconds = max(record.order.timeout or 0, _LEAST_AWAKE)
        most = service.settings.max_timeout or seconds
        await rouse(service, record.tenant, live.id, min(seconds, most))
