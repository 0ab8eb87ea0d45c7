"""The client's end of `relay`."""

from __future__ import annotations

import _socket
import itertools
import os
import warnings
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress

from pinfold.backends.channel import R, Stream
from pinfold.backends.local.connection import Connection
from pinfold.backends.named import locations, rpc
from pinfold.kernel.atfork import no_fork
from pinfold.protocol import frames, ops
from pinfold.spec import errors
from pinfold.spec.errors import PinfoldError, PinfoldWarning, StateError

STOPPED = "the sandbox is not running"


class _Relayed(Stream[R]):
    def receive(self, kind: int, body: bytes) -> None:
        if kind != frames.ERROR:
            return super().receive(kind, body)
        fields = frames.decode(body)  # The relay has checked what came from execd.
        del self._carrier.streams[self._number]
        return self.fail(getattr(errors, fields["class"])(fields["message"], fields["code"]))

    async def result(self) -> R:
        result = await super().result()
        for notice in result.pop("notices", ()):  # type: ignore[attr-defined]
            warnings.warn(notice, PinfoldWarning, stacklevel=2)
        return result


class NamedChannel:
    def __init__(self, folder: str) -> None:
        if (door := locations.connect(f"{folder}/socket")) is None:
            raise StateError(STOPPED, "sandbox_stopped")
        with closing(door), no_fork:
            ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
            with closing(theirs):
                for end in (ours, theirs):
                    end.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, 1 << 20)
                rpc.send(door, locations.id_of(folder), "channel", {}, [theirs.fileno()])
        lost = "the process that held the sandbox has ended"
        self._connection = Connection(ours, lambda: StateError(lost, "sandbox_lost"))
        # Far from the daemon's own ids, and from those of any other client.
        self._actions = itertools.count(3 << 62 | int.from_bytes(os.urandom(8)) >> 3)

    def __del__(self) -> None:
        if hasattr(self, "_connection"):
            self.close(StateError("the sandbox is closed"))

    @property
    def failure(self) -> PinfoldError | None:
        return self._connection.failure

    def new_action(self) -> int:
        return next(self._actions)

    def open(self, request: ops.Request[R], action: int = 0, fds: Sequence[int] = ()) -> Stream[R]:
        action = action or (self.new_action() if request.op.action else 0)
        return self._connection.open(request, action, fds, _Relayed)

    def tell(self, request: ops.Request[R]) -> Stream[R]:
        op = request.op
        return self.open(ops.Op(rpc.TOLD + op.name, op.request, op.reply, False)(request.fields))

    def time_frozen(self) -> Callable[[], Awaitable[float]]:
        stream = self.open(ops.TIME_FROZEN({}))

        async def read() -> float:
            with suppress(PinfoldError):
                return (await stream.result())["nanoseconds"] / 1e9
            return float("nan")

        return read

    def was_paused_since(self, moment: float) -> bool:
        """Another client may have paused it, so silence never shows that it is stuck."""
        return True

    def close(self, reason: PinfoldError) -> None:
        self._connection.close(reason)
