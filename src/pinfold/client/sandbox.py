"""The sandbox, wherever it lives. `blocking.py` offers these same methods without asyncio."""

from __future__ import annotations

from collections.abc import (
    AsyncGenerator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import pinfold
from pinfold.backends.base import Handle, Lasting
from pinfold.client import processes
from pinfold.client.files import AsyncFiles, change
from pinfold.client.processes import MAX_OUTPUT, AsyncProcess, Command, Data
from pinfold.concurrency.waiting import offload
from pinfold.protocol import frames, ops
from pinfold.spec.checks import (
    StrPath,
    check_flag,
    check_int,
    check_name,
    check_port,
    check_snapshot_ref,
    check_timeout,
)
from pinfold.spec.errors import ExplainingExhaustion, InvalidError, PatchError
from pinfold.spec.limits import MAX_FORKS, Quantity
from pinfold.spec.sandbox import RuntimeName, make_spec, require_linux
from pinfold.spec.settings import ARGUMENTS
from pinfold.spec.values import Change, ProcessInfo, Result, Unloaded, Usage

if TYPE_CHECKING:
    import socket

    from pinfold.backends.local.review import AsyncReview
    from pinfold.backends.local.snapshots import Snapshot
    from pinfold.client.notebook.interpreter import Interpreter
else:
    socket = Unloaded("socket")

T = TypeVar("T")
S = TypeVar("S", bound="AsyncSandbox")


class AsyncSandbox:
    """A sandbox for asyncio. It starts when it is awaited, or entered with `async with`.

    Args:
        workspace: A host directory to share, writable. The default is an empty, temporary one.
        name: Keep it under this name, or re-enter the sandbox that has it. Its files and settings
            then outlast `close`. Other arguments are applied to it, or refused by name.
        env: Environment variables for every command. The caller's own are not passed on.
        cwd: The directory in which commands start.
        ro: More host paths to bind mount, read-only, at their own paths.
        rw: The same, writable.
        alias: Further paths inside for directories of the workspace, as `{path: target}`.
        home: A host directory to use as `HOME`.
        review: Hold changes to the workspace back until `review()` applies them.
        track_changes: Index a host workspace at the start, for `changes()`.
        tools: Mount the caller's virtualenv, pyenv, nvm and the like, read-only.
        userns: Let commands make user namespaces, as browsers do.
        filesystem: With "host", the host's files are writable, and only the network is confined.
        image: An OCI image to use as the root. It is pulled if it is not stored.
        snapshot: A snapshot to start from, or its id or name. A live one's processes go on,
            unless ":files" follows the id or name.
        user: The image's user that runs commands, as `name`, `uid` or `name:group`.
        memory: The memory limit, such as "512Mi".
        cpus: The CPU limit, such as 1.5.
        pids: The most processes and threads.
        disk: The most that it may write, such as "1Gi".
        gpus: "all", a count, or a list of indexes.
        network: "deny", "allowlist", "open", "host" or a `Policy`. By default there is none.
        allow: Hosts that it may reach, as `host`, `host:port` or an address range.
        allow_subdomains: Domains whose subdomains it may reach.
        deny: Hosts that it may not reach, whatever else allows them.
        trusted_urls: URLs whose hosts it may reach even at private addresses.
        allow_private: Let allowed names lead to private addresses.
        secrets: Entries like "API_KEY@api.example.com", or a `Vault`. The values stay outside.
        audit: A file to which each network verdict is appended.
        runtime: What runs it. The default is `$PINFOLD_RUNTIME`, or else Linux namespaces.
        no_new_privileges: In an image, let no setuid program, such as sudo, gain privileges.
        volumes: Bind mounts and named volumes, each as "SOURCE:TARGET[:ro]" or as those parts.
        hide: Files or directories of the workspace that are empty and read-only inside.
        hold_config: At the end, put back the workspace's files that tools on the host obey, such
            as `.envrc` and `.claude/`, and keep the changes for `pinfold review`.
        ask: While `pinfold approve` runs, put to it the connections that no rule matches.
        join: Networks to join, each with the name or the names by which its members find this one.

    Raises:
        InvalidError: A setting is wrong.
        HostError: This machine cannot provide a setting. The message gives the fix.
        ImageError: The image or the snapshot cannot be had.

    Attributes:
        id: The sandbox's id. A fork has its own, and a rollback keeps it.
        files: The files of the workspace.
        rootfs: All the files of the sandbox.
    """

    def __init__(
        self,
        workspace: StrPath | None = None,
        *,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        ro: Iterable[StrPath] = (),
        rw: Iterable[StrPath] = (),
        alias: Mapping[str, StrPath] | None = None,
        home: StrPath | None = None,
        review: bool = False,
        track_changes: bool = True,
        tools: bool = True,
        userns: bool = False,
        filesystem: Literal["workspace", "host"] = "workspace",
        image: str | None = None,
        snapshot: pinfold.Snapshot | str | None = None,
        user: str | int | None = None,
        memory: Quantity | None = None,
        cpus: Quantity | None = None,
        pids: Quantity | None = None,
        disk: Quantity | None = None,
        gpus: str | int | Sequence[int] | None = None,
        network: Literal["deny", "allowlist", "open", "host"] | pinfold.Policy | None = None,
        allow: Iterable[str] = (),
        allow_subdomains: Iterable[str] = (),
        deny: Iterable[str] = (),
        trusted_urls: Iterable[str] = (),
        allow_private: bool = False,
        secrets: Sequence[str] | pinfold.Vault = (),
        audit: StrPath | None = None,
        runtime: RuntimeName | None = None,
        no_new_privileges: bool = False,
        volumes: Iterable[str | Sequence[StrPath]] = (),
        hide: Iterable[StrPath] = (),
        hold_config: bool = False,
        ask: bool = False,
        join: Mapping[Any, str | Iterable[str]] | None = None,
    ) -> None:
        settings = {k: v for k, v in locals().items() if k != "self"}
        require_linux()
        with ExplainingExhaustion():
            if settings.pop("name") is not None:
                from pinfold.backends.named.backend import NamedBackend

                given = {k: v for k, v in settings.items() if v != ARGUMENTS[k].default}
                self._bind(NamedBackend().enter(check_name(name), _reusable(given)))
                return
            from pinfold.backends.local.backend import LocalBackend

            self._bind(LocalBackend().create(make_spec(**settings), snapshot))

    @classmethod
    def open(cls, name: str) -> Self:
        """Enter a named sandbox that exists, or a `pinfold run`. If it is stopped, it starts.

        Args:
            name: Its name, its id, or the start of its id.

        Returns:
            The sandbox, which `close` leaves as it was found.

        Raises:
            StateError: There is no such sandbox.
            InvalidError: It is stopped, and one of its secrets is not in the environment.
        """
        require_linux()
        with ExplainingExhaustion():
            from pinfold.backends.named.backend import NamedBackend

            return object.__new__(cls)._bind(NamedBackend().open(name))

    def _bind(self, handle: Handle) -> Self:
        self._handle = handle
        self.id: str = handle.id
        self._interpreters: list[Interpreter] = []
        self.files = AsyncFiles(handle.channel, {})
        self.rootfs = AsyncFiles(handle.channel, {"whole": True})
        return self

    def __repr__(self) -> str:
        return f"<sandbox {self.id}>"

    def __await__(self: S) -> Generator[Any, None, S]:  # Jedi cannot follow Self here.
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await offload(self._handle.start, lambda _: self._handle.close(), interrupted="stop")
        self.id = self.id or self._handle.id  # A server chooses it.
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def workspace(self) -> str:
        """The workspace's path inside the sandbox."""
        return self._handle.about.workspace

    @property
    def name(self) -> str | None:
        """Its name, if it has one."""
        return self._handle.name if isinstance(self._handle, Lasting) else None

    def _lasting(self, what: str) -> Lasting:
        if not isinstance(self._handle, Lasting):
            raise InvalidError(f"{what} needs a local sandbox with a name", "sandbox_unnamed")
        return self._handle

    async def detach(self) -> None:
        """Let go of a named sandbox, and leave it running until it is stopped.

        Raises:
            InvalidError: It has no name.
            StateError: It is closed or stopped.
        """
        await offload(self._lasting("detach").detach)
        await self.close()

    async def stop(self, timeout: float = 10, *, keep_memory: bool = False) -> None:
        """End a named sandbox's processes, whoever else uses it, and close it. Its files stay.

        Args:
            timeout: Seconds between SIGTERM and SIGKILL.
            keep_memory: Write the processes to disk instead, to go on at the next start.

        Raises:
            InvalidError: It has no name, or its runtime cannot save memory.
        """
        seconds = 0 if timeout == 0 else check_timeout(timeout) or 0
        await offload(
            partial(self._lasting("stop").stop, seconds, check_flag("keep_memory", keep_memory))
        )
        await self.close()

    async def remove(self) -> None:
        """End a named sandbox's processes, and delete it with its files. A host workspace stays.

        Raises:
            InvalidError: It has no name.
        """
        await offload(partial(self._lasting("remove").remove, True))
        await self.close()

    async def _complete(self, work: Callable[[], T]) -> T:
        return await offload(work, interrupted="finish" if self._handle.in_process else "detach")

    async def close(self) -> None:
        """End every process and remove every temporary file. Calling it again is fine.

        A named sandbox keeps its files, and runs on if it is detached or others are using it.

        Raises:
            StateError: It is on a server that cannot be reached, and may still be running there.
        """
        await self._complete(self._handle.close)

    def _command(self, command: Command | None, *settings: object) -> ops.Exec:
        command = self._handle.about.command() if command is None else command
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
        """Run a command and wait for it to exit. Cancelling the call kills it, unless it has an id.

        Args:
            command: A string for the shell, or a list of arguments. The default is the image's own.
            cwd: An absolute path, or a relative one that stays in the workspace.
            env: Environment variables to add to the sandbox's.
            stdin: Its standard input, which is otherwise empty.
            timeout: Seconds until the command and all that it started are killed.
            user: One of the image's users, as `name`, `uid` or `name:group`.
            id: An idempotency key. A repeated call gives the first one's result, and runs nothing.
            max_output: Bytes to keep of each stream, from its start.

        Returns:
            How it ended, with its output. A command that fails is a result, not an error.

        Raises:
            InvalidError: An argument is wrong.
            StateError: The sandbox is closed, paused or lost.
        """
        fields = self._command(command, cwd, env, timeout, user)
        return await processes.run(self._handle.channel(), fields, stdin, id, max_output)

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
        """Run git in the workspace. No argument or variable can lead it to another repository.

        Args:
            *args: git's arguments.
            cwd: A directory in the workspace.
            env: Environment variables to add to the sandbox's.
            stdin: Its standard input, which is otherwise empty.
            timeout: Seconds until it is killed.
            id: An idempotency key, as for `run`.
            max_output: Bytes to keep of each stream, from its start.

        Returns:
            How git ended, with its output.

        Raises:
            InvalidError: An argument is wrong, or leads outside the workspace.
            StateError: The sandbox is closed, paused or lost.
        """
        fields = processes.command_fields(args, cwd, env, timeout, None)
        fields["git"] = True
        return await processes.run(self._handle.channel(), fields, stdin, id, max_output)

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
        """Start a command without waiting for it.

        Args:
            command: A string for the shell, or a list of arguments. The default is the image's own.
            cwd: An absolute path, or a relative one that stays in the workspace.
            env: Environment variables to add to the sandbox's.
            stdin: Whether its standard input can be written to.
            timeout: Seconds until the command and all that it started are killed.
            user: One of the image's users, as `name`, `uid` or `name:group`.
            id: An idempotency key. A repeated call attaches to the first one's process.

        Returns:
            The running process.

        Raises:
            InvalidError: An argument is wrong.
            StateError: The sandbox is closed, paused or lost.
        """
        fields = self._command(command, cwd, env, timeout, user)
        fields["stdio"][0] = "pipe" if check_flag("stdin", stdin) else "null"
        return await processes.spawn(self._handle.channel(), fields, id)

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
        """Start a command on a pseudo-terminal of its own.

        Args:
            command: A string for the shell, or a list of arguments. The default is a shell.
            cols: The terminal's width.
            rows: The terminal's height.
            cwd: An absolute path, or a relative one that stays in the workspace.
            env: Environment variables to add to the sandbox's.
            timeout: Seconds until the command and all that it started are killed.
            user: One of the image's users, as `name`, `uid` or `name:group`.
            id: An idempotency key. A repeated call attaches to the first one's process.

        Returns:
            The running process, whose output is all `stdout`.

        Raises:
            InvalidError: An argument is wrong.
            StateError: The sandbox is closed, paused or lost.
        """
        command = 'exec "$0" -i' if command is None else command
        fields = self._command(command, cwd, env, timeout, user)
        size = processes.terminal_size(cols, rows)
        fields["stdio"] = ["terminal"] * 3
        fields["terminal"] = {"cols": size["cols"], "rows": size["rows"]}
        return await processes.spawn(self._handle.channel(), fields, id)

    async def attach(self, id: int) -> AsyncProcess:
        """Find a process that was started earlier.

        Args:
            id: The process's `id`.

        Returns:
            The process, with the output that is still kept.

        Raises:
            StateError: There is no such process, or the sandbox is closed, paused or lost.
        """
        return await processes.attach(self._handle.channel(), check_int("id", id, 1, 2**64 - 1), 0)

    async def processes(self) -> list[ProcessInfo]:
        """List the commands that are running.

        Returns:
            One entry for each command, but none for its children.

        Raises:
            StateError: The sandbox is closed, paused or lost.
        """
        return await processes.running(self._handle.channel())

    async def patch(self, diff: Data, *, id: int | None = None) -> list[Change]:
        """Apply a diff to the workspace, all of it or none.

        Args:
            diff: A unified diff, a git diff, or an agent's patch envelope.
            id: An idempotency key. A repeated call gives the first one's result.

        Returns:
            The paths that were added, changed and removed.

        Raises:
            PatchError: The diff is malformed or does not fit, and nothing was changed.
            FileError: A file cannot be written.
        """
        channel, data = self._handle.channel(), processes.as_bytes("diff", diff)
        if len(data) > frames.MAX_DIFF:
            raise PatchError(f"the diff is over the {frames.MAX_DIFF} byte limit", "too_large")
        fields: ops.Scope = {}
        action = processes.action_for(channel, fields, id, data)
        with channel.open(ops.PATCH(fields), action) as stream:
            await stream.write(data)
            stream.end_input()
            return [change(pair) for pair in (await stream.result())["changes"]]

    async def run_code(
        self,
        code: str,
        context: pinfold.CodeContext | str | None = None,
        *,
        language: str | None = None,
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
        on_output: Callable[[pinfold.CellText | pinfold.Display], object] | None = None,
    ) -> pinfold.Execution:
        """Run a cell in a Jupyter kernel, whose variables last from one call to the next.

        Args:
            code: The cell's source.
            context: A context or its id. The default is the default context of `language`.
            language: The default is Python.
            timeout: Seconds until the cell is interrupted.
            max_output: Bytes of output after which the cell is interrupted.
            on_output: Called with each output as it comes.

        Returns:
            The cell's outputs. A cell that raises gives an execution with `error`.

        Raises:
            InvalidError: There is no such context or language.
            HostError: No Python in the sandbox has ipykernel.
            StateError: The kernel does not start, or is busy past the timeout.
        """
        with ExplainingExhaustion():
            from pinfold.client.notebook.interpreter import collect

        cell = interpreter_of(self).stream(code, context, language, timeout, max_output)
        return await collect(cell, on_output)

    def stream_code(
        self,
        code: str,
        context: pinfold.CodeContext | str | None = None,
        *,
        language: str | None = None,
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> AsyncGenerator[pinfold.CellText | pinfold.Display | pinfold.Execution, None]:
        """Run a cell as `run_code` does, and iterate over it. Leaving early interrupts the cell.

        Args:
            code: The cell's source.
            context: A context or its id. The default is the default context of `language`.
            language: The default is Python.
            timeout: Seconds until the cell is interrupted.
            max_output: Bytes of output after which the cell is interrupted.

        Returns:
            An iterator that gives each output as it comes, and last the execution.

        Raises:
            PinfoldError: While iterating, as for `run_code`.
        """
        return interpreter_of(self).stream(code, context, language, timeout, max_output)

    async def languages(self) -> list[str]:
        """List the languages that `run_code` can run.

        Returns:
            The languages that have a kernel in this sandbox.

        Raises:
            StateError: The kernels cannot be listed.
        """
        return await interpreter_of(self).languages()

    async def create_context(
        self,
        language: str = "python",
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
    ) -> pinfold.CodeContext:
        """Start a kernel with variables of its own.

        Args:
            language: A language, or a kernelspec's name.
            cwd: The kernel's working directory.
            env: Environment variables to add to the sandbox's.
            user: One of the image's users.

        Returns:
            The context, to pass to `run_code`.

        Raises:
            InvalidError: The sandbox has no kernel for that language.
            HostError: No Python in the sandbox has ipykernel.
            StateError: The kernel does not start, or there are too many contexts.
        """
        return await interpreter_of(self).create(language, cwd, env, user)

    async def contexts(self) -> list[pinfold.CodeContext]:
        """List the code contexts.

        Returns:
            Every context, also those that another client started.

        Raises:
            StateError: The sandbox is closed, paused or lost.
        """
        return await interpreter_of(self).contexts()

    async def interrupt_context(self, context: pinfold.CodeContext | str | None = None) -> None:
        """Interrupt the cell that is running, if one is. The variables stay.

        Args:
            context: A context or its id. The default is Python's default context.

        Raises:
            InvalidError: There is no such context.
        """
        await interpreter_of(self).interrupt(context)

    async def restart_context(self, context: pinfold.CodeContext | str | None = None) -> None:
        """Give a context a new kernel, with no variables.

        Args:
            context: A context or its id. The default is Python's default context.

        Raises:
            InvalidError: There is no such context.
            StateError: The kernel does not start.
        """
        await interpreter_of(self).restart(context)

    async def delete_context(self, context: pinfold.CodeContext | str) -> None:
        """Kill a context's kernel and everything that its cells started.

        Args:
            context: A context or its id.

        Raises:
            InvalidError: There is no such context.
        """
        await interpreter_of(self).delete(context)

    async def connect(self, port: int) -> socket.socket:
        """Open a TCP connection to a server inside the sandbox.

        Args:
            port: A port of the sandbox's loopback.

        Returns:
            A connected, blocking socket.

        Raises:
            StateError: Nothing listens on that port, or the sandbox is closed.
        """
        work = partial(self._handle.connect, check_port(port))
        return await offload(work, lambda sock: sock.close())

    async def publish(self, port: int, host_port: int | None = None) -> int:
        """Forward a port of this machine's loopback to the sandbox, until it is closed.

        Args:
            port: The port inside.
            host_port: The port here. The default is the same number, and 0 takes any free one.

        Returns:
            The port on this machine.

        Raises:
            HostError: That port is taken.
        """
        chosen = check_port(port) if host_port is None else check_port(host_port, 0)
        return await offload(partial(self._handle.publish, check_port(port), chosen))

    async def network_policy(self) -> pinfold.Policy:
        """Read the network policy.

        Returns:
            The policy that is in force.

        Raises:
            StateError: The sandbox is on the host's network, which has none.
        """
        return await offload(self._handle.network_policy)

    async def patch_network_policy(
        self, rules: Iterable[pinfold.Rule] = (), *, remove: Iterable[str] = ()
    ) -> pinfold.Policy:
        """Change the network policy, and close the connections that it no longer allows.

        Args:
            rules: Rules to put first.
            remove: Targets whose rules are dropped.

        Returns:
            The new policy.

        Raises:
            InvalidError: A rule is wrong, and nothing was changed.
            StateError: The sandbox is closed, or is on the host's network.
        """
        with ExplainingExhaustion():
            from pinfold.spec.network import checked_rules, checked_targets

        change = checked_rules(rules), checked_targets(remove)
        return await offload(partial(self._handle.patch_network_policy, *change))

    async def replace_network_policy(self, policy: pinfold.Policy) -> pinfold.Policy:
        """Replace the network policy, and close the connections that it no longer allows.

        Args:
            policy: The whole new policy.

        Returns:
            The new policy.

        Raises:
            InvalidError: The policy is wrong, and nothing was changed.
            StateError: The sandbox is closed, or is on the host's network.
        """
        with ExplainingExhaustion():
            from pinfold.spec.network import Policy

        if not isinstance(policy, Policy):
            raise InvalidError("the policy must be a pinfold.Policy", "network_policy_invalid")
        return await offload(partial(self._handle.replace_network_policy, policy))

    async def network_log(self) -> pinfold.NetworkLog:
        """Read what the gateway has allowed and blocked. This still works after `close`.

        Returns:
            Each verdict so far.

        Raises:
            StateError: The sandbox is on the host's network, which has no gateway.
        """
        return await offload(self._handle.network_log)

    async def join(
        self, network: pinfold.Network | pinfold.AsyncNetwork | str, names: str | Iterable[str] = ()
    ) -> str:
        """Join a network, to reach its members and be reached by them.

        Args:
            network: The network, or its id.
            names: The names by which members find this one. An address among them is its address.

        Returns:
            The sandbox's address on that network.

        Raises:
            InvalidError: A name is wrong, or the subnet overlaps that of a network that it is on.
            StateError: It is a member already, the network is closed or full, or the sandbox is.
        """
        with ExplainingExhaustion():
            from pinfold.spec.joins import parse_join

        return await self._complete(partial(self._handle.join, parse_join(network, names)))

    async def leave(self, network: pinfold.Network | pinfold.AsyncNetwork | str) -> None:
        """Leave a network, and stop all traffic with its members. It is fine if it is not on it.

        Args:
            network: The network, or its id.

        Raises:
            InvalidError: That is no network.
        """
        with ExplainingExhaustion():
            from pinfold.spec.joins import network_id

        await self._complete(partial(self._handle.leave, network_id(network)))

    async def usage(self) -> Usage:
        """Measure the sandbox.

        Returns:
            The CPU time, memory, processes and disk space that it uses now.

        Raises:
            StateError: The sandbox is closed or lost.
        """
        return await offload(self._handle.usage)

    async def pause(self) -> None:
        """Freeze every process. Until `resume`, commands and file calls are refused.

        Raises:
            StateError: A process would not freeze, or the sandbox is closed or lost.
        """
        await self._complete(self._handle.pause)

    async def resume(self) -> None:
        """Let a paused sandbox run on. It is fine if it is running.

        Raises:
            StateError: The sandbox is closed or lost.
        """
        await self._complete(self._handle.resume)

    async def changes(
        self, since: pinfold.Snapshot | pinfold.RemoteSnapshot | str | None = None
    ) -> list[Change]:
        """List the files that were added, changed and removed.

        Args:
            since: A snapshot, or its id or name. The default is the start or the last rollback.

        Returns:
            The changes. Paths in the workspace are relative to it, and all others are absolute.

        Raises:
            ImageError: There is no such snapshot.
            InvalidError: The snapshot has another image or workspace.
            StateError: Changes are not tracked, or the sandbox is closed.
        """
        return await offload(partial(self._handle.changes, since), interrupted="stop")

    async def review(self) -> pinfold.AsyncReview:
        """End every process, and look at the changes that `review=True` has held back.

        Returns:
            The changes, to show and to apply.

        Raises:
            InvalidError: The sandbox was not made with `review=True`.
        """
        review: AsyncReview = await offload(self._handle.review)
        return review

    async def snapshot(self, name: str | None = None, *, live: bool = False) -> pinfold.Snapshot:
        """Store the files as they are at one moment.

        Args:
            name: A name to find it by. If it is used again, it means the newest snapshot.
            live: Also store the processes, with their memory. It needs the gVisor runtime.

        Returns:
            The snapshot, which is kept until it is deleted.

        Raises:
            InvalidError: The name is wrong, or the sandbox has `review` or `filesystem="host"`.
            FileError: It cannot be stored.
            StateError: A process has something open that cannot be saved.
        """
        name = None if name is None else check_snapshot_ref(name)
        work = partial(self._handle.snapshot, name, check_flag("live", live))
        taken: Snapshot = await offload(work, lambda taken: taken.delete(), interrupted="stop")
        return taken

    async def fork(self, *, share_workspace: bool = False, live: bool = False) -> Self:
        """Start a new sandbox with these settings and a copy of these files.

        Args:
            share_workspace: Give it the same host directory, in place of a copy of it.
            live: Also copy the processes, with their memory. It needs the gVisor runtime.

        Returns:
            The new sandbox. Unless it is live, it has none of this one's processes.

        Raises:
            InvalidError: The sandbox has `review` or `filesystem="host"`.
            StateError: The sandbox is closed or lost.
        """
        shares = check_flag("share_workspace", share_workspace or False)
        work = partial(self._handle.fork, shares, check_flag("live", live))
        child = await offload(work, lambda child: child.close(), interrupted="stop")
        return object.__new__(type(self))._bind(child)

    async def fork_many(
        self, count: int, *, share_workspace: bool = False, live: bool = False
    ) -> list[Self]:
        """Start several forks of one instant. The files are captured once, for all of them.

        Args:
            count: How many, up to 1,000.
            share_workspace: Give each the same host directory, in place of a copy of it.
            live: Also copy the processes, with their memory. It needs the gVisor runtime.

        Returns:
            The new sandboxes, each of which is to be closed. If one cannot start, none is left.

        Raises:
            InvalidError: The count is wrong, or the sandbox has `review` or `filesystem="host"`.
            StateError: The sandbox is closed or lost, or a server has no room for them all.
        """
        flags = check_flag("share_workspace", share_workspace), check_flag("live", live)
        work = partial(self._handle.fork_many, check_int("count", count, 1, MAX_FORKS), *flags)
        forks = await offload(work, _close_all, interrupted="stop")
        return [object.__new__(type(self))._bind(fork) for fork in forks]

    async def rollback(self, snapshot: pinfold.Snapshot | pinfold.RemoteSnapshot | str) -> None:
        """End every process and put the files back, those of a host workspace included.

        Args:
            snapshot: A snapshot, or its id or name. A live one's processes go on.

        Raises:
            ImageError: There is no such snapshot.
            InvalidError: The snapshot has another image or workspace.
            FileError: The workspace cannot be written. Calling again finishes the work.
        """
        await self._complete(partial(self._handle.rollback, snapshot))


def _close_all(handles: Sequence[Handle]) -> None:
    for handle in handles:
        handle.close()


def _reusable(given: dict[str, Any]) -> dict[str, Any]:
    return {k: list(v) if isinstance(v, Iterator) else v for k, v in given.items()}


# For the command line, the server and the other edges, which need more than is public.


def sandbox_over(handle: Handle) -> AsyncSandbox:
    return object.__new__(AsyncSandbox)._bind(handle)


def handle_of(box: AsyncSandbox) -> Handle:
    return box._handle


def interpreter_of(box: AsyncSandbox) -> Interpreter:
    if not box._interpreters:
        with ExplainingExhaustion():
            from pinfold.client.notebook.interpreter import Interpreter
            from pinfold.client.notebook.kernel import Pythons

        about = box._handle.about
        made = Interpreter(box._handle.channel, Pythons(about.host_root, about.tools))
        box._interpreters.append(made)  # If two threads race, both go on with the first.
    return box._interpreters[0]
