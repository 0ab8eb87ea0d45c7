"""A sandbox under gVisor, whose processes are one program to the host."""

from __future__ import annotations

import os
import weakref
from functools import cached_property
from typing import Any

from pinfold.execd.gvisor.supervisor import FULL
from pinfold.kernel.paths import RESOLVE_IN_ROOT, Fd, openat2
from pinfold.kernel.pidfd import Pidfd
from pinfold.protocol import STAGED_PATH, link, ops
from pinfold.runtimes.base import Machine
from pinfold.runtimes.gvisor.control import Control, why_not_saved
from pinfold.runtimes.gvisor.launcher import GUEST_ROOT
from pinfold.runtimes.gvisor.runsc import cpu_features
from pinfold.spec.errors import InvalidError, PinfoldError, StateError, printable

SAVING = "/checkpoint"  # In the scratch folder, and in runsc's tree.


class GvisorMachine(Machine):
    """Its state has `depth`, which is how far below `pid` gVisor's kernel is, the version of
    `runsc`, and why its memory is `unsavable`, if it is.

    One that can be saved is frozen by gVisor, whose kernel must stay awake in order to save it.
    """

    options: dict[str, Any]  # For `execd.gvisor`.
    _packets_when_reset = 0

    def setup(self, fields: ops.Setup) -> tuple[ops.Setup, dict[str, str]]:
        # Inode numbers are gVisor's own inside, so `confirm` compares them instead of execd.
        own = [STAGED_PATH] if fields.get("resumed") else []  # It is the checkpoint's.
        self._expected = [each for each in fields["expected"] if each[0] not in own]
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

    @property
    def _unsavable(self) -> str:
        return str(self.state.get("unsavable", "an earlier release of Pinfold started the sandbox"))

    @cached_property
    def _control(self) -> Control:
        return Control(weakref.proxy(self))

    @property
    def freezes_all(self) -> bool:
        return not self._unsavable or super().freezes_all

    def freeze(self) -> None:
        if self._unsavable:
            return super().freeze()
        self._control.reserve(4)  # For a checkpoint too, and for thawing.
        return self._switch("pause", "paused")

    def thaw(self) -> None:
        return super().thaw() if self._unsavable else self._switch("resume", "running")

    def _switch(self, verb: str, state: str) -> None:
        if (said := self._control.run(verb)) is not None and f"in state {state}" not in said:
            raise StateError(f"gVisor did not {verb}: {printable(said, 300)}", "freeze_timeout")

    def require_checkpoints(self) -> None:
        if self._unsavable:
            raise InvalidError(f"cannot save memory: {self._unsavable}", "live_unsupported")

    def checkpoint(self, folder: str) -> dict[str, Any]:
        self._control.reserve(3)
        save = "checkpoint --leave-running --compression=none --image-path="
        # gVisor resets outside connections in the middle of saving, and so saves the epoll sets
        # that hold them in a state that never was. An attempt that fails resets them first.
        if self._packets_sent() != self._packets_when_reset:
            self._control.run(save + FULL)
            self._packets_when_reset = self._packets_sent()
        try:
            if (said := self._control.run(save + SAVING)) is not None:
                raise why_not_saved(said)
        finally:
            for name in os.listdir(saving := self.scratch + SAVING):
                os.rename(f"{saving}/{name}", f"{folder}/{name}")
        return {"runsc": self.state["runsc"], "cpu": cpu_features()}

    def _packets_sent(self) -> int:
        """Over the link, by the sandbox."""
        with open(self._first_process().open("net/dev")) as file:
            return next(int(row[2]) for row in map(str.split, file) if row[0] == f"{link.DEVICE}:")

    def release(self) -> None:
        self._control.close()
        super().release()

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
