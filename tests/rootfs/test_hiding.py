import os
import warnings

import pytest

from pinfold import PinfoldWarning, Sandbox
from tests.cli.rig import fails, tree, write
from tests.sandbox.rig import output, refused
from tests.support import eventually

SEARCH = "grep -rs canary {} | wc -l"


@pytest.fixture
def project(user):
    write(user.project / ".env", "canary\n")
    write(user.project / "conf/keys/one", "canary\n")
    return user.project


@pytest.mark.parametrize("flags", [[], ["--apply"], ["--image", "test-busybox"]])
def test_a_hidden_path_is_empty_in_every_view_and_stays_as_it_is(user, project, busybox, flags):
    flags = [*flags, "--alias", "/app=.", "-v", "./conf:/conf:ro", "-v", "./conf/keys/one:/one:ro"]
    before, search = tree(project), SEARCH.format(". /app /conf /one")
    assert user.run(search, *flags).stdout.strip() == "6"
    attempts = "echo x >.env", "rm .env", "mv .env x", "touch conf/keys/x", "mv conf/keys x"
    script = fails(*attempts) + f"ln .env link || true; (mv conf c && rm -r c) || true; {search}"
    hidden = user.run(script, *flags, "--hide", ".env", "--hide", "conf/keys")
    assert hidden.stdout.strip() == "0"
    assert before.items() <= tree(project).items()


def test_a_link_hides_what_it_leads_to(user, project):
    (project / "link").symlink_to("conf/keys/one")
    assert user.run("cat link conf/keys/one; rm link", "--hide", "link").stdout == ""
    assert (project / "link").read_text() == "canary\n"


def test_a_path_that_cannot_be_hidden_is_refused_and_a_missing_one_is_named(user, project):
    user.host("git init -q")
    assert "not in the workspace" in user.refused("--hide", "..")
    assert "not in the workspace" in user.refused("--hide", ".")
    assert "git directory" in user.refused("--hide", ".git/config")
    assert "hide cannot be used" in user.refused("--hide", ".env", "--filesystem", "host")
    assert ".evn: the host has no such path" in user.run("true", "--hide", ".evn").stderr
    with refused("invalid_argument", match="needs a workspace"):
        Sandbox(hide=[".env"])


@pytest.mark.parametrize("image", [None, "test-busybox"])
def test_a_path_that_the_host_replaces_is_covered_again(project, busybox, image):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        box = Sandbox(project, hide=[".env", "conf/keys", "later"], image=image)
    with pytest.warns(PinfoldWarning, match="was made or replaced") as said, box:
        os.rename(write(project / "new", "canary\n"), project / ".env")
        write(project / "later", "canary\n")
        os.rename(project / "conf/keys", project / "conf/old")
        write(project / "conf/keys/two", "canary\n")
        eventually(lambda: output(box, SEARCH.format(".")).strip() == "0")
        assert not box.run("echo x >.env").ok
    assert len(said) == 3
    assert (project / ".env").read_text() == "canary\n"


def test_no_fork_or_snapshot_has_it_and_a_rollback_leaves_it(project):
    with Sandbox(project, hide=[".env"]) as box:
        snapshot = box.snapshot()
        with box.fork() as fork, Sandbox(snapshot=snapshot) as later:
            for other in (fork, later):
                assert output(other, "grep -rl canary .") == "./conf/keys/one\n"
        (project / ".env").write_text("edited\n")
        assert box.changes() == box.changes(snapshot) == []
        box.rollback(snapshot)
        assert box.files.read(".env") == b""
        snapshot.delete()
    assert (project / ".env").read_text() == "edited\n"
