"""Harbor's own command, with `-e pinfold.harbor:Environment`."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.api.e2b.rig import variables
from tests.frameworks.tasks import TASKS, rewards, write_task
from tests.rigs.named import remove_all
from tests.rigs.server import serving
from tests.rigs.services import services_rootfs

HARBOR = [Path(sys.executable).with_name("harbor"), "run"]


def trial(user, task, *flags, on="pinfold.harbor:Environment", **env):
    folder = write_task(user.project / "task", task)
    env |= {name: os.environ[name] for name in ("SSL_CERT_FILE",) if name in os.environ}
    user.call(
        *HARBOR,
        "-e",
        on,
        "-p",
        folder,
        "-o",
        "jobs",
        *flags,
        env=env | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"},
    )
    assert user.pinfold("ps", "--all", "--json").stdout.strip() == "[]"
    remove_all()
    return rewards(user.project / "jobs")


@pytest.mark.parametrize("name", TASKS)
def test_the_oracle_passes(user, name):
    assert trial(user, TASKS[name], "-a", "oracle") == [1]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    images = {"only-there": services_rootfs()}
    with serving(tmp_path_factory.mktemp("server"), images=images) as running:
        yield running


def there(name):
    return {key: text.replace("base", "only-there") for key, text in TASKS[name].items()}


@pytest.mark.parametrize("name", ["dockerfile", "allowlist"])
def test_the_oracle_passes_on_a_server(user, server, name):
    env = {"PINFOLD_URL": server.url, "PINFOLD_API_KEY": server.key}
    assert trial(user, there(name), "-a", "oracle", **env) == [1]


@pytest.mark.parametrize("name", ["dockerfile", "allowlist", "sudo"])
def test_the_oracle_passes_through_harbors_own_e2b_environment(user, server, name):
    assert trial(user, there(name), "-a", "oracle", on="e2b", **variables(server)) == [1]


def test_output_keeps_its_lines_through_harbors_own_opensandbox_environment(user, server):
    task = {"toml": 'docker_image = "only-there"\n', "solve": "true", "check": "true"}
    env = {"OPENSANDBOX_DOMAIN": server.domain, "OPENSANDBOX_API_KEY": server.key}
    made = "/v1/sandboxes?metadata=session_id="
    flags = ["-a", "oracle", "--ek", "protocol=http", "--no-delete"]
    assert trial(user, task, *flags, on="opensandbox", **env) == [1]
    (name,) = (each.parent.name for each in user.project.glob("jobs/*/*/result.json"))
    (found,) = server.http.get(f"{made}{name}__env").json()["items"]
    assert server.run(found["id"], "echo 1") == "1\n"


def test_an_agent_that_does_nothing_fails(user):
    assert trial(user, TASKS["dockerfile"], "-a", "nop") == [0]


class Model(BaseHTTPRequestHandler):
    """It does the task once it has seen, line by line, what its first command wrote."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        seen = "\n1\n2\n3\n" in str(asked["messages"][-1]["content"])
        done = any("cat built" in str(each["content"]) for each in asked["messages"][1:])
        keys = TASKS["dockerfile"]["solve"] if seen and not done else "seq 0 3"
        commands = [] if done else [{"keystrokes": keys + "\n", "duration": 1}]
        reply = {"analysis": "a", "plan": "p", "commands": commands, "task_complete": done}
        message = {"role": "assistant", "content": json.dumps(reply)}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        choice = {"index": 0, "finish_reason": "stop", "message": message}
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"id": "1", "choices": [choice], "usage": usage}).encode())


def test_terminus_completes_a_task_against_a_scripted_model(user):
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        flags = [
            "-a",
            "terminus-2",
            "-m",
            "openai/scripted",
            "--ak",
            "record_terminal_session=false",
        ]
        flags += [
            "--ak",
            "max_turns=20",
            "--ak",
            f"api_base=http://127.0.0.1:{server.server_port}/v1",
        ]
        assert trial(user, TASKS["dockerfile"], *flags, OPENAI_API_KEY="fake") == [1]
        server.shutdown()
