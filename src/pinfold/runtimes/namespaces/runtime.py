"""The caller's side of the namespaces runtime. By its other name, bubblewrap always starts it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from pinfold.host import staged_python
from pinfold.host.apparmor import find_bubblewrap
from pinfold.host.keeper_client import ids, keeper
from pinfold.host.state import state_dir
from pinfold.runtimes import bubblewrap
from pinfold.runtimes.base import Machine, Runtime
from pinfold.spec.errors import InvalidError
from pinfold.spec.limits import DEFAULT_PIDS
from pinfold.spec.runtimes import DEFAULT

if TYPE_CHECKING:
    from pinfold.host.doctor import Finding
    from pinfold.rootfs.plan import Plan
    from pinfold.spec.sandbox import Spec

_LAUNCHER = "pinfold.runtimes.namespaces.launcher"


class Namespaces(Runtime):
    def require(self) -> None:
        if self.name != DEFAULT:
            bubblewrap.find()

    def examine(self, trial: Callable[[str], Finding]) -> Finding:
        return trial("sandbox" if self.name == DEFAULT else f"sandbox under {self.name}")

    def prepare(self, spec: Spec) -> None:
        if self.name == DEFAULT:
            idmapped = ids().real_root and spec.filesystem != "host"
            staged = bool(spec.image or spec.review or spec.limits.memory)
            python = staged_python.folder(state_dir())
            keeper().ask(("prepare", _LAUNCHER, python, idmapped, staged)).close()

    def start(self, plan: Plan) -> Machine:
        if plan["guard"] and plan["userns"]:
            raise InvalidError(
                "when root runs Pinfold, userns cannot go with a writable host directory: it would "
                "let the sandbox leave a privileged program there. Run as an ordinary user."
            )
        self.require()
        # Where execd's own filter refuses namespaces, it does so with an exception for execd.
        userns = plan["userns"] or "no_userns" in plan["intercepts"]
        order: bubblewrap.Order = {
            "launcher": _LAUNCHER,
            "limits": (*plan["limits"], DEFAULT_PIDS),
            "bwrap": find_bubblewrap() or "",
            "command": staged_python.command(plan["python"]),
            "environment": staged_python.ENVIRONMENT,
            "capabilities": plan["capabilities"] * plan["privileged"],
            "seccomp": "seccomp-userns" if userns else "seccomp",
        }
        return Machine.launch(plan, {**order, "direct": self.name == DEFAULT}, {})


RUNTIME = Namespaces
