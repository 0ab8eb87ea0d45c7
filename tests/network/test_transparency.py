"""What a program would notice: refused connections, real addresses, and its own servers."""

import errno
import socket
import threading

import pytest

from pinfold.kernel import nftables
from pinfold.network import answers, netns
from pinfold.network.gateway import Gateway
from pinfold.spec.network import Rule, as_address
from tests.network.box import NO_PROXY, PROXY, denials, get, refusal, rest, sandbox
from tests.network.test_gateway import DENIED, connect, echoes
from tests.rigs.network import GREETING, MOCKS, MOCKS6, PROXY_LOGIN, TOKEN, inside
from tests.support import eventually


def addresses(box, name, kind="A"):
    return [record.address for records in box.ask(name, kind).answer for record in records]


def is_refused(box, host, port):
    try:
        box.dial(host, port).close()
    except ConnectionRefusedError:
        return True
    return False


def serve_heads(listener):
    """Answer each request with its own head."""

    def serve():
        while True:
            with listener.accept()[0] as sock:
                head = sock.recv(4096)
                sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(head), head))

    listener.settimeout(None)
    threading.Thread(target=serve, daemon=True).start()


@inside
def test_connect_is_refused_where_nothing_listens(rig):
    with sandbox("allowed.test", "other.test:7", f"[{MOCKS6}]") as box:
        for host in ("allowed.test", MOCKS6):
            assert [is_refused(box, host, port) for port in (9, 7)] == [True, False]
        assert denials(box) == []
        assert box.run(NO_PROXY + "curl -s http://allowed.test:9")[0] == 7
    assert eventually(lambda: rig.seen("tcp")[1:]) == [7], "each was dialled just once"


@inside
def test_connect_is_refused_behind_the_hosts_proxy_too(rig):
    environ = {"https_proxy": f"http://{PROXY_LOGIN}@{MOCKS}:3128"}
    with sandbox("hidden.test", environ=environ) as box:
        assert [is_refused(box, "hidden.test", port) for port in (9, 7)] == [True, False]


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@inside
def test_a_loop_that_waits_for_a_port_of_the_host_waits(rig, host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    target = f"[{host}]:5432" if ":" in host else f"{host}:5432"
    with sandbox(target) as box:
        assert is_refused(box, host, 5432)
        with socket.create_server((host, 5432), family=family) as service:
            box.dial(host, 5432).sendall(b"\0hello")
            assert service.accept()[0].recv(9) == b"\0hello"
        box.gateway.patch_policy(remove=[target])
        with box.listen(5432, host):
            assert not is_refused(box, host, 5432)


@inside
def test_many_connections_at_once_each_get_their_own(rig):
    with sandbox("allowed.test") as box:
        box.ask("allowed.test")
        sockets = [socket.socket(fileno=fd) for fd in box.enter(netns.sockets, 2, 200)[1]]
        for number, sock in enumerate(sockets):
            sock.setblocking(False)
            sock.connect_ex((MOCKS, 7 if number % 2 else 9))
        for number, sock in enumerate(sockets):
            sock.settimeout(30)
            if number % 2:
                sock.sendall(b"\0%d" % number)
                assert sock.recv(9) == b"\0%d" % number
            else:
                with pytest.raises(ConnectionRefusedError):
                    sock.recv(1)


@inside
def test_a_kernel_that_cannot_log_packets_accepts_first_and_then_resets(rig):
    def absent():
        raise OSError(errno.EINVAL, "no such subsystem")

    nftables.open_log = absent  # In this test's own process.
    with sandbox("allowed.test", "127.0.0.1:5432") as box:
        assert echoes(box.dial("allowed.test", 7))
        assert rest(box.dial("allowed.test", 9)) == rest(box.dial("127.0.0.1", 5432)) == b""


@inside
def test_a_name_has_its_real_addresses_if_they_are_public(rig):
    with sandbox(network="open") as box:
        for name, expected in (
            ("allowed.test", [[MOCKS], []]),
            ("six.test", [[], [MOCKS6]]),
            ("dual.test", [[MOCKS], ["2001:db8::dead"]]),
        ):
            assert [addresses(box, name, kind) for kind in ("A", "AAAA")] == expected
        for name in ("private.test", "mixed.test", "loopback.test"):
            [address] = addresses(box, name)
            assert address.startswith("198.19.") and not as_address(address).is_global


@inside
def test_rules_by_name_hold_for_names_that_share_an_address(rig):
    with sandbox("allowed.test:443", "allowed.test:80", "other.test:8443", "other.test:22") as box:
        assert box.dial("other.test", 22).recv(99) == GREETING
        assert rest(box.dial("allowed.test", 22)) == b""
        assert box.dial(MOCKS, 22).recv(99) == GREETING, "from an address that it remembered"
        with pytest.raises(OSError):
            box.tls("allowed.test", 8443)
        # Whichever was looked up last, the name that the client sends decides.
        assert get(box.tls("other.test", 443, name="allowed.test")).status == 200
        assert get(box.dial("other.test", 80)).status == 200
        with pytest.raises(OSError):
            box.tls("allowed.test", 443, name="other.test")
        for host in ("other.test", "third.test", MOCKS):
            assert refusal(get(box.dial("allowed.test", 80), host=host)) == DENIED
        assert denials(box) == [
            ("allowed.test", 22, "default"),
            ("allowed.test", 8443, "default"),
            ("other.test", 443, "default"),
            ("other.test", 80, "default"),
            ("third.test", 80, "name_mismatch"),
            (MOCKS, 80, "default"),
        ]
    assert len(rig.seen("http")) == 2


@inside
def test_an_open_network_keeps_its_denials_by_name_and_still_reaches_the_address(rig):
    with sandbox(network="open", deny=["allowed.test:22", "allowed.test:80"]) as box:
        assert rest(box.dial("allowed.test", 22)) == rest(box.dial(MOCKS, 22)) == b""
        assert refusal(get(box.dial("allowed.test", 80))) == DENIED
        assert get(box.dial(MOCKS, 80), host=MOCKS).status == 200
        assert box.dial("other.test", 22).recv(99) == GREETING


@inside
def test_a_secret_goes_to_its_own_name_and_not_to_a_neighbour_at_the_address(rig):
    secrets = ["TOKEN@allowed.test", "TOKEN@http://allowed.test"]
    with sandbox("allowed.test", "other.test", secrets=secrets) as box:
        extra = f"X: {box.gateway.env['TOKEN']}\r\n"
        for looked_up, named in (("allowed.test", "other.test"), ("other.test", "allowed.test")):
            box.ask(named)
            get(box.tls(looked_up, name=named), host=named, extra=extra)
            get(box.dial(looked_up, 80), host=named, extra=extra)
    assert [TOKEN in str(request) for request in rig.seen("http")] == [False, False, True, True]


@inside
def test_a_client_that_pins_the_address_that_it_checked_may_use_the_proxy(rig):
    with sandbox("allowed.test") as box:
        assert connect(box, f"{MOCKS}:443")[1] == 403
        box.ask("allowed.test")
        pinned = f"curl -sS --connect-to ::{MOCKS}: https://"
        assert box.output(pinned + "allowed.test") == "hello from allowed.test"
        assert box.run(pinned + "other.test")[0] != 0


@inside
def test_a_name_that_turns_private_is_not_followed_from_a_public_address(rig):
    with sandbox("rebinding.test") as box:
        assert addresses(box, "rebinding.test") == [MOCKS]
        box.gateway._enforcer._resolved["rebinding.test"] = (1e99, [as_address("192.0.2.5")])
        assert refusal(get(box.dial(MOCKS, 80), host="rebinding.test")) == DENIED
        assert denials(box) == [("rebinding.test", 80, "private_address")]


@inside
def test_a_new_gateway_holds_connections_as_the_old_one_did(rig):
    with sandbox("allowed.test") as box:
        box.gateway.close()
        with Gateway(box.gateway.policy) as new:
            new.attach(box.enter)
            assert [is_refused(box, MOCKS, port) for port in (9, 7)] == [True, False]


def test_the_oldest_answers_are_forgotten():
    table, first = answers.Answers(), as_address(MOCKS)
    table.add("old.test", [first])
    table.add("new.test", [first])
    table.add("many.test", [first + 1 + number for number in range(answers.MAX_ANSWERS - 1)])
    assert table.names(first) == ["new.test"]


OWN = ("0.0.0.0", "127.0.0.2", "pinfold", "app.localhost", "198.18.0.1", "[::]", "ip6-localhost")


@pytest.mark.parametrize("network", ["open", None])
@inside
def test_the_sandboxs_own_traffic_never_meets_the_policy(rig, network):
    environ = {"all_proxy": f"http://{PROXY_LOGIN}@{MOCKS}:3128"}
    with sandbox("allowed.test", network=network, environ=environ) as box:
        serve_heads(box.listen(80, "::"))
        for host in OWN:
            for how in ("", "--proxytunnel"):
                head = box.output(f"curl -sSf {how} http://{host}/")
                assert head.startswith("GET / HTTP/1.1") and "Proxy-" not in head
        assert box.run("curl -s http://0.0.0.0:81/")[0] != 0, "a 502 would pass for an answer"
        assert addresses(box, "pinfold") == ["127.0.0.1"]
        assert list(box.gateway.log()) == []
        closed = get(box.dial(*PROXY), "http://localhost:81/", "localhost:81")
        assert refusal(closed) == DENIED and b"nothing listens on 81" in closed.body
    assert rig.seen("proxy") == rig.seen("dns") == []


@inside
def test_a_server_inside_never_gets_the_secret_of_one_at_the_same_address_outside(rig):
    service = socket.create_server(("127.0.0.1", 8000))
    serve_heads(service)
    with sandbox(network="open", secrets=["TOKEN@127.0.0.1:8000"]) as box:
        serve_heads(box.listen(8000))
        sock, held = box.dial(*PROXY), box.gateway.env["TOKEN"]

        def seen():
            return get(sock, "http://127.0.0.1:8000/", "127.0.0.1:8000", f"X: {held}\r\n").body

        assert held.encode() in seen()
        box.gateway.patch_policy([Rule("allow", "127.0.0.1")])
        assert b"X: " + b"*" * len(TOKEN) in seen()
        assert box.gateway.log()[-1].secrets == ("TOKEN",)
