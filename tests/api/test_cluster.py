"""Two replicas and two nodes, over a real PostgreSQL and a real registry.

What has to wait for time to pass is in cluster_trouble.py.
"""

import hashlib
import json
import os
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import pytest
from e2b import Sandbox, Template, Volume
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import pinfold
from pinfold.service.cluster import reports
from pinfold.service.cluster.peers import tls_context
from tests.api.e2b.rig import options
from tests.api.sandboxes.rig import endpoint, raw_client, start_site
from tests.rigs.images import busybox_rootfs
from tests.rigs.postgres import PASSWORD, real_postgres
from tests.rigs.registry import PASSWORD as REGISTRY_PASSWORD
from tests.rigs.registry import USER, real_registry
from tests.rigs.replicas import cluster
from tests.rigs.server import KEY_HEADER
from tests.support import eventually

CONFIG = """
max_sandboxes = 4
wildcard_domain = "boxes.test"
snapshot_repository = "{registry}/team/snapshots"
shared_volumes.common = "{common}"
[tenants.small]
api_keys = ["small"]
max_sandboxes = 3
max_snapshots = 1
"""


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "common").mkdir()
    with real_postgres() as postgres, real_registry(folder) as registry:
        registry.log_in(folder)
        config = CONFIG.format(registry=registry.host, common=folder / "common")
        images = {"a": {"only-on-a": busybox_rootfs()}}
        env = {"DOCKER_CONFIG": str(folder)}
        with cluster(folder, postgres.new_database(), config, images=images, env=env) as running:
            running.registry = registry
            yield running


@pytest.fixture
def one(both):
    """The first replica. Afterwards, the cluster is emptied through the second."""
    yield both.replicas[0]
    for key in (both.replicas[1].key, "small"):
        with both.replicas[1].client(key) as http:
            for item in http.get("/v1/sandboxes").json()["items"]:
                assert http.delete(f"/v1/sandboxes/{item['id']}").status_code == 204
            eventually(lambda: not http.get("/v1/sandboxes?state=Stopping").json()["items"])


@pytest.fixture
def other(both):
    return both.replicas[1]


def at_once(both, count, **body):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda n: both.replicas[n % 2].post(**body), range(count)))


def volume(name, place="data"):
    return [{"name": place, "pvc": {"claimName": name}, "mountPath": f"/{place}"}]


def test_a_snapshot_restores_on_a_node_that_never_had_its_image(both, one, other):
    """First in the file: a node that was full a moment ago is passed over, image or not."""
    first = one.create(image="only-on-a")
    one.run(first, "echo kept > /note; chown 7:8 /note; rm /bin/ls; echo work > here")
    snapshot = one.http.post(f"/v1/sandboxes/{first}/snapshots").json()["id"]
    ready(other, f"/v1/snapshots/{snapshot}", "state", "Ready")
    ids = [first]
    while both.node_of(ids[-1]) == "a":  # It stays near its files until that node is full.
        ids.append(other.create(snapshotId=snapshot))
    far = ids[-1]
    look = "cat /note here; stat -c %u:%g /note; [ -e /bin/ls ] || echo gone"
    assert other.run(far, look) == "kept\nwork\n7:8\ngone"
    other.run(far, "rm /note")
    back = other.http.post(f"/v1/sandboxes/{far}/pinfold/rollback", json={"snapshotId": snapshot})
    assert back.status_code == 200 and other.run(far, "cat /note") == "kept"

    with httpx2.Client(trust_env=False, auth=(USER, REGISTRY_PASSWORD)) as registry:

        def tags():
            url = f"http://{both.registry.host}/v2/team/snapshots/tags/list"
            return set(registry.get(url).json()["tags"])

        before = tags()
        stolen = one.post(image=f"{both.registry.host}/team/snapshots:{min(before)}")
        assert stolen.json()["code"] == "IMAGE_NAME_INVALID"
        assert one.http.delete(f"/v1/snapshots/{snapshot}").status_code == 204
        assert "root" in {tag.partition("-")[0] for tag in before - tags()}
    assert other.post(snapshotId=snapshot).status_code == 404
    assert other.run(far, "cat /note") == "kept"


def test_any_replica_serves_a_sandbox_in_every_dialect(one, other):
    from e2b import Sandbox
    from opensandbox import SandboxSync

    made = SandboxSync.create("host", connection_config=one.sdk())
    made.close()
    data = os.urandom(5 << 20)  # More than a replica would keep.
    box = SandboxSync.connect(made.id, connection_config=other.sdk())
    box.files.write_file("/tmp/big", data)
    assert box.files.read_bytes("/tmp/big") == data
    box.close()
    with pinfold.connect(other.url, other.key) as native:
        seen = native.get(made.id).run("sha256sum /tmp/big").stdout
    assert seen.split()[0] == hashlib.sha256(data).hexdigest()
    theirs = Sandbox.create(**options(one))
    theirs.files.write("/tmp/note", "from E2B")
    again = Sandbox.connect(theirs.sandbox_id, **options(other))
    assert again.commands.run("cat /tmp/note").stdout == "from E2B"
    assert again.kill() and not theirs.is_running()
    assert other.http.get("/v1/pinfold/images").json()["items"][0]["name"] == "only-on-a:latest"


def test_terminals_streams_and_ports_pass_through_a_replica(one, other):
    id = one.create()
    with raw_client(other, id) as execd:
        url = f"{execd.base_url}pty/{execd.post('/pty', json={}).json()['session_id']}/ws"
        token = {name: execd.headers[name] for name in ["X-EXECD-ACCESS-TOKEN"]}
    with connect(url.replace("http", "ws", 1), additional_headers=token, proxy=None) as terminal:
        terminal.send(b"\0exit 5\n")
        assert [json.loads(m) for m in terminal if isinstance(m, str)][-1]["exit_code"] == 5
    with pytest.raises(InvalidStatus) as refused:
        connect(url.replace("http", "ws", 1), proxy=None)
    assert json.loads(refused.value.response.body)["code"] == "UNAUTHORIZED"
    start_site(one, id)
    with raw_client(other, id, 8000) as site:
        with site.stream("GET", "/drip") as endless:
            assert next(endless.iter_lines()) == "first"
        posted = site.put("/", content=iter([b"in ", b"chunks"])).json()
        assert posted["sha256"] == hashlib.sha256(b"in chunks").hexdigest()
        assert posted["headers"]["x-forwarded-proto"] == "http"
        # A program's answer is never taken for the node's own.
        query, claim = {"status": 421, "pinfold-declined": "x"}, {"pinfold-placed": "1"}
        assert site.get("/", params=query, headers=claim).status_code == 421
    # By host name, even with a path that names another sandbox.
    path, host = f"/v1/sandboxes/{one.create()}", endpoint(one, id, 8000)["endpoint"]
    assert other.http.get(path, headers={"Host": host}).json()["path"] == path


def test_two_replicas_fill_both_nodes_and_overbook_neither(both, one):
    answers = at_once(both, 11)
    assert sorted(answer.status_code for answer in answers) == [202] * 8 + [429] * 3
    places = [both.node_of(a.json()["id"]) for a in answers if a.is_success]
    assert sorted(places) == list("aaaabbbb")
    assert {a.json()["code"] for a in answers if not a.is_success} == {"SERVER_FULL"}


def test_a_quota_and_an_idempotency_key_hold_across_nodes(both, one):
    answers = at_once(both, 6, key="small")
    assert sorted(a.json().get("code", "") for a in answers) == [""] * 3 + ["QUOTA_EXCEEDED"] * 3
    theirs = [answer.json()["id"] for answer in answers if answer.is_success]
    assert one.http.get(f"/v1/sandboxes/{theirs[0]}").status_code == 404
    retries = at_once(both, 4, headers={"Idempotency-Key": "once"})
    assert len({answer.json()["id"] for answer in retries}) == 1
    assert one.http.get("/v1/sandboxes").json()["pagination"]["totalItems"] == 1

    def snapshot(id):
        return one.http.post(f"/v1/sandboxes/{id}/snapshots", headers={KEY_HEADER: "small"})

    with ThreadPoolExecutor(3) as threads:
        assert sorted(a.status_code for a in threads.map(snapshot, theirs)) == [202, 429, 429]


def ready(server, path, field, state):
    eventually(
        lambda: server.http.get(path).json()["status"][field] not in ("Creating", "Building")
    )
    assert server.http.get(path).json()["status"][field] == state, server.http.get(path).text


def test_a_template_of_the_hosts_root_starts_on_both_nodes(both, one, other):
    body = {
        "image": "host",
        "publish": "s3://unused/",
        "entrypoint": ["sh", "-c", "[ -e made ] || date +%N > made; exec sleep 600"],
        "readiness": {"probe": "cmd://test -s made"},
    }
    answer = one.http.post("/v1/templates", json=body)
    assert answer.status_code == 201, answer.text
    template = answer.json()["templateId"]
    ready(other, f"/v1/templates/{template}", "phase", "Succeeded")
    found = {}
    while len(found) < 2:
        id = other.create(templateId=template, timeout=600)
        found[both.node_of(id)] = other.run(id, "cat made")
    assert found["a"] == found["b"] and found["a"].isdigit()
    assert other.http.delete(f"/v1/templates/{template}").status_code == 204


def test_a_named_volume_ties_its_sandboxes_to_a_node_and_a_shared_one_does_not(both, one, other):
    answers = at_once(both, 5, volumes=volume("own"))
    assert sorted(answer.status_code for answer in answers) == [202] * 4 + [429]
    tied = [answer.json()["id"] for answer in answers if answer.is_success]
    assert len(set(map(both.node_of, tied))) == 1
    one.run(tied[0], "echo mine > /data/note")
    assert other.run(tied[-1], "cat /data/note") == "mine"
    far = other.create(volumes=volume("common") + volume("second", "w"))
    other.run(far, "echo ours > /data/note")
    one.http.delete(f"/v1/sandboxes/{tied[0]}")
    near = one.create(volumes=volume("common") + volume("own", "w"))
    assert both.node_of(near) != both.node_of(far)
    assert one.run(near, "cat /data/note /w/note") == "ours\nmine"
    torn = one.post(volumes=volume("own") + volume("second", "w"))
    assert torn.status_code == 400 and "runs on one node" in torn.text


def joining(*networks):
    return {"extensions": {"pinfold.join": json.dumps({each.id: "db" for each in networks})}}


def test_a_networks_members_share_a_node_for_as_long_as_it_has_any(both, one, other):
    def nodes(answers):
        return [both.node_of(answer.raise_for_status().json()["id"]) for answer in answers]

    with (
        pinfold.connect(other.url, other.key) as server,
        server.network() as front,
        server.network(beside=front) as back,
        server.network() as apart,
    ):
        (first,) = set(nodes(at_once(both, 3, **joining(front))))
        assert nodes([one.post(**joining(back))]) == [first]
        assert one.post(**joining(front)).json()["code"] == "SERVER_FULL"
        stranger = one.create(**joining(apart))
        assert both.node_of(stranger) != first
        assert one.post(**joining(front, apart)).json()["code"] == "NETWORK_ELSEWHERE"
        join = f"/v1/sandboxes/{stranger}/pinfold/networks/{front.id}"
        assert one.http.put(join).json()["code"] == "NETWORK_ELSEWHERE"
        members = front.members()
        found = one.run(members[0].sandbox, "getent ahostsv4 db | cut -d' ' -f1").split()
        assert set(found) == {each.address for each in members} and len(members) == 3
        back.close()
        for member in members:
            server.kill(member.sandbox)
        eventually(lambda: one.http.put(join).is_success)
        assert [member.sandbox for member in front.members()] == [stranger]


def test_a_node_that_has_no_room_for_a_networks_first_member_does_not_keep_it(both, one):
    little = {"resourceRequests": {"cpu": "10m"}}
    full = both.node_of(one.create(resourceRequests={"cpu": str(len(os.sched_getaffinity(0)))}))
    with (
        pinfold.connect(one.url, one.key) as server,
        server.network() as old,
        server.network() as new,
    ):
        # The other node gets more sandboxes, so that replicas try the full one first.
        path = f"/v1/sandboxes/{one.create(**little)}/pinfold/networks/{old.id}"
        assert one.http.put(path).is_success
        one.create(**joining(old))
        time.sleep(2.5 * reports.TICK)  # For nodes to report that, and for replicas to read it.
        for answer in at_once(both, 2, **little, **joining(new)):
            assert both.node_of(answer.raise_for_status().json()["id"]) != full


def test_a_pool_is_kept_warm_and_bounded_across_nodes(both, one, other):
    spec = {"bufferMin": 2, "bufferMax": 2, "poolMin": 0, "poolMax": 3}
    pool = {"name": "warm", "template": {"image": "host", "env": {"A": "pool"}}}
    with ExitStack() as later:
        assert one.http.post("/v1/pools", json=pool | {"capacitySpec": spec}).status_code == 201
        later.callback(other.http.delete, "/v1/pools/warm")
        assert other.http.post("/v1/pools", json=pool | {"capacitySpec": spec}).status_code == 409
        eventually(lambda: other.http.get("/v1/pools/warm").json()["status"]["available"] == 2)
        answers = at_once(both, 5, extensions={"poolRef": "warm"})
        codes = sorted(answer.json().get("code", "") for answer in answers)
        assert codes == [""] * 3 + ["POOL_EXHAUSTED"] * 2
        assert {one.run(a.json()["id"], "echo $A") for a in answers if a.is_success} == {"pool"}
    assert one.post(extensions={"poolRef": "warm"}).status_code == 404


def test_a_node_answers_only_to_replicas(both, one):
    node = both.nodes[name := both.node_of(id := one.create())]
    assert node.http.get("/ready").json() == {"node": name}
    assert node.http.get(f"/v1/sandboxes/{id}").status_code == 404
    start = {"Authorization": f"Bearer {node.key}", "E2b-Sandbox-Id": id}
    assert 'pinfold_sandboxes{state="Running"} 1' in node.http.get("/metrics", headers=start).text
    stranger = tls_context(bytes(32), server=False)
    nameless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for context in (stranger, nameless):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with (
            httpx2.Client(verify=context, trust_env=False, timeout=60) as client,
            pytest.raises((httpx2.NetworkError, httpx2.RemoteProtocolError)),
        ):
            client.get(f"https://127.0.0.1:{node.peer_port}/ready")


def test_the_databases_password_reaches_no_log_file_or_sandbox(both, one):
    canary = PASSWORD.rpartition("/")[2]
    assert "PATH=" in (seen := one.run(one.create(), "env; cat /proc/*/environ /proc/*/cmdline"))
    assert canary not in seen
    for server in (*both.nodes.values(), *both.replicas):
        assert "listening" in server.log() and canary not in server.log()
    assert not any(replica.home.exists() for replica in both.replicas)


def test_a_replica_bounds_the_values_that_it_reads_and_its_node_those_that_it_passes_on(one):
    id, many = one.create(), [0] * 70_000
    assert one.post(volumes=many).status_code == 413
    run = f"/v1/sandboxes/{id}/pinfold/run"
    assert one.http.post(run, json={"command": many}).status_code == 413
    text = "a," * 500_000
    assert one.http.post(run, json={"command": "cat", "stdin": text}).json()["stdout"] == text


def test_a_pool_keeps_its_warm_sandboxes_when_it_is_resized(one):
    def resize(count):
        spec = {"bufferMin": count, "bufferMax": count, "poolMax": 9}
        assert one.http.put("/v1/pools/kept", json={"capacitySpec": spec}).status_code == 200
        eventually(lambda: one.http.get("/v1/pools/kept").json()["status"]["available"] == count)

    spec = {"bufferMin": 2, "bufferMax": 2, "poolMax": 9}
    pool = {"name": "kept", "template": {"image": "host"}, "capacitySpec": spec}
    assert one.http.post("/v1/pools", json=pool).status_code == 201
    filled = time.time()
    resize(3)
    resize(2)
    id = one.create(extensions={"poolRef": "kept"})
    assert float(one.run(id, "stat -c %.9Y /dev/shm")) < filled  # It is made with the sandbox.
    assert one.http.delete("/v1/pools/kept").status_code == 204
    one.http.delete(f"/v1/sandboxes/{id}")


def test_what_a_tenant_builds_runs_on_any_node(both, one, other, tmp_path):
    with pinfold.connect(one.url, one.key) as server:
        server.images.load(busybox_rootfs(), "loaded")
    (tmp_path / "note").write_text("copied")
    template = Template(file_context_path=tmp_path).from_image("loaded").copy("note", "/note")
    Template.build(template, "built", **options(other))
    made = [Sandbox.create("built", **options(one)) for _ in range(6)]  # One node has room for 4.
    assert [each.files.read("/note") for each in made] == ["copied"] * 6
    for each in made:
        each.kill()
    volume = Volume.create("kept", **options(one))
    volume.write_file("/f", "text", api_url=other.url)
    assert volume.read_file("/f", api_url=one.url) == "text"
    assert Volume.destroy("kept", **options(other)) and Template.delete("built", **options(one))
