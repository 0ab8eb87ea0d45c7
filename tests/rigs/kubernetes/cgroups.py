"""A child of each of this process's own v1 cgroups, to hold a whole cluster."""

import os
import shlex
from pathlib import Path

from pinfold.host.cgroups.mounts import Hierarchies
from tests.support import eventually


def hierarchies():
    """The controllers of each v1 hierarchy, as `mount -o` takes them, and our own folder there."""
    own = Path("/proc/self/cgroup").read_text()
    trees = Hierarchies(own, Path("/proc/self/mountinfo").read_text())
    names = [line.split(":")[1] for line in own.splitlines()]
    found = {name: trees.folder(name.split(",")[0]) for name in names if name}
    return {name: Path(folder) for name, folder in found.items() if folder}


class Cgroups:
    def __init__(self):
        self.folders = [own / f"kubernetes-test-{os.getpid()}" for own in hierarchies().values()]

    def make(self):
        for folder in self.folders:
            folder.mkdir()
            for name in ("cpuset.cpus", "cpuset.mems"):
                if (folder / name).exists():
                    (folder / name).write_text((folder.parent / name).read_text())
            if (folder / "cpu.shares").exists():  # Else all its programs together weigh as one.
                (folder / "cpu.shares").write_text("8192")

    def joining(self, command):
        """The command, made to run in these cgroups."""
        joins = [f"echo 0 >{shlex.quote(str(folder))}/cgroup.procs" for folder in self.folders]
        return ["sh", "-ec", "; ".join([*joins, 'exec "$@"']), "sh", *command]

    def thaw(self):
        """A frozen process does not die, and its PID namespace waits for it."""
        for group in self._groups():
            try:
                with open(group / "freezer.state", "r+") as state:
                    state.write("THAWED")
            except OSError:
                pass

    def remove(self):
        def removed():
            self.thaw()
            for group in self._groups():
                try:
                    group.rmdir()
                except OSError:
                    pass
            return not any(folder.exists() for folder in self.folders)

        eventually(removed)

    def _groups(self):
        return [Path(path) for top in self.folders for path, *_ in os.walk(top, topdown=False)]
