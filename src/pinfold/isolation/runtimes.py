"""What a sandbox's programs run on. This is all that the rest of Pinfold knows of the choice."""

from __future__ import annotations

from pinfold.isolation import host_root

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pinfold.isolation.cgroups import Cgroup
    from pinfold.isolation.mount import Mount
    from pinfold.isolation.plan import Plan
    from pinfold.spec.sandbox import Spec


class Runtime:
    """The host's kernel, behind bubblewrap. Another runtime changes what it needs to."""

    may_be_host_root = True  # Where root's ids cannot be shifted, and with a warning.

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}  # What a manifest keeps for it.

    def account(self) -> tuple[str, int, int]:
        """The name and ids of the user in a host root."""
        return host_root.account()

    def mounts(self) -> list[Mount]:
        """What it adds to the sandbox's tree."""
        return []

    def adapt(self, spec: Spec, plan: Plan, setup: dict[str, Any]) -> None:
        """Change what the keeper and execd are told, or refuse what it cannot do."""

    def counters(self, cgroup: Cgroup) -> dict[str, str]:
        """The files of the sandbox's cgroup that tell execd why a command failed."""
        return cgroup.counter_files()

    def cause(self) -> str | None:
        """Why the sandbox has ended unasked, if the runtime knows."""
        return None

    def confirm(self, pid: int) -> None:
        """Check a sandbox that has started, before it is given any command."""

    def execd_pids(self, pid: int) -> list[int]:
        """The host's processes that must be stopped in order to stop execd."""
        return [pid]


def runtime_for(spec: Spec) -> Runtime:
    if spec.runtime == "gvisor":
        from pinfold.isolation.gvisor import Gvisor

        return Gvisor()
    return Runtime()
