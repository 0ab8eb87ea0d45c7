"""Every sandbox of a pool is alike, whatever happens after the pool is made."""

import asyncio
import os

import pytest

from pinfold import AsyncPool, ImageError, Pool, Sandbox, Snapshot
from pinfold.backends.local.origin import image_store
from pinfold.host.state import state_dir
from tests.sandbox.rig import output, refused


def snapshot_of(text, name, image=None):
    with Sandbox(image=image) as box:
        box.run(f"echo {text} >version")
        return box.snapshot(name)


def answers(pool, command="cat version"):
    """From the sandbox that was warm, and from those that are made to replace it."""
    found = set()
    for _ in range(4):
        with pool.acquire() as box:
            found.add(output(box, command))
    return found


def test_a_snapshots_name_is_looked_up_once():
    old = snapshot_of("old", "renamed")
    with Pool(1, snapshot="renamed") as pool:
        new = snapshot_of("new", "renamed")
        assert answers(pool) == {"old\n"}
    with Pool(1, snapshot="renamed") as pool:
        assert answers(pool) == {"new\n"}
    old.delete()
    new.delete()


def test_a_deleted_snapshot_lasts_until_its_pool_is_closed(busybox, pinfold_home):
    taken = snapshot_of("kept", "deleted", busybox)
    layers = [pinfold_home / "layers" / name for name in taken._record["trees"]["root"]]
    with Pool(1, snapshot="deleted") as pool:
        taken.delete()
        assert answers(pool) == {"kept\n"}
    assert [layer.exists() for layer in layers] == [False]
    with refused("snapshot_not_found", ImageError):
        Pool(1, snapshot="deleted")


def test_an_images_name_is_looked_up_once(busybox):
    old, new = snapshot_of("old", None, busybox), snapshot_of("new", None, busybox)
    store = image_store(state_dir())
    old.to_image("moving")
    with Pool(1, image="moving") as pool:
        new.to_image("moving")
        store.prune()
        assert answers(pool, "cat /workspace/version") == {"old\n"}
    with Pool(1, image="moving") as pool:
        assert answers(pool, "cat /workspace/version") == {"new\n"}
    store.remove("moving")
    old.delete()
    new.delete()


def test_settings_are_read_once(tmp_path, monkeypatch):
    for name in ("old", "new"):
        (tmp_path / name / "work").mkdir(parents=True)
        (tmp_path / name / "work/version").write_text(f"{name}\n")
    monkeypatch.chdir(tmp_path / "old")
    env = {"GIVEN": "old"}
    with Pool(1, workspace="work", review=True, env=env) as pool:
        monkeypatch.chdir(tmp_path / "new")
        env["GIVEN"] = "new"
        assert answers(pool, "cat version; echo $GIVEN") == {"old\nold\n"}


def test_a_pool_that_was_never_filled_looks_the_name_up_once_too():
    async def versions():
        pool, found = AsyncPool(1, snapshot="unfilled"), []
        for text in ("old", "new"):
            snapshot_of(text, "unfilled")
            async with pool.acquire() as box:
                found.append((await box.run("cat version")).stdout)
        await pool.close()
        return found

    assert asyncio.run(versions()) == ["old\n", "old\n"]
    for _ in range(2):
        Snapshot("unfilled").delete()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_takes_nothing_from_its_parents_pool():
    taken = snapshot_of("kept", None)
    with Pool(1, snapshot=taken) as pool:
        taken.delete()
        if (child := os.fork()) == 0:
            try:
                pool.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert answers(pool) == {"kept\n"}
