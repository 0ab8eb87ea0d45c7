"""What an image gains in order to be like a container, and what that does not open."""

import os
import sys

import pytest

from pinfold import PinfoldWarning, Sandbox
from pinfold.host.keeper_client import ids
from tests.sandbox.rig import output
from tests.support import need_program

SETUID = "cp /usr/bin/id /usr/local/bin/id-root; chmod 4755 /usr/local/bin/id-root"
RENAME = ["python3", "-c", "import os, sys; os.rename(*sys.argv[1:])"]


@pytest.fixture(autouse=True)
def own_launcher(request):
    if request.config.getoption("runtime") != "namespaces":
        pytest.skip("only the default runtime gives an image these")


@pytest.fixture
def many_ids():
    if ids().count == 1:
        pytest.skip("without subordinate ids, users are emulated")


def mount_options(box, place):
    rows = (line.split() for line in output(box, "cat /proc/self/mountinfo").splitlines())
    return set([row[5] for row in rows if row[4] == place][-1].split(","))


@pytest.mark.parametrize("forbidden", [False, True])
def test_a_setuid_program_gives_the_sandboxs_root_unless_that_is_forbidden(
    debian, many_ids, forbidden
):
    with Sandbox(image=debian, no_new_privileges=forbidden) as box:
        output(box, SETUID)
        assert output(box, "id-root -u", user="nobody") == ("65534\n" if forbidden else "0\n")
        assert output(box, "stat -c %u /proc/sys/kernel") == "65534\n"  # The host's root.


def test_host_folders_and_volumes_give_no_privilege(debian, many_ids, tmp_path):
    (shown := tmp_path / "shown").mkdir()
    (workspace := tmp_path / "workspace").mkdir()
    volumes = ["privileges:/volume", f"{shown}:/shown:ro"]
    with Sandbox(workspace, image=debian, volumes=volumes) as box:
        for place in ("/workspace", "/volume", "/shown", "/dev/shm"):
            assert {"nosuid", "nodev"} <= mount_options(box, place), place
        assert "nosuid" not in mount_options(box, "/") and "nodev" in mount_options(box, "/")


def test_the_cgroup_view_has_this_sandboxs_limit_and_no_other_and_is_read_only(debian):
    limit = "cd /sys/fs/cgroup; ls memory.max memory/memory.limit_in_bytes 2>/dev/null; :"
    with Sandbox(image=debian, memory="300Mi"), Sandbox(image=debian, memory="400Mi") as box:
        path = "/sys/fs/cgroup/" + output(box, limit).strip()
        assert output(box, f"cat {path}") == f"{400 << 20}\n"
        assert output(box, f"find /sys/fs/cgroup/ -name {os.path.basename(path)}") == path + "\n"
        assert "Read-only" in box.run(f"echo {1 << 40} >{path}").stderr
        assert "Read-only" in box.run(f"mkdir {os.path.dirname(path)}/below").stderr


def test_a_folder_of_the_image_or_of_a_forks_parent_is_renamed(debian):
    with Sandbox(image=debian) as box:
        listing = "find . -printf '%p %m %U %T@\\n' -type f -exec cksum {} + | sort"
        before = output(box, listing, cwd="/etc/apt")
        output(box, [*RENAME, "/etc/apt", "/etc/moved"])
        assert output(box, listing, cwd="/etc/moved") == before
        output(box, "git init -q; mkdir -p src/deep; echo kept >src/deep/f; git add .; mkdir other")
        with box.fork() as fork:
            output(fork, "git mv src lib")
            fork.files.move("other", "another")
            assert output(fork, "cat lib/deep/f; ls; ls /etc/apt 2>&1 | grep -c No") == (
                "kept\nanother\nlib\n1\n"
            )
        assert output(box, "ls") == "other\nsrc\n"


def test_a_folder_is_renamed_under_review(user):
    user.host("git init -q; mkdir src; echo kept >src/f; git add .; git commit -qm First")
    user.run("git mv src lib", "--apply")
    assert user.host("git status --short; cat lib/f") == "R  src/f -> lib/f\nkept\n"


def test_bubblewrap_names_what_an_image_then_lacks(busybox, recwarn):
    with Sandbox(image=busybox, runtime="bubblewrap", no_new_privileges=True):
        assert not [each for each in recwarn if "bubblewrap" in str(each.message)]
    with pytest.warns(PinfoldWarning, match="no setuid programs such as sudo"):
        Sandbox(image=busybox, runtime="bubblewrap").close()


def test_a_sandbox_with_userns_cannot_raise_its_limit():
    raising = "mount -t cgroup -o pids x /tmp || mount -t cgroup2 x /tmp; echo 500 >/tmp/pids.max"
    forks = "import os\nfor _ in range(99):\n if not os.fork(): os._exit(0)"
    with Sandbox(userns=True, pids=50) as box:
        box.run([need_program("unshare"), "-UrmC", "sh", "-c", raising])
        done = box.run([sys.executable, "-c", forks])
        assert done.cause == "too_many_processes" or "BlockingIOError" in done.stderr


def test_what_the_host_mounts_later_stays_outside(user):
    (late := user.home / "shown/late").mkdir(parents=True)
    script = f"""
    mount --make-rshared /; mkfifo started go
    pinfold run --ro {late.parent} -- sh -c 'echo >started; cat go; touch {late}/canary' &
    cat started; mount -t tmpfs x {late}; echo >go; wait; ls {late}"""
    own = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    env = {"PINFOLD_HOME": user.tmp / "state"}
    done = user.call("unshare", "--mount", *own, "sh", "-c", script, env=env)
    assert done.stdout.strip() == "" and "Read-only" in done.stderr
