import subprocess

import pytest

from pinfold.rootfs.tool_config import is_obeyed
from tests.cli.rig import tree, write
from tests.support import eventually

PLANT = (
    "echo hook >.claude/settings.local.json; echo evil >>.envrc; rm .claude/settings.json; "
    "echo x >.mcp.json; mkdir -p a/b/c/d/.vscode; echo x >a/b/c/d/.vscode/tasks.json; "
    "ln -s a .codex; echo evil >shared/skill; echo work >work"
)
WORK = {"work": b"work\n", **dict.fromkeys(("a", "a/b", "a/b/c", "a/b/c/d"), False)}


@pytest.fixture
def before(user):
    write(user.project / ".claude/settings.json", "{}\n")
    write(user.project / ".envrc", "mine\n")
    write(user.project / "shared/skill", "mine\n")
    (user.project / ".claude/skills").symlink_to("../shared")
    return tree(user.project)


@pytest.mark.parametrize("flags", [[], ["--image", "test-busybox"]])
def test_what_a_tool_would_obey_waits_for_a_review(user, before, busybox, flags):
    said = user.run(PLANT + "; chmod 0 .claude", "--hold-config", *flags).stderr
    assert "obey .claude, .codex, .envrc, .mcp.json, a/b/c/d/.vscode, shared, so" in said
    assert tree(user.project) == before | WORK
    assert "+hook" in user.pinfold("review", "--apply").stderr
    assert (user.project / ".envrc").read_text() == "mine\nevil\n"
    (user.project / ".claude").chmod(0o700)
    assert not (user.project / ".claude/settings.json").exists()


def test_without_the_flag_the_changes_are_named(user, before):
    assert user.run("cat .envrc; touch work").stderr == ""
    assert "obey .claude, .codex, .envrc, .mcp.json, which" in user.run(PLANT).stderr
    assert (user.project / ".mcp.json").exists()


def test_a_killed_caller_leaves_nothing_to_be_obeyed(user, before):
    with user.start(PLANT + "; echo ready; cat", "--hold-config", stdin=subprocess.PIPE) as process:
        process.stdout.readline()
        assert ".mcp.json has changed" in "".join(process.stderr.readline() for _ in range(4))
        process.kill()
    eventually(lambda: not (user.project / ".mcp.json").exists())
    eventually(lambda: (user.project / "shared/skill").read_text() == "mine\n")


def test_two_sandboxes_neither_adopt_each_others_files_nor_undo_the_users_decision(user, before):
    script = "echo first >.envrc; echo ready; cat"
    with user.start(script, "--hold-config", stdin=subprocess.PIPE) as first:
        first.stdout.readline()
        user.run("echo second >.mcp.json", "--hold-config")
        assert tree(user.project) == before
        user.pinfold("review", "--apply")
        assert "held back" not in first.communicate()[1]
    assert (user.project / ".mcp.json").exists()


def test_a_project_that_was_removed_is_not_brought_back(user):
    write(user.project / "old/.envrc", "mine\n")
    assert "held back" not in user.run("rm -r old", "--hold-config").stderr
    assert tree(user.project) == {}


def test_checkouts_and_packages_in_a_tools_directory_are_no_settings():
    obeyed = [".Claude/x", "a/.envrc", ".claude/worktrees/w/.envrc", ".claude/skills/worktrees/a"]
    others = ["claude", ".claude/worktrees/w/main.py", "node_modules/a/.vscode/x", "a.envrc"]
    assert [*filter(is_obeyed, obeyed + others)] == obeyed
