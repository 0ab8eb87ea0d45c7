"""Finding a place for cgroups. Each real case is a process started in a cgroup laid out for it."""

import json
import os
import shlex
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from pinfold.host.cgroups import systemd
from pinfold.host.cgroups.discovery import find_parent
from pinfold.host.cgroups.group import LEAF, Cgroup
from pinfold.host.cgroups.mounts import UNIFIED, Hierarchies
from tests.support import eventually, need, need_program

# Plays the caller, whose child plays the keeper. It proves its place by joining a cgroup there.
PROBE = """
import json, os, sys
sys.path.append(sys.argv[1])
from pinfold.host.cgroups.discovery import diagnose
from pinfold.host.cgroups.discovery import find_parent

def own():
    return open("/proc/self/cgroup").read()

def in_child(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

def keeper():
    parent = find_parent(os.getppid())
    group = parent.create(f"probe-{os.getpid()}", default_pids=10)
    in_child(group.join)
    assert group.remove()
    report = {"folders": parent.folders, "missing": parent.missing, "foreseen": foreseen}
    print(json.dumps(report | {"moved": own() != before}), flush=True)

for _ in range(int(sys.argv[2])):
    before = own()
    foreseen = sorted(diagnose().missing)
    assert own() == before
    in_child(keeper)
"""


def mount(root, point, options):
    kind = "cgroup" if options else "cgroup2"
    return f"30 20 0:30 {root} {point} rw shared:9 - {kind} cgroup rw,{options or 'nsdelegate'}\n"


def test_a_hybrid_host_uses_v1_and_co_mounted_controllers_share_a_folder():
    trees = Hierarchies(
        "3:cpu,cpuacct:/a:b\n2:cpuset:/\n1:name=systemd:/x\n0::/x\n",
        mount("/", "/sys/fs/cgroup/unified", "")
        + mount("/", "/sys/fs/cgroup/cpuset", "cpuset")
        + mount("/", "/sys/fs/cgroup/cpu,cpuacct", "cpu,cpuacct"),
    )
    assert trees.version == 1
    assert trees.folder("cpu") == trees.folder("cpuacct") == "/sys/fs/cgroup/cpu,cpuacct/a:b"
    assert trees.folder("memory") is None


def test_a_v1_hierarchy_without_limits_does_not_hide_v2():
    assert Hierarchies("1:net_cls:/\n0::/\n", "").version == 2
    assert Hierarchies("", "").version == 0


@pytest.mark.parametrize(
    ("own", "mounts", "folder"),
    [
        ("/docker/1f", [("/docker/1f", "/sys/fs/cgroup")], "/sys/fs/cgroup"),
        ("/docker/1f/job", [("/docker/1f", "/sys/fs/cgroup")], "/sys/fs/cgroup/job"),
        ("/docker/1f2", [("/docker/1f", "/sys/fs/cgroup")], None),
        ("/../sibling", [("/", "/sys/fs/cgroup")], None),
        ("/", [("/../..", "/sys/fs/cgroup")], None),
        ("/a", [("/", "/sys/fs/cgroup"), ("/a", "/sys/fs/cgroup")], "/sys/fs/cgroup"),
        ("/a", [("/", "/host/cgroup"), ("/", "/sys/fs/cgroup")], "/sys/fs/cgroup/a"),
        ("/a\\x2db/c", [(r"/a\134x2db", r"/my\040groups")], "/my groups/c"),
    ],
)
def test_our_folder_is_our_path_less_the_root_of_a_mount_that_shows_it(own, mounts, folder):
    trees = Hierarchies(f"0::{own}\n", "".join(mount(*entry, "") for entry in mounts))
    assert trees.folder(UNIFIED) == folder


@pytest.fixture
def arena():
    """An empty cgroup, as if delegated to us."""
    parent = find_parent(os.getpid())
    need("pids" in parent.controllers, parent.missing.get("pids"))
    group = parent.create(f"test-{uuid.uuid4().hex}")
    if parent.version == 2 and systemd.is_running():
        os.setxattr(group.folders["pids"], "user.delegate", b"1")
    yield group
    assert group.remove()


@pytest.fixture
def v2(arena):
    if arena.version != 2:
        pytest.skip("this machine has cgroup v1: use scripts/vm")
    return Path(arena.folders["pids"])


@pytest.fixture
def stranger(arena):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=arena.join) as process:  # noqa: PLW1509
        yield process


def probe(group, *wrapper, named="", keepers=1):
    source = Path(sys.modules["pinfold"].__file__).parents[1]
    argv = [*wrapper, sys.executable, "-ISc", PROBE, source, str(keepers)]
    env = os.environ | {"PINFOLD_CGROUP": str(named)}
    output = subprocess.check_output(argv, preexec_fn=group.join if group else None, env=env)
    reports = [json.loads(line) for line in output.splitlines()]
    for report in reports:
        assert report["foreseen"] == sorted(report["missing"]), "diagnose() was wrong"
    return reports[0] if keepers == 1 else reports


def after(script, *namespaces):
    """A wrapper that first runs `script` in new namespaces."""
    if os.geteuid() != 0:
        pytest.skip("this case is root's")
    unshare = [need_program("unshare"), "--mount", *namespaces]
    return [*unshare, "sh", "-ec", f'{script}\n"$@"', "sh"]


def test_the_parent_is_our_own_cgroup(arena):
    assert probe(arena)["folders"]["pids"] == arena.folders["pids"]


def test_a_mount_that_starts_at_our_own_cgroup_is_followed(arena):
    own = shlex.quote(arena.folders["pids"])
    report = probe(arena, *after(f"mount --bind {own} /sys/fs/cgroup"))
    assert report["folders"]["pids"] == "/sys/fs/cgroup"


def test_a_read_only_cgroup_mount_is_named_with_the_fix(arena):
    own = shlex.quote(arena.folders["pids"])
    report = probe(arena, *after(f"mount -t tmpfs run /run; mount --bind -o ro {own} {own}"))
    assert "read-only" in report["missing"]["pids"]
    assert "--privileged" in report["missing"]["pids"]


def test_a_machine_with_no_cgroup_mount_is_told_to_mount_one(arena):
    report = probe(arena, *after("umount --recursive /sys/fs/cgroup"))
    assert report["folders"] == {}
    assert "Mount one" in report["missing"]["pids"]


def test_a_named_cgroup_is_used_and_nobody_moves(arena):
    controller = "pids" if arena.version == 1 else UNIFIED
    lines = subprocess.check_output(["cat", "/proc/self/cgroup"], preexec_fn=arena.join, text=True)
    report = probe(None, named=Hierarchies(lines, "").own[controller])
    assert report["folders"]["pids"] == arena.folders["pids"]
    assert not report["moved"]


def test_a_named_cgroup_that_is_not_there_is_not_replaced_by_another(arena):
    report = probe(arena, named=f"/pinfold-absent-{uuid.uuid4().hex}")
    assert report["folders"] == {}
    assert "pinfold-absent" in report["missing"]["pids"]


def test_a_named_cgroup_may_be_given_as_a_folder_but_must_be_empty(v2, arena):
    assert probe(None, named=v2)["folders"]["pids"] == str(v2)
    (v2 / "busy").mkdir()
    report = probe(Cgroup(2, {"pids": str(v2 / "busy")}), named=v2 / "busy")
    assert "holds processes" in report["missing"]["pids"]


def test_the_callers_family_moves_to_one_leaf_that_later_keepers_share(v2, arena):
    family = ["sh", "-c", '"$@"; exit', "sh"]
    first, second = probe(arena, *family, keepers=2)
    assert first["folders"] == second["folders"]
    assert first["folders"]["pids"] == str(v2)
    assert (first["moved"], second["moved"]) == (True, False)
    assert [path.name for path in v2.iterdir() if path.is_dir()] == [LEAF]


def test_another_program_in_our_cgroup_is_never_moved(v2, arena, stranger):
    report = probe(arena)
    assert (v2 / "cgroup.procs").read_text().split() == [str(stranger.pid)]
    assert report["folders"].get("pids") != str(v2)
    if not systemd.is_running():
        assert "PINFOLD_CGROUP" in report["missing"]["pids"]


def container(folder):
    """A wrapper whose PID 1 is in `folder` beside another program, without systemd."""
    enter = f"echo 0 >{shlex.quote(str(folder))}/cgroup.procs"
    mounts = "mount -t tmpfs run /run; umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup"
    inner = after(f"{mounts}; sleep 600 >/dev/null &", "--cgroup")
    return [*after(enter, "--pid", "--fork", "--mount-proc"), *inner]


def test_root_in_a_container_rearranges_the_containers_cgroup(v2):
    assert probe(None, *container(v2))["folders"]["pids"] == "/sys/fs/cgroup"
    assert (v2 / LEAF).is_dir()


def test_a_cgroup_shared_with_processes_outside_the_container_is_left_alone(v2, stranger):
    assert "holds other programs" in probe(None, *container(v2))["missing"]["pids"]
    assert not (v2 / LEAF).exists()


def test_a_controller_that_is_not_delegated_costs_only_its_own_limit(v2):
    (v2 / "cgroup.subtree_control").write_text("+pids")
    (v2 / "inner").mkdir()
    report = probe(None, named=v2 / "inner")
    assert sorted(report["missing"]) == ["cpu", "memory"]
    assert "`cpu` controller is not delegated" in report["missing"]["cpu"]
    assert report["folders"]["pids"] == str(v2 / "inner")


def test_systemd_gives_the_keeper_a_scope_that_ends_with_it(v2, arena, stranger):
    if not systemd.is_running():
        pytest.skip("systemd is not running: use scripts/vm --systemd")
    need(systemd.obstacle() is None, systemd.obstacle())
    scope = Path(probe(arena)["folders"]["pids"])
    assert scope.match("pinfold-keeper-*.scope")
    eventually(lambda: not scope.exists())
