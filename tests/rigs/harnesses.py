"""Harbor and verifiers, each installed once in the test cache, on conda-forge's Python 3.12."""

import subprocess
import sys
from pathlib import Path

from tests.support import installed, need, need_program

PACKAGES = {
    "harbor": ("harbor[e2b,opensandbox]==0.26.0",),
    "verifiers": ("verifiers[e2b]==0.4.0",),
}


def _run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, umask=0o022)
    need(done.returncode == 0, f"cannot install: {done.stdout[-1000:]}{done.stderr[-1000:]}")


def python_with(harness) -> Path:
    def install(folder):
        create = [need_program("micromamba"), "create", "-qy", "-c", "conda-forge"]
        _run(*create, "-p", folder, "python=3.12")
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
        _run(*pip, "install", "-q", *PACKAGES[harness])

    return installed(f"e2b-{harness}-1", install) / "bin/python"
