"""A sandbox under gVisor, whose processes are one program to the host."""

from __future__ import annotations

import os
from typing import Any

from pinfold.kernel.paths import RESOLVE_IN_ROOT, openat2
from pinfold.runtimes.base import Machine
from pinfold.runtimes.gvisor.launcher import GUEST_ROOT
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, printable


class GvisorMachine(Machine):
    """Its state's `depth` is how far below `pid` gVisor's kernel is."""

    options: dict[str, Any]  # For `execd.gvisor`.

    def setup(self, fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        # Inode numbers are gVisor's own inside, so `confirm` compares them instead of execd.
        self._expected = fields["expected"]
        outside = {"expected": [], "guard": False}
        return fields | outside | {"platform": "gvisor.platform", "options": self.options}, {}

    def confirm(self) -> None:
        super().confirm()
        root = os.open(f"/proc/{self.pid}/root{GUEST_ROOT}", os.O_PATH)
        try:
            for path, identity in self._expected:
                fd = openat2(root, path, os.O_PATH, RESOLVE_IN_ROOT)
                found = os.fstat(fd)
                os.close(fd)
                if f"{found.st_dev}:{found.st_ino}" != identity:
                    message = f"{printable(path)} was replaced while the sandbox was starting"
                    raise InvalidError(message, "bad_mount")
        finally:
            os.close(root)

    def why_ended(self) -> PinfoldError:
        out_of_memory, refused_forks = self.cgroup.events()
        if not (out_of_memory or refused_forks):
            return super().why_ended()
        what = "ran out of memory" if out_of_memory else "started too many processes"
        message = f"the sandbox {what} too fast for one command to be ended, so it was ended whole"
        return StateError(message, "sandbox_lost")

    def _signal_execd(self, number: int) -> None:
        """It goes to runsc's children: gVisor's kernel, and its file server."""
        parents = {}
        for name in filter(str.isdigit, os.listdir("/proc")):
            try:
                with open(f"/proc/{name}/stat", "rb") as file:
                    parents[int(name)] = int(file.read().rpartition(b")")[2].split()[1])
            except (OSError, IndexError):
                pass  # It has just ended.
        found = [self.pid]
        for _ in range(self.state["depth"]):
            found = [child for child, parent in parents.items() if parent in found]
        for pid in found:
            os.kill(pid, number)
