import hashlib
import resource
import subprocess
import sys

import pytest

from pinfold.protocol import frames
from tests.sandbox.rig import (
    execd_descriptors,
    execd_kib,
    fresh_id,
    output,
    raw,
    refused,
    running,
)
from tests.support import eventually

PIPES = {"stdio": ["null", "pipe", "pipe"]}


@pytest.mark.parametrize("fields", [{"argv": ["true"], "shell": "true"}, {}, {"argv": []}])
def test_a_command_is_a_list_or_a_string_and_never_both(shared, fields):
    with refused("invalid_argument"):
        raw(shared, "exec", PIPES | fields, fresh_id())


def test_output_streams_without_limit_in_flat_memory(box):
    before = execd_kib(box, "VmHWM")
    process = box.start("head -c 200000000 /dev/zero")
    assert sum(len(piece.data) for piece in process) == 200_000_000
    assert execd_kib(box, "VmHWM") - before < 8000


def test_a_slow_reader_stalls_its_own_command_only_and_loses_nothing(box):
    stalled = box.start("seq 2000000; touch done")
    eventually(lambda: stalled._twin._stream._spent >= frames.WINDOW)
    assert output(box, "echo others go on") == "others go on\n"
    assert not box.files.exists("done")
    digest = hashlib.md5(b"".join(piece.data for piece in stalled)).hexdigest()
    assert digest == output(box, "seq 2000000 | md5sum").split()[0]


def test_a_timeout_ends_a_command_that_never_stops_forking_or_writing(box):
    script = "yes & while :; do (setsid sleep 0.2 &); done"
    assert box.run(script, timeout=0.3, max_output=1).cause == "timeout"
    assert running(box) == ""


def test_a_command_inherits_only_its_three_streams(shared):
    script = "ls /proc/$$/fd; true"
    assert output(shared, script).split() == ["0", "1", "2"]
    assert shared.terminal(script).wait().stdout.split() == ["0", "1", "2"]


def test_a_command_starts_with_no_signal_blocked_and_sigpipe_fatal(shared):
    assert output(shared, ["grep", "SigBlk", "/proc/self/status"]).split()[1] == "0" * 16
    assert output(shared, "yes | head -1; echo ${PIPESTATUS[0]}") == "y\n141\n"


def test_execd_grows_neither_descriptors_nor_memory(box):
    def work(times):
        for _ in range(times):
            box.run(["cat"], stdin="x")
            box.run(["no-such"])
            box.files.stat(".")
            box.files.list()
            with refused("not_found"):
                box.run("true", cwd="missing")
            with refused("is_a_directory"):
                box.files.read(".")
        box.files.watch().close()
        box.files.write("a/b", "x")
        box.files.remove("a", recursive=True)
        box.terminal(["true"]).wait()
        box.run("sleep 60", timeout=0.01)
        box.files.stat(".")
        return execd_descriptors(box), execd_kib(box)

    descriptors, memory = work(5)
    work(5)
    after = work(300)
    assert after[0] == descriptors
    assert after[1] - memory < 600


CROWD = """
from pinfold import Sandbox, StateError
with Sandbox() as box:
    started = []
    try:
        while True:
            started.append(box.start(["sleep", "900"]))
    except StateError as error:
        print(error.code)
    for process in started:
        process.kill()
    print(box.run("echo fine").stdout)
"""


def test_a_sandbox_out_of_descriptors_refuses_commands_and_can_still_kill_them():
    few = f'ulimit -Sn {min(80, resource.getrlimit(resource.RLIMIT_NOFILE)[0])}; exec "$@"'
    said = subprocess.check_output(["sh", "-c", few, "sh", sys.executable, "-c", CROWD], text=True)
    assert said.split() == ["too_many_requests", "fine"]
