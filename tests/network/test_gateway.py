"""The gateway's rules, byte by byte, from sockets of a real sandbox."""

import contextlib
import http.client
import json
import os
import socket
import threading
from pathlib import Path

import dns.rcode
import pytest

from pinfold.network import loop, netns
from pinfold.network.gateway import Gateway
from pinfold.network.settings import GatewayLimits
from pinfold.spec.errors import StateError
from pinfold.spec.network import Policy, Rule
from tests.network.box import PROXY, Box, denials, enter, get, refusal, respond, rest, sandbox
from tests.rigs.network import GREETING, HOST, MOCKS, inside
from tests.sandbox.rig import refused
from tests.support import eventually

DENIED = (403, "network_target_denied")


def connect(box, target):
    sock = box.dial(*PROXY)
    sock.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode())
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        head += sock.recv(1) or pytest.fail("no answer")
    return sock, int(head.split()[1])


def echoes(sock):
    with contextlib.suppress(ConnectionError):
        sock.sendall(b"\0ping")
        return sock.recv(100) == b"\0ping"
    return False


@inside
def test_a_port_binds_even_when_it_is_443(rig):
    with sandbox("https://allowed.test:443", "other.test") as box:
        targets = ("allowed.test:443", "allowed.test:8443", "other.test:8443")
        assert [connect(box, target)[1] for target in targets] == [200, 403, 200]
        assert refusal(get(box.dial("allowed.test", 80))) == DENIED
        with pytest.raises(ConnectionResetError):
            box.dial("allowed.test", 22).recv(1)
    assert rig.seen("tcp") == []


@inside
def test_a_denied_name_is_never_looked_up(rig):
    with sandbox(subdomains=["allowed.test"], deny=["bad.allowed.test"]) as box:
        for name in ("allowed.test", "bad.allowed.test", "notallowed.test"):
            for kind in ("A", "AAAA", "TXT"):
                assert box.ask(name, kind).rcode() == dns.rcode.NXDOMAIN
            assert connect(box, f"{name}:443")[1] == 403
        assert rig.seen("dns") == []
        assert "from the rig" in str(box.ask("a.b.allowed.test", "TXT").answer)


@inside
def test_an_allowed_target_that_is_not_there_is_not_called_denied(rig):
    with sandbox("missing.test", "allowed.test") as box:
        assert box.ask("missing.test").rcode() == dns.rcode.NXDOMAIN
        for host in ("missing.test", "allowed.test:9"):
            response = get(box.dial(*PROXY), f"http://{host}/", host)
            assert refusal(response) == (502, "network_target_unreachable")
        assert denials(box) == []


@inside
def test_the_host_is_reached_only_by_a_rule_that_gives_its_address(rig):
    with socket.create_server(("", 0)) as service, sandbox("self.test", network="open") as box:
        port = service.getsockname()[1]
        for host in ("self.test", "loopback.test", HOST, "localhost", "[::ffff:127.0.0.1]"):
            assert connect(box, f"{host}:{port}")[1] == 403
        for own in ("127.0.0.2", "0.0.0.0"):  # Nothing listens inside.
            with pytest.raises(ConnectionResetError):
                connect(box, f"{own}:{port}")
        assert {reason for _, _, reason in denials(box)} == {"local_address"}
        for host in ("2130706433", "0x7f.1", "127.1"):
            assert connect(box, f"{host}:{port}")[1] == 400
        box.gateway.patch_policy([Rule("allow", f"{HOST}:{port}")])
        assert connect(box, f"self.test:{port}")[1] == 200


@inside
def test_a_denied_range_holds_whatever_name_leads_there(rig):
    with sandbox("allowed.test", deny=["203.0.113.0/24"]) as box:
        assert connect(box, "allowed.test:443")[1] == 403


@inside
def test_a_tls_name_other_than_the_allowed_one_is_refused(rig):
    with sandbox("allowed.test") as box:
        with pytest.raises(OSError):
            box.tls("allowed.test", name="other.test")
        assert denials(box) == [("other.test", 443, "name_mismatch")]
        (sock := box.dial("allowed.test", 443)).sendall(b"\x15\3\1\0\2\1\x5a")
        assert rest(sock) == b""
        assert denials(box)[1:] == [("allowed.test", 443, "network_request_invalid")]
    with sandbox(network="open", deny=["other.test"]) as box:
        assert get(box.tls(MOCKS, name="allowed.test")).status == 200
        with pytest.raises(OSError):
            box.tls(MOCKS, name="other.test")


@inside
def test_every_request_of_a_kept_connection_is_judged(rig):
    with sandbox("allowed.test") as box:
        for sock in (box.dial("allowed.test", 80), connect(box, "allowed.test:80")[0]):
            assert get(sock, host="ALLOWED.test.").status == 200
            assert refusal(get(sock, "/second", "other.test")) == DENIED
        sock = box.dial(*PROXY)
        assert get(sock, "http://allowed.test/").status == 200
        assert get(sock, "http://allowed.test:8080/", "allowed.test:8080").status == 200
        assert refusal(get(sock, "http://other.test/second", "other.test")) == DENIED
    assert [(r["path"], r["port"]) for r in rig.seen("http")] == [("/", 80)] * 3 + [("/", 8080)]


@inside
def test_a_request_line_sent_in_pieces_is_still_http(rig):
    with sandbox("allowed.test") as box:
        # The echo shows that the first piece was passed on by itself.
        sock = box.dial("allowed.test", 7)
        sock.sendall(b"GET / HT")
        assert sock.recv(100) == b"GET / HT"
        assert refusal(respond(sock, b"TP/1.1\r\nHost: other.test\r\n\r\n")) == DENIED


BAD_REQUESTS = [
    (400, "POST {} HTTP/1.1\r\n{}Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"),
    (400, "POST {} HTTP/1.1\r\n{}Content-Length: 1\r\nContent-Length: 2\r\n\r\nab"),
    (400, "POST {} HTTP/1.0\r\n{}Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n"),
    (400, "GET {} HTTP/1.1\r\n{}Host: other.test\r\n\r\n"),
    (400, "GET {} HTTP/1.1\r\n{}Bad Name: x\r\n\r\n"),
    (400, "GET  {}  HTTP/1.1\r\n{}\r\n"),
    (400, "GET http://other.test/ HTTP/1.1\r\n{1}\r\n"),
    (400, "GET http://allowed.test@other.test/ HTTP/1.1\r\n{1}\r\n"),
    (400, "GET http://allowed.test/ HTTP/1.1\r\nHost: other.test\r\n\r\n"),
    (400, "GET ftp://allowed.test/ HTTP/1.1\r\n{1}\r\n"),
    (400, "CONNECT other.test:443 HTTP/1.1\r\n{1}\r\n"),
    (431, "GET {} HTTP/1.1\r\n{}Big: " + "x" * 140_000 + "\r\n\r\n"),
    (431, "GET {} HTTP/1.1\r\n{}" + "Many: x\r\n" * 50_000),
]


@inside
def test_ambiguous_and_oversized_requests_reach_no_server(rig):
    with sandbox("allowed.test", "other.test") as box:
        for status, template in BAD_REQUESTS:
            for place, target in ((PROXY, "http://allowed.test/"), (("allowed.test", 80), "/")):
                request = template.format(target, "Host: allowed.test\r\n").encode()
                assert respond(box.dial(*place), request).status == status, request[:100]
        assert len(denials(box)) == 2 * len(BAD_REQUESTS)
    assert rig.seen("http") == []


@inside
def test_a_server_may_speak_first_and_a_half_close_passes(rig):
    with sandbox("allowed.test") as box:
        for sock in (box.dial("allowed.test", 22), connect(box, "allowed.test:22")[0]):
            assert sock.recv(100) == GREETING
            sock.sendall(b"SSH-2.0-test\r\n")
            sock.shutdown(socket.SHUT_WR)
            assert rest(sock) == b"SSH-2.0-test\r\nbye"


@inside
def test_a_long_stream_arrives_whole_in_both_directions(rig):
    data = b"\0" + os.urandom(20_000_000)
    with sandbox("allowed.test") as box:
        sock = box.dial("allowed.test", 7)
        sender = threading.Thread(
            target=lambda: (sock.sendall(data), sock.shutdown(socket.SHUT_WR))
        )
        sender.start()
        assert sock.makefile("rb").read() == data + b"bye"
        sender.join()


@pytest.mark.parametrize("secrets", [[], ["TOKEN@allowed.test"]], ids=["plain", "intercepted"])
@inside
def test_events_websockets_and_uploads_pass_as_they_happen(rig, secrets):
    with sandbox("allowed.test", secrets=secrets) as box:

        def dial():
            return box.tls("allowed.test") if secrets else box.dial("allowed.test", 80)

        (sock := dial()).sendall(b"GET /events HTTP/1.1\r\nHost: allowed.test\r\n\r\n")
        (events := http.client.HTTPResponse(sock)).begin()
        assert events.read1() == b"data: first\n\n"
        get(dial(), "/release")
        assert events.read() == b"data: second\n\n"

        sock.sendall(b"PUT / HTTP/1.1\r\nHost: allowed.test\r\nExpect: 100-continue\r\n")
        sock.sendall(b"Transfer-Encoding: chunked\r\n\r\n")
        assert sock.recv(100).startswith(b"HTTP/1.1 100")
        assert respond(sock, b"2\r\nab\r\n1\r\nc\r\n0\r\n\r\n").status == 200
        assert rig.seen("http")[-1]["body"] == "abc"

        upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a2V5\r\n"
        assert get(sock, "/socket", extra=upgrade).status == 101
        sock.sendall(b"\x81\x83\0\0\0\0rig")
        assert sock.recv(100) == b"\x81\x03rig"


@inside
def test_head_old_clients_and_a_server_that_hangs_up_are_served(rig):
    with sandbox("allowed.test") as box:
        sock = box.dial(*PROXY)
        head = b"HEAD http://allowed.test/ HTTP/1.1\r\nHost: allowed.test\r\n\r\n"
        assert respond(sock, head, "HEAD").getheader("Content-Length") == "23"
        old = respond(sock, b"GET http://allowed.test/reflect/bytewise HTTP/1.0\r\n\r\n")
        assert json.loads(old.body)["headers"] == [["Host", "allowed.test:80"]]
        sock = box.dial("allowed.test", 80)
        assert get(sock, "/drop").status == 200
        # The server's hang-up has reached the gateway once its socket is in CLOSE_WAIT.
        eventually(lambda: ":0050 08 " in Path("/proc/net/tcp").read_text())
        assert get(sock).status == 200


@inside
def test_a_revoked_rule_closes_its_connections_and_no_others(rig):
    with sandbox("allowed.test", "other.test") as box:
        kept, direct = box.dial("allowed.test", 7), box.dial("other.test", 7)
        proxied, _ = connect(box, "other.test:7")
        assert all(map(echoes, (kept, direct, proxied)))
        box.gateway.patch_policy(remove=["other.test"])
        assert list(map(echoes, (kept, direct, proxied))) == [True, False, False]
        assert denials(box) == [("other.test", 7, "revoked")] * 2
        box.gateway.patch_policy([Rule("allow", "other.test:7")])
        assert echoes(box.dial("other.test", 7))
        box.gateway.patch_policy([Rule("deny", "203.0.113.0/24")])
        assert not echoes(kept)


@inside
def test_a_host_service_answers_at_the_same_address_beside_the_sandboxs_own(rig):
    with socket.create_server(("127.0.0.1", 0)) as service:
        port = service.getsockname()[1]
        with sandbox(f"localhost:{port}") as box, box.listen(8000) as own:
            for server, at in ((service, port), (own, 8000)):
                sock = box.dial("127.0.0.1", at)
                server.accept()[0].sendall(b"hi")
                assert sock.recv(9) == b"hi"
            box.gateway.replace_policy(Policy())
            with pytest.raises(ConnectionRefusedError):
                box.dial("127.0.0.1", port)
            with pytest.raises(StateError, match="8000") as caught:
                box.gateway.patch_policy([Rule("allow", "127.0.0.1:8000")])
            assert (caught.value.code, box.gateway.policy) == ("network_port_unavailable", Policy())
            box.gateway.patch_policy([Rule("allow", f"127.0.0.1:{port}")])
            box.dial("127.0.0.1", port).sendall(b"\0again")
            assert service.accept()[0].recv(9) == b"\0again"


@inside
def test_connections_and_idle_time_are_bounded(rig):
    with sandbox(MOCKS, limits=GatewayLimits(connections=2)) as box:

        def one_more():
            with contextlib.suppress(ConnectionResetError):
                return echoes(box.dial(MOCKS, 7))

        held = [box.dial(MOCKS, 7), box.dial(MOCKS, 7)]
        assert all(map(echoes, held))
        assert not one_more()
        assert denials(box) == [("", None, "too_many_connections")]
        held.pop().close()
        eventually(one_more)
    with (
        sandbox(MOCKS, limits=GatewayLimits(idle_seconds=0.05)) as box,
        pytest.raises(ConnectionError),
    ):
        box.dial(MOCKS, 7).recv(1)


@inside
def test_the_audit_file_has_every_verdict_and_nothing_passes_once_it_is_full(rig, tmp_path):
    audit = tmp_path / "audit.jsonl"
    with sandbox(MOCKS, audit=audit, limits=GatewayLimits(audit_bytes=500)) as box:
        statuses = [connect(box, f"{host}:7")[1] for host in (MOCKS, "other.test", MOCKS)]
    assert statuses == [200, 403, 403]
    lines = [json.loads(line) for line in audit.read_text().splitlines()]
    assert [(each["host"], each["allowed"], each["rule"]) for each in lines] == [
        (MOCKS, True, f"allow {MOCKS}"),
        ("other.test", False, None),
    ]
    assert denials(box)[-1] == (MOCKS, 7, "audit_unwritable")


@inside
def test_a_gateway_follows_a_restarted_sandbox(rig):
    with sandbox("allowed.test") as box, Box(box.gateway.env, box.files) as second:
        old = box.dial("allowed.test", 7)
        assert echoes(old)
        box.gateway.attach(second.enter)
        assert not echoes(old)
        assert echoes(second.dial("allowed.test", 7))


@inside
def test_a_new_gateway_takes_over_a_running_sandbox(rig):
    with sandbox("allowed.test", secrets=["TOKEN@allowed.test"]) as box:
        cached, old = box.ask("allowed.test").answer[0][0].address, box.gateway
        old.close()
        with refused("sandbox_closed", StateError):
            old.replace_policy(Policy())
        with Gateway(old.policy, old.vault, saved_authority=old.saved_authority) as new:
            new.attach(box.enter)
            assert get(box.tls(cached, name="allowed.test")).status == 200


@inside
def test_the_hosts_own_namespace_is_never_redirected(rig):
    with pytest.raises(StateError) as caught:
        enter(os.getpid(), netns.prepare)
    assert caught.value.code == "network_shared"


@inside
def test_closing_leaves_no_descriptor_behind(rig):
    def use():
        with (
            sandbox("allowed.test", "127.0.0.1:5432", secrets=["TOKEN@allowed.test"]) as box,
            box.tls("allowed.test") as kept,
            box.dial(*PROXY),
        ):
            assert get(kept).status == 200
            box.gateway.close()
        return box

    use()
    before = os.listdir("/proc/self/fd")
    still_referenced = use()
    assert os.listdir("/proc/self/fd") == before, still_referenced


@inside
def test_a_finalizer_may_close_a_gateway_from_the_shared_thread(rig):
    async def finalize(gateway):
        gateway.close()

    with sandbox("allowed.test") as box:
        sock = box.dial("allowed.test", 7)
        assert echoes(sock)
        loop.run(finalize(box.gateway))
        assert rest(sock) == b""


@inside
def test_a_forked_child_has_gateways_of_its_own_and_cannot_disturb_its_parents(rig):
    with sandbox("allowed.test") as box:
        if (child := os.fork()) == 0:
            worked = False
            try:
                box.gateway.close()
                with sandbox("other.test") as own:
                    worked = echoes(own.dial("other.test", 7))
            finally:
                os._exit(not worked)
        assert os.waitpid(child, 0)[1] == 0
        assert echoes(box.dial("allowed.test", 7))
