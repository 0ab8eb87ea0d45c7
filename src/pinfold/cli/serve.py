"""`pinfold serve`: the server."""

from __future__ import annotations

import os
from typing import Any

import click

from pinfold.cli.flags import dir_option, file_option
from pinfold.cli.messages import say
from pinfold.cli.progress import working
from pinfold.spec.extras import needing
from pinfold.spec.runtimes import RUNTIMES


@click.command()
@click.option("--host", metavar="HOST", help="The address to listen on. Default: 127.0.0.1.")
@click.option(
    "--port", metavar="PORT", type=int, help="The port; 0 takes any that is free. Default: 8080."
)
@click.option(
    "--api-key",
    "api_keys",
    metavar="KEY",
    multiple=True,
    help="A key that clients must give. Other users of this machine can see it: prefer a file.",
)
@file_option("--api-key-file", help="A file with one key on each line. The default is a new key.")
@dir_option(
    "--allow-host-path",
    "allow_host_paths",
    multiple=True,
    help="Let sandboxes mount directories under this one.",
)
@click.option(
    "--allow-network",
    "allow_networks",
    metavar="CIDR",
    multiple=True,
    help="Let network policies and buckets name these private addresses.",
)
@file_option("--tls-cert", help="Serve HTTPS with this PEM certificate chain.")
@file_option("--tls-key", help="The certificate's key.")
@click.option(
    "--max-sandboxes",
    metavar="NUMBER",
    type=int,
    help="Answer 429 beyond this many. Default: 1000.",
)
@click.option(
    "--no-limits",
    is_flag=True,
    help="Accept limits on CPU, memory, processes and disk, and do not enforce them.",
)
@click.option(
    "--runtime",
    type=click.Choice([*RUNTIMES]),
    help="With gvisor, no sandbox runs on the host's kernel.",
)
@click.option(
    "--database",
    metavar="URL",
    help="Keep the records in postgresql://…. For one with a password, use PINFOLD_DATABASE.",
)
@click.option("--role", type=click.Choice(["api", "node"]), help="Run as this part of a cluster.")
@click.option("--node-service", metavar="NAME", help="api: the nodes' Service in Kubernetes.")
@click.option(
    "--node", "nodes", metavar="HOST[:PORT]", multiple=True, help="api: a node, without Kubernetes."
)
@click.option("--node-name", metavar="NAME", help="node: its lasting name. Default: the host's.")
@click.option(
    "--peer-port", metavar="PORT", type=int, help="node: the port for replicas. Default: 8443."
)
@click.option(
    "--drain-seconds",
    metavar="SECONDS",
    type=int,
    help="How long work may go on after SIGTERM. Default: api 30, node 600.",
)
@file_option("--config", help="A TOML file of settings, which flags override.")
@click.option("--stop", is_flag=True, help="End the server and all its sandboxes.")
def serve(config: str | None, stop: bool, no_limits: bool, **flags: Any) -> None:
    """Serve sandboxes over HTTP, with a console.

    Its clients are `pinfold.connect`, and those of OpenSandbox and E2B. Sandboxes outlive the
    server, and the next one takes them over. Only --stop ends them all.

    \b
    Example:
      pinfold serve --port 8080 --allow-host-path /srv/data
    """
    given = {k: list(v) if type(v) is tuple else v for k, v in flags.items() if v not in (None, ())}
    if no_limits:
        given["enforce_limits"] = False
    if stop and (given or config):
        raise click.UsageError("--stop takes no other option; PINFOLD_HOME says which server")
    with needing("server", "the server"):
        from pinfold.api import server
        from pinfold.service import settings
    # Taken out, so that no process that the server starts has it.
    if database := os.environ.pop(settings.DATABASE, None):
        given.setdefault("database", database)
    if stop:
        with working("Stopping"):
            stopped = server.stop()
        say("stopped the server and its sandboxes" if stopped else "no server is running")
    else:
        server.serve(settings.load(config, _anchored(given)), say)


def _anchored(given: dict[str, Any]) -> dict[str, Any]:
    """A flag's path is relative to this folder, whereas the file's are relative to the file."""
    for name in given.keys() & {"api_key_file", "tls_cert", "tls_key"}:
        given[name] = _absolute(given[name])
    if "allow_host_paths" in given:
        given["allow_host_paths"] = list(map(_absolute, given["allow_host_paths"]))
    return given


def _absolute(path: str) -> str:
    return path and os.path.abspath(os.path.expanduser(path))
