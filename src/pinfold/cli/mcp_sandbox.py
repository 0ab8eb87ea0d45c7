"""From the settings of `pinfold run` to the sandbox of `pinfold mcp`, here or on a server."""

from __future__ import annotations

import asyncio
import itertools
import os
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from pinfold.api.mcp.terms import Terms
from pinfold.backends.base import Handle
from pinfold.cli import settings as read
from pinfold.cli.messages import say
from pinfold.client.sandbox import AsyncSandbox, sandbox_over
from pinfold.concurrency.waiting import drive, offload
from pinfold.spec.errors import HostError, InvalidError, PinfoldError, printable
from pinfold.spec.network import Network
from pinfold.spec.runtimes import DEFAULT
from pinfold.spec.sandbox import make_spec
from pinfold.spec.settings import ALLOWS, ANYWHERE, SERVER, having
from pinfold.spec.states import State

# What decides the next session's access, or what a client runs outside the sandbox.
_GUARDED = (read.CONFIG_NAME, ".mcp.json", ".claude", ".codex", ".cursor", ".gemini", ".vscode")
# How long a server keeps the sandbox of a client that has died. The first that it allows is used.
_LEASES = (3600, 600, 60)
_RENEW_SECONDS = 20


class Opened:
    """The sandbox starts in the background, so that pulling an image does not time a client out."""

    handle: Handle
    open: Callable[[], object]  # These two block.
    finish: Callable[[], object]

    def __init__(self, settings: dict[str, Any]) -> None:
        self._ports = read.published(settings)
        allowed = Network.parse(**{row.name: settings.get(row.flag, ()) for row in having(ALLOWS)})
        hosts = [rule.target for rule in allowed.policy.rules] if allowed.policy else []
        mode = "open" if settings.get("learn") else settings.get("network")
        if mode in ("open", "host"):
            note = "The network is open."
        else:
            note = f"It can reach only {', '.join(hosts)}." if hosts else "It has no network."
        online = mode in ("open", "host") or bool(hosts)
        self.terms = Terms(read.timeout(settings), online, gateway=False, notes=[note])
        for entry in settings.get("secret", ()):
            name, _, host = entry.partition("@")
            self.terms.notes.append(f"${name} stands for a secret, in requests to {host} only.")

    def start(self) -> asyncio.Task[AsyncSandbox]:
        self.starting = asyncio.create_task(self._start())
        return self.starting

    async def _start(self) -> AsyncSandbox:
        await offload(self.open)
        box = sandbox_over(self.handle)
        self.terms.notes.append(f"The workspace is {printable(box.workspace)}.")
        for port, host_port in self._ports:
            chosen = await box.publish(port, host_port)
            say(f"port {port} is published at 127.0.0.1:{chosen}")
            self.terms.notes.append(f"The user reaches its port {port} at 127.0.0.1:{chosen}.")
        return box


def here(settings: dict[str, Any]) -> Opened:
    if sys.platform != "linux":
        raise HostError("sandboxes need Linux; from here, use a server with --url")
    from pinfold.cli import run
    from pinfold.cli.review import diff_path

    arguments = read.sandbox_arguments(settings)
    arguments["track_changes"] = True
    arguments["cwd"] = settings.get("cwd")  # Where the client happened to start us is no guide.
    if "save-diff" in settings:
        diff_path(settings)
    elif arguments["review"]:
        name = "apply" if settings.get("apply") else "review"
        raise InvalidError(
            f"{name} needs --save-diff FILE here: the changes are ready only when the client "
            "has gone, and there is nobody to show them to"
        )
    if arguments["workspace"]:
        arguments["ro"] += _guarded(_project(arguments["workspace"]), arguments["rw"])
    opened = Opened(settings)
    opened.handle = handle = run.create(arguments)
    terms, network = opened.terms, handle.spec.network
    terms.gateway = bool(network and network.policy)
    terms.snapshots = not arguments["review"] and settings.get("filesystem") != "host"
    terms.shares_folder = bool(arguments["workspace"])
    if arguments["review"]:
        terms.notes.append("Changes to the workspace are held back for the user to review.")
    elif terms.shares_folder:
        terms.notes.append("The workspace is the user's real directory.")

    def finish() -> None:
        if handle.state is State.CREATED:
            return  # Closing would wait for the pull. The keeper clears up after us.
        with closing(handle):
            if "save-diff" in settings and handle.state is not State.GONE:
                _hand_over(handle, settings)
        run.report(handle, settings)

    opened.open, opened.finish = partial(run.start, handle), finish
    return opened


def _hand_over(handle: Handle, settings: dict[str, Any]) -> None:
    """Clients restart their servers freely, so an earlier session's diff is never replaced."""
    from pinfold.cli.review import diff_path

    held = handle.review()
    if not held.changes:
        return
    diff, first = drive(held.diff()), diff_path(settings)
    for path in itertools.chain([first], (f"{first}.{n}" for n in itertools.count(1))):
        with suppress(FileExistsError), open(path, "xb") as file:
            file.write(diff)
            break
    say(f"the changes are in {printable(path)}")
    if settings.get("apply"):
        for name in drive(held.apply()):
            say(f"left {printable(name)} as it was")
        say("the changes were applied")


def _project(workspace: str) -> str:
    from pinfold.rootfs.shares import real_workspace

    try:
        return real_workspace(workspace)
    except InvalidError as error:
        if error.code != "unsafe_workspace" or workspace != ".":
            raise
        raise InvalidError(
            f"the client started this server in {printable(os.getcwd())}, which is no project's "
            "directory. Add --workspace with a project's absolute path, or --no-workspace.",
            error.code,
        ) from None


def _guarded(workspace: str, writable: list[str]) -> list[str]:
    paths = (os.path.join(workspace, name) for name in _GUARDED)
    exempt = {os.path.realpath(path) for path in writable}
    return [p for p in paths if os.path.exists(p) and not os.path.islink(p) and p not in exempt]


def on_server(settings: dict[str, Any], url: str | None, id: str | None) -> Opened:
    from pinfold.backends.remote.backend import RemoteBackend
    from pinfold.backends.remote.transport import Transport

    honoured = [row.flag for row in having(ANYWHERE if id else ANYWHERE | SERVER)]
    if refused := [n for n, v in settings.items() if n not in honoured and v not in (False, [])]:
        whose = "a sandbox that exists already" if id else "a sandbox on a server"
        raise InvalidError(
            f"{', '.join(refused)} cannot apply to {whose}. Remove that, or give --no-config "
            "if it comes from pinfold.toml."
        )
    opened, backend = Opened(settings), RemoteBackend(Transport(url, None))
    terms, arguments = opened.terms, read.as_arguments(settings)
    terms.gateway = True
    terms.notes.append("It is on a server, and has none of the user's files.")
    if id:
        terms.online, terms.notes = True, ["It is on a server."]
    given = {row.name: arguments[row.name] for row in having(SERVER) if row.name in arguments}
    spec = make_spec(**given, runtime=DEFAULT)
    create = partial(backend.create, spec, given.get("snapshot"), metadata={"client": "mcp"})
    handles = [backend.open(id)] if id else [create(timeout=lease) for lease in _LEASES]
    opened.handle = handles[0]

    def open() -> None:
        for handle in handles:
            opened.handle = handle
            try:
                handle.start()
                break
            except InvalidError as error:
                if error.code != "timeout_too_long" or handle is handles[-1]:
                    raise
        say(f"the sandbox is {printable(handle.id)}")
        if not id:
            return handle.keep_renewing(_RENEW_SECONDS)
        with suppress(PinfoldError):  # It may have no gateway.
            log = handle.network_log()
            terms.earlier_verdicts = len(log) + log.dropped
        return None

    opened.open, opened.finish = open, lambda: opened.handle.close()
    return opened
