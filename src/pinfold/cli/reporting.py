"""What is said after a command has run in a sandbox."""

from __future__ import annotations

from pinfold.cli.messages import say
from pinfold.spec.errors import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pinfold.spec.network import NetworkLog

_MAX_BLOCKED_SHOWN = 20
OFFLINE = (
    "the command tried to use the network, and the sandbox has none; --allow HOST gives it one "
    "host, and --network open any public one"
)
_CAUSES = {
    "timeout": "the command was ended after {timeout} s",
    "out_of_memory": "the command ran out of memory; --memory sets the limit",
    "too_many_processes": "the command started too many processes; --pids sets the limit",
    "disk_full": "the command wrote more than the {disk} that --disk allows",
}


def say_cause(cause: str, settings: dict[str, Any]) -> None:
    if cause in _CAUSES:
        values = {name: printable(settings.get(name, "")) for name in ("timeout", "disk")}
        say(_CAUSES[cause].format(**values))


def say_blocked(log: NetworkLog) -> None:
    from pinfold.network.report import blocked as denials

    blocked = denials(log)
    for denial in blocked[:_MAX_BLOCKED_SHOWN]:
        say(f"blocked {denial}")
    if len(blocked) > _MAX_BLOCKED_SHOWN:
        say(f"blocked {len(blocked) - _MAX_BLOCKED_SHOWN} more; --audit FILE lists them all")
