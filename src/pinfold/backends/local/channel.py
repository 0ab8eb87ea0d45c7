"""The channel to a sandbox on this machine, and what the host enforces around each request."""

from __future__ import annotations

import warnings
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from pinfold.backends.channel import MAX_ID, Carrier, R, Stream
from pinfold.concurrency.waiting import offload
from pinfold.protocol import ops
from pinfold.spec.errors import FileError, PinfoldError, PinfoldWarning, StateError, printable

if TYPE_CHECKING:
    from pinfold.backends.local.instance import Instance

_CHANGING: tuple[str, ...]
_CHANGING = ("exec", "attach", "patch", "write", "mkdir", "move", "remove", "chmod", "chown")
_CHANGING += ("unpack",)


class LocalChannel:
    """It keeps its instance alive, as a process that outlives its `Sandbox` object needs."""

    def __init__(self, instance: Instance) -> None:
        self._instance, self._connection = instance, instance.connection

    @property
    def failure(self) -> PinfoldError | None:
        return self._connection.failure

    def new_action(self) -> int:
        return self._connection.new_action()

    def open(self, request: ops.Request[R], action: int = 0, fds: Sequence[int] = ()) -> Stream[R]:
        instance = self._instance
        if instance.paused:
            raise StateError("the sandbox is paused; call resume() first", "sandbox_paused")
        if instance.guards and request.op is ops.EXEC:
            instance.guards.catch_up()
        if request.op.name in _CHANGING and (instance.disk or instance.guards):
            checked = partial(_Checked, instance, request)
            return self._connection.open(request, action, fds, checked)
        return self._connection.open(request, action, fds)

    def tell(self, request: ops.Request[R]) -> Stream[R]:
        return self._connection.open(request)

    def time_frozen(self) -> Callable[[], Awaitable[float]]:
        seconds = self._connection.clock.lost()

        async def read() -> float:
            return seconds

        return read

    def was_paused_since(self, moment: float) -> bool:
        return self._instance.was_paused_since(moment)

    def close(self, reason: PinfoldError) -> None:
        self._connection.close(reason)


class _Checked(Stream[R]):
    """A request that can change files. A `write` is called off where it would pass the limit."""

    def __init__(
        self, instance: Instance, request: ops.Request[R], carrier: Carrier, number: int, _: object
    ) -> None:
        super().__init__(carrier, number, request.op.reply)
        self._disk = disk = instance.disk
        self._guards = instance.guards
        self._trips = disk.trips if disk else 0
        self._room = disk.room() if disk and request.op in (ops.WRITE, ops.UNPACK) else MAX_ID
        self._path = str(request.fields.get("path"))

    async def write(self, data: bytes | memoryview) -> None:
        self._room -= memoryview(data).nbytes
        if self._room < 0:
            return self.cancel()
        return await super().write(data)

    async def result(self) -> R:
        if self._room < 0:
            message = f"{printable(self._path, 4096)}: it would exceed the sandbox's disk limit"
            raise FileError(message, "disk_full")
        result = await super().result()
        if disk := self._disk:
            await offload(lambda: disk.check(after_request=True))
            if isinstance(result, dict) and "cause" in result and disk.trips > self._trips:
                result["cause"] = "disk_full"  # It may have finished between two checks.
        if guards := self._guards:
            if guards.is_behind():
                await offload(guards.catch_up)
            for notice in guards.notices():
                warnings.warn(notice, PinfoldWarning, stacklevel=2)
        return result
