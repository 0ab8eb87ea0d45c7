"""What the gateway reads beyond HTTP/1.1: HTTP/2, gRPC, SYNs and trust stores. No socket opens."""

import asyncio
import contextlib
import gzip
import struct
import zlib

import hpack

from pinfold.kernel import nftables
from pinfold.network import syn
from pinfold.network.authority import Authority
from pinfold.network.connection import GatewayConnection
from pinfold.network.enforcer import Enforcer
from pinfold.network.http2 import Http2Forwarder
from pinfold.network.mask import GrpcMask, spellings
from pinfold.network.settings import GatewayLimits
from pinfold.network.sniff import PREFACE
from pinfold.network.streams import ByteStream
from pinfold.network.verdict_log import VerdictLog
from pinfold.spec.network import Policy
from pinfold.spec.secrets import Auth, Binding, Credential, Vault
from pinfold.trees import truststores

SECRET = b"fuzz-secret-value"
_VAULT = Vault([Credential("key", SECRET.decode())], [Binding("b", ["a.test"], Auth.bearer("key"))])
_ENFORCER = Enforcer(
    Policy(),
    _VAULT,
    VerdictLog(GatewayLimits(log_events=1), None),
    GatewayLimits(),
    {"SSL_CERT_FILE": "/dev/null"},
    False,
)
_LOOP = asyncio.new_event_loop()
_TURN = b"\xfeturn"  # Between what the client and the server say, which take turns.


class _Script(ByteStream):
    def __init__(self):
        self.said, self.heard = asyncio.Queue(), bytearray()

    async def _read(self):
        if not (data := await self.said.get()):
            self.said.put_nowait(b"")
        return data

    async def send(self, data):
        self.heard += data

    async def finish(self):
        pass

    _read_now = quiet = close = lambda self, **_: None


def _frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def _read_back(data):
    """The header blocks that a peer was sent, and each stream's data."""
    decoder, heads, bodies, block = hpack.Decoder(1 << 20), [], {}, b""
    decoder.max_allowed_table_size = 1 << 32
    while data:
        end = 9 + int.from_bytes(data[:3])
        (kind, flags, stream), payload = struct.unpack(">BBI", data[3:9]), data[9:end]
        if kind == 0:
            bodies[stream] = bodies.get(stream, b"") + payload
        elif kind in (1, 9):
            block += payload
            if flags & 4:
                heads, block = [*heads, decoder.decode(block, raw=True)], b""
        data = data[end:]
    return heads, bodies


async def _converse(turns):
    client, server = sides = _Script(), _Script()
    connection = GatewayConnection(_ENFORCER, None, "direct")
    connection.client = client
    connection.aim("a.test", 443)
    forwarding = asyncio.create_task(Http2Forwarder(connection, client, server, "https").run())
    for number, data in enumerate([PREFACE + turns[0], *turns[1:]]):
        if data:
            sides[number % 2].said.put_nowait(data)
        for _ in range(12):
            await asyncio.sleep(0)
    client.said.put_nowait(b"")
    await forwarding
    return bytes(client.heard), bytes(server.heard)


def http2(data):
    """Whatever both peers say, it ends, frees its memory, and keeps the secret to its host."""
    to_client, to_server = _LOOP.run_until_complete(_converse(data.split(_TURN)[:12]))
    assert (_ENFORCER.buffered, _ENFORCER.held, asyncio.all_tasks(_LOOP)) == (0, 0, set())
    heads, bodies = _read_back(to_client)
    assert not any(SECRET in part for head in heads for field in head for part in field)
    if not any(b"grpc" in value.lower() for head in heads for _, value in head):
        assert not any(SECRET in body for body in bodies.values())
    for head in _read_back(to_server.removeprefix(PREFACE))[0]:
        for name, value in head:
            assert not set(name + value) & set(b"\0\r\n")
            if name in (b":authority", b"host"):
                assert value.lower().partition(b":")[0].rstrip(b".") == b"a.test"
    return heads, to_server


def _conversations():
    def head(stream, flags, **fields):
        pairs = [(n.replace("_", ":", n[0] == "_").replace("_", "-"), v) for n, v in fields.items()]
        return _frame(1, flags, stream, hpack.Encoder().encode(pairs, huffman=False))

    def ask(stream, flags, method="GET", host="a.test"):
        return head(stream, flags, _method=method, _scheme="https", _authority=host, _path="/")

    hello, done = _frame(4, 0, 0), _frame(0, 1, 1, b"is " + SECRET)
    yield _TURN.join([hello + ask(1, 5), hello, b"", head(1, 4, _status="200", x=SECRET) + done])
    packed = head(1, 4, _status="200", content_encoding="gzip")
    packed += _frame(0, 0, 1, gzip.compress(SECRET, mtime=0)) + head(1, 5, last=SECRET)
    upload = ask(1, 4, "POST") + _frame(0, 0, 1, b"up") + head(1, 5, last="x")
    yield _TURN.join([hello + upload, hello, _frame(8, 0, 0, bytes([0, 0, 1, 0])), packed])
    three = ask(1, 5) + ask(3, 5, host="b.test") + ask(5, 4, "PUT") + _frame(6, 0, 0, bytes(8))
    leaving = head(1, 4, _status="103") + _frame(7, 0, 0, bytes([0, 0, 0, 1, 0, 0, 0, 0]))
    yield _TURN.join([hello + three, hello, _frame(3, 0, 5, bytes(4)), leaving, ask(7, 5)])


def _http2_seeds():
    seeds = list(_conversations())
    heads, to_server = http2(seeds[0])
    assert (b"x", b"*" * len(SECRET)) in heads[0] and SECRET in to_server, "the seeds get through"
    return seeds


http2.seeds = _http2_seeds


def _messages(body):
    while body:
        end = 5 + int.from_bytes(body[1:5])
        yield gzip.decompress(body[5:end]) if body[0] == 1 else body[5:end]
        body = body[end:]


def grpc_messages(data):
    """However it is cut, each whole message comes out as one, masked."""
    held = []
    mask, size = GrpcMask(spellings([SECRET.decode()]), b"gzip", held.append), 1 + len(data) % 23
    try:
        out = b"".join(p for at in range(0, len(data), size) for p in mask.feed(data[at:][:size]))
        out += mask.end()
    except zlib.error:
        return
    assert sum(held) == 0
    assert [len(each) for each in _messages(out)] == [len(each) for each in _messages(data)]
    assert not any(SECRET in each for each in _messages(out))


grpc_messages.seeds = lambda: [
    b"".join(bytes([flag]) + len(body).to_bytes(4) + body for flag, body in messages)
    for messages in (
        [(0, b"a " + SECRET), (0, b""), (0, SECRET[:5])],
        [(1, gzip.compress(SECRET * 9, mtime=0)), (0, b"after")],
    )
]


def _sums_up(packet):
    start = 20 if packet[0] >> 4 == 4 else 40
    words = packet[start - (8 if start == 20 else 32) :] + bytes(len(packet) % 2)
    total = sum(struct.unpack(f">{len(words) // 2}H", words)) + 6 + len(packet) - start
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return total == 0xFFFF


def syns(data):
    """What is sent on for a SYN is that SYN, and it and its reset have true checksums."""
    if found := syn.parse(nftables.logged_packet(data) or data):
        again = syn.parse(found.again())
        assert (again.identity, again.segment[18:]) == (found.identity, found.segment[18:])
        assert _sums_up(found.again()) and _sums_up(found.reset())
        assert syn.parse(found.reset()) is None


def _syns():
    segment = struct.pack(">HHIIBBH4x", 40000, 443, 7, 0, 6 << 4, 2, 65535) + b"\2\4\xff\xd7abc"
    for size in (4, 16):
        yield (packet := syn.Syn(b"\1" * size, b"\2" * size, segment).again())
    yield struct.pack("IH14xHH", 0, 4 << 8, 4 + len(packet), 9) + packet


syns.seeds = _syns
_CA = Authority().certificate


def trust_stores(data):
    """Putting a CA into a store and taking it out again leaves what the store had."""
    clean = truststores.without_sandbox_ca(data)
    truststores.certificates(data)
    with contextlib.suppress(ValueError):
        if data[:4] == b"\xfe\xed\xfe\xed":
            added = truststores.keystore_with(clean, _CA)
            assert truststores.without_sandbox_ca(added)[:-20] == clean[:-20] != added[:-20]
    if data[:4] != b"\xfe\xed\xfe\xed":
        assert truststores.without_sandbox_ca(_CA + data) == clean


def _stores():
    other = b"-----BEGIN CERTIFICATE-----\nb3RoZXI=\n-----END CERTIFICATE-----\n"
    key = struct.pack(">IH1sQI3sIH5sI2s", 1, 1, b"k", 0, 3, b"key", 1, 5, b"X.509", 2, b"ab")
    keystore = b"\xfe\xed\xfe\xed\0\0\0\2\0\0\0\1" + key + bytes(20)
    return [b"# A comment\n" + other + _CA, truststores.keystore_with(keystore, other + _CA)]


trust_stores.seeds = _stores
