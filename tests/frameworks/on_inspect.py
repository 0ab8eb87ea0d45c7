"""Inspect's own checks of a sandbox, and evals through its command line."""

import json
import sys
from pathlib import Path

import pytest
import pytest_asyncio
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from pinfold.host.keeper_client import ids
from pinfold.inspect_ai import Environment
from tests.cli.rig import write
from tests.rigs.named import remove_all

DOCKERFILE = "FROM base\nRUN useradd -m agent\nUSER agent\nWORKDIR /home/agent\n"
COMPOSE = """
services:
  agent: {build: ., x-default: true, command: sleep infinity, depends_on: [victim]}
  victim:
    image: base
    command: sh -c 'echo $$FLAG >flag; exec python3 -m http.server 80'
    working_dir: /srv
    environment: {FLAG: "${SAMPLE_METADATA_FLAG-none}"}
    healthcheck: {test: curl -sf localhost/flag, interval: 100ms, retries: 300}
networks: {default: {internal: true}}
"""
TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox

@solver
def fetch(command):
    async def solve(state, generate):
        said = await bash(timeout=60)(command)
        shell = (await sandbox().connection()).command
        state.output = ModelOutput.from_content("mockllm", f"{said} {shell}")
        return state
    return solve

@task
def ctf(command="curl -s victim/flag; cat note; whoami"):
    samples = [
        Sample("go", target=f"{flag}\\nhello agent", metadata={"flag": flag},
               files={"note": "hello "})
        for flag in ("one", "two")
    ]
    return Task(dataset=samples, solver=fetch(command), scorer=includes())
"""


@pytest_asyncio.fixture
async def sandbox_env(tmp_path, request):
    if ids().count == 1 and request.node.name.endswith("_file_as_user"):
        request.applymarker(pytest.mark.xfail(strict=True, reason="one id keeps no users apart"))
    config = str(write(tmp_path / "Dockerfile", DOCKERFILE))
    found = await Environment.sample_init("check", config, {})
    yield found["default"]
    await Environment.sample_cleanup("check", config, found, False)


def test_an_eval_with_two_services_runs_and_is_cleaned_up(user):
    for name, text in {"Dockerfile": DOCKERFILE, "compose.yaml": COMPOSE, "task.py": TASK}.items():
        write(user.project / name, text)
    inspect = Path(sys.executable).with_name("inspect")
    command = [inspect, "eval", "task.py", "--sandbox", "pinfold", "--model", "mockllm/model"]
    user.call(*command, "--log-format", "json", "--display", "none")
    (log,) = (json.loads(path.read_text()) for path in user.project.glob("logs/*.json"))
    assert log["status"] == "success", log.get("error")
    assert log["results"]["scores"][0]["metrics"]["accuracy"]["value"] == 1
    assert "pinfold shell inspect-" in log["samples"][0]["output"]["completion"]
    assert user.pinfold("ps", "--all", "--json").stdout.strip() == "[]"
    user.call(*command, "--no-sandbox-cleanup", "--limit", "1")
    assert len(json.loads(user.pinfold("ps", "--json").stdout)) == 2
    user.call(inspect, "sandbox", "cleanup", "pinfold")
    assert user.pinfold("ps", "--all", "--json").stdout.strip() == "[]"
    remove_all()
