"""Which settings cross, in each direction."""

import pytest

from pinfold.rootfs.git.settings import Judge

HOST = {"remote.origin.url": ("https://example.invalid/a",)}
HARMLESS = [
    ("remote.new.url", "https://example.invalid/b"),
    ("remote.new.url", "git@example.invalid:b"),
    ("remote.new.url", "/srv/git/b"),
    ("remote.new.url", "../sibling"),
    ("branch.a.b.remote", "origin"),
    ("branch.a.remote", "."),
    ("user.email", "a@example.invalid"),
]
WITHHELD = [
    ("remote.new.url", "ext::sh -c x"),
    ("remote.new.url", "helper://x"),
    ("remote.new.url", "ssh://-oProxyCommand=x/a"),
    ("remote.new.url", "./planted"),
    ("remote.new.url", "/srv/work/planted"),
    ("remote.new.url", "/srv/bare"),
    ("remote.new.url", "file:///srv/%77ork/planted"),
    ("remote.new.url", "/proc/self/cwd/planted"),
    ("remote.origin.url", "https://example.invalid/elsewhere"),
    ("remote.origin.pushurl", "https://example.invalid/elsewhere"),
    ("remote.origin.uploadpack", "x"),
    ("branch.a.remote", "planted"),
    ("branch.a.mergeoptions", "-s x"),
    ("submodule.a.update", "!x"),
    ("include.path", "x"),
    ("core.worktree", "/srv/work/a"),
    ("core.bare", "true"),
    ("alias.a", "status"),
    ("unknown.key", "x"),
]


@pytest.mark.parametrize(("key", "value"), HARMLESS + WITHHELD)
def test_only_what_can_run_no_program_reaches_the_host(key, value):
    judge = Judge("/srv/work/.git", "/srv/work", ["/srv/work", "/srv/bare.git"], HOST)
    assert judge.allowed({key: (value,)}, HOST) == ({key} if (key, value) in HARMLESS else set())


@pytest.mark.parametrize("where", ["~/.config/git/ignore", "~/named"])
def test_the_users_ignore_file_and_harmless_settings_come_along(repo, root, where):
    repo.host(
        f"mkdir -p ~/.config/git; echo .env.local >{where}; touch .env.local kept\n"
        "git config --global pull.rebase true; git config --global alias.st 'status --short'\n"
        "git config --global alias.up '!curl canary'; git config --global core.editor canary\n"
        "git config --global http.extraHeader 'Authorization: canary'\n"
        + f"git config --global core.excludesFile '{where}'"
        * ("named" in where)
    )
    with repo.sandbox(**root) as inside:
        assert inside("git add -A; git st; git config pull.rebase") == "A  kept\ntrue\n"
        assert repo.box.git("status", "--short").stdout == "A  kept\n"
        assert "canary" not in inside("git config --list")


def test_an_ignore_file_is_not_read_through_a_link_that_a_sandbox_could_have_made(repo):
    repo.host(
        "echo canary >~/secret; ln -s ~/secret ignore; git config --global core.excludesFile "
        "$PWD/ignore"
    )
    with repo.sandbox() as inside:
        assert "canary" not in inside("git config --list; cat /.pinfold-git/* 2>&1 || true")
