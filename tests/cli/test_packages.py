"""`--allow-packages`, with the real pip, npm and apt, configured for the rig's servers."""

import os
import sys

import pytest

from tests.cli.rig import write
from tests.rigs.network import WHEEL, Rig, inside
from tests.support import need_program


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    for program in ("npm", "apt-get", "curl"):
        need_program(program)
    with Rig(tmp_path_factory.mktemp("rig")) as started:
        yield started


@inside
def test_the_users_indexes_are_allowed_and_the_workspace_has_no_say(rig, user):
    write(user.home / ".config/pip/pip.conf", "[global]\nindex-url = https://allowed.test/simple/")
    npmrc = "registry=http://npm.test:8080/\n@mine:registry=http://me:canary@scoped.test/\n"
    write(user.home / ".npmrc", npmrc)
    sources = write(user.home / "sources.list", "deb http://apt.test/apt stable main\n")
    apt = f'Dir::Etc::sourcelist "{sources}"; Dir::Etc::sourceparts "-";'
    write(user.project / ".npmrc", "registry=http://planted.test/\n")
    write(user.project / "bin/npm", f"#!/bin/sh\ntouch {user.home}/ran\n", 0o755)
    env = {
        "PATH": f"{user.project}/bin:{os.path.dirname(sys.executable)}:{user.env['PATH']}",
        "APT_CONFIG": write(user.home / "apt.conf", apt),
        "SSL_CERT_FILE": rig.ca,
    }
    script = (
        "pip download -q --disable-pip-version-check rigpackage; env | grep -i registry; "
        "for host in npm.test:8080 scoped.test apt.test planted.test; do curl -s $host; done"
    )
    done = user.run(script, "--allow-packages", env=env)
    assert (user.project / WHEEL).exists() and not (user.home / "ran").exists()
    assert "npm_config_registry=http://npm.test:8080/" in done.stdout
    assert done.stdout.count("hello from") == 3 and "blocked planted.test:80" in done.stderr
    assert "canary" not in done.stdout + done.stderr and "login in npm's index" in done.stderr
    assert "cannot be used with" in user.refused("--allow-packages", "--network", "deny")
