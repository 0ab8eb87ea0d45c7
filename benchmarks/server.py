"""The server through OpenSandbox's SDK, beside the Docker engine's API. It needs root."""

import io
import os
import tempfile
import time
from pathlib import Path

import httpx
from opensandbox import SandboxSync

from benchmarks.docker_engine import docker_engine
from benchmarks.images import in_a_new_container
from benchmarks.light_client import LightClient
from benchmarks.measure import figure, heading, interleaved, show, timed, verdict
from benchmarks.streams import added_memory
from tests.rigs.images import debian_rootfs
from tests.rigs.server import serving

IMAGE = "base"
OURS, THEIRS = "pinfold serve, through the SDK", "Docker engine API"
TRANSFER = 2_000_000_000


def create(config):
    return SandboxSync.create(IMAGE, connection_config=config)


def run(sandbox):
    assert sandbox.commands.run("true").exit_code == 0


def run_in_docker(docker, container):
    # OpenSandbox's own daemon gives a command to bash too.
    assert docker.exec(container, ["bash", "-c", "true"])[0] == 0


def first_command(config, docker):
    def ours():
        started = time.perf_counter()
        run(sandbox := create(config))
        taken = time.perf_counter() - started
        sandbox.kill()
        return taken

    def theirs():
        started = time.perf_counter()
        run_in_docker(docker, container := docker.start(IMAGE))
        taken = time.perf_counter() - started
        docker.remove(container)
        return taken

    samples = interleaved({OURS: ours, THEIRS: theirs}, 30, rest=0.05)
    medians = show("Create through the SDK, and run a first command", samples)
    verdict("faster than Docker", medians[THEIRS] / medians[OURS], at_least=4)


def light_create(client, docker):
    def ours():
        started = time.perf_counter()
        client.run(sandbox := client.create(IMAGE))
        taken = time.perf_counter() - started
        client.delete(sandbox)
        return taken

    contenders = {"pinfold serve": ours, THEIRS: lambda: in_a_new_container(docker, IMAGE)}
    samples = interleaved(contenders, 30, rest=0.05)
    served, theirs = show("Create with a light client, and run a first command", samples).values()
    verdict("faster than Docker", theirs / served, at_least=15)


def one_command(sandbox, docker):
    container = docker.start(IMAGE)
    contenders = {
        OURS: timed(lambda: run(sandbox)),
        THEIRS: timed(lambda: run_in_docker(docker, container)),
    }
    samples = interleaved(contenders, 20, at_a_time=10, rest=0.05)
    medians = show("One command through the SDK", samples)
    verdict("faster than Docker", medians[THEIRS] / medians[OURS], at_least=8)


def light_command(client, docker):
    sandbox, container = client.create(IMAGE), docker.start(IMAGE)

    def theirs():
        assert docker.exec(container, ["true"])[0] == 0

    contenders = {"pinfold serve": timed(lambda: client.run(sandbox)), THEIRS: timed(theirs)}
    samples = interleaved(contenders, 20, at_a_time=10, rest=0.05)
    ours, docker_exec = show("One command over HTTP, with a light client", samples).values()
    verdict("faster than Docker", docker_exec / ours, at_least=15)


class Repeated(io.RawIOBase):
    """TRANSFER bytes that are never all in memory."""

    def __init__(self):
        self._left, self._block = TRANSFER, os.urandom(1 << 20)

    def read(self, size=-1):
        piece = self._block[: min(size, self._left)]
        self._left -= len(piece)
        return piece


def transfer(sandbox, pid):
    heading(f"A file of {TRANSFER / 1e9:.0f} GB, through the SDK")
    with added_memory(pid) as added:
        upload = timed(lambda: sandbox.files.write_file("/big", Repeated()))()
        started = time.perf_counter()
        pieces = sandbox.files.read_bytes_stream("/big", chunk_size=1 << 20)
        assert sum(map(len, pieces)) == TRANSFER
        download = time.perf_counter() - started
    figure("upload", TRANSFER / 1e6 / upload, " MB/s")
    figure("download", TRANSFER / 1e6 / download, " MB/s")
    verdict("the server's added memory", added(), at_most=100, unit=" MB")


def main():
    os.environ["OPENSANDBOX_DISABLE_METRICS"] = "1"
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        serving(Path(folder), images={IMAGE: debian_rootfs()}) as server,
        httpx.HTTPTransport() as transport,
    ):
        config = server.sdk(transport=transport)
        with docker_engine() as docker:
            docker.import_image(debian_rootfs(), IMAGE)
            first_command(config, docker)
            one_command(sandbox := create(config), docker)
            light_create(LightClient(server), docker)
            light_command(LightClient(server), docker)
        transfer(sandbox, server.pid)
        sandbox.kill()
