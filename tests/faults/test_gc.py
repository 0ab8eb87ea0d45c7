"""`pinfold gc`, and small cases of what the faults lane found."""

import errno
import json
import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pinfold import HostError, Sandbox, Snapshot
from pinfold.backends.local import instance as instances
from pinfold.backends.local.origin import image_store
from pinfold.host import wire
from pinfold.host.keeper_client import keeper, owner
from pinfold.protocol import ops
from pinfold.runtimes import base
from pinfold.trees.remove import remove_tree
from tests.rigs.images import busybox_rootfs
from tests.sandbox.rig import instance, output, refused
from tests.support import eventually

CRASH = """
import os, signal, sys
from pinfold import Sandbox
from pinfold.host import wire
from pinfold.host.keeper_client import keeper
box = Sandbox(sys.argv[1], tools=False)
box.run("git init -q new && git -C new config core.fsmonitor x")
fork = box.fork()
box.pause()
print(keeper().pid, *box._twin._handle.instance.machine.cgroup.folders.values(), flush=True)
for pid in (keeper().pid, os.getpid()):
    os.kill(pid, signal.SIGKILL)
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PINFOLD_HOME", str(path := tmp_path / "home"))
    yield path
    for stored in ("images", "layers"):
        owner(remove_tree, str(path / stored))


def gc(*flags):
    command = [sys.executable, "-m", "pinfold", "gc", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_gc_removes_what_a_crash_left_and_nothing_that_is_in_use(home, tmp_path):
    subprocess.run(["git", "init", "-q", work := tmp_path / "work"], check=True)
    store = image_store(str(home))
    store.import_image(str(busybox_rootfs()), "busybox")
    with Sandbox(image="busybox") as box:
        box.files.write("file", "kept")
        snapshot, doomed, fork = box.snapshot(), box.snapshot(), box.fork()
        crash = subprocess.run([sys.executable, "-c", CRASH, work], capture_output=True, text=True)
        assert crash.returncode == -signal.SIGKILL, crash.stderr
        pid, *groups = crash.stdout.split()
        eventually(lambda: not os.path.exists(f"/proc/{pid}/fd/0"))
        (home / f"snapshots/{doomed.id}/snapshot.json").unlink()  # A deletion, cut short.
        (home / "images/partial" / ("0" * 64)).write_bytes(b"12345")
        (home / "runtime/new-half").mkdir()

        found = json.loads(gc("--json"))
        assert "new/.git/config appeared" in found.pop("notices")[0]
        assert found.pop("layers") >= 1
        assert found == {"folders": 4, "holds": 1, "image_bytes": 5, "problems": []}
        assert not any(map(os.path.exists, groups))
        assert os.listdir(home / "run") == [os.path.basename(keeper().folder)]
        assert gc() == "Nothing to remove\n"
        with fork, Sandbox(snapshot=snapshot) as restored:
            assert [output(each, "cat file") for each in (box, fork, restored)] == ["kept"] * 3
    snapshot.delete()
    assert not os.listdir(home / "layers") and not store.holds()


def test_a_snapshot_never_exists_without_a_hold_on_its_image(busybox, pinfold_home, monkeypatch):
    def full(*_):
        raise HostError("the disk is full")

    before = Snapshot.all()
    monkeypatch.setattr(type(image_store(str(pinfold_home))), "hold", full)
    with Sandbox(image=busybox) as box, refused("unsupported_host", HostError):
        box.snapshot()
    assert Snapshot.all() == before


def test_a_snapshot_can_be_deleted_with_no_room_on_the_disk(box, monkeypatch):
    def full():
        raise HostError("the disk is full")

    snapshot = box.snapshot()
    with monkeypatch.context() as patched:
        patched.setattr("pinfold.keeper.scratch.new", full)
        snapshot.delete()
    assert snapshot not in Snapshot.all()


def test_a_launch_does_not_wait_for_execd_once_the_keeper_is_dead(box, monkeypatch):
    """bubblewrap's child may outlive it, and keep execd's socket open."""
    silent, running = ops.EXEC({"shell": "sleep 99", "stdio": ["null"] * 3}), instance(box)
    lease, keepers_end = socket.socketpair()
    keepers_end.close()
    with lease, monkeypatch.context() as patched, refused("sandbox_lost", match="keeper"):
        patched.setattr(instances, "_PATIENCE", 3600)
        patched.setattr(ops, "SETUP", lambda _: silent)
        patched.setattr(running.machine, "setup", lambda fields: (fields, {}))
        patched.setattr(running.machine, "_lease", lease)
        patched.setattr(running, "_take_baselines", lambda: None)
        patched.setattr(running, "_end", lambda: None)
        running._greet({})


def test_a_launcher_that_is_killed_before_it_reports_gives_an_error(tmp_path, monkeypatch):
    lease, keepers_end = socket.socketpair()
    monkeypatch.setattr(base, "keeper", lambda: SimpleNamespace(ask=lambda *_: lease))
    with lease, keepers_end, refused("sandbox_lost", match="killed"):
        wire.send(keepers_end, ("ok", None))
        keepers_end.shutdown(socket.SHUT_WR)
        base.Machine.launch({"scratch": str(tmp_path / "gone")}, {}, {})


@pytest.mark.parametrize("call", ["mknod", "link"])
def test_a_fork_on_a_full_disk_gives_our_error(box, monkeypatch, call):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, call, full)
    with refused("disk_full"):
        box.fork()
