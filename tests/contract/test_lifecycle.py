"""Settings, limits, and what each state allows."""

import ast
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pinfold
from pinfold import FileError, HostError, InvalidError, Policy, StateError
from tests.contract.rig import refused
from tests.sandbox.rig import output
from tests.support import eventually, need

ALLOCATE = "head -c 600000 /dev/zero | tee a b >c"
INSIDE = {
    "run": lambda box: box.run("true"),
    "git": lambda box: box.git("status"),
    "start": lambda box: box.start("true"),
    "terminal": lambda box: box.terminal("true"),
    "attach": lambda box: box.attach(1),
    "processes": lambda box: box.processes(),
    "patch": lambda box: box.patch("x"),
    "read": lambda box: box.files.read("f"),
    "write": lambda box: box.rootfs.write("/tmp/f", ""),
    "watch": lambda box: box.files.watch(),
    "run_code": lambda box: box.run_code("1"),
    "contexts": lambda box: box.contexts(),
}
OUTSIDE = {
    "connect": lambda box: box.connect(80),
    "publish": lambda box: box.publish(80, 0),
    "patch_network_policy": lambda box: box.patch_network_policy(),
    "replace_network_policy": lambda box: box.replace_network_policy(Policy()),
    "usage": lambda box: box.usage(),
    "pause": lambda box: box.pause(),
    "resume": lambda box: box.resume(),
    "changes": lambda box: box.changes(),
    "snapshot": lambda box: box.snapshot(),
    "fork": lambda box: box.fork(),
}


def outcomes(box, calls):
    found = {}
    for name, call in calls.items():
        with pytest.raises(pinfold.PinfoldError) as caught:
            call(box)
        found[name] = caught.type is StateError, caught.value.code
    return found


def limited(target, **settings):
    try:
        return target.sandbox(**settings)
    except HostError as error:
        need(False, f"this machine lacks a capability, cgroups: {error}")


def test_a_named_sandbox_runs_on_once_detached_and_keeps_its_files_once_stopped(target):
    target.needs("names")
    box = target.sandbox(name=(name := os.urandom(8).hex()))
    try:
        box.files.write("kept", "yes")
        sleeper = box.start("sleep 600").id
        box.detach()
        again = target.sandbox(name=name)
        assert (again.id, again.name) == (box.id, name)
        assert [each.id for each in again.processes()] == [sleeper]
        again.stop()
        with pinfold.Sandbox.open(name) as later:
            assert (later.files.read("kept"), later.processes()) == (b"yes", [])
    finally:
        box.remove()
    with refused("sandbox_not_found", StateError):
        pinfold.Sandbox.open(name)


def test_a_sandbox_without_a_name_cannot_be_stopped(target):
    target.needs("names")
    with pinfold.Sandbox() as box:
        for call in (box.stop, box.detach, box.remove):
            with refused("sandbox_unnamed", InvalidError):
                call()
        assert box.name is None and box.run("true").ok


def test_the_contract_uses_every_public_member():
    trees = (ast.parse(path.read_text()) for path in Path(__file__).parent.glob("test_*.py"))
    used = {node.attr for tree in trees for node in ast.walk(tree) if type(node) is ast.Attribute}
    for kind in ("Sandbox", "Files", "Process", "Watch", "Review"):
        blocking, twin = (
            {name for name in dir(getattr(pinfold, prefix + kind)) if name[0] != "_"}
            for prefix in ("", "Async")
        )
        assert blocking == twin
        assert blocking - used == set()
    assert [name for name in used if re.match("_[a-z]", name)] == []


def test_a_sandbox_has_an_id_that_a_rollback_keeps(box):
    assert re.fullmatch("[0-9a-f]{20}", id := box.id)
    box.rollback(taken := box.snapshot())
    assert box.id == id
    taken.delete()


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"image": "UP PER!!"}, "image_name_invalid"),
        ({"image": 5}, "invalid_argument"),
        ({"snapshot": ""}, "invalid_argument"),
        ({"env": {"A": 1}}, "invalid_argument"),
        ({"memory": "lots"}, "invalid_argument"),
        ({"cpus": 0}, "invalid_argument"),
        ({"pids": 1.5}, "invalid_argument"),
        ({"disk": -1}, "invalid_argument"),
        ({"gpus": "some"}, "invalid_argument"),
        ({"gpus": 1.5}, "invalid_argument"),
        ({"network": "wide"}, "network_mode_invalid"),
        ({"network": "allowlist"}, "network_policy_invalid"),
        ({"allow": "a.test"}, "network_policy_invalid"),
        ({"allow": 5}, "network_policy_invalid"),
        ({"deny": ["a b"], "network": "open"}, "network_target_invalid"),
        ({"secrets": 5}, "secret_invalid"),
        ({"secrets": "A@a.test"}, "secret_invalid"),
    ],
    ids=str,
)
def test_a_wrong_setting_is_refused(target, settings, code):
    with refused(code, InvalidError):
        target.sandbox(**settings)


def test_none_stands_for_an_empty_list(target):
    with target.sandbox(allow=None, allow_subdomains=None, deny=None, secrets=None) as box:
        assert box.network_policy() == Policy()


@pytest.mark.parametrize("gpus", [200, [200], "device=200"], ids=str)
def test_gpus_that_the_machine_lacks_are_its_fault(target, gpus):
    target.needs("GPUs")
    with refused("unsupported_host", HostError):
        target.sandbox(gpus=gpus)


def test_a_pause_refuses_what_needs_a_process_and_nothing_else(box):
    for _ in range(2):
        box.pause()
    assert outcomes(box, INSIDE) == dict.fromkeys(INSIDE, (True, "sandbox_paused"))
    assert (box.changes(), box.network_log(), box.network_policy()) == ([], [], Policy())
    assert box.patch_network_policy() == box.replace_network_policy(Policy()) == Policy()
    assert box.publish(80, 0) > 0
    for _ in range(2):
        box.resume()
    assert output(box, "pwd") == f"{box.workspace}\n"


def test_usage_follows_what_is_used(box):
    before = box.usage()
    output(box, "head -c 3000000 /dev/zero >file")
    box.start("dd if=/dev/zero bs=30M count=1 | sleep 600")
    eventually(lambda: box.usage().memory_bytes > before.memory_bytes + 20_000_000)
    now = box.usage()
    assert now.pids > before.pids and now.cpu_seconds > before.cpu_seconds
    assert now.disk_bytes >= before.disk_bytes + 3_000_000


def test_usage_is_read_from_the_cgroup_during_a_pause(target):
    with limited(target, memory="256Mi", cpus=1, pids=256) as box:
        box.pause()
        assert box.usage().memory_bytes > 0


def test_a_closed_sandbox_refuses_everything_and_fails_the_calls_in_progress(box):
    process, watch = box.start("sleep 900"), box.files.watch()
    with ThreadPoolExecutor() as pool:
        calls = [
            pool.submit(call) for call in (process.wait, watch.get, lambda: box.run("sleep 9"))
        ]
        eventually(lambda: len(box.processes()) == 2)
        for _ in range(2):
            box.close()
    for call in calls:
        with refused("sandbox_closed", StateError):
            call.result()
    everything = INSIDE | OUTSIDE
    assert outcomes(box, everything) == dict.fromkeys(everything, (True, "sandbox_closed"))
    assert os.path.isabs(box.workspace)


def test_the_disk_limit_ends_a_command_and_refuses_a_write(target, busybox):
    with target.sandbox(image=busybox, disk="1Mi") as box:
        with refused("disk_full", FileError):
            box.files.write("big", bytes(2 << 20))
        # The second is over before any check that is made as it runs.
        for hog in ("while :; do head -c 99999 /dev/zero >$((n+=1)); done", ALLOCATE):
            for run in (box.run, lambda command: box.start(command).wait()):
                assert run(hog).cause == "disk_full"
                assert box.run("rm ./*").ok


def test_the_memory_limit_ends_a_command(target, busybox):
    with limited(target, image=busybox, memory="64Mi") as box:
        assert box.run("dd if=/dev/zero of=/dev/null bs=150M").cause == "out_of_memory"
        assert box.run("true").ok
