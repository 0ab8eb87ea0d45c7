"""Listing sandboxes, and reaching into one: its commands, its files and its output."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import click

from pinfold.cli.flags import json_flag, place_argument, run_option, sandbox_argument, stored_names
from pinfold.cli.listing import show_json, show_table, when
from pinfold.cli.messages import INTERRUPTED, READER_GONE, say, write_all
from pinfold.cli.progress import working
from pinfold.cli.settings import variables
from pinfold.cli.targets import Targets, with_targets
from pinfold.spec.checks import is_name
from pinfold.spec.errors import FileError, InvalidError, PinfoldError, StateError, printable

if TYPE_CHECKING:
    from pinfold.backends.named.handle import NamedHandle
    from pinfold.backends.named.store import Info
    from pinfold.client.blocking import Process
    from pinfold.spec.values import SandboxInfo

_LIVE = ("Pending", "Running", "Pausing", "Paused", "Resuming")


def _process_options() -> list[click.Parameter]:
    user = run_option("user", "Run as this user of the sandbox's image.")
    return [user, run_option("cwd"), run_option("env")]


@contextmanager
def _ending(process: Process) -> Iterator[None]:
    """Whatever ends this command early ends `process` too."""
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    try:
        yield
    except (KeyboardInterrupt, SystemExit, BrokenPipeError) as error:
        with suppress(PinfoldError):
            process.kill()
        if isinstance(error, SystemExit):
            raise
        sys.exit(INTERRUPTED if isinstance(error, KeyboardInterrupt) else READER_GONE)


@click.command()
@click.option(
    "-a", "--all", "everything", is_flag=True, help="Include those that have stopped or ended."
)
@click.option("-q", "--quiet", is_flag=True, help="Print only ids.")
@json_flag
@with_targets
def ps(targets: Targets, everything: bool, quiet: bool, as_json: bool) -> None:
    """List sandboxes: this machine's, and a server's.

    \b
    Example:
      pinfold ps -a
    """
    stored = [] if targets.prefers_server else targets.here()
    local = [summary(each) for each in stored if everything or each.state in ("running", "paused")]
    served = []
    try:
        served = (
            targets.server.list(states=() if everything else _LIVE) if targets.has_server else []
        )
    except StateError as error:
        if not stored or error.code != "server_unreachable":
            raise
        say(f"warning: {error}")
    rows = [*local, *map(vars, served)]
    if as_json:
        show_json([row["id"] if quiet else row for row in rows])
    elif quiet:
        for row in rows:
            click.echo(printable(row["id"]))
    else:
        if local or not targets.has_server:
            header = ("ID", "STATE", "NAME", "IMAGE", "CREATED", "PORTS", "WORKSPACE")
            show_table(header, map(_local_cells, local))
        if served or (targets.has_server and not local):
            click.echo("\n" * bool(local), nl=False)
            header = ("ID", "STATE", "IMAGE", "CREATED", "EXPIRES", "METADATA")  # type: ignore[assignment]
            show_table(header, map(_cells, served))
        if (stopped := len(stored) - len(local)) and os.isatty(1):
            say(f"{stopped} more {'is' if stopped == 1 else 'are'} stopped; -a lists them all")


def summary(info: Info) -> dict[str, Any]:
    """One of this machine's, with the keys that a server's has and a few more."""
    settings, status = info.stored["settings"], info.status
    ports = [*status.get("ports", []), *status.get("extension_ports", [])]
    base = info.stored["base"]["image"] if info.name else None
    return {
        "id": info.id,
        "state": info.state.title(),
        "image": settings["image"] or (base[7:19] if base else "host"),
        "created": when(info.stored["created"]),
        "expires": None,
        "metadata": info.stored["labels"],
        "name": info.name,
        "workspace": settings["workspace"],
        "ports": [{"port": port, "host_port": at, "host": host} for port, at, host in ports],
        "exit_code": status.get("exit_code"),
    }


def _local_cells(row: dict[str, Any]) -> list[str]:
    ports = ",".join(f"{each['host_port']}:{each['port']}" for each in row["ports"])
    image = row["image"][7:19] if row["image"].startswith("sha256:") else row["image"]
    cells = (row["id"], row["state"], row["name"], image, row["created"], ports, row["workspace"])
    return [printable(cell or "-", 300) for cell in cells]


def _cells(each: SandboxInfo) -> list[str]:
    dates = [f"{date[:19]}Z" if date else "never" for date in (each.created, each.expires)]
    pairs = ",".join(f"{key}={value}" for key, value in each.metadata.items())
    return [printable(cell, 60) for cell in (each.id, each.state, each.image or "-", *dates, pairs)]


@click.command(params=_process_options(), context_settings={"allow_interspersed_args": False})
@click.option("-i", "--stdin", is_flag=True, help="Pass standard input on.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Kill it after this long.")
@json_flag
@sandbox_argument
@click.argument("command", nargs=-1, required=True)
@with_targets
def exec(
    targets: Targets,
    sandbox: str,
    command: tuple[str, ...],
    env: tuple[str, ...],
    as_json: bool,
    **settings: Any,
) -> None:
    """Run a command in a sandbox that exists.

    SANDBOX is a name, an id, or the start of one. Options go before it. The exit status is the
    command's. A named sandbox that is stopped runs for as long as the command does.

    \b
    Example:
      pinfold exec dev -- python -m pytest -q
    """
    from pinfold.cli.remote_streams import feed, show

    words = command[1:] if command[0] == "--" else command
    if not words or (words is command and words[0].startswith("-")):
        raise click.UsageError("give options first, then SANDBOX, then the command")
    with targets.box(sandbox) as box:
        process = box.start(words, env=variables(env), **settings)
        with _ending(process):
            if settings["stdin"]:
                feed(process)
            result = process.wait() if as_json else show(process)
    if as_json:
        names = ("exit_code", "cause", "signal", "stdout", "stderr", "truncated", "duration")
        show_json({name: getattr(result, name) for name in names})
    elif result.cause not in ("exited", "signalled"):
        say(f"the command was killed: {result.cause.replace('_', ' ')}")
    sys.exit(result.exit_code)


@click.command(params=_process_options(), context_settings={"allow_interspersed_args": False})
@sandbox_argument
@click.argument("command", nargs=-1)
@with_targets
def shell(
    targets: Targets, sandbox: str, command: tuple[str, ...], env: tuple[str, ...], **settings: Any
) -> None:
    """Open a terminal in a sandbox that exists.

    It runs COMMAND, or else a shell.

    \b
    Example:
      pinfold shell dev
    """
    from pinfold.cli.remote_streams import feed, raw_terminal, show

    words = command[1:] if command[:1] == ("--",) else command
    if os.isatty(0) and (local := targets.local(sandbox)):
        from pinfold.cli.run_named import SHELL, foreground, place_inside

        with closing(local):
            local.start()
            how = settings | {"env": variables(env), "cwd": settings["cwd"] or place_inside(local)}
            sys.exit(foreground(local, {}, [*words] or SHELL, **how))
    cols, rows = shutil.get_terminal_size()
    with targets.box(sandbox) as box:
        process = box.terminal(words or None, cols=cols, rows=rows, env=variables(env), **settings)
        with _ending(process), raw_terminal(process):
            feed(process, terminal=True)
            result = show(process)
    sys.exit(result.exit_code)


def _place(text: str) -> tuple[str | None, str]:
    """One letter before a colon is a drive, on Windows."""
    ref, colon, path = text.partition(":")
    if not (colon and is_name(ref)) or (os.name == "nt" and len(ref) == 1):
        return None, text
    if not ref.isalnum() and ref not in stored_names(ref):
        return None, text
    return ref, path or "."


@click.command()
@json_flag
@place_argument("source")
@place_argument("target")
@with_targets
def cp(targets: Targets, source: str, target: str, as_json: bool) -> None:
    """Copy a file or a directory to or from a sandbox.

    One of the two is SANDBOX:PATH, where a relative path starts at the workspace.

    \b
    Example:
      pinfold cp ./src dev:/workspace/
      pinfold cp dev:report.html .
    """
    from pinfold.client.copying import Copier

    (origin, source), (destination, target) = _place(source), _place(target)
    if bool(origin) == bool(destination):
        raise click.UsageError(
            "exactly one of SOURCE and TARGET must be SANDBOX:PATH, of a sandbox that exists"
        )
    with (
        targets.box(origin or destination or "", files_only=True) as box,
        working("Copying", sized=True) as step,
    ):
        copier = Copier(box, step)
        try:
            (copier.download if origin else copier.upload)(source, target)
        except OSError as error:
            raise FileError(printable(f"{error.filename}: {error.strerror}")) from None
    for path in copier.skipped:
        say(f"warning: {printable(path)} is a device, a socket or a FIFO, and was not copied")
    if as_json:
        show_json({"files": copier.files, "bytes": copier.bytes, "skipped": copier.skipped})


@click.command()
@click.option("--network", is_flag=True, help="Show where it connected, and what was denied.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the sandbox stops.")
@click.option("--tail", type=click.IntRange(0), metavar="LINES", help="Print only the last lines.")
@json_flag
@sandbox_argument
@with_targets
def logs(
    targets: Targets, sandbox: str, network: bool, follow: bool, tail: int | None, as_json: bool
) -> None:
    """Print a sandbox's output, or its network log.

    The output is that of the commands that were given with `run --detach`, or on a server that of
    the entrypoint.

    \b
    Example:
      pinfold logs --follow dev
      pinfold logs --network --json dev
    """
    if follow and (network or as_json):
        raise click.UsageError("--follow cannot go with --network or --json")
    if not network:
        local = targets.only_local(sandbox, "--follow") if follow else targets.local(sandbox)
        if local and not as_json:
            return _print_output(local, follow, tail)
        id = local.id if local else targets.remote_id(sandbox)
        output = b"".join(p.data for p in local.output()) if local else targets.server.logs(id)
        output = output[_start_of_last(output, tail) :]
        if as_json:
            return show_json({"id": id, "output": output.decode(errors="replace")})
        return write_all(1, output)
    with targets.handle(sandbox) as handle:
        events: list[Any] = handle.network_log()
    events = events if tail is None else events[max(0, len(events) - tail) :]
    if as_json:
        return show_json([vars(event) for event in events])
    for event in events:
        place = f"{event.host}:{event.port}" if event.port else event.host
        verdict = "allowed" if event.allowed else "denied"
        click.echo(printable(f"{verdict:7}  {event.via:6}  {place}  {event.rule or event.reason}"))
    return None


def _start_of_last(output: bytes, lines: int | None) -> int:
    at = len(output)
    for _ in range(min(lines or 0, at)):
        at = output.rfind(b"\n", 0, max(0, at - 1)) + 1
    return 0 if lines is None else at


def _print_output(handle: NamedHandle, follow: bool, tail: int | None) -> None:
    if handle.info().name is None:
        raise InvalidError("a plain `pinfold run` has no log, as its output goes to its caller")
    skip = (
        _start_of_last(b"".join(piece.data for piece in handle.output()), tail)
        if tail is not None
        else 0
    )
    for stream, data, _ in handle.output(follow):
        write_all(1 if stream == "stdout" else 2, data[skip:])
        skip = max(0, skip - len(data))
