"""An ordinary mistake gets one line. mistakes.py tries them on every command."""

import os
import signal
import socket
import subprocess

import pytest

from tests.cli.mistakes import STATES
from tests.cli.rig import PINFOLD


@pytest.mark.parametrize(
    ("state", "command", "status", "said"),
    [
        ("a deleted folder", "trust", 125, "the current directory no longer exists"),
        ("a deleted folder", "run true", 125, "the current directory no longer exists"),
        ("a file as the state directory", "image ls", 125, "Set PINFOLD_HOME"),
        ("closed streams", "image import - name", 125, "cannot import"),
        ("a full disk", "--help", 125, "No space left on device"),
        ("a full disk", "volume ls", 125, "No space left on device"),
    ],
)
def test_a_mistake_is_explained_in_one_line(user, state, command, status, said):
    (user.project / "junk").touch()
    done = user.call("sh", "-c", STATES[state], "sh", *PINFOLD, *command.split(), status=status)
    [line] = done.stderr.splitlines()
    assert line.startswith("pinfold: ")
    assert said in line


def test_a_reader_that_leaves_ends_a_listing_quietly(user):
    reader, writer = os.pipe()
    os.close(reader)
    assert user.pinfold("volume", "ls", stdout=writer, status=141).stderr == ""
    os.close(writer)


def test_ctrl_c_ends_a_command_by_the_signal_and_quietly(user):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        argv = [*PINFOLD, "ps", "--url", f"127.0.0.1:{silent.getsockname()[1]}"]
        env = user.env | {"PINFOLD_API_KEY": "key"}
        # As a background job's child, it would inherit an ignored SIGINT.
        argv = ["env", "--default-signal=INT", *argv]
        with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE) as process, silent.accept()[0]:
            process.send_signal(signal.SIGINT)
            assert (process.stderr.read(), process.wait()) == (b"", -signal.SIGINT)


def test_long_work_shows_progress_only_on_a_terminal(user, shell):
    assert user.pinfold("volume", "create", "shown").stderr == ""
    shell.enter("pinfold volume rm shown")
    assert "Removing" in shell.prompt()
