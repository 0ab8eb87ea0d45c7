"""The library inside a program that has signal handlers, cancels calls, and forks workers."""

import asyncio
import fcntl
import itertools
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold import AsyncSandbox, FileError, InvalidError, Pool, Sandbox, StateError
from pinfold.concurrency.waiting import Bell, drive
from tests.faults.steps import Calls, Workers, raise_here, signal_meanwhile, sweep
from tests.sandbox.rig import output, refused
from tests.support import eventually

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork.*:DeprecationWarning", "ignore:coroutine .* was never awaited"
)
FORK = multiprocessing.get_context("fork")


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    made = Calls(tmp_path_factory.mktemp("work"))
    yield made
    made.end()


@pytest.mark.parametrize("name", ["fork", "pause", "resume", "rollback", "wait", "run", "close"])
def test_an_exception_at_any_step_reaches_the_caller_and_breaks_nothing(calls, name):
    """The fault lane tries every step of every call."""
    calls.around(name, lambda call: call())
    stride = 1 if name in ("pause", "resume") else 29
    assert sweep(calls, name, raise_here, itertools.count(4, stride))
    sweep(calls, name, signal_meanwhile, itertools.count(1, 37))


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_thread_still_hears_a_bell_after_a_ring_that_was_interrupted(step):
    bell, news, asked = Bell(), [], []
    waiting = bell.until(lambda: asked.append(1) or news)
    (sleeper := threading.Thread(target=drive, args=[waiting], daemon=True)).start()
    eventually(lambda: len(asked) == 2)
    raise_here(KeyboardInterrupt(), step)(bell.ring)
    news.append(1)
    bell.ring()
    sleeper.join(30)
    assert not sleeper.is_alive()


@pytest.mark.parametrize("name", ["fork", "close"])
def test_no_call_waits_for_a_worker_that_was_forked_in_the_middle_of_it(calls, name):
    with Workers() as workers:
        assert calls.around(name, workers.fork_at(range(1, 10**6, 1 if name == "close" else 4)))


def test_threads_make_and_fork_sandboxes_while_workers_start():
    def work(_):
        for _ in range(2):
            with Sandbox() as box, box.fork() as copy:
                output(copy, "true")
        return True

    workers = [FORK.Process(target=signal.pause, daemon=True) for _ in range(64)]
    with ThreadPoolExecutor(4) as threads:
        try:
            results = threads.map(work, range(4), timeout=120)
            for worker in workers:
                worker.start()
            assert all(results)
        finally:
            for worker in filter(FORK.Process.is_alive, workers):
                worker.kill()
                worker.join()


_DIES_WITH_THE_LOCK = """
import os, sys, threading
from pinfold import Sandbox

def fork():
    if os.fork() == 0:
        print("forked", flush=True)
        sys.stdin.read()
        os._exit(0)

def step(event, arguments):
    if event == "os.mknod" or (event == "os.link" and arguments[0].endswith("/pin")):
        (thread := threading.Thread(target=fork)).start()
        thread.join()
        os._exit(0)

box = Sandbox()
sys.addaudithook(step)
box.fork()
"""


def test_a_worker_keeps_no_lock_of_a_parent_that_died_holding_it(pinfold_home):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _DIES_WITH_THE_LOCK], **pipes) as parent:
        assert parent.stdout.readline() == b"forked\n"
        parent.wait()
        lock = os.open(pinfold_home / "layers", os.O_RDONLY)

        def taken():
            try:
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB) is None
            except BlockingIOError:
                return False

        try:
            eventually(taken)
        finally:
            os.close(lock)


def test_a_forked_child_can_do_nothing_to_its_parents_sandbox(tmp_path):
    with Sandbox(tmp_path, network="open") as box, Pool(1) as pool:
        taken = box.snapshot()
        box.files.write("new", "kept")
        box.start([sys.executable, "-m", "http.server", "8000"])
        port = box.publish(8000, 0)

        def child():
            calls = [box.pause, box.resume, box.snapshot, box.fork, box.changes, box.usage]
            calls += [lambda: box.rollback(taken), lambda: box.publish(1, 0), box.review]
            for call in [*calls, lambda: box.patch_network_policy(remove=["a.invalid"])]:
                with refused("sandbox_closed", StateError, match="forked"):
                    call()
            assert box.workspace == str(tmp_path)
            box.close()
            with pool.acquire() as own:
                output(own, "true")
            pool.close()

        (worker := FORK.Process(target=child, daemon=True)).start()
        worker.join()
        assert (worker.exitcode, output(box, "cat new"), pool.ready) == (0, "kept", 1)
        socket.create_connection(("127.0.0.1", port)).close()
        box.rollback(taken)
        assert not (tmp_path / "new").exists()
        taken.delete()


def test_a_dropped_sandbox_ends_though_a_worker_has_copies_of_its_sockets():
    box = Sandbox()
    scratch = box._twin._handle.instance.scratch
    (worker := FORK.Process(target=signal.pause, daemon=True)).start()
    try:
        del box
        eventually(lambda: not os.path.exists(scratch))
    finally:
        worker.kill()
        worker.join()


@pytest.mark.parametrize("call", ["run", "wait", "run_code", "watch"])
def test_a_timeout_error_from_a_signal_handler_reaches_the_caller(shared, call):
    process, watch = shared.start("sleep 900"), shared.files.watch()
    if call == "run_code":
        shared.run_code("import time")
    waits = {
        "run": lambda: shared.run("sleep 900"),
        "wait": lambda: process.wait(900),
        "run_code": lambda: shared.run_code("time.sleep(900)"),
        "watch": watch.get,
    }

    def alarm(*_):
        raise TimeoutError("the program's own")

    before = signal.signal(signal.SIGUSR1, alarm)
    timer = threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    try:
        with pytest.raises(TimeoutError, match="the program's own"):
            timer.start()
            waits[call]()
    finally:
        signal.signal(signal.SIGUSR1, before)
    process.kill()
    assert process.wait().cause == "signalled"


def test_the_callers_own_event_loop_works_inside_a_blocking_call(shared):
    async def impatient():
        async with AsyncSandbox() as other:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(other.run("sleep 20"), 0.05)
        return b"timed out"

    shared.files.write("generated", (asyncio.run(impatient()) for _ in range(1)))
    assert shared.files.read("generated") == b"timed out"


def test_cancelled_forks_do_not_run(tmp_path):
    started, holding, go_on = [], threading.Event(), threading.Event()

    def step(event, arguments):
        if listening and event == "os.mkdir" and not holding.is_set():
            if os.path.basename(os.path.dirname(arguments[0])) in folders:  # A capture's draft.
                holding.set()
                go_on.wait(60)
            folders.add(os.path.basename(arguments[0]))
        if listening and event == "os.link" and "/layers/" not in arguments[0]:
            started.append(arguments[0])

    async def main():
        async with AsyncSandbox(tmp_path) as box:
            listening.append(True)
            forks = [asyncio.create_task(box.fork()) for _ in range(40)]
            await asyncio.to_thread(holding.wait, 60)
            for fork in forks:
                fork.cancel()
            await asyncio.gather(*forks, return_exceptions=True)
            go_on.set()
            await (await box.fork()).close()

    listening, folders = [], set()
    sys.addaudithook(step)
    try:
        asyncio.run(main())
    finally:
        listening.clear()
    assert len(started) == 2, "only the last fork publishes layers: its root and its workspace"


def test_a_rollback_that_fails_can_be_tried_again(tmp_path):
    (work := tmp_path / "work").mkdir()
    (shown := tmp_path / "shown").mkdir()
    with Sandbox(work, ro=[shown]) as box:
        box.files.write("file", "first")
        taken = box.snapshot()
        box.files.write("file", "second")
        work.rename(tmp_path / "away")
        with pytest.raises(FileError):
            box.rollback(taken)
        (tmp_path / "away").rename(work)
        shown.rmdir()
        with refused("bad_mount", InvalidError):
            box.rollback(taken)
        shown.mkdir()
        box.rollback(taken)
        assert output(box, "cat file") == "first"
        taken.delete()
    with refused("sandbox_closed", StateError):
        box.rollback(taken)


def test_a_signal_handler_can_close_a_sandbox_in_the_middle_of_a_request():
    def step(event, _):
        if event == "socket.sendmsg" and armed and threading.get_ident() == armed[0]:
            armed.clear()
            signal.raise_signal(signal.SIGUSR1)  # The connection's lock is held here.

    box, armed = Sandbox(), []
    sys.addaudithook(step)
    before = signal.signal(signal.SIGUSR1, lambda *_: box.close())
    try:
        armed.append(threading.get_ident())
        with pytest.raises((StateError, OSError)):
            box.files.exists("x")
    finally:
        signal.signal(signal.SIGUSR1, before)
    with refused("sandbox_closed", StateError):
        box.run("true")
