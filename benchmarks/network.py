"""The gateway beside a direct connection, and networks between sandboxes beside loopback.

The gateway's hosts are mocks in a private network namespace.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.measure import LIMITS, figure, heading, interleaved, show, verdict
from pinfold import Network, Sandbox
from tests.rigs.network import TOKEN, Rig

ROUNDS = 5
MEGABYTES = 300
CLIENT = """
import json, socket, statistics, subprocess, sys, time

megabytes, found = int(sys.argv[1]), {}
address = (socket.gethostbyname("allowed.test"), 19)

def fetch(size, room=bytearray(1 << 20)):
    started = time.perf_counter()
    with socket.create_connection(address) as sock:
        sock.send(b"%d\\n" % size)
        while size:
            size -= sock.recv_into(room) or sys.exit("the stream was cut short")
        return time.perf_counter() - started

found["new connection, ms"] = statistics.median(fetch(1) for _ in range(200)) * 1000
found["raw TCP, MB/s"] = megabytes / fetch(megabytes * 10**6)
for name, site in (
    ("HTTP", "http://allowed.test"),
    ("HTTPS", "https://allowed.test"),
    ("HTTPS with a secret", "https://other.test"),
):
    curl = ["curl", "-sSfo/dev/null", "-w%{speed_download}", f"{site}/bytes/{megabytes * 10**6}"]
    found[f"{name}, MB/s"] = float(subprocess.check_output(curl)) / 1e6
print(json.dumps(found))
"""
SINK = """
import socket
server, room = socket.create_server(("", 7000)), bytearray(1 << 20)
print(flush=True)
while True:
    with server.accept()[0] as client:
        while client.recv_into(room):
            pass
"""
SOURCE = """
import socket, sys, time
block, started = bytes(10**6), time.perf_counter()
with socket.create_connection((sys.argv[1], 7000)) as sock:
    for _ in range(int(sys.argv[2])):
        sock.sendall(block)
    sock.shutdown(socket.SHUT_WR)
    sock.recv(1)
print(time.perf_counter() - started)
"""


def _create(**settings):
    def contender():
        started = time.perf_counter()
        with Sandbox(**LIMITS, **settings):
            return time.perf_counter() - started

    return contender


def between_sandboxes():
    with Network() as net, Sandbox(join={net: "a"}) as a, Sandbox(join={net: "b"}) as b:
        creates = {"alone": _create(), "joining a network": _create(join={net: "c"})}
        alone, joining = show("A create", interleaved(creates, 100, rest=0.05)).values()
        verdict("joining adds", (joining - alone) * 1000, at_most=10, unit=" ms")
        for box in (a, b):
            next(iter(box.start([sys.executable, "-c", SINK])))

        def to(host):
            return lambda: float(a.run([sys.executable, "-c", SOURCE, host, "2000"]).stdout)

        sends = {"over loopback": to("127.0.0.1"), "to another member": to("b")}
        own, other = show("2,000 MB over TCP", interleaved(sends, 2 * ROUNDS, warm_up=1)).values()
        figure("over loopback", 2000 / own, " MB/s")
        figure("to another member", 2000 / other, " MB/s")
        verdict("of loopback's speed", own / other, at_least=0.5)


def measure():
    os.environ |= {"TOKEN": TOKEN, "CURL_CA_BUNDLE": os.environ["SSL_CERT_FILE"]}
    command = [sys.executable, "-c", CLIENT, str(MEGABYTES)]
    direct, through = [], []
    with Sandbox(allow=["allowed.test", "other.test"], secrets=["TOKEN@other.test"]) as box:
        for _ in range(ROUNDS):
            direct.append(json.loads(subprocess.check_output(command)))
            result = box.run(command)
            assert result.ok, result.stderr
            through.append(json.loads(result.stdout))
    return direct, through


def main():
    with tempfile.TemporaryDirectory() as folder, Rig(folder) as rig:
        runs = rig.call(measure)
    heading(f"Through the gateway, beside a direct connection: medians of {ROUNDS}")
    for name in runs[0][0]:
        direct, through = (statistics.median(run[name] for run in side) for side in runs)
        what, unit = name.split(",")
        figure(f"{what}, direct", direct, unit)
        if unit == " ms":
            verdict(what, through, at_most=round(direct + 2, 2), unit=unit)
        else:
            verdict(what, through, at_least=round(min(300, direct / 2)), unit=unit)
    between_sandboxes()
