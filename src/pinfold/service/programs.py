"""What a sandbox runs of its own accord: its entrypoint and its hooks."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from pinfold.sandbox.processes import AsyncProcess
from pinfold.sandbox.values import Result
from pinfold.service import actions, schedule
from pinfold.service.fairness import Meter, meter, pace_output
from pinfold.service.live import Live
from pinfold.service.model import IDLE, Hook
from pinfold.service.states import State
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, printable

_HOOK_OUTPUT = 16 * 1024
_NOT_RUNNING = (State.PENDING, State.PAUSING, State.PAUSED, State.RESUMING)


async def begin(live: Live) -> None:
    hook = live.record.order.pre_start
    if hook and not (result := await _run_hook(live, hook)).ok:
        said = printable((result.stderr or result.stdout).strip()[-500:])
        raise InvalidError(f"the {hook.name} hook {outcome(result)}: {said}", "hook_failed")
    if process := await _start_entrypoint(live):
        process.detach()


async def _start_entrypoint(live: Live) -> AsyncProcess | None:
    command = live.record.order.entrypoint
    # That one only keeps a container alive, and a sandbox lives without it.
    return None if command in (None, IDLE) else await live.box.start(command, id=actions.ENTRYPOINT)


def watch(live: Live, exited: Callable[[Result], object]) -> None:
    if live.record.order.entrypoint not in (None, IDLE):
        live.tasks.spawn(_follow_entrypoint(live, exited))
    for hook in live.record.order.periodic:
        live.tasks.spawn(_repeat(live, hook))


def outcome(result: Result) -> str:
    cause = "" if result.cause == "exited" else f" ({result.cause.replace('_', ' ')})"
    return f"exited with code {result.exit_code}{cause}"


async def _follow_entrypoint(live: Live, exited: Callable[[Result], object]) -> None:
    meter.set(Meter(live.share))
    while live.box.alive:
        await live.outlast(*_NOT_RUNNING)
        try:
            process = await live.box.attach(actions.ENTRYPOINT)
            unpaced = 0
            async for piece in process:
                await pace_output(len(piece.data))
                live.write(piece.data)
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


async def _repeat(live: Live, hook: Hook) -> None:
    failing = True
    due = time.time()
    while True:
        # Counted from the end of a run, so runs never overlap and those that were missed are lost.
        due = schedule.following(hook.schedule, max(due, time.time()))
        await asyncio.sleep(due - time.time())
        if live.record.state is not State.RUNNING:
            continue
        try:
            result = await _run_hook(live, hook)
            ok, said = result.ok, outcome(result)
        except PinfoldError as error:
            ok, said = False, f"could not run: {error}"
        if failing or not ok:
            live.tell("process", f"the hook {hook.name} {said}")
        failing = not ok


async def _run_hook(live: Live, hook: Hook) -> Result:
    result = await live.box.run(hook.command, timeout=hook.timeout, max_output=_HOOK_OUTPUT)
    live.write(result.stdout_bytes + result.stderr_bytes)
    return result
