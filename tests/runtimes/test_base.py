"""Every runtime keeps one interface, and the rest of the source knows none of them by name."""

import ast
import copy
import os
from pathlib import Path

import pytest

import pinfold
from pinfold import Sandbox, StateError
from pinfold.concurrency.waiting import drive
from pinfold.protocol import ops
from pinfold.runtimes.base import runtime_named
from pinfold.spec.runtimes import RUNTIMES, can
from tests.sandbox.rig import instance, output
from tests.support import eventually, need_program

SOURCE = Path(pinfold.__file__).parent
PACKAGES = {f"runtimes/{package}/" for package, _ in RUNTIMES.values()}


def names_in(source):
    """Each runtime that `source` has as a value, or whose package it imports."""
    packages = [f"pinfold.{folder[:-1].replace('/', '.')}" for folder in PACKAGES]
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Constant(str(text)) if {*text.split("|")} & {*RUNTIMES}:
                yield text
            case ast.Import(names) | ast.ImportFrom(_, names):
                for alias in names:
                    whole = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                    yield from filter(whole.startswith, packages)


def test_no_module_outside_a_runtimes_package_knows_it_by_name():
    for known in ('x == "gvisor"', "from pinfold.runtimes import gvisor", '"bubblewrap|gvisor"'):
        assert list(names_in(known))
    found = {
        name
        for path in SOURCE.rglob("*.py")
        if not (name := str(path.relative_to(SOURCE))).startswith((*PACKAGES, "execd/gvisor"))
        and list(names_in(path.read_text()))
    }
    # The last two check and install the program bubblewrap, which two runtimes need.
    assert found == {"spec/runtimes.py", "host/doctor.py", "host/provision.py"}


@pytest.fixture(params=RUNTIMES)
def runtime(request):
    if request.param == "gvisor":
        need_program("runsc")
    return runtime_named(request.param)


def test_a_machine_does_all_that_the_interface_says_and_leaves_the_plan_alone(
    runtime, monkeypatch, tmp_path
):
    plans, start = [], type(runtime).start

    def spy(self, plan):
        plans.extend([plan, copy.deepcopy(plan)])
        return start(self, plan)

    monkeypatch.setattr(type(runtime), "start", spy)
    runtime.require()
    with Sandbox(tmp_path, runtime=runtime.name) as box:
        machine = instance(box).machine
        assert plans[0] == plans[1]
        assert isinstance(machine, runtime.machine)
        on_hosts_kernel = output(box, ["uname", "-r"]).strip() == os.uname().release
        assert on_hosts_kernel != can(runtime.name, "own_kernel")
        listen = "import socket, sys; s = socket.create_server(('', 0x1BCD)); sys.stdin.read()"
        box.start(["python3", "-c", listen], stdin=True).detach()
        eventually(lambda: ":1BCD " in Path(f"/proc/{machine.pid}/net/tcp").read_text())
        assert ":1BCD " not in Path("/proc/self/net/tcp").read_text()
        assert not machine.cgroup or machine.usage()["pids"] > 0

        machine.freeze()
        asked = instance(box).connection.open(ops.USAGE({}))
        assert not drive(asked.bell.until(lambda: asked.ended, 0.2))
        machine.thaw()
        eventually(lambda: asked.ended)

        output(box, "touch /tmp/kept")
        machine.stop()
        assert not os.path.exists(f"/proc/{machine.pid}/root")
        assert os.path.exists(f"{machine.scratch}/root/tmp/kept")
        with pytest.raises(StateError) as caught:
            box.run(["true"])
        assert (caught.value.code, str(caught.value)) == ("sandbox_lost", str(machine.why_ended()))
        assert machine.remove() == []
        assert not os.path.exists(machine.scratch)
