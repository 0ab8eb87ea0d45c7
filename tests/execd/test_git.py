import subprocess

import pytest

from pinfold import Sandbox
from tests.sandbox.rig import fresh_id, raw, refused
from tests.support import need_program


@pytest.fixture(autouse=True)
def _git():
    need_program("git")


def test_git_takes_no_shell_string(shared):
    with refused("invalid_argument"):
        raw(shared, "exec", {"git": True, "shell": "status", "stdio": ["null"] * 3}, fresh_id())


@pytest.mark.parametrize("name", ["outer", "with:colon"])
def test_git_does_not_find_a_repository_above_the_workspace(tmp_path, name):
    outer = tmp_path / name
    (outer / "work/sub").mkdir(parents=True)
    subprocess.run(["git", "init", "-q", outer], check=True)
    with Sandbox(outer / "work", filesystem="host") as box:
        assert box.run("git rev-parse --git-dir").ok  # It is there for a plain command.
        for cwd in (None, "sub"):
            assert "not a git repository" in box.git("rev-parse", "--git-dir", cwd=cwd).stderr
            assert not box.git("config", "--local", "test.planted", "1", cwd=cwd).ok
    assert "planted" not in (outer / ".git/config").read_text()


@pytest.mark.parametrize(
    "options",
    [
        ["-C", ".."],
        ["-c", "a.b=c", "-C", ".."],
        ["--namespace", "x", "-C", ".."],
        ["--git-dir=../.git"],
        ["--work-tree", ".."],
    ],
)
def test_an_option_that_could_move_git_is_refused(shared, options):
    with refused("invalid_argument", match="not allowed"):
        shared.git(*options, "status")


@pytest.mark.parametrize("name", ["GIT_DIR", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"])
def test_a_variable_of_gits_own_is_refused(shared, name):
    with refused("invalid_argument", match=name):
        shared.git("status", env={name: "/tmp/x"})


def test_only_dash_c_configures_git(box):
    box.files.write(".gitconfig", "[test]\nkey = from-home\n")
    env = {"HOME": box.workspace}
    assert box.run("git config test.key", env=env).stdout == "from-home\n"
    assert box.git("config", "test.key", env=env).stdout == ""
    assert box.git("-c", "test.key=given", "config", "test.key", env=env).stdout == "given\n"
