"""All that Pinfold has on the machine for one state directory, apart from anyone else's."""

import contextlib
import glob
import os
import signal
import time
from collections import Counter, namedtuple
from pathlib import Path

from pinfold.host.cgroups.discovery import find_parent
from pinfold.host.cgroups.group import Cgroup
from pinfold.kernel import process

PATIENCE = 110  # It only turns a hang into a failure.
Process = namedtuple("Process", "pid name state parent")
_STORED = """run/* run/*/* layers/* snapshots/* runtime/new-* runtime/old-* volumes/*/*
    images/record.new images/blobs/* images/partial/* images/images/* images/names/* images/holds/*
    images/work/* images/locks/* images/trash/* images/trees/*/* images/ready/*/*"""


def until(check, complaint):
    deadline, pause = time.monotonic() + PATIENCE, 0.002
    while not (value := check()):
        assert time.monotonic() < deadline, complaint() if callable(complaint) else complaint
        time.sleep(pause)
        pause = min(pause * 1.3, 0.2)
    return value


def descendants(top=None):
    children = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb", 0) as file:
            head, _, rest = file.read().decode("latin-1").rpartition(") ")
            state, parent, _ = rest.split(None, 2)
            found = Process(int(pid), head.partition("(")[2], state, int(parent))
            children.setdefault(found.parent, []).append(found)
    family = list(children.get(top or os.getpid(), ()))
    for member in family:
        family += [_named(child, member) for child in children.pop(member.pid, ())]
    return family


def _named(child, parent):
    """A keeper's zygote, and the process that waits for it, are "template". Its forks are not."""
    if parent.name == "pinfold-keeper" and child.name == "pinfold-forker":
        return child._replace(name="template")
    with contextlib.suppress(OSError):
        if parent.name == "template" and _depth(parent) == _depth():
            return child._replace(name="template")
    return child


def _depth(process=None):
    """How many PID namespaces it is in."""
    status = Path(f"/proc/{process.pid if process else 'self'}/status").read_text()
    return len(status.partition("NSpid:")[2].partition("\n")[0].split())


def any_on_host(processes):
    """Whether a caller, a keeper or its child is among them. One that is starting is `python`."""
    return any(
        each.name.startswith(("pinfold-keeper", "pinfold-daemon", "python")) for each in processes
    )


def kill(processes):
    """True if any of them was still there."""
    hit = False
    for each in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(each.pid, signal.SIGKILL)
            hit = True
    return hit


class Census:
    """Make it before the first sandbox. Orphans become this process's, so none can slip away."""

    def __init__(self, home):
        self.home = Path(home)
        process.prctl(process.PR_SET_CHILD_SUBREAPER, 1)
        parent = find_parent(os.getpid())
        self._outer = set(parent.folders.values()) if parent.version == 1 else set()
        own = {f"{folder}/census-{os.getpid()}" for folder in self._outer}
        for folder in own:
            os.mkdir(folder)
            Path(folder, "cgroup.procs").write_text("0")
        # Under v2 the parent is shared, and only what appears from now on can be ours.
        self._cgroups = own or set(parent.folders.values())
        self._foreign = set()
        self._foreign = set(self.cgroups())

    def close(self):
        for name in self.cgroups() if self._outer else ():
            Cgroup(1, {"freezer" if "/freezer/" in name else "other": name}).thaw()
        until(lambda: not kill(self.processes()), self.processes)
        for folder in self._outer:
            Path(folder, "cgroup.procs").write_text("0")
            for nested, _, _ in os.walk(f"{folder}/census-{os.getpid()}", topdown=False):
                os.rmdir(nested)

    def processes(self):
        found = descendants()
        for each in found:
            if each.state == "Z" and each.parent == os.getpid():
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(each.pid, os.WNOHANG)
        return [each for each in found if each.state != "Z" or each.parent != os.getpid()]

    def cgroups(self):
        found = (path for folder in self._cgroups for path in glob.glob(f"{folder}/pinfold-*"))
        return [path for path in found if path not in self._foreign]

    def take(self):
        found = Counter(f"process {each.name}" for each in self.processes())
        del found["process template"]  # It lasts as long as its keeper, and starts when needed.
        found["cgroups"] = len(self.cgroups())
        found["mounts"] = Path("/proc/self/mountinfo").read_text().count(str(self.home.parent))
        for pattern in _STORED.split():
            found[pattern] = len(glob.glob(pattern, root_dir=self.home))
        return +found

    def returns_to(self, before, meanwhile=lambda: None):
        def complaint():
            now = self.take()
            return f"left behind: {dict(now - before)}; missing: {dict(before - now)}"

        until(lambda: self.take() == before or meanwhile(), complaint)
