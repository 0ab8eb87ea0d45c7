"""`pinfold agent`, with a shell as the agent. tests/agents has the real ones."""

import json
from contextlib import closing

import pytest

from pinfold.cli.agent import login, preset
from tests.cli.rig import Shell, fails, tree, write
from tests.rigs.network import TOKEN, Rig, inside
from tests.support import eventually, need_program

PRESET = """
command = ["sh", "-ec"]
allow = ["other.test"]
keep = ["~/.tool"]
show = ["~/.tool/skills"]
copy = ["~/.tool/settings.json"]
login = ["https://other.test/oauth/"]
variables = { TOOL_HOME = "~/.tool" }
seed = { "~/.tool/settings.json" = { quiet = true } }
providers = [{ keys = ["TOOL_KEY"], host = "allowed.test", url = "TOOL_URL" }]
"""


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    need_program("curl")
    with Rig(tmp_path_factory.mktemp("rig")) as started:
        yield started


@pytest.fixture
def tool(user, request):
    """The name of a preset that no other test shares a login with."""
    name = f"tool{abs(hash(request.node.nodeid))}"
    write(user.home / f".config/pinfold/agents/{name}.toml", PRESET)
    write(user.project / "sub/file", "")
    write(user.project / ".gitignore", ".env\n")
    user.host("git init -q; git add .; git commit -qm First")
    return name


@pytest.fixture
def agent(user, tool):
    return lambda script, *flags, **how: user.pinfold("agent", tool, *flags, "--", script, **how)


def test_it_lasts_works_from_a_subfolder_and_shares_only_its_login(user, agent):
    first = agent("pwd; echo kept >~/own; echo login >$TOOL_HOME/token", cwd=user.project / "sub")
    assert first.stdout == f"{user.project}/sub\n" and "made the sandbox" in first.stderr
    again = agent("pwd; cat ~/own; exit 3", status=3)
    assert (again.stdout, again.stderr) == (f"{user.project}\nkept\n", "")
    script = "cat ~/.tool/token; test ! -e ~/own; pwd; git commit -qm Second --allow-empty"
    parallel = agent(script, "--worktree", "fix/it", cwd=user.project / "sub")
    assert parallel.stdout == f"login\n{user.project}.worktrees/fix-it/sub\n"
    assert user.host("git log -1 --format=%s fix/it; git log -1 --format=%s") == "Second\nFirst\n"
    assert "made the" not in agent("true", "--worktree", "fix/it").stderr
    assert not (user.home / ".tool").exists()


def test_the_users_settings_are_there_and_the_hosts_copy_cannot_change(user, agent):
    settings = write(user.home / ".tool/settings.json", '{"theme": "dark"}')
    write(user.home / ".tool/login", "the host's own")
    write(user.home / "elsewhere/linked/SKILL.md", "linked\n")
    write(user.home / "private/key", "canary")
    write(user.home / ".tool/skills/plain/SKILL.md", "plain\n")
    for name, target in (("linked", "../../elsewhere/linked"), ("private", "../../private")):
        (user.home / ".tool/skills" / name).symlink_to(target)
    before = tree(user.home / ".tool")
    script = "cd ~/.tool; test ! -e login; test ! -e skills/private/key; cat skills/*/SKILL.md\n"
    script += fails("touch skills/new", "echo x >skills/linked/SKILL.md")
    assert agent(script).stdout == "linked\nplain\n"
    read = "cat ~/.tool/settings.json; echo '{\"quiet\": 1}' >~/.tool/settings.json"
    assert json.loads(agent(read).stdout) == {"theme": "dark", "quiet": True}
    assert json.loads(agent(read).stdout) == {"quiet": 1}
    assert tree(user.home / ".tool") == before
    settings.write_text('{"theme": "light", "quiet": false}')
    user.host("rm -r ~/.tool/skills")
    assert json.loads(agent(read).stdout) == {"theme": "light", "quiet": False}


def test_env_files_are_hidden_and_stay_so_and_a_hook_is_held_back(user, agent):
    for name in (".env", "only/.env", "sub/.env.local", ".env.example"):
        write(user.project / name, "canary\n")
    search = "grep -rl canary . | sort; "
    done = agent(search + "git add -f .env; mkdir .claude; touch .claude/hook", "--name", "envs")
    assert done.stdout == "./.env.example\n"
    assert "hiding .env, only/.env, sub/.env.local from the agent" in done.stderr
    assert "obey .claude, so" in done.stderr and not (user.project / ".claude").exists()
    assert agent(search, "--name", "envs", "--show-env").stdout.count("\n") == 4
    done = agent(search, "--name", "envs")
    assert done.stdout == "./.env.example\n" and "still held back: pinfold review" in done.stderr
    user.pinfold("fork", "envs", "envs-fork")
    assert user.run(search, "--name", "envs-fork").stdout == "./.env.example\n"


@inside
def test_a_key_stays_outside_and_the_users_rules_outlast_the_presets(rig, user, agent):
    script = 'curl -sf -H "Authorization: $TOOL_KEY" ${TOOL_URL:-https://allowed.test}/; env'
    env = {"TOOL_KEY": TOKEN, "SSL_CERT_FILE": rig.ca}
    for more in ({}, {"TOOL_URL": "http://own.test:8080/v1"}):
        assert TOKEN not in agent(script, "--name", "keys", env=env | more).stdout
        assert ["Authorization", TOKEN] in rig.seen("http")[-1]["headers"]
    assert rig.seen("http")[-1]["port"] == 8080
    agent('test -z "$TOOL_KEY"; curl -sf other.test', "--name", "keys")
    user.pinfold("deny", "keys", "other.test", "allowed.test:443")
    done = agent("curl -sf other.test", "--name", "keys", env=env, status=22)
    assert "does not get TOOL_KEY" in done.stderr


@inside
def test_a_host_that_is_approved_for_the_sandbox_is_stored(rig, user, tool, agent):
    with closing(Shell(user)) as shell:
        shell.enter(f"pinfold agent {tool} -- 'curl -s new.test; touch .envrc'")
        shell.expect("new.test:80 awaits approval")
        user.pinfold("approve", "new.test", "--answer", "sandbox")
        assert "hello from new.test" in shell.expect("or discard: ")
        shell.type("y\n")
        shell.prompt()
    assert (user.project / ".envrc").exists()
    assert agent("curl -sf new.test").stdout == "hello from new.test"


@inside
def test_only_a_login_page_is_opened_and_its_callback_leads_inside(rig, user, tool):
    browser = f'#!/bin/sh\necho "$1" >>{user.tmp}/opened; curl -s localhost:8765/file\n'
    user.env["BROWSER"] = str(write(user.tmp / "browser", browser, 0o755))
    page = "https://other.test/oauth/go?redirect_uri=http%3A%2F%2Flocalhost%3A8765%2Fback"
    server = (
        "import http.server as h, os; s = h.HTTPServer(('', 8765), h.SimpleHTTPRequestHandler); "
        f"os.system('$BROWSER https://other.test/else; $BROWSER {page}'); s.handle_request()"
    )
    write(user.project / "server.py", server)
    with closing(Shell(user)) as shell:
        shell.enter(f"pinfold agent {tool} -- 'python3 server.py'")
        assert "GET /file" in shell.prompt()
    assert eventually((user.tmp / "opened").read_text) == page + "\n"


def test_a_url_is_a_login_only_as_a_browser_would_read_it():
    starts = ["https://a.test/oauth/"]
    others = ["https://a.test/oauth/../x", "https://a.test/oauth/%2E%2e/x", "https://a.test/x"]
    others += ["https://a.test/oauth/\\x", "https://a.test/oauth/ --flag", "file:///oauth/"]
    assert [u for u in [*others, starts[0]] if login.is_login(u, starts)] == starts
    targets = ["localhost:1455/a", "localhost:0022/", "localhost:99999", "a.test:1455", "localhost"]
    ports = [login.callback_port(f"https://a.test/?redirect_uri=http://{t}") for t in targets]
    assert ports == [1455, None, None, None, None]


def test_a_mistake_is_explained_and_leaves_nothing(user, tool, agent):
    unknown = user.pinfold("agent", "../nobody", status=125).stderr
    assert "only aider, claude, codex, gemini, opencode, tool" in unknown
    assert "aider is not on your PATH" in user.pinfold("agent", "aider", status=125).stderr
    assert "holds your home" in agent("true", cwd=user.home, status=125).stderr
    assert "own preset" in agent("true", "--rw", "~/.config", status=125).stderr
    assert "not a name" in agent("true", "--worktree", "a..b", status=125).stderr
    assert "is checked out in" in agent("true", "--worktree", "main", status=125).stderr
    assert "memory" in agent("true", "--worktree", "b", "--memory", "lots", status=125).stderr
    assert user.host("git branch --format='%(refname:short)'") == "main\n"
    assert tool not in user.pinfold("ps", "-a").stdout


@pytest.mark.parametrize(
    "line",
    [
        'command = "sh"',
        'keep = ["~/../x"]',
        'login = ["https://a.test"]',
        'providers = [{ keys = ["A"] }]',
        "variables = { A = 1 }",
        'seed = { x = "" }',
        'allow = ["a b"]',
        'kep = ["~/x"]',
    ],
)
def test_a_wrong_preset_is_refused_with_its_file(tmp_path, monkeypatch, line):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert all(preset.load(name, "/srv").command for name in preset.names())
    write(tmp_path / "pinfold/agents/claude.toml", line)
    with pytest.raises(Exception, match=r"agents/claude\.toml: "):
        preset.load("claude", "/srv")
