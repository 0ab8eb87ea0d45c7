import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from pinfold import HostError, Sandbox, StateError
from pinfold.backends.local import hosting
from tests.support import eventually, need


@pytest.fixture(scope="module")
def cgroups():
    try:
        Sandbox(memory="64Mi", pids=64, cpus=1).close()
    except HostError as error:
        need(False, str(error))


@pytest.fixture(scope="module")
def neighbour(busybox):
    with Sandbox(image=busybox) as box:
        yield box


@pytest.mark.parametrize(
    ("limit", "hog", "cause"),
    [
        ({"memory": "64Mi"}, "dd if=/dev/zero of=/dev/null bs=300M count=1", "out_of_memory"),
        ({"pids": 32}, "for n in $(seq 200); do sleep 60 & done; wait", "too_many_processes"),
        ({"disk": "8Mi"}, "head -c 64000000 /dev/zero >/big", "disk_full"),
        ({"disk": "8m"}, "for n in $(seq 64); do head -c 1000000 /dev/zero >$n; done", "disk_full"),
    ],
    ids=["memory", "processes", "one file", "many files"],
)
def test_a_hog_ends_with_its_cause_and_harms_nobody(busybox, cgroups, neighbour, limit, hog, cause):
    with Sandbox(image=busybox, **limit) as box:
        process = box.start(hog)
        assert neighbour.run("echo here").stdout == "here\n"
        assert process.wait().cause == cause
        assert box.run("rm -f /big ./*").ok
        assert box.run("echo next >f; cat f").stdout == "next\n"
        assert neighbour.run("true").ok


def test_a_deletion_elsewhere_on_the_disk_does_not_hide_a_hog(busybox, tmp_path):
    with open(tmp_path / "ballast", "wb") as ballast:
        os.posix_fallocate(ballast.fileno(), 0, 50_000_000)
    with Sandbox(image=busybox, disk="1Mi") as box:
        (tmp_path / "ballast").unlink()
        assert box.run("for n in 1 2 3; do head -c 600000 /dev/zero >$n; done").cause == "disk_full"


def test_a_process_limit_applies_unasked(cgroups, box):
    counter = box._twin._handle.instance.machine.cgroup.counter_files()["too_many_processes"]
    with open(os.path.join(os.path.dirname(counter), "pids.max")) as file:
        assert file.read() == "4096\n"


def test_a_servers_sandbox_competes_for_the_cpu_as_one_even_without_a_limit(cgroups):
    handle = hosting.create(tools=False)
    handle.start()
    with closing(handle):
        machine = handle.instance.machine
        members = Path(machine.cgroup.folders["cpu"], "cgroup.procs").read_text().split()
        assert str(machine.pid) in members


def test_programs_count_as_many_cpus_as_the_limit(cgroups):
    with Sandbox(cpus="500m") as box:
        counts = box.run("nproc; getconf _NPROCESSORS_ONLN; grep -c ^processor /proc/cpuinfo")
    assert counts.stdout.split() == ["1", "1", "1"]


def check_usage_and_pause(image):
    with Sandbox(image=image) as box:
        before = box.usage()
        box.run("head -c 3000000 /dev/zero >/file")
        box.start("dd if=/dev/zero bs=30M count=1 | sleep 600")
        eventually(lambda: box.usage().memory_bytes > before.memory_bytes + 20_000_000)
        box.start("while :; do echo >>/ticks; done")
        eventually(lambda: box.usage().cpu_seconds > before.cpu_seconds)
        now = box.usage()
        assert now.pids >= before.pids + 3
        assert now.disk_bytes >= before.disk_bytes + 3_000_000
        eventually(lambda: box.rootfs.exists("/ticks"))

        box.pause()
        with pytest.raises(StateError) as caught:
            box.run("true")
        assert caught.value.code == "sandbox_paused"
        taken = box.snapshot()
        Sandbox(image=image).close()  # Time in which it would have ticked.
        assert box.changes(taken) == []
        box.resume()
        eventually(lambda: box.changes(taken))
        taken.delete()
        box.pause()  # Closing must work from here too.


def test_use_is_reported_and_a_pause_stops_everything(busybox):
    check_usage_and_pause(busybox)


def test_without_cgroups_those_still_work_and_a_limit_is_refused(busybox):
    code = (
        "import pinfold, pytest, sys, tests.sandbox.test_limits as t\n"
        "t.check_usage_and_pause(sys.argv[1])\n"
        "with pytest.raises(pinfold.HostError): pinfold.Sandbox(memory='64Mi')"
    )
    root = __file__.removesuffix("tests/sandbox/test_limits.py")
    env = os.environ | {"PINFOLD_CGROUP": "none"}
    subprocess.run([sys.executable, "-c", code, busybox], env=env, cwd=root, check=True)
