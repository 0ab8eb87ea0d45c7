"""Real programs behind a bare gateway. tests/sandbox/test_network.py has each kind of client."""

import json
import socket
import subprocess

import pytest

from pinfold.network.gateway import Gateway
from pinfold.network.report import blocked, learned
from pinfold.spec.network import Policy, Rule
from tests.network.box import NO_PROXY, Box, sandbox
from tests.rigs.network import MOCKS, MOCKS6, PROXY_LOGIN, hide_nftables, inside

either_way = pytest.mark.parametrize("prefix", ["", NO_PROXY], ids=["proxy", "no-proxy"])


@inside
def test_a_denied_request_gets_a_403_in_json(rig):
    with sandbox("allowed.test:443") as box:
        for command in (
            "curl -si http://other.test/",
            "curl -si http://allowed.test/",
            f"curl -si http://{MOCKS}/",
        ):
            head, _, body = box.output(command).partition("\n\n")
            assert head.startswith("HTTP/1.1 403 Forbidden")
            assert "Content-Type: application/json; charset=utf-8" in head
            assert json.loads(body)["error"]["code"] == "network_target_denied"
    assert rig.seen("http") == []


@either_way
@inside
def test_ipv6_works_on_both_sides_of_the_gateway(rig, prefix):
    with sandbox("six.test", "dual.test", "both.test", f"[{MOCKS6}]:8080") as box:
        assert box.output(prefix + "curl -sS https://six.test/") == "hello from six.test"
        assert box.output(prefix + "curl -sS http://dual.test/") == "hello from dual.test"
        assert "hello" in box.output(prefix + f"curl -sS http://[{MOCKS6}]:8080/")
        assert "hello" in box.output(NO_PROXY + "curl -6 -sS https://both.test/")
        assert box.run(prefix + f"curl -sSf http://[{MOCKS6}]/")[0] != 0


@pytest.mark.parametrize(("uid", "nested"), [(0, False), (1000, False), (1000, True)])
@inside
def test_the_redirect_is_set_up_for_any_uid_and_cannot_be_removed(rig, uid, nested):
    gateway = Gateway(Policy([Rule("allow", "allowed.test")]))
    with gateway, Box(gateway.env, gateway.files, uid, nested) as box:
        gateway.attach(box.enter)
        assert gateway.redirect_problem == ""
        status, said = box.run("/usr/sbin/nft flush ruleset")
        assert status != 0 and "not permitted" in said
        assert "hello" in box.output(NO_PROXY + "curl -sS http://allowed.test/")


@inside
def test_without_nft_the_proxy_works_and_nothing_else_has_a_route(rig):
    hide_nftables()
    with sandbox("allowed.test") as box:
        assert "nft" in box.gateway.redirect_problem
        assert "hello" in box.output("curl -sS https://allowed.test/")
        with pytest.raises(OSError, match="unreachable"):
            box.dial("allowed.test", 443)


@inside
def test_udp_is_refused_but_a_query_to_any_name_server_is_answered_by_the_stub(rig):
    script = f"""$PYTHON - <<'END'
import socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.connect(("{MOCKS}", 53))
s.send(b"ab\\1\\0\\0\\1" + bytes(6) + b"\\5other\\4test\\0\\0\\1\\0\\1")
print(s.recv(512)[3] & 15)
s.connect(("{MOCKS}", 443))
try:
    s.send(b"x")
except PermissionError:
    print("refused")
END"""
    with sandbox(network="open", deny=["other.test"]) as box:
        assert box.output(script).split() == ["3", "refused"]
    assert rig.seen("dns") == []


@inside
def test_a_learned_allowlist_is_enough_for_the_same_run(rig):
    script = "curl -sSf https://allowed.test/ && " + NO_PROXY + "curl -sSf http://other.test:8080/"
    with sandbox(network="open") as box:
        box.output(script)
    entries = learned(box.gateway.log())
    assert entries == ["allowed.test:443", "other.test:8080"]
    with sandbox(*entries) as box:
        box.output(script)


@inside
def test_the_flag_suggested_for_a_denial_allows_it(rig):
    with sandbox("allowed.test") as box:
        box.run("curl https://other.test:8443/; curl https://other.test:8443/")
    [denied] = blocked(box.gateway.log())
    assert denied.flag == "--allow other.test:8443"
    with sandbox(denied.flag.split()[1]) as box:
        box.output("curl -sSf https://other.test:8443/")


@either_way
@inside
def test_the_hosts_own_proxy_carries_what_is_allowed(rig, prefix):
    proxy = f"http://{PROXY_LOGIN}@{MOCKS}:3128"
    over_tls = f"https://{PROXY_LOGIN}@proxy.allowed.test:3129"
    environ = {"http_proxy": proxy, "HTTPS_PROXY": over_tls, "no_proxy": ".allowed.test"}
    environ["SSL_CERT_FILE"] = str(rig.ca)
    hosts = ("hidden.test", "a.allowed.test", "loopback.test")
    with sandbox(*hosts, secrets=["TOKEN@hidden.test"], environ=environ) as box:
        for url in ("https://hidden.test/", "http://hidden.test/a", "https://a.allowed.test/"):
            assert "hello" in box.output(prefix + f"curl -sS {url}")
        for url in ("https://other.test/", "https://loopback.test/"):
            assert box.run(prefix + f"curl -sS {url}")[0] != 0
        assert PROXY_LOGIN.partition(":")[2] not in box.output("env")
    assert rig.seen("proxy") == ["CONNECT hidden.test:443", "GET http://hidden.test/a"]


@inside
def test_a_refusal_by_the_hosts_proxy_is_a_502(rig):
    with sandbox("allowed.test", environ={"https_proxy": f"{MOCKS}:3128"}) as box:
        assert "502" in box.run("curl -sS https://allowed.test/")[1]


@inside
def test_the_rig_has_no_route_out(rig):
    with open("/proc/net/route") as routes:
        assert [line.split()[1] for line in routes][1:] == ["007100CB"]
    assert {name for _, name in socket.if_nameindex()} >= {"lo", "rig"}


@inside
def test_nft_reads_the_redirect_as_it_was_meant_and_a_second_load_changes_nothing(rig):
    with sandbox("allowed.test") as box:
        box.gateway.attach(box.enter)
        assert box.gateway.redirect_problem == ""
        listing = [
            "nsenter",
            f"--net=/proc/{box.pid}/ns/net",
            "/usr/sbin/nft",
            "-nn",
            "list",
            "table",
        ]
        for family, loopback, own in (
            ("ip", "127.0.0.0/8", "198.18.0.1"),
            ("ip6", "::1", "fd70:696e:666f::1"),
        ):
            lines = subprocess.check_output([*listing, family, "pinfold"], text=True).splitlines()
            assert [line.strip() for line in lines[3:-2]] == [
                "udp dport 53 redirect to :61053",
                "tcp dport 53 redirect to :61053",
                f"{family} daddr {loopback} return",
                f"{family} daddr {own} return",
                "meta l4proto 6 meta mark != 0x0070696e log group 1 drop",
                "meta l4proto 6 redirect to :61081",
                "drop",
            ]
