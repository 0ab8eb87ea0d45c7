import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from pinfold import Change, ImageError, InvalidError, PinfoldWarning, Pool, Sandbox, Snapshot
from pinfold.backends.local.origin import image_store
from pinfold.host.keeper_client import ids
from pinfold.host.state import state_dir
from tests.rigs.registry import skopeo
from tests.sandbox.rig import refused
from tests.support import eventually, need


@pytest.fixture(params=["host", "image"])
def image(request, busybox):
    return busybox if request.param == "image" else None


def layers(home):
    return set(os.listdir(home / "layers")) if (home / "layers").exists() else set()


def test_a_capture_under_a_writer_is_of_one_moment(busybox):
    with Sandbox(image=busybox) as box:
        box.run("mkdir m; cd m; touch $(seq 200)")
        box.start("while :; do echo >>a; echo >>m/100; echo >>z; done")
        eventually(lambda: box.files.exists("z"))
        for _ in range(4):
            with box.fork() as fork:
                first, middle, last = (fork.files.stat(name).size for name in ("a", "m/100", "z"))
                assert first >= middle >= last >= first - 1
                assert fork.processes() == []


def test_a_fork_shares_nothing_unless_asked(image, tmp_path):
    (tmp_path / "f").write_text("start")
    with Sandbox(tmp_path, image=image) as box:
        box.run("echo -n start >/tmp/f")
        with box.fork() as fork, box.fork(share_workspace=True) as sharing:
            assert fork.run("echo -n +fork | tee -a f /tmp/f").ok
            box.run("echo -n +box | tee -a f /tmp/f")
            assert box.run("cat f /tmp/f").stdout == "start+box" * 2
            box.close()
            assert fork.run("cat f /tmp/f").stdout == "start+fork" * 2
            assert sharing.run("cat f /tmp/f").stdout == "start+boxstart"


def test_a_fork_of_a_closed_workspace_belongs_to_the_images_user(busybox, tmp_path):
    tmp_path.chmod(0o700)
    with Sandbox(tmp_path, image=busybox, user="app") as box, box.fork() as fork:
        assert fork.run("touch f; stat -c %U:%a .").stdout == "app:700\n"
        assert fork.changes() == [Change("f", "added")]


def test_changes_are_listed_and_a_rollback_undoes_them(image, tmp_path):
    for name in ("edited", "gone"):
        (tmp_path / name).write_text("old")
    with Sandbox(tmp_path, image=image) as box:
        box.run("touch early")
        taken = box.snapshot()
        box.run("echo new >edited; rm gone; touch /tmp/new; sleep 600 >/dev/null 2>&1 &")
        since = [("/tmp/new", "added"), ("edited", "changed"), ("gone", "removed")]
        assert box.changes(taken) == since
        assert box.changes() == sorted([*since, Change("early", "added")])
        box.rollback(taken)
        assert box.changes(taken) == []
        assert box.run("cat edited gone; ls /tmp/new").stdout == "oldold"
    assert sorted(os.listdir(tmp_path)) == ["early", "edited", "gone"]
    assert {path.stat().st_uid for path in tmp_path.iterdir()} == {os.geteuid()}
    with Sandbox(image=image) as other, refused("invalid_argument", InvalidError):
        other.rollback(taken)
    taken.delete()
    with pytest.raises(ImageError) as caught:
        Sandbox(snapshot=taken)
    assert caught.value.code == "snapshot_not_found"


def test_a_snapshot_stores_only_what_changed(busybox, pinfold_home):
    def stored():
        found = [path.lstat() for path in (pinfold_home / "layers").rglob("*") if path.is_file()]
        return sum({info.st_ino: info.st_size for info in found}.values())

    with Sandbox(image=busybox) as box:
        start = stored()
        box.run("head -c 2000000 /dev/urandom >big")
        first = box.snapshot()
        box.run("head -c 1000 /dev/urandom >small")
        second = box.snapshot()
        with Sandbox(snapshot=second) as child:
            child.run("head -c 10 /dev/urandom >tiny")
            third = child.snapshot()
    assert stored() - start == 2_001_010
    for each in (first, second, third):
        each.delete()
    assert stored() == start


def test_a_chain_of_hundreds_keeps_every_change_and_leaves_nothing(busybox, pinfold_home):
    before, box = layers(pinfold_home), Sandbox(image=busybox)
    box.run("rm /bin/vi")
    for n in range(200):
        with box as parent:
            parent.run(f"echo {n} >>log; rm -f at-*; touch at-{n}")
            box = parent.fork()
    with box:
        assert box.run("ls . /bin/vi; cat log").stdout.split()[1:] == [
            *["at-199", "log"],
            *map(str, range(200)),
        ]
    assert layers(pinfold_home) == before


def test_a_killed_caller_leaves_nothing(busybox, pinfold_home):
    code = (
        "import pinfold, sys; box = pinfold.Sandbox(image=sys.argv[1]); box.run('touch /a')\n"
        "fork = box.fork(); print(flush=True); sys.stdin.read()"
    )

    def state():
        return layers(pinfold_home), set(os.listdir(pinfold_home / "run"))

    before, pipe = state(), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code, busybox], stdin=pipe, stdout=pipe) as caller:
        caller.stdout.readline()
        assert state()[0] > before[0]
        caller.kill()
    eventually(lambda: state() == before)


@pytest.mark.parametrize("user", ["root", "app"])
def test_an_export_suits_skopeo_and_runs_again(busybox, tmp_path, user):
    need(user == "root" or ids().count > 1, "there are no subordinate ids")
    (tmp_path / "work").mkdir()
    with Sandbox(tmp_path / "work", image=busybox, user=user) as box:
        box.run("echo kept >f; touch ~/own")
        box.run("rm /bin/vi; touch /roots", user="root")
        taken = box.snapshot()
    store = image_store(state_dir())
    known = {row.id for row in store.list()}
    taken.export(tmp_path / "a.tar", "team/task:1")
    taken.delete()
    assert {row.id for row in store.list()} == known
    with tarfile.open(tmp_path / "a.tar") as tar:
        assert json.load(tar.extractfile("manifest.json"))[0]["RepoTags"] == ["team/task:1"]
    skopeo("copy", f"docker-archive:{tmp_path}/a.tar", f"oci:{tmp_path}/copy:1")
    with Sandbox(image=store.import_image(f"{tmp_path}/copy", "exported").id) as box:
        seen = box.run("id -un; cat f; stat -c %U f ~/own /roots; ls /bin/vi").stdout.split()
    assert seen == [user, "kept", user, user, "root"]


def test_an_exported_workspace_leaves_the_folders_above_it_as_they_were(tmp_path):
    need(tmp_path.is_relative_to("/tmp"), "the tests' folder is not in /tmp")
    with Sandbox(tmp_path) as box:
        box.run("touch f /tmp/g")
        taken = box.snapshot()
    store = image_store(state_dir())
    with store.acquire(taken.to_image("of-host")) as lease:
        assert Path(lease.layers[-1], "tmp").stat().st_mode & 0o7777 == 0o1777
        assert Path(lease.layers[-1] + str(tmp_path), "f").exists()
    taken.delete()


def test_a_pool_gives_unused_copies_of_a_snapshot(busybox):
    with Sandbox(image=busybox) as box:
        box.run("echo ready >log")
        box.snapshot("for-pool")
    with Pool(2, snapshot="for-pool") as pool:
        for _ in range(5):
            with pool.acquire() as box:
                assert box.run("cat log; echo used >>log").stdout == "ready\n"
    Snapshot("for-pool").delete()


@pytest.mark.parametrize("damage", ["{", "[]", '{"format": "1"}'])
def test_an_unreadable_snapshot_is_named_and_hides_no_other(box, pinfold_home, damage):
    sound, damaged = box.snapshot(), box.snapshot()
    (pinfold_home / "snapshots" / damaged.id / "snapshot.json").write_text(damage)
    with pytest.warns(PinfoldWarning, match=damaged.id):
        listed = Snapshot.all()
    assert sound in listed
    assert damaged not in listed
    with pytest.raises(ImageError) as caught:
        Snapshot(damaged.id)
    assert caught.value.code == "snapshot_corrupt"
    damaged.delete()


def test_a_name_that_the_first_release_refused_is_still_caught_as_invalid():
    with pytest.raises(InvalidError) as caught:
        Snapshot("../no such")
    assert isinstance(caught.value, ImageError)
