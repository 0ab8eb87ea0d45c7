"""From the settings of `pinfold run` to the sandbox of `pinfold mcp`, here or on a server."""

from __future__ import annotations

import asyncio
import itertools
import os
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pinfold.api.mcp.place import Saved, Terms
from pinfold.cli import settings as read
from pinfold.cli.messages import say
from pinfold.client.sandbox import AsyncSandbox
from pinfold.concurrency.waiting import offload
from pinfold.spec.errors import HostError, InvalidError, PinfoldError, printable
from pinfold.spec.network import Network
from pinfold.spec.settings import ALLOWS, ANYWHERE, SERVER, having

if TYPE_CHECKING:
    from pinfold.backends.remote.handle import AsyncRemoteSandbox, RemoteSnapshot

# What decides the next session's access, or what a client runs outside the sandbox.
_GUARDED = (read.CONFIG_NAME, ".mcp.json", ".claude", ".codex", ".cursor", ".gemini", ".vscode")
# How long a server keeps the sandbox of a client that has died. The first that it allows is used.
_LEASES = (3600, 600, 60)
_RENEW_SECONDS = 20


class Opened(ABC):
    """The sandbox starts in the background, so that pulling an image does not time a client out."""

    box: AsyncSandbox

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._ports = settings, read.published(settings)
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

    def start(self) -> asyncio.Task[None]:
        self._starting = asyncio.create_task(self._start())
        return self._starting

    async def _start(self) -> None:
        await self._open()
        for port, host_port in self._ports:
            chosen = await self.box.publish(port, host_port)
            say(f"port {port} is published at 127.0.0.1:{chosen}")
            self.terms.notes.append(f"The user reaches its port {port} at 127.0.0.1:{chosen}.")

    async def ready(self) -> AsyncSandbox:
        await asyncio.shield(self._starting)
        return self.box

    @abstractmethod
    async def _open(self) -> None: ...

    @abstractmethod
    async def save(self) -> Saved: ...

    @abstractmethod
    async def close(self) -> None: ...


class Local(Opened):
    def __init__(self, settings: dict[str, Any]) -> None:
        if sys.platform != "linux":
            raise HostError("sandboxes need Linux; from here, use a server with --url")
        from pinfold.cli.review import diff_path

        super().__init__(settings)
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
        self.box = AsyncSandbox(**arguments)
        self._started = False
        terms, network = self.terms, self.box._spec.network
        terms.gateway = bool(network and network.policy)
        terms.snapshots = not arguments["review"] and settings.get("filesystem") != "host"
        terms.shares_folder = bool(arguments["workspace"])
        if arguments["review"]:
            terms.notes.append("Changes to the workspace are held back for the user to review.")
        elif terms.shares_folder:
            terms.notes.append("The workspace is the user's real folder.")

    async def _open(self) -> None:
        from pinfold.cli import run

        await offload(lambda: run._start(self.box, self._settings, []))
        self._started = True
        self.terms.notes.append(f"The workspace is {printable(self.box.workspace)}.")

    async def save(self) -> Saved:
        """It is held by a scratch folder, so the keeper removes it even if we are killed."""
        from pinfold.backends.local.snapshots import Unstored
        from pinfold.keeper import scratch

        record, holder = await offload(lambda: self.box._current.history().capture_apart())
        return Saved(Unstored(record), lambda: scratch.discard(holder))

    async def close(self) -> None:
        from pinfold.cli import run
        from pinfold.spec.values import Result

        if not self._started:
            return  # Closing would wait for the pull. The keeper clears up after us.
        try:
            if "save-diff" in self._settings:
                await self._hand_over()
        finally:
            await self.box.close()
        await offload(lambda: run._report(self.box, self._settings, Result(cause="exited")))

    async def _hand_over(self) -> None:
        """Clients restart their servers freely, so an earlier session's diff is never replaced."""
        from pinfold.cli.review import diff_path

        held = await self.box.review()
        if not held.changes:
            return
        diff, first = await held.diff(), diff_path(self._settings)
        for path in itertools.chain([first], (f"{first}.{n}" for n in itertools.count(1))):
            with suppress(FileExistsError), open(path, "xb") as file:
                file.write(diff)
                break
        say(f"the changes are in {printable(path)}")
        if self._settings.get("apply"):
            for name in await held.apply():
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
            "folder. Add --workspace with a project's absolute path, or --no-workspace.",
            error.code,
        ) from None


def _guarded(workspace: str, writable: list[str]) -> list[str]:
    paths = (os.path.join(workspace, name) for name in _GUARDED)
    exempt = {os.path.realpath(path) for path in writable}
    return [p for p in paths if os.path.exists(p) and not os.path.islink(p) and p not in exempt]


class Remote(Opened):
    box: AsyncRemoteSandbox

    def __init__(self, settings: dict[str, Any], url: str | None, id: str | None) -> None:
        from pinfold.client.server import connect

        honoured = [row.flag for row in having(ANYWHERE if id else ANYWHERE | SERVER)]
        if refused := [
            n for n, v in settings.items() if n not in honoured and v not in (False, [])
        ]:
            whose = "a sandbox that exists already" if id else "a sandbox on a server"
            raise InvalidError(
                f"{', '.join(refused)} cannot apply to {whose}. Remove that, or give --no-config "
                "if it comes from pinfold.toml."
            )
        super().__init__(settings)
        self._server, self._id = connect(url).aio, id
        self._snapshots: list[RemoteSnapshot] = []
        self._renewing: asyncio.Task[None] | None = None
        self.terms.gateway = True
        self.terms.notes.append("It is on a server, and has none of the user's files.")
        if id:
            self.terms.online, self.terms.notes = True, ["It is on a server."]
        self.box = self._server.get(id) if id else self._order(_LEASES[0])

    def _order(self, lease: int) -> AsyncRemoteSandbox:
        arguments = read.as_arguments(self._settings)
        order = {row.name: arguments[row.name] for row in having(SERVER) if row.name in arguments}
        return self._server.sandbox(**order, timeout=lease, metadata={"client": "mcp"})

    async def _open(self) -> None:
        for shorter in (*_LEASES[1:], None):
            try:
                await self.box
                break
            except InvalidError as error:
                if error.code != "timeout_too_long" or not shorter:
                    raise
                self.box = self._order(shorter)
        say(f"the sandbox is {printable(self.box.id)}")
        self.terms.notes.append(f"The workspace is {printable(self.box.workspace)}.")
        if self._id:
            with suppress(PinfoldError):  # It may have no gateway.
                log = await self.box.network_log()
                self.terms.earlier_verdicts = len(log) + log.dropped
        else:
            self._renewing = await self.box._keep_renewing(_RENEW_SECONDS)

    async def save(self) -> Saved:
        snapshot = await self.box.snapshot(f"mcp-{self.box.id}")
        self._snapshots.append(snapshot)
        return Saved(snapshot, lambda: self._delete(snapshot))

    def _delete(self, snapshot: RemoteSnapshot) -> None:
        self._snapshots.remove(snapshot)
        try:
            snapshot.delete()
        except PinfoldError as error:
            say(f"snapshot {printable(snapshot.id)} is left on the server: {error}")

    async def close(self) -> None:
        if self._renewing:
            self._renewing.cancel()
        if not self._starting.done() and self.box.id and not self._id:
            await self._server.kill(self.box.id)  # Closing would wait for the pull.
            return
        try:
            await self.box.close()
        finally:
            await offload(lambda: [*map(self._delete, list(self._snapshots))])
