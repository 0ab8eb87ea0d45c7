"""Real work in a live sandbox, beside the same work on the host."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import LIMITS, interleaved, show, timed, verdict
from pinfold import Sandbox
from tests.support import cache_folder

REPOSITORY = Path(__file__).resolve().parent.parent
# Pinfold's own tests that start no sandbox.
SUITE = ["spec", "protocol", "images/test_reference.py", "network/test_verdict.py"]
MAKEFILE = "CFLAGS = -O2 -w\nall: $(patsubst %.c,%.o,$(wildcard *.c))\n"


def c_sources():
    """The example programs in Debian's package of zlib."""
    folder = cache_folder() / "zlib-examples"
    if not folder.exists():
        with tempfile.TemporaryDirectory() as work:
            download = ["apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", "zlib1g-dev"]
            subprocess.run(download, cwd=work, check=True)
            subprocess.run(["dpkg-deb", "-x", *Path(work).glob("*.deb"), work], check=True)
            shutil.copytree(f"{work}/usr/share/doc/zlib1g-dev/examples", folder)
            (folder / "infcover.c").unlink(missing_ok=True)  # It needs zlib's private headers.
    return folder


def compare(title, box, argv, cwd, rounds):
    env = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "PYTHONDONTWRITEBYTECODE": "1"}

    def inside():
        if not (result := box.run(argv, env=env)).ok:
            raise RuntimeError(f"it failed in the sandbox: {result.stdout}{result.stderr}")

    def outside():
        subprocess.run(argv, cwd=cwd, env=env, check=True, capture_output=True)

    contenders = {"in a sandbox": timed(inside), "on the host": timed(outside)}
    ours, host = show(title, interleaved(contenders, rounds, warm_up=1)).values()
    verdict("slower than the host by", 100 * (ours / host - 1), at_most=3, unit="%")


def main():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        build = shutil.copytree(c_sources(), Path(folder, "build"))
        (build / "Makefile").write_text(MAKEFILE)
        with Sandbox(build, **LIMITS) as box:
            compare("A C build", box, ["make", "-B", f"-j{os.cpu_count()}"], build, 61)

        suite = Path(folder, "suite")
        shutil.copytree(REPOSITORY / "tests", suite / "tests")
        shutil.copytree(REPOSITORY / "docs", suite / "docs")
        shutil.copy(REPOSITORY / "pyproject.toml", suite)
        pytest = [sys.executable, "-m", "pytest", "-q", *(f"tests/{name}" for name in SUITE)]
        with Sandbox(suite, ro=[REPOSITORY / "src"], **LIMITS) as box:
            compare("A Python package's tests", box, pytest, suite, 7)
