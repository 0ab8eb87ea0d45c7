"""The parts of the gateway that need no sandbox."""

import contextlib
import gzip
import ssl
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pinfold.network import sniff
from pinfold.network.gateway import Gateway, require_allowed
from pinfold.network.mask import CompressedMask, Mask, spellings
from pinfold.network.refusal import GatewayError
from pinfold.network.report import blocked, learned
from pinfold.network.settings import GatewayLimits, Proxies, host_certificates
from pinfold.network.synthetic_addresses import MAX_NAMES, SyntheticAddresses
from pinfold.network.verdict_log import VerdictLog
from pinfold.spec.errors import FileError, HostError, InvalidError
from pinfold.spec.network import Network, NetworkEvent, Policy
from pinfold.spec.secrets import parse_secrets
from tests.sandbox.rig import refused

SECRET = "abab/abac+secret"


def real_hello(name):
    outgoing = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def through(mask, chunks):
    return b"".join(piece for chunk in chunks for piece in mask.feed(chunk)) + mask.end()


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("name", ["a.example", None])
def test_the_tls_name_is_found_however_the_greeting_is_split(name, size):
    parts = pieces(real_hello(name)[5:], size)
    start = b"".join(b"\x16\3\1" + len(part).to_bytes(2) + part for part in parts)
    assert sniff.client_hello(start[:-1]) is None
    assert sniff.server_name(sniff.client_hello(start)) == name


@given(st.integers(0, 300), st.binary(min_size=1, max_size=4))
def test_a_damaged_greeting_is_read_or_refused_and_never_crashes(at, junk):
    start = real_hello("a.example")
    with contextlib.suppress(GatewayError):
        if hello := sniff.client_hello(start[:at] + junk + start[at + len(junk) :]):
            sniff.server_name(hello)


def test_an_endless_greeting_is_refused():
    with pytest.raises(GatewayError, match="over"):
        sniff.client_hello(b"\x16\3\1\xff\xff")


@pytest.mark.parametrize(
    ("start", "kind"),
    [
        (b"\r\n get\t/a b  http/1.1 \n", "http"),
        (b"GET /" + b"a" * 200_000, "http"),
        (b"LONG" * 100 + b" / HTTP/1.1\r\n", "http"),
        (b"\r\n" * 100_000, "http"),
        (b"x" * 200_000, "other"),
        (b"GET / HTTP/1.1", "undecided"),
        (b"\x16", "undecided"),
        (b"GET key\r\n", "other"),
        (b"SSH-2.0-OpenSSH_9.2 Debian\r\n", "other"),
        (b"PRI * HTTP/2.0\r\n\r\nSM", "http2"),
        (b"some words " * 20_000, "other"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_protocol_is_told_by_its_first_line(start, kind):
    assert sniff.protocol(start) == kind


@given(st.lists(st.sampled_from([SECRET, "ab", "abab/", " "])), st.integers(1, 20))
def test_a_secret_is_masked_wherever_the_stream_is_cut(words, size):
    text = "".join(words)
    masked = through(Mask(spellings([SECRET])), pieces(text.encode(), size))
    assert masked.decode() == text.replace(SECRET, "*" * len(SECRET))
    dialogue = Mask(spellings([SECRET]))
    said = b"".join(map(dialogue.at_once, pieces(text.encode(), size)))
    assert len(said) == len(text) and SECRET.encode() not in said


@pytest.mark.parametrize("size", [1, 1_000_000])
def test_a_secret_is_masked_inside_a_compressed_body(size):
    text = bytes(300_000) + SECRET.encode()
    expected = bytes(300_000) + b"*" * len(SECRET)
    members = gzip.compress(text[:-5]) + gzip.compress(text[-5:])
    needles = spellings([SECRET])
    masked = through(CompressedMask(needles, gzip=True), pieces(members, size))
    assert gzip.decompress(masked) == expected
    for bits in (15, -15):
        packed = pieces(zlib.compress(text, wbits=bits), size)
        assert zlib.decompress(through(CompressedMask(needles, gzip=False), packed)) == expected
    with pytest.raises(zlib.error):
        through(CompressedMask(needles, gzip=True), [members[:-9]])


def test_stand_ins_stay_distinct_and_a_name_in_use_outlasts_a_flood():
    table = SyntheticAddresses()
    kept, forgotten = table.addresses("kept.example"), table.addresses("old.example")
    for number in range(MAX_NAMES):
        name = f"{number}.example"
        assert table.host(table.addresses(name)[0]) == name
        assert table.addresses("kept.example") == kept
    assert table.host(forgotten[0]) != "old.example"


def test_a_full_log_counts_what_it_dropped_and_still_knows_every_target():
    journal = VerdictLog(GatewayLimits(log_events=3), None)
    for host in ["first.example"] + ["busy.example"] * 10:
        journal.keep(NetworkEvent(0, True, "default", "proxy", host, 443))
    log = journal.read()
    assert (len(log), log.dropped) == (5, 6)
    assert learned(log) == ["busy.example:443", "first.example:443"]


def test_advice_names_the_flag_that_would_work_or_none():
    log = [
        NetworkEvent(0, False, "default", "dns", "a.example"),
        NetworkEvent(0, False, "private_address", "proxy", "db.example", 5432, "10.0.0.1"),
        NetworkEvent(0, False, "local_address", "proxy", "me.example", 80, "::1"),
        NetworkEvent(0, False, "rule", "proxy", "b.example", 80, rule="deny b.example"),
        NetworkEvent(0, False, "name_mismatch", "direct", "c.example", 443),
        NetworkEvent(0, True, "rule", "proxy", "d.example", 80, "127.0.0.1", "allow 127.0.0.1:80"),
    ]
    flags = ["--allow a.example", "--allow db.example:5432", "--allow '[::1]:80'", None, None]
    assert [each.flag for each in blocked(log)] == flags
    assert str(blocked(log)[3]) == "b.example:80: the rule 'deny b.example' matches"
    assert learned(log) == ["127.0.0.1:80", "d.example:80"]


def test_no_proxy_exempts_domains_ports_and_ranges():
    proxies = Proxies({"ALL_PROXY": "proxy:3128", "no_proxy": "a.example, b.example:80,10.0.0.0/8"})
    hosts = ["a.example", "x.a.example", "10.1.1.1", "127.0.0.1", "xa.example", "b.example"]
    assert [host for host in hosts if proxies.choose(host, 443, plain_http=False)] == hosts[4:]


@pytest.mark.parametrize("url", ["socks5://me:hunter2@proxy", "http://me:hunter2/x@proxy"])
def test_a_proxy_that_cannot_be_used_is_refused_without_its_password(url):
    with pytest.raises(HostError, match="https_proxy") as caught:
        Proxies({"https_proxy": url})
    assert "hunter2" not in str(caught.value)


def test_only_certificates_are_taken_from_the_hosts_bundle(tmp_path):
    gateway = Gateway(Policy(), intercept=True, environ={"SSL_CERT_FILE": "/dev/null"})
    (tmp_path / "both.pem").write_bytes(gateway.saved_authority)
    found = host_certificates({"SSL_CERT_FILE": str(tmp_path / "both.pem")})
    assert found == gateway.files[gateway.env["SSL_CERT_FILE"]]
    with refused("ca_bundle_unreadable", HostError, match="CURL_CA_BUNDLE"):
        host_certificates({"CURL_CA_BUNDLE": str(tmp_path / "missing")})


def test_an_audit_file_that_cannot_be_opened_stops_the_start(tmp_path):
    with refused("audit_unwritable", FileError, match="audit"):
        Gateway(Policy(), audit=tmp_path / "missing/audit", environ={})
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    with refused("audit_unwritable", FileError, match="symbolic link"):
        Gateway(Policy(), audit=tmp_path / "link", environ={})
    (tmp_path / "elsewhere").mkdir()
    with refused("audit_unwritable", FileError, match="symbolic link"):
        Gateway(Policy(), audit=tmp_path / "link/audit", environ={})
    assert list((tmp_path / "elsewhere").iterdir()) == []


def test_a_secret_for_a_host_that_is_not_allowed_is_refused():
    vault = parse_secrets(["KEY@a.example"], {"KEY": SECRET})
    require_allowed(Network.parse(allow=["a.example"]).policy, vault)
    for network in (Network.parse(allow=["a.example:80"]), Network.parse("host")):
        with refused("secret_host_not_allowed", InvalidError, match=r"--allow a\.example:443"):
            require_allowed(network.policy, vault)
