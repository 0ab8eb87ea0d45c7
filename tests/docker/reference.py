"""Installs the clients, and stores what Docker's own engine answers to `cases`. It needs root.

python -m tests.docker.reference ANSWERS_JSON [--quick]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.docker_engine import docker_engine
from tests.rigs import docker_clients as clients
from tests.rigs.images import busybox_rootfs
from tests.rigs.services import services_rootfs

CASES = Path(__file__).with_name("cases.py")


def main(target, quick=None):
    services_rootfs()
    if not quick:
        clients.devcontainer_cli()
        for name in clients.PYTHON:
            clients.python_with(name)
    argv = [clients.python_with("docker-py"), CASES, busybox_rootfs(), target]
    with docker_engine(bridge=True, iptables=True) as docker, tempfile.TemporaryDirectory() as home:
        env = {"HOME": home, "PATH": f"{clients.docker_cli()}/bin:/usr/bin:/bin"}
        env |= {"DOCKER_HOST": f"unix://{docker.socket_path}", "DOCKER_BUILDKIT": "0"}
        subprocess.run(["unshare", "--net", *argv], env=env, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
