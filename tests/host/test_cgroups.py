"""One suite for v1 and v2, on real cgroups beneath our own. `scripts/vm` runs it on v2."""

import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from pinfold.host.cgroups.discovery import find_parent
from pinfold.host.cgroups.group import Cgroup
from pinfold.host.cgroups.parent import CONTROLLERS, Parent
from pinfold.spec.errors import HostError, InvalidError, StateError
from tests.sandbox.rig import refused
from tests.support import eventually, need

MIB = 2**20
HOG = [sys.executable, "-ISc", "import sys; b'x' * (int(sys.argv[1]) << 20)"]
FORKS = """
import os, signal
made = 0
try:
    while made < 40:
        if not os.fork():
            signal.pause()
        made += 1
except BlockingIOError:
    pass
print(made, flush=True)
signal.pause()
"""


@pytest.fixture(scope="module")
def parent():
    found = find_parent(os.getpid())
    need(found.folders, f"no cgroups: {found.missing.get('pids')}")
    return found


@pytest.fixture
def make(parent):
    made = []

    def make(*controllers, using=parent, **limits):
        for name in controllers:
            need(name in using.controllers, using.missing.get(name))
        made.append(using.create(f"test-{uuid.uuid4().hex}", **limits))
        return made[-1]

    yield make
    for group in made:
        assert group.remove()


@pytest.fixture
def start():
    started = []

    def start(group, *argv):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append((group, subprocess.Popen(argv, preexec_fn=group.join, **pipes)))  # noqa: PLW1509
        return started[-1][1]

    yield start
    for group, process in started:
        group.kill()
        with process:
            process.kill()


def without(parent, *names):
    folders = {name: path for name, path in parent.folders.items() if name not in names}
    return Parent(parent.version, folders, parent.missing | dict.fromkeys(names, "Do the fix."))


def exists(group):
    return [path for path in group.folders.values() if os.path.exists(path)]


def test_a_joined_process_is_in_the_group_in_every_hierarchy(make, start):
    group = make()
    lines = start(group, "cat", "/proc/self/cgroup").stdout.read().splitlines()
    inside = [line for line in lines if "/pinfold-test-" in line]
    assert len(inside) == len(set(group.folders.values())) > 0


def test_a_memory_hog_is_killed_alone_and_counted_even_with_swap(make, start):
    group = make("memory", memory=32 * MIB)
    neighbour = start(group, "cat")
    assert start(group, *HOG, "4").wait() == 0
    assert group.events() == (0, 0)
    assert start(group, *HOG, "96").wait() == -signal.SIGKILL
    assert group.events() == (1, 0)
    assert neighbour.communicate("alive")[0] == "alive"


@pytest.mark.parametrize("limits", [{"default_pids": 10}, {"pids": 10, "default_pids": 20}])
def test_forks_past_the_limit_are_refused_and_counted(make, start, limits):
    group = make("pids", **limits)
    assert start(group, sys.executable, "-ISc", FORKS).stdout.readline() == "9\n"
    assert group.events() == (0, 1)
    assert group.usage()["pids"] == 10


def test_a_busy_process_is_throttled_by_the_cpu_limit(make, start):
    group = make("cpu", cpus=0.05)
    start(group, "sh", "-c", "while :; do :; done")
    folder = Path(group.folders["cpu"])
    eventually(lambda: "nr_throttled 0\n" not in (folder / "cpu.stat").read_text())
    quota = folder / ("cpu.cfs_quota_us" if group.version == 1 else "cpu.max")
    assert quota.read_text().split()[0] == "5000"


def test_a_cpu_limit_above_an_ancestors_is_accepted(make):
    outer = make("cpu", cpus=0.5)
    if outer.version == 2:
        Path(outer.folders["cpu"], "cgroup.subtree_control").write_text("+cpu")
    assert make(using=Parent(outer.version, outer.folders, {}), cpus=2)


def test_usage_is_read_through_plain_state(make, start):
    group = make("memory", "cpuacct")
    code = "import sys; held = b'x' * (24 << 20); print(flush=True); sys.stdin.read()"
    process = start(group, sys.executable, "-ISc", code)
    process.stdout.readline()
    copy = Cgroup.from_state(json.loads(json.dumps(group.state())))
    during = copy.usage()
    assert during["memory_bytes"] >= 24 * MIB
    assert during["pids"] == 1
    process.communicate()
    ran = sum(os.times()[2:4])  # All our children's time, give or take a tick, bounds this one's.
    after = copy.usage()
    assert 0 < after["cpu_seconds"] <= ran + 0.1
    assert after["pids"] == 0
    assert after["memory_bytes"] < during["memory_bytes"]
    # v2 has kept a peak since Linux 5.19.
    if group.version == 1 or Path(group.folders["memory"], "memory.peak").exists():
        assert after["memory_peak_bytes"] >= 24 * MIB


def test_a_frozen_process_answers_only_after_the_thaw(make, start):
    group = make("freezer")
    frozen, running = start(group, "cat"), start(make(), "cat")
    group.freeze()
    for process in (frozen, running):
        print("ping", file=process.stdin, flush=True)
    assert running.stdout.readline() == "ping\n"
    os.set_blocking(frozen.stdout.fileno(), False)
    with pytest.raises(BlockingIOError):
        os.read(frozen.stdout.fileno(), 5)
    os.set_blocking(frozen.stdout.fileno(), True)
    group.thaw()
    assert frozen.stdout.readline() == "ping\n"


def test_kill_ends_a_frozen_tree_and_leaves_the_group_usable(make, start):
    group = make("freezer")
    process = start(group, sys.executable, "-ISc", FORKS)
    assert process.stdout.readline() == "40\n"
    group.freeze()
    assert group.kill()
    assert process.stdout.read() == ""  # All 41 held the pipe.
    assert start(group, "true").wait() == 0


def test_kill_needs_no_freezer(parent, make, start):
    group = make(using=without(parent, "freezer"))
    process = start(group, sys.executable, "-ISc", FORKS)
    process.stdout.readline()
    assert group.kill()
    assert process.stdout.read() == ""


def test_a_frozen_group_with_children_is_swept_up_by_name_alone(parent, start):
    need("freezer" in parent.controllers, parent.missing.get("freezer"))
    name = f"test-{uuid.uuid4().hex}"
    group = parent.create(name)
    process = start(Parent(group.version, group.folders, {}).create("nested"), "cat")
    group.freeze()
    assert parent.locate(name).remove()
    assert process.wait() == -signal.SIGKILL
    assert not exists(group)


def test_a_removed_group_is_harmless(make):
    group = make("freezer")
    assert group.remove() and group.remove() and group.kill()
    assert group.events() == (0, 0)
    assert set(group.usage().values()) == {None}
    with refused("sandbox_closed", StateError, match="gone"):
        group.freeze()
    with refused("unsupported_host", HostError, match="cannot join"):
        group.join()


def test_a_limit_that_the_kernel_refuses_leaves_no_group(parent):
    need("pids" in parent.controllers, parent.missing.get("pids"))
    name = f"test-{uuid.uuid4().hex}"
    with refused("unsupported_host", HostError, match=r"pids\.max"):
        parent.create(name, pids=2**40)
    assert not exists(parent.locate(name))


def test_a_name_in_use_is_refused_and_its_group_kept(parent, make):
    group = make()
    with refused("unsupported_host", HostError, match="exists"):
        parent.create(os.path.basename(exists(group)[0]))
    assert len(exists(group)) == len(group.folders)


@pytest.mark.parametrize(
    ("field", "controller"), [("memory", "memory"), ("cpus", "cpu"), ("pids", "pids")]
)
def test_a_limit_that_cannot_be_had_is_an_error_with_the_fix(parent, field, controller):
    with refused("unsupported_host", HostError, match=rf"cannot limit {field}: Do the fix\."):
        without(parent, controller).create("test", **{field: 64})


def test_the_default_process_limit_is_dropped_where_it_cannot_be_had(parent, make, start):
    group = make("freezer", using=without(parent, "pids"), default_pids=10)
    assert start(group, sys.executable, "-ISc", FORKS).stdout.readline() == "40\n"
    assert group.usage()["pids"] == 41


def test_without_cgroups_a_group_does_nothing_and_says_why(monkeypatch):
    monkeypatch.setenv("PINFOLD_CGROUP", "none")
    nowhere = find_parent(os.getpid())
    assert (nowhere.controllers, set(nowhere.missing)) == ((), set(CONTROLLERS))
    group = Cgroup.from_state(nowhere.create("test", default_pids=10).state())
    group.join()
    assert not group and not group.can_freeze
    assert group.events() == (0, 0)
    assert set(group.usage().values()) == {None}
    with refused("unsupported_host", HostError, match="PINFOLD_CGROUP=none"):
        group.freeze()
    assert group.kill() and group.remove()


@pytest.mark.parametrize("name", ["", "a/b", "a\nb", "a" * 300])
def test_a_name_must_be_one_path_component(name):
    with refused("invalid_argument", InvalidError):
        Parent(0, {}, {}).create(name)


@pytest.mark.parametrize("folder", ["other", "pinfold-a/..", "pinfold.callers"])
def test_state_that_names_another_cgroup_is_refused(tmp_path, folder):
    state = {"version": 2, "folders": {"pids": f"{tmp_path}/{folder}"}, "reason": ""}
    with refused("invalid_argument", InvalidError):
        Cgroup.from_state(state)


def test_the_package_keeps_to_the_keepers_import_budget():
    source = str(Path(sys.modules["pinfold"].__file__).parents[1])
    code = f"""
import __future__, errno, os, select, sys, time
sys.path.append({source!r})
before = set(sys.modules)
import pinfold.host.cgroups.discovery
print(*[name for name in set(sys.modules) - before if not name.startswith("pinfold")])
"""
    assert subprocess.check_output([sys.executable, "-ISBc", code], text=True).split() == []
