"""What execd sends. Each target takes any bytes, and fails only if the product is wrong."""

import contextlib
import threading
from types import SimpleNamespace

from pinfold import PinfoldError, StateError
from pinfold.backends.channel import Stream
from pinfold.client.sandbox import sandbox_over
from pinfold.concurrency.waiting import drive
from pinfold.protocol import frames

_ENTRY = ["name", "file", 1, 0o644, 2, 0, 0, None]
_ENDED = {"cause": "exited", "exit_code": 0, "signal": None, "nanoseconds": 5}
_PROCESS = {"id": b"\1" * 8, "pid": 2, "command": "x", "terminal": False, "started": 3}
_NEXT = b"\xff\xff"


def fields(data):
    """Fields are refused, or come back the same from their own encoding."""
    with contextlib.suppress(frames.MalformedError):
        frames.split_request(frames.split(data)[2])
    try:
        value = frames.decode(data)
    except frames.MalformedError:
        return
    again = frames.encode(value)
    assert len(again) <= len(data) and repr(frames.decode(again)) == repr(value)


fields.seeds = lambda: [frames.encode(v) for v in (_ENDED, _PROCESS, {"entries": [_ENTRY]})]


class _Answering:
    """A channel on which a request's whole answer is there at once, and then execd is gone."""

    failure = None

    def __init__(self, packets):
        self._packets, self.lock = packets, threading.RLock()
        self.send = self.count_parts = self.congested = self.tell = lambda *_: None

    def new_action(self):
        return 1

    def open(self, request, *_):
        stream = Stream(self, 1, request.op.reply)
        self.streams = {1: stream}
        try:
            for packet in self._packets:
                if packet and not stream.ended:
                    stream.receive(packet[0], packet[1:])
        except PinfoldError as error:
            stream.fail(error)
        stream.fail(StateError("gone", "sandbox_lost"))
        return stream


async def _follow(box):
    process = await box.start("x")
    async for _ in process:
        pass
    await process.wait()


async def _watch(box):
    async for _ in await box.files.watch():
        pass


_CALLS = [
    (lambda box: box.run("x"), [b"\1out", {"resumes_at": 4}], _ENDED),
    (_follow, [_PROCESS, b"\2err", {"resumes_at": 4}], _ENDED),
    (lambda box: box.processes(), [_PROCESS], {}),
    (lambda box: box.files.stat("x"), [], {"entry": _ENTRY}),
    (lambda box: box.files.list(), [{"entries": [_ENTRY]}], {"total": 1}),
    (lambda box: box.files.read("x", length=9), [b"\1data"], {"entry": _ENTRY}),
    (lambda box: box.files.write("x", b"data"), [], {"entry": _ENTRY}),
    (lambda box: box.patch("x"), [], {"changes": [["x", "added"]]}),
    (_watch, [{}, {"path": "x", "kind": "added"}], {}),
]


def answers(data):
    """Whatever execd answers, a call ends, with a value or an error of ours that is plain text."""
    channel = _Answering(data[1:].split(_NEXT))
    box = sandbox_over(SimpleNamespace(id="fuzzed", channel=lambda: channel))
    try:
        drive(_CALLS[sum(data[:1]) % len(_CALLS)][0](box))
    except PinfoldError as error:
        assert str(error).replace("\n", "").isprintable(), str(error)


def _answer_seeds():
    def packet(kind, item):
        return bytes([frames.DATA]) + item if type(item) is bytes else bytes([kind]) + encode(item)

    encode = frames.encode
    refusal = packet(frames.ERROR, {"code": "patch_conflict", "message": "no"})
    for number, (_, items, result) in enumerate(_CALLS):
        for last in (packet(frames.RESULT, result), refusal):
            yield bytes([number]) + _NEXT.join([*(packet(frames.EVENT, i) for i in items), last])


answers.seeds = _answer_seeds
