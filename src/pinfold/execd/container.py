"""What a Docker container's commands inherit from execd."""

from __future__ import annotations

from pinfold.kernel import privileges, process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold.execd.context import Context
    from pinfold.protocol import ops


def set_up(context: Context, fields: ops.ContainerSetup) -> None:
    for resource, soft, hard in fields["rlimits"]:
        process.setrlimit(resource, soft, hard)
    if fields["dropped"]:
        privileges.withhold(fields["dropped"])
    context.add_groups([context.account_of(f"0:{name}")[1] for name in fields["groups"]])
