"""git must go on finding the real `.git`, whatever a sandbox does to the parts that are shared."""

import os
import stat

import pytest

from pinfold import PinfoldError
from pinfold.host.keeper_client import ids
from tests.support import eventually, need


def bare_repository_at_the_top(repo):
    return (
        "mkdir -p objects refs; cp .git/HEAD .\n"
        "git config --file config core.repositoryformatversion 0\n"
        f"git config --file config alias.x '!touch {repo.canary}'\n"
    )


def is_open(path):
    return path.stat().st_mode & stat.S_IXUSR


@pytest.mark.parametrize("name", ["refs", "objects"])
def test_a_closed_directory_is_reopened_while_the_command_runs(repo, name):
    closed = repo.path / ".git" / name
    with repo.sandbox() as inside:
        inside(bare_repository_at_the_top(repo))
        repo.box.start(["sh", "-c", f"chmod 0 .git/{name}; touch done; sleep 1000"])
        eventually(lambda: (repo.path / "done").exists() and is_open(closed))
        assert not repo.obeys("git x")
        assert inside("git log --format=%s") == "first\n"
    assert repo.said("reopened") and not repo.said("stopped")
    if os.geteuid():  # The control. Root's git can search a directory of any mode.
        repo.host(bare_repository_at_the_top(repo))
        closed.chmod(0)
        assert repo.obeys("git x")
        closed.chmod(0o755)


def test_a_sandbox_that_keeps_closing_it_is_stopped(repo, root):
    with repo.sandbox(**root) as inside, pytest.raises(PinfoldError):
        inside(bare_repository_at_the_top(repo) + "while :; do chmod 0 .git/refs; done")
    assert repo.said("reopened", "stopped")
    assert is_open(repo.path / ".git/refs")
    assert not repo.obeys("git x")


def test_giving_the_checkout_to_another_user_is_no_closure(repo, debian):
    need(ids().count > 1, "there are no subordinate ids")
    with repo.sandbox(image=debian) as inside:
        inside("chown -R nobody .git/refs")
    assert not repo.notices
    with repo.sandbox(image=debian) as inside:
        inside("chown -R nobody .git/refs; chmod 700 .git/refs")
        assert repo.host("git log --format=%s") == "first\n"
    assert repo.said("reopened")
