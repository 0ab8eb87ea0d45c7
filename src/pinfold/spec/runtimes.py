"""The runtimes, and what each can do. The rest of Pinfold asks for a capability, not a name."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    RuntimeName = Literal["bubblewrap", "gvisor", "namespaces"]
    Capability = Literal[
        "any_account",  # On the host's root, the one user need not be uid 0.
        "blocking_streams",  # A pipe that is passed to a command stays blocking for others.
        "checkpoints",  # It may be able to save and restore memory. Each sandbox knows.
        "gpus",
        "host_filesystem",
        "own_kernel",  # Commands do not run on the host's kernel.
        "unmapped_root",  # If ids cannot be shifted, it may run as the host's root, with a warning.
    ]

DEFAULT: RuntimeName = "namespaces"
_ON_HOST: set[Capability] = {
    "any_account",
    "blocking_streams",
    "gpus",
    "host_filesystem",
    "unmapped_root",
}
# Each one's package in `pinfold.runtimes`, and its capabilities.
RUNTIMES: dict[RuntimeName, tuple[str, set[Capability]]] = {
    "bubblewrap": ("namespaces", _ON_HOST),
    "gvisor": ("gvisor", {"checkpoints", "own_kernel"}),
    DEFAULT: ("namespaces", _ON_HOST),
}


def can(runtime: RuntimeName, capability: Capability) -> bool:
    return capability in RUNTIMES[runtime][1]
