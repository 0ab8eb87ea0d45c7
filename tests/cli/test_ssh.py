"""OpenSSH's own programs and rsync, through `pinfold ssh`, as an editor's remote mode uses them."""

import os
import subprocess
from contextlib import closing

import pytest

from tests.cli.rig import Shell, write
from tests.rigs.named import remove_all
from tests.support import eventually, need_program

SERVE = "python3 -m http.server --bind 127.0.0.1 8123"


@pytest.fixture
def user(user):
    need_program("ssh")
    # OpenSSH takes its home from the table of users, and not from HOME.
    known = f"  UserKnownHostsFile {user.tmp}/known\n  LogLevel ERROR\n  IdentityFile none\n"
    config = write(user.tmp / "config", user.pinfold("ssh", "--print-config").stdout + known)
    for name in ("ssh", "scp", "sftp"):
        script = f'#!/bin/sh\nexec /usr/bin/{name} -F {config} "$@"\n'
        write(user.tmp / "bin" / name, script, 0o755)
    user.env["PATH"] = f"{user.tmp}/bin:{user.env['PATH']}"
    user.run("true", "--name", "dev", "--env", "GREETING=hello")
    yield user
    remove_all()


@pytest.fixture
def agent(user):
    user.env["SSH_AUTH_SOCK"] = path = str(user.tmp / "agent")
    with subprocess.Popen(["ssh-agent", "-Da", path], stdout=subprocess.DEVNULL) as process:
        eventually(lambda: os.path.exists(path))
        user.host(f"ssh-keygen -qt ed25519 -N '' -C canary -f {user.tmp}/k; ssh-add {user.tmp}/k")
        yield
        process.terminate()


def test_a_command_has_its_streams_status_and_the_sandboxs_view(user):
    write(user.home / "canary", "outside")
    script = "echo $GREETING $PWD; cat; cat ~/canary; exit 3"
    done = user.call("ssh", "dev.pinfold", script, input="typed\n", status=3)
    assert done.stdout == f"hello {user.project}\ntyped\n" and "No such file" in done.stderr
    assert "absent" in user.call("ssh", "absent.pinfold", "true", status=255).stderr
    assert "has only uid" in user.call("ssh", "nobody@dev.pinfold", "true", status=126).stderr


def test_a_terminal_follows_its_window(user):
    with closing(Shell(user)) as shell:
        shell.resize(31, 101)
        script = "stty size; read word; until stty size | grep 42; do :; done; echo got $word"
        shell.enter(f"ssh -t dev.pinfold '{script}'")
        shell.expect("31 101")
        shell.resize(42, 120)
        shell.type("this\n")
        shell.expect(r"(?s)42 120.*got this")


def test_files_are_copied_both_ways_and_none_of_the_hosts_is_served(user):
    need_program("rsync")
    user.host(f"cd {user.tmp}; mkdir -p up/deep; head -c 3000000 /dev/urandom >up/deep/f")
    user.host(f"cd {user.tmp}; chmod 750 up/deep/f; touch -d @1000000000 up/deep/f")
    user.host(f"cd {user.tmp}; scp -rp up dev.pinfold:/tmp/; scp -rp dev.pinfold:/tmp/up down")
    user.host(f"cd {user.tmp}; rsync -a dev.pinfold:/tmp/up/ synced")
    for copy in ("down", "synced"):
        facts = user.host(f"cd {user.tmp}; diff -r up {copy}; stat -c '%a %Y' {copy}/deep/f")
        assert facts == "750 1000000000\n"
    script = "cd /tmp\nmkdir d\nrename up/deep/f d/g\nsymlink g d/l\nrmdir up/deep\nls -1 d\n"
    assert user.call("sftp", "-qb-", "dev.pinfold", input=script).stdout.endswith("d/g\nd/l\n")
    canary = write(user.home / "canary", "outside")
    for command in (f"get {canary}", f"rm {canary}", f"chmod 777 {canary}", f"df {canary}"):
        user.call("sftp", "-qb-", "dev.pinfold", input=command + "\n", status=1)
    assert canary.read_text() == "outside" and not (user.project / "canary").exists()


def test_ports_are_forwarded_to_its_loopback_alone(user):
    write(user.project / "page", "inside")
    user.run(SERVE, "--name", "dev", "-d")
    get = {"input": "GET /page HTTP/1.0\r\n\r\n", "status": None}
    eventually(
        lambda: "inside" in user.call("ssh", "-W", "localhost:8123", "dev.pinfold", **get).stdout
    )
    assert user.call("ssh", "-W", "allowed.test:80", "dev.pinfold", **get).returncode == 255


def test_the_agent_is_there_only_when_it_is_forwarded(user, agent):
    for flags in ([], ["--name", "dev"]):
        assert "canary" in user.run("ssh-add -l", "--ssh-agent", *flags).stdout
        user.run(f"SSH_AUTH_SOCK={user.tmp}/agent /usr/bin/ssh-add -l", *flags, status=2)
    assert "canary" in user.call("ssh", "-A", "dev.pinfold", "ssh-add -l").stdout
    user.call("ssh", "dev.pinfold", "ssh-add -l", status=2)
    proxy = "ProxyCommand=pinfold ssh --ssh-agent dev"
    assert "canary" in user.call("ssh", "-o", proxy, "dev.pinfold", "ssh-add -l").stdout
    assert "SSH_AUTH_SOCK" in user.refused("--ssh-agent", env={"SSH_AUTH_SOCK": ""})
