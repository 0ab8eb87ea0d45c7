"""No gitlink leads a plain `git status` on the host into a repository of a running sandbox."""

STAGE = "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),"


def plant(repo, path):
    return (
        f"git init -q {path}; git -C {path} commit -q --allow-empty -m planted\n"
        f"git -C {path} config core.fsmonitor {repo.payload}\n"
    )


def rearm(repo, path):
    repo.host(f"cd {path}/.git; mv config.blocked-by-pinfold-* config")


def test_a_gitlink_without_a_directory_that_an_earlier_run_left_is_guarded(repo):
    with repo.sandbox() as inside:
        inside(f"{STAGE}deep/x; {STAGE}unused/y")
    with repo.sandbox() as inside:
        inside(plant(repo, "deep/x"))
        assert not repo.obeys()
    assert not repo.obeys()
    assert repo.host("ls; git -C deep/x log --format=%s") == "deep\nfile\nplanted\n"
    rearm(repo, "deep/x")
    assert repo.obeys()


def test_a_sparse_index_hides_no_gitlink(repo):
    repo.host("mkdir d; touch d/f; git add d; git commit -qm d")
    with repo.sandbox() as inside:
        inside("git status; git sparse-checkout set --sparse-index none")
        repo.host("git status")
        inside(
            plant(repo, "d/x") + "commit=$(git -C d/x rev-parse HEAD)\n"
            "git replace HEAD:d $(printf '160000 commit %s\\tx\\n' $commit | git mktree)"
        )
        assert not repo.obeys()
        assert repo.host("git --no-replace-objects ls-files -t") == "S d/f\nH file\n"
    assert repo.said("index.sparse")


def test_a_submodule_is_not_staged_while_another_sandbox_can_write_it(repo):
    with repo.sandbox() as other:
        with repo.sandbox() as inside:
            inside(plant(repo, "x") + "git add x 2>/dev/null")
        assert repo.said("project/x is not staged", "another sandbox")
        other(f"git -C x config core.fsmonitor {repo.payload}")
        assert not repo.obeys()
