import re

import pytest

from tests.images.rig import Made, file, tar
from tests.rigs import surface
from tests.rigs.registry import PASSWORD, USER, real_registry
from tests.rigs.server import KEY_HEADER, serving

CONFIG = """
max_sandboxes = 4

[tenants.ann]
api_keys = ["ann-key"]

[tenants.bob]
api_keys = ["bob-key"]

[tenants.small]
api_keys = ["small-key"]
max_sandboxes = 2
max_memory = "1Gi"
max_snapshots = 0
max_volumes = 0

[pools.ready]
size = 1
tenant = "ann"
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("tenants"), config=CONFIG, key="ann-key") as running:
        yield running


@pytest.fixture
def server(shared):
    yield shared
    for key in ("ann-key", "bob-key", "small-key"):
        with shared.client(key) as client:
            for item in client.get("/v1/sandboxes").json()["items"]:
                client.delete(f"/v1/sandboxes/{item['id']}")


UPGRADE = {"Connection": "upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
UPGRADE["Sec-WebSocket-Key"] = "A" * 22 + "=="
# Enough for each route to get as far as looking for the sandbox.
BODIES = {
    "forks": {"count": 1},
    "paused-retention": {"pausedRetentionSeconds": 60},
    "renew-expiration": {"expiresAt": "2999-01-01T00:00:00Z"},
    "rollback": {"snapshotId": "a"},
    "timeout": {"timeout": 60},
}


def statuses(server, id, key):
    """Ask for every route that the server has, about the sandbox `id`."""
    with server.client(None) as client:
        for route in surface.routes():
            e2b, port, path, method = re.fullmatch(r"(E2B )?(?::(\d+))?(\S+) (\w+)", route).groups()
            headers = {"X-API-Key" if e2b else KEY_HEADER: key} if key else {}
            headers |= {"Publisher": "e2b"} if e2b else {}
            headers |= {"E2b-Sandbox-Id": id, "E2b-Sandbox-Port": port} if port else {}
            path = re.sub(r"{}|\*", "1", path.replace("/sandboxes/{}", f"/sandboxes/{id}"))
            if method == "WEBSOCKET":
                answer = client.get(path, headers=headers | UPGRADE)
            elif key and not (port or id in path):
                continue
            else:
                body = BODIES.get(path.rpartition("/")[2], {})
                answer = client.request(method, path, headers=headers, json=body)
            yield route, answer.status_code


def test_no_route_answers_a_stranger(server):
    found = dict(statuses(server, server.create(), None))
    assert len(found) > 100
    assert {route for route, status in found.items() if status != 401} == {
        *(f"{v1}/{name} GET" for v1 in ("", "/v1") for name in ("health", "version")),
        *(f"/console{rest} GET" for rest in ("", "/", "/*")),
        *(f"E2B /* {method}" for method in ("GET", "POST", "PUT", "PATCH", "DELETE")),  # Refusals.
        "/openapi.json GET",
        "/ready GET",
    }


def test_no_route_answers_another_tenant(server):
    found = dict(statuses(server, id := server.create(), "bob-key"))
    assert len(found) > 100
    # E2B's daemon and interpreter say 502 of a sandbox that is not there.
    assert {r: s for r, s in found.items() if s != (502 if r.startswith("E2B :") else 404)} == {}
    assert server.run(id, "echo untouched") == "untouched"


def test_a_tenant_can_neither_see_nor_touch_what_is_anothers(server):
    volume = [{"name": "v", "mountPath": "/v", "pvc": {"claimName": "same-name"}}]
    id = server.create(volumes=volume, headers={"Idempotency-Key": "same"})
    assert server.run(id, "echo ann > /v/owner; cat /v/owner") == "ann"
    snapshot = server.http.post(f"/v1/sandboxes/{id}/snapshots").json()["id"]
    with server.client("bob-key") as bob:
        for listing in ("sandboxes", "snapshots", "pools"):
            assert bob.get(f"/v1/{listing}").json()["items"] == []
        calls = [("GET", ""), ("DELETE", ""), ("POST", "/pause"), ("POST", "/snapshots")]
        calls += [
            ("GET", "/endpoints/44772"),
            ("GET", "/proxy/44772/ping"),
            ("GET", "/diagnostics/logs"),
        ]
        for method, rest in calls:
            assert bob.request(method, f"/v1/sandboxes/{id}{rest}").status_code == 404, rest
        assert bob.delete(f"/v1/snapshots/{snapshot}").status_code == 404
    assert server.post(key="bob-key", snapshotId=snapshot).status_code == 404
    assert server.post(key="bob-key", extensions={"poolRef": "ready"}).status_code == 404
    his = server.create(key="bob-key", volumes=volume, headers={"Idempotency-Key": "same"})
    assert his != id and server.run(his, "ls /v", key="bob-key") == ""
    assert server.run(server.create(extensions={"poolRef": "ready"}), "echo mine") == "mine"


def test_a_privately_pulled_image_needs_each_tenants_own_login(server, tmp_path):
    with real_registry(tmp_path) as registry:
        name = registry.upload(Made(tar(file("note", b"private"))), "team/app:1")
        login = {"uri": name, "auth": {"username": USER, "password": PASSWORD}}
        wrong = {"uri": name, "auth": {"username": USER, "password": "guess"}}
        server.create(image=login)
        server.create(image=name)
        assert [server.post(key="bob-key", image=i).status_code for i in (name, wrong)] == [
            400,
            400,
        ]
        server.create(key="bob-key", image=login)
    assert PASSWORD not in server.log()


def test_quotas_and_a_full_server_answer_429_until_there_is_room(server):
    def ask(memory, **more):
        return server.post(key="small-key", resourceLimits={"memory": memory}, **more)

    assert server.post(key="small-key").status_code == 400
    first = ask("768Mi").json()["id"]
    claim = [{"name": "v", "mountPath": "/v", "pvc": {"claimName": "v"}}]
    refusals = {"max_memory": ask("512Mi"), "max_volumes": ask("64Mi", volumes=claim)}
    with server.client("small-key") as client:
        refusals["max_snapshots"] = client.post(f"/v1/sandboxes/{first}/snapshots")
    assert ask("64Mi").status_code == 202
    refusals["max_sandboxes = 2"] = ask("64Mi")
    last = server.create()
    refusals["server is full"] = server.post()
    for said, answer in refusals.items():
        assert answer.status_code == 429 and said in answer.json()["message"], answer.text
        assert int(answer.headers["Retry-After"]) > 0
    server.http.delete(f"/v1/sandboxes/{last}")
    assert server.post().status_code == 202
