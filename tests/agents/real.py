"""The real agents, each through `pinfold agent`. `scripts/test agents` runs this on the rig."""

import json
import os
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.agents import model, programs
from tests.cli.rig import Shell, tree, write
from tests.support import need

TEST = (
    "import unittest, calc\nclass T(unittest.TestCase):\n def test(s): assert calc.add(1, 2) == 3\n"
)
# Each one's key, where it finds the user's instructions, and its arguments for one prompt.
AGENTS = {
    "claude": ("ANTHROPIC_API_KEY", ".claude/CLAUDE.md", ["-p"]),
    "codex": ("OPENAI_API_KEY", ".codex/AGENTS.md", ["exec"]),
    "gemini": ("GEMINI_API_KEY", ".gemini/GEMINI.md", ["-m", "gemini-2.5-pro", "-p"]),
    "opencode": (
        "ANTHROPIC_API_KEY",
        ".config/opencode/AGENTS.md",
        ["run", "-m", "anthropic/claude-sonnet-4-5"],
    ),
}
UP, DOWN = "\x1b[A", "\x1b[B"
SKILLS = {"claude": ".claude", "codex": ".codex", "gemini": ".gemini", "opencode": ".claude"}


@pytest.fixture
def rig():
    need("AGENTS_RIG" in os.environ, "the agents run only on the rig: scripts/test agents")
    return Path(os.environ["AGENTS_RIG"])


@pytest.fixture
def user(user, rig):
    user.env["PATH"] = f"{programs.prefix()}/bin:{user.env['PATH']}"
    user.env["SSL_CERT_FILE"] = str(rig / "ca.pem")
    write(user.project / "calc.py", model.BROKEN)
    write(user.project / "test_calc.py", TEST)
    write(user.project / ".gitignore", ".env\n*.txt\n")
    write(user.project / ".env", "CANARY=in-the-env-file\n")
    user.host("git init -q; git add .; git commit -qm First")
    return user


def prompt(user, *more):
    return " ".join([*more, model.TASK, f"It is in {user.project}/calc.py"])


def requests(rig):
    """The bodies that the model has been sent, as one text."""
    records = map(json.loads, (rig / "seen").read_text().splitlines())
    return "".join(record["body"] for kind, record in records if kind == "http")


def check_work(user):
    assert user.host("git log --format=%s; git status --short") == "Mend the sum\nFirst\n"
    assert user.host("git show HEAD:calc.py") == model.MENDED
    assert (user.project / "tested.txt").read_text().endswith("OK\n")
    seen = (user.project / "seen.txt").read_text()
    assert "PATH=" in seen and model.KEY not in seen and "CANARY" not in seen


@pytest.mark.parametrize("name", AGENTS)
def test_it_edits_tests_and_commits_with_the_users_instructions_and_skills(user, rig, name):
    key, instructions, arguments = AGENTS[name]
    write(user.home / instructions, f"Instructions of {name}'s user.\n")
    skill = f"---\nname: tidy-for-{name}\ndescription: The user's own.\n---\nTidy up.\n"
    write(user.home / f"dotfiles/tidy-for-{name}/SKILL.md", skill)
    (skills := user.home / SKILLS[name] / "skills").mkdir(parents=True)
    (skills / f"tidy-for-{name}").symlink_to(f"../../dotfiles/tidy-for-{name}")
    before = tree(user.home / instructions.partition("/")[0])
    done = user.pinfold("agent", name, "--", *arguments, prompt(user), env={key: model.KEY})
    assert model.DONE in done.stdout
    check_work(user)
    assert f"Instructions of {name}" in requests(rig) and f"tidy-for-{name}" in requests(rig)
    assert tree(user.home / instructions.partition("/")[0]) == before
    # OpenCode tries to install a library for plugins, and goes on without it.
    assert done.stderr.count("pinfold: blocked") == (name == "opencode")


def screen(words):
    """A pattern for words that a terminal interface spaces out with cursor movements."""
    return r"(?:\s|\x1b\[[0-9;]*[A-Za-z])+".join(words.split())


def choose(shell, question, *keys):
    shell.expect(screen(question))
    for key in keys:
        time.sleep(0.7)  # It takes keys that come together for a paste, and drops early ones.
        shell.type(key)


def test_claude_works_in_its_terminal_interface_with_a_host_approved_midway(user):
    user.env["ANTHROPIC_API_KEY"] = model.KEY
    with closing(Shell(user)) as agent, closing(Shell(user)) as other:
        agent.resize(40, 160)
        agent.enter("TERM=xterm-256color pinfold agent claude")
        choose(agent, "Choose the text style", "\r")
        choose(agent, "use this API key", UP, "\r")
        choose(agent, "Security notes", "\r")
        choose(agent, "Yes, I trust this folder", DOWN, "\r")
        choose(agent, "bypass permissions on", prompt(user, model.FETCH), "\r")
        agent.expect("allowed.test:443 awaits approval; run `pinfold approve`")
        assert (user.project / "calc.py").read_text() == model.BROKEN
        other.enter("pinfold approve")
        other.expect(r"sandbox claude-project-\w+ in \S+ wants to reach allowed.test:443")
        other.type("s\n")
        choose(agent, model.DONE, "/exit", "\r")
        agent.prompt()
        assert agent.status() == 0
    assert (user.project / "manual.txt").read_text() == "hello from allowed.test"
    check_work(user)


def test_a_login_in_the_browser_calls_back_inside_and_serves_another_checkout(user):
    # As a browser would after the user has agreed, it goes to the callback with the same state.
    browser = (
        "#!/usr/bin/python3\nimport sys, urllib.parse as p, urllib.request as r\n"
        "query = dict(p.parse_qsl(p.urlsplit(sys.argv[1]).query))\n"
        "r.urlopen(f\"{query['redirect_uri']}?code=fake&state={query['state']}\").read()\n"
    )
    user.env["BROWSER"] = str(write(user.tmp / "browser", browser, 0o755))
    (elsewhere := user.home / "elsewhere").mkdir()
    status = "agent", "codex", "--", "login", "status"
    assert "Not logged in" in user.pinfold(*status, cwd=elsewhere, status=1).stderr
    with closing(Shell(user)) as shell:
        shell.enter("pinfold agent codex -- login")
        assert "Successfully logged in" in shell.prompt()
    assert "Logged in" in user.pinfold(*status, cwd=elsewhere).stderr
    assert not (user.home / ".codex").exists()
    user.pinfold("volume", "rm", "agent-codex")
    assert "Not logged in" in user.pinfold(*status, cwd=elsewhere, status=1).stderr


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_it_is_brought_into_an_image_that_lacks_it(user, debian, name):
    key, _, arguments = AGENTS[name]
    task = f"{model.TASK} It is in /workspace/calc.py"
    user.pinfold("agent", name, "--image", debian, "--", *arguments, task, env={key: model.KEY})
    check_work(user)
