"""A named sandbox's gateway and secrets, on the rig."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from pinfold import InvalidError, Sandbox
from pinfold.backends.named import rpc
from pinfold.backends.named.backend import NamedBackend
from tests.rigs.named import holder_of, remove_all
from tests.rigs.network import TOKEN, Rig, inside
from tests.sandbox.rig import output, refused
from tests.support import need_program

SEND = 'curl -sS -H "Authorization: $TOKEN" https://allowed.test/'


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    need_program("curl")
    with Rig(tmp_path_factory.mktemp("rig")) as started:
        yield started


@contextmanager
def tidy():
    try:
        yield
    finally:
        remove_all()


def sent(rig):
    return dict(rig.seen("http")[-1]["headers"])["Authorization"]


def on_disk(state):
    files = [p for top in ("sandboxes", "run") for p in Path(state, top).rglob("*")]
    return b"".join(p.read_bytes() for p in files if p.is_file() and os.access(p, os.R_OK))


@inside
def test_a_secret_is_never_stored_and_is_read_again_at_each_start(rig, state):
    os.environ["TOKEN"] = TOKEN
    secret = {"allow": ["allowed.test"], "secrets": ["TOKEN@allowed.test"]}
    with tidy():
        Sandbox(name="dev", env={"TOKEN": TOKEN, "PLAIN": "on-the-disk"}, **secret).detach()
        del os.environ["TOKEN"]
        second = Sandbox.open("dev")
        output(second, SEND)
        assert sent(rig) == TOKEN
        daemon = holder_of(f"{NamedBackend().open('dev').folder}/socket")
        shown = Path(f"/proc/{daemon}/environ").read_bytes() + on_disk(state)
        assert b"on-the-disk" in shown and b"PINFOLD_HOME" in shown
        assert TOKEN.encode() not in shown and b"PRIVATE KEY" not in shown
        second.stop()
        with refused("secret_missing", InvalidError, match="needs TOKEN"):
            Sandbox(name="dev")
        assert NamedBackend().open("dev").changes(None) == []  # Its files need none.
        os.environ["TOKEN"] = "second"
        with Sandbox(name="dev") as box:
            output(box, SEND)
            assert sent(rig) == "second"
            os.environ["TOKEN"] = "third"
            Sandbox(name="dev", **secret).close()
            output(box, SEND)
            assert sent(rig) == "third"


@inside
def test_an_image_trusts_only_the_ca_of_its_present_run(rig, debian):
    os.environ["TOKEN"] = TOKEN
    settings = {"image": debian, "allow": ["allowed.test"], "secrets": ["TOKEN@allowed.test"]}
    counts = []
    with tidy():
        for _ in range(2):
            with Sandbox(name="dev", **settings) as box:
                output(box, SEND.replace("curl", "env -i curl"))
                assert sent(rig) == TOKEN
                counts.append(output(box, "grep -c BEGIN /etc/ssl/certs/ca-c*.crt $SSL_CERT_FILE"))
    assert counts[0] == counts[1]


@inside
def test_hosts_are_allowed_and_denied_while_it_runs_and_stay_so(rig, user):
    def reaches(host, status):
        return user.run(f"curl -sf http://{host}/", "--name", "dev", status=status)

    with tidy():
        user.pinfold("run", "--name", "dev", "-d")
        assert "pinfold allow dev HOST" in reaches("allowed.test", 6).stderr
        user.pinfold("allow", "dev", "*.test")
        assert reaches("allowed.test", 0).stdout == "hello from allowed.test"
        user.pinfold("deny", "dev", "allowed.test")
        user.pinfold("stop", "dev")
        assert "deny allowed.test" in reaches("allowed.test", 22).stderr
        assert "denied" in user.pinfold("logs", "--network", "dev").stdout
        reaches("other.test", 0)


def test_a_caller_in_another_network_namespace_gets_another_daemon(rig, state):
    assert rpc.daemon_address(state) == rpc.daemon_address(state)
    assert rig.call(rpc.daemon_address, state) != rpc.daemon_address(state)
