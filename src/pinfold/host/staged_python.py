"""execd's own Python: a copy of the caller's interpreter, staged once in the state directory.

An image may have no Python and no libc, and the caller's Python may live under a closed home,
beside packages that a sandbox has no business seeing.
"""

from __future__ import annotations

import fcntl
import os
import sys

from pinfold.protocol import SAVED, STAGED_PATH
from pinfold.spec.errors import raise_if_exhausted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

ENVIRONMENT = {
    "PYTHONHOME": STAGED_PATH,
    "PYTHONPATH": f"{STAGED_PATH}/py",
    "PYTHONUTF8": "1",
    "LC_ALL": "C",
}
PACKAGES = ("execd", "protocol", "kernel")
_BUILDERS = (
    "host/seccomp.py",
    "host/staging.py",
    "host/boot.py",
    "host/staged_python.py",
    "host/statx_shim.py",
)
SOURCE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

_ready: dict[str, str] = {}


def sources() -> list[str]:
    """execd's source files, relative to the package."""
    found = []
    for package in PACKAGES:
        for top, _, names in os.walk(f"{SOURCE}/{package}", onerror=raise_if_exhausted):
            found += [f"{top}/{name}"[len(SOURCE) + 1 :] for name in names if name.endswith(".py")]
    return sorted(found)


def shared_files() -> list[str]:
    """What every sandbox finds, read-only, in the staged `share` folder."""
    found = os.walk(f"{SOURCE}/share", onerror=raise_if_exhausted)
    walk = [entry for entry in found if "__pycache__" not in entry[0]]
    return sorted(f"{top}/{name}"[len(SOURCE) + 1 :] for top, _, names in walk for name in names)


def stamp(files: Iterable[str]) -> str:
    """A name that changes when this interpreter or any of `files` does."""
    from _blake2 import blake2s  # The keeper does without.

    stats = map(os.stat, [sys.executable, *files])
    facts = [sys.version, [(s.st_ino, s.st_size, s.st_mtime_ns) for s in stats]]
    return blake2s(repr(facts).encode(), digest_size=8).hexdigest()


def folder(state: str) -> str:
    """The staged Python for this interpreter and this version of Pinfold."""
    if state in _ready and os.path.isdir(_ready[state]):
        return _ready[state]
    inputs = [f"{SOURCE}/{name}" for name in (*sources(), *shared_files(), *_BUILDERS)]
    path = f"{state}/runtime/{stamp(inputs)}"
    if not os.path.isdir(path):
        from pinfold.host.staging import stage

        stage(path, SOURCE, sources(), shared_files(), _sudo)
    # The lock is never released. With the folder's date, it tells a later staging what is in use.
    fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
    os.utime(path)
    _ready[state] = path
    return path


def command(staged: str) -> list[str]:
    """How execd is started, inside the sandbox."""
    python = [f"{STAGED_PATH}/bin/python", "-SPB", f"{STAGED_PATH}/py/main.pyc"]
    if not os.path.exists(f"{staged}/lib/ld.so"):
        return python
    loader = [f"{STAGED_PATH}/lib/ld.so", "--library-path", f"{STAGED_PATH}/lib"]
    if not os.path.exists(f"{staged}/musl"):
        loader += ["--inhibit-rpath", ""]
    return loader + python


def _sudo(staged: str) -> str:
    """The shell script that starts `execd.sudo`, which puts the variables back."""
    import shlex

    names = [f'{SAVED}{n}="${{{n}+=${n}}}"' for n in ENVIRONMENT]
    names += map("=".join, ENVIRONMENT.items())
    return f'#!/bin/sh\nexec env {" ".join(names)} {shlex.join(command(staged))} sudo "$@"\n'
