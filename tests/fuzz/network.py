"""What the gateway reads. Nothing here opens a socket: every verdict is a pure function's."""

import asyncio
import contextlib
import ipaddress
import json
import socket
import ssl
from urllib.parse import urlsplit

import dns.message
import dns.name
import h11

from pinfold.api.opensandbox import convert
from pinfold.backends.local.networks import SharedNetwork
from pinfold.network import sniff, verdict
from pinfold.network.dns import answer
from pinfold.network.gateway import Gateway
from pinfold.network.local import Place
from pinfold.network.refusal import GatewayError
from pinfold.network.requests import destination
from pinfold.spec.errors import InvalidError
from pinfold.spec.joins import Join, parse_joins, parse_subnet
from pinfold.spec.network import Network, Policy, Rule, as_address, parse_host


def requests(data):
    """What h11 reads as a request is never passed on as opaque bytes, and has one destination."""
    kind = sniff.protocol(data)
    for cut in (1, len(data) // 2):  # A verdict on the first bytes must hold for all of them.
        assert sniff.protocol(data[:cut]) in (kind, "undecided") or data.startswith(b"PRI ")
    connection = h11.Connection(h11.SERVER)
    connection.receive_data(data)
    try:
        request = connection.next_event()
    except h11.RemoteProtocolError:
        return
    if not isinstance(request, h11.Request):
        return
    assert kind == "http" or data.startswith(b"PRI * HTTP/2.0\r\n") or data[:1] == b"\x16"
    try:
        where = destination(request)
    except GatewayError as refusal:
        assert refusal.response().isascii()
        return
    assert where.host is None or parse_host(where.host) == where.host
    assert where.port is None or 0 < where.port < 65536
    if where.scheme:
        with contextlib.suppress(ValueError):
            url = urlsplit(request.target.decode("latin-1"))
            assert url.port in (None, where.port)
            assert parse_host(url.hostname) == where.host


requests.seeds = lambda: [
    b"GET http://a.test:81/p?q HTTP/1.1\r\nHost: a.test:81\r\n\r\n",
    b"CONNECT [2001:db8::1]:443 HTTP/1.1\r\nHost: [2001:db8::1]\r\nContent-Length: 0\r\n\r\n",
    b"POST /p HTTP/1.1\r\nHost: A.test.\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    b"OPTIONS * HTTP/1.0\r\n\r\n",
    b"GET https://203.0.113.1 HTTP/1.0\r\n\r\n",
]

_heard = []
_server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
_server.sni_callback = lambda _, name, __: _heard.append(name)


def tls_names(data):
    """A greeting that we let through names the server that OpenSSL takes it to name."""
    try:
        hello = sniff.client_hello(data)
        if hello is None:
            return
        ours = sniff.server_name(hello)
        assert all(name in hello for name in sniff.offered_protocols(hello))
    except GatewayError:
        return
    message = b"\1" + len(hello).to_bytes(3) + hello
    pieces = [message[at : at + 97] for at in range(0, len(message), 97)]
    assert (
        sniff.client_hello(b"".join(b"\x16\3\1" + len(p).to_bytes(2) + p for p in pieces)) == hello
    )
    if ours and not ours.isascii():
        return  # Python cannot pass such a name to the callback.
    _heard.clear()
    (incoming := ssl.MemoryBIO()).write(data)
    with contextlib.suppress(ssl.SSLError):
        _server.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    assert _heard in ([], [ours]), (_heard, ours)


def _greetings():
    for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.maximum_version = False, version
        context.set_alpn_protocols(["h2", "http/1.1"])
        for name in ("a.test", None):
            sent = ssl.MemoryBIO()
            with contextlib.suppress(ssl.SSLWantReadError):
                context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
            yield sent.read()


tls_names.seeds = _greetings
_OPTIONS = ("allow", "allow_subdomains", "deny", "trusted_urls")
_LOOPBACK = ipaddress.ip_address("127.0.0.2")


def policies(data):
    """A rule reads back as itself, a name is never an address in disguise, and a denial denies."""
    options = {name: [] for name in _OPTIONS}
    for line in data.decode("utf-8", "surrogateescape").split("\n")[:6]:
        options[_OPTIONS[sum(map(ord, line[:1])) % 4]].append(line[1:])
    try:
        policy = Network.parse("open", **options).policy
    except InvalidError as error:
        assert str(error).isprintable()
        return
    for rule in policy.rules + policy.trusted:
        again = Rule(rule.action, rule.target)
        assert vars(again) == vars(rule)
        if rule.addresses is None:
            host, address = rule.host.replace("*", "x"), ipaddress.ip_address("203.0.113.7")
            with contextlib.suppress(OSError):
                raise AssertionError(f"libc reads {host} as {socket.inet_aton(host)}")
        else:
            host = str(address := rule.addresses[-1])
            assert as_address(host)
        denying = Policy((Rule("deny", rule.target), *policy.rules), "allow")
        assert not verdict.judge_address(denying, host, rule.port or 443, address).allowed
    if verdict.judge_address(policy, "a.test", 80, _LOOPBACK).allowed:
        assert any(rule.host == str(_LOOPBACK) for rule in policy.rules + policy.trusted)


policies.seeds = lambda: [
    b"0a.test:443\n1b.test\n2*.c.test\n3https://u:p@d.test:8443/x?y",
    b"010.0.0.0/8\n2[2001:db8::1]:80\n0::ffff:203.0.113.0/120\n0127.0.0.2:80",
    b"0http://localhost:5432/\n20x7f.1\n22001:db8::/32",
]


def joins(data):
    """A join reads back as itself, no name is an address, and a member's is within its subnet."""
    subnet, _, text = data.decode("utf-8", "surrogateescape").partition("\n")
    try:
        network = SharedNetwork("", ipaddress.IPv4Network(parse_subnet(subnet)))
        wire = convert._join({"pinfold.join": text})
        found = parse_joins(wire)
        seats = [network.reserve("", join, None) for join in found[:1]]
    except InvalidError as error:
        assert str(error).isprintable()
        return
    assert {join.network: join.entries for join in found} == wire
    for seat in seats:
        assert network.subnet[0] < seat.address < network.subnet[-1]
        assert not (seat.address.is_loopback or seat.address.is_multicast)
        for name in seat.names:
            assert name == parse_host(name) and dns.name.from_text(name)
            with contextlib.suppress(OSError):
                raise AssertionError(f"libc reads {name} as {socket.inet_aton(name)}")


joins.seeds = lambda: [
    f"{subnet}\n{json.dumps({'0' * 20: names, 'f' * 20: []})}".encode()
    for subnet, names in (("172.20.0.0/24", ["DB", "a_b.c.", "172.20.0.9"]), ("10.0.0.0/8", "x"))
]


def member_queries(data):
    """With no rule, the name server gives out only the sandbox's own and its networks' members."""
    network = SharedNetwork("", ipaddress.IPv4Network("10.208.0.0/22"))
    seat = network.reserve("", Join("", ("db", "db.internal")), None)
    seat.port = "port"
    with Gateway(Policy(), environ=None) as gateway:
        gateway.share([Place(network, ipaddress.ip_address("10.208.0.3"))], running=False)
        reply = asyncio.run(answer(gateway._enforcer, data, ipv6=True, udp=True))
    records = dns.message.from_wire(reply).answer if reply else []
    known = {"10.208.0.2", "10.208.0.3", "127.0.0.1", "::1", "db.", "pinfold."}
    assert {record.to_text() for each in records for record in each} <= known


member_queries.seeds = lambda: [
    dns.message.make_query(*question, id=1).to_wire()
    for question in (("db", "A"), ("DB.internal", "AAAA"), ("2.0.208.10.in-addr.arpa", "PTR"))
]
