"""Every shell and Python block of the docs, run in a scratch project with no route out."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pinfold.host.keeper_client import owner
from pinfold.trees.remove import remove_tree
from tests.docs import stage
from tests.docs.pages import blocks, commands, output_of
from tests.docs.script import left_out, runs, scene_of, with_stand_ins
from tests.rigs.images import debian_rootfs
from tests.rigs.network import Rig
from tests.rigs.runsc import newer_runsc
from tests.support import need_program

STATE = ".local/share/pinfold"
# The reader goes on in another terminal once the server has started.
SERVE = """{} &
until curl -so /dev/null http://127.0.0.1:8080/health; do kill -0 $! || exit; sleep 0.05; done"""
SERVED = """
export OPEN_SANDBOX_DOMAIN=127.0.0.1:8080
export OPEN_SANDBOX_API_KEY=$(cat ~/.local/share/pinfold/server/api-key)"""
TIDY = """trap '[ -z "$(jobs -p)" ] || { kill $(jobs -p); wait; }' EXIT"""


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig")) as made:
        yield made


@pytest.fixture(scope="module")
def reader(rig, tmp_path_factory):
    """The reader's home, and the manifest of the image that every name stands for."""
    home = tmp_path_factory.mktemp("reader")
    (home / "datasets").mkdir()
    (home / "datasets/one").touch()
    state, debian = home / STATE, debian_rootfs()

    def furnish():
        os.environ["PINFOLD_HOME"] = str(state)
        return stage.import_python_image(debian, state, home)

    def clear():
        os.environ["PINFOLD_HOME"] = str(state)
        subprocess.run([sys.executable, "-m", "pinfold", "serve", "--stop"], check=True)
        os.environ["PINFOLD_HOME"] = str(home / "clearing")
        owner(remove_tree, str(state))

    yield home, rig.call(furnish)
    rig.call(clear)


def checked(command):
    if re.match("pinfold serve .*# .*another terminal", command):
        return SERVE.format(command.partition("#")[0])
    status = int(re.findall(r"# exits (\d+)|\Z", command)[0] or 0)
    return (
        f'{command}\n[ $? = {status} ] || {{ echo "line $LINENO did not exit {status}"; exit 1; }}'
    )


def shell_script(block, scene):
    steps = [TIDY, SERVE.format("pinfold serve") + SERVED if scene.server else ""]
    if block.language == "python":
        return "\n".join([*steps, 'python "$@"'])
    steps += [scene.before, *(checked(c) for c in commands(block) if not left_out(c))]
    return with_stand_ins("\n".join([*steps, scene.after or ":"]))


@pytest.mark.parametrize("block", [*filter(runs, blocks("sh", "python"))], ids=str)
def test_a_block_runs(rig, reader, block):
    (home, manifest), scene = reader, scene_of(block)
    for program in filter(None, ("bash", "curl", "make", scene.needs)):
        need_program(program)
    runsc = newer_runsc()
    # The tutorial's blocks build on each other.
    name = block.page if block.page == "docs/tutorial.md" else str(block)
    if not (project := home / "projects" / re.sub(r"\W", "-", name)).exists():
        stage.write_project(project)
    folders = [Path(sys.executable).parent, *[scene.path and scene.path()] * bool(scene.path)]
    command = ["bash", "-c", shell_script(block, scene), "bash"]
    command += [Path(__file__).with_name("snippet.py"), scene.before]
    command += [with_stand_ins(block.text), scene.after]

    def perform():
        with stage.mirror(home / STATE, manifest) as url, open(home / "output", "wb") as output:
            env = {
                "HOME": str(home),
                "PATH": ":".join([*map(str, folders), "/usr/local/bin:/usr/bin:/bin"]),
                "LANG": "C.UTF-8",
                "SSL_CERT_FILE": str(rig.ca),
                "PINFOLD_REGISTRY_MIRRORS": url,
                "PINFOLD_RUNSC": runsc if block.page == "docs/reference/live.md" else "",
                "LITELLM_LOCAL_MODEL_COST_MAP": "True",
                "API_KEY": "the-readers-key",
                "API_URL": "https://api.allowed.test",
            }
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            return subprocess.run(command, cwd=project, env=env, **streams).returncode

    status, output = rig.call(perform), (home / "output").read_text()
    assert status == 0, output
    assert re.search(scene.shows, output), output
    shown = output_of(block).replace(r"example\.com", r"allowed\.test")
    assert re.search(shown, output, re.MULTILINE), output
    assert "Traceback" not in output, output
