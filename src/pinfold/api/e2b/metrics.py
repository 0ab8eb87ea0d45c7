"""The readings of a sandbox's CPU, memory and disk."""

from __future__ import annotations

import asyncio
import math
import shutil
import time
from collections import deque
from contextlib import suppress
from typing import Any

from pinfold.api.e2b import wire
from pinfold.service.core import Service
from pinfold.service.managed.gauges import Gauges, Reading
from pinfold.service.managed.sandbox import ManagedSandbox
from pinfold.service.records.states import Status
from pinfold.spec.errors import PinfoldError

MAX_READINGS = 720
_SECONDS, _PER_SECOND = 5, 40  # For one sandbox, and at most for all of them.


class History:
    """Counting the disk takes a walk, so that is done only when someone asks."""

    def __init__(self, service: Service, managed: ManagedSandbox) -> None:
        self._service, self._managed, self._disk = service, managed, 0
        self._readings: deque[tuple[float, Reading, int]] = deque(maxlen=MAX_READINGS)
        managed.tasks.spawn(self._keep())

    @classmethod
    def of(cls, service: Service, managed: ManagedSandbox) -> History:
        return managed.attached(cls, lambda: cls(service, managed))

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(max(_SECONDS, len(self._service.lifecycle.managed) / _PER_SECOND))
            with suppress(PinfoldError):
                await self._read()

    async def _read(self, disk: bool = False) -> None:
        if self._managed.record.state is Status.RUNNING:
            reading = await self._managed.part(Gauges).read()
            self._disk = (await self._managed.box.usage()).disk_bytes if disk else self._disk
            self._readings.append((time.time(), reading, self._disk))

    async def all(self) -> list[dict[str, Any]]:
        """The last is of this moment, unless the sandbox is paused."""
        await self._read(disk=True)
        limit = self._managed.record.request.limits.disk
        free = shutil.disk_usage(self._service.state).free
        return [
            {
                "timestamp": wire.moment(at),
                "timestampUnix": int(at),
                "cpuCount": math.ceil(reading.cpus),
                "cpuUsedPct": reading.cpu_percent,
                "memUsed": reading.memory_bytes,
                "memTotal": reading.memory_limit,
                "memCache": 0,
                "diskUsed": disk,
                "diskTotal": limit or disk + free,
            }
            for at, reading, disk in self._readings
        ]
