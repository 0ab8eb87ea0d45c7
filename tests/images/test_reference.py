import pytest

from pinfold.images.endpoints import RegistryEndpoint, endpoints
from pinfold.images.reference import parse
from pinfold.images.registry import challenges
from tests.images.rig import fails

DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("text", "full", "short"),
    [
        ("debian", "docker.io/library/debian:latest", "debian:latest"),
        ("team/app:1.2", "docker.io/team/app:1.2", "team/app:1.2"),
        ("index.docker.io/debian:12", "docker.io/library/debian:12", "debian:12"),
        ("library/a/b", "docker.io/library/a/b:latest", "library/a/b:latest"),
        ("localhost/app", "localhost/app:latest", None),
        ("localhost:5000", "docker.io/library/localhost:5000", "localhost:5000"),
        ("Reg.Example:5000/a/b__c-d:V1", "reg.example:5000/a/b__c-d:V1", None),
        ("Build/app", "Build/app:latest", None),
        ("[::1]:5000/app", "[::1]:5000/app:latest", None),
        (f"app:1@{DIGEST}", f"docker.io/library/app@{DIGEST}", f"app@{DIGEST}"),
        ("docker.io/a.b/c", "docker.io/a.b/c:latest", None),
        ("docker.io/library/host", "docker.io/library/host:latest", None),
    ],
)
def test_names_expand_as_under_docker_and_shorten_without_loss(text, full, short):
    assert (parse(text).full, str(parse(text))) == (full, short or full)
    assert parse(full).full == parse(short or full).full == full


@pytest.mark.parametrize(
    "text",
    [
        *("", "App", "a//b", "a/", "-a", "a..b", "../a", "a:", "a:-x", "a b", "a\n", "é"),
        *("a@sha256:12", "a@md5:" + "0" * 32, "r.example:99999/a", "a" * 256, "a:" + "t" * 129),
        "ab" * 32,
    ],
)
def test_a_malformed_name_is_refused(text):
    with fails("image_name_invalid"):
        parse(text)


@pytest.mark.parametrize("text", ["https://me:hunter2@r.example/a", "me:hunter2@r.example/a"])
def test_a_password_in_a_name_is_not_repeated(text):
    with fails("image_name_invalid") as caught:
        parse(text)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("text", ["host", "host:1"])
def test_host_is_reserved(text):
    with fails("image_name_reserved"):
        parse(text)


def test_only_loopback_and_listed_registries_may_go_without_tls():
    listed = {"PINFOLD_INSECURE_REGISTRIES": "lab.example:5000"}
    for host in ("localhost:5000", "127.0.0.2", "[::1]:1", "lab.example:5000"):
        assert endpoints(host, listed) == [RegistryEndpoint(host, ("https", "http"), False)]
    for host in ("lab.example", "localhost.example", "127.0.0.1.example"):
        assert endpoints(host, listed) == [RegistryEndpoint(host, ("https",), True)]


def test_mirrors_come_first_and_serve_only_their_own_registry():
    environ = {"PINFOLD_REGISTRY_MIRRORS": "https://m.example/hub/, r.example=http://n.example"}
    mirror, hub = endpoints("docker.io", environ)
    assert mirror == RegistryEndpoint("m.example", ("https",), True, "hub/", True)
    assert hub == RegistryEndpoint("registry-1.docker.io", ("https",), True)
    assert [e.host for e in endpoints("r.example", environ)] == ["n.example", "r.example"]


def test_a_bad_mirror_is_refused_without_being_repeated():
    with fails("registry_config", "item 1") as caught:
        endpoints("docker.io", {"PINFOLD_REGISTRY_MIRRORS": "https://me:hunter2@m.example"})
    assert "hunter2" not in str(caught.value)


def test_challenges_keep_commas_and_quotes_inside_values():
    header = r'Basic realm="a \"b\"", BEARER realm="https://t/x?a=1",scope="r:a:pull,push", x=y'
    assert challenges(header) == {
        "basic": {"realm": 'a "b"'},
        "bearer": {"realm": "https://t/x?a=1", "scope": "r:a:pull,push", "x": "y"},
    }
