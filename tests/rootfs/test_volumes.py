"""`pinfold run -v`. tests/contract has what holds on a server too."""

import json
import os
import signal

import pytest

from pinfold import InvalidError, Sandbox
from pinfold.host.keeper_client import ids
from pinfold.host.state import state_dir
from pinfold.rootfs.volumes import Volumes, beneath
from tests.cli.rig import fails, tree, write
from tests.sandbox.rig import output
from tests.support import eventually, need, need_program


def users(user, name):
    listed = json.loads(user.pinfold("volume", "ls", "--json").stdout)
    return next(each["users"] for each in listed if each["name"] == name)


def test_a_named_volume_is_the_one_that_the_command_manages(user):
    write(user.home / "seed/f", "seeded")
    user.pinfold("volume", "create", "My_data.1", "--from", user.home / "seed")
    with user.start("cat /data/f; echo; sleep 600", "-v", "My_data.1:/data") as run:
        assert run.stdout.readline() == "seeded\n"
        Volumes(state_dir()).keep_only([])  # As a server does when it starts.
        assert len(users(user, "My_data.1")) == 1
        assert "in use" in user.pinfold("volume", "rm", "My_data.1", status=125).stderr
        run.send_signal(signal.SIGKILL)
    eventually(lambda: users(user, "My_data.1") == [])
    user.pinfold("volume", "rm", "My_data.1")
    assert user.run("ls /data", "--volume=My_data.1:/data").stdout == ""


def test_a_named_volume_keeps_its_owners(busybox):
    need(ids().count > 1, "there are no subordinate ids")
    for command in ("touch /data/f; chown 33:34 /data/f", "true"):
        with Sandbox(image=busybox, volumes=["owned:/data"]) as box:
            assert output(box, f"{command}; stat -c %u:%g /data/f") == "33:34\n"


@pytest.mark.parametrize("source", ["~/other", "."])
def test_a_repository_is_guarded_at_a_volumes_target(user, source):
    need_program("git")
    folder = user.project if source == "." else user.home / "other"
    user.host(f"git init -q {folder}")
    script = "cd /repo; touch f; git add f; git commit -qm inside\n"
    script += "git config core.fsmonitor planted || true; echo >.git/hooks/pre-commit || true"
    user.run(script, "-v", f"{source}:/repo")
    assert user.host(f"git -C {folder} log --format=%s") == "inside\n"
    assert "planted" not in (folder / ".git/config").read_text()
    assert not (folder / ".git/hooks/pre-commit").exists()


def test_a_read_only_path_stays_so_through_a_volume(user):
    write(user.project / "conf/policy", "kept")
    script = "echo >/again/free\n" + fails("echo >/again/conf/policy", "mv /again/conf /again/c")
    user.run(script, "--ro", "conf/policy", "-v", ".:/again")
    assert tree(user.project) == {"conf": False, "conf/policy": b"kept", "free": b"\n"}
    assert "both read-only and writable" in user.refused("--ro", "conf", "-v", "./conf:/c")


def test_a_read_only_volume_does_not_protect_its_source(user):
    write(user.project / "conf/f", "old")
    user.run("echo new >conf/f\n" + fails("touch /conf/g"), "--apply", "-v", "./conf:/conf:ro")
    assert tree(user.project / "conf") == {"f": b"new\n"}


@pytest.mark.parametrize("source", ["./out", "./out/new"])
@pytest.mark.parametrize("leads_to", ["../private", "inner"])
def test_a_link_that_a_sandbox_could_have_made_is_not_followed(user, source, leads_to):
    (user.project / leads_to).mkdir()
    (user.project / "out").symlink_to(leads_to)
    assert "through a link" in user.refused("-v", f"{source}:/out")
    assert os.listdir(user.project / leads_to) == []
    user.run("touch /out/f", "-v", f"./{leads_to}:/out")


def test_the_state_directory_is_hidden_in_a_volume(user):
    own = {"PINFOLD_HOME": user.home / "data/state"}
    write(user.home / "data/f", "")
    for mode in ("ro", "rw"):
        seen = user.run("ls /data /data/state", "-v", f"../data:/data:{mode}", env=own).stdout
        assert seen.split() == ["/data:", "f", "state", "/data/state:"]


def test_no_volume_gets_around_a_review_or_hides_the_workspace(user):
    for source in (".", "./sub", ".."):
        assert "review" in user.refused("--review", "-v", f"{source}:/x")
    assert "is the workspace" in user.refused("-v", f"cache:{user.project}")
    assert "volumes cannot" in user.refused("--filesystem", "host", "-v", "cache:/x")
    assert tree(user.project) == {}
    user.run("touch /x/f", "--review", "-v", "../beside:/x")
    user.run("touch f", "-v", f".:{user.project}")


def test_a_volume_in_the_workspace_leaves_no_mount_point_behind(user):
    flags = "-v", f"modules:{user.project}/node_modules"
    user.run("echo kept >node_modules/f", *flags)
    assert tree(user.project) == {}
    assert user.run("cat node_modules/f", *flags).stdout == "kept\n"


def test_a_volume_in_pinfold_toml_needs_trust_and_starts_from_the_file(user):
    write(user.home / "data/f", "shared")
    write(user.project / "pinfold.toml", 'volume = ["../data:/data:ro"]')
    assert "with volume" in user.refused()
    user.pinfold("trust")
    flags = "--workspace", user.project, "-v", "extra:/extra"
    assert user.run("cat /data/f; ls /extra", *flags, cwd=user.tmp).stdout == "shared"


def test_a_config_file_that_a_volume_can_write_needs_trust(user):
    config = write(user.home / "conf/p.toml", 'env = ["LANG"]')
    user.run("true", "--config", config, "-v", "../conf:/conf:ro")
    assert "not trusted" in user.refused("--config", config, "-v", "../conf:/conf")


def test_a_volume_whose_directory_is_missing_says_so_without_its_path(tmp_path):
    with pytest.raises(InvalidError, match=r"^cannot mount the volume's own directory on the host"):
        beneath(str(tmp_path / "absent"), "", False, None)
    assert beneath(str(tmp_path), "", False, None) == str(tmp_path)
