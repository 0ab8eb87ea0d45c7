"""The time that Pinfold freezes a sandbox for a capture counts against no timeout."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold import Sandbox
from tests.sandbox.rig import instance, output, refused

TIMEOUT = 1.5
UNTIL_TOLD = "until [ -e go ]; do sleep 0.01; done"


def capture_slowly(box, timeout=TIMEOUT):
    """As a fork of very many files does, for longer than the timeout."""
    with instance(box).still():
        time.sleep(timeout + 0.1)


def check_commands():
    with Sandbox() as box:
        spared = box.start(UNTIL_TOLD, timeout=TIMEOUT)
        ended = box.start("sleep 1000", timeout=0.3)
        capture_slowly(box)
        box.files.write("go", "")
        assert (spared.wait().cause, ended.wait().cause) == ("exited", "timeout")


def test_a_commands_timeout_waits_for_the_thaw():
    check_commands()


def test_so_it_does_without_a_cgroup_freezer():
    code = "import tests.execd.test_control as t; t.check_commands()"
    root = __file__.removesuffix("tests/execd/test_control.py")
    env = os.environ | {"PINFOLD_CGROUP": "none"}
    subprocess.run([sys.executable, "-c", code], env=env, cwd=root, check=True)


def test_a_pause_counts_even_with_a_capture_in_it(box):
    process = box.start(UNTIL_TOLD, timeout=0.3)
    box.pause()
    capture_slowly(box, 0.3)
    box.resume()
    box.files.write("go", "")
    assert process.wait().cause == "timeout"


def test_the_clock_runs_again_after_a_capture_that_fails(box):
    with pytest.raises(ZeroDivisionError), instance(box).still():
        raise ZeroDivisionError
    assert box.run("sleep 10", timeout=0.01).cause == "timeout"


def test_a_cells_timeout_waits_for_the_thaw(box):
    code = "import os, time\nprint(flush=True)\nwhile not os.path.exists('go'): time.sleep(0.01)"

    def meanwhile(_):
        capture_slowly(box)
        box.files.write("go", "")

    box.run_code("pass")  # A kernel's first cell is slow.
    assert box.run_code(code, timeout=TIMEOUT, on_output=meanwhile).error is None
    assert box.run_code("import time; time.sleep(10)", timeout=0.05).error.cause == "timeout"
    assert box.run_code("import os; 'EXECD_CLOCK_FD' in os.environ").text == "False"
    assert output(box, "ls /proc/self/fd").split() == ["0", "1", "2", "3"]  # The last is ls's own.


def test_a_callers_wait_does_too(box):
    process, watch = box.start(UNTIL_TOLD), box.files.watch(".")
    with ThreadPoolExecutor(2) as pool:
        waits = pool.submit(process.wait, TIMEOUT), pool.submit(watch.get, TIMEOUT)
        capture_slowly(box)
        box.files.mkdir("go")
        assert (waits[0].result().ok, waits[1].result()) == (True, ("go", "added"))
    assert watch.get(0.05) is None
    with refused("still_running"):
        box.start("sleep 1000").wait(0.05)
