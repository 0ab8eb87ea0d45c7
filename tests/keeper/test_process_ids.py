"""In a PID namespace of the test's own: its PID 1 reaps nothing, and can choose the next id."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from pinfold import Rule, Sandbox, StateError
from tests.sandbox.rig import instance, output, refused
from tests.support import eventually, need_program

TOP = Path(__file__).parents[2]


def as_pid_1(tmp_path, function, **env):
    code = f"from tests.keeper.test_process_ids import *; {function.__name__}()"
    mine = ["--map-root-user"] * bool(os.geteuid())
    (tmp_path / "work").mkdir()
    subprocess.run(
        [need_program("unshare"), *mine, "-pfn", "--mount-proc", sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": str(TOP)} | env,
        cwd=tmp_path / "work",
        check=True,
        timeout=120,
    )


def others():
    found = (path for path in Path("/proc").glob("[0-9]*") if path.name != "1")
    return [(path / "stat").read_text()[:40] for path in found]


PROGRAM = """import atexit, pinfold
atexit.register(lambda: print(box.run("echo late").stdout))
for _ in range(3): box = pinfold.Sandbox()"""


def leave_nothing():
    pinfold = [sys.executable, "-m", "pinfold"]
    for argv, status, said in (
        ([*pinfold, "run", "--", "echo", "ran"], 0, "ran"),
        ([*pinfold, "run", "--memory", "lots", "--", "true"], 125, ""),
        ([*pinfold, "mcp"], 0, ""),
        ([sys.executable, "-c", PROGRAM], 0, "late"),
    ):
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
        assert (done.returncode, done.stdout.strip(), others()) == (status, said, [])
    argv = [*pinfold, "run", "--", "sh", "-c", "echo; exec sleep 600"]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as interrupted:
        interrupted.stdout.readline()
        interrupted.send_signal(signal.SIGINT)
    assert (interrupted.returncode, others()) == (-signal.SIGINT, [])


def test_no_zombie_is_left_under_a_pid_1_that_reaps_nothing(tmp_path):
    as_pid_1(tmp_path, leave_nothing)


def replace_with_a_stranger(box):
    """End the sandbox, and give its id to a process that listens in a network of its own."""
    pid = instance(box).machine.pid
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    script = 'ip link set lo up; exec $0 -c "$1"'
    code = "import socket, sys; s = socket.create_server(('', 8000)); print(); sys.stdin.read()"

    def with_its_id():
        """None if the id is not free yet, or one of Pinfold's threads took it first."""
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))
        started = subprocess.Popen(
            ["unshare", "-n", "sh", "-c", script, sys.executable, code],
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PATH": "/usr/bin:/bin:/usr/sbin:/sbin"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if started.pid == pid:
            return started
        started.communicate()
        return None

    stranger = eventually(with_its_id)
    assert stranger.stdout.readline()
    return stranger


def reach_no_stranger():
    subprocess.run([need_program("ip"), "link", "set", "lo", "up"], check=True)
    with Sandbox(allow=["a.test"], tools=False) as box:
        port = box.publish(8000, 0)
        box.pause()
        box.resume()
        assert output(box, "echo alive") == "alive\n"
        with replace_with_a_stranger(box) as stranger:
            with pytest.raises(ConnectionResetError):
                socket.create_connection(("127.0.0.1", port), 5).recv(1)
            with refused("sandbox_closed", StateError):
                box.connect(8000)
            with refused("sandbox_closed", StateError):  # This would listen in its namespace.
                box.patch_network_policy([Rule("allow", "localhost:9000")])
            with refused("sandbox_lost", StateError):  # As when the end is not yet noticed.
                instance(box).machine.freeze()
            assert ") S " in Path(f"/proc/{stranger.pid}/stat").read_text()


def test_a_stranger_who_gets_a_sandboxs_id_is_left_alone(tmp_path):
    need_program("ip")
    as_pid_1(tmp_path, reach_no_stranger, PINFOLD_CGROUP="none")
