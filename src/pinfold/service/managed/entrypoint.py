"""What a sandbox runs of its own accord: its entrypoint and its hooks."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from pinfold.backends.base import ENTRYPOINT
from pinfold.client.processes import AsyncProcess
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.node import schedule
from pinfold.service.records.model import IDLE, Hook
from pinfold.service.records.states import Status
from pinfold.service.tasks import race
from pinfold.service.tenants.fairness import Meter, meter, pace_output
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, printable
from pinfold.spec.values import Result

_HOOK_OUTPUT = 16 * 1024
_REST, _LONGEST_UNREST = 0.2, 20
_NOT_RUNNING = (Status.PENDING, Status.PAUSING, Status.PAUSED, Status.RESUMING)


async def begin(managed: ManagedSandbox) -> None:
    if managed.went_on:
        return
    hook = managed.record.request.pre_start
    if hook and not (result := await _run_hook(managed, hook)).ok:
        raise InvalidError(f"the {hook.name} hook {_failure(result)}", "hook_failed")
    # IDLE only keeps a container alive, and a sandbox lives without it.
    process = None
    if (command := managed.record.request.entrypoint) not in (None, IDLE):
        process = await managed.box.start(command, id=ENTRYPOINT)
    try:
        if ready := managed.record.request.ready:
            attempt = partial(_try_ready, managed, ready)
            passing = until_ready("its ready command", ready.timeout, attempt)
            await race(passing, _until_failed(process))
    finally:
        if process:
            process.detach()


async def until_ready(what: str, seconds: float, attempt: Callable[[], Awaitable[str]]) -> None:
    """Repeat `attempt`, which says what is wrong, until nothing is."""
    wrong = "it is still running"
    try:
        async with asyncio.timeout(seconds):
            while wrong := await attempt():
                await asyncio.sleep(0.05)
    except TimeoutError:
        raise StateError(f"{what} did not pass in {seconds} s: {wrong}", "not_ready") from None


async def try_command(managed: ManagedSandbox, command: str | Sequence[str]) -> str:
    result = await managed.box.run(command, max_output=_HOOK_OUTPUT)
    return "" if result.ok else f"it {_failure(result)}"


async def _try_ready(managed: ManagedSandbox, hook: Hook) -> str:
    """With no command, it is ready once its processes have come to rest."""
    if hook.command:
        return await try_command(managed, hook.command)
    before = (await managed.handle.counters())["cpu_seconds"]
    await asyncio.sleep(_REST)
    busy = (await managed.handle.counters())["cpu_seconds"] - before > _REST / 10
    return "it is busy" if busy and time.time() <= managed.record.changed + _LONGEST_UNREST else ""


def _failure(result: Result) -> str:
    return f"{outcome(result)}: {printable((result.stderr or result.stdout).strip()[-500:])}"


async def _until_failed(process: AsyncProcess | None) -> None:
    if process and not (result := await process.wait()).ok:
        raise InvalidError(f"its start command {_failure(result)}", "hook_failed")
    await asyncio.Future()


def watch(managed: ManagedSandbox, exited: Callable[[Result], object]) -> None:
    if managed.record.request.entrypoint not in (None, IDLE):
        managed.tasks.spawn(_follow_entrypoint(managed, exited))
    for hook in managed.record.request.periodic:
        managed.tasks.spawn(_repeat(managed, hook))


def outcome(result: Result) -> str:
    cause = "" if result.cause == "exited" else f" ({result.cause.replace('_', ' ')})"
    return f"exited with code {result.exit_code}{cause}"


async def _follow_entrypoint(managed: ManagedSandbox, exited: Callable[[Result], object]) -> None:
    meter.set(Meter(managed.share))
    while managed.handle.alive:
        await managed.outlast(*_NOT_RUNNING)
        try:
            process = await managed.box.attach(ENTRYPOINT)
            unpaced = 0
            async for piece in process:
                await pace_output(len(piece.data))
                managed.write(piece.data)
                # An entrypoint that only prints is slowed down, and never holds up the server.
                if (unpaced := unpaced + len(piece.data) + 1024) > 256 * 1024:
                    unpaced = 0
                    await asyncio.sleep(0.02)
            exited(await process.wait())
            return
        except StateError as error:
            if error.code != "sandbox_paused":
                return  # The sandbox is lost, which the service notices.
            await asyncio.sleep(0.05)


async def _repeat(managed: ManagedSandbox, hook: Hook) -> None:
    failing = True
    due = time.time()
    while True:
        # Counted from the end of a run, so runs never overlap and those that were missed are lost.
        due = schedule.following(hook.schedule, max(due, time.time()))
        await asyncio.sleep(due - time.time())
        if managed.record.state is not Status.RUNNING:
            continue
        try:
            result = await _run_hook(managed, hook)
            ok, said = result.ok, outcome(result)
        except PinfoldError as error:
            ok, said = False, f"could not run: {error}"
        if failing or not ok:
            managed.tell("process", f"the hook {hook.name} {said}")
        failing = not ok


async def _run_hook(managed: ManagedSandbox, hook: Hook) -> Result:
    result = await managed.box.run(hook.command, timeout=hook.timeout, max_output=_HOOK_OUTPUT)
    managed.write(result.stdout_bytes + result.stderr_bytes)
    return result
