"""Intercepted HTTP/2: curl and grpcio with real servers, and a client that breaks the rules."""

import base64
import contextlib
import json
import ssl
import struct

import h2.config
import h2.connection
import h2.events
import pytest
from h2.errors import ErrorCodes

from pinfold.network import http2, http2_peer
from pinfold.network.gateway import CA_BUNDLE
from pinfold.spec.secrets import Auth, Binding, Credential, Substitution, Vault
from tests.network.box import NO_PROXY, denials, sandbox
from tests.rigs.network import GRPC_CLIENT, TOKEN, inside
from tests.support import eventually, need_program

BOUND = [f"TOKEN@allowed.test:{port}" for port in (9443, 9080, 50051, 50052)]
SITE = "https://allowed.test:9443"
CURL = 'curl -sS --suppress-connect-headers -H "Authorization: Bearer $TOKEN"'
STARS = "*" * len(TOKEN)


@pytest.fixture(autouse=True)
def _servers(rig):
    need_program("node")
    rig.start_http2()


def bound(**options):
    return sandbox("allowed.test", secrets=options.pop("secrets", BOUND), **options)


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


class Client:
    """h2 with its checks off."""

    def __init__(self, box):
        context = ssl.create_default_context(cadata=box.files[CA_BUNDLE].decode())
        context.set_alpn_protocols(["h2"])
        raw = box.dial("allowed.test", 9443)
        self.sock = context.wrap_socket(raw, server_hostname="allowed.test")
        lax = {"validate_outbound_headers": False, "normalize_outbound_headers": False}
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(**lax))
        self.h2.initiate_connection()
        self.events, self.goodbyes, self._unread = [], [], b""

    def send(self, data=b""):
        self.sock.sendall(self.h2.data_to_send() + data)

    def ask(self, path="/", *extra, end=True, **pseudo):
        fields = {"method": "GET", "scheme": "https", "authority": "allowed.test:9443"} | pseudo
        headers = [(f":{name}", value) for name, value in (fields | {"path": path}).items()]
        self.h2.send_headers(n := self.h2.get_next_available_stream_id(), [*headers, *extra], end)
        self.send()
        return n

    def read(self):
        self._unread += (data := self.sock.recv(1 << 16))
        while len(self._unread) >= (end := 9 + int.from_bytes(self._unread[:3])):
            one, self._unread = self._unread[:end], self._unread[end:]
            if one[3] == 7:  # After a GOAWAY, h2 would take nothing more.
                self.goodbyes.append(int.from_bytes(one[13:17]))
            else:
                self.events += self.h2.receive_data(one)
        return data

    def of(self, stream, kind):
        return [e for e in self.events if isinstance(e, kind) and e.stream_id == stream]

    def wait(self, stream, kind=h2.events.StreamEnded | h2.events.StreamReset):
        while not self.of(stream, kind):
            assert self.read(), "it hung up"
        return self.of(stream, kind)[0]

    def answer(self, stream):
        assert isinstance(self.wait(stream), h2.events.StreamEnded)
        status = dict(self.of(stream, h2.events.ResponseReceived)[0].headers)[b":status"]
        return int(status), b"".join(e.data for e in self.of(stream, h2.events.DataReceived))

    def goodbye(self):
        while not self.goodbyes:
            assert self.read(), "it hung up with no GOAWAY"
        return self.goodbyes[0]


@pytest.mark.parametrize("prefix", ["", NO_PROXY], ids=["proxy", "no-proxy"])
@inside
def test_grpc_gets_its_credential_and_never_sees_it(rig, prefix):
    with bound() as box:
        (box.folder / "client.py").write_text(GRPC_CLIENT)
        said = box.output(f"{prefix}$PYTHON client.py allowed.test:50051 allowed.test:50052")
    masked = f"Bearer {STARS}"
    expected = [masked, "\1" + masked, masked, f"PERMISSION_DENIED not with {masked}", True]
    assert [json.loads(line) for line in said.splitlines()] == [expected] * 2
    assert rig.seen("grpc") == [f"Bearer {TOKEN}"] * 8


@inside
def test_curl_gets_the_version_that_the_server_would_have_given_it(rig):
    with bound(secrets=[*BOUND, "TOKEN@allowed.test"]) as box:
        version = "curl -sSo /dev/null -w '%{http_version} '"
        script = f"{version} {SITE}; {version} --http1.1 {SITE}; {version} https://allowed.test"
        assert box.output(script) == "2 1.1 1.1 "
    with sandbox("uncertified.test", secrets=["TOKEN@uncertified.test:9443"]) as box:
        assert "network_certificate_invalid" in box.output(f"{CURL} https://uncertified.test:9443")
    assert len(rig.seen("http2")) == 2


@inside
def test_replies_are_masked_in_headers_bodies_and_trailers(rig):
    plain = "--noproxy '*' --http2-prior-knowledge http://allowed.test:9080/reflect"
    with bound() as box:
        for url, count in (
            (f"{SITE}/reflect", 3),
            (f"{SITE}/reflect/gzip", 1),
            (f"{SITE}/reflect/bytewise", 1),
            (plain, 3),
        ):
            said = box.output(f"{CURL} -D - --compressed {url}")
            assert said.startswith("HTTP/2 200") and TOKEN not in said
            assert said.count(f"Bearer {STARS}") == count
        assert box.gateway.log()[-1].secrets == ("TOKEN",)
    assert [each["headers"]["authorization"] for each in rig.seen("http2")] == [
        f"Bearer {TOKEN}"
    ] * 4


@inside
def test_a_binding_applies_to_each_stream_by_its_method_and_path(rig):
    everywhere = [Substitution("key", "HELD", ("header", "path", "query", "body"))]
    ports = {"hosts": ["allowed.test"], "ports": [9443]}
    vault = Vault(
        [Credential("key", TOKEN)],
        [
            Binding("read", auth=Auth.api_key("X-Key", "key"), paths=["/v1/*"], **ports),
            Binding("fill", substitutions=everywhere, methods=["POST"], **ports),
        ],
    )
    with bound(secrets=vault) as box:
        client = Client(box)
        for path in ("/v1/a", "/v1/../a", "/a?HELD"):
            assert client.answer(client.ask(path))[0] == 200
        login = ("authorization", "Basic " + base64.b64encode(b"x:HELD").decode())
        post = client.ask("/HELD?HELD", login, ("content-length", "6"), method="POST", end=False)
        client.h2.send_data(post, b"a HE")
        client.h2.send_data(post, b"LD", end_stream=True)
        client.send()
        assert client.answer(post)[0] == 200
    *gets, posted = rig.seen("http2")
    assert [each["headers"].get("x-key") for each in gets] == [TOKEN, None, None]
    assert gets[2]["path"] == "/a?HELD"
    assert (posted["path"], posted["body"]) == (f"/{TOKEN}?{TOKEN}", f"a {TOKEN}")
    assert base64.b64decode(posted["headers"]["authorization"][6:]).decode() == f"x:{TOKEN}"


@inside
def test_each_stream_is_judged_and_a_refusal_spares_the_others(rig):
    with sandbox("allowed.test", "other.test", secrets=BOUND) as box:
        box.ask("other.test")
        client, invalid = Client(box), (400, "network_request_invalid")
        for request, expected in (
            ({"authority": "other.test:9443"}, (403, "network_target_denied")),
            ({"authority": "me@allowed.test"}, invalid),
            ({"scheme": "http"}, invalid),
            ({"path": "https://other.test/"}, invalid),
            ({"path": "/a HTTP/1.1"}, invalid),
            ({"method": "GET /a"}, invalid),
        ):
            status, body = client.answer(client.ask(**request))
            assert (status, json.loads(body)["error"]["code"]) == expected
        assert denials(box)[0] == ("other.test", 9443, "name_mismatch") and len(denials(box)) == 6
        assert rig.seen("http2") == []
        assert client.answer(client.ask()) == (200, b"hello over 2.0")
        box.gateway.patch_policy(remove=["allowed.test"])
        with pytest.raises((OSError, AssertionError)):
            client.answer(client.ask())


@inside
def test_long_bodies_many_streams_and_empty_replies_pass(rig):
    with bound() as box:
        box.output(f"head -c 5000000 /dev/urandom >up; curl -sST up {SITE}/echo | cmp - up")
        assert box.output(f"{CURL} -I {SITE}/").startswith("HTTP/2 200")
        client = Client(box)
        assert client.answer(client.ask("/unchanged")) == (304, b"")
        assert client.answer(early := client.ask("/early", method="PUT", end=False))[1] == b"early"
        assert client.wait(early, h2.events.StreamReset).error_code == ErrorCodes.NO_ERROR
        streams = [client.ask() for _ in range(40)]  # The server takes eight at once.
        assert {client.answer(stream)[0] for stream in streams} == {200}


@inside
def test_a_reset_a_goodbye_and_a_lost_server_are_each_passed_on(rig):
    with bound() as box:
        client = Client(box)
        client.wait(cancelled := client.ask("/wait"), h2.events.DataReceived)
        client.h2.reset_stream(cancelled, ErrorCodes.CANCEL)
        client.send()
        eventually(lambda: rig.seen("closed"))

        client.wait(slow := client.ask("/wait"), h2.events.DataReceived)
        assert client.answer(client.ask("/leave"))[1] == b"leaving"
        assert client.goodbye() == ErrorCodes.NO_ERROR
        assert client.wait(client.ask()).error_code == ErrorCodes.REFUSED_STREAM
        box.output(f"curl -sS {SITE}/release")
        assert client.answer(slow) == (200, b"first second")

        client = Client(box)
        assert client.wait(client.ask("/cut")).error_code == ErrorCodes.INTERNAL_ERROR


@inside
def test_a_reader_that_stalls_holds_one_window_and_no_other_stream(rig):
    with bound() as box:
        client, enforcer = Client(box), box.gateway._enforcer
        client.h2.increment_flow_control_window(1 << 30)
        client.wait(client.ask("/bytes/1000000000"), h2.events.DataReceived)
        eventually(lambda: enforcer.buffered > http2_peer.MAX_STREAM_WINDOW / 2)
        for _ in range(20):
            assert client.answer(client.ask())[0] == 200
        assert enforcer.buffered < 2 * http2_peer.MAX_STREAM_WINDOW
        client.sock.close()
        eventually(lambda: enforcer.buffered == 0)


BIG_FIELD = b"\x40\1x\x7f\x81\x1e" + b"y" * 3968  # It enters the table, at index 62.
VIOLATIONS = {
    ErrorCodes.FRAME_SIZE_ERROR: [b"\xff\xff\xff\0\0\0\0\0\1"],
    ErrorCodes.PROTOCOL_ERROR: [
        frame(1, 0, 1) + frame(9, 0, 1) * 100,
        frame(1, 4, 1, b"\xff\xff\xff\xff\xff"),
        frame(5, 4, 1, bytes(4)),
    ],
    ErrorCodes.ENHANCE_YOUR_CALM: [
        frame(1, 0, 1) + frame(9, 0, 1, bytes(16384)) * 9,
        frame(1, 4, 1, BIG_FIELD + b"\xbe" * 1000),
        b"".join(frame(4, 0, 0, struct.pack(">HI", 1, size)) for size in range(100)),
    ],
}


@inside
def test_a_client_that_breaks_a_rule_or_a_limit_loses_its_connection(rig):
    with bound() as box:
        for code, inputs in VIOLATIONS.items():
            for data in inputs:
                (client := Client(box)).send(data)
                assert client.goodbye() == code, data[:30]
        for extra in (("host", "other.test"), ("x", "a\r\nb: c"), ("transfer-encoding", "chunked")):
            (client := Client(box)).ask("/", extra)
            assert client.goodbye() == ErrorCodes.PROTOCOL_ERROR
        assert len(denials(box)) == 10
        assert rig.seen("http2") == []
        assert "hello" in box.output(f"curl -sS {SITE}")
        eventually(lambda: box.gateway._enforcer.buffered == 0)


@inside
def test_streams_and_memory_are_bounded(rig):
    with bound() as box:
        client = Client(box)
        for _ in range(http2_peer.MAX_STREAMS + 1):
            client.ask("/echo", method="POST", end=False)
        assert client.goodbye() == ErrorCodes.PROTOCOL_ERROR

        client = Client(box)
        for _ in range(300):  # Opening and resetting at once leaves nothing behind.
            client.h2.reset_stream(client.ask())
        if isinstance(last := client.wait(client.ask()), h2.events.StreamReset):
            # The server may hang up on so many resets. The client is told to ask again.
            assert last.error_code == ErrorCodes.REFUSED_STREAM
            assert client.goodbye() == ErrorCodes.NO_ERROR
        client = Client(box)
        assert client.answer(client.ask())[0] == 200

        http2.MAX_BUFFERED = 1 << 20  # In this test's own process.
        client = Client(box)
        stream = client.ask("/wait", end=False)
        for _ in range(8):  # These take the server's streams, so the last one's data waits.
            stream = client.ask("/wait", end=False)
        with contextlib.suppress(ConnectionError):
            client.send(frame(0, 0, stream) * 10_000)
        assert client.goodbye() == ErrorCodes.ENHANCE_YOUR_CALM
        assert denials(box)[-1] == ("allowed.test", 9443, "network_request_too_large")
        assert "hello" in box.output(f"curl -sS {SITE}")
