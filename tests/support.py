"""What the tests need from the machine."""

import fcntl
import os
import shutil
import time
from pathlib import Path

import pytest


def need(condition, reason):
    """Skip for a user who lacks a prerequisite. In CI, lacking it is a failure."""
    if condition:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(f"missing prerequisite: {reason}")
    pytest.skip(reason)


def need_program(name):
    elsewhere = f"/usr/sbin:/sbin:{cache_folder()}/{name}/usr/bin"  # See scripts/setup.sh.
    path = shutil.which(name) or shutil.which(name, path=elsewhere)
    need(path, f"{name} is not installed")
    return path


def cache_folder():
    """Where slow fixtures are kept between runs, outside the checkout."""
    path = Path(os.environ.get("PINFOLD_TEST_CACHE") or Path.home() / ".cache/pinfold-tests")
    path.mkdir(parents=True, exist_ok=True)
    return path


def installed(name, install):
    """A directory of the test cache, which `install(directory)` fills once, and never moves."""
    folder = cache_folder() / name
    if not (folder / "installed").exists():
        need(os.access(folder.parent, os.W_OK), f"the test cache lacks {name}")
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "installed").exists():
                shutil.rmtree(folder, ignore_errors=True)
                install(folder)
                (folder / "installed").touch()
    return folder


def eventually(check):
    """Wait for `check` to give something true. The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + 60
    while not (value := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value
