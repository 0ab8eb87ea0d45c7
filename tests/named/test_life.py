"""When a named sandbox runs, and what it keeps when it does not."""

import gc
import json
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pinfold import ImageError, InvalidError, Pool, Sandbox, Snapshot, StateError
from pinfold.backends.local.origin import image_store
from pinfold.backends.named.backend import NamedBackend
from pinfold.backends.named.extension import Extension
from pinfold.client.blocking import twin_of
from pinfold.client.sandbox import handle_of
from pinfold.rootfs.volumes import DEFAULT_TENANT, Volumes
from pinfold.spec.sandbox import make_spec
from tests.cli.rig import descendants, is_alive
from tests.rigs.named import end, holder_of
from tests.sandbox.rig import output, read_until, refused
from tests.support import eventually


def info(name="dev"):
    return NamedBackend().open(name).info()


def daemon_of(name="dev"):
    return holder_of(f"{NamedBackend().open(name).folder}/socket")


@pytest.fixture(params=["host", "image"])
def root(request):
    return {} if request.param == "host" else {"image": request.getfixturevalue("busybox")}


def test_its_files_and_settings_are_there_when_it_is_entered_again(root):
    with Sandbox(name="dev", env={"WHO": "me"}, **root) as box:
        output(box, "echo 1 >~/a; echo 2 >/tmp/b; echo 3 >c; chmod 700 c; ln -s c d")
        changes = box.changes()
    assert info().state == "stopped"
    with Sandbox(name="dev") as again:
        assert again.id == box.id
        assert output(again, "echo $WHO $(cat ~/a /tmp/b d) $(stat -c %a c)") == "me 1 2 3 700\n"
        assert again.changes() == changes and len(changes) == 4


def test_stopping_leaves_each_file_where_it_lies_and_fsync_works(busybox):
    def inodes():
        return {p: p.stat().st_ino for p in Path(NamedBackend().open("dev").folder).rglob("big")}

    with Sandbox(name="dev", image=busybox) as box, Sandbox(image=busybox) as plain:
        output(box, "echo data >/big")
        before = inodes()
        if " overlay " in (mounts := output(plain, "cat /proc/mounts")):
            assert "volatile" in mounts
        assert "volatile" not in output(box, "cat /proc/mounts")
    Sandbox(name="dev").close()
    assert inodes() == before and len(before) == 1


def test_it_stops_when_the_last_client_leaves_however_that_goes():
    code = "import pinfold, sys; b = pinfold.Sandbox(name='dev'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as first:
        first.stdout.readline()
        second, third = Sandbox(name="dev"), Sandbox.open("dev")
        first.kill()
    second.close()
    assert third.run("true").ok and info().state == "running"
    del third
    gc.collect()
    eventually(lambda: info().state == "stopped")


def test_clients_that_come_at_once_get_one_sandbox():
    def visit(number):
        with Sandbox(name="dev") as box:
            box.files.write(f"n{number}", "")
            return box.id

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(visit, range(12)))) == 1
    with Sandbox.open("dev") as box:
        assert len(box.files.list()) == 12
    assert len(os.listdir(os.path.dirname(handle_of(twin_of(box)).folder))) == 2  # And `names`.


def test_stop_lets_every_process_end_cleanly_and_kills_one_that_will_not():
    with Sandbox(name="dev") as box:
        polite = (
            "trap 'echo saved >~/saved; exit' TERM; echo up; while sleep 0.01; do :; done; sleep 5"
        )
        output(box, f'setsid sh -c "{polite}" >~/up 2>&1 &')
        eventually(lambda: box.run("test -s ~/up").ok)
        shell = box.terminal()
        box.pause()
        box.stop(timeout=600)
        with pytest.raises(StateError):
            shell.write("x")
    with Sandbox(name="dev") as box:
        assert output(box, "cat ~/saved") == "saved\n"
        read_until(iter(box.start("trap '' TERM; echo up; sleep 600")), b"up")
        box.stop(timeout=0.05)
    assert info().state == "stopped"


def test_another_clients_stop_is_explained():
    with Sandbox(name="dev") as box:
        Sandbox.open("dev").stop(timeout=0)
        with refused("sandbox_stopped", StateError):
            box.run("true")


@pytest.mark.parametrize("victim", ["daemon", "keeper", "both"])
def test_a_kill_loses_no_file(victim, root):
    box = Sandbox(name="dev", **root)
    output(box, "echo kept >/tmp/file")
    process = box.start("sleep 600")
    daemon = daemon_of()
    family = descendants(daemon)
    keeper = next(iter(family))
    for pid in {"daemon": [daemon], "keeper": [keeper], "both": [keeper, daemon]}[victim]:
        end(pid, signal.SIGKILL)
    with refused("sandbox_lost", StateError):
        process.wait()
    eventually(lambda: info().state == "stopped")
    assert info().status["error"]
    with Sandbox(name="dev") as again:
        assert output(again, "cat /tmp/file") == "kept\n"
    box.close()
    eventually(lambda: not any(map(is_alive, family)))


def test_a_daemon_that_is_told_to_end_stops_its_sandboxes_first():
    Sandbox(name="dev").detach()
    end(daemon_of())
    assert (info().state, info().status["error"]) == ("stopped", "")


def test_the_daemon_exits_once_nothing_runs():
    with Sandbox(name="dev"):
        daemon = daemon_of()
    eventually(lambda: not is_alive(daemon))


def test_a_rollback_and_a_fork_last_and_need_no_snapshot_afterwards(root, state):
    with Sandbox(name="dev", **root) as box:
        output(box, "echo 1 >/tmp/n")
        taken = box.snapshot()
        output(box, "echo 2 >/tmp/n")
    backend = NamedBackend()
    backend.fork(backend.open("dev"), "copy")
    backend.open("dev").rollback(taken)
    assert (info().state, info("copy").state) == ("stopped", "created")
    taken.delete()
    subprocess.run([sys.executable, "-m", "pinfold", "gc"], check=True, capture_output=True)
    layers = {
        name for each in ("dev", "copy") for name in info(each).stored["base"]["trees"]["root"]
    }
    for name, number in (("dev", "1\n"), ("copy", "2\n")):
        box = Sandbox.open(name)
        assert output(box, "cat /tmp/n") == number
        box.remove()
    assert layers.isdisjoint(os.listdir(f"{state}/layers"))
    assert os.listdir(f"{state}/sandboxes") == ["names"] and not os.listdir(
        f"{state}/sandboxes/names"
    )


def test_its_image_and_its_volumes_stay_for_as_long_as_it_does(busybox, state):
    store, volumes = image_store(state), Volumes(state)
    box = Sandbox(name="dev", image=busybox, volumes=["lasting:/data"])
    box.close()
    assert f"sandbox:{box.id}" in store.holds()
    with refused("volume_in_use", StateError):
        volumes.remove(DEFAULT_TENANT, "lasting")
    box.remove()
    assert f"sandbox:{box.id}" not in store.holds()
    volumes.remove(DEFAULT_TENANT, "lasting")


@pytest.mark.parametrize(
    "wrong", [{"ro": ["/no/such/path"]}, {"image": "sha256:" + "0" * 64}, {"snapshot": "none"}]
)
def test_a_creation_that_fails_leaves_nothing(wrong, state):
    with pytest.raises((InvalidError, ImageError)):
        Sandbox(name="dev", **wrong)
    assert NamedBackend().list() == [] and not list(Path(state).glob("sandboxes/*/*"))


@pytest.mark.parametrize("name", ["", "../x", "a b", ".a", "-a", "é", "a" * 256, 7])
def test_a_name_is_checked(name):
    with refused("name_invalid", InvalidError):
        Sandbox(name=name)


def test_a_pool_has_no_name():
    with pytest.raises(InvalidError, match="name"):
        Pool(1, name="dev")


def test_only_its_owner_can_reach_its_files_or_its_socket(state):
    with Sandbox(name="dev"):
        for top in ("sandboxes", "daemons"):
            assert stat.S_IMODE(os.stat(f"{state}/{top}").st_mode) == 0o700


def test_no_sandbox_sees_a_named_ones_files_or_the_daemons_socket(state):
    with Sandbox(name="dev"), Sandbox(ro=[os.path.dirname(state)], tools=False) as other:
        assert os.listdir(f"{state}/daemons")
        assert output(other, f"ls -A {state}") == ""


def test_a_link_in_place_of_its_workspace_is_not_followed(tmp_path):
    (work := tmp_path / "work").mkdir()
    (private := tmp_path / "private").mkdir()
    Sandbox(work, name="dev").close()
    work.rmdir()
    work.symlink_to(private)
    with refused("bad_mount", InvalidError):
        Sandbox(name="dev")
    work.unlink()
    Snapshot(NamedBackend().open("dev").snapshot(None).id).delete()  # Its own files are in reach.
    work.mkdir()
    Sandbox(name="dev").close()


def test_a_record_that_is_damaged_or_too_new_is_left_alone_and_hides_no_other():
    for name in ("dev", "other"):
        Sandbox(name=name).close()
    record = Path(NamedBackend().open("dev").folder, "sandbox.json")
    whole = record.read_text()
    for text, code in (("{", "sandbox_corrupt"), (json.dumps({"format": 2}), "store_too_new")):
        record.write_text(text)
        with refused(code, StateError):
            Sandbox(name="dev")
        with pytest.warns(UserWarning, match="left out"):
            assert [each.name for each in NamedBackend().list()] == ["other"]
        subprocess.run([sys.executable, "-m", "pinfold", "gc"], check=True, capture_output=True)
    record.write_text(whole)
    record.with_name("status.json").write_text("")
    assert info().state == "stopped"
    Sandbox(name="dev").close()


def container(command, **definition):
    entrypoint = {"command": ["sh", "-c", command], "ends": True, "stop_signal": signal.SIGUSR1}
    return NamedBackend().create(make_spec(), name="dev", entrypoint=entrypoint, **definition)


def launch(handle):
    handle.start()
    handle.detach(entrypoint=True)
    handle.close()


def test_an_entrypoint_can_end_its_sandbox_and_has_its_own_stop_signal():
    handle = container("trap 'echo bye >&2; exit 7' USR1; echo up; while :; do sleep 0.01; done")
    handle.store()
    assert info().state == "created"
    with refused("name_taken", StateError):
        container("true").store()
    launch(handle)
    following = handle.output(follow=True)
    assert next(following)[:2] == ("stdout", b"up\n")
    handle.stop(600)
    assert [piece[:2] for piece in following] == [("stderr", b"bye\n")]
    assert handle.wait()["exit_code"] == 7


def test_one_can_be_renamed_and_remove_itself():
    handle = container("exit 3", auto_remove=True)
    handle.store()
    handle.update(name="other")
    with refused("sandbox_not_found", StateError):
        NamedBackend().open("dev")
    launch(NamedBackend().open("other"))
    eventually(lambda: NamedBackend().list() == [])


def test_only_pinfolds_own_code_runs_in_the_daemon():
    own = f"{Extension.__module__}:Extension"
    launch(container("true", extensions={own: None}))
    handle = NamedBackend().open("dev")
    handle.wait()
    handle.update(extensions={"os:system": None})
    with pytest.raises(InvalidError, match="no part of Pinfold"):
        handle.start()
