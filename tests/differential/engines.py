"""Running the probes under Docker's engine and under Pinfold.

    python -m tests.differential.engines FILE [--quick]

writes Docker's answers, for the tests to compare with. That needs root, and the tests do not.
"""

import json
import sys
from pathlib import Path

from benchmarks.docker_engine import docker_engine
from pinfold import Sandbox
from tests.differential.probes import MEMORY, SETS
from tests.rigs.services import large_rootfs, services_rootfs

CPUS, PIDS = 1, 512


def rootfs(sets):
    return large_rootfs() if "large" in sets else services_rootfs()


def _each(probes, run):
    answers = {}
    for name, script in probes.items():
        # Not `timeout`, whose own session and signals would be what some probes see.
        code, output = run(["bash", "-c", f"exec 2>&1; {script}"], name.partition("@")[2])
        answers[name] = f"{output}[{code}]"
    return answers


def under_pinfold(image, probes):
    with Sandbox(image=image, memory=MEMORY, cpus=CPUS, pids=PIDS) as box:

        def run(command, user):
            result = box.run(command, user=user or None, timeout=120)
            return result.exit_code, result.stdout

        return _each(probes, run)


def under_docker(docker, image, probes):
    limits = {"Memory": MEMORY, "MemorySwap": MEMORY, "NanoCpus": CPUS * 10**9, "PidsLimit": PIDS}
    container = docker.start(image, NetworkMode="bridge", **limits)

    def run(command, user):
        code, output = docker.exec(container, command, user)
        return code, output.decode()

    try:
        return _each(probes, run)
    finally:
        docker.remove(container)


if __name__ == "__main__":
    chosen = [name for name in SETS if name != "large" or "--quick" not in sys.argv]
    with docker_engine(bridge=True) as engine:
        engine.import_image(rootfs(chosen), "probed")
        found = {name: under_docker(engine, "probed", SETS[name]) for name in chosen}
    Path(sys.argv[1]).write_text(json.dumps(found, indent=1))
