"""`pinfold setup`, on a machine with systemd and AppArmor that is made to be like Ubuntu.

Ubuntu's restriction is a patch that Debian's kernel lacks. In its place the user runs under a
profile that allows everything but making a user namespace, and Ubuntu's switch is a plain file.
`bwrap-userns-restrict` is the real profile. The tests are one story, and run in order.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.machines.guest import Account, _only_in_the_guest  # noqa: F401
from tests.support import cache_folder

REPO = Path(__file__).parents[2]
RESTRICTED = """
abi <abi/4.0>,
profile restricted flags=(attach_disconnected, mediate_deleted) {
  deny userns,
  capability, network, mount, umount, pivot_root, signal, ptrace, unix, mqueue,
  file rwlkm /{,**},
  file pix /**,
}
"""
# The second /proc is there because the kernel mounts a new one only while some old one is whole.
LIKE_UBUNTU = r"""
mkdir -p /run/proc /run/kernel /etc/apparmor.d /usr/local/sbin /etc/systemd/system/user@.service.d
mount -t proc proc /run/proc
ln -s /run/proc/sys/kernel/* /run/kernel/
cp --remove-destination /run/proc/sys/kernel/overflow?id /run/kernel/
echo 1 >/run/kernel/apparmor_restrict_unprivileged_userns
mount --bind /run/kernel /proc/sys/kernel
cp -r "$0"/etc/apparmor.d/{abi,tunables} /etc/apparmor.d/
ln -s "$0/apparmor_parser" /usr/local/sbin/

printf '[Service]\nDelegate=\nDelegate=memory pids\n' >/etc/systemd/system/user@.service.d/old.conf
systemctl daemon-reload
printf neighbour:100000:65536 | tee /etc/subuid >/etc/subgid

dpkg-deb --fsys-tarfile "$0/packages/sudo.deb" | tar -xC / --keep-directory-symlink
echo 'someone ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers
echo '127.0.0.1 vm' >>/etc/hosts
rm -rf /etc/apt/{sources.list.d,apt.conf.d,preferences.d}/* /var/lib/apt/lists/*
echo "deb [trusted=yes] file:$0/packages ./" >/etc/apt/sources.list
"""
# As scripts/pinfold leaves it once pip has run, which needs a network.
INSTALLED = r"""
source "$0/scripts/setup.sh"
mkdir -p "$venv/bin"
ln -s "$1" "$venv/bin/python"
printf '#!/bin/sh\nexec %s -m pinfold "$@"\n' "$1" >"$venv/bin/pinfold"
chmod +x "$venv/bin/pinfold"
touch -d tomorrow "$venv/.installed-"
"""
OLD_PROFILE = """
abi <abi/4.0>,
profile pinfold-bwrap /usr/{,local/}bin/bwrap flags=(unconfined) {
  userns,
}
"""
ENTER = 'echo "exec restricted" >/proc/self/attr/apparmor/exec; exec env "$@"'
IN_IMAGE = ["--image", "test-busybox", "--", "sh", "-ec", "touch /f; chown 33 /f; stat -c %u /f"]
LIMITS = ["--memory", "256Mi", "--cpus", "1", "--pids", "64"]


def administer(script, *arguments, **options):
    env = {"PATH": "/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"}
    subprocess.run(["bash", "-ec", script, *arguments], check=True, env=env, text=True, **options)


def changes():
    """All that setup may leave on the machine."""
    folders = ("etc/apparmor.d", "usr/local/libexec", "var/lib")
    found = [p for f in folders for p in Path("/", f).glob("*") if "pinfold" in p.name]
    found += [*Path("/etc/systemd/system").glob("user@4*"), *Path("/var/lib").glob("*/linger/*")]
    loaded = Path("/sys/kernel/security/apparmor/profiles").read_text().split()
    rows = [row for kind in ("uid", "gid") for row in Path(f"/etc/sub{kind}").read_text().split()]
    ours = [name for name in loaded if "pinfold" in name]
    return sorted(map(str, found)) + ours + [row for row in rows if row != "neighbour:100000:65536"]


def troubles(findings):
    return {name: f["status"] for name, f in findings.items() if f["status"] != "ok"}


def label_under_bubblewrap(user):
    show = ["cat", "/proc/self/attr/apparmor/current"]
    return user.call("bwrap", "--unshare-user", "--ro-bind", "/", "/", *show).stdout


@pytest.fixture(scope="module")
def user():
    account = Account("someone", subordinate_ids=False)
    administer(LIKE_UBUNTU, cache_folder() / "apparmor")
    administer("apparmor_parser -r", input=RESTRICTED)
    account.wrapper = ["sh", "-ec", ENTER, "-"]
    return account


def test_nothing_changes_unless_the_user_agrees(user):
    assert "Run `pinfold setup`." in user.pinfold("run", "--", "true", status=125).stderr
    shown = user.pinfold("setup", status=125).stdout
    assert all(f"{step}: " in shown for step in ("Subordinate ids", "AppArmor", "Cgroups"))
    assert changes() == []


def test_the_readmes_one_command_is_enough_for_images_and_limits(user):
    user.call("bash", "-ec", INSTALLED, REPO, sys.executable)
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"y\n")
    script = [REPO / "scripts/pinfold", "run", *LIMITS, "--", "echo", "started"]
    done = user.call("setsid", "-wc", "sh", "-c", '"$@" </dev/null', "-", *script, stdin=terminal)
    assert done.stdout == "started\n"
    assert "This machine is ready." in done.stderr
    assert changes().count("42000:165536:65536") == 2
    user.import_image()
    assert user.call(REPO / "scripts/pinfold", "run", *LIMITS, *IN_IMAGE).stdout == "33\n"


def test_no_other_program_user_or_sandbox_gains_user_namespaces(user):
    script, unshare = "/usr/local/libexec/pinfold/42000/python", ["unshare", "--user", "true"]
    user.call(script, *unshare)
    user.call(*unshare, status=1)
    user.call(sys.executable, "-ISc", f"import os; os.execvp('unshare', {unshare})", status=1)
    user.pinfold("run", "--", *unshare, status=1)
    other = Account("other", 42001, subordinate_ids=False)
    other.wrapper = user.wrapper
    other.call(script, *unshare, status=126)
    for bwrap in ("/usr/bin/bwrap", "/usr/local/libexec/pinfold/42000/bwrap"):
        for account in (user, other):
            account.call(bwrap, "--unshare-user", "--ro-bind", "/", "/", "true", status=1)


@pytest.fixture(scope="module")
def _like_25_04(user):
    (profile,) = (cache_folder() / "apparmor").rglob("bwrap-userns-restrict")
    administer('apparmor_parser -r "$0"', profile)


def test_the_distributions_profile_takes_nothing_and_stays_in_force(user, _like_25_04):
    assert "unpriv_bwrap" in label_under_bubblewrap(user)
    assert troubles(user.doctor()) == {}


def test_undo_leaves_the_machine_as_it_was(user):
    user.pinfold("setup", "--undo", "--yes")
    assert changes() == []
    assert Path("/etc/subuid").read_text().split() == ["neighbour:100000:65536"]


def test_doctor_and_a_failed_start_name_that_profile_and_setup_mends_it_for_root(_like_25_04):
    root = Account("root")
    root.import_image()
    assert "Run `pinfold setup`." in root.pinfold("run", *IN_IMAGE, status=125).stderr
    found = troubles(root.doctor(status=None))
    assert (found["AppArmor"], found["images"]) == ("warning", "warning")
    root.pinfold("setup", "--yes")
    assert root.pinfold("run", *IN_IMAGE).stdout == "33\n"


def test_a_running_manager_gets_its_controllers_and_an_earlier_profile_goes(user):
    Path("/etc/apparmor.d/pinfold-bwrap").write_text(OLD_PROFILE)
    administer("apparmor_parser -r /etc/apparmor.d/pinfold-bwrap")
    administer("loginctl enable-linger 42000; systemctl restart user@42000.service")
    assert (
        "`cpu` controller is not delegated"
        in user.pinfold("run", *LIMITS, "true", status=125).stderr
    )
    administer(user.pinfold("setup", "--print").stdout)
    assert not [change for change in changes() if "pinfold-bwrap" in change]
    assert "unpriv_bwrap" in label_under_bubblewrap(user)
    assert user.pinfold("run", *LIMITS, *IN_IMAGE).stdout == "33\n"


def test_missing_packages_are_installed(user):
    administer("rm -f /var/lib/man-db/auto-update; dpkg -r --force-depends bubblewrap uidmap")
    assert "Install bubblewrap uidmap." in user.pinfold("setup", "--yes").stdout
    assert user.pinfold("run", *IN_IMAGE).stdout == "33\n"
