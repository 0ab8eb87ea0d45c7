"""Each tool manager's layout, holding real programs."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.cli.rig import PATH, fails, write
from tests.support import need, need_program

SYSTEM_PYTHON = Path("/usr/bin/python3")
PREFIX = "import sys; print(sys.prefix)"


def install_python(prefix):
    """A Python of its own: it finds its library beside itself."""
    need(SYSTEM_PYTHON.exists(), "the system has no python3")
    real = SYSTEM_PYTHON.resolve()
    (prefix / "bin").mkdir(parents=True)
    shutil.copy(real, prefix / "bin/python3")
    (prefix / "bin/python").symlink_to("python3")
    (library := prefix / "lib" / real.name).mkdir(parents=True)
    for entry in Path("/usr/lib", real.name).iterdir():
        (library / entry.name).symlink_to(entry)
    return prefix / "bin/python"


def make_venv(user, python, folder):
    user.call(python, "-m", "venv", "--without-pip", folder)
    write(next(folder.glob("lib/*/site-packages")) / "installed.py", "print('installed')")
    return folder


def on_path(*folders):
    return {"PATH": ":".join([*map(str, folders), PATH])}


def test_an_active_virtualenv_works_and_is_read_only(user):
    venv = make_venv(user, install_python(user.home / "py"), user.home / ".virtualenvs/app")
    make_venv(user, sys.executable, user.home / ".virtualenvs/other")
    write(
        user.project / "job",
        "python -m installed; echo $VIRTUAL_ENV\n"
        + fails("touch $VIRTUAL_ENV/x")
        + user.hidden("ls $VIRTUAL_ENV/../other", env={"VIRTUAL_ENV": venv}),
    )
    assert user.host(f". {venv}/bin/activate; pinfold run sh -e job") == f"installed\n{venv}\n"


def test_a_venv_that_is_merely_present_finds_the_python_that_uv_installed(user):
    pythons = user.home / ".local/share/uv/python"
    install_python(pythons / "cpython-3.11.9-linux")
    (pythons / "cpython-3.11-linux").symlink_to("cpython-3.11.9-linux")
    make_venv(user, pythons / "cpython-3.11-linux/bin/python", user.project / ".venv")
    write(user.home / ".local/share/uv/credentials", "secret")
    script = ".venv/bin/python -m installed\n" + user.hidden("cat ~/.local/share/uv/credentials")
    assert user.run(script).stdout == "installed\n"


def test_tools_linked_into_local_bin_work(user):
    local = user.home / ".local"
    venv = make_venv(user, install_python(user.home / "py"), local / "share/uv/tools/lint")
    package = local / "lib/node_modules/fmt"
    write(package / "message", "formatted\n")
    programs = {
        "lint": write(venv / "bin/lint", f"#!{venv}/bin/python\nimport installed", 0o755),
        "fmt": write(
            package / "cli", '#!/bin/sh\ncat "$(dirname "$(realpath "$0")")/message"', 0o755
        ),
    }
    (local / "bin").mkdir()
    for name, program in programs.items():
        (local / "bin" / name).symlink_to(program)
    write(local / "share/keyrings/login", "secret")
    done = user.run(
        "lint; fmt\n" + user.hidden("ls ~/.local/share/keyrings"), env=on_path(local / "bin")
    )
    assert done.stdout == "installed\nformatted\n"


def test_pyenv_shims_pick_the_chosen_version(user):
    root = user.home / ".pyenv"
    install_python(root / "versions/3.11.9")
    write(
        root / "libexec/pyenv",
        '#!/bin/sh\nshift; p=$1; shift; exec "$PYENV_ROOT/versions/$PYENV_VERSION/bin/$p" "$@"',
        0o755,
    )
    write(
        root / "shims/python",
        f'#!/bin/sh\nexport PYENV_ROOT={root}\nexec {root}/libexec/pyenv exec python "$@"',
        0o755,
    )
    env = on_path(root / "shims") | {"PYENV_VERSION": "3.11.9"}
    assert user.run(f"python -c '{PREFIX}'", env=env).stdout == f"{root}/versions/3.11.9\n"


def test_node_from_nvm_finds_its_global_packages(user):
    prefix = user.home / ".nvm/versions/node/v22.0.0"
    write(
        prefix / "lib/node_modules/tool/cli.js",
        "#!/usr/bin/env node\nconsole.log(process.execPath)",
        0o755,
    )
    (prefix / "bin").mkdir()
    shutil.copy(need_program("node"), prefix / "bin/node")
    (prefix / "bin/tool").symlink_to("../lib/node_modules/tool/cli.js")
    write(user.home / ".npmrc", "token")
    done = user.run("tool\n" + user.hidden("cat ~/.npmrc"), env=on_path(prefix / "bin"))
    assert done.stdout == f"{prefix}/bin/node\n"


def test_an_active_conda_environment_works(user):
    prefix = user.home / ".conda/envs/work"
    install_python(prefix)
    (prefix / "conda-meta").mkdir()
    env = on_path(prefix / "bin") | {"CONDA_PREFIX": prefix}
    assert (
        user.run(f"python -c '{PREFIX}'; echo $CONDA_PREFIX", env=env).stdout == f"{prefix}\n" * 2
    )


def test_a_plain_bin_folder_comes_without_what_lies_beside_it(user):
    write(user.home / ".cargo/bin/tool", "#!/bin/sh\necho ran", 0o755)
    write(user.home / ".cargo/credentials.toml", "token")
    write(user.home / "notes/private", "text")
    env = on_path(user.home / ".cargo/bin", user.home / "notes", user.home)
    script = "tool\n" + user.hidden(
        "cat ~/.cargo/credentials.toml", "ls ~/notes", "cat ~/.gitconfig"
    )
    assert user.run(script, env=env).stdout == "ran\n"
    user.run("tool", "--no-tools", env=env, status=127)


PLANTED = {
    "home names a folder": "mkdir -p .venv/bin; echo home = ~/private/bin >.venv/pyvenv.cfg",
    "the environment is a link": "ln -s ~/private .venv",
    "its bin is a link": "mkdir .venv; touch .venv/pyvenv.cfg; ln -s ~/private/bin .venv/bin",
    "python is a link": (
        "mkdir -p .venv/bin; touch .venv/pyvenv.cfg; ln -s ~/private/bin/python .venv/bin"
    ),
}


@pytest.mark.parametrize("how", PLANTED)
def test_a_planted_venv_exposes_nothing(user, how):
    # Another project, with its virtualenv at its top.
    write(user.home / "private/pyvenv.cfg", "home = /usr/bin\n")
    write(user.home / "private/bin/python", "#!/bin/sh\n", 0o755)
    user.host(PLANTED[how])
    user.run(user.hidden("ls ~/private"), env=on_path(user.project / ".venv/bin"))
