"""The gateway and networks, for a sandbox on gVisor's own stack and for its live copies."""

import sys
from pathlib import Path

import pytest

from pinfold import Network, Sandbox
from pinfold.protocol import link
from tests.live.test_forks import checkpoint_of
from tests.rigs.network import TOKEN, Rig, inside
from tests.sandbox.rig import output, read_until
from tests.support import eventually

# It loads the CA once, as a long-lived client does, and goes around the proxy.
CLIENT = """
import http.client, os, ssl, sys
context = ssl.create_default_context()
print("ready", flush=True)
for line in sys.stdin:
    site = http.client.HTTPSConnection("allowed.test", context=context)
    site.request("GET", "/reflect", headers={"X": os.environ["TOKEN"]})
    print(line.strip(), site.getresponse().status, flush=True)
"""


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig")) as made:
        yield made


@inside
def test_a_copy_has_its_own_gateway_and_log_and_its_secret_is_in_no_checkpoint(rig, monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    settings = {"allow": ["allowed.test"], "secrets": ["TOKEN@allowed.test"]}

    def fetch(box, word):
        (again := box.attach(client.id)).write(f"{word}\n")
        read_until(iter(again), f"{word} 200".encode())
        assert ["X", TOKEN] in rig.seen("http")[-1]["headers"]

    with Sandbox(**settings) as box:
        read_until(iter(client := box.start([sys.executable, "-c", CLIENT], stdin=True)), b"ready")
        client.detach()
        fetch(box, "parent")
        saved, logged = box.snapshot(live=True), len(box.network_log())
        with box.fork(live=True) as child:
            assert child.network_log() == []
            fetch(child, "child")
            assert not child.run("curl -fs http://other.test/").ok
            assert {each.host for each in child.network_log()} == {"allowed.test", "other.test"}
        assert len(box.network_log()) == logged
    stored = [path for path in Path(checkpoint_of(saved)).rglob("*") if path.is_file()]
    assert any(b"allowed.test" in path.read_bytes() for path in stored)
    assert not any(TOKEN.encode() in path.read_bytes() for path in stored)
    with Sandbox(snapshot=saved, **settings) as later:
        fetch(later, "later")
    with Sandbox(snapshot=saved) as cut_off:
        for proxy in ("", "-x 127.0.0.1:61080"):
            assert not cut_off.run(f"curl -fs {proxy} http://allowed.test/").ok
    saved.delete()


def test_members_reach_each_other_and_a_fork_but_not_one_anothers_loopback(busybox):
    def get(box, host):
        return box.run(f"wget -qO- http://{host}/page").stdout

    with (
        Network() as network,
        Sandbox(image=busybox, join={network: "web"}) as web,
        Sandbox(image=busybox) as client,
    ):
        client.join(network, "client")
        output(web, "echo parent >page; httpd -p 80; httpd -p 127.0.0.1:81")
        assert get(client, "web") == get(web, "web") == get(web, "$(hostname)") == "parent\n"
        assert get(web, "127.0.0.1:81") and not get(client, "web:81")
        asks = "printf '%-64s' '127.0.0.1 81'; sleep 0.3; printf 'GET /page HTTP/1.0\\r\\n\\r\\n'"
        assert client.run(f"({asks}; sleep 0.3) | nc web {link.RELAY_PORT}").stdout == ""
        with web.fork(live=True) as fork:
            fork.files.write("page", "fork\n")
            address = next(m.address for m in network.members() if m.sandbox == fork.id)
            eventually(lambda: get(client, address) == "fork\n")
        assert get(client, "web") == "parent\n"
