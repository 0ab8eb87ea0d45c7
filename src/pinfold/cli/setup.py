"""`pinfold setup`."""

from __future__ import annotations

import os
import sys
import textwrap
from typing import TYPE_CHECKING

import click

from pinfold.cli.doctor import show_findings
from pinfold.cli.messages import say
from pinfold.cli.progress import working
from pinfold.spec.errors import HostError

if TYPE_CHECKING:
    from pinfold.host.provision import Step


def _carry_out(steps: list[Step], yes: bool) -> None:
    from pinfold.host.provision import apply

    for name, purpose, script in steps:
        click.echo(click.wrap_text(f"{click.style(name, bold=True)}: {purpose}", 100))
        click.echo(textwrap.indent(script, "    "))
    if not yes and not sys.stdin.isatty():
        raise HostError("nothing was changed. Give --yes to run those commands as root.")
    if not yes and not click.confirm("Run those commands as root?", err=True):
        raise HostError("nothing was changed")
    apply(steps)


@click.command()
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--undo", is_flag=True, help="Take back what was set up for you, but for packages.")
@click.option("--print", "only_print", is_flag=True, help="Only print a script for root to run.")
def setup(yes: bool, undo: bool, only_print: bool) -> None:
    """Set up this machine and user for Pinfold.

    It may add packages, subordinate ids, an AppArmor profile and cgroup delegation. It shows
    the commands, asks, and runs them with sudo. The exit status is 1 if still no sandbox can start.

    \b
    Example:
      pinfold setup --yes
    """
    from pinfold.host import provision
    from pinfold.host.doctor import examine

    if os.geteuid() == 0 and os.environ.get("SUDO_UID", "0") != "0":
        say("warning: this is for root alone. For your own account, run it without sudo.")
    if only_print:
        if yes:
            raise click.UsageError("--print runs nothing, so it cannot go with --yes")
        steps = provision.undo_steps() if undo else provision.steps(provision.survey())
        click.echo(provision.script_of(steps), nl=False)
        return
    if undo:
        if steps := provision.undo_steps():
            _carry_out(steps, yes)
        click.echo("Undone." if steps else "Nothing was set up for you.")
        return
    done: set[str] = set()
    while True:  # Some needs show only once bubblewrap is there.
        with working("Checking"):
            steps = [step for step in provision.steps(provision.survey()) if step.name not in done]
        if not steps:
            break
        _carry_out(steps, yes)
        done |= {step.name for step in steps}
    left = [finding for finding in examine() if finding.status != "ok"]
    click.echo("What is left cannot be set up from here:" if left else "This machine is ready.")
    show_findings(left)
    sys.exit(any(finding.status == "failure" for finding in left))
