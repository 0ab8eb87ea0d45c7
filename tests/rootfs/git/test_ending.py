"""Submodules, worktrees and repositories that either side adds while a sandbox runs."""

import pytest

from tests.cli.rig import fails

UPDATE = "git config --global safe.directory '*'; git -c protocol.file.allow=always submodule -q"


def test_a_submodule_is_checked_out_inside_and_reaches_the_host_disarmed(repo, root):
    repo.add_submodule(checked_out=False)
    with repo.sandbox(**root) as inside:
        inside(
            f"{UPDATE} update --init; cd libs/sub; echo two >>file; git commit -qam two\n"
            f"git config core.fsmonitor {repo.payload}; d=$(git rev-parse --git-dir)\n"
            f"echo {repo.payload} >$d/hooks/post-index-change; chmod +x $d/hooks/*"
        )
        assert not repo.obeys()
        assert repo.host("git status --short") == ""
    assert not repo.obeys("git status; git -C libs/sub reset")
    assert repo.host("git status --short; git -C libs/sub log --format=%s") == (
        " M libs/sub\ntwo\nfirst\n"
    )
    assert repo.host("git -C libs/sub fsck; git config submodule.libs/sub.url") == f"{repo.up}\n"
    assert repo.said("modules/libs/sub/config", "core.fsmonitor")
    assert repo.said("hooks/post-index-change")
    assert len(repo.notices) == 2, repo.notices


def test_a_submodule_is_checked_out_under_review(repo):
    repo.add_submodule(checked_out=False)
    with repo.sandbox(review=True) as inside:
        inside(f"{UPDATE} update --init; git -C libs/sub config core.fsmonitor {repo.payload}")
        repo.box.review().apply()
    assert not repo.obeys()
    assert repo.host("git status --short; git -C libs/sub log --format=%s") == "first\n"


@pytest.mark.parametrize("place", ["libs/sub", ".hidden/a/b/c/new"])
def test_git_status_never_runs_a_repository_that_is_planted_as_a_submodule(repo, place):
    repo.add_submodule(checked_out=False)
    with repo.sandbox() as inside:
        inside(
            f"git init -q {place}; git -C {place} commit -q --allow-empty -m planted\n"
            f"touch a; git add a {place} 2>/dev/null\n"
            f"git -C {place} config core.fsmonitor {repo.payload}"
        )
        assert not repo.obeys()
        assert "A  a\n" in repo.host("touch b; git add b; git status --short")
        assert inside(f"git ls-files b {place}").split() == sorted(["b", place])
        assert not repo.obeys()
    assert not repo.obeys()
    assert place in repo.host("git diff --cached --name-only").split()
    assert repo.host(f"git -C {place} log --format=%s") == "planted\n"
    repo.host(f"cd {place}/.git; mv config.blocked-by-pinfold-* config")
    assert repo.obeys()


def test_a_submodule_cannot_be_swapped_but_files_move_past_it(repo):
    repo.add_submodule(checked_out=True)
    with repo.sandbox() as inside:
        inside(fails("mv libs other", "mv libs/sub libs/other", "rm libs/sub/.git"))
        inside("git mv file libs/file")
    assert repo.host("git status --short") == "R  file -> libs/file\n"


def test_a_submodule_that_the_host_adds_works_inside_and_keeps_its_config(repo):
    with repo.sandbox() as inside:
        repo.add_submodule(checked_out=True)
        repo.host("git -C libs/sub config core.pager mine")
        assert inside("git status --short; git -C libs/sub log --format=%s") == "first\n"
        inside(f"git -C libs/sub config core.fsmonitor {repo.payload}")
        assert not repo.obeys()
    assert not repo.obeys()
    assert repo.host("git -C libs/sub config core.pager") == "mine\n"


def test_a_submodule_that_both_sides_check_out_loses_nothing(repo):
    repo.add_submodule(checked_out=False)
    with repo.sandbox() as inside:
        inside("echo inside >libs/sub/work")
        repo.host("echo host >libs/sub/work")
    assert repo.host("cat libs/sub/work libs/sub.from-sandbox-*/work") == "host\ninside\n"
    assert repo.said("also filled on the host")


@pytest.mark.parametrize("place", ["../later", "trees/later"])
def test_a_prune_spares_a_worktree_that_the_host_added_after_the_start(repo, root, place):
    with repo.sandbox(**root) as inside:
        repo.host(f"git worktree add -q --detach {place}; cd {place}; echo staged >a; git add a")
        inside("git worktree prune; git gc -q --prune=now")
        assert repo.host(f"git -C {place} show :a") == "staged\n"
        inside("rm -rf .git/worktrees")
    assert repo.host(
        f"git -C {place} status --short; git worktree list | grep -c lock || true"
    ) == ("A  a\n0\n")


def test_a_prune_in_an_image_spares_a_worktree_in_the_workspace(repo, debian):
    repo.host("git worktree add -q trees/old; cd trees/old; echo staged >a; git add a")
    with repo.sandbox(image=debian) as inside:
        inside("git worktree prune")
    assert repo.host("git -C trees/old status --short") == "A  a\n"


def test_a_worktree_outside_the_shared_directories_is_warned_of(repo, root):
    with repo.sandbox(**root) as inside:
        inside("git worktree add -q /tmp/gone; git worktree remove /tmp/gone")
        inside("git worktree add -q /tmp/x; git -C /tmp/x commit -q --allow-empty -m kept")
    assert len(repo.notices) == 1, repo.notices
    assert repo.said("the worktree /tmp/x is outside", "Its commits stay, at x")
    assert repo.host("git log -1 --format=%s x; git worktree list | wc -l") == "kept\n1\n"


def test_a_worktree_made_in_the_workspace_works_on_the_host(repo, root):
    repo.host("git config extensions.worktreeConfig true; git config core.hooksPath hooks")
    with repo.sandbox(**root) as inside:
        inside(
            "git worktree add -q .trees/gone; git worktree add -q .trees/x; cd .trees/x\n"
            f"touch a; git add a; git config --worktree core.fsmonitor {repo.payload}\n"
            f"mkdir hooks; echo touch {repo.canary} >hooks/pre-commit; chmod +x hooks/pre-commit"
        )
        inside("git worktree remove .trees/gone")
    assert (
        repo.host("git -C .trees/x status --short -uno; git worktree list | wc -l") == "A  a\n2\n"
    )
    assert not repo.obeys("cd .trees/x; git status; git commit -m x")
    assert repo.host("git log -1 --format=%s x") == "x\n"


PLANTED = {
    "a new repository": "git init -q new; d=new/.git",
    "a bare one": "git init -q --bare new; git -C new config core.bare false; d=new\n"
    "git config --file new/config core.worktree $PWD",
    "a pointer": "mkdir .away; git init -q --separate-git-dir .away/store new; d=.away/store",
    "a closed one": "git init -q new; d=new/.git; trap 'chmod 500 $d' EXIT",
}


@pytest.mark.parametrize("kind", PLANTED)
def test_a_repository_that_the_sandbox_makes_is_disarmed_when_it_ends(repo, kind):
    repo.host("rm -rf .git")
    with repo.sandbox() as inside:
        inside(
            f"{PLANTED[kind]}\ngit config --file $d/config remote.o.url https://example.invalid/o\n"
            f"git config --file $d/config core.fsmonitor {repo.payload}\n"
            f"echo touch {repo.canary} >$d/hooks/pre-commit; chmod +x $d/hooks/pre-commit"
        )
        assert repo.obeys("git -C new status")  # SECURITY.md lists this.
    assert not repo.obeys("cd new; git status; git commit --allow-empty -m x")
    assert repo.host("git -C new remote; git -C new log --format=%s") == "o\nx\n"
    assert repo.said("config appeared", "core.fsmonitor")
    assert repo.said("hooks appeared")


def test_neither_odd_files_nor_nesting_keep_a_repository_from_being_disarmed(repo):
    def plant(path):
        return (
            f"git init -q {path}; git -C {path} commit -q --allow-empty -m planted\n"
            f"git -C {path}/.. add {path.rpartition('/')[2]} 2>/dev/null\n"
        )

    with repo.sandbox() as inside:
        inside(
            plant(".a") + plant(".a/.b") + f"git -C .a/.b config core.fsmonitor {repo.payload}\n"
            "mkdir -p .git/worktrees/w; cp .git/HEAD .git/worktrees/w; mkfifo .git/pipe\n"
            "printf '%s/\\0' $PWD >.git/worktrees/w/gitdir"
        )
        assert not repo.obeys()
    assert not repo.obeys()
    repo.host("cd .a/.b/.git; mv config.blocked-by-pinfold-* config")
    assert repo.obeys()


def test_hooks_that_the_host_names_after_the_start_are_warned_of(repo):
    with repo.sandbox():
        repo.host("mkdir hooks; git config core.hooksPath hooks")
    assert repo.said("core.hookspath has led to", "project/hooks")
    with repo.sandbox():
        pass
    assert repo.notices == []
