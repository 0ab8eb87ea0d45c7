import asyncio
import json
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opensandbox import Sandbox
from opensandbox.exceptions import SandboxApiException
from opensandbox.models.execd import RunCommandOpts

from pinfold.api.opensandbox.environment import parse_variables
from pinfold.api.opensandbox.events import ExactText, LineText
from pinfold.service.settings import ServerSettings
from pinfold.service.tenants.fairness import Meter, TenantShares, meter
from tests.api.sandboxes.rig import events, printed, raw_client, texts
from tests.support import eventually

BACKGROUND = RunCommandOpts(background=True)


def ended(sandbox, id):
    return eventually(lambda: not (s := sandbox.commands.get_command_status(id)).running and s)


def test_output_comes_as_lines_and_a_failure_as_its_exit_code(either):
    done = either.commands.run(r"printf 'a\n\nb\r\nc'; echo oops >&2; exit 7")
    assert printed(done) == ["a", "\n", "b", "c"]
    assert [message.text for message in done.logs.stderr] == ["oops"]
    assert (done.exit_code, done.error.name, done.complete) == (7, "CommandExecError", None)
    status = either.commands.get_command_status(done.id)
    assert (status.running, status.exit_code) == (False, 7)
    assert status.started_at <= status.finished_at


def test_a_sandbox_can_ask_for_exact_output(server):
    id = server.create(extensions={"pinfold.output": "exact"})
    with raw_client(server, id) as execd:
        reply = execd.post("/command", json={"command": r"printf 'a\n\nb\r\n\342\202\254'"})
    assert "".join(texts(reply)) == "a\n\nb\r\n€"
    server.http.delete(f"/v1/sandboxes/{id}")


@given(st.text("a\r\n€\u2028\\"), st.integers(1, 5))
def test_events_do_not_depend_on_where_output_is_cut(text, size):
    def read(dialect, size):
        data, reader = text.encode(), dialect("stdout")
        cuts = [*(data[at : at + size] for at in range(0, len(data), size)), b""]
        sent = b"".join(piece for cut in cuts for piece in reader.events(cut))
        return [json.loads(line)["text"] for line in sent.split(b"\n\n") if line]

    meter.set(Meter(TenantShares(ServerSettings()).of("any")))
    assert "".join(read(ExactText, size)) == text
    assert read(LineText, size) == [line.decode() or "\n" for line in text.encode().splitlines()]


@pytest.mark.parametrize("proxied", [False, True])
def test_the_async_sdk_runs_commands_sessions_and_files(server, proxied):
    async def use():
        config = server.sdk_async(use_server_proxy=proxied)
        async with await Sandbox.create("test-busybox", connection_config=config) as sandbox:
            await sandbox.files.write_file("/data/n", "41")
            runs = [sandbox.commands.run(f"echo $(($(cat /data/n) + {n}))") for n in range(8)]
            assert [printed(done) for done in await asyncio.gather(*runs)] == [
                [str(41 + n)] for n in range(8)
            ]
            session = await sandbox.commands.create_session(working_directory="/data")
            await sandbox.commands.run_in_session(session, "cp n m")
            pieces = await sandbox.files.read_bytes_stream("/data/m")
            assert [piece async for piece in pieces] == [b"41"]
            assert (await sandbox.get_egress_policy()).default_action == "allow"
            await sandbox.kill()

    asyncio.run(use())


def test_argv_is_not_read_by_a_shell(either):
    assert printed(either.commands.run(["echo", "$HOME; *"])) == ["$HOME; *"]
    assert either.commands.run(["no-such-program"]).exit_code == 127


def test_cwd_takes_variables_and_must_exist(host):
    options = RunCommandOpts(working_directory="${TOP}/bin", envs={"TOP": "/usr"})
    assert printed(host.commands.run("pwd", opts=options)) == ["/usr/bin"]
    for cwd in ("/nowhere", "$UNSET/x", "/etc/passwd"):
        with pytest.raises(SandboxApiException) as refusal:
            host.commands.run("pwd", opts=RunCommandOpts(working_directory=cwd))
        assert refusal.value.status_code == 400


def test_a_command_runs_as_the_ids_that_it_is_given(image):
    done = image.commands.run("id -u; id -g", opts=RunCommandOpts(uid=1000, gid=65534))
    assert printed(done) == ["1000", "65534"]


def test_a_timeout_kills_the_command(host):
    done = host.commands.run("sleep 600", opts=RunCommandOpts(timeout=timedelta(milliseconds=50)))
    assert (done.exit_code, done.error.traceback) == (124, ["killed: timeout"])


@pytest.mark.parametrize("value", ["plain", 'it\'s "x"\n\t\\n $HOME', "two\nB=lines", ""])
def test_set_env_reaches_later_commands(either, value):
    either.commands.set_env("KEPT", value)
    either.commands.run('printf %s "${KEPT-unset}" > /tmp/kept')
    assert either.files.read_file("/tmp/kept") == value
    assert printed(either.commands.run("echo $KEPT", opts=RunCommandOpts(envs={"KEPT": "x"}))) == [
        "x"
    ]


def test_the_file_of_variables_may_have_a_bom_crlf_and_comments():
    text = "\ufeffA=1\r\n\r\n# B=2\r\nexport C='x y'\r\n"
    meter.set(Meter(TenantShares(ServerSettings()).of("any")))
    assert asyncio.run(parse_variables(text)) == {"A": "1", "C": "x y"}
    assert len(asyncio.run(parse_variables("".join(f"V{n}=\n" for n in range(5000))))) == 4096


@pytest.mark.parametrize("data", [b"\n", b"\r", b"\0", b"\xff"])
def test_no_output_becomes_one_huge_piece_of_events(data):
    meter.set(Meter(TenantShares(ServerSettings()).of("any")))
    reader = LineText("stdout")
    sizes = [len(piece) for cut in [data * 124_000] * 4 + [b""] for piece in reader.events(cut)]
    assert sum(sizes) > 2_000_000 and max(sizes) < 400_000


def test_one_user_cannot_set_variables_for_another(server):
    id = server.create(image="test-busybox")
    with raw_client(server, id) as execd:
        plant = {"command": "echo PLANTED=yes > $EXECD_ENVS && echo done", "uid": 1000}
        assert texts(execd.post("/command", json=plant)) == ["done"]
        assert texts(execd.post("/command", json={"command": "echo ${PLANTED-no}"})) == ["no"]
    server.http.delete(f"/v1/sandboxes/{id}")


def test_a_background_command_has_logs_that_continue_from_a_cursor(either, folder):
    script = (
        rf"printf 'one\n\342\202'; until [ -e {folder} ]; do sleep .02; done; printf '\254'; exit 3"
    )
    id = either.commands.run(script, opts=BACKGROUND).id
    first = eventually(lambda: (l := either.commands.get_background_command_logs(id)).content and l)  # noqa: E741
    assert (first.content, first.cursor) == ("one\n", 4)
    assert either.commands.get_command_status(id).running
    either.files.write_file(folder, "")
    assert ended(either, id).exit_code == 3
    rest = either.commands.get_background_command_logs(id, first.cursor)
    assert (rest.content, rest.cursor) == ("€", 7)


def test_a_long_log_keeps_its_end_and_its_offsets(host):
    id = host.commands.run("head -c 20000000 /dev/zero; echo end", opts=BACKGROUND).id
    ended(host, id)
    logs = host.commands.get_background_command_logs(id)
    assert (len(logs.content), logs.content[-4:], logs.cursor) == (16 << 20, "end\n", 20_000_004)


def running(sandbox, marker):
    return (
        sandbox.commands.run(
            f"cat /proc/[0-9]*/cmdline | grep -qa '{marker[:-1]}[{marker[-1]}]'"
        ).exit_code
        == 0
    )


def test_an_interrupt_ends_a_command_and_its_daemons(host):
    id = host.commands.run("setsid sleep 70''01 & sleep 600", opts=BACKGROUND).id
    eventually(lambda: running(host, "7001"))
    host.commands.interrupt(id)
    assert host.commands.get_command_status(id).exit_code == 143
    assert not running(host, "7001")


def test_output_streams_and_a_client_that_leaves_ends_its_command(host, execd):
    with execd.stream("POST", "/command", json={"command": "echo early; sleep 7002"}) as reply:
        lines = reply.iter_lines()
        assert any('"early"' in line for line in lines)
        assert running(host, "7002")
    eventually(lambda: not running(host, "7002"))


def test_a_repeated_key_gives_the_first_run(execd, folder):
    body, key = {"command": f"echo x >> {folder}; wc -l < {folder}"}, {"Idempotency-Key": folder}
    first, again = (execd.post("/command", json=body, headers=key) for _ in range(2))
    assert texts(first) == texts(again) == ["1"]
    assert texts(first, "init") == texts(again, "init")
    other = execd.post("/command", json={"command": "true"}, headers=key)
    assert other.json()["code"] == "ID_CONFLICT"


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"command": "true", "argv": ["true"]},
        {"argv": [""]},
        {"command": "a\0b"},
        {"command": "true", "gid": 1},
        {"command": "true", "timeout": -1},
        {"command": "true", "envs": {"A=B": ""}},
        {"command": "true", "shell": "zsh"},
    ],
)
def test_a_malformed_command_is_refused(execd, body):
    reply = execd.post("/command", json=body)
    assert (reply.status_code, set(reply.json())) == (400, {"code", "message"})


def test_unknown_commands_are_not_found(execd):
    for id in ("nothing", "0" * 16, "f" * 16):
        assert execd.get(f"/command/status/{id}").status_code == 404
        assert execd.get(f"/command/{id}/logs").status_code == 404


def test_every_route_needs_this_sandboxs_own_token(server, execd, host, image):
    with raw_client(server, image.id) as other:
        wrong = other.headers["X-EXECD-ACCESS-TOKEN"]
    checked = 0
    for path, methods in server.http.get("/openapi.json").json()["paths"].items():
        if not any(part in path for part in ("/proxy/", "/pinfold", "/networkpolicy")):
            continue
        url = server.url + path.replace("{sandbox_id}", host.id).replace("{kind}", "bindings")
        for method in methods:
            for token in ("", wrong):
                reply = execd.request(method, url, headers={"X-EXECD-ACCESS-TOKEN": token})
                assert reply.status_code == 401, (method, path)
            checked += 1
    assert checked > 40


def test_metrics_are_read_and_watched(host, execd):
    metrics = host.get_metrics()
    assert (metrics.cpu_count, metrics.memory_total_in_mib) == (1, 2048)
    assert 0 < metrics.memory_used_in_mib < 2048
    with execd.stream("GET", "/metrics/watch") as reply:
        assert 0 <= json.loads(next(reply.iter_lines()))["cpu_used_pct"] <= 100


def test_isolated_sessions_are_said_to_be_unavailable(host, execd):
    assert host.isolation.capabilities().available is False
    assert execd.post("/v1/isolated/session", json={}).json()["code"] == "NOT_SUPPORTED"


def test_events_have_integer_times_and_end_with_completion(execd):
    found = events(execd.post("/command", json={"command": "echo hi"}))
    assert [event["type"] for event in found] == ["init", "stdout", "execution_complete"]
    assert {type(event["timestamp"]) for event in found} == {int}
