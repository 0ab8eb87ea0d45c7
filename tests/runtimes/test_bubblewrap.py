import subprocess

import pytest

from pinfold import Sandbox
from pinfold.host.cgroups.group import Cgroup
from pinfold.host.ids import _swapped
from pinfold.host.keeper_client import KeeperClient
from pinfold.rootfs import sysfs
from pinfold.rootfs.mount import from_row
from pinfold.runtimes import bubblewrap

# What `bwrap --help` lists in version 0.6, the one in Ubuntu 22.04, less what has no use here.
OLDEST = """
    --args --unshare-user --unshare-ipc --unshare-pid --unshare-net --unshare-uts
    --unshare-cgroup-try --uid --gid --hostname --chdir --bind --dev-bind --ro-bind --remount-ro
    --proc --dev --tmpfs --dir --file --ro-bind-data --symlink --seccomp --info-fd
    --die-with-parent --as-pid-1 --cap-add --cap-drop --perms
"""


@pytest.mark.parametrize("root", ["host", "image"])
def test_only_options_that_the_oldest_supported_bubblewrap_has_are_used(
    root, busybox, tmp_path, monkeypatch
):
    subprocess.run(["git", "init", "-q", "--template=", tmp_path], check=True)
    asked, ask = [], KeeperClient.ask
    monkeypatch.setattr(KeeperClient, "ask", lambda *args: asked.append(args[1]) or ask(*args))
    Sandbox(tmp_path, image=busybox if root == "image" else None).close()
    [plan] = [request[1] for request in asked if request[0] == "launch"]
    mounts = sysfs.expand([from_row(row) for row in plan["mounts"]], Cgroup(0, {}), False, False)
    words = bubblewrap.mounting(mounts, lambda _: 3, plan["image"])
    words += bubblewrap.confining(plan, plan["capabilities"], 3, 4)
    options = {word for word in words if word.startswith("--")}
    assert {"--unshare-net", "--unshare-pid", "--cap-drop"} <= options <= set(OLDEST.split())


def test_swapping_exchanges_two_ids_and_leaves_the_rest():
    def table(extents):
        return {a + n: b + n for a, b, count in extents for n in range(count)}

    usual = [(0, 1000, 1), (1, 100000, 65535)]
    for other in (1, 33, 65535):
        assert table(_swapped(usual, other)) == table(usual) | {0: 99999 + other, other: 1000}


def test_an_images_preload_list_does_not_reach_execd(debian):
    with Sandbox(image=debian) as box:
        library = box.run("ls /usr/lib/*/libpcre2-8.so.0").stdout.strip()
        box.rootfs.write("/etc/ld.so.preload", library)
        with box.fork() as fork:
            assert "libpcre2" in fork.run("cat /proc/self/maps").stdout
            pid = fork._twin._handle.instance.machine.pid
            with open(f"/proc/{pid}/maps") as maps:
                mapped = maps.read()
    assert "libc" in mapped
    assert "libpcre2" not in mapped
