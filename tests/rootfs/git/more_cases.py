"""The rarer and the slower cases of git in a shared checkout, for the slow lane."""

import re
import resource
from pathlib import Path

import pytest

from tests.cli.rig import fails
from tests.rootfs.git.test_ending import UPDATE
from tests.rootfs.git.test_gitlinks import STAGE, plant
from tests.rootfs.git.test_losses import named
from tests.support import eventually


def test_each_side_sees_the_others_index_head_stash_and_packed_refs(repo):
    state = "git status --short --branch; git stash list; git show-ref; git log --format=%s"
    steps = [
        "git checkout -qb work; echo a >a; git add a",
        "git commit -qm a; echo b >b; git add b; git stash -q",
        "git gc -q; git pack-refs --all; git tag v1",
        "git branch -qD main; git stash pop -q; git commit -qm b",
        "GIT_SEQUENCE_EDITOR='sed -i 1s/pick/edit/' git rebase -qi HEAD~2 2>/dev/null",
        "git commit -q --amend -m edited; git rebase --continue >/dev/null 2>&1",
        "git update-index --split-index; echo c >c; git add c",
        "git gc -q; git sparse-checkout set none",
    ]
    for first in (0, 1):
        repo.host("cd; rm -rf project; git clone -q up project")
        with repo.sandbox() as inside:
            for number, step in enumerate(steps, first):
                (inside, repo.host)[number % 2](step)
                assert inside(state) == repo.host(state), step
        assert repo.host("git fsck; git log --format=%s").endswith("b\nedited\nfirst\n")
        assert repo.notices == []


@pytest.mark.parametrize("options", ["", "--object-format=sha256"])
def test_what_both_sides_change_at_once_is_merged(repo, options):
    repo.host(
        f"rm -rf .git; git init -q {options}; git add .; git commit -qm first\n"
        "git branch x; git branch y; git pack-refs --all; touch a b"
    )
    locks = ".git/index.lock .git/config.lock .git/packed-refs.lock"
    with repo.sandbox() as inside:
        repo.host(f"cp -r .git ~/copy; touch {locks}")  # As a git that is at work holds them.
        inside("git add a; git branch -qD x; git config user.name Inside")
        assert repo.host("git ls-files") == "file\n"
        repo.host(
            "export GIT_DIR=~/copy; git add b; git branch -qD y; git config user.email h@x\n"
            f"cp -rf ~/copy/objects .git; mv ~/copy/{{index,config,packed-refs}} .git; rm {locks}"
        )
        state = "git ls-files; git branch; git config user.name; git config user.email"
        assert inside(state) == repo.host(state) == "a\nb\nfile\n* main\nInside\nh@x\n"


def test_an_index_that_stays_locked_is_saved_beside_the_hosts(repo):
    with repo.sandbox() as inside:
        repo.host("touch .git/index.lock a")
        inside("git add a")
    assert repo.said(".git/index stayed locked", "saved as")
    assert repo.host("GIT_INDEX_FILE=$(ls .git/index.from-*) git ls-files") == "a\nfile\n"


def test_two_sandboxes_share_a_checkout(repo):
    with repo.sandbox() as one, repo.sandbox() as two:
        one("git checkout -qb shared; echo a >a; git add a")
        eventually(lambda: two("git status --short --branch") == "## shared\nA  a\n")
        two("git commit -qm two")
        eventually(lambda: one("git status --short; git log -1 --format=%s") == "two\n")
    assert repo.host("git status --short; git fsck") == ""


def test_an_unfinished_rebase_runs_nothing_on_the_host(repo):
    with repo.sandbox() as inside:
        inside(
            "git commit -q --allow-empty -m two\n"
            f"GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi -x {repo.payload} HEAD~ 2>&1\n"
            "echo ../evil >.git/rebase-merge/strategy"
        )
    assert not (repo.path / ".git/rebase-merge/strategy").exists()
    assert not repo.obeys("git rebase --continue")
    assert repo.host("git log --format=%s; git branch") == "two\nfirst\n* main\n"
    assert repo.said("git-rebase-todo", "exec lines")


def test_a_link_among_the_reflogs_is_removed(repo):
    with repo.sandbox() as inside:
        inside(f"ln -sf {repo.canary} .git/logs/HEAD")
    assert not repo.obeys("git commit --allow-empty -m x")
    assert repo.said("removed the link", "logs/HEAD")


def test_a_submodule_is_checked_out_under_review(repo):
    repo.add_submodule(checked_out=False)
    with repo.sandbox(review=True) as inside:
        inside(f"{UPDATE} update --init; git -C libs/sub config core.fsmonitor {repo.payload}")
        repo.box.review().apply()
    assert not repo.obeys()
    assert repo.host("git status --short; git -C libs/sub log --format=%s") == "first\n"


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


def test_a_gc_inside_leaves_the_hosts_branches_and_commit_graph_sound(repo):
    repo.host(
        "git checkout -qb gone; git commit -q --allow-empty -m gone; git checkout -q main\n"
        "git commit-graph write --reachable; git branch -qD gone\n"
        "git reflog expire --expire=now --all"
    )
    with repo.sandbox() as inside:
        repo.host("touch .git/packed-refs.lock")
        inside("git gc -q --prune=now")
        assert repo.host("git branch; rm .git/packed-refs.lock") == "* main\n"
    repo.host("git fsck")


def test_packed_refs_that_cannot_be_written_are_kept(repo):
    script = "echo; read go; git branch mine; git pack-refs --all"
    with repo.user.start(script, stdin=-1) as run:
        run.stdout.readline()
        for pid in named(run, "pinfold-git") + named(run, "pinfold-keeper"):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, 0))  # As on a full disk.
        said = run.communicate("\n")[1]
    kept = Path(re.search(r"packed-refs .* saved as (\S+)", said)[1])
    assert "refs/heads/mine" in kept.read_text()
    kept.unlink()


def test_a_git_directory_that_cannot_be_listed_still_gives_its_index_and_refs(repo):
    with repo.sandbox() as inside:
        inside("mkdir -p .git/$(printf '%0200d/' $(seq 25))")
        inside("git checkout -qb mine; git pack-refs --all; touch a; git add a")
    assert repo.host("git status --short; git branch") == "A  a\n  main\n* mine\n"
    assert repo.said("is mirrored only in its HEAD")


def test_any_number_of_warnings_leaves_the_mirror_working(repo):
    with repo.sandbox() as inside:
        inside(
            "d=.git/remotes/$(printf '\U0001f600%.0s' $(seq 60)); d=$d/${d##*/}; d=$d/${d##*/}\n"
            "mkdir -p $d; for n in $(seq 300); do : >$d/$n; done"
        )
        inside("touch a; git add a")
        assert repo.host("git status --short") == "A  a\n"
    assert repo.said("more warnings")


def test_a_gitlink_on_other_files_is_read_only_and_one_behind_a_link_is_warned_of(repo):
    repo.host(
        f"{STAGE}full; {STAGE}flat/x; {STAGE}link/x; mkdir full; touch full/a flat; ln -s . link"
    )
    with repo.sandbox() as inside:
        inside("mkdir other; rmdir other\n" + fails("mkdir full/.git", "mv full old", "rm flat"))
    assert repo.said("project/full is read-only")
    assert repo.said("project/link/x", "cannot be guarded")


def test_a_committed_gitlink_is_not_entered(repo):
    with repo.sandbox() as inside:
        inside(plant(repo, "x") + "git add x 2>/dev/null; git commit -qm x")
        assert not repo.obeys("git status; git diff; git diff HEAD; git log -p")
        assert repo.obeys("git reset; git status")  # The docs list this.


def test_no_name_lets_a_sandbox_forget_which_remotes_the_user_had(repo):
    # The name of this file and "first config" have the same CRC-32.
    with repo.sandbox() as inside:
        inside(
            "d=.git/modules/caccaaaaaccccaacccacacacccacaacaaaaaaaaaaaaaaaaa\n"
            "mkdir -p $d; cp .git/HEAD $d; echo '[a]' >$d/packed-refs"
        )
        inside("git remote set-url origin https://example.invalid/theirs")
    assert repo.host("git remote get-url origin") == f"{repo.up}\n"


def test_a_repository_that_the_host_makes_meanwhile_keeps_all_that_is_harmless(repo):
    with repo.sandbox():
        repo.host(
            "git clone -q ~/up plain; git clone -q ~/up mine; git -C mine config core.pager less\n"
            "echo true >mine/.git/hooks/pre-commit"
        )
    assert len(repo.notices) == 2, repo.notices
    assert repo.said("mine/.git/config", "core.pager", "If it is yours")
    assert repo.said("mine/.git/hooks", "If it is yours")
    assert (
        repo.host("cat mine/.git/hooks.blocked-*/pre-commit; git -C mine remote")
        == "true\norigin\n"
    )
