"""The server guide's steps for systemd, as an administrator who has sudo takes them.

The tests are one story, and run in order.
"""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.docs import pages
from tests.machines.guest import Account, _only_in_the_guest  # noqa: F401
from tests.rigs.images import busybox_rootfs

# In place of pip, which needs a network.
INSTALL = rf"""
sudo mkdir -p /opt/pinfold/bin
printf '#!/bin/sh\nexec %s -m pinfold "$@"\n' {sys.executable} | sudo tee /opt/pinfold/bin/pinfold
sudo chmod +x /opt/pinfold/bin/pinfold
"""
START = """
import pinfold
box = pinfold.connect().sandbox(image="base:1", memory="128Mi")
box.run("echo kept >/tmp/note")
print(box.id)
box.detach()
"""
READ = """
import sys, pinfold
box = pinfold.connect().get(sys.argv[1])
print(box.run("cat /tmp/note").stdout, end="")
box.detach()
"""
TENANT = (
    "export PINFOLD_URL=https://vm:8080 PINFOLD_API_KEY=$(<research.keys) SSL_CERT_FILE=cert.pem"
)


def step(marked):
    page = [block for block in pages.blocks() if block.page == "docs/guides/server.md"]
    (block,) = [block for block in page if marked in block.text]
    lines = [INSTALL if "pip install" in line else line for line in pages.commands(block)]
    return "\n".join(lines).replace("NAME", "vm")


def unit(name):
    show = ["systemctl", "show", "--value", "--property", name, "pinfold"]
    return subprocess.check_output(show, text=True).strip()


def journal():
    invocation = f"_SYSTEMD_INVOCATION_ID={unit('InvocationID')}"
    return subprocess.check_output(["journalctl", invocation], text=True)


def wait_until_it_listens():
    while "serving on" not in journal():
        assert (unit("ActiveState"), unit("NRestarts")) == ("active", "0"), journal()
        time.sleep(1)


class Administrator(Account):
    def shell(self, script, *arguments):
        return self.call("bash", "-ec", script, "-", *arguments).stdout

    def python(self, exports, code, *arguments):
        return self.shell(f'{exports}\n"$@"', sys.executable, "-c", code, *arguments).strip()


@pytest.fixture(scope="module")
def admin():
    account = Administrator("admin", subordinate_ids=False)
    Path("/etc/sudoers.d/admin").write_text("admin ALL=(ALL) NOPASSWD: ALL\n")
    Path("/etc/hosts").write_text("127.0.0.1 localhost vm\n")
    # The guest's root is an overlay, which cannot hold the upper layer of another.
    on_disk = "mkdir /var/{tmp,lib}/pinfold; mount --bind /var/{tmp,lib}/pinfold"
    subprocess.run(["bash", "-ec", on_disk], check=True)
    shutil.copytree(pages.TOP / "deploy", account.home / "project/deploy")
    shutil.copy(busybox_rootfs(), account.home / "project/rootfs.tar")
    return account


def sandboxes():
    """Their cgroups, in the service account's slice."""
    uid = Path("/var/lib/pinfold").stat().st_uid
    slice_ = Path(f"/sys/fs/cgroup/user.slice/user-{uid}.slice")
    return [f for f in slice_.rglob("memory.max") if f.read_text() == f"{128 << 20}\n"]


def test_the_unit_serves_sandboxes_with_limits_and_they_outlive_a_restart(admin):
    admin.shell(step("useradd"))
    wait_until_it_listens()
    admin.shell(step("image import"))
    box = admin.python(step("server/api-key"), START)
    assert len(sandboxes()) == 1

    before = unit("MainPID")
    admin.shell("sudo systemctl restart pinfold")
    wait_until_it_listens()
    assert unit("MainPID") != before
    assert admin.python(step("server/api-key"), READ, box) == "kept"


def test_a_tenant_is_served_over_tls(admin):
    admin.shell(step("openssl"))
    admin.shell('sudo tee /etc/pinfold/server.toml <<<"$1"', step("[tenants.research]"))
    admin.shell(step("sudo install -m 640"))
    wait_until_it_listens()
    assert admin.python(TENANT, READ, admin.python(TENANT, START)) == "kept"
    assert len(sandboxes()) == 2


def test_stop_ends_the_sandboxes_and_the_server_for_good(admin):
    admin.shell(step("serve --stop"))
    time.sleep(3)  # Longer than RestartSec.
    assert (unit("ActiveState"), unit("Result"), unit("NRestarts")) == ("inactive", "success", "0")
    assert sandboxes() == []
