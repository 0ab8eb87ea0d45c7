"""Docker's own clients and the third-party ones, installed once into the test cache."""

import subprocess
import sys
from pathlib import Path

from tests.support import installed, need_program

CLI = ("docker-cli=29.5.2", "docker-compose=5.5.1")
DEVCONTAINER = "@devcontainers/cli@0.92.0"
PYTHON = {
    "docker-py": ("docker==7.2.0", "testcontainers==4.15.0"),
    "mini-swe-agent": ("mini-swe-agent==2.4.6",),
    "swebench": ("swebench==5.0.2",),
}


def _run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


def docker_cli() -> Path:
    """A directory whose `bin` has `docker` and `docker-compose`."""

    def install(folder):
        create = [need_program("micromamba"), "create", "-qy", "-c", "conda-forge", "--always-copy"]
        _run(*create, "-p", folder / "env", *CLI)

    return installed("docker-cli-1", install) / "env"


def devcontainer_cli() -> Path:
    def install(folder):
        _run(need_program("npm"), "install", "--no-audit", "--prefix", folder, DEVCONTAINER)

    return installed("devcontainer-1", install) / "node_modules/.bin/devcontainer"


def python_with(client) -> Path:
    """The Python of a virtual environment that has one of `PYTHON`."""

    def install(folder):
        _run(sys.executable, "-m", "venv", "--without-pip", folder)
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
        _run(*pip, "install", "-q", "--no-compile", *PYTHON[client])

    return installed(f"client-{client}-1", install) / "bin/python"
