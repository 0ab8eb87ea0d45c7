"""A folder is swapped for a link while a sandbox starts, as another sandbox on it could do."""

import errno
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from pinfold import PinfoldError, Sandbox
from pinfold.backends.local.connection import Connection
from pinfold.host.ids import find_program
from pinfold.host.keeper_client import ids
from pinfold.kernel.mounts import CLONE_NEWNS
from pinfold.protocol import ops
from pinfold.rootfs import bind_mounts
from pinfold.runtimes import base, bubblewrap
from pinfold.runtimes.namespaces import runtime as namespaces
from tests.cli.rig import ABSENT, PINFOLD, descendants, fails, tree, write
from tests.sandbox.rig import refused
from tests.support import eventually, need_program

CANARY = {"kept": b"canary", ".git": False, ".git/config": b"canary"}


@pytest.fixture
def outside():
    """A folder that any id can reach, and that the launcher's stage does not hide."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        for name in ("kept", ".git/config"):
            write(Path(folder, "private", name), "canary")
        yield Path(folder)
        assert tree(Path(folder, "private")) == CANARY


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "project/part/kept", "original")
    return tmp_path / "project"


@contextmanager
def swapped(folder, target):
    aside = folder.rename(folder.with_name("aside"))
    folder.symlink_to(target)
    try:
        yield
    finally:
        folder.unlink()
        aside.rename(folder)


def has_mounted(project):
    for pid in descendants(os.getpid()):
        with suppress(OSError):
            table = Path(f"/proc/{pid}/mountinfo").read_text()
            if " /dev/.pinfold " in table and project.parent.name in table:
                return True
    return False


@pytest.mark.parametrize("how", ["plain", "review", "image"])
def test_a_link_that_is_there_only_while_bubblewrap_mounts_diverts_nothing(
    how, project, outside, busybox, monkeypatch
):
    # It waits at a gate, once the launcher has checked all that it can.
    wait = f'[ "$1" != --args ] || until [ -e {outside}/go ]; do /bin/sleep 0.01; done'
    gated = write(outside / "bwrap", f'#!/bin/sh\n{wait}\nexec {find_program("bwrap")} "$@"', 0o755)
    monkeypatch.setattr(bubblewrap, "find_bubblewrap", lambda: str(gated))
    monkeypatch.setattr(namespaces, "find_bubblewrap", lambda: str(gated))
    send = Connection.open

    def swap_before_execd_checks(self, request, *args, **options):
        if request.op is ops.SETUP:
            with swapped(project / "part", outside / "private"):
                (outside / "go").touch()
                eventually(lambda: has_mounted(project))
        return send(self, request, *args, **options)

    monkeypatch.setattr(Connection, "open", swap_before_execd_checks)
    options = {"plain": {}, "review": {"review": True}, "image": {"image": busybox}}[how]
    if os.environ["PINFOLD_RUNTIME"] != "gvisor":
        options |= {"runtime": "bubblewrap", "no_new_privileges": True}
    with Sandbox(project, ro=[project / "part/kept"], alias={"/app": "part"}, **options) as box:
        script = fails("echo >part/kept", "echo >/app/kept")
        assert (outside / "private").exists()
        script += fails(f"ls {outside}/private", saying=ABSENT)
        done = box.run(script + "touch part/free; cat part/kept /app/kept")
    assert (done.stdout, done.stderr) == ("original" * 2, "")


@pytest.mark.parametrize("review", [False, True])
def test_a_link_that_comes_after_the_plan_stops_the_start(review, project, outside, monkeypatch):
    subprocess.run(["git", "init", "-q", "--template=", project / "part"], check=True)
    keeper = base.keeper

    def swap_first():
        (project / "part").rename(project / "aside")
        (project / "part").symlink_to(outside / "private")
        return keeper()

    monkeypatch.setattr(base, "keeper", swap_first)
    with pytest.raises(PinfoldError, match="link") as refusal:
        Sandbox(project, review=review)
    assert refusal.value.code == "bad_mount"


def test_a_link_that_is_there_for_one_look_of_the_plan_shares_nothing(
    project, outside, monkeypatch
):
    look = bind_mounts.existing

    def swap_meanwhile(*args, **options):
        with swapped(project / "part", outside / "private"):
            return look(*args, **options)

    monkeypatch.setattr(bind_mounts, "existing", swap_meanwhile)
    with refused("bad_mount", PinfoldError, match="was replaced"):
        Sandbox(project, ro=[project / "part"])


def test_a_command_with_namespaces_of_its_own_cannot_lift_a_guard(project):
    if ids().real_root:
        pytest.skip("root's sandbox cannot have both userns and a writable folder")
    if os.environ["PINFOLD_RUNTIME"] == "gvisor":
        pytest.skip("gVisor gives a command no mount namespace")
    # These are util-linux's words for EINVAL from a locked mount, and for EPERM on a file.
    lift = "mountpoint -q part/kept || exit\n" + fails("umount part/kept", saying="not mounted")
    lift += fails("mount -o remount,bind,rw part/kept", saying="not a directory|permission denied")
    lift += fails("echo >part/kept")
    with Sandbox(project, ro=[project / "part/kept"], userns=True) as box:
        done = box.run(["unshare", "-rm", "sh", "-c", lift + "cat part/kept"])
    assert done.stdout == "original"


def test_a_project_in_a_system_folder_keeps_the_hosts_own_mounts_as_they_are(user):
    mount = f"{need_program('mount')} -t tmpfs"
    prepare = f"""
        {mount} none /usr/src; mkdir -p /usr/src/app/kept/deep /usr/src/app/sealed; cd /usr/src/app
        {mount} none kept/deep; {mount} -o ro none sealed; exec "$@"
    """
    private = [need_program("unshare"), "-m" if ids().real_root else "-rm", "sh", "-ec", prepare]
    script = fails("touch kept/deep/x", "touch sealed/x", "touch ../x") + "touch free; ls"
    done = user.call(*private, "sh", *PINFOLD, "run", "--ro", "kept", "--", "sh", "-c", script)
    assert done.stdout.split() == ["free", "kept", "sealed"]


FILTERED = """
import os, sys, pyseccomp as s
rules = s.SyscallFilter(s.ALLOW)
rules.set_attr(s.Attr.CTL_NNP, os.geteuid() != 0)
rules.add_rule({rule})
rules.load()
os.execv(sys.argv[1], sys.argv[1:])
"""
HOSTED = """
import asyncio, sys
from pinfold.backends.local import hosting
from pinfold.client.sandbox import sandbox_over
async def main():
    binds = [(sys.argv[1], "/v", True), (sys.argv[1], "/v/part", False)]
    await sandbox_over(hosting.create(binds=binds))
asyncio.run(main())
"""


@pytest.mark.parametrize(
    "rule",
    [
        pytest.param(f's.ERRNO({errno.ENOSYS}), "mount_setattr"', id="Linux 5.11"),
        pytest.param(
            f's.ERRNO({errno.EPERM}), "unshare", s.Arg(0, s.EQ, {CLONE_NEWNS})', id="AppArmor"
        ),
    ],
)
def test_where_python_cannot_mount_bubblewrap_does_but_not_for_a_server(rule, user):
    if os.environ["PINFOLD_RUNTIME"] == "gvisor":
        pytest.skip("runsc needs those calls too")
    kept = write(user.project / "part/kept", "original")
    filtered = [sys.executable, "-c", FILTERED.format(rule=rule)]
    script = fails("echo >part/kept") + "cat part/kept"
    done = user.call(*filtered, *PINFOLD, "run", "--ro", kept, "--", "sh", "-c", script)
    assert done.stdout == "original"
    assert ids().real_root or done.stderr == ""
    said = user.call(*filtered, sys.executable, "-c", HOSTED, user.project, status=1).stderr
    assert "HostError" in said
    assert ids().real_root or "a server mounts inside /v only with Linux 5.12" in said
