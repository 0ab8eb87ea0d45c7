"""A quiet tenant's commands, beside each of the loads that a noisy tenant can bring."""

import http.client
import json
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.light_client import LightClient
from benchmarks.measure import figure, found, show, verdict
from benchmarks.streams import added_memory
from tests.rigs.server import KEY_HEADER, serving

CONFIG = """
tenants.quiet.api_keys = ["quiet"]
tenants.noisy.api_keys = ["noisy"]
"""
ROUNDS, SAMPLES, INTERVAL = 3, 150, 0.03
IDLE, BESIDE = "on an idle server", "beside the load"


def post(server, path, body):
    connection = http.client.HTTPConnection(server.domain)
    headers = {KEY_HEADER: "noisy", "Content-Type": "application/json"}
    connection.request("POST", f"/v1/sandboxes{path}", body, headers)
    return connection


def read(connection, status=200):
    answer, size = connection.getresponse(), 0
    assert answer.status == status, answer.read()
    while piece := answer.read(1 << 20):
        size += len(piece)
    connection.close()
    return size


def binary_output(server, id):
    body = json.dumps({"command": "cat /tmp/random; cat /tmp/random >&2"})
    assert read(post(server, f"/{id}/pinfold/run", body)) > 64 << 20


def unread_lines(server, id):
    """Again and again, since such a command costs the most before the sockets have filled."""
    connection = post(server, f"/{id}/proxy/44772/command", json.dumps({"command": "yes ''"}))
    answer = connection.getresponse()
    assert answer.status == 200
    time.sleep(2)
    answer.close()
    connection.close()


def long_list(server, _, body=b'{"volumes":[' + b"{}," * 1_300_000 + b"{}]}"):
    read(post(server, "", body), 413)


LOADS = {
    "four runs with 32 MiB of binary output each": (binary_output, 4),
    "30 unread `yes ''`": (unread_lines, 30),
    "creates with 3.9 MB of empty volumes": (long_list, 1),
}


@contextmanager
def loaded(server, load, count):
    """From another process, so that the quiet client shares no GIL with it."""
    id = server.create(key="noisy")
    server.run(id, "head -c 16M /dev/urandom > /tmp/random", key="noisy")

    def repeat():
        try:
            while True:
                load(server, id)
        finally:
            os._exit(1)

    def clients():
        for _ in range(count):
            threading.Thread(target=repeat).start()
        signal.pause()

    process = multiprocessing.get_context("fork").Process(target=clients)
    process.start()
    try:
        yield
        assert process.is_alive(), "the load failed"
    finally:
        process.kill()
        process.join()
        server.http.delete(f"/v1/sandboxes/{id}", headers={KEY_HEADER: "noisy"})


def sample(client, sandbox):
    """Each time counts from when the command was due, so a stall counts for all that it delays."""
    began, taken = time.perf_counter(), []
    for number in range(SAMPLES):
        due = began + number * INTERVAL
        time.sleep(max(0, due - time.perf_counter()))
        client.run(sandbox)
        taken.append(time.perf_counter() - due)
    return taken


def main():
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        serving(Path(folder), config=CONFIG, key="quiet") as server,
    ):
        client, sandbox = LightClient(server), server.create()
        client.run(sandbox)
        for title, (load, count) in LOADS.items():
            samples = {IDLE: [], BESIDE: []}
            with added_memory(server.pid) as added:
                for _ in range(ROUNDS):
                    time.sleep(0.5)
                    samples[IDLE] += sample(client, sandbox)
                    with loaded(server, load, count):
                        samples[BESIDE] += sample(client, sandbox)
            show(f"A quiet tenant's `true`, beside {title}", samples)
            p99 = {name: timing["p99_ms"] for name, timing in found[-1]["timings"].items()}
            verdict("its p99, against the idle one", p99[BESIDE] / p99[IDLE], at_most=5)
            figure("the server's added memory", added(), " MB")
