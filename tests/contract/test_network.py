"""The only service that these reach is the test's own, on loopback."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest

from pinfold import HostError, InvalidError, Policy, Rule, StateError
from tests.contract.rig import refused
from tests.sandbox.rig import output
from tests.support import eventually, need_program


class Noting(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen = self.headers["Authorization"]
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nreached")


@pytest.fixture
def origin():
    need_program("curl")
    with ThreadingHTTPServer(("127.0.0.1", 0), Noting) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.at = f"127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()


def reaches(box, origin):
    return box.run(f"curl -s http://{origin.at}/").stdout == "reached"


def verdicts(box):
    return {(event.host, event.allowed) for event in box.network_log()}


@pytest.mark.parametrize("network", [None, "deny"])
def test_there_is_no_network_until_a_rule_allows_some(target, origin, network):
    with target.sandbox(network=network) as box:
        assert (box.network_policy(), box.network_log()) == (Policy(), [])
        assert not reaches(box, origin)
        rule = Rule("allow", origin.at)
        assert box.patch_network_policy([rule]) == box.network_policy() == Policy((rule,))
        assert reaches(box, origin)
        box.run("getent hosts denied.test")
        assert verdicts(box) >= {("127.0.0.1", True), ("denied.test", False)}
        with box.fork() as fork:
            assert box.patch_network_policy(remove=[origin.at]) == Policy()
            assert (reaches(box, origin), reaches(fork, origin)) == (False, True)


def test_a_policy_is_replaced_whole_and_outlives_a_rollback(target, origin):
    policy = Policy((Rule("deny", "a.test"), Rule("allow", origin.at)))
    with target.sandbox() as box:
        taken = box.snapshot()
        assert box.replace_network_policy(policy) == policy
        box.rollback(taken)
        assert box.network_policy() == policy and reaches(box, origin)
        taken.delete()


def test_trusted_rules_stay_apart_and_first(target, origin):
    trusted, denial = (Rule("allow", origin.at),), (Rule("deny", origin.at),)
    with target.sandbox(network=Policy(trusted=trusted)) as box:
        assert box.network_policy() == Policy(trusted=trusted)
        assert box.patch_network_policy(denial) == Policy(denial, trusted=trusted)
        assert reaches(box, origin)
        assert box.replace_network_policy(Policy(denial)) == Policy(denial)
        assert not reaches(box, origin)
        box.replace_network_policy(Policy(trusted=trusted))
        assert box.network_policy() == Policy(trusted=trusted)


def test_the_settings_make_the_policy_which_is_still_read_after_close(target):
    settings = {"allow": ["a.test:443"], "allow_subdomains": ["b.test"], "deny": ["x.b.test"]}
    with target.sandbox(**settings) as box:
        box.run("getent hosts x.b.test")
    rules = Rule("deny", "x.b.test"), Rule("allow", "a.test:443"), Rule("allow", "*.b.test")
    assert box.network_policy() == Policy(rules)
    assert (verdicts(box), box.network_log().dropped) == ({("x.b.test", False)}, 0)


def test_a_wrong_change_of_policy_is_refused(shared):
    for code, call in (
        ("network_policy_invalid", lambda: shared.replace_network_policy("open")),
        ("network_policy_invalid", lambda: shared.patch_network_policy(["a.test"])),
        ("network_policy_invalid", lambda: shared.patch_network_policy(5)),
        ("network_policy_invalid", lambda: shared.patch_network_policy(remove="a.test")),
        ("network_policy_invalid", lambda: shared.patch_network_policy(remove=[5])),
        ("network_target_invalid", lambda: shared.patch_network_policy(remove=["a b"])),
    ):
        with refused(code, InvalidError):
            call()
    assert shared.network_policy() == Policy()


def test_on_the_hosts_network_there_is_no_policy(target, origin):
    target.needs("the host's network")
    with target.sandbox(network="host") as box:
        assert reaches(box, origin)
        for call in (box.network_policy, box.network_log, box.patch_network_policy):
            with refused("no_gateway", StateError):
                call()


def test_a_secret_reaches_its_host_and_never_the_sandbox(target, origin, monkeypatch):
    monkeypatch.setenv("TOKEN", "the-real-value")
    secrets = [f"TOKEN@{origin.at}"]
    with refused("secret_host_not_allowed", InvalidError):
        target.sandbox(secrets=secrets)
    with target.sandbox(allow=[origin.at], secrets=secrets) as box:
        fetch = f'curl -s --header "Authorization: $TOKEN" http://{origin.at}/'
        assert output(box, f"echo $TOKEN; {fetch}").startswith("pinfold-secret-")
    assert origin.seen == "the-real-value"


def test_a_port_is_reached_by_a_socket_and_by_port_forwarding(target, busybox):
    with target.sandbox(image=busybox) as box:
        with refused("port_not_listening", StateError):
            box.connect(7000)
        box.run("echo page >index.html; httpd -p 8000")
        box.start("nc -ll -p 7000 -e wc -c")
        eventually(lambda: box.run("nc 127.0.0.1 7000").ok)
        box.pause()
        with box.connect(7000) as counted:
            box.resume()
            counted.sendall(b"x" * 3_000_000)
            counted.shutdown(socket.SHUT_WR)
            assert counted.makefile().read().strip() == "3000000"
        port = box.publish(8000, 0)
        assert httpx2.get(f"http://127.0.0.1:{port}/", trust_env=False).text == "page\n"
        with refused("port_unavailable", HostError):
            box.publish(7000, port)
    with socket.socket() as late:
        assert late.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.parametrize("port", [-1, 65536, "80", True])
def test_a_port_is_a_number_in_range(shared, port):
    for call in (shared.connect, shared.publish, lambda port: shared.publish(80, port)):
        with refused("port_invalid", InvalidError):
            call(port)
