"""Leases, holds, removal, and what survives what."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold.host.keeper_client import owner
from pinfold.images.store import ImageStore
from tests.images import inside
from tests.images.rig import Made, fails, file, rows

BASE = [file("base", b"base")]
LEASE = """
import sys
from pinfold.images.store import ImageStore
class Idle:
    key = sys.argv[2]
lease = ImageStore(sys.argv[1], Idle()).acquire("test")
print(*sys.modules, flush=True)
sys.stdin.read()
"""


class Rekeyed:
    """The real owner, as it looks after the user's subordinate ids have been taken away."""

    key, ids = "other", 1

    def __call__(self, *call):
        return owner(*call)


def leasing(store):
    command = [sys.executable, "-c", LEASE, store.root, owner.key]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_lease_describes_how_to_run_the_image(store):
    run = {"Env": ["A=b=c", "BARE"], "User": "app:5", "WorkingDir": "/w", "Cmd": ["x", "y"]}
    made = store.put(BASE, run={**run, "Entrypoint": None, "Labels": {"k": "v"}})
    for ref in ("test", "docker.io/library/test:latest", made.id, made.id[7:], made.id[7:19]):
        with store.acquire(ref) as lease:
            config = lease.image.config
            assert lease.image.id == made.id
    assert store.list()[0].names == ["test:latest"]
    assert (config.env, config.user, config.workdir) == ({"A": "b=c"}, "app:5", "/w")
    assert (config.entrypoint, config.cmd) == ((), ("x", "y"))
    assert config.raw["config"]["Labels"] == {"k": "v"}


def test_a_missing_id_is_not_taken_for_a_name_to_pull(store):
    with fails("image_not_found"):
        store.acquire("0123456789ab")


def test_acquiring_a_present_image_needs_no_owner_and_nothing_heavy(store):
    store.put(BASE)
    with leasing(store) as process:
        modules = set(process.communicate()[0].split())
    assert "pinfold.images.store" in modules
    heavy = {"httpx2", "tarfile", "zstandard", "rich", "dataclasses", "hashlib", "subprocess"}
    assert not modules & {*heavy, "pathlib", "pinfold.images.intake"}


def test_another_process_lease_keeps_an_image_until_that_process_dies(store):
    image = store.put(BASE)
    with leasing(store) as process:
        assert process.stdout.readline()
        assert store.list()[0].in_use
        for ref in ("test", image.id):
            with fails("image_in_use"):
                store.remove(ref)
        assert store.prune(named=True).images == []
        assert store.remove("test", force=True).kept == "it is in use"
        assert store.contents(image.id) == {"base": b"base"}
        process.kill()
    assert store.prune().images == [image.id]
    assert store.stored() == set()


def test_a_copy_of_a_leases_descriptor_keeps_it_alive(store):
    store.put(BASE)
    with store.acquire("test") as lease:
        copy = os.dup(lease.fileno())
    lease.close()
    assert store.list()[0].in_use
    os.close(copy)
    assert not store.list()[0].in_use


def test_shared_layers_go_with_the_last_image_that_has_them(store):
    one, two = (store.put(BASE, [file(n, n.encode() * 20_000)], name=n) for n in ("one", "two"))
    store.tag("one", "also")
    assert len(store.trees()) == 3
    assert store.remove("one") == (["one:latest"], [], 0, "")
    removed = store.remove("also")
    assert removed.images == [one.id]
    assert removed.freed > 50_000
    assert store.contents("two").keys() == {"base", "two"}
    assert store.remove(two.id).names == ["two:latest"]
    assert store.stored() == set()


def test_prune_takes_the_image_that_a_name_moved_away_from(store):
    old, new = store.put(BASE), store.put([file("new")])
    assert [row.id for row in store.list()] == [new.id, old.id]
    assert store.prune().images == [old.id]
    assert store.prune(named=True).names == ["test:latest"]


def test_a_held_image_outlives_its_name_and_every_prune(store):
    image = store.put(BASE)
    store.hold(hold := "snapshot ../é/" + "x" * 300, image.id)
    assert "held by snapshot" in store.remove("test").kept
    store.prune(named=True)
    with fails("image_in_use", "held"):
        store.remove(image.id, force=True)
    assert store.contents(image.id) == {"base": b"base"}
    assert store.holds() == {hold: image.id}
    store.release(hold)
    store.release(hold)
    assert store.prune().images == [image.id]
    with fails("image_not_found"):
        store.hold("late", image.id)


def test_the_build_cache_keeps_an_image_until_a_prune(store):
    base = store.put(BASE)
    step = store.commit(base.id, [], {"User": "a"}, "built", cache_key="step 1")
    assert "build cache" in store.remove("built").kept
    assert store.recall("step 1").id == step.id
    assert store.prune().images == [step.id]
    assert store.recall("step 1") is None


def test_a_very_long_name_works(store):
    name = "r.example/" + "a/" * 120 + "b:" + "t" * 128
    store.put(BASE, name=name)
    assert store.list()[0].names == [name]
    assert store.remove(name).names == [name]


def test_a_new_id_mapping_unpacks_again_from_the_blobs(store):
    store.put([file("f", b"x", uid=5)])
    with ImageStore(str(store.root), Rekeyed()).acquire("test", pull=False) as lease:
        assert "/trees/other" in lease.layers[0]
        row = rows(owner(inside.view, lease.layers, str(store.scratch())))["f"]
        assert (row.uid, row.content) == (0, b"x")
    store.remove("test")
    assert store.stored() == set()


@pytest.mark.parametrize("use", ["export", "unpack"])
def test_a_blob_that_rotted_is_noticed_and_the_next_pull_replaces_it(
    store, server, use, monkeypatch
):
    monkeypatch.setenv("PINFOLD_IMAGE_SHARING", "none")  # Otherwise unpacking reads no blob.
    made = Made(BASE)
    store.pull(name := server.add(made))
    (store.root / "blobs" / made.layers[0]["digest"][7:]).write_bytes(b"rot")
    rekeyed, target = ImageStore(str(store.root), Rekeyed()), store.scratch()
    with fails("store_damaged", "pull"):
        store.export(name, str(target)) if use == "export" else rekeyed.acquire(name)
    assert os.listdir(store.path) == ["store"]
    store.pull(name)
    store.export(name, str(target))
    rekeyed.acquire(name).close()


def test_a_tree_that_was_not_on_disk_when_the_power_went_is_not_trusted(store):
    store.put(BASE)
    (tree,) = store.trees()
    shutil.rmtree(store.root / "ready" / tree.parent.name)
    for folder in (tree, *store.root.glob("recipes/*")):
        (folder / "synced").unlink()
        next(folder.glob("boot-*")).rename(folder / "boot-earlier")
    for path in store.root.glob("objects/*/*"):
        owner(os.truncate, str(path), 0)
    owner(os.truncate, f"{tree}/fs/base", 0)
    assert store.contents() == {"base": b"base"}


def test_a_newer_or_damaged_record_is_refused_and_nothing_is_pruned(store):
    record = store.root / "images" / store.put(BASE).id[7:]
    before = store.stored()
    record.write_text(json.dumps({"format": 2}))
    with fails("store_too_new", "format 2"):
        store.prune()
    record.write_text("")
    with fails("store_damaged", str(record)):
        store.prune()
    assert store.stored() == before


def test_leases_stay_whole_while_others_remove_and_prune(store, server):
    name = server.add(Made(BASE, [file("top")]))

    def use():
        for _ in range(6):
            with store.acquire(name) as lease:
                assert [os.listdir(layer) for layer in lease.layers] == [["base"], ["top"]]

    with ThreadPoolExecutor() as pool:
        users = [pool.submit(use) for _ in range(3)]
        while not all(user.done() for user in users):
            store.prune(named=True)
    for user in users:
        user.result()
    store.prune(named=True)
    assert store.stored() == set()
