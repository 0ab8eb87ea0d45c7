"""An execd that has been taken over costs only its own sandbox."""

import asyncio
import contextlib
import importlib.util
import marshal
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pinfold import AsyncSandbox, Sandbox, StateError
from pinfold.client import processes
from pinfold.concurrency.waiting import drive
from pinfold.protocol import ops
from tests.faults.census import descendants
from tests.rigs.server import serving
from tests.sandbox.rig import channel, instance, output, refused
from tests.support import eventually

CAUGHT = ["malformed", "oversized", "unasked", "endless_parts", "huge_result"]
ENDLESS = ["endless_events", "silent"]


@contextlib.contextmanager
def replaced(home):
    """A sandbox that is sent its first diff meanwhile is taken over by the stand-in."""
    compiled = compile(Path(__file__).with_name("stand_in.py").read_text(), "stand-in", "exec")
    code = importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(compiled)
    paths = home.glob("runtime/*/py/pinfold/execd/patch/__init__.pyc")
    real = {path: path.read_bytes() for path in paths}
    try:
        for path in real:
            path.write_bytes(code)
        yield
    finally:
        for path, content in real.items():
            path.write_bytes(content)


@pytest.fixture(scope="module")
def neighbour():
    with Sandbox() as box:
        yield box


@pytest.fixture
def hostile(neighbour, pinfold_home):
    with Sandbox() as box:
        with replaced(pinfold_home):
            box.patch("")
        yield box
    eventually(lambda: not os.path.exists(f"/proc/{instance(box).machine.pid}"))
    assert not os.path.exists(instance(box).scratch)
    assert output(neighbour, "echo fine") == "fine\n"


@pytest.mark.parametrize("attack", [*CAUGHT, "past_credit"])
def test_a_call_that_gets_bad_frames_fails(hostile, attack):
    with refused("sandbox_lost", StateError, "broke the protocol"):
        hostile.files.stat(f"attack-{attack}.")


@pytest.mark.parametrize("attack", ENDLESS)
def test_a_timeout_holds_whatever_execd_does(hostile, attack, monkeypatch):
    monkeypatch.setattr(processes, "_GRACE", 0.2)
    with refused("sandbox_lost", StateError, "no answer"):
        hostile.run(f"attack-{attack}.", timeout=0.01)


@pytest.mark.parametrize("attack", ENDLESS)
def test_a_wait_ends_on_time_whatever_execd_does(hostile, attack):
    stream = channel(hostile).open(ops.ATTACH({"name": f"attack-{attack}."}))
    info = processes.ProcessInfo(id=1, pid=1)
    with refused("still_running"):
        drive(processes.AsyncProcess(channel(hostile), stream, info).wait(0.2))


@pytest.mark.parametrize("call", ["run", "list"])
@pytest.mark.parametrize("attack", ENDLESS)
def test_other_tasks_run_and_closing_ends_the_call(neighbour, pinfold_home, attack, call):
    async def scene():
        box = await AsyncSandbox()
        with replaced(pinfold_home):
            await box.patch("")
        stuck = asyncio.ensure_future({"run": box.run, "list": box.files.list}[call](name))
        for _ in range(5):
            await asyncio.sleep(0.02)
            assert (await neighbour._twin.run("echo fine")).stdout == "fine\n"
        await box.close()
        with refused("sandbox_closed"):
            await stuck

    name = f"attack-{attack}."
    asyncio.run(scene())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("stand-in")) as running:
        running.neighbour = running.create()
        yield running


@pytest.mark.parametrize("attack", CAUGHT + ENDLESS)
def test_a_server_goes_on_serving_the_others(server, attack):
    def processes():
        return [each for each in descendants(server.pid) if each.name != "template"]

    before, route = len(processes()), f"/v1/sandboxes/{server.create()}"
    with replaced(server.home):
        assert server.http.post(f"{route}/pinfold/patch").json() == {"changes": []}
    with ThreadPoolExecutor(1) as pool:
        body = {"command": f"attack-{attack}."}
        called = pool.submit(server.http.post, f"{route}/pinfold/run", json=body)
        for _ in range(5):
            assert server.run(server.neighbour, "sleep 0.02; echo fine") == "fine"
        if attack in CAUGHT:
            assert called.result().json()["code"] == "SANDBOX_LOST"
        assert server.http.delete(route).status_code == 204
        assert called.result().json()["code"] in ("SANDBOX_LOST", "SANDBOX_CLOSED")
    eventually(lambda: len(processes()) == before)
    assert "Traceback" not in server.log()
