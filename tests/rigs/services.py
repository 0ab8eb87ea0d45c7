"""Debian root filesystems with real services in them, and some of those as packages to install.

Each is built once, by root, and cached outside the checkout. No service starts during the build.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.rigs.images import _cached, debian_rootfs
from tests.support import need

DAEMONS = "tmux nginx-light redis-server postgresql"
TOOLS = "openssh-server cron rsyslog sudo iputils-ping tcpdump procps iproute2 libcap2-bin"
LARGE = "chromium default-jre-headless nodejs"

_TAR = ["tar", "--numeric-owner", "--xattrs", "--xattrs-include=security.capability"]
_INSTALL = """
printf '#!/bin/sh\\nexit 101\\n' >/usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d
apt-get -qq update
apt-get -qq install -y --no-install-recommends -o Dpkg::Options::=--force-unsafe-io "$@"
rm /usr/sbin/policy-rc.d
"""
# What apt already knows of each package is the index that a flat repository needs.
_DOWNLOAD = """
apt-get -qq update
apt-get -qq install -y --no-install-recommends --download-only "$@"
mkdir /repository
cd /repository
for deb in /var/cache/apt/archives/*.deb; do
  name=$(dpkg-deb -f "$deb" Package).deb
  mv "$deb" "$name"
  dpkg-deb -f "$name"
  echo "Filename: ./$name"
  echo "Size: $(stat -c %s "$name")"
  echo "SHA256: $(sha256sum <"$name" | cut -d' ' -f1)"
  echo
done >Packages
"""
_ENTER = """
mount -t proc proc "$0/proc"
mount --rbind /dev "$0/dev"
for file in /etc/hosts /etc/resolv.conf; do
  touch "$0$file"
  mount --bind -o ro $file "$0$file"
done
exec chroot "$0" "$@"
"""


def services_rootfs() -> Path:
    """A tar of `debian_rootfs` with `DAEMONS` and `TOOLS` installed."""
    return _cached("services-1.tar", partial(_install, debian_rootfs, f"{DAEMONS} {TOOLS}"))


def large_rootfs() -> Path:
    """A tar of `services_rootfs` with `LARGE` installed too."""
    return _cached("services-large-1.tar", partial(_install, services_rootfs, LARGE))


def daemons_repository() -> Path:
    """A tar of a flat apt repository, with what `debian_rootfs` needs to install `DAEMONS`."""
    return _cached("daemons-repository-1.tar", _build_repository)


@contextmanager
def _after(base, script, packages, folder):
    need(os.geteuid() == 0, "the services' image is not cached; run the tests once as root")
    root = Path(tempfile.mkdtemp(prefix="services-", dir=folder))
    try:
        subprocess.run([*_TAR, "-C", root, "-xpf", base()], check=True)
        private = ["unshare", "--mount", "--propagation", "private", "--pid", "--fork"]
        done = subprocess.run(
            [*private, "sh", "-ec", _ENTER, root, "sh", "-ec", script, "sh", *packages.split()],
            env={**os.environ, "DEBIAN_FRONTEND": "noninteractive", "LC_ALL": "C.UTF-8"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        yield root
    finally:
        shutil.rmtree(root)


def _install(base, packages, target):
    with _after(base, _INSTALL, packages, target.parent) as root:
        left_out = ["./var/cache/apt/archives/*.deb", "./var/cache/apt/*.bin"]
        left_out += ["./var/lib/apt/lists/*_*", "./usr/share/doc/*", "./usr/share/locale/*"]
        excludes = [f"--exclude={pattern}" for pattern in left_out]
        subprocess.run([*_TAR, *excludes, "-C", root, "-cf", target, "."], check=True)


def _build_repository(target):
    with _after(debian_rootfs, _DOWNLOAD, DAEMONS, target.parent) as root:
        subprocess.run(["tar", "-C", root / "repository", "-cf", target, "."], check=True)
