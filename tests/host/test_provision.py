"""What `pinfold setup` would do. It does it only in tests/machines/apparmor.py, in a guest."""

import os
import re
import shutil
import subprocess

import pytest

from pinfold.host import apparmor, ids
from pinfold.host.provision import Needs, script_of, steps
from tests.cli.rig import write

EVERYTHING = Needs(1000, "apt-get", (True,) * 4, 165536, True, True, True, True)


def test_a_machine_that_lacks_nothing_gets_no_step():
    assert steps(Needs(1000, "apt-get")) == []
    assert script_of([]) == "# There is nothing to do.\n"


@pytest.mark.parametrize(
    ("need", "name", "command"),
    [
        ({"packages": (True, False, False, False)}, "Packages", "dnf install -y bubblewrap\n"),
        ({"first_id": 231072}, "Subordinate ids", "echo 1000:231072:65536 | tee -a "),
        ({"profile": True}, "AppArmor", "apparmor_parser -r /etc/apparmor.d/pinfold-1000\n"),
        ({"delegation": True}, "Cgroups", "user@1000.service.d/pinfold.conf\n"),
    ],
)
def test_each_need_gets_one_step(need, name, command):
    (step,) = steps(Needs(1000, "dnf", **need))
    assert step.name == name
    assert command in step.script
    assert "linger" not in step.script


def test_the_steps_are_shell_and_attach_a_profile_only_to_our_own_script():
    script = "".join(step.script for step in steps(EVERYTHING))
    subprocess.run(["sh", "-nc", script], check=True)
    assert re.findall(r"^profile \S+ (\S+)", script, re.M) == [f"{apparmor.FOLDER}/1000/python"]


@pytest.mark.parametrize(
    ("ranges", "first"),
    [
        ([], 100000),
        ([("a", 100000, 65536), ("b", 165536, 10)], 165546),
        ([("a", 150000, 65536)], 215536),
        ([("a", 165536, 65536)], 100000),
    ],
)
def test_a_new_range_overlaps_no_other(monkeypatch, ranges, first):
    monkeypatch.setattr(ids, "_ranges", lambda kind: ranges if kind == "gid" else [])
    assert ids.free_range() == first


def test_the_copy_of_bubblewrap_is_used_until_the_systems_is_updated(monkeypatch, tmp_path):
    monkeypatch.setattr(apparmor, "FOLDER", str(tmp_path))
    system = ids.find_program("bwrap")
    assert (apparmor.find_bubblewrap(), apparmor.under_profile(["a"])) == (system, ["a"])
    script = write(tmp_path / str(os.geteuid()) / "python", "", 0o500)
    copy = shutil.copy2(system, script.parent)
    assert (apparmor.find_bubblewrap(), apparmor.under_profile(["a"])) == (copy, [str(script), "a"])
    os.utime(copy, (0, 0))
    assert apparmor.find_bubblewrap() == system
