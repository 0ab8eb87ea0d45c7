"""A sandbox under gVisor, whose processes are one program to the host."""

from __future__ import annotations

import os
from typing import Any

from pinfold.kernel.paths import RESOLVE_IN_ROOT, Fd, openat2
from pinfold.kernel.pidfd import Pidfd
from pinfold.protocol import ops
from pinfold.runtimes.base import Machine
from pinfold.runtimes.gvisor.launcher import GUEST_ROOT
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, printable


class GvisorMachine(Machine):
    """Its state's `depth` is how far below `pid` gVisor's kernel is."""

    options: dict[str, Any]  # For `execd.gvisor`.

    def setup(self, fields: ops.Setup) -> tuple[ops.Setup, dict[str, str]]:
        # Inode numbers are gVisor's own inside, so `confirm` compares them instead of execd.
        self._expected = fields["expected"]
        # Its filters can answer a call, but not refer it.
        fields = fields | {"expected": [], "intercepts": [*{*fields["intercepts"]} & {"one_id"}]}
        return fields | {"platform": "gvisor.platform", "options": self.options}, {}

    def confirm(self) -> None:
        super().confirm()
        with Fd(self._first_process().open(f"root{GUEST_ROOT}", os.O_PATH)) as root:
            for path, identity in self._expected:
                with Fd(openat2(root, path, os.O_PATH, RESOLVE_IN_ROOT)) as fd:
                    found = os.fstat(fd)
                if f"{found.st_dev}:{found.st_ino}" != identity:
                    message = f"{printable(path)} was replaced while the sandbox was starting"
                    raise InvalidError(message, "bad_mount")

    def why_ended(self) -> PinfoldError:
        out_of_memory, refused_forks = self.cgroup.events()
        if not (out_of_memory or refused_forks):
            return super().why_ended()
        what = "ran out of memory" if out_of_memory else "started too many processes"
        message = f"the sandbox {what} too fast for one command to be ended, so it was ended whole"
        return StateError(message, "sandbox_lost")

    def _find_execd(self) -> list[Pidfd]:
        """runsc's children: gVisor's kernel, and its file server."""
        found = super()._find_execd()
        for _ in range(self.state["depth"]):
            found = [child for parent in found for child in parent.children()]
        return found
