"""The programs in examples/. Others are run by slower.py, and beside the parts that they show."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.docs.pages import blocks
from tests.docs.script import runs
from tests.examples.rig import EXAMPLES, run
from tests.rigs.network import Rig, inside

KEY = "model-key-7c1e40b9d2a6"


def test_every_example_is_in_the_table_and_in_a_test():
    """small_agent.py is run by confine_agent.sh."""
    table = (EXAMPLES / "README.md").read_text()
    tests = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("*.py"))
    tests += "".join(block.text for block in blocks("sh") if runs(block))
    for name in {path.name for path in EXAMPLES.iterdir()} - {"README.md", "__pycache__"}:
        assert re.search(rf"]\({name}[)/]", table)
        assert name == "small_agent.py" or re.search(rf'(examples/|EXAMPLES / "){name}', tests)


class Model(BaseHTTPRequestHandler):
    """Gives the server's `steps` in turn, to whoever has the key, and keeps what each led to."""

    def do_POST(self):
        if self.headers["Authorization"] != f"Bearer {KEY}":
            self.send_error(401)
            return
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        self.server.outcomes = [message["content"] for message in messages[3::2]]
        step = [*self.server.steps, "DONE"][len(self.server.outcomes)]
        self.send_response(200)
        self.end_headers()
        reply = {"choices": [{"message": {"role": "assistant", "content": step}}]}
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig")) as made:
        yield made


@inside
def test_a_confined_agent_commits_and_has_neither_the_key_nor_other_hosts(rig, tmp_path):
    (checkout := tmp_path / "checkout/src").mkdir(parents=True)
    (checkout / "total.py").write_text("print(sum(range(10)))\n")
    (tmp_path / "canary").write_text("private")
    (tmp_path / ".gitconfig").write_text("[user]\nname = Tester\nemail = tester@rig.test\n")
    env = {"HOME": str(tmp_path), "PINFOLD_HOME": str(tmp_path / "state")}
    run("sh", "-c", "git init -q .. && git add . && git commit -qm First", cwd=checkout, env=env)

    with HTTPServer(("127.0.0.1", 0), Model) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        model.steps = [
            "sed -i s/10/11/ total.py && python3 total.py && git commit -qam 'Count ten too'",
            "printenv MODEL_API_KEY",
            f"cat {tmp_path}/canary",
            "git ls-remote http://other.test/public.git",
        ]
        env |= {"MODEL_URL": f"http://127.0.0.1:{model.server_port}", "MODEL": "scripted"}
        env |= {"MODEL_API_KEY": KEY}
        done = run(EXAMPLES / "confine_agent.sh", "Sum 1 to 10", cwd=checkout, env=env)

    fixed, key, canary, other_host = model.outcomes
    assert fixed == "exit status 0\n55"
    assert run("git", "log", "-1", "--format=%an: %s", cwd=checkout).stdout == (
        "Tester: Count ten too\n"
    )
    assert key.startswith("exit status 0\npinfold-secret-")
    assert "No such file" in canary
    assert "403" in other_host and "--allow other.test" in done.stderr
    assert rig.seen("http") == rig.seen("dns") == []
