"""How busy a sandbox is, against what it may use."""

from __future__ import annotations

import asyncio
import os
import time
from typing import NamedTuple, cast

from pinfold.backends.local.handle import LocalHandle
from pinfold.client.sandbox import AsyncSandbox, handle_of
from pinfold.spec.limits import Limits

_SHORTEST, _LONGEST = 0.1, 5.0  # Seconds over which the CPU's share is taken.


class Reading(NamedTuple):
    cpus: float
    cpu_percent: float
    memory_limit: int
    memory_bytes: int


def allowance(limits: Limits) -> tuple[float, int]:
    """The CPUs and the bytes of memory that a sandbox may use. With no limit, the machine's."""
    memory = limits.memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return float(limits.cpus or len(os.sched_getaffinity(0))), memory


class Gauges:
    def __init__(self, box: AsyncSandbox) -> None:
        self._handle = cast(LocalHandle, handle_of(box))
        self._last = (float("-inf"), 0.0)

    async def _sample(self) -> tuple[float, float, int]:
        found = await self._handle.counters()
        return time.monotonic(), found["cpu_seconds"], found["memory_bytes"]

    async def read(self) -> Reading:
        since, before = self._last
        if time.monotonic() - since > _LONGEST:
            since, before, _ = await self._sample()
        await asyncio.sleep(since + _SHORTEST - time.monotonic())
        now, cpu, memory = await self._sample()
        self._last = now, cpu
        cpus, total = allowance(self._handle.spec.limits)
        share = (cpu - before) / (now - since) / cpus
        return Reading(cpus, round(100 * min(1.0, max(0.0, share)), 2), total, memory)
