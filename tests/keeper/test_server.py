import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pinfold import FileError, PinfoldError, Sandbox, StateError
from pinfold.host import keeper_client
from pinfold.host.keeper_client import keeper, owner
from pinfold.keeper import scratch
from pinfold.trees.remove import remove_tree
from tests.sandbox.rig import refused
from tests.support import eventually


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A state directory, and so a keeper, of this test's own."""
    monkeypatch.setenv("PINFOLD_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


def gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_a_job_runs_as_root_of_the_mapping_in_another_process():
    assert owner(os.getuid) == 0
    assert owner(os.getpid) != os.getpid()


def test_a_jobs_errors_come_back_as_they_were_raised(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        owner(os.listdir, str(tmp_path / "absent"))
    assert caught.value.filename == str(tmp_path / "absent")
    with refused("invalid_argument", FileError, match="refusing to remove"):
        owner(remove_tree, "/..")
    with pytest.raises(PinfoldError, match="TypeError") as fault:
        owner(os.getuid, "an argument too many")
    assert fault.value.code == "internal"


def test_a_job_that_dies_is_an_error_and_the_keeper_goes_on():
    with refused("sandbox_lost", StateError):
        owner(os._exit, 3)
    assert owner(os.getuid) == 0


def test_sandboxes_die_with_a_killed_keeper_and_the_next_keeper_sweeps_up(home):
    box = Sandbox()
    instance, first = box._twin._handle.instance, keeper()
    box.start("sleep 600").detach()
    os.kill(first.pid, signal.SIGKILL)
    eventually(lambda: gone(instance.machine.pid))
    with pytest.raises(StateError) as caught:
        box.run(["true"])
    assert caught.value.code == "sandbox_lost"
    with Sandbox() as other:
        assert other.run(["true"]).ok
    eventually(lambda: not os.path.exists(first.folder))
    assert not any(map(os.path.exists, instance.machine.cgroup.folders.values()))
    box.close()


def test_no_sandbox_starts_in_the_folder_of_another_keeper(home, monkeypatch):
    (stale := home / "run/another/box").mkdir(parents=True)
    monkeypatch.setattr(scratch, "new", lambda: str(stale))
    with pytest.raises(PinfoldError, match="ended meanwhile"):
        Sandbox()


def test_the_keeper_holds_nothing_of_sandboxes_that_have_closed(home):
    def held():
        children = Path(f"/proc/{keeper().pid}/task/{keeper().pid}/children")
        eventually(lambda: len(children.read_text().split()) <= 1)  # A template stays.
        return len(os.listdir(f"/proc/{keeper().pid}/fd")), len(os.listdir("/proc/self/fd"))

    for _ in range(2):
        Sandbox().close()
    before = held()
    for _ in range(10):
        Sandbox().close()
    eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    assert os.listdir(keeper().folder) == []


def test_the_keeper_keeps_no_pipe_of_its_callers_open(home):
    # The caller's child holds the keeper's socket, so only the caller's own end can tell it.
    code = """
import os, sys, pinfold
box = pinfold.Sandbox()
if os.fork() == 0:
    os.close(1)
    sys.stdin.read()
    os._exit(0)
print(box._twin._handle.instance.machine.pid, flush=True)
os._exit(0)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-W", "ignore", "-c", code], **pipes) as caller:
        pid = int(caller.stdout.read())
        eventually(lambda: gone(pid) and not list(home.glob("run/*")))


def test_no_id_of_a_sandbox_is_the_hosts_root(box):
    status = Path(f"/proc/{box._twin._handle.instance.machine.pid}/status").read_text()
    ids = [line.split()[1:] for line in status.splitlines() if line.startswith(("Uid:", "Gid:"))]
    assert "0" not in ids[0] + ids[1]
    assert int(ids[0][0]) == keeper_client.ids().uids[0][1]


def test_many_processes_can_stage_the_runtime_at_once(home):
    code = "import pinfold; print(pinfold.Sandbox().run('echo up').stdout, end='')"
    callers = [
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(4)
    ]
    assert [caller.communicate()[0] for caller in callers] == [b"up\n"] * 4
    assert len(os.listdir(home / "runtime")) == 3  # Python, the copy of /etc, and its index.
