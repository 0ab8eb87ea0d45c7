import pytest

from tests.cli.rig import write


@pytest.fixture
def own(user):
    return user.home / ".config/pinfold/config.toml"


def test_the_users_file_is_beneath_the_projects_and_needs_no_trust(user, own):
    write(user.home / "data", "shared\n")
    write(user.project / ".env", "canary\n")
    write(own, '\ufeffro = ["~/data"]\r\nhide = [".env", "absent"]\r\nenv = ["A=own", "B=own"]\r\n')
    write(user.project / "pinfold.toml", 'env = ["B=project"]')
    done = user.run("cat ../data .env; echo $A $B")
    assert (done.stdout, done.stderr) == ("shared\nown project\n", "")
    assert user.run("cat .env; echo $A", "--no-config").stdout == "canary\n\n"
    write(own, 'memory = "lots"')
    assert "config.toml: memory" in user.refused()


def test_an_untrusted_project_cannot_undo_the_users_restriction(user, own):
    write(own, "review = true")
    write(user.project / "pinfold.toml", "review = false")
    user.run("touch made")
    assert not (user.project / "made").exists()
    user.pinfold("trust")
    user.run("touch made")
    assert (user.project / "made").exists()


def test_the_users_file_needs_trust_where_the_command_can_write_it(user, own):
    own.parent.mkdir(parents=True)
    own.symlink_to(write(user.project / "dotfile", "userns = false\nenv = ['HOME']"))
    assert f"`pinfold trust {own}`" in user.refused()
    user.pinfold("trust", own)
    user.run("true")


def test_trust_covers_the_repositorys_worktrees_and_no_checkout_that_claims_to_be_one(user):
    config = write(user.project / "pinfold.toml", "env = ['HOME']")
    user.host("git init -q; git add .; git commit -qm first; git worktree add -q ../linked")
    user.host("cp -r ../linked ../forged")
    assert "pinfold trust" in user.refused(cwd=user.home / "linked")
    user.pinfold("trust")
    user.run("true", cwd=user.home / "linked")
    assert "pinfold trust" in user.refused(cwd=user.home / "forged")
    write(user.home / "linked/pinfold.toml", config.read_text() + "\n")
    assert "pinfold trust" in user.refused(cwd=user.home / "linked")
    user.pinfold("trust", "--revoke", cwd=user.home / "linked")
    assert "pinfold trust" in user.refused()
