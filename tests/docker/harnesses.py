"""The devcontainer CLI, mini-swe-agent and SWE-bench's harness, unmodified."""

import json
import os

import pytest

from tests.cli.rig import write
from tests.docker.projects import services, with_clients  # noqa: F401
from tests.rigs import docker_clients as clients

pytestmark = pytest.mark.usefixtures("services")

AGENT = """
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.docker import DockerEnvironment
from minisweagent.models.test_models import DeterministicModel, make_output

steps = ["echo $GREETING >note; pwd", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; cat /work/note"]
model = DeterministicModel(outputs=[make_output("", [{"command": step}]) for step in steps])
box = DockerEnvironment(image="services", cwd="/work", env={"GREETING": "hello"})
agent = DefaultAgent(model, box, system_template="", instance_template="{{task}}")
print("result:", agent.run("leave a note")["submission"].strip())
print("timed out:", box.execute({"command": "sleep 99"}, timeout=1)["returncode"])
box.cleanup()
"""
INSTANCE = """
FROM services
WORKDIR /testbed
RUN echo 'def add(a, b): return a - b' >calc.py && git init -q && git add . \\
 && git -c user.name=Tester -c user.email=tester@example.com commit -qm start
"""
EVALUATION = """#!/bin/bash
set -uxo pipefail
cd /testbed
: '>>>>> Start Test Output'
unshare -Ur python3 -c 'import calc; print("PASSED" if calc.add(2, 3) == 5 else "FAILED", "t::add")'
: '>>>>> End Test Output'
"""
PATCH = "--- a/calc.py\n+++ b/calc.py\n@@ -1 +1 @@\n-def add(a, b): return a - b\n+{}\n"


@pytest.fixture
def user(user):
    return with_clients(user)


def test_a_dev_container_is_built_and_entered(user):
    settings = {"build": {"dockerfile": "Dockerfile"}, "remoteUser": "dev"}
    settings |= {"containerEnv": {"A": "1"}, "postCreateCommand": "echo made >made"}
    write(user.project / ".devcontainer/devcontainer.json", json.dumps(settings))
    write(user.project / ".devcontainer/Dockerfile", "FROM services\nRUN useradd -m dev\n")
    cli = ["docker", "--", clients.devcontainer_cli()]
    said = user.pinfold(*cli, "up", "--workspace-folder", ".").stdout
    assert json.loads(said.splitlines()[-1])["outcome"] == "success"
    script = "whoami; pwd; echo $A; cat made"
    said = user.pinfold(*cli, "exec", "--workspace-folder", ".", "sh", "-c", script).stdout
    assert said == "dev\n/workspaces/project\n1\nmade\n"
    assert (user.project / "made").stat().st_uid == os.geteuid()


def test_mini_swe_agent_works_in_its_docker_environment(user):
    python = clients.python_with("mini-swe-agent")
    said = user.pinfold("docker", "--", python, "-c", AGENT).stdout
    assert said.endswith("result: hello\ntimed out: -1\n")


def test_swebench_grades_a_right_a_wrong_and_an_endless_patch(user):
    write(user.project / "image/Dockerfile", INSTANCE)
    user.pinfold("docker", "--", "docker", "build", "-t", "sweb.eval.calc", "image")
    fixes = {"right": "def add(a, b): return a + b", "wrong": "add = max"}
    fixes["endless"] = "import time; time.sleep(999)"
    instance = {"image": "sweb.eval.calc", "repo": "calc", "version": "1", "PASS_TO_PASS": []}
    instance |= {"FAIL_TO_PASS": ["t::add"], "eval_script": EVALUATION}
    instance |= {"log_parser": "parse_log_pytest", "eval_type": "pass_and_fail"}
    write(user.project / "data.json", json.dumps([instance | {"instance_id": id} for id in fixes]))
    predictions = [
        {"instance_id": id, "model_name_or_path": "model", "model_patch": PATCH.format(line)}
        for id, line in fixes.items()
    ]
    write(user.project / "predictions.json", json.dumps(predictions))
    harness = [clients.python_with("swebench"), "-m", "swebench.harness.run_evaluation"]
    flags = "--dataset_name data.json --predictions_path predictions.json --run_id one --timeout 5"
    user.pinfold("docker", "--", *harness, *flags.split())
    report = json.loads(next(user.project.rglob("model.one.json")).read_text())
    graded = [report[f"{kind}_ids"] for kind in ("resolved", "unresolved", "error")]
    assert graded == [["right"], ["wrong"], ["endless"]]
    assert user.pinfold("docker", "--", "docker", "ps", "-aq").stdout == ""
