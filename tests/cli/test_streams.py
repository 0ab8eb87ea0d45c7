import os
import random
import signal
import socket
import subprocess

import pytest

from tests.cli.rig import PINFOLD, descendants, fails, processes, write
from tests.support import eventually

DATA = random.Random(1).randbytes(3_000_000)


def test_pipes_carry_every_byte_and_keep_the_streams_apart(user):
    done = user.run("cat; printf oops >/dev/stderr", input=DATA, text=False)
    assert (done.stdout, done.stderr) == (DATA, b"oops")


def test_files_carry_every_byte_and_are_appended_to(user):
    (user.home / "in").write_bytes(DATA)
    user.host("echo old >~/out; pinfold run -- cat /dev/stdin <~/in >>~/out")
    assert (user.home / "out").read_bytes() == b"old\n" + DATA


def test_a_socket_can_be_the_streams(user):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"quiet")
        ours.shutdown(socket.SHUT_WR)
        user.run("tr a-z A-Z", stdin=theirs, stdout=theirs)
        assert ours.recv(100) == b"QUIET"


@pytest.mark.parametrize("to", ["2>&1 | cat >out", ">out 2>&1"])
def test_merged_streams_keep_their_order(user, to):
    user.host(f"pinfold run -- sh -c 'for i in $(seq 300); do echo o$i; echo e$i >&2; done' {to}")
    expected = "".join(f"o{i}\ne{i}\n" for i in range(1, 301))
    assert (user.project / "out").read_text() == expected


def test_closed_streams_are_empty_ones(user):
    user.host("pinfold run -- sh -ec 'cat >got; echo a; echo b >&2; exit 7' <&- >&- 2>&-", status=7)
    assert (user.project / "got").read_text() == ""


@pytest.mark.parametrize("form", ["cat lines | { %s; }", "{ %s; } <lines"])
def test_input_that_the_command_leaves_is_there_for_the_next(user, form):
    write(user.project / "lines", "".join(f"{i}\n" for i in range(50_000)))
    out = user.host(form % "pinfold run -- sh -c 'read a; echo got $a'; cat")
    assert out == "got 0\n" + "".join(f"{i}\n" for i in range(1, 50_000))


def test_a_file_given_as_input_cannot_be_written(user):
    given = write(user.home / "given", "original\n")
    with given.open() as file:
        user.run("echo changed >/proc/self/fd/0 || true", stdin=file)
    assert given.read_text() == "original\n"


def test_other_descriptors_stay_outside(user):
    with write(user.home / "given", "secret").open() as file:
        done = user.run("ls /proc/$$/fd", pass_fds=[file.fileno()])
    assert done.stdout.split() == ["0", "1", "2"]


@pytest.mark.parametrize(
    "script",
    [
        "pinfold run -- yes | head -1; echo ${PIPESTATUS[0]}",
        "mkfifo ~/f; head -1 ~/f & pinfold run -- yes >~/f || { s=$?; wait; echo $s; }",
    ],
)
def test_a_reader_that_leaves_ends_the_command_with_sigpipe(user, script):
    done = user.call("bash", "-c", script)
    assert (done.stdout, done.stderr) == ("y\n141\n", "")


def test_output_that_cannot_be_written_is_a_failure(user):
    with open("/dev/full", "w") as full:
        assert "No space left" in user.run("echo a", stdout=full, status=1).stderr


def test_a_background_child_ends_with_the_command_and_holds_no_pipe(user):
    assert user.run("sleep 1000 & echo done").stdout == "done\n"


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        (["sh", "-c", "exit 42"], 42, ""),
        (["sh", "-c", "kill -9 $$"], 137, ""),
        (["sh", "-c", "kill -INT $$"], 130, ""),
        (["--timeout", "0.1", "sh", "-c", "trap '' TERM; sleep 1000"], 124, "after 0.1 s"),
        (["--timeout", "soon", "true"], 125, "positive number of seconds"),
        (["--timeuot", "1", "true"], 125, "--timeout"),
        ([], 125, "give a command"),
        (["./plain"], 126, "pinfold: ./plain: Permission denied\n"),
        (["no-such\x1b[2J"], 127, "pinfold: no-such\\x1b[2J: command not found\n"),
    ],
)
def test_the_exit_status_tells_what_happened(user, command, status, said):
    write(user.project / "plain", "echo a\n")
    done = user.pinfold("run", *command, status=status)
    assert done.stdout == ""
    assert said in done.stderr if said else done.stderr == ""


def test_arguments_arrive_as_they_were_given(user):
    words = [b"", b"a b", b"--help", b"--", b"$HOME", b"\xff\n"]
    done = user.pinfold("run", "printf", "%s\\0", *map(os.fsdecode, words), text=False)
    assert done.stdout.split(b"\0")[:-1] == words


def test_each_signal_reaches_the_command(user):
    names = ["HUP", "INT", "QUIT", "USR1", "USR2", "ALRM"]
    traps = "".join(f"trap 'echo {name}' {name}; " for name in names)
    script = traps + "trap 'exit 9' TERM; echo ready; while :; do sleep 0.02 & wait; done"
    with user.start(script) as process:
        assert process.stdout.readline() == "ready\n"
        for name in names:
            process.send_signal(signal.Signals[f"SIG{name}"])
            assert process.stdout.readline() == f"{name}\n"
        process.terminate()
        assert process.wait() == 9


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, -2)])
def test_a_signal_that_is_not_caught_ends_both(user, number, status):
    with user.start("echo ready; exec sleep 1000") as process:
        process.stdout.readline()
        process.send_signal(number)
        assert (process.wait(), process.stderr.read()) == (status, "")


def test_nohup_keeps_a_hang_up_from_the_command(user):
    argv = ["nohup", *PINFOLD, "run", "sh", "-c", "echo ready; read a; echo $a"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=user.project, env=user.env, **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGHUP)
        assert process.communicate(b"alive\n")[0] == b"alive\n"


def test_stopping_pinfold_stops_the_command_until_it_is_continued(user):
    with user.start("echo ready; exec cat", stdin=subprocess.PIPE, process_group=0) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTSTP)
        eventually(lambda: processes()[process.pid][1] == "T")
        eventually(lambda: "T" in descendants(process.pid).values())
        process.send_signal(signal.SIGCONT)
        assert process.communicate("again\n")[0] == "again\n"


def test_without_a_terminal_the_command_has_none(user):
    user.run("test ! -t 0; test ! -t 1; test ! -t 2\n" + fails(": </dev/tty", saying="no such dev"))
