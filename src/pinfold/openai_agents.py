"""A sandbox client for OpenAI's Agents SDK: `SandboxRunConfig(client=Client())`."""

from __future__ import annotations

import io
import uuid
from pathlib import Path
from typing import Any, Literal

from agents.sandbox import errors
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import BaseSandboxSession, SandboxSession, SandboxSessionState
from agents.sandbox.session.sandbox_client import BaseSandboxClient, BaseSandboxClientOptions
from agents.sandbox.session.tar_workspace import shell_tar_exclude_args
from agents.sandbox.snapshot import resolve_snapshot
from agents.sandbox.types import ExecResult, ExposedPortEndpoint
from agents.sandbox.util.tar_utils import UnsafeTarMemberError, validate_tar_bytes

from pinfold import AsyncFiles, AsyncSandbox, FileError, InvalidError, PinfoldError, StateError
from pinfold.plugins.place import Place

__all__ = ["Client", "Options"]


class Options(BaseSandboxClientOptions):
    """As `pinfold.Sandbox` takes them. Without an image, a local one has the host's programs."""

    type: Literal["pinfold"] = "pinfold"
    image: str | None = None
    network: Literal["deny", "allowlist", "open"] | None = None
    allow: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    memory: int | str | None = None
    cpus: float | None = None
    exposed_ports: tuple[int, ...] = ()


class _State(SandboxSessionState):
    type: Literal["pinfold"] = "pinfold"
    settings: dict[str, Any]


class _Session(BaseSandboxSession):
    def __init__(self, state: _State, place: Place) -> None:
        self.state, self._place = state, place
        self._started: AsyncSandbox | None = None
        self._ports: dict[int, int] = {}

    @property
    def _box(self) -> AsyncSandbox:
        if not self._started:
            raise StateError("the session has not been started")
        return self._started

    def _files(self, user: Any) -> AsyncFiles:
        return self._box.rootfs.as_user(getattr(user, "name", user)) if user else self._box.rootfs

    async def _ensure_backend_started(self) -> None:
        if not self._started:
            env = await self.state.manifest.environment.resolve()
            self._started = await self._place.start(env=env, **self.state.settings)

    async def _prepare_backend_workspace(self) -> None:
        await self._box.rootfs.mkdir(self.state.manifest.root)

    async def _after_start_failed(self) -> None:
        await self._shutdown_backend()

    async def _shutdown_backend(self) -> None:
        box, self._started, self._ports = self._started, None, {}
        if box:
            await box.close()

    async def running(self) -> bool:
        try:
            return await self._box.rootfs.exists("/")
        except PinfoldError:
            return False

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Any:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        words, user = [*map(str, command)], None
        if words[:2] == ["sudo", "-u"] and words[3:4] == ["--"]:  # How the SDK asks for a user.
            words, user = words[4:], words[2]
        done = await self._box.run(words, cwd=self.state.manifest.root, user=user, timeout=timeout)
        if done.cause == "timeout":
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        return ExecResult(
            stdout=done.stdout_bytes, stderr=done.stderr_bytes, exit_code=done.exit_code
        )

    async def read(self, path: Path, *, user: Any = None) -> io.IOBase:
        place = await self._validate_path_access(path)
        try:
            return io.BytesIO(b"".join([piece async for piece in self._files(user).stream(place)]))
        except FileError as error:
            missing = error.code == "not_found"
            kind = (
                errors.WorkspaceReadNotFoundError if missing else errors.WorkspaceArchiveReadError
            )
            raise kind(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: Any = None) -> None:
        place = await self._validate_path_access(path, for_write=True)
        try:
            await self._files(user).write(place, data.read())
        except FileError as error:
            raise errors.WorkspaceArchiveWriteError(path=path, cause=error) from error

    async def persist_workspace(self) -> io.IOBase:
        root, skipped = self.state.manifest.root, self._persist_workspace_skip_relpaths()
        script = " ".join(["tar", *shell_tar_exclude_args(skipped), "-cf - ."])
        process = await self._box.start(script, cwd=root)
        pieces = [data async for stream, data in process if stream == "stdout"]
        if not (await process.wait()).ok:
            raise errors.WorkspaceArchiveReadError(path=Path(root))
        return io.BytesIO(b"".join(pieces))

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root, archive = self.state.manifest.root, data.read()
        try:
            validate_tar_bytes(archive)
        except UnsafeTarMemberError as error:
            raise errors.WorkspaceArchiveWriteError(path=Path(root), cause=error) from error
        await self._prepare_backend_workspace()
        if not (done := await self._box.run(["tar", "-xof", "-"], cwd=root, stdin=archive)).ok:
            raise errors.WorkspaceArchiveWriteError(
                path=Path(root), context={"stderr": done.stderr}
            )

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        if port not in self._ports:
            self._ports[port] = await self._box.publish(port, 0)
        return ExposedPortEndpoint(host="127.0.0.1", port=self._ports[port])


class Client(BaseSandboxClient[Options | None]):
    """Each session is a new sandbox. One that is resumed gets its workspace from its snapshot.

    Args:
        url: A server's. The default is $PINFOLD_URL, or else this machine.
    """

    backend_id = "pinfold"
    supports_default_options = True

    def __init__(self, url: str | None = None) -> None:
        self._place = Place(url)

    async def create(
        self,
        *,
        snapshot: Any = None,
        manifest: Manifest | None = None,
        options: Options | None = None,
    ) -> SandboxSession:
        options, id = options or Options(), uuid.uuid4()
        state = _State(
            session_id=id,
            manifest=self._validate_manifest_for_create(manifest or Manifest()),
            snapshot=resolve_snapshot(snapshot, str(id)),
            exposed_ports=options.exposed_ports,
            settings=options.model_dump(mode="json", exclude_defaults=True),
        )
        for key in ("type", "exposed_ports"):
            state.settings.pop(key, None)
        return self._wrap_session(_Session(state, self._place))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await session.shutdown()
        return session

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if unknown := state.settings.keys() - Options.model_fields.keys():
            raise InvalidError(f"a stored session cannot ask for {min(unknown)}")
        state.workspace_root_ready = False
        return self._wrap_session(_Session(state, self._place))

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, _State)
