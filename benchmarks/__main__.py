"""Runs the benchmarks, and writes their results as JSON and as a chart."""

import argparse
import importlib
import json
import os
import tempfile
from pathlib import Path

from benchmarks import measure

GROUPS = ["core", "images", "server", "streams", "workloads", "crowd", "tenants"]
GROUPS += ["named", "docker", "harbor", "store", "live", "notebook", "network", "evals"]


def main():
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of: {' '.join(GROUPS)}")
    parser.add_argument("--out", type=Path, default=Path("dist/bench"), help="a folder")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {', '.join(sorted(unknown))}")
    options.out.mkdir(parents=True, exist_ok=True)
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


main()
