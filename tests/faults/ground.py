"""What every trial stands on: a state directory, a registry, the fuse, and the choice of moment."""

import contextlib
import io
import json
import os
import random
import time
from collections import namedtuple
from multiprocessing import Pipe

from pinfold.cli.group import pinfold
from pinfold.kernel import mounts
from tests.faults import fuse
from tests.faults.census import PATIENCE, Census, any_on_host, kill, until
from tests.images.rig import Made, file
from tests.rigs.images import busybox_rootfs
from tests.rigs.registry import ScriptedRegistry

IMAGE = "test-busybox"
FILES = ("a", "b", "c")
_STARTERS = ("bwrap", "template")
Span = namedtuple("Span", "steps seconds")


def content(name, version, size=300_000):
    return random.Random(f"{name} {version}").randbytes(size)


def lines(count):
    return "".join(f"{n}\n" for n in range(count + 1)).encode()


def diff(count):
    """It takes each of FILES from `lines(count - 1)` to `lines(count)`, and would apply twice."""
    hunk = f"@@ -{count},0 +{count + 1} @@\n+{count}\n"
    return "".join(f"--- a/{name}.txt\n+++ b/{name}.txt\n{hunk}" for name in FILES)


def mount_small_disk(folder):
    """In a mount namespace of this process's own. A user then has one id, and must exec."""
    uid, gid = os.geteuid(), os.getegid()
    mounts.unshare(mounts.CLONE_NEWNS | (mounts.CLONE_NEWUSER if uid else 0))
    if uid:
        maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as mapping:
                mapping.write(text)
    mounts.mount(None, "/", mounts.MS_REC | mounts.MS_PRIVATE)
    if uid and os.path.exists("/etc/subuid"):  # Those ids do not exist in this namespace.
        mounts.move_mount(mounts.open_tree(os.open(os.devnull, os.O_PATH)), "/etc/subuid")
    mounts.mount("tmpfs", folder, 0, "size=96m,nr_inodes=3000,mode=755")


class Child:
    """A forked process that runs `work(pipe)`."""

    def __init__(self, work):
        self.pipe, theirs = Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                work(theirs)
            except BaseException:
                import traceback

                theirs.send(("crashed", traceback.format_exc()))
            finally:
                os._exit(0)
        theirs.close()

    def hear(self):
        assert self.pipe.poll(PATIENCE), "it hung"
        kind, value = self.pipe.recv()
        assert kind != "crashed", value
        return kind, value

    def end(self):
        self.pipe.close()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)


def _gc(pipe):
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.suppress(SystemExit):
        pinfold(["gc", "--json"])
    pipe.send(("gc", json.loads(said.getvalue())))


class Ground:
    def __init__(self, folder, seed):
        self.folder, self.disk, self.home = folder, folder / "disk", folder / "disk/home"
        self.rng = random.Random(seed)
        os.environ.update(PINFOLD_HOME=str(self.home), DOCKER_CONFIG=str(folder))
        os.environ.pop("PINFOLD_REGISTRY_MIRRORS", None)
        self.census = Census(self.home)
        self.fuse_path = str(folder / "fuse")
        (folder / "fuse").write_bytes(bytes(24))
        self.fuse = fuse.cells(self.fuse_path)
        self.registry = ScriptedRegistry()
        layers = ([file(name, content(name, "pulled"))] for name in FILES)
        self.remote_image = self.registry.add(Made(busybox_rootfs().read_bytes(), *layers))
        self._collecting = None

    def arm(self, step):
        self.fuse[fuse.COUNT], self.fuse[fuse.HELD], self.fuse[fuse.AT] = 0, 0, step

    def disarm(self):
        self.fuse[fuse.AT] = self.fuse[fuse.HELD] = 0

    def choose(self, span):
        """A step to hold at, or else seconds to wait. Only those reach into execd's own work."""
        if span is None:
            return fuse.NEVER, None
        if self.rng.random() < span.steps / (span.steps + 25):
            return self.rng.randint(1, span.steps), None
        return fuse.NEVER, self.rng.uniform(0, span.seconds)

    def reach(self, seconds, finished):
        """Wait for the chosen moment. False if the work ended first."""
        if seconds is not None:
            time.sleep(seconds)
        else:
            until(lambda: self.fuse[fuse.HELD] or finished(), "it hung with no fault")
        return not finished()

    def strike(self, fault, spared, caller):
        """False if there was nothing to hit."""
        ours = [p for p in self.census.processes() if p.pid not in spared and p.state != "Z"]
        if fault == "disk":
            return self._fill()
        if fault == "gc":
            self._collecting = Child(_gc)
            self._collecting.pipe.poll(0.5)  # It may be waiting for a lock of the held process.
            return True
        if fault == "everything":  # As when a container or a whole cgroup is killed.
            while kill(ours) and any_on_host(ours):
                ours = [p for p in self.census.processes() if p.pid not in spared]
            return True
        names = {p.pid: p.name for p in self.census.processes()}
        victims = {
            "caller": [p for p in ours if p.pid == caller],
            "keeper": [p for p in ours if p.name == "pinfold-keeper" != names.get(p.parent)],
            "daemon": [p for p in ours if p.name == "pinfold-daemon"],
            "job": [p for p in ours if p.name == "pinfold-keeper" == names.get(p.parent)],
            "template": [p for p in ours if p.name == "template" == names.get(p.parent)],
            "execd": [
                p for p in ours if p.name not in _STARTERS and names.get(p.parent) in _STARTERS
            ],
        }
        return kill(victims["caller" if fault == "server" else fault][:1])

    def _fill(self):
        assert os.path.ismount(self.disk), "only a disk of our own is ever filled"
        inodes = self.rng.random() < 0.5  # Only this stops a tmpfs from making folders.
        with contextlib.suppress(OSError), open(self.disk / "filler", "wb") as filler:
            size = 0
            while room := os.statvfs(self.disk).f_bavail * 4096:
                os.posix_fallocate(filler.fileno(), size, room)
                size += room
        with contextlib.suppress(OSError):
            for number in range(3000 * inodes):
                os.mknod(self.disk / f"filler{number}")
        return True

    def make_room(self):
        for path in self.disk.glob("filler*"):
            path.unlink()

    def gc(self):
        if self._collecting:
            self._finish_gc()
        self._collecting = Child(_gc)
        self._finish_gc()

    def _finish_gc(self):
        child, self._collecting = self._collecting, None
        report = child.hear()[1]
        child.end()
        assert not report["problems"], report
