"""What a sandbox does through execd alone, and so does alike here and on a server."""

from __future__ import annotations

import os
import threading
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

from pinfold.backends.channel import Channel
from pinfold.backends.local.channel import LocalChannel
from pinfold.backends.local.connection import FORKED
from pinfold.client import processes
from pinfold.client.files import AsyncFiles, change
from pinfold.client.processes import MAX_OUTPUT, AsyncProcess, Command, Data
from pinfold.protocol import frames, ops
from pinfold.spec.errors import InvalidError, PatchError, StateError
from pinfold.spec.sandbox import StrPath, check_flag, check_int
from pinfold.spec.values import Change, ProcessInfo, Result

if TYPE_CHECKING:
    from pinfold.backends.local.history import History
    from pinfold.backends.local.instance import Instance
    from pinfold.client.notebook.interpreter import Interpreter
    from pinfold.client.notebook.values import CellText, CodeContext, Display, Execution

T = TypeVar("T")


class Session:
    """Files, commands and code. `AsyncSandbox` adds all that takes the host."""

    def __init__(self) -> None:
        # Shared with `files`, which thus follows a rollback without keeping this object alive.
        self._current = Current()
        self._code: Interpreter | None = None
        self.files = AsyncFiles(self._current.channel, {})
        self.rootfs = AsyncFiles(self._current.channel, {"whole": True})

    @property
    def workspace(self) -> str:
        """The workspace's path inside the sandbox."""
        return (self._current.instance or self._current.get()).layout.workspace

    def _command(self, command: Command | None, *settings: object) -> ops.Exec:
        if command is None:
            lease = self._current.get().start.lease
            command = [*lease.image.config.entrypoint, *lease.image.config.cmd] if lease else []
            if not command:
                raise InvalidError("give a command; only an image's ENTRYPOINT or CMD can stand in")
        return processes.command_fields(command, *settings)

    async def run(
        self,
        command: Command | None = None,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Data | None = None,
        timeout: float | None = None,
        user: str | int | None = None,
        id: int | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> Result:
        """Run a string through the shell, or a list as it is, and wait for it to exit.

        A call with an `id` that was used before gives that call's result, and runs nothing.
        """
        fields = self._command(command, cwd, env, timeout, user)
        return await processes.run(self._current.channel(), fields, stdin, id, max_output)

    async def git(
        self,
        *args: StrPath,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Data | None = None,
        timeout: float | None = None,
        id: int | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> Result:
        """Run git in the workspace. No argument or variable can lead it to another repository."""
        fields = processes.command_fields(args, cwd, env, timeout, None)
        fields["git"] = True
        return await processes.run(self._current.channel(), fields, stdin, id, max_output)

    async def start(
        self,
        command: Command | None = None,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bool = False,
        timeout: float | None = None,
        user: str | int | None = None,
        id: int | None = None,
    ) -> AsyncProcess:
        """Start a command without waiting for it. With `stdin=True` it can be written to."""
        fields = self._command(command, cwd, env, timeout, user)
        fields["stdio"][0] = "pipe" if check_flag("stdin", stdin) else "null"
        return await self._spawn(fields, id)

    async def terminal(
        self,
        command: Command | None = None,
        *,
        cols: int = 80,
        rows: int = 24,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        user: str | int | None = None,
        id: int | None = None,
    ) -> AsyncProcess:
        """Start a command, or else an interactive shell, on a terminal of its own."""
        fields = self._command(
            'exec "$0" -i' if command is None else command, cwd, env, timeout, user
        )
        size = processes.terminal_size(cols, rows)
        fields["stdio"] = ["terminal"] * 3
        fields["terminal"] = {"cols": size["cols"], "rows": size["rows"]}
        return await self._spawn(fields, id)

    async def _spawn(self, fields: ops.Exec, id: int | None) -> AsyncProcess:
        channel = self._current.channel()
        action = processes.action_for(channel, fields, id)
        stream = channel.open(ops.EXEC(fields | {"keep": True, "announce": True}), action)
        return await AsyncProcess._begin(channel, stream)

    async def attach(self, id: int) -> AsyncProcess:
        """A process that was started earlier, with the output that is still kept."""
        return await self._attach(id, 0)

    async def _attach(self, id: int, start: int) -> AsyncProcess:
        channel, name = self._current.channel(), check_int("id", id, 1, 2**64 - 1).to_bytes(8)
        stream = channel.open(ops.ATTACH({"process": name, "start": start}))
        return await AsyncProcess._begin(channel, stream)

    async def processes(self) -> list[ProcessInfo]:
        """The commands that are running."""
        return await processes.running(self._current.channel())

    async def patch(self, diff: Data, *, id: int | None = None) -> list[Change]:
        """Apply a diff to the workspace, all of it or none."""
        channel, data = self._current.channel(), processes.as_bytes("diff", diff)
        if len(data) > frames.MAX_DIFF:
            raise PatchError(f"the diff is over the {frames.MAX_DIFF} byte limit", "too_large")
        fields: ops.Scope = {}
        action = processes.action_for(channel, fields, id, data)
        with channel.open(ops.PATCH(fields), action) as stream:
            await stream.write(data)
            stream.end_input()
            return [change(pair) for pair in (await stream.result())["changes"]]

    def _interpreter(self) -> Interpreter:
        from pinfold.client.notebook.interpreter import Interpreter
        from pinfold.client.notebook.kernel import Pythons

        self._current.channel()  # What its root is shows only once it has started.
        local = self._current.instance
        pythons = Pythons(not local.layout.image, bool(local.spec.tools)) if local else Pythons()
        with self._current.making:
            self._code = self._code or Interpreter(self._current.channel, pythons)
            return self._code

    async def run_code(
        self,
        code: str,
        context: CodeContext | str | None = None,
        *,
        language: str | None = None,
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
        on_output: Callable[[CellText | Display], object] | None = None,
    ) -> Execution:
        """Run a cell in a Jupyter kernel, whose variables last from one call to the next.

        Without a `context` it runs in the default one of `language`, which is Python unless given.
        """
        from pinfold.client.notebook.interpreter import collect

        cell = self._interpreter().stream(code, context, language, timeout, max_output)
        return await collect(cell, on_output)

    def stream_code(
        self,
        code: str,
        context: CodeContext | str | None = None,
        *,
        language: str | None = None,
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> AsyncGenerator[CellText | Display | Execution, None]:
        """Each output as it comes, and last the execution. Leaving early interrupts the cell."""
        return self._interpreter().stream(code, context, language, timeout, max_output)

    async def languages(self) -> list[str]:
        """The languages that have a kernel in this sandbox."""
        return await self._interpreter().languages()

    async def create_context(
        self,
        language: str = "python",
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
    ) -> CodeContext:
        """Start a kernel of its own, for a language or by a kernelspec's name."""
        return await self._interpreter().create(language, cwd, env, user)

    async def contexts(self) -> list[CodeContext]:
        return await self._interpreter().contexts()

    async def interrupt_context(self, context: CodeContext | str | None = None) -> None:
        """Interrupt the cell that is running, if one is. The variables stay."""
        await self._interpreter().interrupt(context)

    async def restart_context(self, context: CodeContext | str | None = None) -> None:
        """Give it a new kernel, with no variables."""
        await self._interpreter().restart(context)

    async def delete_context(self, context: CodeContext | str) -> None:
        """Kill its kernel and everything that its cells started."""
        await self._interpreter().delete(context)


class Current:
    """The instance that a sandbox is now. A rollback replaces it."""

    def __init__(self) -> None:
        self.instance: Instance | None = None  # A remote sandbox has only a channel.
        self._channel: Channel | None = None
        self._history: History | None = None
        self.making = threading.Lock()
        self._process: int | None = None  # The one that started it, if that matters.

    def is_ours(self) -> bool:
        return self._process in (None, os.getpid())

    def require_ours(self) -> None:
        """Before any lock, which a thread that a forked child lacks may have held."""
        if not self.is_ours():
            raise StateError(FORKED)

    def _started(self, part: T | None) -> T:
        self.require_ours()
        if part is None:
            message = "the sandbox has not started; await it, or use `async with`"
            raise StateError(message, "sandbox_not_started")
        return part

    def get(self) -> Instance:
        return self._started(self.instance)

    def channel(self) -> Channel:
        return self._started(self._channel)

    def set(self, instance: Instance) -> None:
        with self.making:
            self.instance, self._history, self._process = instance, None, instance.process
            self._channel = LocalChannel(instance)

    def use(self, channel: Channel) -> None:
        self._channel = channel

    def history(self) -> History:
        from pinfold.backends.local.history import History

        self.require_ours()
        with self.making:
            self._history = self._history or History(self.get())
            return self._history
