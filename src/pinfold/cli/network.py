"""`pinfold allow`, `deny` and `publish`, for a sandbox that exists."""

from __future__ import annotations

import time

import click

from pinfold.cli.flags import sandbox_argument
from pinfold.cli.messages import say
from pinfold.cli.targets import Targets, with_targets


def _put_first(targets: Targets, sandbox: str, **rules: list[str]) -> None:
    from pinfold.spec.network import Network, Policy

    added = (Network.parse(Policy(), **rules).policy or Policy()).rules
    with targets.handle(sandbox) as handle:
        handle.patch_network_policy(added, ())
    click.echo("\n".join(map(str, added)))


@click.command()
@sandbox_argument
@click.argument("hosts", metavar="HOST[:PORT]...", nargs=-1, required=True)
@with_targets
def allow(targets: Targets, sandbox: str, hosts: tuple[str, ...]) -> None:
    """Let a sandbox reach more hosts, from now on.

    *.DOMAIN allows every name below that domain. A named sandbox keeps the rule.

    \b
    Example:
      pinfold allow dev example.com '*.example.org'
    """
    below = [host for host in hosts if host.startswith("*.")]
    exact = [host for host in hosts if host not in below]
    _put_first(targets, sandbox, allow=exact, allow_subdomains=below)


@click.command()
@sandbox_argument
@click.argument("hosts", metavar="TARGET...", nargs=-1, required=True)
@with_targets
def deny(targets: Targets, sandbox: str, hosts: tuple[str, ...]) -> None:
    """Block hosts for a sandbox, and close its connections to them.

    A target is a host, *.DOMAIN or an address range. A named sandbox keeps the rule.

    \b
    Example:
      pinfold deny dev example.com
    """
    _put_first(targets, sandbox, deny=[*hosts])


@click.command()
@click.option("--remove", is_flag=True, help="Stop forwarding these ports of the sandbox.")
@sandbox_argument
@click.argument("ports", metavar="[HOST_PORT:]PORT...", nargs=-1, required=True)
@with_targets
def publish(targets: Targets, sandbox: str, ports: tuple[str, ...], remove: bool) -> None:
    """Forward ports of your loopback to a sandbox.

    A HOST_PORT of 0 takes any free one. A named sandbox keeps them for its next start. For a
    server's sandbox, they last until this command is interrupted.

    \b
    Example:
      pinfold publish dev 3000 8080:80
    """
    from pinfold.cli.settings import published

    pairs = published({"publish": ports})
    if remove:
        local = targets.only_local(sandbox, "--remove")
        for entry, (port, host_port) in zip(ports, pairs, strict=True):
            local.unpublish(port, host_port if ":" in entry else None)
        return
    with targets.handle(sandbox) as handle:
        for port, host_port in pairs:
            if chosen := handle.publish(port, host_port):
                click.echo(f"127.0.0.1:{chosen}")
        if (found := targets.local(sandbox)) is None:
            say("forwarding until you press Ctrl-C")
            while True:
                time.sleep(3600)
        if found.info().state not in ("running", "paused"):
            say("the sandbox is stopped, so this takes effect when it starts")
