"""The network as users meet it, on the rig: real clients, `Sandbox` and `pinfold run`."""

import json
import os
import socket
import subprocess
import sys
import threading
import urllib.request
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from pinfold import PinfoldWarning, Rule, Sandbox
from pinfold.host import doctor
from tests.network.box import NO_PROXY
from tests.rigs.network import MOCKS, TOKEN, WHEEL, Rig, hide_nftables, inside
from tests.sandbox.rig import output, read_until, refused
from tests.support import need_program

either_way = pytest.mark.parametrize("prefix", ["", NO_PROXY], ids=["proxy", "no-proxy"])

FETCH = "fetch(process.argv[1]).then(r => r.text()).then(console.log)"
RAW = (
    "import socket, sys; s = socket.create_connection((sys.argv[1], 7)); s.send(b'ping'); "
    "print(s.recv(9).decode())"
)
URLOPEN = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"
PIP = (
    "PIP_CONFIG_FILE=/dev/null $PYTHON -m pip download --disable-pip-version-check --retries 0 "
    "--no-deps rigpackage -i"
)
CLIENTS = {
    "curl": ("curl -sS https://{}/", "hello from allowed.test"),
    "git": ("git clone -q https://{0}/public.git {0} && cat {0}/README", "hello"),
    "pip": (PIP + " https://{}/simple/", WHEEL),
    "node": (f"node -e '{FETCH}' https://{{}}/", "hello from allowed.test"),
    "python": (f'$PYTHON -c "{URLOPEN}" https://{{}}/', "hello from allowed.test"),
    "raw": (f'$PYTHON -S -c "{RAW}" {{}}', "ping"),
}
PYTHON = {"PYTHON": sys.executable}
SERVE = "echo served >index.html; exec $PYTHON -um http.server -b 127.0.0.1 8000"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    need_program("curl")
    with Rig(tmp_path_factory.mktemp("rig")) as started:
        yield started


@pytest.fixture(params=CLIENTS)
def client(request):
    if request.param == "node":
        need_program("node")
    return CLIENTS[request.param]


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)


def denied(box):
    return {event.host for event in box.network_log() if not event.allowed}


def reaches(box, host, prefix=""):
    return box.run(f"{prefix}curl -sSf http://{host}/").ok


def pinfold(*arguments):
    argv = [sys.executable, "-m", "pinfold", "run", "--no-workspace", *map(str, arguments)]
    return subprocess.Popen(
        argv, text=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def host_service():
    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_port}"


@either_way
@inside
def test_a_client_reaches_an_allowed_host_and_no_other(rig, client, prefix):
    command, expected = client
    with Sandbox(allow=["allowed.test"], env=PYTHON) as box:
        assert expected in output(box, prefix + command.format("allowed.test"))
        assert not box.run(prefix + command.format("other.test")).ok
    assert denied(box) == {"other.test"}
    assert set(rig.seen("dns")) == {"allowed.test"}


@inside
def test_a_client_trusts_the_sandboxs_own_ca_without_set_up(rig, client):
    command, expected = client
    with Sandbox(allow=["allowed.test"], secrets=["TOKEN@allowed.test"], env=PYTHON) as box:
        assert expected in output(box, command.format("allowed.test"))


def clone_with_a_token(box, prefix):
    assert not box.run(prefix + "git clone https://x:wrong@allowed.test/repo.git").ok
    clone = "GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0 git clone https://x:$TOKEN@allowed.test/repo.git"
    seen = output(box, f"{prefix}{clone} 2>&1; cat /proc/[0-9]*/environ; cat repo/.git/config")
    assert box.files.read("repo/README") == b"hello\n"
    assert "pinfold-secret-" in seen and TOKEN not in seen
    assert box.run("grep -rsFf - . /run /etc /tmp", stdin=TOKEN).stdout == ""


@either_way
@inside
def test_git_clones_with_a_token_that_stays_outside_even_if_env_passes_it(rig, prefix):
    with Sandbox(
        allow=["allowed.test"], secrets=["TOKEN@allowed.test"], env={"TOKEN": TOKEN}
    ) as box:
        clone_with_a_token(box, prefix)


@inside
def test_an_image_has_the_same_allowlist_and_secrets(rig, debian):
    settings = {"allow": ["allowed.test"], "secrets": ["TOKEN@allowed.test"]}
    with Sandbox(image=debian, env={"PYTHON": "python3"}, **settings) as box:
        for prefix in ("", NO_PROXY):
            for command, expected in map(CLIENTS.get, ("curl", "python", "raw")):
                allowed, other = (
                    prefix + command.format(h) for h in ("allowed.test", "other.test")
                )
                assert expected in output(box, allowed, user="nobody")
                assert not box.run(other).ok
        clone_with_a_token(box, "")


@inside
def test_each_mode_reaches_what_it_should(rig):
    local = host_service()
    for settings, expected in (
        ({}, [False, False, False, False]),
        ({"allow": ["allowed.test", local]}, [True, False, False, True]),
        ({"network": "open", "deny": ["other.test"]}, [True, False, True, False]),
        ({"network": "host"}, [True, True, True, True]),
    ):
        with Sandbox(**settings) as box:
            for prefix in ("", NO_PROXY):
                hosts = ("allowed.test", "other.test", MOCKS, local)
                assert [reaches(box, host, prefix) for host in hosts] == expected, settings


@inside
def test_a_network_only_sandbox_sees_the_hosts_files_and_obeys_the_rules(rig, work):
    settings = {"allow": ["allowed.test"], "secrets": ["TOKEN@allowed.test"]}
    with Sandbox(work, filesystem="host", **settings) as box:
        assert output(box, "cat ../beside/canary") == "canary\n"
        for prefix in ("", NO_PROXY):
            assert "hello" in output(box, prefix + "curl -sS https://allowed.test/")
            assert not reaches(box, "other.test", prefix)
    with Sandbox(work, filesystem="host") as box:
        assert not reaches(box, MOCKS)


@inside
def test_a_server_inside_is_reached_from_inside_by_connect_and_by_publish(rig):
    for settings in ({}, {"allow": ["allowed.test"]}, {"network": "host"}):
        with Sandbox(env=PYTHON, **settings) as box:
            with refused("port_not_listening"):
                box.connect(8000)
            read_until(iter(box.start(SERVE)), b"Serving")
            assert output(box, "curl -sS localhost:8000") == "served\n"
            with box.connect(8000) as sock:
                sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
                assert sock.makefile().read().endswith("served\n")
            port = box.publish(8000, 0)
            assert urllib.request.urlopen(f"http://127.0.0.1:{port}").read() == b"served\n"
        assert socket.socket().connect_ex(("127.0.0.1", port)) != 0


@inside
def test_a_live_change_closes_connections_and_holds_through_fork_and_rollback(rig):
    with Sandbox(allow=["allowed.test"]) as box:
        before = box.snapshot()
        listener = box.start("cat </dev/tcp/allowed.test/22")
        read_until(iter(listener), b"SSH")
        box.patch_network_policy([Rule("allow", "other.test")], remove=["allowed.test"])
        # Debian 12's runsc gives EAGAIN for a reset.
        assert (
            "cat: -: " if os.environ["PINFOLD_RUNTIME"] == "gvisor" else "reset"
        ) in listener.wait().stderr
        with box.fork() as child:
            box.rollback(before)
            for each in (box, child):
                assert not reaches(each, "allowed.test")
                assert reaches(each, "other.test", NO_PROXY)
            child.patch_network_policy(remove=["other.test"])
            assert (reaches(box, "other.test"), reaches(child, "other.test")) == (True, False)
        before.delete()


@inside
def test_a_secret_still_works_after_a_fork_and_a_rollback(rig):
    with Sandbox(allow=["allowed.test"], secrets=["TOKEN@allowed.test"]) as box:
        output(box, "git clone -q https://x:$TOKEN@allowed.test/repo.git")
        before = box.snapshot()
        with box.fork() as child:
            box.rollback(before)
            for each in (box, child):
                output(each, "git -C repo fetch")
        before.delete()


@inside
def test_without_nft_the_proxy_works_with_a_warning_and_nothing_else_does(rig):
    assert doctor.examine()[-2].status == "ok"
    hide_nftables()
    assert "modprobe" in doctor.examine()[-2].fix
    with pytest.warns(PinfoldWarning, match="nft"), Sandbox(allow=["allowed.test"]) as box:
        assert reaches(box, "allowed.test")
        assert not reaches(box, "allowed.test", NO_PROXY)


@inside
def test_the_command_line_reports_and_audits_denials_under_a_deep_tmpdir(rig, tmp_path):
    deep = tmp_path.joinpath(*["a-long-folder-name"] * 12)
    deep.mkdir(parents=True)
    os.environ["TMPDIR"] = str(deep)
    script = 'curl -s -H "X: $TOKEN" https://allowed.test/reflect; curl -s http://other.test:8080/'
    flags = ["--allow", "allowed.test", "--secret", "TOKEN@allowed.test", "--env", "TOKEN"]
    out, err = pinfold(*flags, "--audit", deep / "log", "--", "sh", "-c", script).communicate()
    assert "network_target_denied" in out and "--allow other.test:8080" in err
    assert ["X", TOKEN] in rig.seen("http")[0]["headers"]
    audit = (deep / "log").read_text()
    verdicts = {(line["host"], line["allowed"]) for line in map(json.loads, audit.splitlines())}
    assert verdicts == {("allowed.test", True), ("other.test", False)}
    assert TOKEN not in out + err + audit


@inside
def test_learned_flags_are_enough_for_the_same_run(rig):
    command = ["--", "sh", "-ec", f"curl -sf https://allowed.test; {NO_PROXY}curl -sf other.test"]
    flags = pinfold("--learn", *command).communicate()[1].partition("needed:")[2].split()
    assert flags == ["--allow", "allowed.test:443", "--allow", "other.test:80"]
    with pinfold(*flags, *command) as again:
        assert again.communicate()[1] == ""
    assert again.returncode == 0


@inside
def test_the_command_line_publishes_a_port_and_mirrors_one(rig):
    local = host_service()
    flags = ["--publish", "8001:8000", "--allow", local, "--env", f"PYTHON={sys.executable}"]
    with pinfold(*flags, "--", "sh", "-ec", f"curl -sSf {local}; {SERVE}") as run:
        try:
            assert "Serving" in run.stdout.readline()
            assert urllib.request.urlopen("http://127.0.0.1:8001").read() == b"served\n"
        finally:
            run.terminate()


def test_a_secret_for_a_host_that_is_not_allowed_is_refused():
    with refused("secret_host_not_allowed"):
        Sandbox(secrets=["TOKEN@allowed.test"])


def test_a_sandbox_with_no_network_has_no_gateway_and_imports_none(shared):
    code = "import pinfold, sys\nwith pinfold.Sandbox() as b: b.run('true')\nprint(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in loaded if "network" in name] == []
    assert not {"asyncio", "ssl", "h11"} & set(loaded)
    assert "proxy" not in output(shared, ["env"]).lower()
