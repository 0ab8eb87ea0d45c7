"""The host's end, facing a stand-in for execd that does not keep to the protocol."""

import itertools
import socket
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest

from pinfold import AsyncFiles, Files, StateError
from pinfold.backends.local.channel import LocalChannel
from pinfold.backends.local.connection import Connection
from pinfold.client import processes
from pinfold.concurrency.waiting import drive
from pinfold.protocol import frames, ops
from tests.faults.steps import raise_here
from tests.sandbox.rig import output, refused
from tests.support import eventually

FULL = bytes([1]) * frames.MAX_DATA
ENDED = {"cause": "exited", "exit_code": 0, "nanoseconds": 5, "signal": None}


def frame(kind, body=b"", stream=1):
    return frames.header(kind, stream) + (body if isinstance(body, bytes) else frames.encode(body))


@pytest.fixture
def pair():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    connection = Connection(ours, lambda: StateError("gone", "sandbox_lost"))
    with theirs:
        yield connection, theirs
        connection.close(StateError("the test is over"))


def answer(pair, call, packets):
    connection, peer = pair
    running = types.SimpleNamespace(connection=connection, paused=False, disk=None, guards=None)
    running.was_paused_since = lambda _: False
    channel = LocalChannel(running)
    with ThreadPoolExecutor(1) as pool:
        called = pool.submit(call, channel)
        peer.recv(frames.MAX_FRAME)
        try:
            for packet in packets:
                peer.send(packet)
        except ConnectionError:
            pass
        return called.result()


def files(channel):
    return Files(AsyncFiles(lambda: channel, {}))


def stat(channel):
    return files(channel).stat("x")


def listing(channel):
    return files(channel).list()


def run(channel):
    return drive(processes.run(channel, {"shell": "true", "stdio": [0]}, None, None, 100))


BROKEN = {
    "empty": (stat, [b""]),
    "short": (stat, [b"abc"]),
    "long": (stat, [frame(frames.DATA, bytes(frames.MAX_FRAME))]),
    "unasked": (stat, [frame(frames.RESULT, {}, stream=2)]),
    "a request": (stat, [frame(frames.REQUEST)]),
    "past its credit": (stat, [frame(frames.DATA, FULL)] * 20),
    "tiny frames past its credit": (stat, [frame(frames.DATA)] * 6000),
    "unearned credit": (stat, [frame(frames.CREDIT, (1).to_bytes(8))]),
    "endless parts": (stat, [frame(frames.PART, FULL)] * 300),
    "not fields": (stat, [frame(frames.RESULT, b"l\0\0\0\0")]),
    "a bad entry": (stat, [frame(frames.RESULT, {"entry": ["x"]})]),
    "a bad error": (stat, [frame(frames.ERROR, {"code": 1})]),
    "data in a listing": (listing, [frame(frames.DATA, b"\1x")]),
    "a name with a slash": (
        listing,
        [frame(frames.EVENT, {"entries": [["../x", "file", 0, 0, 0, 0, 0, None]]})],
    ),
    "more than the range": (lambda i: files(i).read("x", length=1), [frame(frames.DATA, FULL)]),
    "a third channel": (run, [frame(frames.DATA, b"\3x")]),
    "an unknown cause": (run, [frame(frames.RESULT, ENDED | {"cause": "boredom"})]),
    "a field of another type": (run, [frame(frames.RESULT, ENDED | {"exit_code": True})]),
    "a missing field": (run, [frame(frames.RESULT, dict([*ENDED.items()][:-1]))]),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_answer_is_an_error_that_other_sandboxes_do_not_feel(pair, shared, case):
    with refused("sandbox_lost", StateError):
        answer(pair, *BROKEN[case])
    assert output(shared, "echo fine") == "fine\n"


def test_a_sound_answer_is_taken(pair):
    assert answer(pair, run, [frame(frames.RESULT, ENDED)]).ok


def test_an_errors_code_is_one_of_ours_and_its_text_is_harmless(pair):
    with refused("internal", match=r"^\\x1b\[2Jtext$"):
        answer(pair, stat, [frame(frames.ERROR, {"code": "made_up", "message": "\x1b[2Jtext"})])


def test_a_peer_that_ignores_a_timeout_is_given_up(pair, monkeypatch):
    def late(channel):
        fields = processes.command_fields("true", None, None, 0.001, None)
        return drive(processes.run(channel, fields, None, None, 100))

    monkeypatch.setattr(processes, "_GRACE", 0.01)
    with refused("sandbox_lost", match="no answer"):
        answer(pair, late, [])


def test_credit_for_unread_data_does_not_pile_it_up_on_the_host(pair):
    connection, peer = pair
    stream, frames_put = connection.open(ops.WRITE({})), 0
    while stream.can_write() and frames_put < 200:
        stream.put(FULL)
        frames_put += 1
        peer.send(frame(frames.CREDIT, (len(FULL) + frames.OVERHEAD).to_bytes(8)))
        eventually(lambda: stream._credit == stream._sent + frames.WINDOW)
    assert frames_put < 200
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(drive, stream.write(b"last"))
        while peer.recv(frames.MAX_FRAME) != frame(frames.DATA, b"last"):
            pass
        waiting.result()


def test_requests_that_are_never_read_are_refused_in_the_end(pair, monkeypatch):
    monkeypatch.setattr("pinfold.backends.local.connection._MAX_BACKLOG", 8 << 20)
    with refused("too_many_requests"):
        for _ in range(20):
            pair[0].open(ops.EXEC({"shell": bytes(1 << 20)}))


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("size", [0, frames.MAX_DATA])
def test_an_interrupted_request_keeps_its_slot_only_if_it_was_sent(pair, queued, size):
    connection, peer = pair
    request, asked = ops.EXEC({"shell": bytes(size)}), set()
    for step in itertools.count(1):
        with connection.silent() if queued else nullcontext():
            landed = raise_here(KeyboardInterrupt(), step)(lambda: connection.open(request))
        with suppress(BlockingIOError):
            while True:
                kind, number, _ = frames.split(peer.recv(frames.MAX_FRAME, socket.MSG_DONTWAIT))
                asked |= {number} if kind == frames.REQUEST else set()
        assert (connection.streams.keys(), connection._backlog) == (asked, 0), step
        if not landed:
            break
    assert len(asked) > 1, "some were interrupted after they were sent"


def test_a_request_that_was_called_off_keeps_no_data_and_claims_no_success(pair):
    connection, peer = pair
    stream = connection.open(ops.READ({}))
    stream.cancel()
    for packet in (frame(frames.DATA, FULL), frame(frames.RESULT, {})):
        peer.send(packet)
    assert drive(stream.next()) is None
    with refused("cancelled"):
        drive(stream.result())
