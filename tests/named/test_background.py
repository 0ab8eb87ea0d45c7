"""The daemon's threads that no request waits for."""

import math
import socket
import threading
import time
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest

from pinfold import Sandbox, StateError
from pinfold.backends.local.unix_sockets import Acceptor
from pinfold.backends.named import background
from pinfold.backends.named.detached import Detached


@pytest.fixture(autouse=True)
def _not_ending(monkeypatch):
    monkeypatch.setattr(background, "ending", threading.Event())


def test_the_end_waits_for_work_and_for_the_work_that_it_starts():
    done = []

    def first():
        background.ending.wait()
        background.start(lambda: time.sleep(0.05) or done.append(True), nullcontext, "id")

    background.start(first, nullcontext, "id")
    background.finish(60)
    assert done


def test_a_fault_is_noted_in_the_sandboxs_status_and_a_refusal_is_not():
    notes = []

    def using(id):
        return nullcontext(SimpleNamespace(note=lambda error: notes.append((id, error))))

    def refuse():
        raise StateError("it has gone")

    background.start(refuse, using, "refused")
    background.start(lambda: {}["key"], using, "faulty")
    background.finish(60)
    assert notes == [("faulty", "this is a fault in Pinfold: KeyError('key')")]


def test_a_socket_is_still_served_after_there_was_no_thread_for_a_connection(monkeypatch):
    def no_thread(_):
        raise RuntimeError("can't start new thread")

    def answer():
        with socket.create_connection(address, 30) as sock:
            return sock.recv(10)

    address = (listener := socket.create_server(("127.0.0.1", 0))).getsockname()
    with closing(Acceptor(listener, lambda sock: sock.sendall(b"served"), 1)):
        with monkeypatch.context() as short:
            short.setattr(threading.Thread, "start", no_thread)
            assert answer() == b""
        assert answer() == b"served"


@pytest.mark.parametrize("failures", [2, math.inf])
def test_an_entrypoints_exit_is_told_again_while_there_is_no_thread_for_it(tmp_path, failures):
    tries, third = [], threading.Event()

    def exited():
        tries.append(True)
        if len(tries) == 3:
            third.set()
        if len(tries) <= failures:
            raise RuntimeError("can't start new thread")

    with Sandbox() as box:
        commands = Detached(box._twin._handle.channel(), str(tmp_path), exited)
        commands.run({"command": ["sh", "-c", "exit 3"]}, {}, True)
        assert third.wait(60)
        assert commands.finish()["exit_code"] == 3
