"""Which runsc is used, and what it can do."""

from __future__ import annotations

import os
import re
import subprocess
from functools import cache
from typing import NamedTuple

from pinfold.host.ids import find_program
from pinfold.kernel import atfork
from pinfold.spec.errors import HostError, printable

INSTALL = "sudo apt install runsc"
OLDEST = 20221219
# The oldest release that is known to save its own network stack, and to need no help with statx or
# with editing lines.
MODERN = 20240729
NEWER = (
    f"Get runsc {MODERN} or later, such as Debian 13's or one from gvisor.dev, and name it in "
    "PINFOLD_RUNSC"
)
_BY_HAND = "/usr/local/bin/runsc"  # Where gVisor's own instructions put it.


class Runsc(NamedTuple):
    path: str
    release: int  # Its date.
    version: str


def find() -> Runsc:
    """The one that PINFOLD_RUNSC names, or else the newest."""
    if named := os.environ.get("PINFOLD_RUNSC"):
        if not (os.path.isfile(named) and os.access(named, os.X_OK)):
            message = f"PINFOLD_RUNSC is {printable(named)}, which is not the path of a program"
            raise HostError(message, "missing_program")
        paths: list[str | None] = [named]
    else:
        paths = [find_program("runsc"), _BY_HAND if os.access(_BY_HAND, os.X_OK) else None]
    usable = []
    failure = HostError(
        f"the gvisor runtime needs runsc, which is not installed. Install it: {INSTALL}",
        "missing_program",
    )
    for path in map(os.path.realpath, filter(None, paths)):
        try:
            usable.append(_examine(path, os.stat(path).st_mtime_ns))
        except HostError as error:
            failure = error
    if not usable:
        raise failure
    return max(usable, key=lambda found: found.release)


@cache
def _examine(path: str, _changed: int) -> Runsc:
    try:
        done = atfork.run([path, "--version"])
        said = (done.stdout or done.stderr).decode(errors="replace").partition("\n")[0]
    except (OSError, subprocess.TimeoutExpired) as error:
        said = str(error)
    date = re.search(r"\b20\d{6}\b", said)
    if date is None or int(date[0]) < OLDEST:
        raise HostError(
            f"the gvisor runtime needs runsc {OLDEST} or later, and {printable(path)} says "
            f"{printable(said, 200)!r}. Install a newer one: {INSTALL}",
            "missing_program",
        )
    return Runsc(path, int(date[0]), said.split()[-1])


@cache
def cpu_features() -> list[str]:
    """A process has chosen its code by them, so it can go on only where they all are."""
    with open("/proc/cpuinfo") as file:
        line = next((each for each in file if each.startswith(("flags", "Features"))), "")
    used = "sse|ssse|avx|amx|xsave|fma|f16c|bmi|adx|aes|vaes|sha|gfni|pclmul|vpclmul|sve|asimd|crc"
    return [os.uname().machine, *(word for word in line.split()[2:] if re.match(used, word))]
