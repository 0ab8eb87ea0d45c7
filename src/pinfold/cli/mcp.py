"""`pinfold mcp`."""

from __future__ import annotations

import importlib.util
import os
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from pinfold.cli.flags import given, run_option
from pinfold.cli.messages import report_failure, say
from pinfold.spec.errors import InvalidError, PinfoldError
from pinfold.spec.extras import needing
from pinfold.spec.settings import FLAGS, FOREGROUND

if TYPE_CHECKING:
    from pinfold.cli.mcp_sandbox import Opened

# How long an image may hold up the first answer. Clients give a server 10 s or more to start.
_PULL_PATIENCE = 2
_LAST_SECONDS = 600  # For clearing away, in case a server never answers.
_ENDINGS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
_HELP = {
    "workspace": "The directory that the agent may change. Default: the current one.",
    "cwd": "Where commands start, inside.",
    "timeout": "The longest that one command or cell may take.",
    "review": "Hold the workspace's changes back. It needs --save-diff.",
    "apply": "With --save-diff, also apply the changes when the client leaves.",
    "save-diff": "Hold the workspace's changes back, and write them to FILE at the end.",
    "learn": "Open the network, and log the allowlist that was needed at the end.",
}


def _shared(name: str) -> click.Option:
    option = run_option(name, _HELP.get(name))
    option.hidden = name == "entrypoint"
    return option


@click.command(params=[_shared(name) for name in FLAGS if name not in FOREGROUND])
@click.option("--server", is_flag=True, help="Use the server at $PINFOLD_URL, or else your own.")
@click.option("--url", metavar="URL", help="Use this server. Its key is $PINFOLD_API_KEY.")
@click.option("--sandbox", metavar="ID", help="Use this sandbox of the server, and leave it there.")
def mcp(server: bool, url: str | None, sandbox: str | None, **flags: Any) -> None:
    """Give an agent a sandbox, as an MCP server on stdio.

    The agent can run commands and code, read and edit files, take snapshots and roll back. The
    sandbox is that of `pinfold run`, and ends when the client leaves. Put the command in the
    client's configuration, with an absolute --workspace.

    \b
    Examples:
      pinfold mcp --workspace ~/project --allow example.com
      pinfold mcp --no-workspace --image code-interpreter --memory 2g
      pinfold mcp --url https://sandboxes.example.com --image python:3.12
    """
    remote = server or url is not None or sandbox is not None
    with needing("mcp", "`pinfold mcp`"):
        if not importlib.util.find_spec("mcp"):  # It is imported later, while the sandbox starts.
            raise ModuleNotFoundError(name="mcp")
    if "" in (url, sandbox):  # As a client's unset ${variable} leaves it.
        raise InvalidError(f"--{'url' if url == '' else 'sandbox'} is empty")
    lifeline = _leave_a_stand_in() if sys.platform == "linux" else None
    import asyncio

    from pinfold.cli.mcp_sandbox import here, on_server
    from pinfold.cli.settings import with_config

    settings = with_config(given(flags), local=not remote)
    if "entrypoint" in settings:
        raise InvalidError("entrypoint has no use here, as the agent gives each command")
    opened = on_server(settings, url, sandbox) if remote else here(settings)
    if sys.stdin and sys.stdin.isatty():
        say("waiting for an MCP client on standard input; Ctrl-D ends it")
    patience = _PULL_PATIENCE if "image" in settings else None
    status = asyncio.new_event_loop().run_until_complete(_live(opened, patience, lifeline))
    if sys.platform == "linux":
        from pinfold.host.keeper_client import dismiss

        dismiss()
    os._exit(status)  # After a signal, the SDK's thread is still waiting for a line.


def _leave_a_stand_in() -> int:
    """Go on in a child, and give it a descriptor that becomes readable when this process is gone.

    A client that is leaving soon kills its server's process group. That would lose held-back
    changes, cut a rollback short, or leave a sandbox on a server.
    """
    lifeline, held = os.pipe()
    if (child := os.fork()) == 0:
        os.close(held)
        os.setsid()
        return lifeline
    for number in _ENDINGS:
        signal.signal(number, lambda number, _: os.kill(child, number))
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    for number in _ENDINGS:  # Once it is reaped, a late one could reach another of that number.
        signal.signal(number, signal.SIG_IGN)
    end = os.waitid(os.P_PID, child, os.WEXITED)
    assert end
    os._exit(end.si_status if end.si_code == os.CLD_EXITED else 128 + end.si_status)


async def _live(opened: Opened, patience: float | None, lifeline: int | None) -> int:
    """Serve until the client or a signal says to stop, and then clear everything away."""
    import asyncio

    from pinfold.concurrency.waiting import offload

    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in _ENDINGS:
        # They stay caught to the end: a client that has closed the pipe soon sends one too.
        with suppress(NotImplementedError):  # Windows.
            loop.add_signal_handler(number, stop.set)
    stopped = asyncio.create_task(stop.wait())
    if lifeline is not None:
        loop.add_reader(lifeline, stop.set)
        stopped.add_done_callback(lambda _: loop.remove_reader(lifeline))
        stopped.add_done_callback(lambda _: signal.alarm(_LAST_SECONDS))
    starting = opened.start()
    try:
        try:
            either = [starting, stopped]
            await asyncio.wait(either, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            if not (stopped.done() or (starting.done() and starting.exception())):
                await _serve(opened, stopped)
        finally:
            await offload(opened.finish)
        if starting.done():
            starting.result()
    except (PinfoldError, OSError) as error:
        return report_failure(error)
    return 0


async def _serve(opened: Opened, stopped: Any) -> None:
    import asyncio

    from pinfold.api.mcp.server import ToolServer

    tools = ToolServer(opened.starting, opened.terms)
    serving = asyncio.create_task(tools.serve())
    await asyncio.wait([serving, stopped], return_when=asyncio.FIRST_COMPLETED)
    await tools.settle()
    try:
        if serving.done():
            serving.result()
    except* ConnectionError:
        pass  # The client left without reading its last answer.
