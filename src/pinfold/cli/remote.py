"""The commands that act on a server's sandboxes."""

from __future__ import annotations

import functools
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import click

from pinfold.cli.flags import PATH, json_flag, run_option
from pinfold.cli.listing import show_json, show_table
from pinfold.cli.messages import INTERRUPTED, OWN_FAILURE, READER_GONE, say, write_all
from pinfold.cli.progress import working
from pinfold.cli.settings import variables
from pinfold.spec.errors import FileError, PinfoldError, StateError, printable

if TYPE_CHECKING:
    from pinfold.client.blocking import Process
    from pinfold.client.server import Server
    from pinfold.spec.values import SandboxInfo

_LIVE = ("Pending", "Running", "Pausing", "Paused", "Resuming")
_ID_LENGTH = 20


def _with_server(command: Callable[..., None]) -> Callable[..., None]:
    @click.option(
        "--url",
        metavar="URL",
        help="The server. The default is $PINFOLD_URL, or else your own `pinfold serve`. "
        "Its key is $PINFOLD_API_KEY, or else the one that your own server stored.",
    )
    @functools.wraps(command)
    def connected(url: str | None, **options: Any) -> None:
        from pinfold.client.server import connect

        with connect(url) as server:
            command(server, **options)

    return connected


def _process_options() -> list[click.Parameter]:
    user = run_option("user", "Run as this user of the sandbox's image.")
    return [user, run_option("cwd"), run_option("env")]


def _whole_id(server: Server, start: str) -> str:
    if len(start) >= _ID_LENGTH:
        return start
    found = [each.id for each in server.list() if start and each.id.startswith(start.lower())]
    if len(found) != 1:
        count = "more than one sandbox's" if found else "no sandbox's"
        message = f"{count} id starts with '{printable(start)}'; `pinfold ps` lists them"
        raise StateError(message, "sandbox_not_found")
    return found[0]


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
@click.option("-a", "--all", "everything", is_flag=True, help="Include those that have ended.")
@click.option("-q", "--quiet", is_flag=True, help="Print only ids.")
@json_flag
@_with_server
def ps(server: Server, everything: bool, quiet: bool, as_json: bool) -> None:
    """List a server's sandboxes.

    \b
    Example:
      pinfold ps --json
    """
    found = server.list(states=() if everything else _LIVE)
    if as_json:
        show_json([each.id if quiet else vars(each) for each in found])
    elif quiet:
        for each in found:
            click.echo(printable(each.id))
    else:
        show_table(("ID", "STATE", "IMAGE", "CREATED", "EXPIRES", "METADATA"), map(_cells, found))


def _cells(each: SandboxInfo) -> list[str]:
    dates = [f"{date[:19]}Z" if date else "never" for date in (each.created, each.expires)]
    pairs = ",".join(f"{key}={value}" for key, value in each.metadata.items())
    return [printable(cell, 60) for cell in (each.id, each.state, each.image or "-", *dates, pairs)]


@click.command(params=_process_options(), context_settings={"allow_interspersed_args": False})
@click.option("-i", "--stdin", is_flag=True, help="Pass standard input on.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Kill it after this long.")
@json_flag
@click.argument("sandbox")
@click.argument("command", nargs=-1, required=True)
@_with_server
def exec(
    server: Server,
    sandbox: str,
    command: tuple[str, ...],
    env: tuple[str, ...],
    as_json: bool,
    **settings: Any,
) -> None:
    """Run a command in a server's sandbox, and exit as it does.

    SANDBOX is an id, or the start of one. Options go before it.

    \b
    Example:
      pinfold exec 3f2a -- python -m pytest -q
    """
    from pinfold.cli.remote_streams import feed, show

    words = command[1:] if command[0] == "--" else command
    if not words or (words is command and words[0].startswith("-")):
        raise click.UsageError("give options first, then SANDBOX, then the command")
    with server.get(_whole_id(server, sandbox)) as box:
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
@click.argument("sandbox")
@click.argument("command", nargs=-1)
@_with_server
def shell(
    server: Server, sandbox: str, command: tuple[str, ...], env: tuple[str, ...], **settings: Any
) -> None:
    """Open a terminal in a server's sandbox.

    It runs COMMAND, or else a shell.

    \b
    Example:
      pinfold shell 3f2a
    """
    from pinfold.cli.remote_streams import feed, raw_terminal, show

    words = command[1:] if command[:1] == ("--",) else command
    cols, rows = shutil.get_terminal_size()
    with server.get(_whole_id(server, sandbox)) as box:
        process = box.terminal(words or None, cols=cols, rows=rows, env=variables(env), **settings)
        with _ending(process), raw_terminal(process):
            feed(process)
            result = show(process)
    sys.exit(result.exit_code)


def _place(text: str) -> tuple[str | None, str]:
    """One letter before a colon is a drive, on Windows."""
    found = re.fullmatch(r"([0-9A-Za-z]+):(.*)", text, re.DOTALL)
    if found and not (os.name == "nt" and len(found[1]) == 1):
        return found[1], found[2] or "."
    return None, text


@click.command()
@json_flag
@click.argument("source", type=PATH)
@click.argument("target", type=PATH)
@_with_server
def cp(server: Server, source: str, target: str, as_json: bool) -> None:
    """Copy a file or a folder to or from a server's sandbox.

    One of the two is SANDBOX:PATH, where a relative path starts at the workspace.

    \b
    Example:
      pinfold cp ./src 3f2a:/workspace/
      pinfold cp 3f2a:report.html .
    """
    from pinfold.client.copying import Copier

    (origin, source), (destination, target) = _place(source), _place(target)
    if bool(origin) == bool(destination):
        raise click.UsageError("exactly one of SOURCE and TARGET must be SANDBOX:PATH")
    with (
        server.get(_whole_id(server, origin or destination or "")) as box,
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
@json_flag
@click.argument("sandbox")
@_with_server
def logs(server: Server, sandbox: str, network: bool, as_json: bool) -> None:
    """Print a server's sandbox's output, or its network log.

    The output is that of its entrypoint.

    \b
    Example:
      pinfold logs 3f2a
      pinfold logs --network --json 3f2a
    """
    id = _whole_id(server, sandbox)
    if not network:
        output = server.logs(id)
        if as_json:
            return show_json({"id": id, "output": output.decode(errors="replace")})
        return write_all(1, output)
    with server.get(id) as box:
        events = box.network_log()
    if as_json:
        return show_json([vars(event) for event in events])
    for event in events:
        place = f"{event.host}:{event.port}" if event.port else event.host
        verdict = "allowed" if event.allowed else "denied"
        click.echo(printable(f"{verdict:7}  {event.via:6}  {place}  {event.rule or event.reason}"))
    return None


@click.command()
@json_flag
@click.argument("sandboxes", metavar="SANDBOX...", nargs=-1, required=True)
@_with_server
def kill(server: Server, sandboxes: tuple[str, ...], as_json: bool) -> None:
    """End and delete sandboxes of a server.

    \b
    Example:
      pinfold kill $(pinfold ps -q)
    """
    killed = []
    for start in dict.fromkeys(sandboxes):
        try:
            server.kill(id := _whole_id(server, start))
            killed.append(id)
        except PinfoldError as error:
            say(str(error))
    if as_json:
        show_json(killed)
    elif killed:
        click.echo("\n".join(killed))
    if len(killed) < len(set(sandboxes)):
        sys.exit(OWN_FAILURE)
