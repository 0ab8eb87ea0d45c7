"""Pinfold as a new user gets it: from a wheel, and from a git URL. `scripts/test install` runs it.

Both are made from the working tree, and are deleted once installed, so nothing can lean on them.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx2
import pytest

from tests.cli.rig import PATH, User
from tests.support import need_program

REPO = Path(__file__).parents[2]
FILES = subprocess.check_output(
    ["git", "-c", "safe.directory=*", "ls-files", "-z", "-co", "--exclude-standard"], cwd=REPO
)
SOURCES = [name for name in os.fsdecode(FILES).split("\0") if (REPO / name).is_file()]
PACKAGED = {name.removeprefix("src/") for name in SOURCES if name.startswith("src/")}


class Newcomer(User):
    """They have a virtual environment that is not active, and Pinfold's default state directory."""

    def __init__(self, folder):
        super().__init__(folder)
        self.env = {name: self.env[name] for name in ("HOME", "TMPDIR", "LANG")} | {"PATH": PATH}
        to_the_index = re.compile("PIP_|SSL_CERT_|.*_PROXY", re.IGNORECASE)
        self.pip_env = {name: v for name, v in os.environ.items() if to_the_index.match(name)}
        self.pip_env |= {"PIP_CONSTRAINT": REPO / "constraints.txt", "PIP_COMPILE": "0"}
        self.bin = self.home / "my venv/bin"
        self.call(os.path.realpath(sys.executable), "-m", "venv", self.bin.parent)
        self.clone = self.home / "clone"
        for name in SOURCES:
            (self.clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO / name, self.clone / name)

    def pip(self, *arguments):
        self.call(self.bin / "pip", *arguments, env=self.pip_env)

    def pinfold(self, *arguments, **options):
        return self.call(self.bin / "pinfold", *arguments, **options)

    def advice(self, *arguments):
        return self.pinfold(*arguments, status=125).stderr.partition("Install it: ")[2]


def from_a_wheel(user):
    user.pip("wheel", "--no-deps", "--wheel-dir", user.clone / "dist", user.clone)
    [wheel] = (user.clone / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {name for name in names if ".dist-info/" not in name} == PACKAGED
    assert "pinfold/api/console/static/vendor/xterm.LICENSE" in names
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    user.pip("install", wheel)
    shutil.rmtree(user.clone)

    # Without extras, the client works, and each of the rest says how to get what it needs.
    assert user.pinfold("ps", "--quiet").stdout == ""
    refusal = user.pinfold("ps", "--url", "http://127.0.0.1:1", status=125)
    assert "there is no API key" in refusal.stderr
    (user.project / "a.ipynb").touch()
    assert "'nbformat>=" in user.advice("notebook", "run", "a.ipynb", "-o", "-")
    assert "'mcp>=" in user.advice("mcp")
    user.call(*shlex.split(user.advice("serve")), env=user.pip_env)


def from_a_git_url(user):
    need_program("git")
    user.host("git init -q; git add .; git commit -qm all", cwd=user.clone)
    # An old pip takes a URL with no host for a path.
    user.pip("install", f"pinfold[server] @ git+file://localhost{user.clone}")
    shutil.rmtree(user.clone)


@pytest.fixture(scope="module", params=[from_a_wheel, from_a_git_url])
def user(request, tmp_path_factory):
    newcomer = Newcomer(tmp_path_factory.mktemp("newcomer"))
    request.param(newcomer)
    return newcomer


def test_run_confines_a_command(user):
    (user.home / "canary").touch()
    done = user.run(f"echo made > file; test ! -e {user.home}/canary; id -u")
    assert (user.project / "file").read_text() == "made\n"
    assert (int(done.stdout), done.stderr) == (os.geteuid() or 1000, "")


def test_serve_has_its_console_and_runs_a_sandbox(user):
    argv = [user.bin / "pinfold", "serve", "--port", "0"]
    with subprocess.Popen(argv, env=user.env, stderr=subprocess.PIPE, text=True) as server:
        try:
            console = next(line for line in server.stderr if "console is at" in line).split()[-1]
            with httpx2.Client(trust_env=False) as http:
                assert "<script" in http.get(console).text
                static = REPO / "src/pinfold/api/console/static"
                for path in [*static.rglob("*js"), *static.rglob("*.css")]:
                    served = http.get(f"{console}/{path.relative_to(static)}")
                    assert served.content == path.read_bytes(), path
            script = (
                "import pinfold; box = pinfold.connect().sandbox(); print(box.id); box.detach()"
            )
            id = user.call(user.bin / "python", "-c", script).stdout.strip()
            assert user.pinfold("exec", id, "echo", "served").stdout == "served\n"
        finally:
            user.pinfold("serve", "--stop")


def test_eval_passes_an_agent_and_fails_its_regression(user):
    examples = "examples/evals/coding/"
    for name in (name for name in SOURCES if name.startswith(examples)):
        (copy := user.project / name.removeprefix(examples)).parent.mkdir(
            exist_ok=True, parents=True
        )
        shutil.copy(REPO / name, copy)
    for config, status in (("eval.toml", 0), ("regressed.toml", 1)):
        user.pinfold("eval", "record", "--config", config, "--synthetic")
        user.pinfold("eval", "gate", "--config", "eval.toml", status=status)
