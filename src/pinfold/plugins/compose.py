"""A Compose project, which Docker's own Compose runs on `pinfold docker`."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from pinfold import AsyncSandbox, HostError, PinfoldError, Policy

_PLUGINS = ("/usr/local/lib", "/usr/local/libexec", "/usr/lib", "/usr/libexec")
_MISSING = (
    "a Compose file needs Docker's Compose, but no Docker engine. Without root, get it with "
    "`micromamba install -c conda-forge docker-compose`, or put its one file on your PATH as "
    "docker-compose"
)


def _program() -> str:
    own = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    folders = [f"{top}/cli-plugins" for top in (own, *(f"{each}/docker" for each in _PLUGINS))]
    search = os.pathsep.join([*folders, os.environ.get("PATH", "")])
    if not (found := shutil.which("docker-compose", path=search)):
        raise HostError(_MISSING, "missing_program")
    return found


async def pinfold_command(
    *arguments: str, env: Mapping[str, str] = {}, data: bytes = b"", what: str = "pinfold"
) -> str:
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-Pm",
        "pinfold",
        *arguments,
        env=os.environ | env,
        **pipes,  # type: ignore[arg-type]
    )
    try:
        out, said = await process.communicate(data)
    except asyncio.CancelledError:
        process.terminate()
        await asyncio.shield(process.wait())
        raise
    if process.returncode:
        raise PinfoldError(f"{what} failed:\n{(out + said)[-4000:].decode(errors='replace')}")
    return out.decode()


class Project:
    """`config` is the whole project, which the caller may change between `read` and `up`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.config: dict[str, Any] = {}
        self.boxes: dict[str, AsyncSandbox] = {}  # By service, for those that run.
        self._entered = AsyncExitStack()

    async def _compose(self, *words: str, flags: Sequence[str] = (), **how: Any) -> str:
        command = [_program(), "--ansi", "never", "-p", self.name, *words]
        return await pinfold_command("docker", *flags, "--", *command, what="Compose", **how)

    async def read(self, files: Iterable[Path], folder: Path, env: Mapping[str, str]) -> None:
        words = [word for file in files for word in ("-f", str(file))]
        words += ["--project-directory", str(folder), "config", "--format", "json"]
        self.config = json.loads(await self._compose(*words, env=env))
        for service in self.config["services"].values():
            if "build" in service:  # Or each project would leave a name of its own behind.
                digest = hashlib.sha256(json.dumps(service["build"], sort_keys=True).encode())
                service.setdefault("image", f"compose-built:{digest.hexdigest()[:32]}")

    def _is_online(self, name: str) -> bool:
        networks = self.config["services"][name].get("networks") or ()
        return any(not self.config["networks"][each].get("internal") for each in networks)

    async def up(self, policy: Policy | None = None) -> None:
        """Containers have `policy`, which only allows, or else the open network, as builds do."""
        how: dict[str, Any] = {"data": json.dumps(self.config).encode()}
        if any("build" in service for service in self.config["services"].values()):
            await self._compose("-f", "-", "build", **how)
        if policy:
            how["flags"] = [f"--allow={rule.target}" for rule in policy.rules] or ["--network=deny"]
        await self._compose("-f", "-", "up", "--no-build", "--wait", **how)
        listed = await self._compose("ps", "--format", "{{.Service}} {{.Name}}")
        for service, name in map(str.split, sorted(listed.splitlines())):
            if service not in self.boxes:
                self.boxes[service] = await self._entered.enter_async_context(
                    AsyncSandbox.open(name)
                )

    async def set_policy(self, policy: Policy) -> None:
        for service, box in self.boxes.items():
            if self._is_online(service):
                await box.replace_network_policy(policy)

    async def stop(self, service: str) -> None:
        await self._compose("stop", service)

    async def down(self) -> None:
        await self._entered.aclose()
        await self._compose("down", "--volumes", "--remove-orphans", "--timeout", "0")
