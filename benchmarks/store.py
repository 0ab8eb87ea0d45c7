"""Forty images that are built as SWE-bench's are: their disk, their pulls, and a shared store."""

import base64
import gzip
import hashlib
import io
import json
import os
import random
import socket
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.docker_engine import docker_engine
from benchmarks.measure import LIMITS, figure, heading, interleaved, show, timed, verdict
from pinfold import Sandbox
from pinfold.backends.local.origin import image_store
from pinfold.host.keeper_client import owner
from pinfold.host.state import state_dir
from pinfold.kernel import mounts
from pinfold.trees.remove import remove_tree
from pinfold.trees.stubs import object_folders
from pinfold.trees.usage import usage
from tests.images.rig import Made
from tests.rigs.images import debian_rootfs
from tests.rigs.registry import PASSWORD, USER, real_registry
from tests.support import installed

IMAGES, MANY_FILES = 40, 50_000
# An environment has one version of each package, as SWE-bench's for one repository do.
PACKAGES = {
    "numpy": ["2.2.6", "2.3.2"],
    "pandas": ["2.3.1"],
    "matplotlib": ["3.10.3", "3.10.5"],
    "sympy": ["1.13.3", "1.14.0"],
    "django": ["5.2.3", "5.2.4"],
    "pytest": ["8.3.5", "8.4.1"],
}
SITE = "usr/local/lib/python3.11/dist-packages"
_NOT_OWN = ("bin", "share", "installed")
WORK = {
    "import numpy and django": "python3 -B -c 'import numpy, django'",
    "read every file": "tar -c /usr/local /testbed | wc -c",
    "git status": "git -C /testbed status",
    "compile a package": f"python3 -m compileall -q -f /{SITE}/_pytest",
}


def package(name, version):
    def install(folder):
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", folder, f"{name}=={version}"], check=True)

    return installed(f"wheel-{name}-{version}", install)


class Corpus:
    """It makes layers, and counts their distinct content."""

    def __init__(self, folder):
        self.folder, self.sizes = folder, {}
        self.base = self.counted(debian_rootfs().read_bytes())

    def counted(self, plain):
        with tarfile.open(fileobj=io.BytesIO(plain)) as tar:
            for member in filter(tarfile.TarInfo.isfile, tar):
                data = plain[member.offset_data : member.offset_data + member.size]
                self.sizes[hashlib.sha1(data).digest()] = member.size
        return plain, gzip.compress(plain, 1)

    def layer(self, sources, mtime):
        """Each install gives its files new times, so no two layers are the same."""
        words = []
        for path, inside in sources:  # Docker refuses a layer that names a folder twice.
            own = [each for each in sorted(path.iterdir()) if each.name not in _NOT_OWN]
            words += [f"--transform=s,^{str(path)[1:]},{inside},", *own]
        tar = ["tar", "-c", "--owner=0", "--group=0", f"--mtime=@{mtime}", *words]
        return self.counted(subprocess.run(tar, check=True, capture_output=True).stdout)

    def image(self, *layers):
        layers = [self.base, *layers]
        return Made(*(plain for plain, _ in layers), packed=[packed for _, packed in layers])

    def instance(self, number):
        dice, checkout = random.Random(number), self.folder / f"checkout-{number}"
        chosen = [
            (package(name, dice.choice(versions)), SITE) for name, versions in PACKAGES.items()
        ]
        subprocess.run(
            [
                "git",
                "-c",
                "advice.detachedHead=false",
                "clone",
                "-q",
                "--no-hardlinks",
                self.folder / "origin",
                checkout,
            ],
            check=True,
        )
        subprocess.run(
            ["git", "-C", checkout, "checkout", "-q", "--detach", f"HEAD~{number}"], check=True
        )
        return self.image(self.layer(chosen, number), self.layer([(checkout, "testbed")], number))

    def many_files(self):
        every = [
            package(name, version) for name, versions in PACKAGES.items() for version in versions
        ]
        layers, files = [], len(tarfile.open(debian_rootfs()).getmembers())  # noqa: SIM115
        while files < MANY_FILES:
            layers.append(
                self.layer([(each, f"opt/{len(layers)}/{each.name}") for each in every], 0)
            )
            files += sum(len(names) for each in every for _, _, names in os.walk(each))
        return self.image(*layers), files


def enter_network_of(docker):
    """The registry must be where the engine can reach it, and there is no route out from there."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(str(docker.socket_path))
        pid = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    with open(f"/proc/{pid}/ns/net") as namespace:
        mounts.setns(namespace.fileno(), mounts.CLONE_NEWNET)


def pulls(docker, names, distinct):
    store, taken = image_store(state_dir()), {"Docker": 0, "Pinfold": 0}
    login = base64.b64encode(json.dumps({"username": USER, "password": PASSWORD}).encode())
    for name in names:
        for who, pull in (
            ("Docker", partial(docker.pull, name, login)),
            ("Pinfold", partial(store.pull, name)),
        ):
            os.sync()
            taken[who] += timed(pull)()
    heading(f"Pulling {IMAGES} images, one at a time")
    for who, seconds in taken.items():
        figure(who, seconds, " s")
    verdict("Pinfold / Docker", taken["Pinfold"] / taken["Docker"], at_most=1)
    store.compact()
    ours, theirs = usage([f"{state_dir()}/images"]), usage([f"{docker.socket_path.parent}/data"])
    heading(f"Their disk, with the sharing '{store.sharing()}' and no blobs")
    for who, size in (("Distinct content", distinct), ("Pinfold", ours), ("Docker", theirs)):
        figure(who, size / 1e6, " MB")
    verdict("Pinfold / distinct content", ours / distinct, at_most=1.2)
    verdict("Docker / Pinfold", theirs / ours, at_least=5)
    starts = [timed(lambda name=name: Sandbox(image=name).close())() for name in names]
    show("The first start of each", {"Pinfold": starts})
    for title in ("Their disk while all are in the working set", "After `compact --idle`"):
        heading(title)
        figure("Pinfold", (ours := usage([f"{state_dir()}/images"])) / 1e6, " MB")
        figure("Pinfold / distinct content", ours / distinct)
        store.compact(idle=True)


def beside_copies(name):
    def sandbox(sharing):
        os.environ["PINFOLD_IMAGE_SHARING"] = sharing
        return Sandbox(image=name, **LIMITS)

    def contender(sharing, command):
        with sandbox(sharing) as box:
            started = time.perf_counter()
            assert box.run(command).ok
            return time.perf_counter() - started

    def create(sharing):
        started = time.perf_counter()
        with sandbox(sharing) as box:
            box.run(["true"])
            return time.perf_counter() - started

    for sharing in ("", "none"):  # In this order, as copies that are there already would be used.
        os.environ["PINFOLD_IMAGE_SHARING"] = sharing
        with image_store(state_dir()).acquire(name) as lease:
            assert bool(object_folders(lease.layers)) != bool(sharing), "the contenders are alike"
    jobs = {"Create and run true": (create, 60)}
    jobs |= {f"In a new sandbox, {t}": (partial(contender, command=c), 8) for t, c in WORK.items()}
    for title, (job, rounds) in jobs.items():
        contenders = {"copies": partial(job, "none"), "shared": partial(job, "")}
        before, now = show(title, interleaved(contenders, rounds, warm_up=1, rest=0.05)).values()
        verdict("shared / copies", now / before, at_most=1.05)
    os.environ.pop("PINFOLD_IMAGE_SHARING")


def first_start(folder, name, files):
    def start(home, **env):
        command = [
            sys.executable,
            "-m",
            "pinfold",
            "run",
            "--no-workspace",
            "--image",
            name,
            "true",
        ]
        env = os.environ | env | {"PINFOLD_HOME": str(folder / home)}
        subprocess.run(command[:5] + command[-1:], env=env, check=True)  # It stages Python once.
        os.sync()
        return timed(partial(subprocess.run, command, env=env, check=True))()

    pulled = start("pulling")
    publish = ["-m", "pinfold", "image", "publish", name, "--to", folder / "shared"]
    env = os.environ | {"PINFOLD_HOME": str(folder / "pulling")}
    subprocess.run([sys.executable, *publish], env=env, check=True, capture_output=True)
    shared = start("reading", PINFOLD_IMAGE_STORES=str(folder / "shared"))
    heading(f"The first start of an image of {files:,} files")
    figure("With a pull", pulled, " s")
    figure("From a shared store", shared, " s")
    verdict("shared / pull", shared / pulled, at_most=0.2)


def main():
    for name, versions in PACKAGES.items():
        for version in versions:
            package(name, version)
    with ExitStack() as held:
        held.callback(owner, remove_tree, f"{state_dir()}/images")
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        repo = Path(__file__).parents[1]
        subprocess.run(["git", "clone", "-q", "--no-local", repo, folder / "origin"], check=True)
        docker = held.enter_context(docker_engine())
        own = held.enter_context(open("/proc/self/ns/net"))
        held.callback(mounts.setns, own.fileno(), mounts.CLONE_NEWNET)
        enter_network_of(docker)
        registry, corpus = held.enter_context(real_registry(folder)), Corpus(folder)
        registry.log_in(folder)
        os.environ["DOCKER_CONFIG"] = str(folder)
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            names = [
                *threads.map(
                    lambda n: registry.upload(corpus.instance(n), f"task:{n}"), range(IMAGES)
                )
            ]
        pulls(docker, names, sum(corpus.sizes.values()))
        beside_copies(names[0])
        image, files = corpus.many_files()
        first_start(folder, registry.upload(image, "many:1"), files)
