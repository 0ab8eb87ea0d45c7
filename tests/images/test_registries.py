"""What real registries, and the tools that log in to them, do in their own ways."""

import json
import ssl

import httpx2
import pytest

from pinfold.host.keeper_client import owner
from pinfold.images.credentials import find_login
from pinfold.images.endpoints import Route, endpoints
from pinfold.images.push import delete_manifest, push_image
from pinfold.images.transport import RegistryTransport, _along
from tests.images.rig import Made, digest, fails, file
from tests.rigs.registry import Request, ScriptedRegistry, basic

APP = Made([file("a", b"a")])


def test_a_push_sends_no_cookie_back(store, server):
    def intercept(request):
        status = {"POST": 202, "PUT": 201}.get(request.command, 404)
        headers = {"Location": "/upload", "Set-Cookie": "sid=1; Path=/"}
        return request.answer(403 if request.headers["Cookie"] else status, headers=headers)

    server.intercept = intercept
    assert push_image(store.root, owner, store.put([file("a")]).id, f"{server.host}/app:1")


def test_a_tag_is_deleted_first_where_it_must_be(server, monkeypatch):
    monkeypatch.setattr(Request, "do_DELETE", Request.do_GET, raising=False)
    left = {"tag", manifest := digest(b"")}

    def intercept(request):
        if request.version == manifest and "tag" in left:
            return request.answer(400)
        left.discard(request.version)
        return request.answer(202)

    server.intercept = intercept
    with fails("registry_refused"):
        delete_manifest(f"{server.host}/app@{manifest}")
    delete_manifest(f"{server.host}/app:tag@{manifest}")
    assert not left


def test_a_403_from_a_blobs_other_host_names_that_host(store, server):
    with ScriptedRegistry() as cdn:
        cdn.intercept = lambda request: request.answer(403, b"blocked")
        moved = {"Location": f"http://{cdn.host}/x"}
        server.intercept = lambda request: (
            "/blobs/" in request.path and request.answer(307, b"", moved)
        )
        with fails("registry_error", f"{cdn.host}, to which {server.host} sent us", "firewall"):
            store.pull(server.add(APP))


def test_a_proxy_that_is_not_for_the_registry_need_not_be_usable():
    url, tls = httpx2.URL("https://registry.test"), ssl.create_default_context()
    environ = {"all_proxy": "unknown://proxy.test:1"}
    with pytest.raises(ValueError, match="scheme"):
        _along(Route(environ), url, tls)
    _along(Route(environ | {"NO_PROXY": "registry.test"}), url, tls).close()


def test_an_authority_is_not_held_to_strict_rules(monkeypatch):
    def as_from_python_3_13():
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_from_python_3_13)
    context = RegistryTransport(endpoints("registry.test")[-1])._tls(True)
    assert context.verify_mode == ssl.CERT_REQUIRED
    assert not context.verify_flags & ssl.VERIFY_X509_STRICT


@pytest.mark.parametrize("source", ["DOCKER_AUTH_CONFIG", "REGISTRY_AUTH_FILE", "XDG_RUNTIME_DIR"])
def test_the_login_with_the_longest_scope_is_taken_from_each_source(source, tmp_path, monkeypatch):
    scopes = ("r.test/team/app", "r.test", "r.test/team")
    text = json.dumps({"auths": {scope: {"auth": basic(scope, "p")} for scope in scopes}})
    (tmp_path / "containers").mkdir()
    (path := tmp_path / "containers/auth.json").write_text(text, encoding="utf-8-sig")
    monkeypatch.setenv(
        source, str({"DOCKER_AUTH_CONFIG": text, "XDG_RUNTIME_DIR": tmp_path}.get(source, path))
    )
    for repository, scope in (("team/app", 0), ("team/apple", 2), ("other", 1)):
        assert find_login("r.test", repository).basic == f"Basic {basic(scopes[scope], 'p')}"
    assert not find_login("other.test", "team")


def test_a_config_of_an_old_media_type_is_taken(store, server):
    made = Made([file("a", b"a")])
    made.document["config"]["mediaType"] = "application/octet-stream"
    assert store.pull(server.add(made.seal())).id == made.id
