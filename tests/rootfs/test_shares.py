import os
import pwd
import socket
import subprocess
import sys

import pytest

from pinfold.host.keeper_client import ids
from tests.cli.rig import fails, tree, write
from tests.support import need_program


def test_a_canary_file_variable_process_and_server_are_out_of_reach(user):
    canaries = [write(folder / "canary", "secret") for folder in (user.home, user.tmp)]
    (user.project / "link").symlink_to(canaries[0])
    with socket.create_server(("127.0.0.1", 0)) as server:
        dial = (
            f"{sys.executable} -c 'import socket; "
            f'socket.create_connection(("127.0.0.1", {server.getsockname()[1]}))\''
        )
        script = user.hidden(
            *(f"cat {path}" for path in canaries), "cat link", "cat ../canary", dial
        )
        script += f"{sys.executable} -c pass; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline || true"
        shown = user.run(script, env={"CANARY": "in-a-variable"}).stdout
    assert "HOME=" in shown
    assert "in-a-variable" not in shown
    assert "-m\0pinfold" not in shown


def test_the_environment_is_what_was_declared(user):
    flags = ["--env", "A=b=c", "--env", "EMPTY=", "--env", "PASSED"]
    done = user.pinfold("run", *flags, "env", env={"PASSED": "on", "OTHER": "x"})
    found = dict(line.split("=", 1) for line in done.stdout.splitlines())
    assert found.pop("PATH").endswith("/sbin")
    assert found == {
        "A": "b=c",
        "EMPTY": "",
        "PASSED": "on",
        "HOME": str(user.home),
        "LANG": "C.UTF-8",
    }
    assert "UNSET, which is not set" in user.refused("--env", "UNSET")
    assert "s3cr3t" not in user.refused("--env", "token-s3cr3t")


def test_the_root_is_fresh_and_only_the_workspace_lasts(user):
    before = tree(user.home)
    script = fails("touch /usr/x", "touch /x", "touch /etc/x")
    script += user.hidden("ls /etc/shadow", "ls /var/log")
    done = user.run(script + "whoami >/dev/null; touch /tmp/x ~/x; echo a >kept; pwd")
    assert done.stdout == f"{user.project}\n"
    assert tree(user.home) == before | {"project/kept": b"a\n"}
    assert tree(user.tmp) == {}


@pytest.mark.parametrize("flags", [[], ["--apply"], ["--image", "test-busybox"]])
def test_what_is_written_belongs_to_the_folders_owner(user, busybox, flags):
    if os.geteuid() == 0:
        os.chown(user.project, 4321, 8765)
    user.run("mkdir d; touch d/f; ln -s f d/l", *flags)
    paths = [user.project, *user.project.rglob("*")]
    assert len(paths) == 4
    assert len({(path.lstat().st_uid, path.lstat().st_gid) for path in paths}) == 1


def test_ro_and_rw_show_just_what_they_name(user):
    for name in ("data/a", "lone", "cache/b", "beside"):
        write(user.home / name, name + "\n")
    script = "cat ../data/a ../lone; echo new >../cache/b\n"
    script += fails("touch ../data/x", "echo >../lone") + user.hidden("cat ../beside")
    done = user.run(script, "--ro", "../data", "--ro=~/lone", "--rw", user.home / "cache")
    assert done.stdout == "data/a\nlone\n"
    assert (user.home / "cache/b").read_text() == "new\n"


@pytest.mark.parametrize("flags", [[], ["--apply"]])
def test_a_read_only_path_in_the_workspace_cannot_be_swapped(user, flags):
    kept = write(user.project / "a/b/kept", "original")
    script = (
        "touch a/b/free; echo x >a/b/kept || true; "
        "mv a z && mkdir -p a/b && echo x >a/b/kept || true"
    )
    user.run(script, "--ro", kept, *flags)
    assert kept.read_text() == "original"
    assert [*user.project.glob("?/b/free")]


def test_a_read_only_workspace_can_have_a_writable_part(user):
    (user.project / "build").mkdir()
    user.run("touch build/out\n" + fails("touch source"), "--ro", ".", "--rw", "build")
    assert (user.project / "build/out").exists()


def test_a_home_that_is_given_lasts(user):
    (kept := user.home / "agent").mkdir()
    assert user.run("touch ~/notes; echo $HOME", "--home", kept).stdout == f"{kept}\n"
    assert (kept / "notes").exists()


def test_an_alias_is_the_same_folder_and_an_outside_one_needs_a_mapping(user):
    (outside := user.home / "outside").mkdir()
    assert "no mapping" in user.refused("--alias", f"/out={outside}")
    flags = ["--alias", "/app=.", "--alias", f"/out={outside}", "--rw", outside]
    user.run("touch /app/a /out/b; test -e a", *flags)
    assert (outside / "b").exists()


def test_a_workspace_may_have_any_name_and_be_reached_by_a_link(user):
    odd = user.home / "a b,c:d\né"
    odd.mkdir()
    (link := user.home / "link").symlink_to(odd)
    user.run(f"touch here {link}/there", "--workspace", link, "--apply")
    assert set(tree(odd)) == {"here", "there"}


def test_the_whole_host_can_be_shown_with_only_the_network_cut(user):
    write(user.home / "file", "seen\n")
    done = user.run("cat ../file; tail -n +3 /proc/net/dev | cut -d: -f1", "--filesystem", "host")
    assert done.stdout.split()[:2] == ["seen", "lo"]
    assert "eth0" not in done.stdout


def test_the_hosts_root_cannot_change_the_kernels_settings(user):
    """Most of them ask only for uid 0, and for no capability."""
    script = "cd /proc/sys; cat kernel/ostype; find kernel/core_pattern vm -type f -writable"
    assert user.run(script, "--filesystem", "host").stdout == "Linux\n"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--workspace", "/"], "/ cannot be the workspace"),
        (["--workspace", ".."], "holds your home directory"),
        (["--workspace", "../.."], "holds your home directory"),
        (["--workspace", ""], "workspace is empty"),
        (["--workspace", "absent"], "No such file"),
        (["--rw", "/"], "cannot be /"),
        (["--ro", "/proc/1"], "its own /proc"),
        (["--home", "../.gitconfig"], "not a directory"),
        (["--rw", "planted"], "a sandbox could have made"),
        (["--rw", "../cache", "--ro", "../cache/planted"], "a sandbox could have made"),
        (["--alias", "/app=planted"], "no mapping"),
        (["--alias", "/app"], "PATH=TARGET"),
        (["--alias", "app=."], "absolute path"),
        (["--filesystem", "workpace"], '"workspace" or "host"'),
    ],
)
def test_a_bad_share_is_refused(user, flags, said):
    for folder in (user.project, user.home / "cache"):
        folder.mkdir(exist_ok=True)
        (folder / "planted").symlink_to(user.tmp)
    assert said in user.refused(*flags)


def test_the_home_is_the_workspace_only_when_named_in_full(user):
    assert "holds your home" in user.refused(cwd=user.home)
    assert "/ cannot be" in user.refused(cwd="/")
    assert "system directory" in user.refused(cwd="/etc")
    user.run("touch ~/meant", "--workspace", user.home)
    assert (user.home / "meant").exists()


def test_a_home_is_known_by_its_owner_when_the_variable_says_otherwise(user):
    assert "is a home directory" in user.refused(cwd=pwd.getpwuid(os.geteuid()).pw_dir)


@pytest.mark.parametrize("flags", [[], ["--apply"]])
def test_the_state_directory_is_hidden_in_a_folder_that_holds_it(user, flags):
    state = user.project / "deep/state"
    script = 'test -z "$(ls deep/state)$(ls /app/state)"\n' + fails(
        "touch deep/state/x", "touch /app/state/x"
    )
    script += "mv deep moved 2>/dev/null || true"
    user.run(script, "--alias", "/app=deep", *flags, env={"PINFOLD_HOME": state})
    assert (state / "format").exists()


def test_where_root_cannot_shift_ids_it_warns_and_still_guards_the_kernel(tmp_path):
    if not ids().real_root:
        pytest.skip("only the host's root shifts ids")
    probe = "cat /proc/sys/kernel/ostype; find /proc/sys -type f -writable"
    # No kernel can shift ids on a ramfs.
    script = 'mount -t ramfs -o mode=700 none "$PWD" && cd "$PWD" && exec "$@"'
    pinfold = [sys.executable, "-m", "pinfold", "run", "--", "sh", "-c", probe]
    command = [need_program("unshare"), "--mount", "sh", "-c", script, "sh", *pinfold]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "runs as the host's root" in done.stderr
    assert done.stdout == "Linux\n"
