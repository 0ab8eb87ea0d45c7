"""`pinfold ps`, `exec`, `shell`, `cp`, `logs` and `kill`."""

import json
import os
import pty
import subprocess
import sys
import termios

import pytest

from tests.support import eventually


@pytest.fixture
def cli(served, tmp_path):
    """It is told only the state directory, and finds the server and its key there."""
    env = {"PATH": os.environ["PATH"], "PINFOLD_HOME": str(served.home)}

    def start(*words, **more):
        return subprocess.Popen(
            [sys.executable, "-m", "pinfold", *words], env=env, cwd=tmp_path, **more
        )

    def run(*words, status=0, stdin=b""):
        process = start(*words, stdin=-1, stdout=-1, stderr=-1)
        out, err = process.communicate(stdin)
        assert (process.returncode, b"Traceback" in err) == (status, False), err
        return err if status == 125 else out

    run.start = start
    return run


def test_a_sandbox_is_listed_read_and_killed(cli, remote):
    box = remote.sandbox(entrypoint=["sh", "-c", "echo up; exec sleep 600"], metadata={"a": "b"})
    [row] = [row for row in json.loads(cli("ps", "--json")) if row["id"] == box.id]
    assert (row["state"], row["image"], row["metadata"]) == ("Running", "host", {"a": "b"})
    assert any(line.split()[:2] == [box.id, "Running"] for line in cli("ps").decode().splitlines())
    eventually(lambda: remote.logs(box.id))
    assert cli("logs", box.id[:8]) == b"up\n"
    box.run("getent hosts denied.test")
    assert b"denied.test" in cli("logs", "--network", box.id)
    assert b"no sandbox" in cli("kill", "zz", box.id, status=125)
    assert box.id not in [each.id for each in remote.list(states=["Running"])]
    box.close()


def test_exec_passes_input_output_and_status(cli, box):
    words = ("-e", "A=b", "-w", "/usr", box.id, "--", "sh", "-c", "cat; echo $A $PWD; exit 9")
    assert cli("exec", "-i", *words, stdin=b"\xff", status=9) == b"\xffb /usr\n"
    assert json.loads(cli("exec", "--json", *words, status=9))["stdout"] == "b /usr\n"


def test_ending_exec_ends_its_command(cli, box):
    with cli.start("exec", box.id, "sh", "-c", "echo $$; exec sleep 600", stdout=-1) as process:
        pid = int(process.stdout.readline())
        process.terminate()
    assert process.returncode == 143
    assert not box.run(f"kill -0 {pid}").ok


def test_shell_gives_a_terminal_and_restores_ours(cli, box):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (31, 97))
    before, seen = termios.tcgetattr(theirs), b""
    with cli.start("shell", box.id, stdin=theirs, stdout=theirs) as process:
        eventually(lambda: termios.tcgetattr(theirs) != before)
        os.write(ours, b"stty size; exit 6\r")
        while b"31 97" not in seen:
            seen += os.read(ours, 4096)
    assert (process.returncode, termios.tcgetattr(theirs)) == (6, before)
    os.close(ours)
    os.close(theirs)


def test_shell_ends_with_its_input(cli, box):
    script = "sleep 0.3; stty -icanon; stty icanon; cat; cat; exit 6"
    with cli.start("shell", box.id, "sh", "-c", script, stdin=subprocess.DEVNULL) as process:
        assert process.wait(60) == 6


def test_cp_copies_a_tree_both_ways_and_writes_through_no_link(cli, box, tmp_path):
    (tmp_path / "tree/sub").mkdir(parents=True)
    (tmp_path / "tree/sub/run.sh").write_text("echo ran")
    (tmp_path / "tree/sub/run.sh").chmod(0o755)
    (tmp_path / "outside").mkdir()
    (tmp_path / "tree/link").symlink_to(tmp_path / "outside")
    assert json.loads(cli("cp", "--json", "tree", f"{box.id}:")) == {
        "files": 1,
        "bytes": 8,
        "skipped": [],
    }
    assert box.run("tree/sub/run.sh; readlink tree/link").stdout == f"ran\n{tmp_path}/outside\n"
    box.run("rm tree/link; mkdir tree/link; echo x > tree/link/planted; echo new > tree/sub/run.sh")
    cli("cp", f"{box.id}:tree", ".")
    assert (tmp_path / "tree/sub/run.sh").read_text() == "new\n"
    assert os.access(tmp_path / "tree/sub/run.sh", os.X_OK)
    assert (os.listdir(tmp_path / "outside"), os.listdir(tmp_path / "tree/link")) == (
        [],
        ["planted"],
    )
    assert b"No such file" in cli("cp", "absent", f"{box.id}:", status=125)
    assert b"No such file" in cli("cp", f"{box.id}:absent", ".", status=125)
