import socket
import ssl
import subprocess

import httpx2
import pytest

import pinfold
from tests.rigs.server import KEY_HEADER, Server, serving
from tests.support import need_program

CHUNKED = b"Host: a\r\nTransfer-Encoding: chunked\r\n\r\n"


def test_it_serves_https_with_keys_from_a_file(tmp_path):
    cert, key, keys = (tmp_path / name for name in ("cert.pem", "key.pem", "keys"))
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run(
        [need_program("openssl"), *make.split(), *names], check=True, capture_output=True
    )
    keys.write_bytes(b"\xef\xbb\xbf# ours\r\nfirst\r\n\r\nsecond\r\n")
    flags = ["--tls-cert", cert, "--tls-key", key, "--api-key-file", keys]
    with serving(tmp_path, *flags, key="first") as server:
        trust = ssl.create_default_context(cafile=cert)
        with httpx2.Client(base_url=server.url, verify=trust, trust_env=False) as client:
            answers = [
                client.get("/v1/sandboxes", headers={KEY_HEADER: k})
                for k in ("first", "second", "x")
            ]
        assert server.url.startswith("https://")
        assert [answer.status_code for answer in answers] == [200, 200, 401]
        for url, hint in (server.url, "SSL_CERT_FILE"), ("http" + server.url[5:], "with https://"):
            with pytest.raises(pinfold.StateError, match=hint):
                pinfold.connect(url, "first").list()


@pytest.mark.parametrize("fault", ["port", "tls"])
def test_a_server_that_cannot_start_says_why(tmp_path, fault):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--tls-cert", __file__, "--tls-key", __file__] if fault == "tls" else []
        port = taken.getsockname()[1]
        done = Server(tmp_path, (), None, None, None).command("serve", "--port", port, *flags)
    said = "not a PEM certificate" if fault == "tls" else "already in use"
    assert done.returncode == 125 and said in done.stderr and "Traceback" not in done.stderr


def test_without_cgroups_a_limit_is_refused_unless_the_operator_waives_it(tmp_path):
    limits = {"cpu": "1", "memory": "2Gi"}
    with serving(tmp_path, env={"PINFOLD_CGROUP": "none"}) as server:
        assert "--no-limits" in server.post(resourceLimits=limits).json()["message"]
        server.kill()
        server.flags.append("--no-limits")
        server.start()
        assert server.run(server.create(resourceLimits=limits), "echo free") == "free"


@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        b"GET / HTTP/1.1\r\nA: ",
        b"POST /v1/sandboxes HTTP/1.1\r\n" + CHUNKED + b"0\r\nA: ",
    ],
    ids=["path", "header", "trailer"],
)
def test_a_head_that_never_ends_is_cut_off(server, start):
    with socket.create_connection(("127.0.0.1", server.port)) as sock:
        sock.sendall(start)
        with pytest.raises(ConnectionError):
            sock.sendall(b"a" * (32 << 20))
    assert server.http.get("/health", headers={"A": "a" * 200_000}).status_code == 200
