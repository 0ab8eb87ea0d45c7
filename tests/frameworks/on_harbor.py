"""Harbor's own command, with `-e pinfold.harbor:Environment`."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.frameworks.tasks import TASKS, rewards, write_task
from tests.rigs.named import remove_all
from tests.rigs.server import serving
from tests.rigs.services import services_rootfs

HARBOR = [Path(sys.executable).with_name("harbor"), "run", "-e", "pinfold.harbor:Environment"]


def trial(user, task, *flags, **env):
    folder = write_task(user.project / "task", task)
    env |= {name: os.environ[name] for name in ("SSL_CERT_FILE",) if name in os.environ}
    user.call(
        *HARBOR,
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


def test_a_prebuilt_task_passes_on_a_server(user, tmp_path):
    with serving(tmp_path) as server:
        server.command("image", "import", str(services_rootfs()), "only-there")
        task = TASKS["allowlist"] | {
            "toml": TASKS["allowlist"]["toml"].replace("base", "only-there")
        }
        assert trial(
            user, task, "-a", "oracle", PINFOLD_URL=server.url, PINFOLD_API_KEY=server.key
        ) == [1]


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
