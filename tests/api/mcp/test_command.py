"""`pinfold mcp` itself: its flags, and how it ends."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

import pinfold
from pinfold.cli import mcp_sandbox
from pinfold.spec.settings import FLAGS, FOREGROUND
from tests.api.mcp.conftest import COMMAND
from tests.rigs.registry import ScriptedRegistry
from tests.support import eventually

REPOSITORY = Path(__file__).parents[3]


@contextmanager
def busy(*flags, command, env=None):
    """A server that is amid `command`, under a client that is free to leave rudely."""
    client = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    with subprocess.Popen(
        [*COMMAND, *map(str, flags)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | (env or {}),
        start_new_session=True,
    ) as process:

        def send(method, params, **id):
            line = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **id})
            process.stdin.write(line.encode() + b"\n")
            process.stdin.flush()

        send("initialize", hello, id=1)
        assert json.loads(process.stdout.readline())["result"]["serverInfo"]["name"] == "pinfold"
        send("notifications/initialized", {})
        for id, text in ((2, "sleep 600"), (3, command)):
            send("tools/call", {"name": "run", "arguments": {"command": text}}, id=id)
        while (answer := json.loads(process.stdout.readline())).get("id") != 3:
            pass
        assert not answer["result"]["isError"], answer
        yield process


def test_the_example_analyses_a_csv_and_saves_a_chart(tmp_path):
    example = REPOSITORY / "examples/analyse_csv_over_mcp.py"
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"North +3862.5\nSouth +3155.0\n", done.stdout)
    assert os.listdir(tmp_path) == ["chart.png"]
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_flags_bind_every_tool_and_outlast_a_rollback(connect, busybox, tmp_path):
    (tmp_path / "sub").mkdir(0o777)
    (tmp_path / ".mcp.json").write_text("{}")
    (tmp_path / "pinfold.toml").write_text("timeout = 5\n")
    flags = ["--image", busybox, "--user", 1234, "--cwd", "sub"]
    flags += ["--allow", "api.invalid", "--secret", "TOKEN@api.invalid"]
    env = {"TOKEN": "private-value"}
    with connect(*flags, cwd=tmp_path, env=env, mode="legacy") as agent:
        agent.ok("snapshot", name="first")
        (tmp_path / "mine").write_text("the user's own edit")
        assert "before-rollback" in agent.ok("rollback", snapshot="first")
        assert not (tmp_path / "mine").exists()
        agent.ok("rollback", snapshot="before-rollback")
        assert (tmp_path / "mine").read_text() == "the user's own edit"

        text = agent.ok("run", command="id -u; pwd; echo $TOKEN")
        assert text.startswith("1234\n/workspace/sub\npinfold-secret-")
        assert agent.fails("write", path="/etc/passwd", content="").startswith("permission_denied")
        for name in (".mcp.json", "pinfold.toml"):
            assert agent.fails("write", path=name, content="").startswith("read_only")
            assert "Read-only" in agent.fails("run", command=f"echo > ../{name}")
        description = agent.tools()["run"].description
        assert "The timeout is 5 s at most." in description
        assert "$TOKEN stands for a secret, in requests to api.invalid only." in description
    assert (tmp_path / ".mcp.json").read_text() == "{}"


def test_the_users_timeout_is_the_most_and_held_changes_replace_no_earlier_diff(connect, tmp_path):
    (project := tmp_path / "project").mkdir()
    (diff := tmp_path / "out.diff").write_text("earlier")
    with connect("--workspace", project, "--save-diff", diff, "--timeout", 0.1) as agent:
        assert "timed out after 0.1 s" in agent.fails("run", command="sleep 600", timeout=900)
        assert not {"snapshot", "rollback"} & set(agent.tools())
        agent.ok("write", path="new", content="text\n")
        assert agent.ok("changes") == "added new"
    eventually(lambda: "the changes are in" in agent.log.read_text())
    assert "+text\n" in (tmp_path / "out.diff.1").read_text()
    assert (diff.read_text(), os.listdir(project)) == ("earlier", [])


@pytest.mark.parametrize(
    ("leave", "status"),
    [
        (lambda process: process.stdin.close(), 0),
        (lambda process: process.terminate(), 0),
        (lambda process: os.killpg(process.pid, signal.SIGKILL), -9),
    ],
    ids=["closing", "terminating", "killing"],
)
def test_however_the_client_leaves_the_changes_are_applied_and_nothing_stays(
    tmp_path, leave, status
):
    (project := tmp_path / "project").mkdir()
    os.mkfifo(fifo := tmp_path / "alive")
    fifo.chmod(0o666)
    alive = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    flags = ["--workspace", project, "--rw", fifo, "--save-diff", tmp_path / "diff", "--apply"]
    with busy(*flags, command=f"echo work > new; exec 3>{fifo}; sleep 600 &") as process:
        with pytest.raises(BlockingIOError):
            os.read(alive, 1)
        assert os.listdir(project) == []
        leave(process)
        said = process.stderr.read().decode()
    assert (process.returncode, (project / "new").read_text()) == (status, "work\n")
    assert said.splitlines()[1:] == ["pinfold: the changes were applied"]
    assert os.read(alive, 1) == b""
    os.close(alive)


def test_a_killed_client_leaves_no_sandbox_on_the_server(server):
    env = {"PINFOLD_URL": server.url, "PINFOLD_API_KEY": server.key}
    with busy("--server", "--no-config", command="true", env=env) as process:
        path = f"/v1/sandboxes/{process.stderr.readline().split()[-1].decode()}"
        assert server.http.get(path).json()["metadata"] == {"client": "mcp"}
        os.killpg(process.pid, signal.SIGKILL)
        assert process.stderr.read() == b""
    assert server.http.get(path).status_code == 404


def test_a_sandbox_that_exists_is_left_running_without_the_sessions_snapshots(connect, server):
    with pinfold.connect(server.url, server.key).sandbox(allow=["allowed.invalid"]) as box:
        assert not box.run("getent hosts earlier.invalid").ok
        flags, env = ["--url", server.url, "--sandbox", box.id], {"PINFOLD_API_KEY": server.key}

        def snapshots():
            return server.http.get("/v1/snapshots", params={"sandboxId": box.id}).json()["items"]

        with connect(*flags, env=env) as agent:
            assert agent.ok("run", command="echo kept > note") == "[exit status 0]"
            agent.ok("snapshot")
            assert len(snapshots()) == 1
        eventually(lambda: not snapshots())
        assert box.files.read("note") == b"kept\n"


def test_a_sandbox_on_a_server_has_a_lease_that_is_renewed(server, monkeypatch):
    monkeypatch.setenv("PINFOLD_API_KEY", server.key)
    monkeypatch.setattr(mcp_sandbox, "_RENEW_SECONDS", 0.05)

    async def main():
        opened = mcp_sandbox.on_server({}, server.url, None)
        await opened.start()

        def expiry():
            return server.http.get(f"/v1/sandboxes/{opened.handle.id}").json()["expiresAt"]

        first = expiry()
        try:
            await asyncio.to_thread(eventually, lambda: expiry() > first)
        finally:
            opened.finish()

    asyncio.run(main())


def test_on_a_server_each_flag_goes_into_the_order_or_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("PINFOLD_API_KEY", "unused")
    refused = set()
    for name in FLAGS.keys() - FOREGROUND:
        row = FLAGS[name]
        value = {"switch": True, "many": ["1"], "one": "1"}[row.arity]
        try:
            mcp_sandbox.on_server({name: value}, "http://127.0.0.1:1", None)  # Nothing is sent.
        except pinfold.InvalidError as error:
            if str(error).startswith(f"{name} cannot apply to a sandbox on a server"):
                refused.add(name)
    documented = (
        (REPOSITORY / "docs/reference/mcp.md").read_text().partition("| Refused by name |")[2]
    )
    assert refused == set(re.findall(r"`--([a-z-]+)`", documented.partition("\n")[0]))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "Add --workspace"),
        (["--no-workspace", "--entrypoint", "sh"], "entrypoint has no use here"),
        (["--workspace", "PROJECT", "--review"], "review needs --save-diff"),
        (["--no-workspace", "--snapshot", "absent"], "absent"),
        (["--url", ""], "--url is empty"),
        (["--url", "URL", "--sandbox", "x", "--memory", "1g"], "memory cannot apply"),
        (["--url", "URL", "--sandbox", "absent"], "absent"),
    ],
)
def test_a_mistake_is_explained_before_anything_is_served(tmp_path, server, flags, said):
    flags = [{"PROJECT": tmp_path, "URL": server.url}.get(flag, flag) for flag in flags]
    env = os.environ | {"PINFOLD_API_KEY": server.key}
    done = subprocess.run(
        [*COMMAND, *flags], cwd="/", env=env, input="", capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (125, "")
    assert said in done.stderr
    assert "Traceback" not in done.stderr


def test_a_slow_pull_does_not_keep_the_client_waiting_and_its_failure_reaches_the_model(connect):
    listed = threading.Event()
    with ScriptedRegistry() as registry:
        registry.intercept = lambda _: not listed.wait(120)
        with connect("--no-workspace", "--image", f"{registry.host}/slow") as agent:
            assert "run" in agent.tools()
            listed.set()
            assert agent.fails("run", command="true").startswith("image_not_found")
