"""One suite for any engine at DOCKER_HOST. It needs `docker` on the PATH, and docker-py.

python cases.py BUSYBOX_TAR ANSWERS_JSON [CASE...]
"""

import io
import json
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).with_name("cases.sh")
SHELL = re.findall(r"^case_(\w+)", SCRIPT.read_text(), re.MULTILINE)


def py_swebenchs_calls(client):
    box = client.containers.create("base", "sleep 999", detach=True, name="sweb.eval.a__b-1.x")
    box.start()
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        (info := tarfile.TarInfo("eval.sh")).size = 9
        tar.addfile(info, io.BytesIO(b"echo ran\n"))
    yield box.put_archive("/tmp", packed.getvalue())
    yield [box.exec_run("sh /tmp/eval.sh", workdir="/", user="root") for _ in range(100)]
    yield box.exec_run(["sh", "-c", "echo o; echo e >&2; exit 2"], demux=True)
    job = client.api.exec_create(box.id, "seq 3")["Id"]
    yield b"".join(client.api.exec_start(job, stream=True))
    yield {key: client.api.exec_inspect(job)[key] for key in ("Running", "ExitCode")}
    chunks, facts = box.get_archive("/tmp/eval.sh")
    yield len(b"".join(chunks)) > 512, facts["name"], facts["size"], facts["mode"]


def py_a_terminal_is_resized(client):
    script = "until stty size 2>&1 | grep '41 111'; do sleep .05; done; read w; echo got $w"
    box = client.containers.create("base", ["sh", "-c", script], tty=True, stdin_open=True)
    sock = box.attach_socket(params={"stdin": 1, "stdout": 1, "stream": 1})._sock
    box.start()
    box.resize(41, 111)
    said = b""
    while b"\n" not in said:
        said += sock.recv(100)
    sock.sendall(b"word\n")
    yield said + b"".join(iter(lambda: sock.recv(100), b"")), box.wait()["StatusCode"]


def py_running_and_errors(client):
    import docker

    yield client.ping(), client.containers.run("base", "echo hi", remove=True)
    for call in (
        lambda: client.containers.get("absent"),
        lambda: client.images.get("absent"),
        lambda: client.containers.create("absent"),
        lambda: client.networks.get("absent"),
        lambda: client.volumes.get("absent"),
        lambda: client.containers.run("base", "false"),
        lambda: client.containers.create("base", "true", name="no good"),
        lambda: client.images.build(fileobj=io.BytesIO(b"FROM base\nRUN false")),
    ):
        try:
            yield call()
        except docker.errors.DockerException as error:
            yield type(error).__name__
    image, _ = client.images.build(fileobj=io.BytesIO(b"FROM base\nLABEL a=b"), tag="py:1")
    yield image.tags, image.labels, [each.tags for each in client.images.list("py")]


def py_stats_ports_and_memory(client):
    box = client.containers.run("base", "sleep 999", detach=True, mem_limit="64m", pids_limit=99)
    stats = box.stats(stream=False)
    yield stats["memory_stats"]["limit"], stats["memory_stats"]["usage"] > 0
    yield stats["cpu_stats"]["cpu_usage"]["total_usage"] > 0, stats["pids_stats"]["current"] > 0
    box = client.containers.run("base", "sleep 999", detach=True, ports={80: ("127.0.0.1", None)})
    box.reload()
    yield [(key, [at["HostIp"] for at in found]) for key, found in box.ports.items()]
    options = {"detach": True, "mem_limit": "32m", "memswap_limit": "32m"}
    box = client.containers.run("base", "tail /dev/zero", **options)
    yield box.wait()["StatusCode"]


PYTHON = {name[3:]: case for name, case in [*vars().items()] if name[:3] == "py_"}


def answer(name, client):
    if name in PYTHON:
        return repr([*PYTHON[name](client)])
    with tempfile.TemporaryDirectory() as folder:
        argv = ["sh", "-ec", f'. "$0"; case_{name}', SCRIPT.resolve()]
        done = subprocess.run(argv, cwd=folder, capture_output=True, text=True, timeout=120)
    return done.stdout + (f"FAILED: {done.stderr}" if done.returncode else "")


def main(rootfs, target, *names):
    import docker

    client, answers = docker.from_env(), {}
    subprocess.run(["docker", "import", rootfs, "base"], check=True, stdout=subprocess.DEVNULL)
    for name in names or [*SHELL, *PYTHON]:
        try:
            answers[name] = answer(name, client)
        except Exception as error:
            answers[name] = f"FAILED: {error!r}"
        while left := client.api.containers(all=True, quiet=True):
            ids = [each["Id"] for each in left]
            if subprocess.run(["docker", "rm", "-fv", *ids], capture_output=True).returncode:
                time.sleep(0.1)  # One is removing itself.
    with open(target, "w") as file:
        json.dump(answers, file, indent=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
