import json
import subprocess

import pytest

from pinfold import HostError, Sandbox
from pinfold.cli.doctor import _image_trial
from pinfold.host.capacity import fitting
from pinfold.host.cgroups import files
from pinfold.host.doctor import Facts, _capacity, judge
from pinfold.host.ids import Ids
from pinfold.rootfs import planner
from tests.cli.rig import PINFOLD
from tests.sandbox.rig import refused
from tests.support import need, need_program

HEALTHY = Facts(
    kernel="6.8.0-45-generic",
    root=False,
    bwrap="/usr/bin/bwrap",
    version="bubblewrap 0.10.0",
    namespace_trial="",
    proc_trial="",
    switches={"user.max_user_namespaces": "63000", "kernel.unprivileged_userns_clone": ""},
    apparmor_restricts=False,
    container=None,
)
BLOCKED = {"namespace_trial": "bwrap: not permitted", "proc_trial": "bwrap: not permitted"}
NEEDED = {"direct_trial": "the kernel has no mount_setattr"}
NO_PROC = {"proc_trial": "bwrap: Can't mount proc"}


@pytest.mark.parametrize(
    "facts",
    [
        {},
        {"container": "Docker"},
        {"apparmor_restricts": True},
        {"apparmor_restricts": True, "root": True},
    ],
)
def test_a_machine_that_works_gets_no_advice(facts):
    assert {(f.status, f.fix) for f in judge(HEALTHY._replace(**facts))} == {("ok", "")}


@pytest.mark.parametrize(
    ("facts", "name", "fix"),
    [
        ({"kernel": "5.4.0"}, "kernel", "5.11"),
        (NEEDED | {"bwrap": None}, "bubblewrap", "apt install bubblewrap"),
        (NEEDED | {"version": "bubblewrap 0.4.1"}, "bubblewrap", "0.6 or later"),
        (
            BLOCKED | {"switches": {"kernel.unprivileged_userns_clone": "0"}},
            "user namespaces",
            "sysctl -w kernel.unprivileged_userns_clone=1",
        ),
        (
            BLOCKED | {"switches": {"user.max_user_namespaces": "0"}, "container": "Docker"},
            "user namespaces",
            "sysctl -w user.max_user_namespaces=",
        ),
        (
            {"switches": {"kernel.unprivileged_userns_clone": "0"}, "root": True},
            "user namespaces",
            "sysctl -w kernel.unprivileged_userns_clone=1",
        ),
        (
            BLOCKED | {"switches": {"user.max_user_namespaces": "0"}, "apparmor_restricts": True},
            "user namespaces",
            "sysctl -w user.max_user_namespaces=",
        ),
        (BLOCKED, "user namespaces", "--userns"),
        (BLOCKED | {"apparmor_restricts": True}, "AppArmor", "pinfold setup"),
        (BLOCKED | {"container": "Docker"}, "container", "seccomp=unconfined"),
        (
            NO_PROC | {"container": "Docker"},
            "container",
            "with --security-opt systempaths=unconfined.",
        ),
        (NO_PROC | {"container": "Podman"}, "container", "with --security-opt unmask=ALL."),
        (NO_PROC | {"container": "Kubernetes"}, "container", "procMount: Unmasked"),
    ],
)
def test_each_fault_gets_one_narrow_fix(facts, name, fix):
    (finding,) = [f for f in judge(HEALTHY._replace(**facts)) if f.fix]
    assert (finding.name, finding.status) == (name, "failure")
    assert fix in finding.fix


@pytest.mark.parametrize(
    "facts",
    [
        {"apparmor_restricts": True, "keeper_trial": "Permission denied"},
        {"capability_trial": "chroot: Operation not permitted"},
        {"capability_trial": "chroot: Operation not permitted", "root": True},
        {"old_profile": True},
    ],
)
def test_apparmor_is_only_a_warning_where_a_plain_sandbox_starts(facts):
    (finding,) = [f for f in judge(HEALTHY._replace(**facts)) if f.fix]
    assert (finding.name, finding.status) == ("AppArmor", "warning")
    assert "pinfold setup" in finding.fix


def test_this_machine_passes(user):
    found = {f["name"]: f["status"] for f in json.loads(user.pinfold("doctor", "--json").stdout)}
    assert found.keys() >= {
        "bubblewrap",
        "user namespaces",
        "AppArmor",
        "subordinate ids",
        "cgroups",
        "container",
    }
    assert found["sandbox"] != "failure"
    assert found["images"] == "ok"
    assert "pinfold-doctor" not in user.pinfold("image", "ls").stdout


# Each is done in namespaces of the test's own, and so changes nothing on the machine.
FAULTS = {
    "user namespaces": "echo 0 >/proc/sys/user/max_user_namespaces",
    "container": "mount --bind /dev/null /proc/uptime",
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_failed_launch_gives_the_fix_that_doctor_gives(user, name):
    private = [need_program("unshare"), "--user", "--map-root-user", "--mount"]
    need(subprocess.run([*private, "true"]).returncode == 0, "unshare may not make namespaces")
    broken = [*private, "bash", "-ec", FAULTS[name] + '; exec "$@"', "-", *PINFOLD]
    env = {"PINFOLD_HOME": user.tmp / "state"}
    findings = json.loads(user.call(*broken, "doctor", "--json", status=1, env=env).stdout)
    (finding,) = [f for f in findings if f["name"] == name]
    assert finding["status"] == "failure"
    said = user.call(*broken, "run", "true", status=125, env=env).stderr
    assert finding["fix"]
    assert finding["fix"] in said
    assert "Traceback" not in said


def test_without_bubblewrap_only_the_runtimes_that_need_it_are_refused(user):
    private = [need_program("unshare"), "--user", "--map-root-user", "--mount", "bash", "-ec"]
    hide = 'for f in $(type -ap bwrap); do mount --bind /dev/null $f; done; exec "$@"'
    lacking, env = [*private, hide, "-", *PINFOLD], {"PINFOLD_HOME": user.tmp / "state"}
    findings = json.loads(user.call(*lacking, "doctor", "--json", env=env).stdout)
    assert {f["name"]: f["status"] for f in findings}["bubblewrap"] == "warning"
    assert user.call(*lacking, "run", "echo", "ran", env=env).stdout == "ran\n"
    said = user.call(*lacking, "run", "--runtime", "bubblewrap", "true", status=125, env=env).stderr
    assert "apt install bubblewrap" in said


def test_an_image_whose_root_gets_no_capability_fails_by_name_and_in_doctor(busybox, monkeypatch):
    monkeypatch.setattr(planner, "IMAGE_CAPABILITIES", "")
    assert _image_trial().status == "warning"
    if Ids().count > 1:  # With one id it starts, and only its commands notice.
        with refused("launch_failed", HostError, "root has no capabilities"):
            Sandbox(image=busybox)


def test_the_tightest_limit_on_the_number_of_sandboxes_is_named(monkeypatch):
    def number(path, key=None):
        return 77 if path == "/proc/sys/user/max_net_namespaces" else real(path, key)

    real = files.number
    assert "77" not in _capacity().detail.split()
    monkeypatch.setattr(files, "number", number)
    wall = "about 77 idle sandboxes, bounded by the sysctl user.max_net_namespaces"
    assert wall in _capacity().detail


def test_each_sandbox_takes_more_memory_among_thousands():
    assert [fitting(kib) for kib in (0, 23_000, 6100 * 3210)] == [0, 10, 6110]
