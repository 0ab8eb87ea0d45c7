"""The quick part of descriptors.py. Each sweep has a process, and a limit, of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TOP = Path(__file__).parents[2]


def apart(tmp_path, code, limit="$(ulimit -Hn)"):
    script = f'ulimit -n {limit} && exec "$0" -W error::RuntimeWarning -c "$1"'
    done = subprocess.run(
        ["sh", "-c", script, sys.executable, f"from tests.faults.descriptors import *\n{code}"],
        env=os.environ | {"PINFOLD_HOME": str(tmp_path / "state"), "PYTHONPATH": str(TOP)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not (done.returncode or done.stderr), done.stderr


def test_a_first_sandbox_fails_with_the_remedy(tmp_path):
    apart(tmp_path, "first_sandbox()")


@pytest.mark.parametrize("cgroups", ["", "none"])
def test_calls_fail_with_the_remedy_and_leave_nothing(tmp_path, cgroups):
    setting = f"os.environ['PINFOLD_CGROUP'] = {cgroups!r}\n" * bool(cgroups)
    names = ["snapshot"] if cgroups else ["fork", "connect", "find", "export"]
    apart(tmp_path, f"{setting}sweep_all(Path('work').absolute(), {names}, stride=11)")


def test_a_keeper_at_its_limit_refuses_with_the_remedy_and_goes_on(tmp_path):
    apart(tmp_path, "to_the_limit()", limit=64)


def test_no_file_that_shapes_a_sandbox_is_taken_for_absent(tmp_path):
    apart(tmp_path, "none_is_swallowed()")
