"""git works on both sides of a shared checkout, and the host's obeys nothing from the sandbox."""

import os
import signal
import subprocess

import pytest

from tests.cli.rig import descendants, fails, is_alive
from tests.support import eventually


def test_the_canary_shows_what_the_hosts_git_runs(repo):
    assert not repo.obeys()
    repo.host(f"git config core.fsmonitor {repo.payload}")
    assert repo.obeys()


def test_config_and_hooks_stay_guarded_after_the_host_replaces_them(repo, root):
    with repo.sandbox(**root) as inside:
        repo.host("git remote add o https://example.invalid/o; mv .git/hooks old; mkdir .git/hooks")
        inside(f"git config core.fsmonitor {repo.payload}; git config alias.x '!echo ran'")
        inside(fails("touch .git/hooks/pre-commit"))
        assert not repo.obeys()
        repo.host("git config user.name Later")
        assert inside("git remote; git config user.name; git x") == "o\norigin\nLater\nran\n"
    assert not repo.obeys()
    assert repo.host("git config alias.x || ls .git/hooks") == ""
    assert repo.said(".git/config", "alias.x, core.fsmonitor")


def test_nothing_that_git_would_obey_reaches_the_host_even_for_a_while(repo):
    repo.host("git config extensions.worktreeConfig true; git config include.path extra")
    names = "config.worktree extra CONFIG"
    with repo.sandbox() as inside:
        inside(
            f"mkdir -p evil .git/remotes; cp -r .git/objects .git/refs .git/HEAD evil\n"
            f"git config --file evil/config core.fsmonitor {repo.payload}\n"
            f"for name in {names}; do cp evil/config .git/$name; done\n"
            "echo ../../evil/objects >.git/objects/info/alternates; echo URL: x >.git/remotes/o\n"
            "echo ../evil >.git/commondir; echo broken >.git/HEAD; ln -s /etc/passwd .git/link"
        )
        assert not repo.obeys()
        for name in (*names.split(), "commondir", "objects/info/alternates", "remotes", "link"):
            assert not os.path.lexists(repo.path / ".git" / name)
        assert repo.host("git branch --show-current") == "main\n"
    assert all(repo.said(f".git/{name} ") for name in (*names.split(), "commondir", "HEAD"))


def test_ordinary_commands_work_and_their_harmless_results_reach_the_host(repo, root):
    repo.host("git init -q --bare ~/bare; git remote add bare ~/bare")
    with repo.sandbox(rw=[repo.user.home / "bare"], **root) as inside:
        inside(
            "git checkout -qb t origin/other; git branch -m t renamed\n"
            "git remote add fork https://example.invalid/fork.git\n"
            "git checkout -qb pushed; git commit -q --allow-empty -m new; git push -qu bare pushed"
        )
        upstreams = "git for-each-ref --format='%(refname:short) %(upstream:short)' refs/heads"
        assert (
            repo.host(upstreams) == "main origin/main\npushed bare/pushed\nrenamed origin/other\n"
        )
        assert repo.host("git remote get-url fork") == "https://example.invalid/fork.git\n"
        inside("git remote remove fork; git branch -qD renamed")
    assert repo.host("git remote; grep -c renamed .git/config || true") == "bare\norigin\n0\n"
    assert repo.notices == []
    assert {path.lstat().st_uid for path in repo.path.rglob("*")} == {os.geteuid()}


def test_a_rollback_and_a_fork_have_the_index_of_their_moment(repo):
    with repo.sandbox() as inside:
        inside("echo a >a; git add a")
        snapshot = repo.box.snapshot()
        with repo.box.fork() as fork:
            assert fork.run("git status --short").stdout == "A  a\n"
        inside("git checkout -qb later; git commit -qm later")
        repo.box.rollback(snapshot)
        snapshot.delete()
        state = "git branch; git status --short"
        assert inside(state) == repo.host(state) == "* main\nA  a\n"


@pytest.mark.parametrize("killed", ["caller", "everything"])
def test_a_killed_run_loses_no_work_and_leaves_nothing_armed(repo, killed, tmp_path):
    repo.user.env["PINFOLD_HOME"] = str(tmp_path / "state")
    script = (
        f"echo; read go; echo a >a; git add a; git config core.fsmonitor {repo.payload}; "
        f"git init -q new; git -C new config core.fsmonitor {repo.payload}; echo; sleep 600"
    )
    with repo.user.start(script, stdin=subprocess.PIPE) as run:
        run.stdout.readline()
        family = [*descendants(run.pid)]
        ours = [pid for pid in family if _name(pid) in ("pinfold-git", "pinfold-keeper")]
        assert len(ours) == 2
        for pid in ours if killed == "everything" else ():
            os.kill(pid, signal.SIGSTOP)
        print(file=run.stdin, flush=True)
        run.stdout.readline()
        for pid in [run.pid, *(ours if killed == "everything" else ())]:
            os.kill(pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, family)))
    if killed == "everything":
        assert not repo.obeys()
        assert repo.host("git ls-files") == "file\n"
        assert "core.fsmonitor" in repo.user.pinfold("gc").stderr
    assert repo.host("git ls-files") == "a\nfile\n"
    assert not repo.obeys("git status; git -C new status")


def _name(pid):
    with open(f"/proc/{pid}/comm") as file:
        return file.read().strip()


def test_a_review_applies_harmless_settings_and_nothing_that_runs(repo, root):
    with repo.sandbox(review=True, **root) as inside:
        inside(
            "git checkout -qb t origin/other; git remote add fork https://example.invalid/f\n"
            f"git init -q deep/a/b/c/new; cd deep/a/b/c/new; git commit -q --allow-empty -m new\n"
            f"git config core.fsmonitor {repo.payload}; cd -; git add deep 2>/dev/null\n"
            f"git config core.fsmonitor {repo.payload}"
        )
        assert repo.host("git remote") == "origin\n"
        repo.box.review().apply()
        assert not repo.obeys()
    assert (
        repo.host("git remote; git rev-parse --abbrev-ref @{u}") == "fork\norigin\norigin/other\n"
    )
    assert repo.said("project/.git/config", "core.fsmonitor")
    assert repo.said("new/.git/config", "core.fsmonitor")
