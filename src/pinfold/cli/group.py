"""The `pinfold` command. Each subcommand is imported only when it is needed.

Help and completion import them all, on any platform. So each leaves the imports that are slow, or
that need Linux or an extra, until it runs.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import click

from pinfold import __version__
from pinfold.cli.messages import report_failure

# Each is the attribute of the same name in that module of this package.
_MODULES = {
    "run": "run_command",
    "agent": "agent.command",
    "ssh": "ssh.command",
    "docker": "docker",
    "setup": "setup",
    "doctor": "doctor",
    "gc": "gc",
    "df": "df",
    "approve": "approve",
    "console": "console",
    "review": "review_command",
    "trust": "trust",
    "image": "image",
    "snapshot": "snapshot",
    "notebook": "notebook",
    "eval": "eval",
    "serve": "serve",
    "volume": "volume",
    "mcp": "mcp",
    **dict.fromkeys(("ps", "exec", "shell", "cp", "logs"), "sandboxes"),
    **dict.fromkeys(("stop", "start", "kill", "rm", "inspect", "fork", "rollback"), "lifecycle"),
    **dict.fromkeys(("diff", "apply"), "changes"),
    **dict.fromkeys(("allow", "deny", "publish"), "network"),
    "completion": "completion",
}
_PORTABLE = ("trust", "eval", "mcp", "sandboxes", "lifecycle", "changes", "network", "completion")


class _Commands(Mapping[str, click.Command]):
    def __getitem__(self, name: str) -> click.Command:
        module = importlib.import_module(f"pinfold.cli.{_MODULES[name]}")
        command: click.Command = getattr(module, name)
        if sys.platform != "linux" and _MODULES[name] not in _PORTABLE:
            from pinfold.spec.sandbox import require_linux

            for leaf in getattr(command, "commands", {name: command}).values():
                leaf.callback = lambda **_: require_linux(f"`pinfold {name}`")
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (KeyboardInterrupt, BrokenPipeError) as error:  # Click would make these status 1.
            sys.exit(report_failure(error))


@click.group(
    cls=_Group,
    commands=_Commands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="pinfold %(version)s")
def pinfold() -> None:
    """Run code that nobody has vetted in a Linux sandbox.

    \b
    Example:
      pinfold run -- pytest -q
    """
