"""Inspect AI's sandbox: `inspect eval TASK --sandbox pinfold`."""

from __future__ import annotations

import errno
import json
import os
import posixpath
import shlex
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import yaml
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    is_dockerfile,
    sandboxenv,
)

from pinfold import (
    AsyncFiles,
    AsyncRemoteSandbox,
    AsyncSandbox,
    FileError,
    InvalidError,
    StateError,
)
from pinfold.plugins.compose import Project, pinfold_command
from pinfold.plugins.place import Place

__all__ = ["Environment"]

_PREFIX = "inspect-"  # Of each sandbox's name, and each project's.
_DEFAULT_IMAGE = "python:3.12-bookworm"
_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]
_ERRORS = {
    "not_found": errno.ENOENT,
    "permission_denied": errno.EACCES,
    "read_only": errno.EACCES,
    "is_a_directory": errno.EISDIR,
    "not_a_directory": errno.ENOTDIR,
}
_NOT_EXECUTABLE = 126


@contextmanager
def _as_os_error(path: str) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        number = _ERRORS.get(error.code, errno.EIO)
        raise OSError(
            number, os.strerror(number) if error.code in _ERRORS else str(error), path
        ) from None


async def _discard(box: AsyncSandbox) -> None:
    if box.name:
        with suppress(StateError):  # It is gone already.
            await box.stop(0)
            await box.remove()
    await box.close()


@sandboxenv(name="pinfold")
class Environment(SandboxEnvironment):
    """A sample's sandbox, or one service of its Compose project. $PINFOLD_URL chooses a server."""

    # How to end each sample that has not been cleaned up, by its task and then by its name.
    _open: ClassVar[dict[str, dict[str, Callable[[], Awaitable[None]]]]] = {}

    def __init__(self, box: AsyncSandbox, sample: str, workdir: str | None = None) -> None:
        super().__init__()
        self.box, self._sample, self._workdir = box, sample, workdir or box.workspace

    @classmethod
    def config_files(cls) -> list[str]:
        return _FILES

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def default_concurrency(cls) -> int:
        return 8 * (os.cpu_count() or 1)

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> Any:
        return ComposeConfig.model_validate(config)

    @classmethod
    async def task_init(cls, task_name: str, config: Any) -> None:
        if isinstance(config, str) and is_dockerfile(config):
            await Place().build(Path(config).resolve())

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Any, metadata: dict[str, Any]
    ) -> dict[str, Environment]:
        config = config or next(filter(os.path.isfile, _FILES), None)
        name, place = _PREFIX + os.urandom(6).hex(), Place()
        ends = cls._open.setdefault(task_name, {})
        if config is None or (isinstance(config, str) and is_dockerfile(config)):
            image = await (
                place.build(Path(config).resolve()) if config else place.image(_DEFAULT_IMAGE)
            )
            box = await place.start(name, image=image.ref, network="deny")
            if box.name:
                await box.detach()  # For --no-sandbox-cleanup.
                box = await AsyncSandbox.open(name).__aenter__()
            ends[name] = partial(_discard, box)
            return {"default": cls(box, name, image.workdir)}
        place.require_local("Compose")
        ends[name] = (project := Project(name)).down
        try:
            services = yaml.safe_load(await _start(project, config, metadata)).get("services", {})
            marked = (name for name, service in services.items() if service.get("x-default"))
            if (first := next(marked, "default")) not in project.boxes:
                raise InvalidError("name one running service default, or give it x-default: true")
            order = sorted(project.boxes, key=lambda each: each != first)
            return {each: cls(project.boxes[each], name) for each in order}
        except BaseException:
            await ends.pop(name)()
            raise

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Any, environments: dict[str, Any], interrupted: bool
    ) -> None:
        if not interrupted:  # Then `task_cleanup` does it, where nothing is cancelled.
            sample = next(iter(environments.values())).as_type(cls)._sample
            await cls._open[task_name].pop(sample)()

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Any, cleanup: bool) -> None:
        # Inspect calls this once for all tasks, with a name of its own.
        for ends in [*cls._open.values()]:
            while cleanup and ends:
                await ends.popitem()[1]()
            for name in ends:
                print(f"Left {name}; `inspect sandbox cleanup pinfold {name}` removes it")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        listed = json.loads(await pinfold_command("ps", "--all", "--json"))
        names = [each["name"] for each in listed if (each["name"] or "").startswith(id or _PREFIX)]
        for sample in sorted({name[: len(_PREFIX) + 12] for name in names}):
            if sample in names:
                await pinfold_command("rm", "--force", sample)
            else:
                await Project(sample).down()

    def _path(self, path: str | None) -> str:
        return posixpath.join(self._workdir, path or "")

    def _files(self, user: str | None) -> AsyncFiles:
        return self.box.rootfs.as_user(user) if user else self.box.rootfs

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> Any:
        how: dict[str, Any] = {"cwd": self._path(cwd), "env": env, "user": user, "timeout": timeout}
        try:
            done = await self.box.run(
                cmd, stdin=input, max_output=SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE, **how
            )
        except (InvalidError, FileError) as error:  # There is no such user or directory.
            return ExecResult(False, _NOT_EXECUTABLE, "", str(error))
        if done.cause == "timeout":
            raise TimeoutError(f"the command timed out after {timeout} seconds")
        if done.exit_code == _NOT_EXECUTABLE and done.stderr.lower().startswith(
            ("pinfold:", f"{cmd[0].lower()}:")
        ):
            raise PermissionError(errno.EACCES, done.stderr.strip(), cmd[0])
        return ExecResult(done.ok, done.exit_code, done.stdout, done.stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        files, path = self._files(user), self._path(file)
        with _as_os_error(file):
            # `write` would replace one that is read-only, as the directory allows that.
            if await files.exists(path) and not (await files.stat(path)).is_dir:
                check = await self.box.run(["sh", "-c", 'test -w "$0"', path], user=user)
                if check.exit_code == 1:
                    raise FileError(file, "permission_denied")
            await files.write(path, contents)

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> Any:
        files, most = self._files(user), SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _as_os_error(file):
            data = b"".join(
                [piece async for piece in files.stream(self._path(file), length=most + 1)]
            )
        if len(data) > most:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        box = self.box
        target = ["--server", box.id] if isinstance(box, AsyncRemoteSandbox) else [str(box.name)]
        words = ["pinfold", "shell", *(["--user", user] if user else []), *target]
        return SandboxConnection(type="pinfold", command=shlex.join(words), container=target[-1])


async def _start(project: Project, config: Any, metadata: dict[str, Any]) -> str:
    """Gives the file's text, since Compose leaves its extensions out of `Project.config`."""
    env = {
        f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value)
        for key, value in metadata.items()
    }
    if isinstance(config, str):
        text = (path := Path(config).resolve()).read_text("utf-8-sig")
        await project.read([path], path.parent, _used(env, text))
    else:
        text = config.model_dump_json(by_alias=True, exclude_none=True)
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            file.write(text)
            file.flush()
            await project.read([Path(file.name)], Path.cwd(), _used(env, text))
    await project.up()
    return text


def _used(env: dict[str, str], text: str) -> dict[str, str]:
    """Other metadata may be too large for an environment."""
    return {name: value for name, value in env.items() if name in text}
