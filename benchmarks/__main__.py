"""Runs the benchmarks, and writes their results as JSON and as a chart."""

import argparse
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import measure
from benchmarks.docker_engine import LENT, docker_engine

GROUPS = [
    "core",
    "images",
    "server",
    "forks",
    "density",
    "streams",
    "workloads",
    "crowd",
    "tenants",
]
GROUPS += ["named", "docker", "harbor", "store", "live", "notebook", "network", "evals"]
FOR_USERS = GROUPS[:5]
USER = 41000  # The id that scripts/as-user takes.


def as_user(groups, out):
    """Root starts Docker's engine, and lends its socket."""
    with docker_engine() as docker, tempfile.TemporaryDirectory() as theirs:
        for path in (docker.socket_path, theirs):
            os.chown(path, USER, USER)
        docker.socket_path.parent.chmod(0o711)
        ours = [sys.executable, "-m", "benchmarks", "--out", theirs, *groups]
        status = subprocess.call(["scripts/as-user", "env", f"{LENT}={docker.socket_path}", *ours])
        for made in Path(theirs).iterdir():
            shutil.copyfile(made, out / f"user-{made.name}")
    return status


def main():
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of: {' '.join(GROUPS)}")
    parser.add_argument("--out", type=Path, default=Path("dist/bench"), help="a folder")
    parser.add_argument("--user", action="store_true", help="from root: as an ordinary user")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {', '.join(sorted(unknown))}")
    options.out.mkdir(parents=True, exist_ok=True)
    if options.user:
        sys.exit(as_user(options.groups or FOR_USERS, options.out))
    measure.describe_machine()
    for group in options.groups or GROUPS:
        with tempfile.TemporaryDirectory(prefix="pinfold-bench-", dir="/var/tmp") as state:
            os.environ["PINFOLD_HOME"] = state
            importlib.import_module(f"benchmarks.{group}").main()
        results = {"machine": measure.machine(), "results": measure.found}
        (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    from benchmarks.chart import draw

    drawn = draw(measure.found, options.out / "speed.svg")
    print(f"\nWrote results.json{' and speed.svg' * drawn} in {options.out}")


if __name__ == "__main__":
    main()
