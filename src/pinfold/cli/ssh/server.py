"""The SSH side: sessions are the sandbox's commands, and forwarded ports its loopback's."""

from __future__ import annotations

import asyncio
import fcntl
import getpass
import os
import signal
import socket
import threading
from contextlib import ExitStack, suppress
from typing import Any

import asyncssh

from pinfold.backends.named.handle import NamedHandle
from pinfold.cli.messages import write_all
from pinfold.cli.ssh.sftp import Sftp
from pinfold.cli.ssh_agent import forwarding
from pinfold.client.processes import AsyncProcess
from pinfold.client.sandbox import AsyncSandbox, sandbox_over
from pinfold.host.state import write_whole
from pinfold.kernel.atfork import FileLock
from pinfold.spec.errors import PinfoldError

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# Not a login shell, whose /etc/profile would replace the sandbox's PATH.
_SHELL = 'SHELL=$(command -v bash || command -v sh); export SHELL; exec "$SHELL" "$@"'
_CANNOT_RUN = 126


def serve(handle: NamedHandle, agent: str | None) -> None:
    """Until the client has gone. It is the caller's own process, so it needs no login."""
    ours, theirs = socket.socketpair()

    def inward() -> None:
        with suppress(OSError):
            while data := os.read(0, 65536):
                theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)

    def outward() -> None:
        with suppress(OSError):
            while data := theirs.recv(65536):
                write_all(1, data)

    for pump in (inward, outward):
        threading.Thread(target=pump, daemon=True).start()
    with ExitStack() as stack:
        asyncio.run(_Server(handle, agent, stack).run(ours))


def _host_key(state: str) -> asyncssh.SSHKey:
    """It proves nothing here. It is kept only so that ssh does not see it change."""
    with FileLock(state, fcntl.LOCK_EX):
        if not os.path.exists(path := f"{state}/ssh-host-key"):
            key = asyncssh.generate_private_key("ssh-ed25519")
            write_whole(path, key.export_private_key(), 0o600)
    return asyncssh.read_private_key(path)


class _Server(asyncssh.SSHServer):
    def __init__(self, handle: NamedHandle, agent: str | None, stack: ExitStack) -> None:
        self._handle, self._agent, self._stack = handle, agent, stack
        self._box: AsyncSandbox = sandbox_over(handle)
        self._user: str | None = None
        self._forwarded: dict[str, dict[str, str]] = {}

    async def run(self, sock: socket.socket) -> None:
        def sftp(channel: Any) -> Sftp:
            return Sftp(channel, self._box, self._user, self._handle.about.cwd)

        with suppress(asyncssh.Error, ConnectionError):
            connection = await asyncssh.run_server(
                sock,
                server_factory=lambda: self,
                server_host_keys=[_host_key(self._handle.state)],
                process_factory=self._session,
                sftp_factory=sftp,
                encoding=None,
                line_editor=False,
                config=None,
                gss_host=None,
            )
            await connection.wait_closed()

    def begin_auth(self, username: str) -> bool:
        """ssh sends the caller's own name unless it is told another."""
        with suppress(KeyError, OSError):
            self._user = None if username == getpass.getuser() else username
        return False

    def connection_requested(self, dest_host: str, dest_port: int, *_: object) -> Any:
        async def relay(reader: Any, writer: Any, sock: socket.socket) -> None:
            inner_reader, inner_writer = await asyncio.open_connection(sock=sock)
            await asyncio.gather(_copy(reader, inner_writer), _copy(inner_reader, writer))
            inner_writer.close()
            writer.close()

        if dest_host not in _LOOPBACK:
            return False
        try:
            sock = self._handle.connect(dest_port)
        except PinfoldError as error:
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, str(error)) from None
        return lambda reader, writer: relay(reader, writer, sock)

    def _agent_variables(self, session: asyncssh.SSHServerProcess[bytes]) -> dict[str, str]:
        if not (agent := self._agent or session.channel.get_agent_path()):
            return {}
        if agent not in self._forwarded:
            runtime = self._handle.settings["runtime"]
            inside = forwarding(self._handle.channel(), runtime, agent)
            self._forwarded[agent] = self._stack.enter_context(inside)
        return self._forwarded[agent]

    async def _start(self, session: asyncssh.SSHServerProcess[bytes]) -> AsyncProcess:
        words = ["/bin/sh", "-c", _SHELL, "sh"]
        words += [] if session.command is None else ["-c", session.command]
        env = {**session.env, **await asyncio.to_thread(self._agent_variables, session)}
        if session.term_type is None:
            return await self._box.start(words, env=env, user=self._user, stdin=True)
        cols, rows, *_ = session.term_size
        env["TERM"] = session.term_type
        size: Any = {"cols": cols or 80, "rows": rows or 24}
        return await self._box.terminal(words, env=env, user=self._user, **size)

    async def _session(self, session: asyncssh.SSHServerProcess[bytes]) -> None:
        if session.subsystem:
            return session.exit(_CANNOT_RUN)
        try:
            process = await self._start(session)
            feeder = asyncio.create_task(_feed(session, process))
            try:
                async for stream, data in process:
                    (out := getattr(session, stream)).write(data)
                    await out.drain()
                session.exit((await process.wait()).exit_code)
            except (OSError, asyncssh.Error):  # The client has closed the session.
                await process.signal(signal.SIGHUP)
            finally:
                feeder.cancel()
        except PinfoldError as error:
            with suppress(OSError):
                session.stderr.write(f"pinfold: {error}\n".encode())
            session.exit(_CANNOT_RUN)
        return None


async def _feed(session: asyncssh.SSHServerProcess[bytes], process: AsyncProcess) -> None:
    with suppress(PinfoldError, OSError, asyncssh.Error):
        while True:
            try:
                if not (data := await session.stdin.read(65536)):
                    break
                await process.write(data)
            except asyncssh.TerminalSizeChanged as size:
                await process.resize(size.width or 80, size.height or 24)
            except asyncssh.SignalReceived as got:
                await process.signal(getattr(signal, f"SIG{got.signal}", signal.SIGTERM))
            except asyncssh.BreakReceived:
                pass  # It is for serial lines.
        if session.term_type is None:
            await process.close_stdin()
        else:
            await session.wait_closed()
            await process.signal(signal.SIGHUP)


async def _copy(reader: Any, writer: Any) -> None:
    with suppress(OSError, asyncssh.Error):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    with suppress(OSError):
        writer.write_eof()
