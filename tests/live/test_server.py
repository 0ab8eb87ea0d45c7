"""Live forks and hibernation on a server, from the library and from E2B's client."""

import e2b
import pytest

import pinfold
from pinfold import Rule
from tests.api.e2b.rig import options
from tests.live.rig import ADD, COUNTER, add, counting, kill_everything, sentries
from tests.rigs.images import busybox_rootfs
from tests.rigs.server import serving
from tests.sandbox.rig import output, refused
from tests.support import eventually


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), images={"busy": busybox_rootfs()}) as running:
        yield running


def test_forks_snapshots_and_rollbacks_keep_the_entrypoint_running(server):
    remote = pinfold.connect(server.url, server.key)
    with remote.sandbox(image="busy", entrypoint=["sh", "-c", COUNTER]) as box:
        assert add(box, 10) == 10
        saved = box.snapshot("ten", live=True)
        with box.fork(live=True) as child, remote.sandbox(snapshot="ten") as other:
            assert [add(each, n) for n, each in enumerate((box, child, other), 1)] == [11, 12, 13]
        box.rollback(saved)
        assert add(box, 4) == 14
        with remote.sandbox(snapshot="ten:files") as files_only:
            assert files_only.processes() == []
        saved.delete()


def test_it_hibernates_and_wakes_with_its_settings_after_everything_is_killed(server, monkeypatch):
    monkeypatch.setenv("TOKEN", "canary-value")
    remote = pinfold.connect(server.url, server.key)
    settings = {"env": {"A": "env-canary"}, "allow": ["a.invalid"], "secrets": ["TOKEN@a.invalid"]}
    box = counting(remote.sandbox(image="busy", **settings), 10)
    policy = box.patch_network_policy([Rule("deny", "b.invalid")])
    box.hibernate()
    box.hibernate()
    assert sentries(server.home) == [] and server.status(box.id)["state"] == "Paused"
    with refused("sandbox_paused"):
        box.run("true")
    box.detach()
    stored = b"".join(path.read_bytes() for path in server.home.glob("server/records.db*"))
    assert b"canary-value" not in stored and b"env-canary" not in stored
    server.kill()
    kill_everything(server.home)
    server.start()
    with remote.get(box.id) as box:
        assert box.network_policy() == policy
        box.resume()
        assert (add(box, 1), output(box, "echo $A")) == (11, "env-canary\n")
        vault = server.http.get(f"/v1/sandboxes/{box.id}/proxy/18080/credential-vault").json()
        assert [each["name"] for each in vault["credentials"]] == ["TOKEN"]
        box.hibernate()
    assert server.http.delete(f"/v1/sandboxes/{box.id}").status_code == 204
    assert [*server.home.glob("snapshots/*")] == []


def test_one_that_is_looked_at_goes_back_and_one_that_cannot_wake_gives_its_files(server):
    remote = pinfold.connect(server.url, server.key)
    with remote.sandbox(image="busy") as box:
        box.files.write("kept", "yes")
        box.hibernate()
        assert box.usage().pids and len(sentries(server.home)) == 1
        eventually(lambda: not sentries(server.home))
        for record in server.home.glob("layers/*/fs/checkpoint.json"):
            record.write_text(record.read_text().replace("20240729", "20240730"))
        with refused("checkpoint_unusable", match="A snapshot of the sandbox still gives"):
            box.resume()
        with remote.sandbox(snapshot=(saved := box.snapshot())) as again:
            assert again.files.read("kept") == b"yes"
        saved.delete()


def test_e2bs_fork_pause_and_full_snapshot_carry_memory(server):
    def more(sandbox, number):
        return int(sandbox.commands.run(ADD.format(number)).stdout)

    with e2b.Sandbox.create("busy", **options(server)) as box:
        box.commands.run(COUNTER, background=True).disconnect()
        assert more(box, 10) == 10
        saved = box.create_snapshot(mode="full")
        with (
            box.fork()[0] as child,
            e2b.Sandbox.create(saved.snapshot_id, **options(server)) as new,
        ):
            assert (more(child, 1), more(new, 2)) == (11, 12)
        box.pause()
        assert sentries(server.home) == [] and box.get_info().state == "paused"
        assert more(box.connect(), 3) == 13


def test_an_idle_sandbox_hibernates_and_a_request_wakes_it_but_a_busy_one_runs_on(tmp_path):
    images = {"busy": busybox_rootfs()}
    with serving(tmp_path, config="hibernate_after = 2", images=images) as server:
        busy = server.create(image="busy", entrypoint=["sh", "-c", "while :; do :; done"])
        idle = server.create(image="busy", entrypoint=["sh", "-c", COUNTER])
        assert server.run(idle, ADD.format(10)) == "10"
        eventually(lambda: len(sentries(server.home)) == 1)
        assert (server.status(idle)["reason"], server.status(busy)["state"]) == ("idle", "Running")
        assert server.run(idle, ADD.format(1)) == "11"
        assert server.status(idle)["state"] == "Running"
