"""The lifecycle, through the unmodified SDK wherever it has a call for it."""

import asyncio
import json
import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from opensandbox import Sandbox, SandboxManager, SandboxManagerSync, SandboxSync
from opensandbox.exceptions import SandboxApiException
from opensandbox.models import sandboxes as models
from opensandbox.models import templates

from tests.support import eventually


@contextmanager
def made(server, image="test-busybox", **settings):
    box = SandboxSync.create(image, connection_config=server.sdk(), **settings)
    try:
        yield box
    finally:
        server.http.delete(f"/v1/sandboxes/{box.id}")
        box.close()


def output(box, command):
    return "\n".join(line.text for line in box.commands.run(command).logs.stdout)


def status_of(call):
    with pytest.raises(SandboxApiException) as raised:
        call()
    return raised.value.status_code


def renew(server, id, seconds):
    body = {"expiresAt": (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()}
    return server.http.post(f"/v1/sandboxes/{id}/renew-expiration", json=body)


@pytest.fixture(scope="module")
def manager(server):
    with SandboxManagerSync.create(server.sdk()) as made:
        yield made


def test_a_sandbox_goes_from_create_to_kill(server, manager):
    with made(server, env={"WORD": "hush-4711"}, metadata={"name": "a b", "old": "1"}) as box:
        info = box.get_info()
        assert (info.status.state, info.image.image) == ("Running", "test-busybox")
        assert output(box, "echo $WORD") == "hush-4711"
        assert box.patch_metadata({"old": None, "new": "2"}).metadata == {"name": "a b", "new": "2"}
        assert status_of(lambda: box.patch_metadata({"opensandbox.io/id": "x"})) == 400
        assert (
            box.renew(timedelta(hours=2)).expires_at == box.get_info().expires_at > info.expires_at
        )
        assert status_of(lambda: manager.resume_sandbox(box.id)) == 409
        box.pause()
        assert box.get_info().status.state == "Paused"
        assert status_of(box.pause) == status_of(box.create_snapshot) == 409
        again = SandboxSync.resume(box.id, connection_config=server.sdk())
        assert output(again, "echo back") == "back"
        again.close()
        box.kill()
        assert status_of(box.get_info) == status_of(box.kill) == 404
    stored = b"".join(path.read_bytes() for path in (server.home / "server").glob("records.db*"))
    assert box.id.encode() in stored
    assert b"hush-4711" not in stored + server.log().encode()


@pytest.mark.parametrize("proxied", [False, True])
def test_the_async_sdk_restores_a_snapshot_that_outlived_its_sandbox(server, proxied):
    async def scenario():
        config = server.sdk_async(use_server_proxy=proxied)
        box = await Sandbox.create("host", connection_config=config)
        await box.commands.run("echo kept > note")
        taken = await box.create_snapshot("first try")
        await box.kill()
        await box.close()
        copy = await Sandbox.create(snapshot_id=taken.id, connection_config=config)
        async with await SandboxManager.create(config) as manager:
            listed = await manager.list_snapshots(models.SnapshotFilter(sandbox_id=box.id))
            assert [(s.name, s.status.state) for s in listed.snapshot_infos] == [
                ("first try", "Ready")
            ]
            await manager.delete_snapshot(taken.id)
        assert (await copy.commands.run("cat note")).logs.stdout[0].text == "kept"
        assert (await copy.get_info()).snapshot_id == taken.id
        await copy.kill()
        await copy.close()
        assert server.post(snapshotId=taken.id).status_code == 404

    asyncio.run(scenario())


def test_listing_filters_and_pages(server, manager):
    label = {"run": f"{uuid.uuid4()} é&=+"}
    ids = [server.create(metadata=label | {"n": str(n)}) for n in range(3)]
    manager.pause_sandbox(ids[0])

    def listed(metadata=label, **more):
        found = manager.list_sandbox_infos(models.SandboxFilter(metadata=metadata, **more))
        return [info.id for info in found.sandbox_infos], found.pagination.has_next_page

    assert listed(page_size=2) == ([ids[2], ids[1]], True)
    assert listed(page_size=2, page=2) == listed(states=["PAUSED"]) == ([ids[0]], False)
    assert listed(states=["Paused", "Running"]) == (ids[::-1], False)
    assert listed(label | {"n": "1"}) == ([ids[1]], False)
    for id in ids:
        manager.kill_sandbox(id)
    assert listed() == ([], False)
    assert server.http.get("/v1/sandboxes?pageSize=201").status_code == 400


@pytest.mark.parametrize(("code", "state"), [(0, "Terminated"), (3, "Failed")])
def test_a_sandbox_ends_with_its_entrypoint_and_keeps_its_output(server, manager, code, state):
    id = server.create(entrypoint=["sh", "-c", f"echo last words; exit {code}"])
    eventually(lambda: server.status(id)["state"] == state)
    assert f"code {code}" in server.status(id)["message"]
    assert manager.get_diagnostic_logs(id, "container").content == "last words\n"
    assert "entrypoint_exited" in manager.get_diagnostic_events(id, "lifecycle").content
    summary = server.http.get(f"/v1/sandboxes/{id}/diagnostics/summary").text
    assert f"state: {state}" in summary and "last words" in summary


def test_a_sandbox_expires_unless_use_renews_it(server):
    plain = server.create(timeout=600)
    used = server.create(timeout=60, extensions={"access.renew.extend.seconds": "3000"})
    endless = server.create()
    assert [renew(server, *call).status_code for call in ((endless, 99), (plain, -5))] == [409, 400]
    eventually(lambda: renew(server, plain, 1).status_code == 200)
    eventually(lambda: server.status(plain)["state"] == "Terminated")
    assert server.status(plain)["reason"] == "ttl_expiry"
    before = time.time()
    server.run(used, "true")
    expires = server.http.get(f"/v1/sandboxes/{used}").json()["expiresAt"]
    assert datetime.fromisoformat(expires).timestamp() >= before + 2998
    for id in (used, endless):
        server.http.delete(f"/v1/sandboxes/{id}")


def test_hooks_run_before_the_entrypoint_and_then_on_schedule(server):
    def writes(word):
        return ["sh", "-c", f"echo {word} >> /tmp/order"]

    hooks = models.SandboxLifecycle(
        pre_start=models.LifecycleHook(command=writes("first")),
        periodic=[
            models.PeriodicLifecycleHook(name="t", schedule="@every 1s", command=writes("tick"))
        ],
    )
    entrypoint = ["sh", "-c", "cp /tmp/order /tmp/seen; sleep 600"]
    with made(server, lifecycle=hooks, entrypoint=entrypoint) as box:
        eventually(lambda: output(box, "cat /tmp/order").startswith("first\ntick"))
        assert eventually(lambda: output(box, "cat /tmp/seen")).startswith("first")


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (
            {"lifecycle": {"preStart": {"command": ["sh", "-c", "echo no >&2; exit 9"]}}},
            "code 9: no",
        ),
        ({"lifecycle": {"periodic": [{"name": "a", "schedule": "x", "command": ["a"]}]}}, "cron"),
        ({"platform": {"os": "windows", "arch": "amd64"}}, "windows/amd64"),
        ({"resourceLimits": {"memory": "lots"}}, "memory"),
        ({"resourceLimits": {"hugepages": "1"}}, "hugepages"),
        ({"resourceRequests": {"memory": "900Ti"}}, "cannot reserve"),
        ({"extensions": {"access.renew.extend.seconds": "299"}}, "300 to 86400"),
        ({"timeout": 59}, "timeout"),
        ({"timeout": 10**30}, "at most"),
        ({"env": {"A=B": "c"}}, "env"),
        ({"image": "Not An Image"}, "not an image name"),
        ({"networkPolicy": {"egress": [{"action": "allow", "target": "10.1.0.0/16"}]}}, "private"),
        ({"colour": "red"}, "colour"),
    ],
)
def test_a_create_that_cannot_be_honoured_says_why_and_leaves_nothing(server, body, said):
    mark = uuid.uuid4().hex
    answer = server.post(metadata={"mark": mark}, **body)
    assert (answer.status_code, said in answer.json()["message"]) == (400, True), answer.text
    assert (
        server.http.get("/v1/sandboxes", params={"metadata": f"mark={mark}"}).json()["items"] == []
    )


def test_retries_of_a_create_share_one_sandbox(server):
    headers = {"Idempotency-Key": uuid.uuid4().hex}
    with ThreadPoolExecutor(4) as pool:
        (id,) = set(pool.map(lambda _: server.create(headers=headers), range(4)))
    assert server.post(headers=headers, env={"OTHER": "1"}).status_code == 409
    server.http.delete(f"/v1/sandboxes/{id}")
    late = server.post(headers=headers).json()
    assert (late["id"], late["status"]["state"]) == (id, "Terminated")


def test_a_template_holds_what_its_entrypoint_prepared(server, manager):
    def built(**settings):
        request = templates.CreateTemplateRequest(
            image="test-busybox", publish="s3://b/p", **settings
        )
        id = manager.create_template(request).template_id
        eventually(lambda: manager.get_template(id).status.phase != "Building")
        return manager.get_template(id)

    good = built(
        entrypoint=["sh", "-c", "[ -e /built ] || echo $RANDOM > /built; sleep 600"],
        env={"LEVEL": "high"},
        readiness=templates.TemplateReadiness(probe="cmd://test -s /built && touch /probed"),
    )
    bad = built(entrypoint=["false"], readiness=templates.TemplateReadiness(probe="cmd://false"))
    assert (good.status.phase, bad.status.phase) == ("Succeeded", "Failed")
    assert server.post(templateId=bad.template_id, timeout=60).status_code == 404
    readiness = templates.TemplateReadiness(probe="cmd://no-such-probe", warmupSeconds=2)
    unready = built(entrypoint=["sleep", "600"], readiness=readiness)
    assert "no-such-probe: not found" in unready.status.message
    box = SandboxSync.create_from_template(
        good.template_id, timeout=timedelta(minutes=5), connection_config=server.sdk()
    )
    for template in (good, bad, unready):
        manager.delete_template(template.template_id)
    assert output(box, "ls /probed; echo $LEVEL") == "/probed\nhigh"
    assert status_of(lambda: manager.get_template(good.template_id)) == 404
    box.kill()
    box.close()


def test_a_pool_hands_out_unused_sandboxes_up_to_its_maximum(server):
    spec = {"bufferMin": 1, "bufferMax": 1, "poolMin": 0, "poolMax": 2}
    pool = {"name": "warm", "template": {"image": "test-busybox", "env": {"A": "pool"}}}
    answer = server.http.post("/v1/pools", json=pool | {"capacitySpec": spec})
    assert answer.json()["status"] == {"total": 1, "allocated": 0, "available": 1}
    assert server.http.post("/v1/pools", json=pool | {"capacitySpec": spec}).status_code == 409
    ref = {"poolRef": "warm"}
    with made(server, extensions=ref) as first:
        assert output(first, "touch /used; echo $A") == "pool"
        assert first.get_info().allocation.pool_ref == "warm"
        with made(server, extensions=ref, env={"B": "own"}) as second:
            assert output(second, "[ -e /used ] || echo $A $B") == "pool own"
            assert server.post(extensions=ref).status_code == 429
        bigger = {"capacitySpec": spec | {"bufferMin": 2, "bufferMax": 2}}
        assert server.http.put("/v1/pools/warm", json=bigger).json()["status"]["available"] == 2
        assert server.http.delete("/v1/pools/warm").status_code == 204
        assert output(first, "echo alive") == "alive"
    assert server.post(extensions=ref).status_code == 404


def test_a_pool_keeps_its_warm_sandboxes_when_it_is_resized(server):
    def resize(count):
        spec = {"bufferMin": count, "bufferMax": count, "poolMax": 9}
        assert server.http.put("/v1/pools/kept", json={"capacitySpec": spec}).status_code == 200
        eventually(lambda: server.http.get("/v1/pools/kept").json()["status"]["available"] == count)

    spec = {"bufferMin": 2, "bufferMax": 2, "poolMax": 9}
    pool = {"name": "kept", "template": {"image": "host"}, "capacitySpec": spec}
    assert server.http.post("/v1/pools", json=pool).status_code == 201
    filled = time.time()
    resize(3)
    resize(2)
    id = server.create(extensions={"poolRef": "kept"})
    assert float(server.run(id, "stat -c %.9Y /dev/shm")) < filled  # It is made with the sandbox.
    assert server.http.delete("/v1/pools/kept").status_code == 204
    server.http.delete(f"/v1/sandboxes/{id}")


def test_every_request_has_an_id_a_bound_and_a_line_in_the_log(server):
    mark = uuid.uuid4().hex
    with server.client(None) as stranger:
        assert stranger.get("/health").json() == {"status": "healthy"}
        assert stranger.get("/metrics").status_code == 401
        refused = stranger.get(
            "/v1/sandboxes?metadata=private-words", headers={"X-Request-ID": mark}
        )
    assert (refused.status_code, refused.json()["code"]) == (401, "UNAUTHORIZED")
    assert refused.headers["X-Request-ID"] == mark
    line = eventually(lambda: next((x for x in server.log().splitlines() if mark in x), None))
    assert json.loads(line)["status"] == 401 and "private-words" not in line
    assert server.key not in server.log()
    assert os.stat(server.home / "server/api-key").st_mode & 0o777 == 0o600
    assert server.post(env={"A": "x" * (5 << 20)}).status_code == 413
    assert 'pinfold_sandboxes{state="Running"}' in server.http.get("/metrics").text
    assert server.http.get("/sandboxes").status_code == 200


def test_a_fork_shares_volumes_and_a_rollback_restarts_the_entrypoint(server):
    claim = {"claimName": "family", "deleteOnSandboxTermination": True}
    id = server.create(
        image="test-busybox",
        entrypoint=["sh", "-c", "echo start >> /v/starts; sleep 600"],
        volumes=[{"name": "v", "mountPath": "/v", "pvc": claim}],
    )
    unrelated = server.create()
    server.run(id, "echo old > /file")
    ours, theirs = (
        server.http.post(f"/v1/sandboxes/{i}/snapshots").json() for i in (id, unrelated)
    )
    server.run(id, "echo new > /file")
    base = f"/v1/sandboxes/{id}/pinfold"
    child = server.http.post(f"{base}/fork", json={}).json()["id"]
    assert (
        server.http.post(f"{base}/rollback", json={"snapshotId": theirs["id"]}).status_code == 400
    )
    assert server.run(id, "cat /file") == "new"
    assert server.http.post(f"{base}/rollback", json={"snapshotId": ours["id"]}).is_success
    eventually(lambda: server.run(id, "cat /file; wc -l < /v/starts") == "old\n3")
    for gone in (id, unrelated):
        server.http.delete(f"/v1/sandboxes/{gone}")
    assert server.run(child, "cat /file; wc -l < /v/starts") == "new\n3"
    server.http.delete(f"/v1/sandboxes/{child}")
    assert not (server.home / "volumes/default/family").exists()


def test_a_sandbox_that_is_still_starting_can_be_deleted(server):
    label = {"mark": uuid.uuid4().hex}
    hook = {"preStart": {"command": ["sleep", "600"], "timeoutSeconds": 600}}
    query = {"metadata": f"mark={label['mark']}", "state": "Pending"}
    with ThreadPoolExecutor(1) as pool:
        creating = pool.submit(server.post, lifecycle=hook, metadata=label)
        (item,) = eventually(lambda: server.http.get("/v1/sandboxes", params=query).json()["items"])
        assert server.http.delete(f"/v1/sandboxes/{item['id']}").status_code == 204
        assert creating.result().json()["status"]["state"] != "Running"
    assert server.http.get(f"/v1/sandboxes/{item['id']}").status_code == 404
