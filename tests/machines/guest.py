"""For tests that change a whole machine, and so run only in the one that scripts/vm boots."""

import json
import os
import pwd
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rigs.images import busybox_rootfs


@pytest.fixture(scope="session", autouse=True)
def _only_in_the_guest():
    mounts = Path("/proc/self/mounts").read_text()
    if os.geteuid() != 0 or "job /run/vm/job 9p " not in mounts:
        pytest.exit("these tests change the machine: run them through scripts/test vm", 4)


class Account:
    """Root, or an ordinary user. Each keeps one state directory."""

    def __init__(self, name, uid=42000, subordinate_ids=True):
        self.id = 0 if name == "root" else uid
        self.home = Path("/tmp", f"home-{name}")
        self.wrapper = []
        if not self.home.exists():
            (self.home / "project").mkdir(parents=True)
            for folder in (self.home, self.home / "project"):
                os.chown(folder, self.id, self.id)
        if self.id not in [entry.pw_uid for entry in pwd.getpwall()]:
            _append("passwd", f"{name}:x:{self.id}:{self.id}::{self.home}:/bin/sh")
            _append("shadow", f"{name}:*:::::::")
            for table in ("subuid", "subgid") if subordinate_ids else ():
                _append(table, f"{name}:4000000:65536")

    def call(self, *argv, status=0, stdin=subprocess.DEVNULL):
        done = subprocess.run(
            [*self.wrapper, *map(str, argv)],
            user=self.id,
            group=self.id,
            extra_groups=[],
            cwd=self.home / "project",
            env={"HOME": str(self.home), "PATH": "/usr/bin:/bin"},
            stdin=stdin,
            capture_output=True,
            text=True,
        )
        assert status in (None, done.returncode), (argv, done.stdout, done.stderr)
        assert "Traceback" not in done.stderr
        return done

    def pinfold(self, *arguments, status=0):
        return self.call(sys.executable, "-m", "pinfold", *arguments, status=status)

    def import_image(self, status=0):
        return self.pinfold("image", "import", busybox_rootfs(), "test-busybox", status=status)

    def doctor(self, status=0):
        findings = json.loads(self.pinfold("doctor", "--json", status=status).stdout)
        return {finding["name"]: finding for finding in findings}


def _append(table, row):
    with open(f"/etc/{table}", "a") as file:
        file.write(row + "\n")
