import asyncio
import inspect
import itertools
import os
import pickle
import subprocess
import sys

import httpx2
import pytest

import pinfold
from pinfold import AsyncRemoteSandbox, InvalidError, RemoteSandbox, StateError
from pinfold.backends.remote.transport import refusal
from pinfold.concurrency.waiting import drive
from pinfold.protocol import ops
from tests.faults.steps import raise_here
from tests.support import eventually


def code_of(kind, action, *args, **kwargs):
    with pytest.raises(kind) as raised:
        action(*args, **kwargs)
    return raised.value.code


def test_a_process_is_written_to_and_attached_to_by_another_client(remote, box):
    process = box.start("read line; echo got $line", stdin=True)
    with remote.get(box.id) as same:
        assert process.id in [info.id for info in same.processes()]
        process.write("it\n")
        assert same.attach(process.id).wait().stdout == "got it\n"
    terminal = box.terminal("read _; stty size")
    terminal.resize(90, 30)
    terminal.write("\n")
    assert "30 90" in terminal.wait().stdout


def test_closing_deletes_only_a_sandbox_that_it_made(remote):
    tag = {"test": "closing"}
    with remote.sandbox(
        image="test-busybox", metadata=tag, memory="64MiB", cpus=0.5, pids=99
    ) as box:
        assert box.run("id -u", user="app").stdout == "1000\n"
        remote.get(box.id).close()
        assert [(info.id, info.image) for info in remote.list(metadata=tag)] == [
            (box.id, "test-busybox")
        ]
    assert remote.list(metadata=tag, states=["Running"]) == []
    assert code_of(StateError, box.run, "true") == "sandbox_closed"
    with remote.sandbox() as box:
        box.detach()
    assert remote.get(box.id).run("true").ok
    remote.kill(box.id)
    assert code_of(StateError, remote.get, box.id) == "sandbox_not_found"


def test_a_port_is_reached_by_a_signed_link(remote):
    with remote.sandbox(image="test-busybox") as box:
        box.run("echo page > index.html; httpd -p 8000")
        assert httpx2.get(box.url(8000), trust_env=False).text == "page\n"


def test_it_works_with_asyncio(remote):
    async def use():
        async with remote.aio.sandbox() as box:
            done = await asyncio.gather(*(box.run(f"echo {n}") for n in range(20)))
            async with await box.fork() as fork:
                assert (await fork.run("true")).ok
        return [int(each.stdout) for each in done]

    assert asyncio.run(use()) == list(range(20))


def test_a_command_with_an_id_runs_once_across_a_killed_server(served, box):
    command = "echo >> runs; until [ -e go ]; do sleep .02; done; wc -l < runs"
    process = box.start(command, id=7)
    served.kill()
    assert code_of(StateError, process.wait) == "server_unreachable"
    assert code_of(StateError, box.run, "true") == "server_unreachable"
    served.start()
    box.files.write("go", "")
    assert box.run(command, id=7).stdout == "1\n"


def test_a_client_learns_the_time_frozen_for_captures_which_its_waits_leave_out(box):
    channel = box._twin._handle.channel()
    box.pause()
    assert drive(channel.time_frozen()()) == 0
    box.resume()
    box.snapshot().delete()
    assert 0 < drive(channel.time_frozen()()) == drive(channel.time_frozen()())


def test_a_request_that_is_interrupted_at_any_step_is_not_kept(box):
    link, request = box._twin._handle.channel()._linked(), ops.PROCESSES({})
    for step in itertools.count(1):
        if not raise_here(KeyboardInterrupt(), step)(lambda: link.open(request, 0)):
            break
    assert step > 5
    eventually(lambda: not link.streams)
    assert link.failure is None


def test_the_hosts_own_requests_are_not_passed_on(box):
    for op in (op for op in ops.BY_NAME.values() if op.private):
        told = box._twin._handle.channel().tell(op({}))
        assert code_of(InvalidError, drive, told.result()) == "unknown_op"
    assert box.run("true").ok


def test_mistakes_in_the_address_and_the_key_are_named(served, monkeypatch):
    assert code_of(InvalidError, pinfold.connect(served.url, "wrong").list) == "unauthorized"
    assert code_of(InvalidError, pinfold.connect, "ftp://x", "key") == "invalid_argument"
    monkeypatch.setenv("PINFOLD_HOME", str(served.home))
    assert pinfold.connect().url == served.url
    assert code_of(InvalidError, pinfold.connect, "http://other.test") == "unauthorized"


def test_each_method_that_differs_remotely_has_its_blocking_twin():
    differing = {
        name for name, it in vars(AsyncRemoteSandbox).items() if inspect.iscoroutinefunction(it)
    }
    assert {name for name in differing if name[0] != "_"} <= set(vars(RemoteSandbox))


ELSEWHERE = """
import os, select, socket, sys, httpx2, websockets.sync.client, random, asyncio, click
for name in "fcntl termios tty pwd grp resource ctypes _ctypes pinfold.kernel.libc".split():
    sys.modules[name] = None
del select.epoll, os.register_at_fork, os.geteuid, os.O_PATH, os.sched_getaffinity
import pinfold, pinfold.cli.sandboxes, pinfold.cli.remote_streams, pinfold.client.copying
with pinfold.connect(*sys.argv[1:]).sandbox() as box:
    box.files.write("f", "portable")
    print(box.run("cat f").stdout)
"""


def test_it_needs_nothing_that_only_linux_has(served):
    command = [sys.executable, "-c", ELSEWHERE, served.url, served.key]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "portable\n", done.stderr


def test_an_error_is_still_caught_as_the_class_that_the_first_release_guessed(remote, served):
    for settings, kind, former in (
        ({"image": "UP PER!!"}, InvalidError, pinfold.ImageError),
        ({"gpus": 200}, pinfold.HostError, InvalidError),
    ):
        with pytest.raises(former) as caught:
            remote.sandbox(**settings)
        for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
            assert isinstance(error, kind) and isinstance(error, former)
            assert (error.code, str(error)) == (caught.value.code, str(caught.value))
    # That release's client reads only these, and its server sends no more.
    answer = served.post(image="UP PER!!")
    assert (answer.status_code, set(answer.json())) == (400, {"code", "message"})
    for named in (None, "OfALaterRelease"):
        assert type(refusal(400, answer.content, named)) is pinfold.ImageError


def test_a_sandbox_that_is_rolled_back_during_a_pause_is_running_again(remote):
    tag = {"test": "rollback"}
    with remote.sandbox(metadata=tag, timeout=600) as box:
        [before] = remote.list(metadata=tag)
        box.pause()
        box.rollback(box.snapshot())
        assert remote.list(metadata=tag) == [before]


def test_a_volume_is_under_the_servers_rules(remote, served, tmp_path):
    assert (
        code_of(InvalidError, remote.sandbox, volumes=[f"{tmp_path}:/a"]) == "host_path_not_allowed"
    )
    with remote.sandbox(volumes=["on-the-server:/a"]):
        assert "in use" in served.command("volume", "rm", "on-the-server").stderr
    assert served.command("volume", "rm", "on-the-server").returncode == 0


def test_a_listed_sandbox_can_be_kept_in_a_set(remote):
    with remote.sandbox(metadata={"test": "hash"}):
        first, again = (remote.list(metadata={"test": "hash"})[0] for _ in range(2))
    assert len({first, again}) == 1


def test_an_empty_image_and_false_for_gpus_mean_none(remote):
    with remote.sandbox(image="", gpus=False) as box:
        assert box.run("test -d /usr").ok


def test_empty_rules_leave_a_pool_its_policy_and_secrets_are_any_iterable(remote, monkeypatch):
    def sent(**settings):
        return remote.aio.sandbox(**settings)._handle._obtain.args[0]

    monkeypatch.setenv("TOKEN", "value")
    assert "networkPolicy" not in sent(pool="warm", allow=[], deny=[])
    assert sent(pool="warm", network="deny")["networkPolicy"]["defaultAction"] == "deny"
    assert "TOKEN" in sent(allow=["a.test"], secrets=iter(["TOKEN@a.test"]))["env"]


_INTERRUPTED = """
import signal, threading, time, pinfold
from pinfold.backends.remote.handle import RemoteHandle

def pulling(*_):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(900)

RemoteHandle._get = pulling
pinfold.connect().sandbox(metadata={"interrupted": "yes"})
"""


def test_ctrl_c_while_a_sandbox_starts_deletes_it_before_the_program_ends(served, remote):
    env = os.environ | {"PINFOLD_URL": served.url, "PINFOLD_API_KEY": served.key}
    done = subprocess.run([sys.executable, "-c", _INTERRUPTED], env=env, capture_output=True)
    assert b"KeyboardInterrupt" in done.stderr
    alive = {"states": ["Pending", "Running"], "metadata": {"interrupted": "yes"}}
    assert remote.list(**alive) == []
