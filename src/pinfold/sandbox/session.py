"""What a sandbox does through execd alone, and so does alike here and on a server."""

from __future__ import annotations

import os
import threading
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import TYPE_CHECKING

from pinfold.protocol import frames
from pinfold.sandbox import processes
from pinfold.sandbox.connection import FORKED, Fields, field
from pinfold.sandbox.files import AsyncFiles, change
from pinfold.sandbox.processes import MAX_OUTPUT, AsyncProcess, Command, Data
from pinfold.sandbox.values import Change, ProcessInfo, Result
from pinfold.spec.errors import InvalidError, PatchError, StateError
from pinfold.spec.sandbox import StrPath, check_flag, check_int

if TYPE_CHECKING:
    from pinfold.sandbox.history import History
    from pinfold.sandbox.instance import Instance
    from pinfold.sandbox.notebook.interpreter import Interpreter
    from pinfold.sandbox.notebook.values import CellText, CodeContext, Display, Execution


class Session:
    """Files, commands and code. `AsyncSandbox` adds all that takes the host."""

    def __init__(self) -> None:
        # Shared with `files`, which thus follows a rollback without keeping this object alive.
        self._current = Current()
        self._code: Interpreter | None = None
        self.files = AsyncFiles(self._current.get, {})
        self.rootfs = AsyncFiles(self._current.get, {"whole": True})

    @property
    def workspace(self) -> str:
        """The workspace's path inside the sandbox."""
        return (self._current.instance or self._current.get()).layout.workspace

    def _command(self, command: Command | None, *settings: object) -> Fields:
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
        return await processes.run(self._current.get(), fields, stdin, id, max_output)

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
        fields = processes.command_fields(args, cwd, env, timeout, None) | {"git": True}
        return await processes.run(self._current.get(), fields, stdin, id, max_output)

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
        fields["stdio"] = ["pipe" if check_flag("stdin", stdin) else "null", "pipe", "pipe"]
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
        fields |= {"stdio": ["terminal"] * 3, "terminal": processes.terminal_size(cols, rows)}
        return await self._spawn(fields, id)

    async def _spawn(self, fields: Fields, id: int | None) -> AsyncProcess:
        instance = self._current.get()
        action = processes.action_for(instance, fields, id)
        stream = instance.open("exec", fields | {"keep": True, "announce": True}, action)
        return await AsyncProcess._begin(instance, stream)

    async def attach(self, id: int) -> AsyncProcess:
        """A process that was started earlier, with the output that is still kept."""
        return await self._attach(id, 0)

    async def _attach(self, id: int, start: int) -> AsyncProcess:
        instance = self._current.get()
        fields = {"process": check_int("id", id, 1, 2**64 - 1).to_bytes(8), "start": start}
        return await AsyncProcess._begin(instance, instance.open("attach", fields))

    async def processes(self) -> list[ProcessInfo]:
        """The commands that are running."""
        return await running(self._current.get())

    async def patch(self, diff: Data, *, id: int | None = None) -> list[Change]:
        """Apply a diff to the workspace, all of it or none."""
        instance, data = self._current.get(), processes.as_bytes("diff", diff)
        if len(data) > frames.MAX_DIFF:
            raise PatchError(f"the diff is over the {frames.MAX_DIFF} byte limit", "too_large")
        fields: Fields = {}
        with instance.open(
            "patch", fields, processes.action_for(instance, fields, id, data)
        ) as stream:
            await stream.write(data)
            stream.end_input()
            changed = [change(pair) for pair in field(await stream.result(), "changes", list)]
        await instance.check_disk()
        return changed

    def _interpreter(self) -> Interpreter:
        from pinfold.sandbox.notebook.interpreter import Interpreter

        self._current.require_ours()
        with self._current.making:
            self._code = self._code or Interpreter(self._current.get)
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
        from pinfold.sandbox.notebook.interpreter import collect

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


async def running(instance: Instance) -> list[ProcessInfo]:
    found: list[ProcessInfo] = []
    with instance.open("processes", {}) as stream:
        while isinstance(event := await stream.next(), dict) and len(found) < 65536:
            found.append(processes.describe(event))
        if stream.ended:
            await stream.result()
    return found


class Current:
    """The instance that a sandbox is now. A rollback replaces it."""

    def __init__(self) -> None:
        self.instance: Instance | None = None
        self._history: History | None = None
        self.making = threading.Lock()
        self._process: int | None = None  # The one that started it, if that matters.

    def is_ours(self) -> bool:
        return self._process in (None, os.getpid())

    def require_ours(self) -> None:
        """Before any lock, which a thread that a forked child lacks may have held."""
        if not self.is_ours():
            raise StateError(FORKED)

    def get(self) -> Instance:
        self.require_ours()
        if self.instance is None:
            message = "the sandbox has not started; await it, or use `async with`"
            raise StateError(message, "sandbox_not_started")
        return self.instance

    def set(self, instance: Instance) -> None:
        with self.making:
            self.instance, self._history = instance, None
            self._process = getattr(instance, "process", None)

    def history(self) -> History:
        from pinfold.sandbox.history import History

        self.require_ours()
        with self.making:
            self._history = self._history or History(self.get())
            return self._history
