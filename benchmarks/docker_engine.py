"""A real Docker engine to measure against, which touches nothing on the machine. It needs root.

    with docker_engine() as docker:
        docker.import_image(rootfs_tar, "base")
        container = docker.start("base")
        code, output = docker.exec(container, ["true"])

The engine is Debian's, unpacked into the test cache: installing it would start a service and
clash with any other Docker package. It runs in its own network, mount, PID and cgroup namespaces,
so its cgroups land beneath ours, and ending its first process ends all that it started.
"""

import fcntl
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.parse
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from benchmarks.measure import LIMITS
from pinfold.host.cgroups.discovery import find_parent
from pinfold.host.cgroups.group import Cgroup
from pinfold.host.cgroups.mounts import Hierarchies

PACKAGES = ("docker.io", "containerd", "runc", "tini", "libdevmapper1.02.1")
LENT = "PINFOLD_BENCH_DOCKER"  # The socket of an engine that root has started for us.

# Its arguments are the v1 hierarchies. Left to itself, the engine would write in /etc/docker and
# /opt, and raise the kernel's limits on keys.
_SET_UP = """
for folder in /run /opt /etc/docker; do
  [ ! -d $folder ] || mount -t tmpfs private $folder
done
ip link set lo up
umount --recursive /sys/fs/cgroup
if [ $# = 0 ]; then
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  mkdir /sys/fs/cgroup/engine
  echo 0 >/sys/fs/cgroup/engine/cgroup.procs
else
  mount -t tmpfs cgroup /sys/fs/cgroup
  for names; do
    mkdir "/sys/fs/cgroup/${names#name=}"
    mount -t cgroup -o "$names" cgroup "/sys/fs/cgroup/${names#name=}"
  done
fi
# PID 1 lives while its standard input is open, so the engine ends even if the benchmark is killed.
exec unshare --pid --fork --mount-proc sh -ec '
  for part in fs kernel vm; do mount --bind -o ro /proc/sys/$part /proc/sys/$part; done
  { dockerd --config-file daemon.json || true; touch ended; } &
  cat'
"""


class DockerError(Exception):
    pass


class _Connection(http.client.HTTPConnection):
    def __init__(self, path):
        super().__init__("docker", timeout=300, blocksize=1 << 20)
        self.socket_path = str(path)

    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        try:
            self.sock.connect(self.socket_path)
        except OSError:
            self.close()
            raise


class Docker:
    """The engine's API over one kept-alive connection, so that no client's start-up is measured."""

    def __init__(self, socket_path):
        self.socket_path = socket_path
        self._connection = _Connection(socket_path)

    def close(self):
        self._connection.close()

    def another(self):
        """A client of the same engine, for another thread."""
        return Docker(self.socket_path)

    def version(self):
        return self._json("GET", "/version")["Version"]

    def import_image(self, rootfs_tar, name):
        with open(rootfs_tar, "rb") as tar:
            progress = _request(
                self._connection, "POST", "/images/create", tar, fromSrc="-", repo=name
            )
        for line in progress.splitlines():  # A late failure comes inside a 200.
            if error := json.loads(line).get("error"):
                raise DockerError(error)

    def pull(self, name, login):
        how = {"fromImage": name, "headers": {"X-Registry-Auth": login}}
        if b'"error"' in (
            said := _request(self._connection, "POST", "/images/create", None, **how)
        ):
            raise DockerError(said[-500:].decode())

    def start(self, image, command=("sleep", "2147483647"), **host):
        """Create and start a container, by default with no network and our limits. Gives its id."""
        limits = {"Memory": LIMITS["memory"], "NanoCpus": LIMITS["cpus"] * 10**9}
        host = {"NetworkMode": "none", "PidsLimit": LIMITS["pids"], **limits, **host}
        config = {"Image": image, "Cmd": list(command), "HostConfig": host}
        container = self._json("POST", "/containers/create", config)["Id"]
        self._json("POST", f"/containers/{container}/start")
        return container

    def exec(self, container, command, user=""):
        """Run a command to its end. Returns its exit code, and stdout and stderr as they came."""
        config = {"Cmd": list(command), "AttachStdout": True, "AttachStderr": True, "User": user}
        run = self._json("POST", f"/containers/{container}/exec", config)["Id"]
        # The engine takes over the connection that carries the output, and closes it at the end.
        with closing(_Connection(self.socket_path)) as connection:
            frames = _request(connection, "POST", f"/exec/{run}/start", b"{}")
        output, at = bytearray(), 0
        while at < len(frames):
            end = at + 8 + int.from_bytes(frames[at + 4 : at + 8], "big")
            output += frames[at + 8 : end]
            at = end
        while (state := self._json("GET", f"/exec/{run}/json"))["Running"]:
            time.sleep(0.001)
        return state["ExitCode"], bytes(output)

    def commit(self, container):
        """Save a container's files as an image. Returns the image's id."""
        return self._json("POST", "/commit", {}, container=container)["Id"]

    def remove(self, container):
        self._json("DELETE", f"/containers/{container}", force="true")

    def remove_image(self, image):
        self._json("DELETE", f"/images/{image}", force="true")

    def _json(self, method, path, body=None, **query):
        data = None if body is None else json.dumps(body).encode()
        return json.loads(_request(self._connection, method, path, data, **query) or "null")


def _request(connection, method, path, body, headers=None, **query):
    kind = "application/x-tar" if hasattr(body, "read") else "application/json"
    url = f"/v1.41{path}?{urllib.parse.urlencode(query)}"
    connection.request(method, url, body, {"Content-Type": kind, **(headers or {})})
    response = connection.getresponse()
    data = response.read()
    if response.status >= 400:
        raise DockerError(f"{method} {path}: {response.status} {data.decode(errors='replace')}")
    return data


@contextmanager
def docker_engine(bridge=False, iptables=False):
    """Start an engine, give its `Docker` client, and afterwards remove every trace of it.

    With `bridge`, containers can have the default network. It has no route out. With `iptables`,
    whose rules stay in its own namespace, they also have names and published ports.
    """
    if lent := os.environ.get(LENT):
        with closing(Docker(lent)) as docker:
            yield docker
        return
    if os.geteuid() != 0:
        raise DockerError("the Docker engine needs root")
    programs = _unpacked()
    with ExitStack() as stack:
        # Not $TMPDIR, which may be too long for the engine's socket paths.
        temporary = tempfile.TemporaryDirectory(prefix="pinfold-docker-", dir="/var/tmp")
        folder = Path(stack.enter_context(temporary))
        (folder / "daemon.json").write_text(json.dumps(_settings(folder, bridge, iptables)))
        group, hierarchies = _make_cgroup(stack, folder.name)
        env = {
            "PATH": f"{programs}/usr/sbin:{programs}/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "LD_LIBRARY_PATH": ":".join(map(str, programs.glob("**/lib/*-linux-gnu"))),
            "container": "benchmark",  # Stops it from loading an AppArmor profile into the kernel.
        }
        engine = subprocess.Popen(
            ["unshare", "--net", "--mount", "--cgroup", "sh", "-ec", _SET_UP, "sh", *hierarchies],
            stdin=subprocess.PIPE,
            stdout=stack.enter_context(open(folder / "log", "wb")),
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=env,
            start_new_session=True,
            preexec_fn=group.join,  # noqa: PLW1509
        )
        stack.enter_context(engine)  # Leaving closes its standard input, and waits.
        docker = stack.enter_context(closing(Docker(folder / "docker.sock")))
        _wait_until_ready(docker, engine, folder)
        yield docker


def _settings(folder, bridge, iptables):
    return {
        "hosts": [f"unix://{folder}/docker.sock"],
        "data-root": f"{folder}/data",
        "deprecated-key-path": f"{folder}/key.json",
        "storage-driver": "overlay2",
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        "bridge": "" if bridge else "none",
        "iptables": iptables,
        "ip-forward": False,
        "ip-masq": False,
        "userland-proxy": iptables,
    }


def _make_cgroup(stack, name):
    """A child of our cgroup in every hierarchy, as Docker uses more of them than Pinfold does."""
    own = Path("/proc/self/cgroup").read_text()
    trees = Hierarchies(own, Path("/proc/self/mountinfo").read_text())
    if trees.version == 2:
        group = find_parent(os.getpid()).create(name)
        if not group:
            raise DockerError(f"the Docker engine needs cgroups, but {group.reason}")
        stack.callback(group.remove)
        return group, []
    v1 = [entry for line in own.splitlines() if (entry := line.split(":")[1])]
    folders = {}
    stack.callback(lambda: Cgroup(1, folders).remove())
    for entry in v1:
        controller = entry.split(",")[0]
        above = Path(trees.folder(controller))
        (above / name).mkdir()
        folders[controller] = str(above / name)
        if "cpuset" in entry.split(","):  # It starts with no CPUs, and then nothing can join.
            for setting in ("cpuset.cpus", "cpuset.mems"):
                (above / name / setting).write_text((above / setting).read_text())
    return Cgroup(1, folders), v1


def _wait_until_ready(docker, engine, folder):
    deadline = time.monotonic() + 120
    while engine.poll() is None and not (folder / "ended").exists() and time.monotonic() < deadline:
        try:
            docker.version()
            return
        except OSError:
            docker.close()
            time.sleep(0.05)
    raise DockerError("the engine did not start:\n" + (folder / "log").read_text()[-3000:])


def _unpacked():
    cache = Path(os.environ.get("PINFOLD_TEST_CACHE") or Path.home() / ".cache/pinfold-tests")
    cache.mkdir(parents=True, exist_ok=True)
    target = cache.resolve() / "docker-engine"
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            print(f"downloading {', '.join(PACKAGES)} into {target}", file=sys.stderr)
            stage = target.with_suffix(".partial")
            shutil.rmtree(stage, ignore_errors=True)
            stage.mkdir()
            download = ["apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", *PACKAGES]
            subprocess.run(download, cwd=stage, check=True)
            for package in list(stage.glob("*.deb")):
                subprocess.run(["dpkg-deb", "-x", package, stage], check=True)
                package.unlink()
            stage.rename(target)
    return target
