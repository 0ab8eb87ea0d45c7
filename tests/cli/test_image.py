import json
import os
import pty
import subprocess
import sys

import pytest

from pinfold.host.keeper_client import owner
from pinfold.trees.remove import remove_tree
from tests.images.rig import Made, file, tar
from tests.rigs.registry import ScriptedRegistry

COMMAND = [sys.executable, "-c", "from pinfold.cli import main; main()", "image"]
APP = Made([file("a", b"1")], [file("b", b"2")])


@pytest.fixture
def run(tmp_path):
    home = tmp_path / "home"
    ours = {"PINFOLD_HOME": str(home), "DOCKER_CONFIG": str(tmp_path), "TERM": "xterm"}

    def run(*arguments, ok=True, **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        done = subprocess.run([*COMMAND, *arguments], env=os.environ | ours, **streams)
        assert (done.returncode == 0) == ok, done.stderr
        return done

    yield run
    owner(remove_tree, str(home))


def test_an_image_is_pulled_listed_piped_out_and_in_and_removed(run):
    with ScriptedRegistry() as registry:
        pulled = run("pull", name := registry.add(APP))
    assert (pulled.stdout.decode(), pulled.stderr) == (f"{APP.id}\n", b"")
    run("import", "-", "copy", input=run("export", name, "-").stdout)
    (row,) = json.loads(run("ls", "--json").stdout)
    assert (row["id"], row["names"], row["layers"]) == (APP.id, [name, "copy:latest"], 2)
    assert run("ls").stdout.decode().splitlines()[1].split()[:2] == [name, APP.id[7:19]]

    partly = run("rm", "absent", "copy", ok=False)
    assert partly.stdout == b"Untagged copy:latest\n"
    assert b"no image 'absent'" in partly.stderr
    assert b"Traceback" not in partly.stderr
    assert json.loads(run("prune", "--all", "--json").stdout)["images"] == [APP.id]


def test_a_terminal_gets_progress_and_never_a_tar(run):
    ours, theirs = pty.openpty()
    run("import", "-", "app", input=tar(file("a")), stderr=theirs)
    assert b"terminal" in run("export", "app", "-", ok=False, stdout=theirs).stderr
    os.close(theirs)
    shown = b""
    try:
        while chunk := os.read(ours, 65536):
            shown += chunk
    except OSError:  # How a terminal says that its other end has closed.
        pass
    os.close(ours)
    assert b"1/1 layers" in shown
