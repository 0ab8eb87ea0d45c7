"""Commands and terminals, through the unmodified e2b SDK."""

import hashlib
import json

import pytest
from e2b import CommandExitException, InvalidArgumentException, NotFoundException, PtySize
from e2b import TimeoutException as Overdue

from tests.api.e2b.rig import daemon, plain
from tests.support import eventually


def pids(sandbox):
    return [process.pid for process in sandbox.commands.list()]


def test_a_command_starts_in_the_home_that_e2b_programs_expect(base):
    script = 'echo "$PWD $HOME $FROM_CREATE $OWN"; printf "\\303\\251\\377" >&2'
    for user in (None, "user"):
        done = base.commands.run(script, envs={"OWN": "a b"}, user=user)
        assert (done.stdout, done.stderr) == ("/home/user /home/user 1 a b\n", "é\ufffd")
        assert (done.exit_code, done.error) == (0, None)
    assert base.commands.run("pwd", cwd="/tmp").stdout == "/tmp\n"
    with pytest.raises(InvalidArgumentException, match="cwd /home/user/missing: No such"):
        base.commands.run("true", cwd="~/missing")
    with pytest.raises(InvalidArgumentException, match="without an image"):
        base.commands.run("true", user="root")


def test_an_image_without_bash_runs_commands_as_any_of_its_users(busy):
    said = [busy.commands.run("id -u", user=user).stdout for user in (None, "nobody")]
    assert said == ["0\n", "65534\n"]
    with pytest.raises(InvalidArgumentException, match="no user named 'ghost'"):
        busy.commands.run("true", user="ghost")


def test_a_failure_has_its_status_and_long_output_is_whole(base):
    with pytest.raises(CommandExitException) as failed:
        base.commands.run("seq 500000; exit 3")
    assert (failed.value.exit_code, failed.value.error) == (3, "exit status 3")
    assert failed.value.stdout.split() == [str(n) for n in range(1, 500001)]


def test_input_is_sent_streamed_and_closed(base):
    data = bytes(range(256)) * 20_000
    command = base.commands.run("sha256sum", background=True, stdin=True)
    command.send_stdin(data)
    base.commands.stream_input(command.pid, [b"one", "two"])
    command.close_stdin()
    assert command.wait().stdout.split()[0] == hashlib.sha256(data + b"onetwo").hexdigest()
    with pytest.raises(NotFoundException):
        command.send_stdin("late")
    assert base.commands.run("cat").stdout == ""


def test_a_command_runs_on_after_a_disconnect_and_each_reader_gets_what_is_new(base):
    script = "echo old; head -n 1"
    command = base.commands.run(script, background=True, stdin=True, envs={"A": "b"}, cwd="/tmp")
    assert next(iter(command))[0] == "old\n"
    command.disconnect()
    (listed,) = [process for process in base.commands.list() if process.pid == command.pid]
    assert (listed.cmd, listed.args) == ("/bin/bash", ["-l", "-c", script])
    assert (listed.envs, listed.cwd) == ({"A": "b"}, "/tmp")

    readers = [base.commands.connect(command.pid) for _ in range(2)]
    base.commands.send_stdin(command.pid, "new\n")
    assert [reader.wait().stdout for reader in readers] == ["new\n", "new\n"]
    with pytest.raises(NotFoundException):
        base.commands.connect(command.pid + 1_000_000)


def test_a_kill_ends_all_that_the_command_started_and_nothing_else(base):
    command = base.commands.run("setsid sleep 1000 & echo $!; wait", background=True)
    child = next(iter(command))[0].strip()
    assert not base.commands.kill(1) and not base.commands.kill(int(child))
    assert command.kill() is True
    with pytest.raises(CommandExitException) as killed:
        command.wait()
    assert (killed.value.exit_code, killed.value.error) == (-1, "signal: killed")
    eventually(lambda: not base.files.exists(f"/proc/{child}"))
    assert command.kill() is False and command.pid not in pids(base)


def test_a_timeout_ends_a_command_but_not_what_a_finished_one_left(base):
    left = base.commands.run("nohup sleep 1000 >/dev/null 2>&1 & echo $!", timeout=2).stdout.strip()
    with pytest.raises(Overdue):
        base.commands.run("sleep 1001", timeout=2)
    eventually(lambda: all(p.args[-1] != "sleep 1001" for p in base.commands.list()))
    base.commands.run(f"kill {left}")


def test_a_terminal_has_a_size_takes_typing_and_can_be_joined(base):
    terminal = base.pty.create(PtySize(rows=30, cols=100), envs={"WORD": "typed"})
    base.pty.send_stdin(terminal.pid, b"stty size\n")
    seen, events = b"", iter(terminal)
    while b"30 100" not in seen:
        seen += next(events)[2]
    terminal.disconnect()

    joined, pieces = base.pty.connect(terminal.pid), []
    base.pty.resize(terminal.pid, PtySize(rows=40, cols=120))
    with pytest.raises(InvalidArgumentException, match="pty input"):
        base.commands.send_stdin(terminal.pid, "x")
    base.pty.stream_input(terminal.pid, [b"echo $WORD $(stty size)\n", b"exit\n"])
    assert joined.wait(on_pty=pieces.append).exit_code == 0
    assert b"typed 40 120\r\n" in b"".join(pieces)
    assert base.pty.kill(base.pty.create(PtySize(rows=1, cols=1)).pid)


def framed(message):
    data = json.dumps(message).encode()
    return b"\0" + len(data).to_bytes(4) + data


STREAM = {"Content-Type": "application/connect+json"}


def test_a_tagged_command_gets_sigterm(server, base, unique):
    script = "trap 'exit 7' TERM; echo ready; sleep 1000 & wait"
    start = framed({"process": {"cmd": "sh", "args": ["-c", script]}, "tag": unique})
    with daemon(server, base) as http:
        with http.stream("POST", "/process.Process/Start", content=start, headers=STREAM) as reply:
            seen, pieces = b"", reply.iter_bytes()
            while b'"stdout"' not in seen:
                seen += next(pieces)
            asked = {"process": {"tag": unique}, "signal": "SIGNAL_SIGTERM"}
            assert http.post("/process.Process/SendSignal", json=asked).json() == {}
            rest = b"".join(pieces)
        assert b'"exitCode":7' in rest and rest.endswith(b"\2\0\0\0\2{}")


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\0\0\0\0\5{",
        b"\1\0\0\0\2{}",
        b"\0\xff\xff\xff\xff",
        framed([]),
        framed({"process": {"cmd": "true", "nice": 1}}),
        framed({"process": {"cmd": "true", "args": ["\0"]}}),
        framed({"process": {"cmd": "true"}, "pty": {"size": {"cols": 0, "rows": 1}}}),
        framed({"process": {"cmd": "true"}}) * 2,
    ],
)
def test_a_malformed_start_is_an_error_in_the_stream(server, base, body):
    with daemon(server, base) as http:
        reply = http.post("/process.Process/Start", content=body, headers=STREAM)
    assert reply.content[0] == 2
    assert json.loads(reply.content[5:])["error"]["code"] == "invalid_argument"


def test_the_daemon_and_the_interpreter_need_this_sandbox_s_token(server, base, busy):
    def status(port, path, **headers):
        with plain(server, {"E2b-Sandbox-Id": base.sandbox_id, "E2b-Sandbox-Port": port}) as http:
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            return http.post(path, json={}, headers=headers).status_code

    for port, path in (("49983", "/process.Process/List"), ("49999", "/execute")):
        assert status(port, path) == 401
        assert status(port, path, X_Access_Token=busy._envd_access_token) == 401
        assert status(port, path, E2B_Traffic_Access_Token=base.traffic_access_token) == 401
    assert status("49999", "/contexts", E2B_Traffic_Access_Token=busy.traffic_access_token) == 401
    assert status("49983", "/process.Process/List", X_API_Key=server.key) == 200
    assert status("70000", "/", X_API_Key=server.key) == 400
