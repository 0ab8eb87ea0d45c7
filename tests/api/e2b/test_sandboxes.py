"""A sandbox's life, through the unmodified e2b SDK."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from e2b import (
    AuthenticationException,
    RateLimitException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    SandboxState,
    Template,
)

from tests.api.e2b.rig import options, plain
from tests.rigs.server import serving
from tests.support import eventually


def ids(**query):
    pages, found = Sandbox.list(SandboxQuery(**query)), []
    while pages.has_next:
        found += [info.sandbox_id for info in pages.next_items()]
    return found


def life(sandbox):
    info = sandbox.get_info()
    return (info.end_at - info.started_at).total_seconds()


def test_a_sandbox_is_created_described_joined_and_killed(unique):
    made = Sandbox.create(timeout=1000, metadata={"by": unique}, cpu_count=1, memory_mb=256)
    info = made.get_info()
    assert (info.template_id, info.state, info.metadata) == ("base", "running", {"by": unique})
    assert (info.cpu_count, info.memory_mb, info.allow_internet_access) == (1, 256, True)
    assert info.lifecycle == {"on_timeout": "kill", "auto_resume": False, "paused_retention": None}
    made.files.write("note", "kept")

    joined = Sandbox.connect(made.sandbox_id, timeout=60)
    assert joined.is_running() and joined.files.read("note") == "kept"
    assert 1000 <= life(made) < 2000
    made.connect(timeout=5000)
    assert 5000 <= life(made) < 6000
    made.set_timeout(2000)
    assert 2000 <= life(made) < 3000

    (reading,) = made.get_metrics()
    assert (reading.cpu_count, reading.mem_total) == (1, 256 << 20)
    assert 0 < reading.mem_used < reading.mem_total and 0 < reading.disk_used < reading.disk_total
    assert made.get_metrics(end=info.started_at - timedelta(seconds=5)) == []

    waiting = made.commands.run("sleep 1000", background=True)
    assert made.kill() is True
    assert made.kill() is False and not made.is_running() and ids(metadata={"by": unique}) == []
    for call in (waiting.wait, lambda: made.commands.run("true"), lambda: made.files.read("note")):
        with pytest.raises(SandboxNotRunningException):
            call()
    for call in (made.get_info, made.connect, made.pause, lambda: made.set_timeout(9)):
        with pytest.raises(SandboxNotFoundException):
            call()


def test_a_list_is_filtered_ordered_and_paged_even_while_it_is_being_emptied(unique):
    mine = {"run": unique, "odd key&=": "100% ü"}
    made = [Sandbox.create(name, metadata=mine) for name in ("base", "test-busybox", "base")]
    first, second, third = (sandbox.sandbox_id for sandbox in made)
    made[2].pause()
    assert ids(metadata=mine) == [third, second, first]
    assert ids(metadata=mine | {"other": "x"}) == []
    assert ids(metadata=mine, state=[SandboxState.PAUSED]) == [third]
    assert ids(metadata=mine, state=[SandboxState.RUNNING]) == [second, first]
    assert ids(metadata=mine, template="test-busybox") == [second]
    assert ids(metadata=mine, started_after=made[1].get_info().started_at) == [third, second]

    pages, seen = Sandbox.list(SandboxQuery(metadata=mine), limit=1, order="asc"), []
    while pages.has_next:
        (info,) = pages.next_items()
        seen.append(info.sandbox_id)
        assert Sandbox.kill(info.sandbox_id)
    assert seen == [first, second, third]
    with pytest.raises(SandboxException, match="nextToken"):
        Sandbox.list(next_token="nonsense").next_items()


def test_a_pause_keeps_processes_and_stops_the_clock(server):
    with Sandbox.create() as sandbox:
        cat = sandbox.commands.run("head -n 1", background=True, stdin=True)
        assert sandbox.pause() is True
        assert sandbox.pause() is False and not sandbox.is_running()
        assert not server.http.get(f"/v1/sandboxes/{sandbox.sandbox_id}").json().get("expiresAt")
        with pytest.raises(SandboxNotRunningException, match="paused"):
            sandbox.commands.run("true")
        sandbox.set_paused_retention(7200)
        info = sandbox.get_info()
        assert round((info.paused_expires_at - info.end_at).total_seconds()) == 7200

        sandbox.connect(timeout=900)
        cat.send_stdin("still here\n")
        assert cat.wait().stdout == "still here\n"
        assert 900 <= life(sandbox) < 7200


def test_the_other_dialect_s_pause_and_resume_keep_the_timeout_s_meaning(server):
    with Sandbox.create(timeout=900, lifecycle={"on_timeout": "pause"}) as sandbox:
        path = f"/v1/sandboxes/{sandbox.sandbox_id}"
        sandbox.pause()
        assert server.http.post(f"{path}/resume").is_success
        assert 900 <= life(sandbox) < 7200

        assert server.http.post(f"{path}/pause").is_success
        soon = {"expiresAt": (datetime.now(UTC) + timedelta(seconds=2)).isoformat()}
        assert server.http.post(f"{path}/renew-expiration", json=soon).is_success
        eventually(lambda: not server.http.get(path).json().get("expiresAt"))
        assert sandbox.connect().is_running()


def test_at_its_timeout_a_sandbox_ends_or_naps_until_it_is_used():
    naps = {"on_timeout": "pause", "auto_resume": True}
    with Sandbox.create(timeout=1) as ends, Sandbox.create(timeout=1, lifecycle=naps) as napping:
        eventually(lambda: not ends.is_running())
        eventually(lambda: napping.get_info().state == "paused")
        assert not napping.is_running()
        assert napping.commands.run("echo awake").stdout == "awake\n"
        assert napping.get_info().end_at > datetime.now(UTC) + timedelta(seconds=100)
        napping.pause()
        napping.set_paused_retention(1)
        eventually(lambda: napping.sandbox_id not in ids())


def test_a_snapshot_is_a_template_by_its_id_and_by_its_name(unique):
    with Sandbox.create() as source:
        source.files.write("/home/user/version", "1")
        old = source.create_snapshot(unique)
        source.files.write("/home/user/version", "2")
        new = source.create_snapshot(unique, mode="filesystem")
        assert source.list_snapshots().next_items() == [new, old]
        forks = source.fork(count=2)
    assert Sandbox.list_snapshots(name=unique, limit=1).next_items() == [new]
    assert new.names == [unique] and Template.exists(unique) and Template.exists("base")
    started = [Sandbox.create(old.snapshot_id), Sandbox.create(unique), *forks]
    said = [sandbox.commands.run("cat version; pwd").stdout for sandbox in started]
    assert said == [f"{n}/home/user\n" for n in "1222"]
    assert all(sandbox.kill() for sandbox in started)
    assert Sandbox.delete_snapshot(old.snapshot_id) and Sandbox.delete_snapshot(unique)
    assert not Sandbox.delete_snapshot(new.snapshot_id) and not Template.exists(unique)


def test_a_volume_is_shared_by_name(unique):
    mounts = {"/data": f"v{unique}"}
    with Sandbox.create(volume_mounts=mounts) as one, Sandbox.create(volume_mounts=mounts) as other:
        one.files.write("/data/file", "old")
        one.files.write("file", "shared")
        one.files.rename("file", "/data/file")
        assert other.files.read("/data/file") == "shared"
        assert other.get_info().volume_mounts == [{"name": f"v{unique}", "path": "/data"}]


def test_a_repeated_create_gives_the_same_sandbox(unique):
    with Sandbox.create(idempotency_key=unique) as sandbox:
        assert Sandbox.create(idempotency_key=unique).sandbox_id == sandbox.sandbox_id
        with pytest.raises(SandboxException, match="different request"):
            Sandbox.create(idempotency_key=unique, timeout=77)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"template": "base", "mcp": {"fetch": {}}}, "mcp"),
        ({"iam": {"tokens": {"a": {"audience": "b", "token_type": "JWT-SVID"}}}}, "iam"),
        ({"lifecycle": {"on_timeout": {"action": "pause", "mode": "filesystem"}}}, "memory"),
        ({"network": {"egress_proxy": {"address": "localhost:1"}}}, "egress_proxy"),
        ({"network": {"dns_servers": ["127.0.0.1"]}}, "dns_servers"),
        ({"network": {"https_ports": [3000]}}, "https_ports"),
        ({"network": {"expose_localhost_ports": False}}, "expose_localhost_ports"),
        ({"network": {"allow_out": ["10.0.0.0/8"]}}, "--allow-network"),
        ({"network": {"deny_out": ["no such host"]}}, "no such host"),
        ({"network": {"mask_request_host": "a\r\nb"}}, "maskRequestHost"),
        ({"network": {"rules": {"a.test": [{"transform": {"headers": {"Host": "b"}}}]}}}, "host"),
        ({"template": "Not An Image"}, "pinfold image build"),
        ({"envs": {"A=B": "c"}}, "has an ="),
        ({"memory_mb": 1}, "memory"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(settings, named, unique):
    with pytest.raises(SandboxException, match=f"^400: .*{re.escape(named)}"):
        Sandbox.create(metadata={"by": unique}, **settings)
    assert ids(metadata={"by": unique}) == []


@pytest.mark.parametrize(
    ("call", "way"),
    [
        (lambda base: base.pause(mode="filesystem"), "create from a snapshot"),
        (lambda base: base.connect(on_resume="reboot"), "create from a snapshot"),
        (lambda base: base.connect(on_resume={"cpu_count": 4}), "from a snapshot"),
        (lambda base: base.create_snapshot(mode="full"), 'mode="filesystem"'),
        (lambda base: base.files.write("f", "", metadata={"a": "b"}), "file of its own"),
    ],
)
def test_what_is_lacking_names_our_way(base, call, way):
    with pytest.raises(Exception, match=f"Pinfold does not support .*{way}"):
        call(base)


def test_the_header_of_the_key_decides_the_dialect_on_a_shared_path(server, base):
    path = f"/sandboxes/{base.sandbox_id}"
    assert server.http.get(path).json()["id"] == base.sandbox_id
    with plain(server, {"X-API-Key": server.key}) as http:
        assert http.get(path).json()["sandboxID"] == base.sandbox_id
        assert http.get(f"/v1{path}").json()["id"] == base.sandbox_id
        assert http.get(path, headers=server.http.headers).json()["id"] == base.sandbox_id
        assert base.sandbox_id in [each["sandboxID"] for each in http.get("/sandboxes").json()]
        unknown = http.post("/sandboxes", json={"templateID": "base", "gpus": 1})
        assert unknown.json() == {"code": 400, "message": "gpus: Extra inputs are not permitted"}
    with plain(server) as http:
        assert [http.get(p).status_code for p in (path, "/v2/sandboxes")] == [401, 401]


CONFIG = """
api_keys = ["key-of-the-default-tenant"]
max_timeout = 4000
wildcard_domain = "boxes.test"

[tenants.other]
api_keys = ["key-of-the-other-tenant"]
max_sandboxes = 1

[pools.warm]
size = 1
image = "host"
env = {POOLED = "yes"}
"""


def test_tenants_limits_and_pools_apply_and_a_restart_loses_no_command(tmp_path):
    with serving(tmp_path, config=CONFIG, key="key-of-the-default-tenant") as server:
        ours, theirs = options(server), options(server, api_key="key-of-the-other-tenant")
        pooled = Sandbox.create("warm", **ours)
        assert pooled.commands.run("echo $POOLED").stdout == "yes\n"
        host = pooled.get_host(49983)
        assert host == f"49983-{pooled.sandbox_id}.boxes.test:{server.port}"
        with plain(server, {"Host": host, "X-Access-Token": pooled._envd_access_token}) as http:
            assert http.post("/process.Process/List", json={}).json() == {"processes": []}
        for fixed in ({"memory_mb": 512}, {"allow_internet_access": False}):
            with pytest.raises(SandboxException, match="fixes"):
                Sandbox.create("warm", **fixed, **ours)
        for too_long in (lambda: pooled.set_timeout(4001), lambda: pooled.connect(timeout=4001)):
            with pytest.raises(SandboxException, match="at most 4000 s"):
                too_long()

        with pytest.raises(AuthenticationException):
            Sandbox.create(**options(server, api_key="no-key-of-this-server"))
        with pytest.raises(SandboxNotFoundException):
            Sandbox.connect(pooled.sandbox_id, **theirs)
        assert not Sandbox.kill(pooled.sandbox_id, **theirs)
        assert Sandbox.list(**theirs).next_items() == []
        other = Sandbox.create(**theirs)
        with pytest.raises(RateLimitException, match="max_sandboxes"):
            Sandbox.create(**theirs)
        assert isinstance(other.fork()[0], RateLimitException)
        other.pause()
        info = other.get_info()
        assert round((info.paused_expires_at - info.end_at).total_seconds()) == 4000

        pid = pooled.commands.run("head -n 1", background=True, stdin=True, timeout=0).pid
        server.kill()
        server.start()
        assert [process.pid for process in pooled.commands.list()] == [pid]
        again = pooled.commands.connect(pid)
        pooled.commands.send_stdin(pid, "survived\n")
        assert again.wait().stdout == "survived\n"
        assert other.connect().is_running()
