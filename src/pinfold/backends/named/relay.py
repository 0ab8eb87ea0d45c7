"""A client's requests and descriptors, passed on to execd through the sandbox's own channel.

The client speaks execd's protocol, and is the same user. Each request has a thread, so one whose
reader is slow holds up no other. An error also names its class, and a result may bring notices.
"""

from __future__ import annotations

import _socket
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol

from pinfold.backends.channel import Stream
from pinfold.backends.local.channel import LocalChannel
from pinfold.backends.named.notices import collecting
from pinfold.backends.named.rpc import ELSEWHERE, TOLD
from pinfold.concurrency.waiting import drive
from pinfold.protocol import frames, ops
from pinfold.spec import errors
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, printable


class _Request:
    def __init__(self, stream: Stream[Any], send: Callable[[int, bytes], None]) -> None:
        self.stream, self._send = stream, send
        self._input: deque[bytes | None] = deque()
        self._granted, self._spent = frames.WINDOW, 0

    def receive(self, kind: int, body: bytes) -> None:
        if kind == frames.CREDIT:
            self._granted += int.from_bytes(body[:8])
        elif kind == frames.CANCEL:
            self.stream.cancel()
            self._granted += 1 << 30  # What is left is one window.
        else:
            self._input.append(body if kind == frames.DATA else None)
        self.stream.bell.ring()

    def _can_give(self) -> bool:
        return self.stream.has_item() and self._spent < self._granted

    def _can_take(self) -> bool:
        return bool(self._input) and (self._input[0] is None or self.stream.can_write())

    def _is_over(self) -> bool:
        return self.stream.ended and not self.stream.has_item()

    async def answer(self) -> dict[str, Any]:
        stream = self.stream
        while not self._is_over():
            await stream.bell.until(lambda: self._can_give() or self._can_take() or self._is_over())
            if self._can_give() and (item := stream.take()) is not None:
                body = item if isinstance(item, bytes) else frames.encode(item)
                self._spent += len(body) + frames.OVERHEAD
                self._send(frames.DATA if body is item else frames.EVENT, body)
            if not self._can_take():
                continue
            if (data := self._input.popleft()) is None:
                stream.end_input()
            else:
                await stream.write(data)
                self._send(frames.CREDIT, (len(data) + frames.OVERHEAD).to_bytes(8))
        result: dict[str, Any] = await stream.result()
        return result


class _Sandbox(Protocol):
    def channel(self) -> LocalChannel: ...
    def command_defaults(self, fields: Any) -> Any: ...


class Relay:
    """`sandbox` is asked anew for each request, as a client may outlast a run."""

    def __init__(
        self, sock: _socket.socket, sandbox: Callable[[], AbstractContextManager[_Sandbox]]
    ) -> None:
        self._socket, self._sandbox = sock, sandbox
        self._requests: dict[int, _Request] = {}
        self._parts: dict[int, list[bytes]] = {}
        self._commands: dict[int, tuple[LocalChannel, int]] = {}  # Those that end with the client.

    def serve(self) -> None:
        """Until the client has gone."""
        self._socket.setblocking(True)
        try:
            while self._read():
                pass
        except (OSError, frames.MalformedError):
            pass
        finally:
            for channel, action in list(self._commands.values()):
                with suppress(PinfoldError):
                    channel.tell(ops.END({"process": action.to_bytes(8)}))
            for request in list(self._requests.values()):
                request.receive(frames.CANCEL, b"")
            with suppress(OSError):  # It is closed when the last thread lets go of it.
                self._socket.shutdown(_socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()

    def _read(self) -> bool:
        frame, rights, *_ = self._socket.recvmsg(frames.MAX_FRAME, 64, _socket.MSG_CMSG_CLOEXEC)
        fds = [fd for _, _, data in rights for fd in memoryview(data).cast("i")]
        if not frame:
            return False
        kind, number, body = frames.split(frame)
        if kind == frames.PART:
            self._parts.setdefault(number, []).append(body)
        elif kind == frames.REQUEST:
            try:
                self._open(number, b"".join([*self._parts.pop(number, ()), body]), fds)
            except PinfoldError as error:
                self._refuse(number, error)
                return error.code != ELSEWHERE  # The client then looks for its new holder.
            finally:
                for fd in fds:
                    os.close(fd)
        elif request := self._requests.get(number):  # Else it has just ended.
            request.receive(kind, body)
        elif kind == frames.CANCEL:
            self._parts.pop(number, None)
        return True

    def _open(self, number: int, body: bytes, fds: list[int]) -> None:
        name, action, encoded = frames.split_request(body)
        with self._sandbox() as sandbox:
            channel, fields = sandbox.channel(), frames.decode(encoded)
            fields = sandbox.command_defaults(fields) if name == ops.EXEC.name else fields
        if name == ops.TIME_FROZEN.name:
            seconds: float = drive(channel.time_frozen()())  # type: ignore[arg-type]
            return self._finish(number, {"nanoseconds": int(seconds * 1e9)})
        if (op := ops.BY_NAME.get(name.removeprefix(TOLD))) is None or op.private:
            raise InvalidError(f"there is no request '{printable(name)}'", "unknown_op")
        if name.startswith(TOLD):
            stream = channel.tell(op(fields))
            stream.unread = False
        else:
            stream = channel.open(op(fields), action, fds)
        if op is ops.EXEC and not fields.get("keep"):
            self._commands[number] = channel, action
        self._requests[number] = _Request(stream, lambda *frame: self._send(number, *frame))
        try:
            threading.Thread(target=self._answer, args=(number,), daemon=True).start()
        except RuntimeError:
            self._requests.pop(number).stream.cancel()
            raise StateError("there is no thread for the request", "too_many_requests") from None
        return None

    def _answer(self, number: int) -> None:
        request = self._requests[number]
        try:
            with request.stream, collecting() as notices:
                result = drive(request.answer())
            self._commands.pop(number, None)
            self._finish(number, result | {"notices": notices})
        except PinfoldError as error:
            self._refuse(number, error)
        except OSError as error:
            self._refuse(number, errors.FileError(str(error)))
        finally:
            del self._requests[number]

    def _finish(self, number: int, result: dict[str, Any]) -> None:
        with suppress(OSError):
            for frame in frames.in_parts(frames.RESULT, number, frames.encode(result)):
                self._socket.send(frame, _socket.MSG_NOSIGNAL)

    def _refuse(self, number: int, error: PinfoldError) -> None:
        self._commands.pop(number, None)
        known = next(c for c in type(error).__mro__ if c.__module__ == errors.__name__)
        fields = {"class": known.__name__, "code": error.code, "message": str(error)[:30_000]}
        self._send(number, frames.ERROR, frames.encode(fields))

    def _send(self, number: int, kind: int, body: bytes) -> None:
        with suppress(OSError):  # `serve` is about to see that the client has gone.
            self._socket.sendmsg([frames.header(kind, number), body], [], _socket.MSG_NOSIGNAL)
