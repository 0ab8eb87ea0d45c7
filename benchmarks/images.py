"""Sandboxes from an image, beside a real Docker engine through its API. Needs root, for Docker."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks import peers
from benchmarks.core import create_and_run, run_true
from benchmarks.docker_engine import docker_engine
from benchmarks.measure import (
    IMAGE,
    LIMITS,
    figure,
    import_image,
    interleaved,
    show,
    timed,
    verdict,
)
from pinfold import Pool, Sandbox
from tests.rigs.images import debian_rootfs

AT_ONCE = 8
CHANGE = ["sh", "-c", "head -c 10000000 /dev/urandom > /changed"]
CHECK = ["test", "-s", "/changed"]


def in_docker(docker, container, command):
    status, output = docker.exec(container, command)
    if status:
        raise RuntimeError(f"{command} failed in Docker: {output!r}")


def in_a_new_container(docker, image=IMAGE):
    started = time.perf_counter()
    container = docker.start(image)
    in_docker(docker, container, ["true"])
    taken = time.perf_counter() - started
    docker.remove(container)
    return taken


def creation(docker, workspace):
    def from_pool():
        started = time.perf_counter()
        with pool.acquire() as box:
            run_true(box)
            taken = time.perf_counter() - started
        while pool.ready < 2:  # Its refilling must not be charged to the next contender.
            time.sleep(0.005)
        return taken

    with Pool(2, image=IMAGE, **LIMITS) as pool:
        contenders = {
            "Pinfold": create_and_run(image=IMAGE, **LIMITS),
            "Pinfold, from a pool": from_pool,
            "bubblewrap (no image or limits)": peers.bubblewrap(workspace),
            "Docker's engine API": lambda: in_a_new_container(docker),
        }
        if sandlock := peers.sandlock(workspace):
            contenders["sandlock (no image or limits)"] = sandlock
        samples = interleaved(contenders, 100, rest=0.05)
    medians = show("Create from an image, and run one command", samples)
    cold, warm, bubblewrap, theirs, *sandlock = medians.values()
    verdict("Docker / Pinfold", theirs / cold, at_least=25)
    verdict("Pinfold / bubblewrap", cold / bubblewrap, at_most=1.4)
    verdict("Docker / Pinfold from a pool", theirs / warm, at_least=150)
    if sandlock:
        verdict("sandlock / Pinfold from a pool", sandlock[0] / warm, at_least=1)


def one_command(docker):
    container = docker.start(IMAGE)
    with Sandbox(image=IMAGE, **LIMITS) as box:
        contenders = {
            "Pinfold": timed(lambda: run_true(box)),
            "Docker's engine API": timed(lambda: in_docker(docker, container, ["true"])),
        }
        # Docker goes on tidying up after it answers, which would be charged to a lone next call.
        samples = interleaved(contenders, 20, at_a_time=10, rest=0.05)
    docker.remove(container)
    ours, theirs = show("One command, beside Docker", samples).values()
    verdict("Docker / Pinfold", theirs / ours, at_least=25)


def sustained(docker):
    def with_docker():
        with closing(docker.another()) as own:
            in_a_new_container(own)

    def cycles(cycle, count):
        def contender():
            started = time.perf_counter()
            with ThreadPoolExecutor(AT_ONCE) as threads:
                for _ in threads.map(lambda _: cycle(), range(count)):
                    pass
            return (time.perf_counter() - started) / count

        return contender

    contenders = {
        "Pinfold": cycles(create_and_run(image=IMAGE, **LIMITS), 400),
        "Docker's engine API": cycles(with_docker, 48),
    }
    samples = interleaved(contenders, 3, warm_up=1, rest=1)
    title = f"Sustained create, run and delete, {AT_ONCE} at a time: time for each"
    ours, theirs = show(title, samples).values()
    figure("Pinfold", 1 / ours, " a second")
    figure("Docker", 1 / theirs, " a second")
    verdict("Pinfold's rate / Docker's", theirs / ours, at_least=25)


def snapshot_and_restore(docker):
    def with_pinfold(stored):
        with Sandbox(image=IMAGE, **LIMITS) as box:
            box.run(CHANGE)
            started = time.perf_counter()
            snapshot = stored and box.snapshot()
            with Sandbox(snapshot=snapshot, **LIMITS) if stored else box.fork() as copy:
                if not copy.run(CHECK).ok:
                    raise RuntimeError("the change was not copied")
                taken = time.perf_counter() - started
        if snapshot:
            snapshot.delete()
        return taken

    def with_docker():
        container = docker.start(IMAGE)
        in_docker(docker, container, CHANGE)
        started = time.perf_counter()
        image = docker.commit(container)
        restored = docker.start(image)
        in_docker(docker, restored, CHECK)
        taken = time.perf_counter() - started
        docker.remove(restored)
        docker.remove(container)
        docker.remove_image(image)
        return taken

    contenders = {
        "box.snapshot(), Sandbox(snapshot=…), run": lambda: with_pinfold(stored=True),
        "box.fork(), run": lambda: with_pinfold(stored=False),
        "Docker: commit, run": with_docker,
    }
    samples = interleaved(contenders, 20, warm_up=1, rest=0.05)
    stored, forked, theirs = show("Copy a sandbox with a 10 MB change", samples).values()
    verdict("Docker / a snapshot that is synced to disk", theirs / stored, at_least=8)
    verdict("Docker / a fork", theirs / forked, at_least=8)


def main():
    with tempfile.TemporaryDirectory() as workspace, docker_engine() as docker:
        import_image()
        docker.import_image(debian_rootfs(), IMAGE)
        os.sync()
        print(f"\nDocker {docker.version()}, and a Debian image")
        creation(docker, workspace)
        one_command(docker)
        snapshot_and_restore(docker)
        sustained(docker)
