"""Submodules, worktrees and repositories that either side adds while a sandbox runs."""

import pytest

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
