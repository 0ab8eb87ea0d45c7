"""One end of an intercepted HTTP/2 connection, over h2, and bounded against a hostile peer.

h2's exceptions can quote a header, which may hold a secret. None is ever shown.
"""

from __future__ import annotations

import asyncio
import contextlib
import struct
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import hpack
from h2.errors import ErrorCodes
from h2.settings import SettingCodes, Settings

from pinfold.network.inject import Headers
from pinfold.network.sniff import MAX_HEAD, PREFACE
from pinfold.network.streams import CHUNK, ByteStream

MAX_STREAMS = 256
MAX_FRAME = 16 * 1024
MAX_STREAM_WINDOW = 1024 * 1024
MAX_CONNECTION_WINDOW = 16 * 1024 * 1024
_TABLE_CHANGES = 64  # hpack remembers each until it next encodes.
_ITEM_COST = 256  # About what Python takes to keep a frame, or a header.
_FRAMES_PER_TURN = 16
_HEADERS, _PUSH_PROMISE, _GOAWAY, _CONTINUATION = 1, 5, 7, 9


class ViolationError(ConnectionAbortedError):
    """The peer broke the protocol or a limit, and the whole connection ends."""

    def __init__(self, code: int = ErrorCodes.PROTOCOL_ERROR) -> None:
        super().__init__()
        self.code = code


class Frames:
    """Cuts bytes into frames. h2 would gather 16 MiB before it looked at a frame's size. No I/O."""

    def __init__(self, preface: bytes = b"") -> None:
        self._preface, self._rest, self._block = preface, b"", 0

    def feed(self, data: bytes) -> Iterator[bytes]:
        data, at = self._rest + data, len(self._preface)
        if not data.startswith(self._preface[: len(data)]):
            raise ViolationError
        if len(data) < at:
            self._rest = data
            return
        self._preface = b""
        while at + 9 <= len(data):
            size, kind = int.from_bytes(data[at : at + 3]), data[at + 3]
            if size > MAX_FRAME:
                raise ViolationError(ErrorCodes.FRAME_SIZE_ERROR)
            if (end := at + 9 + size) > len(data):
                break
            if kind in (_HEADERS, _PUSH_PROMISE, _CONTINUATION):
                self._block = size + (self._block if kind == _CONTINUATION else 0)
                if self._block > MAX_HEAD:
                    raise ViolationError(ErrorCodes.ENHANCE_YOUR_CALM)
            yield data[at:end]
            at = end
        self._rest = data[at:]


class _Encoder(hpack.Encoder):
    """Compresses nothing, so that no size hints at a credential, and no table grows."""

    def encode(self, headers: Any, huffman: bool = True) -> bytes:
        return super().encode([hpack.NeverIndexedHeaderTuple(*each) for each in headers], False)


class _Connection(h2.connection.H2Connection):
    MAX_CLOSED_STREAMS = 4 * MAX_STREAMS


class Part(NamedTuple):
    """What came on a stream: headers, data, or else a reset with its code."""

    headers: Headers | None = None
    data: bytes = b""
    last: bool = False
    reset: int | None = None
    window: int = 0

    @property
    def cost(self) -> int:
        fields = (len(name) + len(value) + _ITEM_COST for name, value in self.headers or ())
        return _ITEM_COST + len(self.data) + sum(fields)


class Http2Stream:
    """A stream of one peer. Its sender gets more window only as parts are taken from here."""

    def __init__(self, peer: Http2Peer, number: int) -> None:
        self._peer, self.number = peer, number
        self._parts: deque[Part] = deque()
        self._arrived = asyncio.Event()
        self._taken = 0  # The cost of the part that is being passed on.
        self.ended = False

    def put(self, part: Part) -> None:
        self._parts.append(part)
        self._arrived.set()
        self.ended |= part.last
        self._peer.charge(part.cost)

    async def take(self) -> Part:
        self._peer.charge(-self._taken)
        self._taken = 0
        while not self._parts:
            self._arrived.clear()
            await self._arrived.wait()
        parts = [self._parts.popleft()]
        while parts[-1].data and self._parts and self._parts[0].data and len(parts) < 16:
            parts.append(self._parts.popleft())
        self._taken = sum(part.cost for part in parts)
        self._acknowledge(parts)
        return parts[-1]._replace(data=b"".join(part.data for part in parts))

    def _acknowledge(self, parts: list[Part]) -> None:
        if window := sum(part.window for part in parts):
            self._peer.call(self._peer.h2.acknowledge_received_data, window, self.number)

    def send_headers(self, headers: Headers, *, last: bool) -> None:
        self._peer.call(self._peer.h2.send_headers, self.number, headers, last)

    async def send(self, data: bytes, *, last: bool = False) -> None:
        peer, at = self._peer, 0
        while at < len(data):
            await peer.wait_for_room()
            window = peer.call(peer.h2.local_flow_control_window, self.number)
            if window is None:
                return
            if window <= 0:
                await peer.changed()
                continue
            piece = data[at : at + min(window, MAX_FRAME)]
            at += len(piece)
            peer.call(peer.h2.send_data, self.number, piece, last and at == len(data))
        if last and not data:
            peer.call(peer.h2.end_stream, self.number)

    def close(self, code: int) -> None:
        """Reset it, unless it has ended both ways, and let go of what it holds."""
        with contextlib.suppress(h2.exceptions.H2Error):  # It may never have opened.
            self._peer.call(self._peer.h2.reset_stream, self.number, code)
        self._acknowledge([*self._parts])
        self._peer.charge(-self._taken - sum(part.cost for part in self._parts))
        self._parts.clear()
        self._taken = 0
        self._peer.streams.pop(self.number, None)
        self._peer.notify()


class Http2Peer:
    """`charge` accounts for memory, and raises when the sandbox has had too much."""

    def __init__(
        self, stream: ByteStream, charge: Callable[[int], None], *, is_server: bool
    ) -> None:
        self._stream, self.charge = stream, charge
        self.streams: dict[int, Http2Stream] = {}
        self.greeted = False
        self._frames = Frames(b"" if is_server else PREFACE)
        self._outbox = bytearray()
        self._table_changes = self._last = 0
        self._changed, self._unsent = asyncio.Event(), asyncio.Event()
        self._closed = False
        options = h2.config.H2Configuration(is_server, normalize_inbound_headers=False)
        self.h2 = _Connection(options)
        self.h2.encoder = _Encoder()
        self.h2.decoder.max_header_list_size = MAX_HEAD
        settings = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEAD,
            SettingCodes.INITIAL_WINDOW_SIZE: MAX_STREAM_WINDOW,
        }
        self.h2.local_settings = Settings(is_server, settings)
        self.h2.initiate_connection()
        self.call(self.h2.increment_flow_control_window, MAX_CONNECTION_WINDOW - 65535)
        if not is_server:
            self.h2.receive_data(PREFACE)  # `Frames` checks the real one.

    def call(self, method: Callable[..., Any], *arguments: object) -> Any:
        """Call h2, and queue what it has to send. None if the stream has closed."""
        try:
            return None if self._closed else method(*arguments)
        except h2.exceptions.NoSuchStreamError:
            return None
        finally:
            self._queue(self.h2.data_to_send())

    def _queue(self, data: bytes) -> None:
        if data:
            self._outbox += data
            self._unsent.set()
            self.charge(len(data))

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        """Wait until a window, a setting, the outbox or the number of streams may have changed."""
        await self._changed.wait()

    async def wait_for_room(self, most: int = CHUNK) -> None:
        while len(self._outbox) > most and not self._closed:
            await self.changed()

    def go_away(self, code: int) -> None:
        """By hand, because h2 would then refuse to finish the streams that are open."""
        last = self._last = self._last or self.h2.highest_inbound_stream_id  # It must not grow.
        self._queue(struct.pack(">xHBxIII", 8, _GOAWAY, 0, last, code))

    async def flush(self) -> None:
        data, self._outbox = self._outbox, bytearray()
        self.notify()
        await self._stream.send(bytes(data))
        self.charge(-len(data))

    async def write(self) -> None:
        """Send what is queued until `finish`. A task of its own, so that reading never stalls."""
        while self._outbox or not self._closed:
            await self._unsent.wait()
            self._unsent.clear()
            await self.flush()

    def finish(self) -> None:
        """Take nothing more to send."""
        self._closed = True
        self._unsent.set()
        self.notify()

    async def read(
        self,
        opened: Callable[[Http2Stream], None],
        reset: Callable[[int], None],
        leaving: Callable[[int], None],
    ) -> None:
        """Read until the peer hangs up. `leaving` gets the last stream that it will serve."""
        while data := await self._stream.recv():
            for count, frame in enumerate(self._frames.feed(data), 1):
                if frame[3] == _GOAWAY:  # See `go_away`.
                    leaving(int.from_bytes(frame[9:13]) & 0x7FFFFFFF)
                else:
                    for event in self._receive(frame):
                        self._dispatch(event, opened, reset)
                if count % _FRAMES_PER_TURN == 0 or frame[3] in (_HEADERS, _CONTINUATION):
                    await asyncio.sleep(0)  # The thread serves other sandboxes too.
                    await self.wait_for_room(4 * CHUNK)  # It may ping, and never read.
            await self.wait_for_room(4 * CHUNK)

    def _receive(self, frame: bytes) -> list[h2.events.Event]:
        try:
            events = self.h2.receive_data(frame)
        except (h2.exceptions.H2Error, ValueError) as error:
            self.h2.clear_outbound_data_buffer()
            raise ViolationError(getattr(error, "error_code", ErrorCodes.PROTOCOL_ERROR)) from None
        self._queue(self.h2.data_to_send())
        return events

    def _dispatch(
        self,
        event: h2.events.Event,
        opened: Callable[[Http2Stream], None],
        reset: Callable[[int], None],
    ) -> None:
        if isinstance(event, h2.events.RemoteSettingsChanged):
            self.greeted = True
            self._table_changes += SettingCodes.HEADER_TABLE_SIZE in event.changed_settings
            if self._table_changes > _TABLE_CHANGES:
                raise ViolationError(ErrorCodes.ENHANCE_YOUR_CALM)
        if isinstance(event, h2.events.RemoteSettingsChanged | h2.events.WindowUpdated):
            self.notify()
        elif (part := _part(event)) is not None:
            number: int = vars(event)["stream_id"]
            if isinstance(event, h2.events.RequestReceived):
                self.streams[number] = Http2Stream(self, number)
                self.streams[number].put(part)
                opened(self.streams[number])
            elif stream := self.streams.get(number):
                stream.put(part)
            elif part.window:
                self.call(self.h2.acknowledge_received_data, part.window, number)
            if part.reset is not None:
                self.notify()
                reset(number)


def _part(event: h2.events.Event) -> Part | None:
    last = getattr(event, "stream_ended", None) is not None
    if isinstance(event, h2.events.DataReceived):
        return Part(data=event.data, last=last, window=event.flow_controlled_length)
    if isinstance(event, h2.events.StreamReset):
        return Part(reset=int(event.error_code), last=True)
    if (headers := getattr(event, "headers", None)) is not None:
        return Part([(bytes(name), bytes(value)) for name, value in headers], last=last)
    return None
