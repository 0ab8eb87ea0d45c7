"""`pinfold ssh` as Click sees it."""

from __future__ import annotations

import os
import shlex
import sys
from contextlib import closing

import click

from pinfold.cli.flags import stored_names
from pinfold.cli.targets import Targets, with_targets
from pinfold.spec.errors import InvalidError
from pinfold.spec.extras import needing

_DOMAIN = ".pinfold"


@click.command()
@click.argument("sandbox", required=False, shell_complete=stored_names)
@click.option("--ssh-agent", is_flag=True, help="Let its commands use your ssh-agent.")
@click.option("--print-config", "config", is_flag=True, help="Print the lines for ~/.ssh/config.")
@with_targets
def ssh(targets: Targets, sandbox: str | None, ssh_agent: bool, config: bool) -> None:
    """Serve as ssh's ProxyCommand for a sandbox.

    Then ssh, scp, rsync and editors reach it as NAME.pinfold. No port is opened, and the sandbox
    needs no sshd.

    \b
    Examples:
      pinfold ssh --print-config >>~/.ssh/config
    """
    if config == bool(sandbox):
        raise click.UsageError("give either SANDBOX or --print-config")
    if not sandbox:
        words = [sys.executable, "-m", "pinfold", "ssh", *["--ssh-agent"] * ssh_agent]
        command = shlex.join(words).replace("%", "%%")
        click.echo(f"\nHost *{_DOMAIN}\n  ProxyCommand {command} %n")
        click.echo("  HostKeyAlias pinfold\n  StrictHostKeyChecking accept-new")
        return
    if os.isatty(0):
        raise InvalidError(
            "this is for ssh to run; see `pinfold ssh --help`, or use `pinfold shell`"
        )
    with needing("ssh", "`pinfold ssh`"):
        from pinfold.cli.ssh.server import serve
    from pinfold.cli.ssh_agent import own_agent

    agent = own_agent() if ssh_agent else None
    with closing(targets.only_local(sandbox.removesuffix(_DOMAIN), "ssh")) as handle:
        handle.start()
        serve(handle, agent)
