"""On the host's root, the real package managers install into a named sandbox, which keeps it."""

import shutil
import zipfile

import pytest

from tests.agents import programs
from tests.cli.rig import tree, write
from tests.rigs.named import remove_all
from tests.support import need_program

INFO = "greet-1.dist-info"
WHEEL = {
    "greet.py": "def main(): print('hello')",
    f"{INFO}/METADATA": "Metadata-Version: 2.1\nName: greet\nVersion: 1\n",
    f"{INFO}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    f"{INFO}/entry_points.txt": "[console_scripts]\ngreet = greet:main\n",
    f"{INFO}/RECORD": "",
}
INSTALLS = {
    "pip": "pip install --no-index ./*.whl",
    "uv": "uv tool install --offline ./*.whl",
    "npm": "npm pack && npm install -g --offline ./*.tgz",
    "cargo": "cargo install --offline --path .",
}


@pytest.fixture
def user(user):
    """The usual places exist on the host, and so are read-only inside."""
    write(user.home / ".local/bin/own", "#!/bin/sh\necho own", 0o755)
    shutil.copy(programs.uv(), user.home / ".local/bin")
    user.env["PATH"] = f"{user.home}/.local/bin:{user.env['PATH']}"
    with zipfile.ZipFile(user.project / "greet-1-py3-none-any.whl", "w") as wheel:
        for name, text in WHEEL.items():
            wheel.writestr(name, text)
    write(user.project / "package.json", '{"name":"greet","version":"1.0.0","bin":"greet.js"}')
    write(user.project / "greet.js", "#!/usr/bin/env node\nconsole.log('hello')")
    write(user.project / "Cargo.toml", '[package]\nname = "greet"\nversion = "1.0.0"\n')
    write(user.project / "src/main.rs", 'fn main() { println!("hello"); }')
    yield user
    remove_all()


@pytest.mark.parametrize("manager", INSTALLS)
def test_what_is_installed_is_kept_and_is_in_a_fork_but_not_on_the_host(user, manager):
    user.host(f"command -v {manager}")
    before = tree(user.home / ".local/bin")
    user.run(INSTALLS[manager], "--name", "dev")
    assert user.run("greet; own", "--name", "dev").stdout == "hello\nown\n"
    user.pinfold("snapshot", "create", "dev", manager)
    assert user.run("greet", "--snapshot", manager).stdout == "hello\n"
    assert tree(user.home / ".local/bin") == before
    user.run("greet", status=127)


def test_the_packages_of_the_hosts_user_are_still_imported(user):
    site = user.host("python3 -c 'import site; print(site.getusersitepackages())'").strip()
    user.host(f"mkdir -p {site}; echo 'print(7)' >{site}/own.py")
    assert user.run("python3 -c 'import own'", "--name", "dev").stdout == "7\n"


def test_apt_points_to_an_image(user):
    need_program("apt-get")
    assert "--image" in user.run("apt-get install -y tmux", "--name", "dev", status=100).stderr
    assert user.run("apt-get --version", "--name", "dev").stdout.startswith("apt ")
