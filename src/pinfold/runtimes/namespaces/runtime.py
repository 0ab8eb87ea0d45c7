"""The caller's side of the namespaces runtime."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from pinfold.host import staged_python
from pinfold.runtimes import bubblewrap
from pinfold.runtimes.base import Machine, Runtime
from pinfold.spec.errors import InvalidError
from pinfold.spec.limits import DEFAULT_PIDS

if TYPE_CHECKING:
    from pinfold.host.doctor import Finding
    from pinfold.rootfs.plan import Plan


class Namespaces(Runtime):
    def require(self) -> None:
        bubblewrap.find()

    def examine(self, trial: Callable[[str], Finding], chosen: bool) -> Finding:
        return trial("sandbox")

    def start(self, plan: Plan) -> Machine:
        if plan["guard"] and plan["userns"]:
            raise InvalidError(
                "when root runs Pinfold, userns cannot go with a writable host folder: it would "
                "let the sandbox leave a privileged program there. Run as an ordinary user."
            )
        order: bubblewrap.Order = {
            "launcher": "pinfold.runtimes.namespaces.launcher",
            "limits": (*plan["limits"], DEFAULT_PIDS),
            "bwrap": bubblewrap.find(),
            "command": staged_python.command(plan["python"]),
            "environment": staged_python.ENVIRONMENT,
            "capabilities": plan["capabilities"],
            "seccomp": "seccomp-userns" if plan["userns"] else "seccomp",
        }
        forkable = not plan["host_network"] and staged_python.has_glibc(plan["python"])
        return Machine.launch(plan, {**order, "forkable": forkable}, {})


RUNTIME = Namespaces
