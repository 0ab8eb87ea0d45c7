"""Every kind of checkout works inside, and none lets a sandbox steer the host's git."""

import os

import pytest

from tests.cli.rig import fails, tree

UPSTREAM = (
    "git init -q up; echo one >up/file; mkdir up/part; echo p >up/part/p; "
    "git -C up add .; git -C up commit -qm first\n"
)
SUPER = (
    "git init -q super; git -C super submodule -q add ../up libs/sub; git -C super commit -qm sub\n"
)
# How each is made in the home, and where its checkout then is.
CHECKOUTS = {
    "clone": ("git clone -q up co", "co"),
    "shallow": ("git clone -q --depth 1 file://$PWD/up co", "co"),
    "worktree": ("git -C up worktree add -q ../co", "co"),
    "worktree inside": ("git -C up worktree add -q .trees/co", "up/.trees/co"),
    "submodule": (SUPER, "super/libs/sub"),
    "superproject": (SUPER, "super"),
    "separate": ("git clone -q --separate-git-dir store up co", "co"),
    "shared": ("git clone -q --shared up co", "co"),
    "shared twice": ("git clone -q --shared up mid; git clone -q --shared mid co", "co"),
    "stale reference": (
        "git clone -q --mirror up mirror; git -C up commit -q --allow-empty -m newer\n"
        "git clone -q --reference mirror file://$PWD/up co",
        "co",
    ),
    "bare with worktrees": (
        "git clone -q --bare up all/.bare; echo 'gitdir: ./.bare' >all/.git\n"
        "git -C all worktree add -q co",
        "all/co",
    ),
    "link": ("git clone -q up co; mv co/.git store; ln -s ../store co/.git", "co"),
}
IN_AN_IMAGE = ("clone", "worktree", "submodule", "separate", "shared", "link")
COMMIT = (
    'test -z "$(git status --porcelain)"; git log -p >/dev/null; echo two >new; '
    "git add new; git commit -qm inside\n"
)
GUARDED = (
    "d=$(git rev-parse --git-common-dir)\n"
    + fails("echo x >$d/hooks/pre-commit", "mv $d/hooks $d/old")
    + "git config core.fsmonitor planted\n"
)


def assert_unchanged(user):
    assert user.host("grep -rl --include=config planted ~ || true") == ""


def checkout(user, kind):
    script, folder = CHECKOUTS[kind]
    user.host(UPSTREAM + script, cwd=user.home)
    return user.home / folder


def assert_committed(user, folder):
    assert_unchanged(user)
    assert (
        user.host("git log -1 --format='%s %an'; git status --porcelain", cwd=folder)
        == "inside Tester\n"
    )
    user.host("git fsck", cwd=folder)


@pytest.mark.parametrize("kind", CHECKOUTS)
def test_a_commit_works_and_hooks_and_config_do_not_change(user, kind):
    folder = checkout(user, kind)
    done = user.run(COMMIT + GUARDED + f"test ! -e {user.home}/up/file", cwd=folder)
    assert done.stderr.count("\n") == 1
    assert "core.fsmonitor" in done.stderr
    assert_committed(user, folder)


@pytest.mark.parametrize("kind", IN_AN_IMAGE)
def test_a_commit_works_in_an_image(user, debian, kind):
    folder = checkout(user, kind)
    user.run(COMMIT + GUARDED, "--image", debian, cwd=folder)
    assert_committed(user, folder)


@pytest.mark.parametrize("options", ["", "--separate-git-dir ../store"])
def test_the_first_commit_of_a_new_repository_works(user, options):
    user.host(f"git init -q {options}")
    user.run("echo a >new; git add new; git commit -qm inside\n" + GUARDED)
    assert_committed(user, user.project)


def test_a_subfolder_sees_its_repository_only_through_workspace(user):
    part = checkout(user, "clone") / "part"
    user.run(user.hidden("git status", "cat ../file", cwd=part), cwd=part)
    user.run(COMMIT + GUARDED, "--workspace", "..", cwd=part)
    assert (part / "new").exists()
    assert_committed(user, part)


def test_a_repository_made_in_a_subfolder_is_left_alone(user):
    part = checkout(user, "clone") / "part"
    assert user.run("git init -q", cwd=part).stderr == ""
    assert (part / ".git/HEAD").exists()


def test_a_superproject_guards_its_submodules(user):
    folder = checkout(user, "superproject")
    user.run(
        "cd libs/sub\n"
        + COMMIT
        + GUARDED
        + fails("echo >.git", "mv $d $d.old")
        + "mv ${d%/*} ${d%/*}.old; mkdir -p $d; echo planted >$d/config",
        cwd=folder,
    )
    assert_committed(user, folder / "libs/sub")


def test_repositories_below_the_workspace_and_in_rw_folders_are_guarded(user):
    user.host("git init -q a/b/c; git init -q --bare bare.git; git init -q ~/other")
    script = "".join(f"(cd {d}\n{GUARDED})\n" for d in ("a/b/c", "bare.git", user.home / "other"))
    user.run(script, "--rw", user.home / "other")
    assert_unchanged(user)


def test_an_alias_has_the_same_guards(user):
    user.host("git init -q")
    script = "cd /app\n" + GUARDED + fails("mv .git old", "touch /hooks/x")
    script += "git config --file /meta/config core.pager planted"
    user.run(script, "--alias", "/app=.", "--alias", "/meta=.git", "--alias", "/hooks=.git/hooks")
    assert_unchanged(user)


def test_whatever_the_config_leads_to_is_read_only(user):
    user.host(
        "git init -q; mkdir -p .husky/_ conf tools; "
        "touch .husky/pre-commit conf/shared tools/check\n"
        "git config core.hooksPath .husky/_; git config include.path ../conf/shared\n"
        "ln -s ../../tools/check .git/hooks/pre-push"
    )
    before = tree(user.project)
    user.run(
        fails(
            "echo x >.husky/pre-commit",
            "touch .husky/_/x",
            "mv .husky h",
            "echo x >conf/shared",
            "mv conf c",
            "echo x >tools/check",
            "mv tools t",
            "mv .git g",
        )
    )
    assert tree(user.project) == before


def test_hooks_of_the_checkout_around_the_workspace_are_read_only(user):
    user.host("git init -q; mkdir -p web/hooks; git config core.hooksPath web/hooks")
    user.run("touch fine\n" + fails("touch hooks/pre-commit"), cwd=user.project / "web")


def test_what_git_would_obey_is_set_aside_if_it_appears(user):
    user.host("git init -q; git config core.hooksPath hooks; git config include.path ../local")
    names = [".git/commondir", ".git/config.worktree", ".git/objects/info/alternates", "local"]
    done = user.run(f"mkdir hooks; echo x | tee hooks/pre-commit {' '.join(names)}")
    for name in [*names, "hooks"]:
        assert not (user.project / name).exists()
    for name in ("local", "hooks"):
        assert f"{name} appeared while the sandbox ran" in done.stderr
    assert ".git/commondir was not changed on the host" in done.stderr


def test_a_replaced_git_link_is_put_back(user):
    folder = checkout(user, "link")
    assert "is back" in user.run("rm .git; git init -q", cwd=folder).stderr
    assert os.readlink(folder / ".git") == "../store"


def test_missing_hooks_cannot_be_made_and_nothing_is_left_in_their_place(user):
    user.host("git init -q --template=")
    before = tree(user.project)
    user.run(fails("mkdir -p .git/hooks && touch .git/hooks/pre-commit"))
    assert tree(user.project) == before


def test_other_worktrees_survive_a_prune(user):
    folder = checkout(user, "worktree")
    user.run("git worktree prune 2>/dev/null || true", cwd=user.home / "up")
    user.host("git status", cwd=folder)


@pytest.mark.parametrize(
    "damage",
    [
        "mv .git/HEAD .git/refs .",
        "echo ../absent >.git/commondir",
        "chmod 0 .git",
        "chmod 100 .",
        "chmod 0 .git/modules",
    ],
)
def test_damage_from_one_run_does_not_unguard_the_next(user, damage):
    folder = checkout(user, "superproject")
    user.host(damage, cwd=folder)
    script = "chmod 755 . .git .git/modules 2>/dev/null || true\n"
    script += "for d in .git .git/modules/libs/sub; do\n"
    script += "git config --file $d/config core.pager planted 2>/dev/null || true; done; echo ran"
    assert user.run(script, cwd=folder).stdout == "ran\n"
    user.host("chmod 755 . .git .git/modules", cwd=folder)
    assert_unchanged(user)


FORGERIES = {
    "gitdir": "echo gitdir: ~/up/.git >.git",
    "link": "ln -s ~/up/.git .git",
    "worktree": "git -C ~/up worktree add -q ../co; cp ~/co/.git .git",
    "commondir": "git init -q; echo ~/up/.git >.git/commondir; echo $PWD/.git >.git/gitdir",
    "separate": "git clone -q --separate-git-dir ~/store ~/up ~/co; cp -a ~/co/. .",
    "empty bare": "git init -q --bare ~/store; echo gitdir: ~/store >.git",
    "alternates": (
        "git init -q; git commit -q --allow-empty -m own; "
        "echo ~/up/.git/objects >.git/objects/info/alternates"
    ),
    "alternates with linked refs": (
        "git init -q; echo ~/up/.git/objects >.git/objects/info/alternates\n"
        "ln -s ~/up/.git/refs/heads/main .git/refs/heads/main"
    ),
    "alternates with a well-known object": (
        "git init -q; echo ~/up/.git/objects >.git/objects/info/alternates\n"
        "git hash-object ~/up/file >.git/refs/tags/known"
    ),
}


@pytest.mark.parametrize("kind", FORGERIES)
def test_a_forged_pointer_reaches_nothing(user, kind):
    user.host(UPSTREAM, cwd=user.home)
    user.host(FORGERIES[kind])
    (user.home / "store").mkdir(exist_ok=True)
    assert "so git cannot reach it" in user.run(user.hidden("ls ~/up", "ls ~/store")).stderr
