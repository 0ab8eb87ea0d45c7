"""Harbor's environment: `harbor run -e pinfold.harbor:Environment`."""

from __future__ import annotations

import asyncio
import codecs
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from harbor.environments import capabilities, definition
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.docker import compose_env
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode

from pinfold import AsyncSandbox, InvalidError, PinfoldError, Policy, Rule
from pinfold.plugins import transfer
from pinfold.plugins.compose import Project
from pinfold.plugins.place import Image, Place

__all__ = ["Environment"]

_MAIN, _IDLE = "main", ["sh", "-c", "sleep infinity"]
_LOGS = ["/logs/agent", "/logs/verifier", "/logs/artifacts"]


def _policy(wanted: NetworkPolicy) -> Policy:
    if wanted.network_mode == NetworkMode.PUBLIC:
        return Policy(default="allow")
    return Policy(tuple(Rule("allow", host) for host in wanted.allowed_hosts))


class Environment(BaseEnvironment):
    """A trial's sandbox, or its Compose project. `--ek url=URL` chooses a server."""

    def __init__(self, *arguments: Any, url: str | None = None, **options: Any) -> None:
        self._place = Place(url)
        self._boxes: dict[str, AsyncSandbox] = {}
        self._project: Project | None = None
        self._workdir: str | None = None
        super().__init__(*arguments, **options)

    @staticmethod
    def type() -> str:
        return "pinfold"

    @property
    def capabilities(self) -> Any:
        fields = capabilities.EnvironmentCapabilities.model_fields
        return capabilities.EnvironmentCapabilities(
            **{name: True for name in fields if name.startswith("network_allowlist")},
            disable_internet=True,
            dynamic_network_policy=True,
            docker_compose=not self._place.server,
            gpus=not self._uses_compose,
        )

    @classmethod
    def resource_capabilities(cls) -> Any:
        limits = dict.fromkeys(("cpu_limit", "memory_limit", "fractional_cpus"), True)
        return capabilities.EnvironmentResourceCapabilities(**limits)

    def _compose_files(self) -> list[Path]:
        own = self.environment_dir / "docker-compose.yaml"
        return [*[own] * own.exists(), *self.extra_docker_compose_paths]

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files())

    def _validate_definition(self) -> None:
        definition.require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    def _limits(self) -> dict[str, Any]:
        cpus, memory = (
            self._resource_limit_value(name, auto_mode=ResourceMode.LIMIT)
            for name in ("cpu", "memory")
        )
        return {"cpus": cpus, "memory": memory and memory << 20}

    async def start(self, force_build: bool) -> None:
        prebuilt, dockerfile = (
            self.task_env_config.docker_image,
            self.environment_dir / "Dockerfile",
        )
        if not definition.should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=prebuilt, force_build=force_build
        ):
            prebuilt = None
        if self._uses_compose:
            await self._start_project(prebuilt)
        else:
            await self._start_one(
                await (self._place.image(prebuilt) if prebuilt else self._place.build(dockerfile))
            )
        files = self._boxes[_MAIN].rootfs.as_user(0)
        for folder in {*_LOGS, *self._mount_targets(writable_only=True)}:
            await files.mkdir(folder)
            await files.chmod(folder, 0o777)
        await self._upload_environment_dir_after_start()

    async def _start_one(self, image: Image) -> None:
        self._workdir = image.workdir
        self._boxes[_MAIN] = box = await self._place.start(
            image=image.ref,
            env=self._startup_env(),
            network=_policy(self._network_policy),
            gpus=self._effective_gpus or None,
            **self._limits(),
        )
        if image.entrypoint:  # It may start the task's services. Nobody reads its output.
            quiet = ["sh", "-c", 'exec "$@" >/dev/null 2>&1', "sh", *image.entrypoint, *_IDLE]
            (await box.start(quiet, cwd=image.workdir)).detach()

    async def _start_project(self, prebuilt: str | None) -> None:
        self._place.require_local("Compose")
        self._project = project = Project(f"harbor-{os.urandom(6).hex()}")
        folder, limits = self.environment_dir.resolve(), self._limits()
        main: dict[str, Any] = (
            {"image": prebuilt} if prebuilt else {"build": {"context": str(folder)}}
        )
        env = compose_env.ComposeInfraEnvVars(
            main_image_name=f"hb__{definition.environment_content_hash(folder)}",
            context_dir=str(folder),
            prebuilt_image_name=prebuilt,
            cpus=limits["cpus"],
            memory=limits["memory"] and f"{limits['memory'] >> 20}M",
        ).to_env_dict()
        env |= compose_env.legacy_log_mount_env_vars(self._mounts, host_value="source")
        with tempfile.NamedTemporaryFile("w", suffix=".json") as base:
            json.dump({"services": {_MAIN: main | {"command": _IDLE}}}, base)
            base.flush()
            await project.read(
                [Path(base.name), *self._compose_files()], folder, self._startup_env() | env
            )
        main = project.config["services"][_MAIN]
        own = {name: value.replace("$", "$$") for name, value in self._startup_env().items()}
        main["environment"] = (main.get("environment") or {}) | own
        if not main.get("deploy", {}).get("resources", {}).get("limits"):
            asked = {"cpus": limits["cpus"], "mem_limit": limits["memory"]}
            main |= {key: main.get(key) or value for key, value in asked.items() if value}
        policy = _policy(self._network_policy)
        await project.up(None if policy.default == "allow" else policy)
        self._boxes = project.boxes

    async def stop(self, delete: bool) -> None:
        boxes, self._boxes = self._boxes, {}
        if project := self._project:
            self._project = None
            await project.down()
        elif boxes:
            await boxes[_MAIN].close()

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        if self._project:
            await self._project.set_policy(_policy(network_policy))
        else:
            await self._box().replace_network_policy(_policy(network_policy))

    def _box(self, service: str | None = None) -> AsyncSandbox:
        if not (box := self._boxes.get(service or _MAIN)):
            raise InvalidError(f"the service {service or _MAIN} is not running")
        return box

    async def _run(
        self, box: AsyncSandbox, command: list[str], timeout: int | None, **how: Any
    ) -> ExecResult:
        process = await box.start(command, timeout=timeout or None, **how)
        texts: dict[str, list[str]] = {"stdout": [], "stderr": []}
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in texts}
        listener = self._output_callback()
        try:
            async for stream, data in process:
                texts[stream].append(text := decoders[stream].decode(data))
                if listener and text:
                    await listener(text, stream)
            result = await process.wait()
        except (
            asyncio.CancelledError
        ):  # The agent's time is up, and must not go on beside the tests.
            with suppress(PinfoldError):
                await process.kill()
            raise
        if result.cause == "timeout":
            raise RuntimeError(f"Command timed out after {timeout} seconds")
        whole = {name: "".join(texts[name]) + decoders[name].decode(b"", True) for name in texts}
        return ExecResult(**whole, return_code=result.exit_code)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd = cwd or self.task_env_config.workdir or self._workdir
        how = {"cwd": cwd, "env": self._merge_env(env), "user": self._resolve_user(user)}
        return await self._run(self._box(), ["bash", "-c", command], timeout_sec, **how)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        timeout_sec: int | None = None,
        **how: Any,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, timeout_sec=timeout_sec, **how)
        return await self._run(self._box(service), ["sh", "-c", command], timeout_sec, **how)

    async def stop_service(self, service: str) -> None:
        if not self._project:
            raise InvalidError("this task has no services")
        await self._project.stop(service)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await transfer.upload(self._box(), Path(source_path), target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_file(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await transfer.download(self._box(service), source_path, Path(target_path))

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self.service_download_file(source_dir, target_dir, service=service)
