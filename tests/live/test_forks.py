"""Live forks, live snapshots and rollbacks, from the library."""

import json
import os
import socket
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from pinfold import InvalidError, Pool, Sandbox, Snapshot, StateError
from pinfold.backends.local import origin
from tests.live.rig import add, counting
from tests.sandbox.rig import instance, output, read_until, refused
from tests.support import eventually, need_program
from tests.upgrade.make import HERE


@pytest.fixture
def parent(busybox):
    with Sandbox(image=busybox, env={"WHO": "parent"}, memory="256Mi") as box:
        yield counting(box, 10)


def checkpoint_of(snapshot):
    return Path(origin.stack(snapshot._record, snapshot._state, "memory")[0])


def test_a_fork_has_the_processes_terminals_files_sockets_and_ledger_of_its_parent(parent):
    terminal = parent.terminal("sh")
    terminal.write("exec 3>open; secret=$((6 * 7)); httpd -p 127.0.0.1:80; echo $secret-set\n")
    read_until(iter(terminal), b"42-set")
    first = parent.run("echo x >>count; wc -l <count", id=7)
    with parent.fork(live=True) as child, child.fork(live=True) as grandchild:
        assert len({parent.id, child.id, grandchild.id}) == 3
        assert [add(box, n) for n, box in enumerate((parent, child, grandchild))] == [10, 11, 12]
        assert child.run("echo x >>count; wc -l <count", id=7) == first
        assert child.files.read("count") == b"x\n"
        (again := child.attach(terminal.id)).write("echo child >&3; echo $secret-kept\n")
        read_until(iter(again), b"42-kept")
        assert (child.files.read("open"), parent.files.read("open")) == (b"child\n", b"")
        with child.connect(80) as sock:
            sock.sendall(b"GET /open HTTP/1.0\r\n\r\n")
            assert sock.makefile("rb").read().endswith(b"\r\n\r\nchild\n")
    assert add(parent, 5) == 15


def test_memory_and_files_are_of_one_instant(parent):
    loop = "n=0; until [ -e stop ]; do n=$((n + 1)); echo $n >>log; done; echo $n >last"
    parent.start(loop).detach()
    eventually(lambda: parent.run("test -s log").ok)
    for _ in range(3):
        with parent.fork(live=True) as child:
            said = output(child, "touch stop; until [ -s last ]; do sleep 0.02; done; cat last log")
        last, *lines = map(int, said.split())
        assert lines == [*range(1, last + 1)]


def test_a_snapshot_is_resumed_by_a_new_sandbox_and_by_a_rollback(parent, monkeypatch):
    saved = parent.snapshot("ten", live=True)
    assert saved.live and not parent.snapshot().live
    assert add(parent, 1) == 11
    parent.rollback(saved)
    assert add(parent, 2) == 12
    monkeypatch.delenv("PINFOLD_RUNTIME")
    with Sandbox(snapshot="ten", env={"WHO": "other"}) as other:
        assert (add(other, 3), output(other, "echo $WHO")) == (13, "other\n")
    with refused("checkpoint_unusable", StateError, "namespaces cannot resume"):
        Sandbox(snapshot=saved, runtime="namespaces")
    with Sandbox(snapshot="ten:files") as files_only:
        assert files_only.processes() == []
    parent.rollback(f"{saved.id}:files")
    assert parent.processes() == []


def test_a_paused_sandbox_is_copied_and_stays_paused(parent):
    parent.pause()
    with parent.fork(live=True) as child:
        assert add(child, 1) == 11
    with refused("sandbox_paused"):
        parent.run("true")
    parent.resume()
    assert add(parent, 2) == 12


def test_requests_that_come_during_a_checkpoint_are_answered_and_harm_no_copy(parent):
    done, answers = threading.Event(), []

    def ask():
        while not done.is_set():
            answers.append(parent.files.stat(".").kind)

    (asker := threading.Thread(target=ask)).start()
    try:
        for _ in range(3):
            with parent.fork(live=True) as child:
                assert add(child, 1) == 11
    finally:
        done.set()
        asker.join()
    assert set(answers) == {"directory"}


def test_a_host_workspace_is_copied_with_the_files_that_are_open_in_it(tmp_path):
    with Sandbox(tmp_path) as box:
        script = "exec 3>log; echo open; while read -r line; do echo $line >&3; done"
        writer = box.start(script, stdin=True)
        read_until(iter(writer), b"open")
        with box.fork(live=True) as child:
            child.attach(writer.id).write("child\n")
            eventually(lambda: child.files.read("log") == b"child\n")
    assert (tmp_path / "log").read_text() == ""


def test_what_cannot_be_saved_is_named_and_the_sandbox_runs_on(parent):
    holder = parent.start("exec 3>gone.txt; rm gone.txt; echo held; sleep 1000")
    read_until(iter(holder), b"held")
    before = len(Snapshot.all())
    with refused("checkpoint_failed", StateError, "deleted file .*gone.txt"):
        parent.snapshot(live=True)
    assert (add(parent, 1), len(Snapshot.all())) == (11, before)
    holder.kill()
    holder.wait()
    with parent.fork(live=True) as child:
        assert add(child, 1) == 12


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda facts: facts["made_by"].update(runsc="other"), "runsc other saved it"),
        (lambda facts: facts["made_by"]["cpu"].append("avx9000"), "lacks avx9000"),
        (lambda facts: facts.update(format=2), "has format 2"),
        (lambda facts: facts.update(protocol=0), "another protocol"),
        (lambda facts: facts.clear(), "damaged"),
        (None, "cannot resume the processes"),
    ],
)
def test_one_that_cannot_be_resumed_says_why_and_its_files_still_start(parent, change, said):
    parent.files.write("kept", "yes")
    folder = checkpoint_of(saved := parent.snapshot(live=True))
    if change:
        change(facts := json.loads((folder / "checkpoint.json").read_text()))
        (folder / "checkpoint.json").write_text(json.dumps(facts))
        with refused("checkpoint_unusable", StateError, said):
            parent.rollback(saved)
        assert add(parent, 1) == 11
    else:
        (folder / "image/checkpoint.img").unlink()
        (folder / "image/checkpoint.img").write_bytes(os.urandom(4096))
    with refused("checkpoint_unusable", StateError, f"{said}.*:files"):
        Sandbox(snapshot=saved)
    with Sandbox(snapshot=f"{saved.id}:files") as box:
        assert box.files.read("kept") == b"yes"


def test_a_record_of_the_first_format_is_resumed(parent):
    record = checkpoint_of(saved := parent.snapshot(live=True)) / "checkpoint.json"
    first = json.loads((HERE / "checkpoint-1.json").read_text())
    record.write_text(json.dumps(first | {"made_by": json.loads(record.read_text())["made_by"]}))
    with Sandbox(snapshot=saved) as box:
        assert add(box, 1) == 11


def test_an_agent_rolls_back_to_a_live_snapshot(connect):
    runsc = {"PINFOLD_RUNSC": os.environ["PINFOLD_RUNSC"]}
    with connect("--runtime", "gvisor", "--no-workspace", env=runsc) as agent:
        agent.ok("run_code", code="n = 41")
        agent.ok("snapshot", name="warm", live=True)
        agent.ok("run_code", code="n = 0")
        assert "with its processes" in agent.ok("rollback", snapshot="warm")
        assert "42" in agent.ok("run_code", code="n + 1")


def test_limits_that_resumed_processes_cannot_raise_are_refused_by_name(busybox):
    with Sandbox(image=busybox, pids=100, disk="50Mi") as box:
        saved = box.snapshot(live=True)
    for name, settings in (
        ("pids", {"disk": "50Mi"}),
        ("disk", {"pids": 100}),
        ("user", {"pids": 100, "disk": "50Mi", "user": "app"}),
    ):
        with refused("checkpoint_unusable", InvalidError, f"keep their {name}"):
            Sandbox(snapshot=saved, **settings)
    with Sandbox(snapshot=saved, pids=50, disk="1Mi", memory="64Mi") as box:
        assert box.run("head -c 2000000 /dev/zero >big").cause == "disk_full"
        assert box.run("tail /dev/zero").cause == "out_of_memory"


def test_a_checkpoint_does_not_need_the_python_that_pinfold_has_now(parent):
    saved, staged = parent.snapshot(live=True), instance(parent).machine.state["python"]
    with Sandbox(snapshot=saved) as box:
        assert instance(box).machine.state["python"] != staged
        assert output(
            box, "ls /dev/.pinfold/py/main.pyc; ls -A /dev | grep -c jail || true"
        ).endswith("main.pyc\n0\n")


def test_where_it_cannot_be_done_it_is_refused_with_the_way_to_get_it(monkeypatch):
    with Sandbox(network="host") as box, refused("live_unsupported", InvalidError, "host's net"):
        box.fork(live=True)
    need_program("runsc")
    monkeypatch.setenv("PINFOLD_RUNSC", "/usr/bin/runsc")
    with Sandbox() as box, refused("live_unsupported", InvalidError, "20240729.*PINFOLD_RUNSC"):
        box.snapshot(live=True)


def test_a_pool_copies_its_warm_kernel_and_each_has_random_numbers_of_its_own():
    for warm, copies in (("import random", 2), ("import random; own = random.Random()", 0)):
        with Pool(3, kernels={"python": warm}) as pool, ExitStack() as held:
            boxes = [held.enter_context(pool.acquire()) for _ in range(3)]
            assert sum(instance(box).resumed for box in boxes) == copies
            assert len({box.run_code("random.random()").text for box in boxes}) == 3


def test_a_connection_from_outside_is_reset_and_an_event_loop_that_held_it_goes_on():
    serve = """
import asyncio
async def echo(reader, writer):
    while data := await reader.read(9):
        writer.write(data)
async def main():
    server = await asyncio.start_server(echo, "127.0.0.1", 7)
    print("up", flush=True)
    await server.serve_forever()
asyncio.run(main())"""

    def echoes(sock: socket.socket):
        sock.sendall(b"ping")
        return sock.recv(9) == b"ping"

    with Sandbox() as box:
        read_until(iter(box.start(["python3", "-c", serve])), b"up")
        with box.connect(7) as held:
            assert echoes(held)
            with box.fork(live=True) as child, child.connect(7) as one, box.connect(7) as other:
                assert echoes(one) and echoes(other)
                with pytest.raises(ConnectionError):
                    echoes(held)
