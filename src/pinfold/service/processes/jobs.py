"""Commands and terminals that clients know by their pid, and that run on when a client leaves.

execd is the record of which are running, and serves each reader by itself. Their ids carry a mark,
so a later server tells them from kernels and hooks, though it knows less of how they were started.
"""

from __future__ import annotations

import signal
from collections.abc import Mapping
from typing import NamedTuple

from pinfold.client.processes import FROM_NOW, AsyncProcess, attach
from pinfold.client.sandbox import AsyncSandbox, handle_of
from pinfold.service.processes import table
from pinfold.service.tenants.fairness import meter
from pinfold.spec.errors import StateError
from pinfold.spec.values import ProcessInfo

_SLACK = 64  # Launches that are remembered beyond those known to be running.


class Launch(NamedTuple):
    argv: tuple[str, ...]
    env: Mapping[str, str] = {}
    cwd: str | None = None
    tag: str | None = None


class Jobs:
    """Those of one sandbox. A job is named by its pid or by its tag."""

    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        self._known: dict[int, tuple[AsyncProcess, Launch]] = {}  # By pid.
        self._prune_at = _SLACK
        self._has_bash = False

    async def start(
        self,
        launch: Launch,
        *,
        user: str | None,
        timeout: float | None,
        stdin: bool,
        terminal: tuple[int, int] | None,
    ) -> AsyncProcess:
        """`terminal` is columns and rows. The caller reads the process, or detaches from it."""
        meter.get().share.require_room()
        if len(self._known) >= self._prune_at:
            await self.running()
        argv, id = await self._runnable(launch.argv), table.fresh(table.JOB)
        box, cwd, env = self._box, launch.cwd, launch.env
        if terminal:
            cols, rows = terminal
            process = await box.terminal(
                argv, cols=cols, rows=rows, cwd=cwd, env=env, timeout=timeout, user=user, id=id
            )
        else:
            process = await box.start(
                argv, cwd=cwd, env=env, stdin=stdin, timeout=timeout, user=user, id=id
            )
        self._known[process.pid] = process, launch
        return process

    async def _runnable(self, argv: tuple[str, ...]) -> tuple[str, ...]:
        """Clients take bash for granted, and small images have only sh."""
        if argv[0] == "/bin/bash" and not self._has_bash:
            self._has_bash = await self._box.rootfs.exists("/bin/bash")
            if not self._has_bash:
                return ("/bin/sh", *argv[1:])
        return argv

    async def running(self) -> list[tuple[ProcessInfo, Launch]]:
        before = dict(self._known)  # One that starts meanwhile is not in the answer.
        found = [p for p in await self._box.processes() if table.kind_of(p.id) == table.JOB]
        for pid in before.keys() - {info.pid for info in found}:
            if self._known.get(pid) is before[pid]:
                del self._known[pid]
        self._prune_at = len(self._known) + _SLACK
        return [(info, self._launch_of(info)) for info in found]

    def _launch_of(self, info: ProcessInfo) -> Launch:
        known = self._known.get(info.pid)
        return known[1] if known and known[0].id == info.id else Launch((info.command,))

    async def follow(self, name: int | str) -> AsyncProcess:
        """A running job, with what it writes from now on."""
        for info, launch in await self.running():
            if name in (info.pid, launch.tag):
                process = await attach(handle_of(self._box).channel(), info.id, FROM_NOW)
                self._known.setdefault(info.pid, (process, launch))
                return process
        raise StateError(f"no command with that {_kind(name)} is running", "no_such_process")

    async def handle(self, name: int | str) -> AsyncProcess:
        """For writing to a job, which may have ended, and not for reading."""
        if isinstance(name, int) and name in self._known:
            return self._known[name][0]
        process = await self.follow(name)
        process.detach()
        return process

    async def signal(self, name: int | str, number: int) -> None:
        """SIGKILL also ends whatever the job started."""
        process = await self.follow(name)
        process.detach()
        await (process.kill() if number == signal.SIGKILL else process.signal(number))


def _kind(name: int | str) -> str:
    return "pid" if isinstance(name, int) else "tag"
