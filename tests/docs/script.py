"""What the docs' blocks need in order to run here, and which of their commands cannot.

Every `sh` and `python` block runs, and must succeed, unless this file says otherwise. A command
with the comment `# exits N` must exit with N. What is left out is still parsed, by test_pages.py.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.agents import programs as agents
from tests.docs.pages import commands
from tests.rigs import docker_clients, harnesses
from tests.rigs.kubernetes import programs as kubernetes
from tests.rigs.network import TOKEN

LEFT_OUT = {
    r"pinfold setup$": "it changes the machine; see `scripts/test vm`",
    r"harbor run .* -d ": "it needs the dataset and a model",
    r"(python3 -m venv .*)?pip install ": "the tests' environment has those extras",
    r"sudo ": "it changes the machine; see `scripts/test vm systemd`",
    r"scripts/": "it installs from the network; .ci/run runs it",
    r"(docker|helm -n|kubectl) |printf .*\|.*kubectl ": "it needs a cluster; see tests/cluster",
    r"claude mcp add ": "it needs another maker's program",
    r"pinfold docker (--socket|.* --build$)": "it runs until stopped; see `scripts/test docker`",
    r"pinfold agent (?!.*--version)": "it needs a model; see `scripts/test agents`",
    r"export PINFOLD_DATABASE=|pinfold serve$": "that database is elsewhere; tests/service has one",
    r"pinfold serve --role ": "each runs on a machine of its own; see `scripts/test slow replicas`",
    r"pinfold image build -t (code-|e2b-)": "see `scripts/test slow interpreter`",
    r"pinfold console$": "it serves until it is stopped; see tests/api/console",
    r"pinfold notebook lab ": "it needs that image, and serves until it is stopped",
}

# The mocks of tests/rigs/network.py, in place of hosts that a reader would have.
STAND_INS = {
    "https://sandboxes.example.com": "http://127.0.0.1:8080",
    "github.com/me/app": "allowed.test/public.git",
    "github.com/me/private": "allowed.test/repo.git",
    "github.com": "allowed.test",
    "example.com": "allowed.test",
    "GITHUB_TOKEN=...": f"GITHUB_TOKEN={TOKEN}",
}


class Scene(NamedTuple):
    """For the one block of `page` that has the text `marked`."""

    page: str
    marked: str
    before: str = ""  # In the block's language: what the prose around it takes for granted.
    after: str = ""
    shows: str = ""  # A pattern for its output.
    server: bool = False
    needs: str = ""  # A program.
    path: Callable[[], Path] | None = None  # Installs other makers' programs, and says where.


CURL = """
URL=http://127.0.0.1:8080 KEY=$OPEN_SANDBOX_API_KEY
ID=$(python -c 'import pinfold
box = pinfold.connect().sandbox()
box.files.write("Makefile", open("Makefile").read())
print(box.id)
box.detach()')
"""
INTERPRETER = """
from code_interpreter import CodeInterpreterSync
from opensandbox import SandboxSync
interpreter = CodeInterpreterSync.create(SandboxSync.create("host"))
interpreter.codes.run("import pandas; df = pandas.DataFrame({'n': [1, 2]})")
"""
DIFF = r"""
box.files.write("app.py", "import os\n" + "\n" * 28 + "def f():\n    return y\n")
diff = "--- a/app.py\n+++ b/app.py\n@@ -1 +1 @@\n-import os\n+import re\n"
diff += "@@ -30,2 +30,2 @@\n def f():\n-    return x\n+    return z\n"
"""
PNG = "print(Path('chart.png').read_bytes()[:4])"
WATCHED = """
box.files.mkdir("src")
box.start("while sleep 0.02; do touch src/app.py; done").detach()
"""


def docker():
    return docker_clients.docker_cli() / "bin"


def harness(name):
    return lambda: harnesses.python_with(name).parent


SCENES = [
    Scene("README.md", "base.fork_many", shows=r"0\s+1\s+4"),
    Scene("docs/guides/benchmarks.md", "-a oracle", path=harness("harbor")),
    Scene("docs/guides/benchmarks.md", "inspect eval", path=harness("others")),
    Scene("docs/guides/code-interpreter.md", "sales.csv", after=PNG, shows="PNG"),
    Scene("docs/guides/coding-agent.md", "--version", path=lambda: agents.prefix() / "bin"),
    Scene("docs/guides/docker.md", "docker run", path=docker),
    Scene("docs/guides/docker.md", "cli-plugins", path=docker),
    Scene("docs/guides/docker.md", "compose up", path=docker),
    Scene("docs/guides/docker.md", "pytest", shows="1 passed"),
    Scene("docs/guides/e2b-opensandbox.md", "SandboxSync", server=True),
    Scene(
        "docs/guides/kubernetes.md", "helm template", path=lambda: Path(kubernetes.helm()).parent
    ),
    Scene("docs/guides/server.md", "pinfold.connect", server=True),
    Scene("docs/reference/build.md", "app:dev", shows="1 passed"),
    Scene("docs/reference/run.md", "fix-everything", shows=r"(?s)1 passed.*trained on 1.*\+fixed"),
    Scene("docs/reference/gvisor.md", "dmesg", shows="Starting gVisor", needs="runsc"),
    Scene("docs/reference/images.md", "python -V", shows="Python 3"),
    Scene("docs/reference/python.md", "hello.py", shows="0 hello"),
    Scene("docs/reference/python.md", "make -j4", shows="made all\n0"),
    Scene(
        "docs/reference/python.md", "files.watch", before=WATCHED, shows="app.py (added|changed)"
    ),
    Scene("docs/reference/live.md", "fork(live", shows=r"41\s+42"),
    Scene("docs/reference/named.md", "pinfold start", shows=r"(?s)kept.*Running"),
    Scene("docs/reference/named.md", "Sandbox.open", shows="kept"),
    Scene("docs/reference/network.md", "git clone", after="cat public/README", shows="hello"),
    Scene("docs/reference/notebooks.md", "stream_code", shows="Execution"),
    Scene("docs/reference/notebooks.md", "done.ipynb", after="cat done.ipynb", shows='"42"'),
    Scene(
        "docs/reference/notebooks.md", "savefig", INTERPRETER, "print(png[:4])", "PNG", server=True
    ),
    Scene(
        "docs/reference/patch.md",
        "box.patch",
        DIFF,
        shows=r"(?s)patch_conflict app.py: hunk 2.*line 31",
    ),
    Scene("docs/reference/remote.md", "pinfold.connect", "api_key = KEY", shows="42", server=True),
    Scene("docs/reference/remote.md", "migrate.sh", after="print(result.stdout)", shows="migrated"),
    Scene("docs/reference/secrets.md", "git clone", after="cat repo/README", shows="hello"),
    Scene("docs/reference/secrets.md", "Vault(", "token = 'a-token-of-some-length'"),
    Scene(
        "docs/reference/server-api.md", "curl", CURL, shows=r"(?s)made test.*_complete", server=True
    ),
    Scene("docs/reference/snapshots.md", "box.rollback", shows="oops"),
    Scene(
        "docs/reference/snapshots.md",
        "Pool(",
        "Sandbox(image='python:3.12-slim').snapshot('ready')",
    ),
]


def left_out(command):
    return next((why for start, why in LEFT_OUT.items() if re.match(start, command, re.S)), None)


def runs(block):
    return block.language == "python" or not all(map(left_out, commands(block)))


def scene_of(block):
    found = (s for s in SCENES if s.page == block.page and s.marked in block.text)
    return next(found, Scene(block.page, ""))


def with_stand_ins(text):
    for theirs, ours in STAND_INS.items():
        text = text.replace(theirs, ours)
    return text
