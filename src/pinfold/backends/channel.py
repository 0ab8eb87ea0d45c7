"""How commands, files and notebooks reach execd, wherever the sandbox is.

Whatever comes from execd may be hostile. A stream takes only the frames that it has given credit
for, and gives out only results that match their op's schema.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from functools import cache
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar

from pinfold.concurrency.waiting import Bell, Expired
from pinfold.protocol import frames, ops
from pinfold.spec import errors
from pinfold.spec.errors import PinfoldError, StateError, afresh, printable

if TYPE_CHECKING:
    from threading import RLock

R = TypeVar("R")
Fields = dict[str, Any]

MAX_ID = 2**63 - 1  # The ids above it are the ones that Pinfold chooses.
_MAX_EVENT_VALUES = 20_000  # A full page of a listing has fewer.
_MAX_RESULT_VALUES = 100_000  # As has the answer to the largest diff.
_TYPES = {kind.__name__: kind for kind in (int, bool, str, bytes, list)} | {"None": type(None)}

_ERRORS: dict[type[PinfoldError], str] = {
    errors.FileError: """not_found already_exists permission_denied read_only is_a_directory
        not_a_directory not_a_file not_empty disk_full io_error path_escapes cross_device
        too_large""",
    errors.InvalidError: """invalid_argument unknown_user id_conflict id_expired bad_mount
        unknown_op""",
    errors.PatchError: "patch_invalid patch_conflict",
    errors.StateError: """no_such_process process_ended stdin_closed too_many_requests cancelled
        freeze_timeout out_of_memory""",
}
_CLASSES = {code: kind for kind, codes in _ERRORS.items() for code in codes.split()}


class Channel(Protocol):
    """The way to one execd. A rollback gives a sandbox a new one. No method blocks."""

    @property
    def failure(self) -> PinfoldError | None:
        """Why it takes no more requests, once that is so."""

    def new_action(self) -> int:
        """An id that nothing else has used."""

    def open(self, request: ops.Request[R], action: int = 0) -> Stream[R]:
        """Send a caller's request. An action gets a new id, unless it is given one."""

    def tell(self, request: ops.Request[R]) -> Stream[R]:
        """As `open`, for Pinfold's own clean-up. During a pause it waits, where it can."""

    def time_frozen(self) -> Callable[[], Awaitable[float]]:
        """Ask now, and read later, for how many seconds in all captures have frozen the sandbox.

        It reads as NaN if that cannot be found out.
        """

    def was_paused_since(self, moment: float) -> bool:
        """Whether a pause may explain execd's silence since that `time.monotonic`."""

    def close(self, reason: PinfoldError) -> None:
        """End every request with `reason`, and refuse the rest."""


class Carrier(Protocol):
    """What a stream needs of the socket that it shares with others."""

    lock: RLock
    streams: dict[int, Stream[Any]]

    def send(self, pieces: list[bytes | memoryview]) -> None: ...

    def congested(self) -> bool: ...

    def count_parts(self, size: int) -> None: ...


async def within(
    channel: Channel, seconds: float | None, wait: Callable[[float | None], Awaitable[bool]]
) -> bool:
    """Give `wait` that long to succeed, not counting the time that a capture freezes execd."""
    if not seconds:
        return await wait(seconds)
    if await wait(0):
        return True
    deadline, before, left = monotonic() + seconds, channel.time_frozen(), seconds
    while not await wait(left):
        now = monotonic()
        frozen = await channel.time_frozen()() - await before()
        if not (left := deadline + frozen - now) > 0:
            return False
        left = max(left, 0.05)  # It may be frozen still.
    return True


def violation(what: object) -> StateError:
    return StateError(
        f"the sandbox broke the protocol: {printable(str(what), 200)}", "sandbox_lost"
    )


@cache
def _types(shape: type) -> dict[str, list[type]]:
    return {
        name: [_TYPES[kind.partition("[")[0]] for kind in annotation.split(" | ")]
        for name, annotation in shape.__annotations__.items()
    }


def expect(shape: type[R], fields: Any) -> R:
    """`fields`, if they are those of `shape`. What is inside a list is the caller's to check."""
    for name, kinds in _types(shape).items():  # type: ignore[arg-type]
        if not isinstance(fields, dict) or type(fields.get(name, ...)) not in kinds:
            raise violation(f"{name} is not a {kinds[0].__name__}")
    checked: R = fields
    return checked


def _fields(body: bytes, most: int = _MAX_RESULT_VALUES) -> Fields:
    try:
        return frames.decode(body, most)
    except frames.MalformedError as error:
        raise violation(error) from None


def _refusal(body: bytes) -> PinfoldError:
    fields = expect(ops.Failure, _fields(body))
    code, text = fields["code"], fields["message"]
    # A patch's error quotes lines, one to a line.
    lines = text.split("\n") if _CLASSES.get(code) is errors.PatchError else [text]
    message = "\n".join(map(printable, lines[:100]))
    return _CLASSES[code](message, code) if code in _CLASSES else PinfoldError(message)


class Stream(Generic[R]):
    """One request. As a context manager, it calls the request off if it has not ended."""

    def __init__(self, carrier: Carrier, number: int, reply: type[R]) -> None:
        self._carrier, self._number, self._reply = carrier, number, reply
        self._inbox: deque[tuple[int, bytes]] = deque()
        self._parts: list[bytes] = []
        self._outcome: tuple[int, bytes] | PinfoldError | None = None
        self._result: R | None = None
        self._granted = frames.WINDOW  # The credit that execd was given, and what it has spent.
        self._spent = 0
        self._consumed = 0
        self._credit = frames.WINDOW  # The same, the other way.
        self._sent = 0
        self._cancelled = self._dropped = False
        self.unread = False  # Nobody will take its data or events, so they are not kept.
        self.position = 0  # The number of the next piece of data.
        self.bell = Bell()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    @property
    def ended(self) -> bool:
        return self._outcome is not None

    def has_item(self) -> bool:
        return bool(self._inbox)

    def take(self, keep: Callable[[bytes], object] | None = None) -> bytes | Fields | None:
        """The next data, whose first byte is its channel, or the next event, if one has come.

        Data goes to `keep` first, and does so again next time if a signal handler raises meanwhile.
        """
        with self._carrier.lock:
            if not self._inbox:
                return None
            kind, body = self._inbox[0]
            if keep and kind == frames.DATA:
                keep(body)
            self._consumed += len(body) + frames.OVERHEAD
            self.position += kind == frames.DATA
            del self._inbox[0]
            if self._consumed >= frames.WINDOW // 4:
                self._granted += self._consumed
                self._send(frames.CREDIT, self._consumed.to_bytes(8))
                self._consumed = 0
        return body if kind == frames.DATA else _fields(body, _MAX_EVENT_VALUES)

    async def next(
        self, timeout: float | None = None, keep: Callable[[bytes], object] | None = None
    ) -> bytes | Fields | None:
        """As `take`, but waits. None at the end, and `Expired` after `timeout`."""
        while True:
            if not await self.bell.until(lambda: self._inbox or self._outcome, timeout):
                raise Expired
            ended = self.ended  # Read first: what came before the end is in the inbox by now.
            if (item := self.take(keep)) is not None or ended:
                return item

    def can_write(self) -> bool:
        # Credit alone would not do: execd can give it for data that it has never read.
        return self._sent < self._credit and not self._carrier.congested()

    def put(self, data: bytes | memoryview) -> None:
        """Send one frame of data. The caller has checked `can_write`."""
        self._sent += len(data) + frames.OVERHEAD
        self._send(frames.DATA, data)

    async def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data).cast("B")
        for at in range(0, len(view), frames.MAX_DATA):
            await self.bell.until(lambda: self.can_write() or self._outcome)
            if self.ended:
                return
            self.put(view[at : at + frames.MAX_DATA])

    def end_input(self) -> None:
        self._send(frames.END, b"")

    def cancel(self) -> None:
        """What has not been taken is dropped, unless the request has already ended."""
        if self._cancelled or self.ended:
            return
        with self._carrier.lock:
            if not self.ended:
                self.unread = True
                self._dropped |= bool(self._inbox)
                self._inbox.clear()
                self._send(frames.CANCEL, b"")
                self._cancelled = True  # Last, so that one that was interrupted can be repeated.

    async def result(self) -> R:
        await self.bell.until(lambda: self._outcome)
        assert self._outcome is not None
        if isinstance(self._outcome, PinfoldError):
            raise afresh(self._outcome)
        kind, body = self._outcome
        if kind == frames.ERROR:
            raise _refusal(body)
        if self._dropped:
            raise StateError("the request was called off", "cancelled")
        if self._result is None:
            self._result = expect(self._reply, _fields(body))
        return self._result

    def _send(self, kind: int, body: bytes | memoryview) -> None:
        if self._outcome is None:
            self._carrier.send([frames.header(kind, self._number), body])

    def receive(self, kind: int, body: bytes) -> None:
        """Called by the reader. Fields are decoded later, on the time of whoever asked."""
        if kind in (frames.DATA, frames.EVENT):
            # Beyond its credit, execd may send one frame of data and a few small events.
            if self._spent - self._granted > 2 * frames.MAX_FRAME:
                raise violation("it sent more than it had credit for")
            self._spent += len(body) + frames.OVERHEAD
            self._dropped |= self.unread
            if not self.unread:
                self._inbox.append((kind, body))
        elif kind == frames.CREDIT:
            self._credit += int.from_bytes(body[:8])
            if self._credit > self._sent + frames.WINDOW or not any(body):
                raise violation("it gave credit for data that was never sent")
        elif kind == frames.PART and len(body) == frames.MAX_DATA:
            self._parts.append(body)
            self._carrier.count_parts(len(body))
        elif kind in (frames.RESULT, frames.ERROR):
            self._carrier.count_parts(-frames.MAX_DATA * len(self._parts))
            self._outcome, self._parts = (kind, b"".join([*self._parts, body])), []
            del self._carrier.streams[self._number]
        else:
            raise violation(f"a frame of kind {kind}")
        self.bell.ring()

    def fail(self, error: PinfoldError) -> None:
        self._outcome = self._outcome or error
        self.bell.ring()
