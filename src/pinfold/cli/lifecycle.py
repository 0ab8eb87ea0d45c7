"""Stopping, starting, removing, forking and rolling back sandboxes, and looking at one."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from pinfold.cli.flags import json_flag, live_flag, sandbox_argument, sandboxes_argument
from pinfold.cli.listing import show_json, when
from pinfold.cli.progress import working
from pinfold.cli.targets import Targets, for_each, with_targets
from pinfold.spec.checks import check_timeout
from pinfold.spec.errors import InvalidError, StateError, printable

if TYPE_CHECKING:
    from pinfold.backends.named.handle import NamedHandle


@click.command()
@click.option(
    "--timeout",
    type=float,
    default=10,
    metavar="SECONDS",
    help="Kill it after this long. Default: 10.",
)
@click.option(
    "--keep-memory",
    is_flag=True,
    help="Hibernate: write its processes to disk, to go on at the next start. It needs gVisor.",
)
@json_flag
@sandboxes_argument
@with_targets
def stop(
    targets: Targets, sandboxes: tuple[str, ...], timeout: float, keep_memory: bool, as_json: bool
) -> None:
    """Stop named sandboxes, and keep their files.

    Every process gets SIGTERM first. A plain `pinfold run` ends, and keeps nothing. A sandbox
    that is hibernated loses its saved processes.

    \b
    Example:
      pinfold stop dev
    """
    seconds = timeout and (check_timeout(timeout) or 0)

    def act(ref: str) -> str:
        (handle := targets.only_local(ref, "stop")).stop(seconds, keep_memory)
        return handle.id

    for_each(sandboxes, act, as_json)


@click.command()
@json_flag
@sandboxes_argument
@with_targets
def start(targets: Targets, sandboxes: tuple[str, ...], as_json: bool) -> None:
    """Start named sandboxes, and leave them running.

    Each runs the command that it was last detached with, and reads its secrets from your
    environment.

    \b
    Example:
      pinfold start dev
    """

    def act(ref: str) -> str:
        with closing(targets.only_local(ref, "start")) as handle:
            from pinfold.cli.run_named import say_ports

            handle.start()
            handle.resume()
            handle.detach(entrypoint=True)
            say_ports(handle)
        return handle.id

    for_each(sandboxes, act, as_json)


@click.command()
@json_flag
@sandboxes_argument
@with_targets
def kill(targets: Targets, sandboxes: tuple[str, ...], as_json: bool) -> None:
    """End sandboxes at once.

    A named sandbox keeps its files. A server's sandbox is deleted.

    \b
    Example:
      pinfold kill $(pinfold ps -q)
    """

    def act(ref: str) -> str:
        if handle := targets.local(ref):
            handle.stop(0)
            return handle.id
        targets.server.kill(id := targets.remote_id(ref))
        return id

    for_each(sandboxes, act, as_json)


@click.command()
@click.option("-f", "--force", is_flag=True, help="Also remove one that is running.")
@json_flag
@sandboxes_argument
@with_targets
def rm(targets: Targets, sandboxes: tuple[str, ...], force: bool, as_json: bool) -> None:
    """Remove sandboxes with their files.

    A workspace or a volume that one shares stays as it is.

    \b
    Example:
      pinfold rm --force dev
    """

    def act(ref: str) -> str:
        if handle := targets.local(ref):
            with working("Removing"):
                handle.remove(force)
            return handle.id
        id = targets.remote_id(ref)
        if not force:
            message = (
                f"a server's sandbox runs until it is deleted, so {printable(id)} needs --force"
            )
            raise StateError(message, "sandbox_running")
        targets.server.kill(id)
        return id

    for_each(sandboxes, act, as_json)


@click.command()
@json_flag
@sandbox_argument
@with_targets
def inspect(targets: Targets, sandbox: str, as_json: bool) -> None:
    """Print a sandbox's state and settings, always as JSON.

    \b
    Example:
      pinfold inspect dev
    """
    if handle := targets.local(sandbox):
        return show_json(_facts(handle))
    id = targets.remote_id(sandbox)
    if not (rows := [vars(each) for each in targets.server.list() if each.id == id]):
        raise StateError(f"there is no sandbox {printable(id)}", "sandbox_not_found")
    return show_json(rows[0])


def _facts(handle: NamedHandle) -> dict[str, Any]:
    from pinfold.cli.sandboxes import summary

    stored, status = (info := handle.info()).stored, info.status
    times = {key: status.get(key) for key in ("started", "finished")}
    return summary(info) | {
        **{key: when(time) if isinstance(time, float) else None for key, time in times.items()},
        "pid": status.get("pid") or None,
        "command": main["command"] if (main := stored["entrypoint"]) else None,
        "cause": status.get("cause"),
        "hibernated": info.is_hibernated,
        "error": status.get("error") or None,
        "image_id": stored["base"]["image"] if info.name else None,
        "directory": handle.folder if info.name else None,
        "settings": stored["settings"] if info.name else handle.ask("settings")[0],
        "passed_env": stored["passed"],
    }


@click.command()
@click.option(
    "--share-workspace", is_flag=True, help="Use the same host directory, and not a copy."
)
@live_flag
@sandbox_argument
@click.argument("name", required=False)
@with_targets
def fork(
    targets: Targets, sandbox: str, name: str | None, share_workspace: bool, live: bool
) -> None:
    """Make a new sandbox from a copy of one's files.

    The copy is called NAME, has the same settings, and is stopped, or with --live,
    hibernated. That of a server's sandbox has no name, and runs.

    \b
    Example:
      pinfold fork dev experiment
    """
    if handle := targets.local(sandbox):
        from pinfold.backends.named.backend import NamedBackend

        if name is None:
            raise click.UsageError("give a NAME for the new sandbox")
        with working("Copying"):
            id = NamedBackend().fork(handle, name, share_workspace, live).id
    elif name is not None:
        targets.remote_id(sandbox)
        raise InvalidError("the fork of a server's sandbox cannot have a name")
    else:
        with targets.server.get(targets.remote_id(sandbox)) as box, working("Copying"):
            id = (child := box.fork(share_workspace=share_workspace, live=live)).id
            child.detach()
    click.echo(id)


@click.command()
@sandbox_argument
@click.argument("snapshot", metavar="SNAPSHOT")
@with_targets
def rollback(targets: Targets, sandbox: str, snapshot: str) -> None:
    """Put a sandbox's files back as a snapshot has them.

    Its processes end, and those of a live snapshot go on. A workspace on the host is put back too,
    whoever has changed it since.

    \b
    Example:
      pinfold rollback dev ready
    """
    with targets.handle(sandbox) as handle, working("Rolling back"):
        handle.rollback(snapshot)
