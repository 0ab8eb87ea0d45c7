"""Agent frameworks, each set installed once in the test cache, on conda-forge's Python 3.12.

python -m tests.rigs.harnesses NAME     prints that Python, with this checkout installed in it
"""

import subprocess
import sys
from pathlib import Path

from tests.support import installed, need, need_program

REPO = Path(__file__).parents[2]
_TESTING = ("pytest", "pytest-asyncio", "pytest-timeout", "hypothesis", "opensandbox")
PACKAGES = {
    "harbor": ("harbor[e2b,opensandbox]==0.26.0",),
    "verifiers": ("verifiers[e2b]==0.4.0",),
    "others": (
        "inspect-ai==0.3.298",
        "openai-agents==0.28.0",
        "deepagents==0.7.32",
        "langchain-tests==1.1.9",
    ),
}


def _run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, umask=0o022)
    need(done.returncode == 0, f"cannot install: {done.stdout[-1000:]}{done.stderr[-1000:]}")


def _pip(python, *arguments):
    _run(sys.executable, "-m", "pip", "--python", python, "install", "-q", *arguments)


def python_with(name) -> Path:
    def install(folder):
        create = [need_program("micromamba"), "create", "-qy", "-c", "conda-forge"]
        _run(*create, "-p", folder / "env", "python=3.12")
        _pip(folder / "env/bin/python", *PACKAGES[name], *_TESTING, "-e", f"{REPO}[server]")

    python = installed(f"frameworks-{name}-2", install) / "env/bin/python"
    _pip(python, "--no-deps", "-e", REPO)
    return python


def former(requirement) -> Path:
    """A directory for PYTHONPATH, with one package."""

    def install(folder):
        _pip(sys.executable, "--no-deps", "--target", folder, requirement)

    return installed(requirement.replace("==", "-"), install)


if __name__ == "__main__":
    print((python_with if sys.argv[1] in PACKAGES else former)(sys.argv[1]))
