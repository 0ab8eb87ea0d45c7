"""What a bound server receives, and what the sandbox can see of it."""

import base64
import gzip
import json
from urllib.parse import parse_qs

import pytest

from pinfold.spec.errors import StateError
from pinfold.spec.secrets import Auth, Binding, Credential, Substitution, Vault
from tests.network.box import PROXY, denials, get, refusal, respond, sandbox
from tests.rigs.network import MOCKS, TOKEN, inside

BOUND = ["TOKEN@allowed.test"]
HOSTS = ("allowed.test",)


def bearer(box):
    return f"Authorization: Bearer {box.gateway.env['TOKEN']}\r\n"


def got_token(rig):
    return [TOKEN in json.dumps(request) for request in rig.seen("http")]


def vault(*bindings, value=TOKEN):
    return Vault((Credential("key", value),), bindings)


def issuer(sock):
    return sock.getpeercert()["issuer"][0][0][1]


@inside
def test_placeholders_are_filled_in_headers_and_nothing_else_changes(rig):
    with sandbox("allowed.test", secrets=[*BOUND, "SECOND@allowed.test"]) as box:
        held, second = box.gateway.env["TOKEN"], box.gateway.env["SECOND"]

        def headers(one, two):
            login = base64.b64encode(f"{one}:x-oauth-basic".encode()).decode()
            return [
                ["x-API-key", one],
                ["Authorization", f"Basic {login}"],
                ["Host", "allowed.test"],
                ["Cookie", f"a={one}; b={two}"],
                ["Accept-Encoding", "br, gzip"],
                ["Content-Length", str(len(held))],
            ]

        lines = "".join(f"{name}: {value}\r\n" for name, value in headers(held, second))
        respond(box.tls("allowed.test"), f"POST /?k={held} HTTP/1.1\r\n{lines}\r\n{held}".encode())
        assert box.gateway.log()[-1].secrets == ("SECOND", "TOKEN")
    [seen] = rig.seen("http")
    assert seen["headers"] == headers(TOKEN, "second-value")
    assert (seen["path"], seen["body"]) == (f"/?k={held}", held)


@inside
def test_only_the_bound_host_port_and_scheme_get_the_secret_or_are_intercepted(rig):
    with sandbox("allowed.test", "other.test", secrets=BOUND) as box:
        socks = [box.tls("allowed.test"), box.tls("allowed.test", 8443), box.tls("other.test")]
        assert [issuer(sock) == "rig CA" for sock in socks] == [False, True, True]
        for sock in (*socks, box.dial("allowed.test", 80)):
            get(sock, extra=bearer(box))
        trace = f"TRACE / HTTP/1.1\r\nHost: allowed.test\r\n{bearer(box)}\r\n"
        respond(socks[0], trace.encode())
        assert refusal(get(socks[0], host="other.test", extra=bearer(box)))[0] == 403
    assert got_token(rig) == [True, False, False, False, False]


@inside
def test_plain_http_gets_the_secret_when_the_binding_names_the_port_or_scheme(rig):
    secrets = ["TOKEN@allowed.test:8080", "TOKEN@http://other.test", f"TOKEN@{MOCKS}:80"]
    with sandbox("allowed.test", "other.test", MOCKS, secrets=secrets) as box:
        sock = box.dial(*PROXY)
        for host in ("allowed.test:8080", "allowed.test", "other.test", "other.test:8080"):
            get(sock, f"http://{host}/", host, bearer(box))
        for host in (MOCKS, "elsewhere.test"):
            get(box.dial(MOCKS, 80), host=host, extra=bearer(box))
    assert got_token(rig) == [True, False, True, False, True, False]


@inside
def test_a_path_that_could_leave_the_bound_folder_gets_nothing(rig):
    within = ["/api", "/api/x?next=/../y", "/api/@scope%2fname", "/api/a..b"]
    outside = ["/apix", "/api/../x", "/api/%2e%2E/x", "/api/%252e%252e%252fx", "/api/..;/x"]
    outside += ["/api/..\\x", "/api/x%00", "/api/%c0%ae%c0%ae/x", "/x?/api/", "/API/x"]
    with sandbox("allowed.test", secrets=["TOKEN@https://allowed.test/api"]) as box:
        sock = box.tls("allowed.test")
        for path in within + outside:
            get(sock, path, extra=bearer(box))
    assert got_token(rig) == [True] * len(within) + [False] * len(outside)


@inside
def test_a_server_that_fails_verification_gets_no_request(rig):
    with sandbox("uncertified.test", secrets=["TOKEN@uncertified.test"]) as box:
        response = get(box.tls("uncertified.test"), host="uncertified.test", extra=bearer(box))
        assert refusal(response) == (502, "network_certificate_invalid")
    with sandbox("allowed.test", secrets=BOUND, environ={"SSL_CERT_FILE": "/dev/null"}) as box:
        assert get(box.tls("allowed.test"), extra=bearer(box)).status == 502
    assert rig.seen("http") == []


@inside
def test_a_secret_that_the_server_sends_back_is_masked(rig, tmp_path):
    with sandbox("allowed.test", secrets=BOUND, audit=tmp_path / "audit") as box:
        sock = box.tls("allowed.test")
        for path in ("/reflect", "/reflect/bytewise", "/reflect/gzip"):
            response = get(sock, path, extra=bearer(box))
            body = gzip.decompress(response.body) if "gzip" in path else response.body
            assert dict(json.loads(body)["headers"])["Authorization"] == "Bearer " + "*" * 26
            assert TOKEN not in str(response.headers)
        for user in ("a", "ab", "abc"):
            said = box.output(f"curl -sS -u {user}:$TOKEN https://allowed.test/reflect")
            assert "*" * 30 in dict(json.loads(said)["headers"])["Authorization"]
        assert got_token(rig)[:3] == [True] * 3
        assert TOKEN not in repr(box.gateway.log()) + (tmp_path / "audit").read_text()


@inside
def test_each_kind_of_binding_sets_its_headers_over_the_clients_own(rig):
    kinds = [
        (Auth.bearer("key"), {"Authorization": f"Bearer {TOKEN}"}),
        (Auth.basic("key"), {"Authorization": f"Basic {TOKEN}"}),
        (Auth.api_key("X-Key", "key"), {"authorization": "mine", "X-Key": TOKEN}),
        (
            Auth.custom_headers({"A": "key", "Authorization": "key"}),
            {"A": TOKEN, "Authorization": TOKEN},
        ),
        (Auth(), {"authorization": "mine"}),
    ]
    with sandbox(subdomains=["allowed.test"], intercept=True) as box:
        for auth, expected in kinds:
            box.gateway.replace_vault(vault(Binding("b", ("*.allowed.test",), auth)))
            get(box.tls("a.allowed.test"), host="a.allowed.test", extra="authorization: mine\r\n")
            assert rig.seen("http")[-1]["headers"][1:] == [list(pair) for pair in expected.items()]


@inside
def test_a_request_that_two_bindings_match_is_refused(rig):
    first = Binding("first", HOSTS, Auth.bearer("key"), methods=("get",))
    second = Binding("second", HOSTS, Auth.basic("key"), paths=("/both",))
    with sandbox("allowed.test", secrets=vault(first, second)) as box:
        sock = box.tls("allowed.test")
        respond(sock, b"PUT / HTTP/1.1\r\nHost: allowed.test\r\n\r\n")
        get(sock)
        assert refusal(get(sock, "/both")) == (403, "secret_binding_ambiguous")
    assert got_token(rig) == [False, True]


@inside
def test_a_substitution_is_escaped_for_the_place_that_it_fills(rig):
    value = 'a "b"&c/d'
    fill = Substitution("key", "__KEY__", ("path", "query", "body"))
    secrets = vault(Binding("b", HOSTS, substitutions=(fill,)), value=value)
    with sandbox("allowed.test", secrets=secrets) as box:
        box.output(
            "curl -sSf -H 'X: __KEY__' -d k=__KEY__ 'https://allowed.test/__KEY__?k=__KEY__' && "
            "curl -sSf -H 'Content-Type: application/json' -H 'Transfer-Encoding: chunked' "
            "-H 'Expect: 100-continue' -d '[\"__KEY__\"]' https://allowed.test/"
        )
        big = b"PUT / HTTP/1.1\r\nHost: allowed.test\r\nContent-Length: 34000000\r\n\r\n"
        assert respond(box.tls("allowed.test"), big + bytes(34_000_000)).status == 413
        assert get(box.tls("allowed.test")).status == 200
    form, document, _ = rig.seen("http")
    assert form["path"] == "/a%20%22b%22%26c%2Fd?k=a%20%22b%22%26c%2Fd"
    assert dict(form["headers"])["X"] == "__KEY__"
    assert (parse_qs(form["body"]), json.loads(document["body"])) == ({"k": [value]}, [value])


@inside
def test_placeholders_cannot_swell_a_request_without_limit(rig):
    binding = Binding("b", HOSTS, substitutions=(Substitution("key", "@"),))
    with sandbox("allowed.test", secrets=vault(binding, value="v" * 30_000)) as box:
        assert get(box.tls("allowed.test"), extra="X: @@\r\n").status == 200
        assert get(box.tls("allowed.test"), extra="X: @@@@@\r\n").status == 431


@inside
def test_a_change_to_the_vault_reaches_connections_that_are_already_open(rig):
    bound = vault(Binding("b", HOSTS, Auth.bearer("key")))
    with sandbox("allowed.test", intercept=True) as box:
        opaque = box.tls("allowed.test")
        get(opaque)
        assert box.gateway.replace_vault(bound, expected_revision=0) == 1
        with pytest.raises(OSError):
            get(opaque)
        sock = box.tls("allowed.test")
        get(sock)
        with pytest.raises(StateError) as caught:
            box.gateway.replace_vault(Vault(), expected_revision=0)
        assert caught.value.code == "vault_revision_conflict"
        box.gateway.replace_vault(lambda old: Vault(old.credentials))
        get(sock)
        assert denials(box) == []
    assert got_token(rig) == [False, True, False]


@inside
def test_a_ca_is_one_sandboxs_own_and_cannot_be_added_later(rig):
    with sandbox("allowed.test", secrets=BOUND) as one, sandbox("allowed.test") as other:
        assert b"PRIVATE" not in b"".join(one.files.values())
        with pytest.raises(StateError) as caught:
            other.gateway.replace_vault(one.gateway.vault)
        assert caught.value.code == "vault_not_prepared"
        with sandbox("allowed.test", secrets=BOUND) as third:
            third.files = one.files  # Its TLS client now trusts the first sandbox's bundle.
            with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
                third.tls("allowed.test")
