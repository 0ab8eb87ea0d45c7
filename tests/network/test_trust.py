"""Real sandboxes and real clients: what they trust, and the variables that they are given."""

import base64
import datetime
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pinfold import PinfoldWarning, Sandbox
from pinfold.network.environment import git_variables, proxy_variables
from pinfold.spec.secrets import parse_secrets
from pinfold.trees import truststores
from tests.network.box import NO_PROXY
from tests.rigs.network import GRPC_CLIENT, MOCKS, MOCKS6, TOKEN, inside
from tests.sandbox.rig import output
from tests.support import need_program

BOUND = {"allow": ["allowed.test"], "secrets": ["TOKEN@allowed.test"]}
BARE = "env -i PATH=$PATH "
HELLO = "hello from allowed.test"
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
APT = """mkdir -p /tmp/lists/partial
echo 'deb [trusted=yes] https://allowed.test/apt/ ./' >/tmp/list
env -i /usr/bin/apt-get update -o Dir::Etc::SourceList=/tmp/list -o Dir::Etc::SourceParts=- \\
  -o Dir::State::Lists=/tmp/lists -o Dir::Cache=/tmp -o APT::Sandbox::User=root -o Dir::Etc::Parts=-
cat /tmp/lists/*Packages"""
_KEY = ec.generate_private_key(ec.SECP256R1())
_NAME, _NOW = x509.Name.from_rfc4514_string("CN=other"), datetime.datetime.now(datetime.UTC)
_DRAFT = x509.CertificateBuilder(_NAME, _NAME, _KEY.public_key(), 1, _NOW, _NOW)
OTHER_CA = _DRAFT.sign(_KEY, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)


def own_ca(box):
    text = output(box, "cat /run/pinfold/ca-bundle.pem")
    return text[: text.index("-----END CERTIFICATE-----\n") + 26]


@inside
def test_clients_on_the_hosts_root_verify_with_no_variables(rig, tmp_path):
    with Sandbox(**BOUND) as box:
        for client in (
            "curl -sS",
            "curl -sS --cacert /etc/ssl/certs/ISRG_Root_X1.pem --capath /etc/ssl/certs",
            "wget -qO-",
        ):
            assert output(box, f"{BARE}{client} https://allowed.test/") == HELLO
        assert "Package: rigpackage" in output(box, APT)
        assert output(box, f"cat {BUNDLE}") == Path(BUNDLE).read_text() + own_ca(box)
    with Sandbox(tmp_path, filesystem="host", runtime="namespaces", **BOUND) as box:
        assert output(box, f"{BARE}curl -sS https://allowed.test/") == HELLO
    with Sandbox(allow=["allowed.test"]) as box:  # Only the variables name the rig's own CA.
        assert box.run(f"{BARE}curl -sS https://allowed.test/").exit_code == 60


@inside
def test_an_image_trusts_the_ca_for_any_user_and_its_snapshots_do_not(rig, debian):
    stores = "/etc/ssl /usr/local/share/ca-certificates /copied"
    with Sandbox(image=debian) as plain:
        before = output(plain, f"cat {BUNDLE}")
    with Sandbox(image=debian, **BOUND) as box:
        ca = own_ca(box)
        assert output(box, f"cat {BUNDLE}") == before + ca
        assert output(box, "su - -c 'curl -sS https://allowed.test/'") == HELLO
        assert output(box, f"{BARE}curl -sS https://allowed.test/", user="nobody") == HELLO
        assert "Package: rigpackage" in output(box, APT)
        untouched = box.snapshot()
        output(box, f"cd /usr/local/share/ca*; echo '{OTHER_CA}' >other.crt; touch *")
        output(box, f"update-ca-certificates; mkdir /copied; cp {BUNDLE} /copied")
        assert output(box, f"{BARE}curl -sS https://allowed.test/") == HELLO
        rebuilt = box.snapshot()
    for snapshot, has_other in ((untouched, False), (rebuilt, True)):
        with Sandbox(snapshot=snapshot) as box:
            found = box.run(
                f"grep -rlF {ca.splitlines()[2]} {stores}; find {stores} -xtype l -o -name '*pinf*'"
            )
            assert found.stdout == ""
            bundle = output(box, f"cat {BUNDLE}")
            assert before in bundle and (OTHER_CA in bundle) == has_other
    with Sandbox(snapshot=rebuilt, allow=["allowed.test"]) as box:
        assert OTHER_CA in output(box, "cat $SSL_CERT_FILE"), "the image's own CAs still count"
    for snapshot in (untouched, rebuilt):
        snapshot.delete()


@inside
def test_an_image_with_no_store_gets_one_which_is_no_change(rig, busybox):
    with Sandbox(image=busybox, **BOUND) as box:
        assert output(box, f"cat {BUNDLE} /etc/ssl/certs/*.0") == own_ca(box) * 2
        with (snapshot := box.snapshot()) and Sandbox(snapshot=snapshot) as later:
            assert later.run("ls -d /etc/ssl /usr/local").stdout == ""
        snapshot.delete()


@inside
def test_a_jdk_in_a_read_only_directory_is_covered_and_not_changed(rig, tmp_path):
    (folder := tmp_path / "jdk/lib/security").mkdir(parents=True)
    (store := folder / "cacerts").write_bytes(empty := b"\xfe\xed\xfe\xed\0\0\0\2" + bytes(24))
    home = str(tmp_path / "jdk")
    with Sandbox(ro=[home], env={"JAVA_HOME": home}, **BOUND) as box:
        assert box.run(f"grep -q {truststores.ALIAS} {store}").ok
    assert store.read_bytes() == empty


@inside
def test_a_ca_variable_is_kept_or_merged(rig, tmp_path, busybox):
    (work := tmp_path / "work").mkdir()
    shutil.copy(rig.ca, work / "mine.pem")
    (tmp_path / "outside.pem").write_text(OTHER_CA)
    (work / "link.pem").symlink_to(tmp_path / "outside.pem")
    os.environ["SSL_CERT_FILE"] = str(tmp_path / "outside.pem")  # The host does not trust the rig.
    with Sandbox(work, allow=["allowed.test"], env={"SSL_CERT_FILE": "mine.pem"}) as box:
        assert output(box, "echo $SSL_CERT_FILE") == "mine.pem\n"
        assert output(box, "curl -sS https://allowed.test/") == HELLO, "it prefers CURL_CA_BUNDLE"
    os.environ["SSL_CERT_FILE"] = str(rig.ca)
    for image in (None, busybox):
        env = {"SSL_CERT_FILE": "mine.pem", "PIP_CERT": "link.pem"}
        with pytest.warns(PinfoldWarning, match="PIP_CERT"):
            box = Sandbox(work, image=image, env=env, **BOUND)
        with box:
            assert output(box, "cat $SSL_CERT_FILE") == own_ca(box) + rig.ca.read_text()
            assert output(box, "echo $PIP_CERT") == "link.pem\n"
            assert OTHER_CA not in output(box, "cat /run/pinfold/*.pem")


OURS = "http://127.0.0.1:61080"


@pytest.mark.parametrize(
    ("given", "http", "https", "exempt"),
    [
        ({}, OURS, OURS, "localhost,127.0.0.1,::1"),
        ({"NO_PROXY": "db, ::1", "no_proxy": ".a"}, OURS, OURS, ".a,db,::1,localhost,127.0.0.1"),
        ({"NO_PROXY": "*", "HTTPS_PROXY": "http://mine"}, OURS, None, "*"),
        ({"no_proxy": "*", "http_proxy": ""}, None, OURS, "*"),
        ({"no_proxy": "*", "ALL_PROXY": "socks5://mine"}, None, None, "*"),
        ({"no_proxy": "*", "https_proxy": "http://hosts"}, OURS, OURS, "*"),
    ],
)
def test_proxy_variables_are_kept_or_merged(given, http, https, exempt):
    env = proxy_variables(given, {"HTTPS_PROXY": "http://hosts"})
    for name, value in (("http_proxy", http), ("https_proxy", https), ("no_proxy", exempt)):
        assert env.get(name) == env.get(name.upper()) == value


@inside
def test_the_users_no_proxy_reaches_the_sandbox(rig):
    with Sandbox(allow=["allowed.test"], env={"NO_PROXY": "allowed.test"}) as box:
        assert output(box, "echo $NO_PROXY") == "allowed.test,localhost,127.0.0.1,::1\n"
        assert output(box, "curl -sS https://allowed.test/") == HELLO
    assert {event.via for event in box.network_log()} == {"dns", "direct"}


@inside
def test_git_pushes_with_a_secret_and_no_helper_of_the_users(rig, debian):
    commit = "git -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m More"
    for image, prefix in ((None, ""), (debian, NO_PROXY)):
        with Sandbox(image=image, **BOUND) as box:
            branch = f"HEAD:refs/heads/{os.urandom(4).hex()}"
            output(box, f"{prefix}git clone -q https://allowed.test/repo.git . && {commit}")
            output(box, f"{prefix}git push -q origin {branch} && {commit}")
            assert box.git("push", "origin", branch).ok
            output(box, "git ls-remote https://me@allowed.test/repo.git")
    logins = {dict(each["headers"]).get("Authorization") for each in rig.seen("http")} - {None}
    assert {base64.b64decode(login[6:]).decode() for login in logins} - {"me:"} == {
        f"x-access-token:{TOKEN}",
        f"me:{TOKEN}",
    }
    with Sandbox(allow=["allowed.test"]) as box:
        assert "Username" in box.run("git clone https://allowed.test/repo.git").stderr


def test_git_is_given_the_placeholder_for_a_url_and_for_no_other(tmp_path):
    entries = ["A@a.test", "B@https://a.test/it's=b", "B@b.test:8080"]
    vault = parse_secrets(entries, {"A": "1", "B": "2"})
    env = git_variables({"GIT_CONFIG_PARAMETERS": "'user.name=me'"}, vault)
    env |= {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "GIT_TERMINAL_PROMPT": "0"}

    def git(*arguments, stdin=""):
        options = {"env": env, "cwd": tmp_path, "capture_output": True, "text": True}
        return subprocess.run([need_program("git"), *arguments], input=stdin, **options).stdout

    names = {placeholder: name for name, placeholder in vault.variables}
    for url, expected in (
        ("https://a.test/r.git", "A"),
        ("https://a.test/it's=b/r.git", "B"),
        ("http://b.test:8080/r.git", "B"),
        ("http://a.test/r.git", None),
        ("https://b.test/r.git", None),
    ):
        said = git("credential", "fill", stdin=f"url={url}\n")
        assert names.get(said.partition("password=")[2].strip()) == expected, url
    assert git("config", "user.name") == "me\n"


@inside
def test_a_real_sandbox_is_refused_by_a_closed_port_serves_itself_and_speaks_grpc(rig):
    need_program("node")
    rig.start_http2()
    settings = {"allow": ["allowed.test"], "secrets": ["TOKEN@allowed.test:50051"]}
    with Sandbox(env={"PYTHON": sys.executable}, **settings) as box:
        assert "refused" in box.run(["bash", "-c", "</dev/tcp/allowed.test/9"]).stderr
        assert box.run(["bash", "-c", "</dev/tcp/allowed.test/7"]).ok
        box.start("$PYTHON -m http.server 8000")
        output(box, "until curl -so /dev/null 0.0.0.0:8000; do sleep 0.1; done", timeout=100)
        for host in ("0.0.0.0", "$(hostname)", "127.0.0.2"):
            assert output(box, f"curl -so /dev/null -w %{{http_code}} {host}:8000") == "200"
        said = output(box, [sys.executable, "-c", GRPC_CLIENT, "allowed.test:50051"])
        assert json.loads(said)[::4] == ["Bearer " + "*" * len(TOKEN), True]
        assert all(event.allowed for event in box.network_log())
    assert set(rig.seen("grpc")) == {f"Bearer {TOKEN}"}


def pinfold(*arguments):
    argv = [sys.executable, "-m", "pinfold", *map(str, arguments)]
    return subprocess.run(argv, text=True, stdin=subprocess.DEVNULL, capture_output=True)


@inside
def test_a_built_image_has_nothing_of_the_ca(rig, busybox, tmp_path):
    (tmp_path / "Dockerfile").write_text(
        f"FROM {busybox}\nRUN grep -q BEGIN {BUNDLE} && echo '# mine' >>{BUNDLE}\n"
    )
    flags = ["--allow", "allowed.test", "--secret", "TOKEN@allowed.test"]
    built = pinfold("image", "build", "-t", "with-a-secret", *flags, tmp_path)
    assert built.returncode == 0, built.stderr
    with Sandbox(image="with-a-secret") as box:
        assert output(box, f"ls /etc/ssl/certs; cat {BUNDLE}") == "ca-certificates.crt\n# mine\n"
        assert "pinfold-" not in output(box, "env; find / -xdev")


@inside
def test_a_failure_for_want_of_a_network_names_the_flag(rig, busybox, tmp_path):
    for options, script, status, hinted in (
        ([], "curl -s https://allowed.test", 6, True),
        ([], f"curl -s http://{MOCKS}", 7, True),
        (["--image", busybox], f"nc {MOCKS6} 7", 1, True),
        ([], "curl -s http://localhost:1 http://$(hostname):1", 7, False),
        ([], "curl -s https://allowed.test; true", 0, False),
    ):
        done = pinfold("run", "--no-workspace", *options, "--", "sh", "-c", script)
        assert (done.returncode, "--allow HOST" in done.stderr) == (status, hinted), done
    (tmp_path / "Dockerfile").write_text(f"FROM {busybox}\nRUN nc {MOCKS} 7\n")
    assert "--allow HOST" in pinfold("image", "build", "--network", "deny", tmp_path).stderr
