"""Docker's Engine API: the same clients, against Docker's engine and against `pinfold docker`."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from benchmarks.docker_engine import Docker, docker_engine
from benchmarks.measure import interleaved, show, timed, verdict
from pinfold.host.keeper_client import owner
from pinfold.host.state import state_dir
from pinfold.trees.remove import remove_tree
from tests.rigs.docker_clients import docker_cli
from tests.rigs.images import debian_rootfs
from tests.rigs.named import remove_all

COMPOSE = """
x-service: &service {image: debian, command: sleep 999, init: true}
services:
  db: {<<: *service, volumes: [data:/data]}
  cache: {<<: *service}
  web: {<<: *service, depends_on: [db, cache]}
volumes: {data: {}}
"""


def create_start_exec(docker, **host):
    started = time.perf_counter()
    container = docker.start("debian", **host)
    code, _ = docker.exec(container, ["true"])
    taken = time.perf_counter() - started
    docker.remove(container)
    if code:
        raise RuntimeError(f"true gave {code}")
    return taken


def compose_up(docker, folder):
    env = {"HOME": folder, "DOCKER_HOST": f"unix://{docker.socket_path}"}
    compose = ["unshare", "--net", docker_cli() / "bin/docker-compose", "-p", "app"]
    run = partial(subprocess.run, cwd=folder, env=env, check=True, capture_output=True)
    taken = timed(lambda: run([*compose, "up", "-d"]))()
    run([*compose, "down", "--volumes", "-t0"])
    return taken


def compare(engines, title, contender, rounds, at_least):
    contenders = {name: contender(docker) for name, docker in engines.items()}
    theirs, ours = show(title, interleaved(contenders, rounds, rest=0.1)).values()
    verdict("Docker / Pinfold", theirs / ours, at_least=at_least)


def measure(engines, folder):
    for docker in engines.values():
        docker.import_image(debian_rootfs(), "debian")
    os.sync()
    for network in ("bridge", "none"):
        work = partial(partial, create_start_exec, NetworkMode=network)
        compare(engines, f"Create, start and exec, on the network {network}", work, 30, 10)

    def one_exec(docker):
        return timed(partial(docker.exec, docker.start("debian"), ["true"]))

    compare(engines, "One exec through the Engine API", one_exec, 50, 8)
    Path(folder, "compose.yaml").write_text(COMPOSE)
    work = partial(partial, compose_up, folder=folder)
    compare(engines, "docker compose up, of three services", work, 10, 3)


def main():
    with ExitStack() as held:
        held.callback(owner, remove_tree, f"{state_dir()}/images")
        held.callback(remove_all)
        folder = held.enter_context(tempfile.TemporaryDirectory())
        argv = [sys.executable, "-m", "pinfold", "docker", "--socket", f"{folder}/sock"]
        server = held.enter_context(subprocess.Popen(argv, stderr=subprocess.PIPE))
        held.callback(server.terminate)
        server.stderr.readline()
        engines = {
            "Docker": held.enter_context(docker_engine(bridge=True, iptables=True)),
            "Pinfold": held.enter_context(closing(Docker(f"{folder}/sock"))),
        }
        measure(engines, folder)
