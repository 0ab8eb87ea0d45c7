"""Pausing and resuming, and suspending: the kind of pause that stops a sandbox's clock.

An ordinary pause leaves the time of expiry as it is. A suspended sandbox expires only after its
`auto_pause.keep`, if it has one, and gets a new lifetime when it resumes. Callers hold its lock.
"""

from __future__ import annotations

import asyncio
import json
import math
import time
from contextlib import closing, suppress

from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.node import checks
from pinfold.service.records.model import ActivityProbe, SandboxRecord
from pinfold.service.records.states import Status
from pinfold.service.settings import ServerSettings
from pinfold.spec.errors import PinfoldError

_LEAST_RESUMED, _LONGEST_ANSWER = 300, 16 * 1024
_REASON = "nap"  # As records have it.
HIBERNATED = "hibernated"  # If it is loaded for a look, it goes back to disk.
IDLE = "idle"  # The server paused it in order to hibernate it, and any request resumes it.


def retention(settings: ServerSettings, seconds: int | None) -> int | None:
    """A server that bounds a sandbox's life bounds its suspensions too."""
    if seconds is not None and settings.max_timeout:
        checks.check_lifetime(settings, seconds)
    return seconds or settings.max_timeout


def _after(seconds: float | None, since: float | None = None) -> float | None:
    return None if seconds is None else (since or time.time()) + seconds


async def _freeze(managed: ManagedSandbox) -> None:
    try:
        await managed.move(Status.PAUSING)
        await managed.box.pause()
    except BaseException:
        await managed.move(Status.RUNNING)
        raise


async def pause(managed: ManagedSandbox, reason: str = "") -> None:
    await _freeze(managed)
    await managed.move(Status.PAUSED, reason)


async def suspend(managed: ManagedSandbox, keep: int | None) -> None:
    await _freeze(managed)
    await managed.move(Status.PAUSED, _REASON, expires=_after(keep))


def is_suspended(managed: ManagedSandbox) -> bool:
    return managed.record.state is Status.PAUSED and managed.record.reason == _REASON


def pause_on_expiry(managed: ManagedSandbox) -> bool:
    """Its time is up. True if it is suspended instead of ending, or is on its way in or out."""

    async def expire() -> None:
        async with managed.lock:
            record = managed.record
            if record.expires is None or record.expires > time.time() or is_suspended(managed):
                return
            if record.state is Status.PAUSED:
                await managed.update(reason=_REASON, expires=_after(record.request.auto_pause.keep))
            elif record.state is Status.RUNNING:
                try:
                    await suspend(managed, record.request.auto_pause.keep)
                except PinfoldError as error:
                    managed.tell("lifecycle", f"it could not be paused at its expiry: {error}")
                    await _change(managed, on_expiry=False)

    if managed.ending or not managed.record.request.auto_pause.on_expiry or is_suspended(managed):
        return False
    if not managed.lock.locked():  # Otherwise it is looked at again soon.
        managed.tasks.spawn(expire())
    return True


def pause_if_idle(managed: ManagedSandbox) -> None:
    policy = managed.record.request.auto_pause

    def is_due() -> bool:
        running = managed.record.state is Status.RUNNING and not managed.ending
        return running and managed.idle_seconds >= (policy.after_idle or math.inf)

    async def rest() -> None:
        async with managed.lock:
            if is_due() and not (policy.probe and await _is_active(managed, policy.probe)):
                with suppress(PinfoldError):
                    return await pause(managed) if is_due() else None
            managed.used = time.time()
        return None

    if is_due() and not managed.lock.locked():
        managed.tasks.spawn(rest())


async def _is_active(managed: ManagedSandbox, probe: ActivityProbe) -> bool:
    """One that gives no clear answer counts as active."""
    with suppress(PinfoldError, OSError, ValueError, LookupError, TypeError, RecursionError):
        async with asyncio.timeout(probe.timeout):
            reader, writer = await asyncio.open_connection(
                sock=await managed.box.connect(probe.port)
            )
            with closing(writer):
                writer.write(f"GET {probe.path} HTTP/1.0\r\nHost: localhost\r\n\r\n".encode())
                answer = b""
                while len(answer) < _LONGEST_ANSWER and (
                    more := await reader.read(_LONGEST_ANSWER)
                ):
                    answer += more
        head, _, body = answer.partition(b"\r\n\r\n")
        return head.split()[1] != b"200" or json.loads(body)["active"] is not False
    return True


async def _change(managed: ManagedSandbox, **changes: object) -> None:
    request = managed.record.request
    await managed.update(request=request.but(auto_pause=request.auto_pause.but(**changes)))


async def set_retention(managed: ManagedSandbox, seconds: int | None) -> None:
    """Set how long it may stay paused, also if it is suspended already."""
    await _change(managed, keep=seconds)
    if is_suspended(managed):
        await managed.update(expires=_after(seconds, managed.record.changed))


async def ensure_running(managed: ManagedSandbox, seconds: int) -> None:
    """Have it running, for at least that long. One that never expires stays so."""
    if managed.record.state is Status.PAUSED:
        await resume(managed, seconds)
    until = time.time() + seconds
    if (managed.record.expires or until) < until:
        await managed.update(expires=until)


def expiry_once_running(managed: ManagedSandbox, seconds: int | None = None) -> float | None:
    """If it was suspended, it lives for `seconds` or its first timeout."""
    if not is_suspended(managed):
        return managed.record.expires
    timeout = managed.record.request.timeout
    return _after(timeout and (seconds or timeout))


async def resume(managed: ManagedSandbox, seconds: int | None = None) -> None:
    before = managed.record
    try:
        await managed.move(Status.RESUMING, expires=expiry_once_running(managed, seconds))
        await managed.box.resume()
    except BaseException:
        await managed.move(Status.PAUSED, before.reason, expires=before.expires)
        raise
    await managed.move(Status.RUNNING)


def lifetime_on_use(settings: ServerSettings, record: SandboxRecord) -> int | None:
    """If it is paused and a call is to resume it, the seconds for which that does."""
    if record.state is not Status.PAUSED or not record.request.auto_pause.resumes_on_use:
        return None
    seconds = max(record.request.timeout or 0, _LEAST_RESUMED)
    return min(seconds, settings.max_timeout or seconds)
